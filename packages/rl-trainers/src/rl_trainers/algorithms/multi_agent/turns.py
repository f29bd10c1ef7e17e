"""Players that take turns. Each one's own turns form a stream, which is learned from like one agent's steps.

A turn's successor is the same player's next turn, and its reward is all that the player gets until then.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import expand_as_right
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, map_leaves, put, take, to_device, to_tensordict
from rl_specs import Composite

from ...data.task import Task
from .config import TeamConfig
from .layout import AgentGroup, Layout, form_groups, learned_rewards

_SHOWN = ("observation", "action_mask")
_WRITTEN = ("draw", "log_prob", "memory")
_KEPT = (*_SHOWN, "action", *_WRITTEN)
_ENDING = (*_SHOWN, "player", "terminated", "truncated", "done")


def _where(condition: Tensor, chosen: Any, otherwise: Any) -> Any:
    return map_leaves(lambda a, b: torch.where(expand_as_right(condition, a), a, b), chosen, otherwise)


def _select(data: Columns, keys: tuple[str, ...]) -> Columns:
    return {key: data[key] for key in keys if key in data}


def _numbered(group: AgentGroup, observation: Any, player: Tensor) -> Columns:
    return group.observation(observation, (player - group.start).clamp(0, group.size - 1))


def _seats(group: AgentGroup) -> list[str]:
    return [f"player_{number}" for number in range(group.start, group.start + group.size)]


def _of_group(group: AgentGroup, state: Columns, player: Tensor) -> Columns:
    """Among unlike players, the env's entries have a part for each, and the policy's for each group."""
    first, *others = _seats(group)
    own = {key: value for key, value in state.items() if key not in _KEPT}
    for key in (*_SHOWN, "action"):
        if first in state.get(key, ()):
            own[key] = state[key][first]
            for number, seat in enumerate(others, group.start + 1):
                own[key] = _where(player == number, state[key][seat], own[key])
    return own | {key: state[key][group.name] for key in _WRITTEN if group.name in state.get(key, ())}


class TurnPolicy(nn.Module):
    """What a policy carries from step to step, such as memory, is kept for each player under `seats`."""

    def __init__(self, groups: list[AgentGroup], policies: list[nn.Module], players: int) -> None:
        super().__init__()
        self.groups, self.policies, self._players = groups, nn.ModuleList(policies), players

    def forward(self, state: TensorDict) -> TensorDict:
        shown = from_tensordict(state)
        player, seats = shown["player"], shown.get("seats", {})
        movers = torch.arange(len(player), device=player.device), player
        seats = map_leaves(
            lambda leaf: torch.where(expand_as_right(shown["is_init"], leaf), 0.0, leaf), seats
        )
        own = _select(shown, (*_SHOWN, "is_init")) | take(seats, movers)
        output: Columns = {}
        for group, policy in zip(self.groups, self.policies, strict=True):
            observation = _numbered(group, shown["observation"], player)
            given = from_tensordict(policy(to_tensordict(own | {"observation": observation}, state.shape)))
            given = {key: value for key, value in given.items() if key not in (*_SHOWN, "is_init")}
            output = _where(player == group.start, given, output) if output else given
        if carried := output.get("next"):
            seats = seats or map_leaves(lambda x: x.new_zeros(len(x), self._players, *x.shape[1:]), carried)
            after = map_leaves(lambda old, new: old.index_put(movers, new), seats, carried)
            output |= {"seats": seats, "next": carried | {"seats": after}}
        return state.update(to_tensordict(output, state.shape))


class UnlikeTurnPolicy(nn.Module):
    """Each group acts in every env, and the env takes the action of the player to move."""

    def __init__(self, groups: list[AgentGroup], policies: list[nn.Module], players: int) -> None:
        super().__init__()
        pairs = zip(groups, policies, strict=True)
        self.groups = groups
        self.policies = nn.ModuleList(TurnPolicy([group], [policy], players) for group, policy in pairs)

    def forward(self, state: TensorDict) -> TensorDict:
        shown, inputs = from_tensordict(state), (*_SHOWN, "player", "is_init")
        written: Columns = {"action": {}}
        for group, policy in zip(self.groups, self.policies, strict=True):
            own = _of_group(group, _select(shown, inputs), shown["player"])
            if group.name in shown.get("seats", ()):
                own["seats"] = shown["seats"][group.name]
            output = from_tensordict(policy(to_tensordict(own, state.shape)))
            written["action"] |= dict.fromkeys(_seats(group), output.pop("action"))
            for key, value in output.pop("next", {}).items():
                written.setdefault("next", {}).setdefault(key, {})[group.name] = value
            for key in [key for key in output if key not in inputs]:
                written.setdefault(key, {})[group.name] = output[key]
        for key, value in written.items():
            state.set(key, to_tensordict(value, state.shape))
        return state


class Turns(Layout):
    """A turn that is still open when a rollout ends is kept, and comes out with the one that closes it."""

    def __init__(self, task: Task, config: TeamConfig) -> None:
        self._config, self._players = config, task.specs.state["player"].n
        self.sides = [f"player_{number}" for number in range(self._players)]
        specs = task.observation_spec, task.action_spec
        self._unlike = all(isinstance(spec, Composite) and set(spec) == set(self.sides) for spec in specs)
        if self._unlike:
            self.groups = self._unlike_groups(task)
        else:
            self.groups = form_groups(
                "player", self.sides, *specs, shared=config.share_weights, numbered=config.agent_ids
            )
        shape = config.num_envs, self._players
        self._open, self._moved, self._earned = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape)
        self._last_turns: Columns = {}

    def _unlike_groups(self, task: Task) -> list[AgentGroup]:
        """Neighbours with equal specs can share weights."""
        masked, config = task.specs.state.get("action_mask", ()), self._config

        def kind(side: str) -> tuple:
            return task.observation_spec[side], task.action_spec[side], side in masked

        groups: list[AgentGroup] = []
        for (observation, action, _), run in groupby(self.sides, kind):
            sides, start = list(run), sum(group.size for group in groups)
            name = sides[0] if len(sides) == 1 else f"{sides[0]}_to_{start + len(sides) - 1}"
            formed = form_groups(
                name, sides, observation, action, shared=config.share_weights, numbered=config.agent_ids
            )
            groups += [replace(group, start=start + group.start) for group in formed]
        return groups

    def _own(self, group: AgentGroup, state: Columns, player: Tensor) -> Columns:
        own = _of_group(group, state, player) if self._unlike else state
        return own | {"observation": _numbered(group, own["observation"], player)}

    def policy(self, policies: list[nn.Module]) -> nn.Module:
        return (UnlikeTurnPolicy if self._unlike else TurnPolicy)(self.groups, policies, self._players)

    def rewards(self, agent_reward: Any) -> Mapping[str, Tensor]:
        return dict(zip(self.sides, agent_reward.unbind(-1), strict=True))

    def act_as(self, side: str, state: Columns, action: Any, otherwise: Any) -> Any:
        return _where(state["player"] == self.sides.index(side), action, otherwise)

    def seen(self, group: AgentGroup, rollout: TensorDict) -> TensorDict:
        player = rollout.get("player")
        observation = self._own(group, from_tensordict(rollout.select("observation")), player)["observation"]
        return to_tensordict({"observation": observation, "mask": _plays(group, player)}, rollout.shape)

    def arrange(self, rollout: TensorDict) -> TensorDict:
        """`[env * players, turns]`, padded at the end of each row, with `mask` false on the padding."""
        steps = from_tensordict(rollout)
        outcome, env_id = steps["next"], steps["env_id"][:, 0]
        found = (torch.from_numpy(array).to(env_id.device) for array in self._follow(steps))
        first, began, earned, left_open = found
        turns = _select(steps, _KEPT) | {"is_init": first, "next": _select(outcome, ("memory",))}
        turns = self._after_open_turns(turns, env_id, left_open)
        closed = (began < 0).byte().argsort(dim=-1, stable=True)[..., : self._width(began >= 0)]
        began, envs = began.gather(-1, closed), torch.arange(len(env_id), device=env_id.device).view(-1, 1, 1)
        mask, player = began >= 0, torch.arange(self._players).to(env_id).view(1, -1, 1).expand_as(began)
        turns = take(turns, (envs, began.clamp(min=0)))
        ending = take(_select(outcome, _ENDING), (envs, closed))
        # A game's last observation is one player's. If time ran out, the others bootstrap from their last.
        shown = _where(ending.pop("player") == player, _select(ending, _SHOWN), _select(turns, _SHOWN))
        reward = torch.where(mask, earned.gather(-1, closed), 0.0).float()
        turns["next"] |= ending | shown | {"reward": reward}
        streams = env_id.view(-1, 1, 1) * self._players + player
        turns |= {"is_init": turns["is_init"] & mask, "mask": mask, "player": player, "env_id": streams}
        return to_tensordict(map_leaves(lambda leaf: leaf.flatten(0, 1), turns), mask.flatten(0, 1).shape)

    def _follow(self, steps: Columns) -> tuple[np.ndarray, ...]:
        """Goes through a rollout. Turns are numbered: first each player's open one, then the rollout's steps.

        Returns whether each step is its player's first of the game, `[env, time]`; the turn that each step
        closes for each player, or -1, and its reward, `[env, player, time]`; and the turns left open.
        """
        outcome, config = steps["next"], self._config
        reward = learned_rewards(outcome["agent_reward"], pooled=config.team_reward, clip=config.reward_clip)
        columns = steps["env_id"][:, 0], steps["is_init"], steps["player"], outcome["player"], outcome["done"]
        env_id, is_init, mover, following, done, rewards = (x.numpy(force=True) for x in (*columns, reward))
        envs, seats, length = np.arange(len(env_id)), np.arange(self._players), mover.shape[1]
        opened = np.where(self._open[env_id], seats, -1)
        moved, earned = self._moved[env_id], self._earned[env_id]
        first = np.empty_like(is_init)
        began, totals = np.empty((*opened.shape, length), np.int64), np.empty((*opened.shape, length))
        for time in range(length):
            # A turn that is open here was cut off by a restart of the env, and is dropped.
            opened[is_init[:, time]], moved[is_init[:, time]] = -1, False
            at = envs, mover[:, time]
            first[:, time] = ~moved[at]
            opened[at], moved[at], earned[at] = self._players + time, True, 0.0
            earned += rewards[:, time]
            closes = done[:, time, None] | (following[:, time, None] == seats)
            began[..., time], totals[..., time] = np.where(closes, opened, -1), earned
            opened[closes] = -1
        self._open[env_id], self._moved[env_id], self._earned[env_id] = opened >= 0, moved, earned
        return first, began, totals, opened

    def _after_open_turns(self, turns: Columns, env_id: Tensor, left_open: Tensor) -> Columns:
        """The rollout's turns as `_follow` numbers them. Keeps those that are left open."""
        kept = self._last_turns or map_leaves(lambda x: x.new_zeros(*self._open.shape, *x.shape[2:]), turns)
        turns = map_leaves(lambda old, new: torch.cat((old[env_id], new), 1), kept, turns)
        envs = torch.arange(len(env_id), device=env_id.device).unsqueeze(1)
        self._last_turns = put(kept, env_id, take(turns, (envs, left_open.clamp(min=0))))
        return turns

    def _width(self, closed: Tensor) -> int:
        """Room for the longest row, in whole sequences as far as the rollout is made of those."""
        unit = 1 if self._config.memory == "none" else self._config.sequence_length
        return -(-max(int(closed.sum(-1).max()), 1) // unit) * unit

    def view(self, group: AgentGroup, steps: TensorDict) -> TensorDict:
        own = from_tensordict(steps)
        if group.size < self._players:
            own = take(own, _rows(group, steps))
        player = own["player"]
        own = self._own(group, own, player) | {"next": self._own(group, own["next"], player)}
        return to_tensordict(own, player.shape)

    def per_step(self, group: AgentGroup, steps: TensorDict, value: Tensor) -> Tensor:
        return value.new_zeros(steps.shape).index_put((_rows(group, steps),), value)

    def state_dict(self) -> dict[str, Any]:
        arrays = {"open": self._open, "moved": self._moved, "earned": self._earned}
        return map_leaves(torch.from_numpy, arrays) | {"turns": self._last_turns}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._open, self._moved, self._earned = (state[key].numpy() for key in ("open", "moved", "earned"))
        self._last_turns = to_device(state["turns"], torch.device(self._config.device))


def _plays(group: AgentGroup, player: Tensor) -> Tensor:
    return (player >= group.start) & (player < group.start + group.size)


def _rows(group: AgentGroup, steps: TensorDict) -> Tensor:
    """The rows that are the group's. All steps of a row are one player's."""
    return _plays(group, steps.get("player").reshape(len(steps), -1)[:, 0]).nonzero()[:, 0]
