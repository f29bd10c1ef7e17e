"""Transforms in which one step of the caller is several steps of the simulator, or none."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Unbounded

from ..columns import Columns, from_tensordict, map_leaves, put, take
from ..specs import EnvSpecs
from ..transform import Inner
from .entries import Live, at_least, with_spec, with_unbounded_rewards, without_spec, wrapped

RESTART_LIMIT = 100
TURN_LIMIT = 10_000


class Repeat(Live):
    """Takes each action `steps` times, or until the episode ends, and adds up the rewards."""

    def __init__(self, steps: int) -> None:
        at_least(1, steps=steps)
        super().__init__()
        self.steps = steps

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return with_unbounded_rewards(specs)

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data, everywhere = inner.step(self._inputs(inputs, 0), rows), torch.ones_like(rows, dtype=torch.bool)
        for time in range(1, self.steps):
            left = data.get("agent_terminated")
            data = inner.step_again(data, self._inputs(inputs, time), rows, everywhere)
            if left is not None:
                # An agent's flag is raised for one step only, which need not be the last.
                data = {
                    **data,
                    "agent_terminated": map_leaves(torch.logical_or, left, data["agent_terminated"]),
                }
        return data

    def _inputs(self, inputs: Columns, time: int) -> Columns:
        return inputs


class Chunk(Repeat):
    """Takes `steps` actions at once, along a new first dimension. Those past an episode's end are dropped."""

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if "action_mask" in specs.state:
            raise ValueError("Chunk cannot serve an env with action masks: those of later steps are unknown.")
        action = specs.action.expand(self.steps, *specs.action.shape)
        return replace(super().transform_specs(specs), action=action)

    def _inputs(self, inputs: Columns, time: int) -> Columns:
        return {**inputs, "action": map_leaves(lambda chunk: chunk[:, time], inputs["action"])}


class Skip(Live):
    """Leaves an env as it is, with a reward of 0, wherever `condition` is true.

    `condition` takes the state with the policy's outputs, a TensorDict `[env]`, and gives bool `[env]`.
    """

    def __init__(self, condition: Callable[[TensorDictBase], Tensor]) -> None:
        super().__init__()
        self.condition = condition

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        return with_unbounded_rewards(specs)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        inner.remember("state", rows, state)
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        skipped = self.condition(wrapped(inputs, len(rows)))
        if skipped.dtype != torch.bool or skipped.shape != rows.shape:
            raise ValueError(
                f"The condition must give bool [{len(rows)}], not {skipped.dtype} {list(skipped.shape)}."
            )
        if not skipped.any():
            data = inner.step(inputs, rows)
        else:
            moving, flag = (~skipped).nonzero()[:, 0], torch.zeros_like(skipped)
            data = {**inner.recall("state", rows), **from_tensordict(inner.specs.outcome.zero((len(rows),)))}
            data.update(reward=inner.specs.reward.zero((len(rows),)), terminated=flag, truncated=flag.clone())
            if len(moving):
                data = put(data, moving, inner.step(take(inputs, moving), rows[moving]))
        inner.remember("state", rows, {key: data[key] for key in inner.specs.state})
        return data


class Opening(Live):
    """Plays the first steps of each episode, unseen. If that ends the episode, it starts another."""

    def _open(self, inner: Inner, data: Columns, rows: Tensor) -> Columns:
        """Goes on from `data`, which is a first state in the form of a step's result."""
        raise NotImplementedError

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state, waiting = self._attempt(inner, rows)
        for _ in range(RESTART_LIMIT):
            if len(waiting) == 0:
                return state
            again, ended = self._attempt(inner, rows[waiting])
            state, waiting = put(state, waiting, again), waiting[ended]
        raise RuntimeError(
            f"{RESTART_LIMIT} episodes in a row ended within the opening of {type(self).__name__}."
        )

    def _attempt(self, inner: Inner, rows: Tensor) -> tuple[Columns, Tensor]:
        blank = from_tensordict(inner.specs.step.exclude(*inner.specs.state).zero((len(rows),)))
        data = self._open(inner, {**blank, **inner.reset(rows)}, rows)
        ended = (data["terminated"] | data["truncated"]).nonzero()[:, 0]
        return {key: data[key] for key in inner.specs.state}, ended


