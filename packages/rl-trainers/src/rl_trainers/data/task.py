"""The env that a run trains on: how to build it, and its specs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from rl_envs import Env, EnvError, EnvSpecs, Transform

from ..config.shaping import Parts
from ..errors import CannotMake, RunError
from . import saved_specs
from .copies import Copies
from .fitting import misfit
from .recipe import ATARI_FRAMES, Preprocess, Recipe, make_transforms

__all__ = ["ATARI_FRAMES", "Preprocess", "Task"]


class Task:
    """`config` gives the other settings of an `AgentConfig`. With `specs`, no env is built before its use.

    Otherwise one is built here, and kept for its first user. A run that is being loaded has saved its specs.
    """

    def __init__(
        self,
        env: str,
        options: dict[str, Any],
        preprocess: Preprocess,
        device: str,
        *,
        config: Any = None,
        specs: EnvSpecs | Callable[[], EnvSpecs] | None = None,
    ) -> None:
        self.name = env or "the dataset"
        self._parts: Parts = config.transforms if config else ()
        # A buffer can share the frames of a stack only if nothing has changed them since.
        self.frames = ATARI_FRAMES if preprocess == "atari" and not self._parts else 1
        recipe = Recipe(env, options, (), preprocess, device)
        if config is not None:
            recipe = replace(recipe, wrappers=config.wrappers, timeout=config.worker_timeout)
        stages = [stage.get("env_options", {}) for stage in config.stages] if config else []
        self.stages = [replace(recipe, options=options | own) for own in stages] or [recipe]
        self.recipe = self.stages[-1]
        self.evaluation = _evaluated(self.recipe, config) if config else self.recipe
        self._chosen: tuple[Recipe, str] = self.recipe, "any"
        self._size = config.num_envs if config and not config.workers else 1
        self._copies = Copies(self._size, single=bool(config and config.single_instance))
        try:
            self._read_specs(specs)
            self.check_agents()
        except BaseException:
            self.release()
            raise
        if saved_specs.is_loading():
            self.release()  # The caller may have a copy of its own to open.

    @classmethod
    def of(cls, config: Any, **options: Any) -> Self:
        """The task that an `AgentConfig` describes."""
        return cls(
            config.env, config.env_options, config.preprocess, config._env_on, config=config, **options
        )

    def _read_specs(self, given: Any) -> None:
        self.groups: Mapping[str, Sequence[str]] = {}
        with _making():
            if saved := saved_specs.saved_for(self.recipe):
                inner, self.groups = saved.inner, saved.groups
            elif given is not None:
                inner = given() if callable(given) else given
            else:
                example = self._copies.first(self.recipe, 1 if saved_specs.is_loading() else self._size)
                inner, self.groups = example.specs, example.groups
            self.inner_specs: EnvSpecs = inner.to(torch.empty(0, device=self.recipe.device).device)
            chain = self.transforms()
            self.specs = Env(self.inner_specs, device=self.recipe.device).append(*chain).specs
        self.observation_spec, self.action_spec = self.specs.state["observation"], self.specs.action
        self.statistics = Statistics(chain)
        if self.specs.reward.shape != ():
            advice = "The transform WeightedSum makes one of them."
            raise RunError(
                f"{self.name} has several objectives, but the algorithms take one reward. {advice}"
            )

    def check_agents(self) -> None:
        """Raises unless the env has as many agents as the algorithm takes."""
        if self.groups or "player" in self.specs.state:
            raise RunError(f"{self.name} has several agents, but this algorithm has one. Try ippo or idqn.")

    def transforms(self) -> list[Transform]:
        """A new chain of the run's transforms, the one nearest to the simulator first."""
        return make_transforms(self._parts, self.recipe.preprocess)

    def transformed(self, env: Env) -> Env:
        """Puts the run's transforms, with what they have learned, on an env that has `inner_specs`."""
        return _transformed(env, self.transforms(), dict(self.statistics.named_buffers()))

    def maker(self, num_envs: int) -> Callable[[], Env]:
        """A function that builds the envs. Close them after use.

        Where one copy of the env can exist, it gives that one, whatever `num_envs` is.
        """
        recipe, use = self._chosen
        if use == "workers":
            build = partial(recipe.build, num_envs)
        else:
            build = partial(self._copies.take, recipe, num_envs, exact=use == "training")
        chain = partial(make_transforms, self._parts, recipe.preprocess)
        statistics = {name: value.to("cpu", copy=True) for name, value in self.statistics.named_buffers()}
        make = partial(_make, recipe.env, build, self.inner_specs.to(torch.device("cpu")), chain, statistics)
        return partial(_in_worker, make) if use == "workers" else make

    @contextmanager
    def choosing(self, recipe: Recipe, use: str = "any") -> Iterator[None]:
        """Inside, `maker` is for `recipe`. For "training" and "workers" it makes all the envs, or raises."""
        earlier, self._chosen = self._chosen, (recipe, use)
        try:
            yield
        finally:
            self._chosen = earlier

    def show_info(self, keys: Any) -> None:
        """From now on, envs have these entries of their info in their state. `keys` is their `info_keys`."""
        self._copies.forget()
        self.stages = [replace(each, options=each.options | {"info_keys": keys}) for each in self.stages]
        if self._chosen[0] == self.evaluation:
            self.evaluation = self.stages[-1]
        self._chosen = self.stages[-1], "any"

    def release(self) -> None:
        """Closes the env that gave the specs, if nobody has taken it."""
        self._copies.release()

    def close_with_source(self, user: Any) -> None:
        """`user` has an env of this task open for as long as the run's source is."""
        self._copies.users.append(user)

    def source_closed(self) -> None:
        self.release()
        while self._copies.users:
            self._copies.users.pop().close()


