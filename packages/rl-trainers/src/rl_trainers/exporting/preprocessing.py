"""Which of a run's transforms go into an exported file, and what is left for its caller to do."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rl_envs import EnvSpecs, Transform
from rl_envs import transforms as T
from rl_envs.columns import Columns, leaves, map_leaves

_UNSEEN = (
    *(T.CheckFinite, T.EndOfLife, T.EpisodeStatistics, T.GoalDistance, T.KLPenalty, T.NoopStart),
    *(T.NormalizeReward, T.Opponent, T.StepLimit, T.Timing, T.ToDevice),
)
"""They change neither what a policy sees nor what its actions do."""
_STATELESS_IN_USE = (T.Normalize, T.Scale, T.Clip, T.Sign)
_WINDOWS = (T.FrameStack, T.MaxPool)
_ATARI = (
    "Hold each action for 4 frames of an emulator with frameskip=1. observation is the last 2 of those "
    "screens, and at the start of an episode the first screen twice."
)


@dataclass(frozen=True)
class Preprocessing:
    specs: EnvSpecs
    """Of what the caller passes and gets."""
    included: list[Transform]
    usage: list[str]
    """What the caller must do."""
    at_simulator: bool = True
    """Whether categories are numbered as the simulator does it."""


def divide(specs: EnvSpecs, chain: list[Transform], *, atari: bool) -> Preprocessing:
    """The file begins after the last transform that is not a function of what the caller passes."""
    if atari:
        resize = next(place for place, step in enumerate(chain) if isinstance(step, T.Resize))
        grey = next(step for step in chain if isinstance(step, T.Grayscale))
        screen = specs.state["observation"]
        specs = replace(specs, state=specs.state | {"observation": screen.expand(2, *screen.shape)})
        steps = [_PooledScreens(grey), *chain[resize:]]
    else:
        steps = chain
    found = Preprocessing(specs, [], [_ATARI] * atari)
    for place, step in enumerate(steps, len(chain) - len(steps) + 1):
        specs = step.transform_specs(specs)
        if (
            type(step) is T.Repeat
            and not atari
            and not any(type(each) in _WINDOWS for each in found.included)
        ):
            found.usage.append(f"Take each action {step.steps} times, and pass the last observation.")
        elif _is_function(step):
            found.included.append(step)
        elif type(step) not in _UNSEEN:
            names = ", ".join(type(each).__name__ for each in chain[:place] if type(each) not in _UNSEEN)
            usage = f"Apply these transforms yourself, to what the file takes and gives: {names}."
            found = Preprocessing(specs, [], [usage], at_simulator=False)
    return found


def _is_function(step: Transform) -> bool:
    kind = type(step)
    stateless = kind.reset is Transform.reset and kind.step is Transform.step
    return kind not in _UNSEEN and (stateless or kind in (*_STATELESS_IN_USE, *_WINDOWS))


class _PooledScreens(Transform):
    """What the Atari preset makes of the emulator's last two screens before it resizes them."""

    def __init__(self, grey: Transform) -> None:
        super().__init__()
        self.grey = grey

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        one = specs.state | {"observation": specs.state["observation"][0]}
        return self.grey.transform_specs(replace(specs, state=one))

    def observe(self, data: Columns) -> Columns:
        pair = [self.grey.observe({"observation": screen}) for screen in data["observation"].unbind(1)]
        return data | {"observation": torch.maximum(*(each["observation"].float() for each in pair)).byte()}


class _Inner:
    """As much of a transform's `Inner` as a window uses. It shows `data`, and has remembered `before`."""

    def __init__(self, data: Columns, before: Columns) -> None:
        self.reset = self.step = lambda *_: data
        self.recall = lambda name, _: before[name]
        self.memory: Columns = {}

    def remember(self, name: str, rows: Tensor, value: Any) -> None:
        self.memory[name] = value


def observed(chain: Iterable[Transform], data: Columns, before: Columns | None) -> tuple[Columns, Columns]:
    """What `chain` shows of a state, and what it then remembers. Zeros or None `before` start an episode."""
    after: Columns = {}
    for place, step in enumerate(chain):
        if type(step) not in _WINDOWS:
            data = step.observe(data)
            continue
        window: Any = step
        window.reset(first := _Inner(data, {}), None)
        earlier = first.memory
        if before is not None and earlier:
            earlier = map_leaves(partial(_unless, before["started"] > 0), earlier, before[str(place)])
        data = window.step(later := _Inner(data, earlier), {}, None)
        if later.memory:
            after[str(place)] = later.memory
    if after:
        some = next(leaves(data))[1]
        after["started"] = torch.ones(some.shape[0])
    return data, after


def _unless(started: Tensor, first: Tensor, remembered: Tensor) -> Tensor:
    return torch.where(started.reshape(-1, *[1] * (first.ndim - 1)), remembered, first.float()).to(
        first.dtype
    )