class NoopStart(Opening):
    """Begins each episode with 1 to `max_steps` unrewarded steps of `action`, by default zeros."""

    def __init__(self, max_steps: int = 30, action: Any = None) -> None:
        at_least(1, max_steps=max_steps)
        super().__init__()
        self.max_steps, self.action = max_steps, action

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if reason := specs.action.mismatch(self._noop(specs), ()):
            raise ValueError(f"Zeros are no action of this env, so NoopStart needs action=. {reason}")
        return specs

    def _open(self, inner: Inner, data: Columns, rows: Tensor) -> Columns:
        noop = from_tensordict(self._noop(inner.specs))
        inputs = {"action": map_leaves(lambda leaf: leaf.expand(len(rows), *leaf.shape), noop)}
        last = torch.randint(self.max_steps, rows.shape, generator=inner.env.generator, device=rows.device)
        for time in range(int(last.max()) + 1):
            data = inner.step_again(data, inputs, rows, last >= time)
        return data

    def _noop(self, specs: EnvSpecs) -> Any:
        return specs.action.zero() if self.action is None else specs.action.encode(self.action)


class Opponent(Opening):
    """Turns a turn-based game into one for a single agent, by letting `policy` play the other seats.

    The agent has the seat `player`, or with None a random one in each episode. Its reward is all that its
    seat earns until its next turn. Without a policy, the others make random legal moves.
    """

    def __init__(
        self, policy: Callable[[TensorDictBase], TensorDictBase] | None = None, player: int | None = 0
    ) -> None:
        super().__init__()
        # In a tuple, so that a module's weights do not become part of the env's state.
        self._policy, self.player = (policy,), player

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if "player" not in specs.state or "agent_reward" not in specs.outcome:
            raise ValueError("Opponent needs a turn-based env, which gives 'player' and 'agent_reward'.")
        if self.player is not None and not 0 <= self.player < specs.state["player"].n:
            raise ValueError(f"There is no seat {self.player} among {specs.state['player'].n}.")
        specs = without_spec(without_spec(specs, "player"), "agent_reward")
        return with_spec(specs, "reward", Unbounded(), state=False)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        if self.player is None:
            seat = inner.specs.state["player"].rand(rows.shape, generator=inner.env.generator)
        else:
            seat = torch.full_like(rows, self.player)
        inner.remember("seat", rows, seat)
        return {key: value for key, value in super().reset(inner, rows).items() if key != "player"}

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = dict(self._open(inner, inner.step(inputs, rows), rows))
        del data["player"]
        data["reward"] = data.pop("agent_reward").gather(1, inner.recall("seat", rows)[:, None])[:, 0]
        return data

    def _open(self, inner: Inner, data: Columns, rows: Tensor) -> Columns:
        for _ in range(TURN_LIMIT):
            theirs = (data["player"] != inner.recall("seat", rows)) & ~(
                data["terminated"] | data["truncated"]
            )
            chosen = theirs.nonzero()[:, 0]
            if len(chosen) == 0:
                return data
            moves = self._moves(inner, take({key: data[key] for key in inner.specs.state}, chosen))
            action = put(from_tensordict(inner.specs.action.zero(rows.shape)), chosen, moves)
            data = inner.step_again(data, {"action": action}, rows, theirs)
        raise RuntimeError(f"The agent got no turn in {TURN_LIMIT:,} moves.")

    def _moves(self, inner: Inner, columns: Columns) -> Any:
        (policy,), state = self._policy, wrapped(columns, len(columns["player"]))
        if policy is None:
            mask, generator = state.get("action_mask", None), inner.env.generator
            return from_tensordict(inner.specs.action.rand(state.shape, generator=generator, mask=mask))
        with torch.no_grad():
            return from_tensordict(policy(state)["action"])
