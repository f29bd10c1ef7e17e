"""The ways in which a planner tries action sequences without moving the env that it acts in."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_envs import Env, TensorEnv


class Outcome(NamedTuple):
    """Of one step of all sequences. What follows a sequence's end may be anything."""

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor


def in_model(model: Callable[..., Any], start: Any, actions: Any) -> Iterator[Outcome]:
    """`actions` is `[env * candidate, time]`, here and below, with each env's candidates together."""
    count = len(actions)
    observation = _repeated(start, count)
    for action in actions.unbind(1):
        result = model(observation, action)
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise ValueError(
                "A model must return (observation, reward) or (observation, reward, terminated)."
            )
        observation, reward = result[0], per_row("reward", result[1], count)
        never = torch.zeros_like(reward, dtype=torch.bool)
        ended = per_row("terminated", result[2], count).bool() if result[2:] else never
        yield Outcome(observation, reward, ended, never)


def in_tensor_env(env: TensorEnv, start: Any, actions: Any) -> Iterator[Outcome]:
    count = len(actions)
    _require_same(env.full_state.get("observation"), start)
    state = _repeated(TensorDict(env.full_state, [env.num_envs]), count).to_dict()
    for action in actions.unbind(1):
        result = env.transition(state, action if isinstance(action, Tensor) else action.to_dict())
        observation, terminated = result["observation"], result["terminated"]
        truncated = result.get("truncated", torch.zeros_like(terminated))
        if isinstance(observation, dict):
            observation = TensorDict(observation, [count])
        yield Outcome(observation, result["reward"], terminated, truncated)
        following, done = {key: result[key] for key in state}, terminated | truncated
        if done.any():
            # An env need not be able to step on from a final state.
            following = TensorDict(state, [count]).where(done, TensorDict(following, [count])).to_dict()
        state = following


def in_twin(env: Env, twin: Env, start: Any, actions: Any) -> Iterator[Outcome]:
    saved = env.state_dict()
    twin.train(env.training).load_state_dict(saved)
    present = twin.rollout(1)[:, 0].exclude("next", "action")
    _require_same(present.get("observation"), start)
    candidates, played = len(actions) // env.num_envs, []
    for candidate in range(candidates):
        twin.load_state_dict(saved)
        state, outcomes = present.copy(), []
        for action in actions[candidate::candidates].unbind(1):
            transition, state = twin.step(state.set("action", action))
            outcomes.append(transition.get("next").select(*Outcome._fields))
        played.append(torch.stack(outcomes, 1))
    outcome: Any
    for outcome in torch.stack(played, 1).flatten(0, 1).unbind(1):
        yield Outcome(*(outcome.get(key) for key in Outcome._fields))


def _repeated(rows: Any, count: int) -> Any:
    return rows.repeat_interleave(count // len(rows), dim=0)


def per_row(name: str, value: Tensor, count: int) -> Tensor:
    if value.shape not in ((count,), (count, 1)):
        raise ValueError(
            f"The {name} of {count} imagined steps has shape {list(value.shape)}, not [{count}]."
        )
    return value.reshape(count)


def _require_same(own: Any, given: Any) -> None:
    """A plan from the hidden state of some other env would look fine, and be worthless."""
    if own is not None:
        ours, theirs = (
            TensorDict({"observation": each.to_dict() if isinstance(each, TensorDictBase) else each})
            for each in (own, given)
        )
        pairs: Any = zip(
            ours.values(True, True, sort=True), theirs.values(True, True, sort=True), strict=False
        )
        if all(torch.equal(mine, other) for mine, other in pairs):
            return
    raise ValueError(
        "The planner's env is not in the state that it was asked to act on. Give it the very env that is "
        "stepped, in this process, or a model of the observations."
    )
