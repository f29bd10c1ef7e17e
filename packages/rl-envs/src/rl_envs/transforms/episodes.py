"""Transforms that end episodes early or measure them."""

import time

import torch
from torch import Tensor

from rl_specs import Binary, Bounded, Unbounded

from ..columns import Columns, Key, assign, lookup, put
from ..specs import EnvSpecs
from ..transform import Inner
from .entries import Live, at_least, state_spec_at, with_spec


class StepLimit(Live):
    """Truncates episodes after `steps` steps.

    With `shortest`, each episode in training gets a limit of its own between the two, so that the envs of a
    batch do not all end together.
    """

    def __init__(self, steps: int, shortest: int | None = None) -> None:
        at_least(1, steps=steps, shortest=1 if shortest is None else shortest)
        if shortest is not None and shortest > steps:
            raise ValueError(f"shortest is {shortest}, which is more than the {steps} steps.")
        super().__init__()
        self.steps, self.shortest = steps, shortest

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        length = torch.zeros_like(rows)
        if self.shortest is not None and inner.env.training:
            length.random_(self.steps - self.shortest + 1, generator=inner.env.generator)
        inner.remember("length", rows, length)
        return inner.reset(rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data, length = inner.step(inputs, rows), inner.recall("length", rows) + 1
        inner.remember("length", rows, length)
        return {**data, "truncated": data["truncated"] | (length >= self.steps)}


class EpisodeCount(Live):
    """Shows at `out` how many episodes each env has ended since the last `Env.reset`."""

    def __init__(self, out: Key = "episode") -> None:
        super().__init__()
        self.out = out

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return with_spec(specs, self.out, Bounded(0, torch.inf, (), torch.int64), state=True)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        count = inner.recall("count", rows) + 1 if inner.memory else torch.zeros_like(rows)
        inner.remember("count", rows, count)
        return assign(inner.reset(rows), self.out, count)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        return assign(inner.step(inputs, rows), self.out, inner.recall("count", rows))


class EpisodeStatistics(Live):
    """Records `episode_return` and `episode_length` so far under `next`. They are final at `done`."""

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        specs = with_spec(specs, "episode_return", Unbounded(specs.reward.shape), state=False)
        return with_spec(specs, "episode_length", Bounded(0, torch.inf, (), torch.int64), state=False)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        totals = {
            "episode_return": inner.specs.reward.zero(rows.shape),
            "episode_length": torch.zeros_like(rows),
        }
        inner.remember("totals", rows, totals)
        return inner.reset(rows)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data, before = inner.step(inputs, rows), inner.recall("totals", rows)
        totals = {
            "episode_return": before["episode_return"] + data["reward"],
            "episode_length": before["episode_length"] + 1,
        }
        inner.remember("totals", rows, totals)
        return {**data, **totals}


class EndOfLife(Live):
    """Terminates the episode when the count at `key` falls, and lets the game go on in the next one.

    `game_over` under `next` marks the real endings. An env in evaluation plays whole games.
    """

    def __init__(self, key: Key = ("info", "lives")) -> None:
        super().__init__()
        self.key = key

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        try:
            state_spec_at(specs, self.key)
        except ValueError as error:
            raise ValueError(
                f'{error} An Atari env shows its lives if made with info_keys=["lives"].'
            ) from None
        return with_spec(specs, "game_over", Binary((), torch.bool), state=False)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        # The memory is empty after `Env.reset`, which always starts new games.
        if not inner.memory:
            state = inner.reset(rows)
        else:
            state, over = inner.recall("state", rows), (~inner.recall("paused", rows)).nonzero()[:, 0]
            if len(over):
                state = put(state, over, inner.reset(rows[over]))
        inner.remember("state", rows, state)
        inner.remember("paused", rows, torch.zeros_like(rows, dtype=torch.bool))
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        over = data["terminated"] | data["truncated"]
        lost = (lookup(data, self.key) < lookup(inner.recall("state", rows), self.key)) & inner.env.training
        inner.remember("state", rows, {key: data[key] for key in inner.specs.state})
        inner.remember("paused", rows, lost & ~over)
        return {**data, "terminated": data["terminated"] | lost, "game_over": over}


class Timing(Live):
    """Records under `next` how long the batch took: `step_seconds` within this transform, and `wait_seconds`
    outside it since the last step or reset, which is mostly the policy's time.
    """

    def __init__(self) -> None:
        super().__init__()
        self._returned = time.perf_counter()

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for key in ("step_seconds", "wait_seconds"):
            specs = with_spec(specs, key, Unbounded(), state=False)
        return specs

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        self._returned = _now(rows.device)
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        last, start = self._returned, _now(rows.device)
        data = inner.step(inputs, rows)
        self._returned = _now(rows.device)
        spans = {"step_seconds": self._returned - start, "wait_seconds": start - last}
        return {
            **data,
            **{key: torch.full(rows.shape, span, device=rows.device) for key, span in spans.items()},
        }


def _now(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()
