"""How an env and its transforms are built from what the settings name."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, get_args

import rl_envs
from rl_envs import Env, Transform, transforms

from ..config import plugins
from ..config.objects import Label, is_label, object_of
from ..config.shaping import Parts, named
from ..errors import CannotMake, RunError, unknown

Preprocess = Literal["none", "atari"]
ATARI_FRAMES = 4
_ADAPTER_OPTIONS = ("mask_key", "sequence_limit", "info_keys", "global_state")


@dataclass(frozen=True)
class Recipe:
    """An env under its wrappers, before any transform. A worker can be sent one."""

    env: str
    options: dict[str, Any]
    wrappers: Parts = ()
    preprocess: Preprocess = "none"
    device: str = "cpu"
    timeout: float = 120.0
    given: int = field(init=False, default=0)
    """Tells apart Python objects that have the same label."""

    def __post_init__(self) -> None:
        if isinstance(self.env, Label):
            object.__setattr__(self, "given", id(self.env.value))

    @property
    def is_instance(self) -> bool:
        """Whether the env was given as an object that exists already."""
        return isinstance(self.env, Label) and not callable(self.env.value)

    @property
    def takes_count(self) -> bool:
        """Whether it is code of the user's that builds a whole batch."""
        code = self._found()
        return callable(code) and (_is_env_class(code) or "num_envs" in _parameters(code))

    def start(self, count: int) -> Env:
        """`count` envs, unless it is code that takes no count: that is called once."""
        if self.env is None:
            raise RunError("this run has none. Name one with --env, or from Python with eval_env.")
        code, options = self._found(), self._options()
        shared: dict[str, Any] = {"device": self.device, "worker_timeout": self.timeout}
        shared["wrappers"] = [{_wrapper(name): options} for name, options in named(self.wrappers)]
        if isinstance(code, str) or _is_env_class(code):
            shared["worker_timeout"] = options.pop("worker_timeout", self.timeout)
            return rl_envs.make(code, num_envs=count, **shared, **options)
        own = _parameters(code) if callable(code) else {}
        if not ("num_envs" in own and any(each.kind is each.VAR_KEYWORD for each in own.values())):
            shared |= {key: options.pop(key) for key in _ADAPTER_OPTIONS if key in options and key not in own}
        if "num_envs" in own:
            options["num_envs"] = count
        if options and not callable(code):
            raise RunError("Options cannot change an env that exists already. Give a function that makes it.")
        return rl_envs.wrap(code(**options) if callable(code) else code, **shared)

    def grown(self, first: Env, count: int) -> Env:
        """`count` envs in place of `first`, which is among them if it can be. On failure it stays open."""
        if first.num_envs == count:
            return first
        if not (isinstance(self._found(), str) or self.takes_count or is_single(first)):
            return first  # A function that makes a batch of its own size.
        if self.takes_count or not is_single(first):
            env = self.start(count)
            first.close()
            return env
        others: list[Any] = []
        try:
            while (missing := count - 1 - sum(each.num_envs for each in others)) > 0:
                others.append(self.start(missing))
            singles = [simulator for each in (first, *others) for simulator in each.simulators]  # type: ignore[union-attr]
            return rl_envs.wrap(singles, device=self.device)
        except BaseException:
            for each in others:
                each.close()
            raise

    def build(self, count: int) -> Env:
        first = self.start(count)
        try:
            return self.grown(first, count)
        except BaseException:
            first.close()
            raise

    def _options(self) -> dict[str, Any]:
        return (
            {"frameskip": 1, "obs_type": "grayscale"} if self.preprocess == "atari" else {}
        ) | self.options

    def _found(self) -> Any:
        """An id, or the user's object. Gymnasium's `module:Name-v0` is the id that the module registers."""
        if is_label(self.env):
            return object_of(self.env)
        if self.env is None or ":" not in self.env:
            return self.env
        module, _, name = self.env.rpartition(":")
        if name.isidentifier():
            return plugins.load(self.env)
        plugins.load(f"{module}:")
        return name


def is_single(env: Env) -> bool:
    """Whether it is one simulator that can be batched with others."""
    return env.num_envs == 1 and hasattr(env, "simulators") and not env.transforms


def _is_env_class(code: Any) -> bool:
    return isinstance(code, type) and issubclass(code, Env)


def _parameters(code: Callable[..., Any]) -> Any:
    return inspect.signature(code).parameters


def _wrapper(name: str) -> Any:
    if is_label(name):
        return object_of(name)
    return plugins.load(name) if ":" in name else name.removeprefix("gymnasium.wrappers.")


def make_transforms(parts: Parts, preprocess: Preprocess) -> list[Transform]:
    """A new chain, the one nearest to the simulator first."""
    # Rewards stay as they are, so that returns are the game's score. `reward_clip` is for learning.
    chain = transforms.atari(frames=ATARI_FRAMES, sign_rewards=False) if preprocess == "atari" else []
    for name, options in named(parts):
        make = _transform_maker(name)
        try:
            made = make(**(_with_nested_keys(make, options) if name in transforms.__all__ else options))
        except (TypeError, ValueError) as error:
            raise CannotMake(f"Cannot make the transform {name}: {error}") from error
        made = list(made) if isinstance(made, list | tuple) else [made]
        if not all(isinstance(each, Transform) for each in made):
            raise RunError(f"{name} gives no rl_envs.Transform. A Gymnasium wrapper belongs in wrappers.")
        chain += made
    return chain


def _with_nested_keys(make: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """A config has no tuples. It writes a nested key with dots, or as a list."""

    def key(given: Any) -> Any:
        names = given.split(".") if isinstance(given, str) else given
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            return given
        return names[0] if len(names) == 1 else tuple(names)

    options = dict(options)
    for name, parameter in _parameters(make).items():
        if name in options and tuple[str, ...] in get_args(parameter.annotation):
            options[name] = key(options[name])
        elif name in options and parameter.annotation == Sequence[str | tuple[str, ...]]:
            keys = [options[name]] if isinstance(options[name], str) else options[name]
            options[name] = [key(each) for each in keys]
    return options


def _transform_maker(name: str) -> Callable[..., Any]:
    if is_label(name):
        given = object_of(name)
        return partial(copy.deepcopy, given) if isinstance(given, Transform) else given
    if ":" in name:
        return plugins.load(name)
    if name not in transforms.__all__:
        raise unknown("transform", name, transforms.__all__, "One of your own is file.py:Name.")
    return getattr(transforms, name)