class Statistics(nn.Module):
    """What the run's transforms have learned, as buffers, so that it is saved with the weights."""

    def __init__(self, chain: list[Transform]) -> None:
        super().__init__()
        self._keys = [(i, key) for i, transform in enumerate(chain) for key in transform.statistics()]
        for i, key in self._keys:
            self.register_buffer(_name(i, key), chain[i].statistics()[key].clone())

    def __len__(self) -> int:
        return len(self._keys)

    def take(self, statistics: Mapping[str, Tensor]) -> None:
        """From `Env.statistics`. A factory may have put transforms of its own before the run's."""
        last = max(int(key.partition(".")[0]) for key in statistics)
        for i, key in self._keys:
            self.get_buffer(_name(i, key)).copy_(statistics[f"{i + last - self._keys[-1][0]}.{key}"])


def _name(position: int, key: str) -> str:
    return f"{position}_{key.replace('.', '_')}"


def _evaluated(recipe: Recipe, config: Any) -> Recipe:
    """The training env's options are of no use to another env."""
    if config.eval_env is None:
        return replace(recipe, options=recipe.options | config.eval_env_options)
    return replace(recipe, env=config.eval_env, options=config.eval_env_options)


@contextmanager
def _making() -> Iterator[None]:
    try:
        yield
    except CannotMake:
        raise
    except Exception as error:
        # Simulators refuse a wrong id or option with any kind of exception.
        raise CannotMake(f"Cannot make the env: {str(error) or repr(error)}") from error


def _make(
    name: str,
    build: Callable[[], Env],
    specs: EnvSpecs,
    chain: Callable[[], list[Transform]],
    statistics: Mapping[str, Tensor],
) -> Env:
    with _making():
        env = build()
    try:
        if difference := misfit(specs, env.specs):
            raise RunError(f"The run's policy cannot act in {name}, which {difference}.")
        with _making():
            return _transformed(env, chain(), statistics)
    except BaseException:
        env.close()
        raise


def _in_worker(make: Callable[[], Env]) -> Env:
    """A collector passes on an `EnvError` without its traceback."""
    try:
        return make()
    except RunError as error:
        raise EnvError(str(error)) from error


def _transformed(env: Env, chain: list[Transform], statistics: Mapping[str, Tensor]) -> Env:
    env.append(*chain)
    for i, transform in enumerate(chain):
        for key, value in transform.statistics().items():
            value.copy_(statistics[_name(i, key)])
    return env
