"""The copies of an env that are open in this process. Of a robot or of some simulators, one can exist."""

import logging
import weakref
from typing import Any

import rl_envs
from rl_envs import Env

from ..errors import CannotMake, RunError
from .recipe import Recipe, is_single

_ONE_COPY = "If only one copy of it can exist, set num_envs: 1, workers: 0 and single_instance: true."


class Copies:
    """Hands out envs without transforms. With `single`, a second user borrows the first one's `size`.

    Without it, that happens once the env has refused to be made again.
    """

    def __init__(self, size: int, *, single: bool) -> None:
        self._size, self._single = size, single
        self._batched: set[str] = set()
        """The ids whose batches cannot be joined, and so are built at their full size at once."""
        self._open: list[tuple[Recipe, weakref.ref[Env], list[rl_envs.Transform]]] = []
        self.users: list[Any] = []
        self._given: dict[int, Env] = {}
        self._spare: list[tuple[Recipe, Env]] = []
        weakref.finalize(self, _close_all, self._spare)

    def __reduce__(self) -> Any:
        """Another process, or a deep copy, has none of the envs."""
        return _unopened, (self._size, self._single)

    def first(self, recipe: Recipe, count: int) -> Env:
        """An env to read the specs from. It is kept for the first user, or until `release`."""
        if recipe.is_instance:
            return self._root(recipe)
        self._spare.append((recipe, env := self._started(recipe, count)))
        return env

    def release(self) -> None:
        _close_all(self._spare)

    def forget(self) -> None:
        """For when the recipes change: a user's object is then wrapped anew."""
        self.release()
        self._given.clear()

    def take(self, recipe: Recipe, count: int, *, exact: bool) -> Env:
        """`count` envs. Unless that is `exact`, as many as there can be. The caller closes them."""
        if any(own != recipe for own, _ in self._spare):
            self.release()
        spare = self._spare.pop()[1] if self._spare else None
        self._open = [entry for entry in self._open if (env := entry[1]()) is not None and not env.closed]
        if recipe.is_instance:
            root = self._root(recipe)
            env = self._lent(recipe) or rl_envs.borrow(root).append(*root.transforms)
        elif self._single:
            env = spare or self._lent(recipe) or self._started(recipe, self._size)
            env = self._grown(recipe, env, count, exact=True) if exact and is_single(env) else env
        else:
            env = self._built(recipe, spare, count, exact=exact)
        self._open.append((recipe, weakref.ref(env), list(env.transforms)))
        return env

    def _root(self, recipe: Recipe) -> Env:
        """An object of the user's is wrapped once, and never closed."""
        if recipe.given not in self._given:
            self._given[recipe.given] = recipe.start(1)
        return self._given[recipe.given]

    def _started(self, recipe: Recipe, count: int) -> Env:
        whole = recipe.takes_count or recipe.env in self._batched or self._single
        env = recipe.start(count if whole else 1)
        if not hasattr(env, "simulators"):
            self._batched.add(recipe.env)
        return env

    def _built(self, recipe: Recipe, spare: Env | None, count: int, *, exact: bool) -> Env:
        try:
            first = spare or self._started(recipe, count)
        except Exception as error:
            # An env refuses a second copy with any kind of exception.
            if not any(own == recipe for own, _, _ in self._open):
                raise
            self._keep_to_one(recipe, error)
            return self._lent(recipe)
        return self._grown(recipe, first, count, exact=exact)

    def _grown(self, recipe: Recipe, first: Env, count: int, *, exact: bool) -> Env:
        try:
            return recipe.grown(first, count)
        except Exception as error:
            if not exact:
                self._keep_to_one(recipe, error)
                return first
            first.close()
            raise CannotMake(f"Cannot make {count:,} copies of {recipe.env}: {error}. {_ONE_COPY}") from error

    def _keep_to_one(self, recipe: Recipe, error: Exception) -> None:
        self._single = True
        message = "%s cannot be made again (%s), so one copy serves for all. single_instance: true says so."
        logging.getLogger(__name__).warning(message, recipe.env, error)

    def _lent(self, recipe: Recipe) -> Any:
        """The last user's env, with the transforms that it was made with; None if nobody has one."""
        for own, env, transforms in reversed(self._open):
            if own == recipe:
                return rl_envs.borrow(env()).append(*transforms)  # type: ignore[arg-type]
            if (own.env, own.given) == (recipe.env, recipe.given):
                raise RunError(
                    f"The one copy of {recipe.env} is in use, so none can be made with other options."
                )
        return None


def _unopened(size: int, single: bool) -> Copies:
    return Copies(size, single=single)


def _close_all(spare: list[tuple[Recipe, Env]]) -> None:
    while spare:
        spare.pop()[1].close()
