"""Players that take turns. Each one's own turns form a stream, which is learned from like one agent's steps.

A turn's successor is the same player's next turn, and its reward is all that the player gets until then.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.utils import expand_as_right
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, map_leaves, put, take, to_device, to_tensordict

from ...data.task import Task
from .config import TeamConfig
from .layout import AgentGroup, Layout, form_groups, learned_rewards

_SHOWN = ("observation", "action_mask")
_KEPT = (*_SHOWN, "action", "draw", "log_prob", "memory")
_ENDING = (*_SHOWN, "player", "terminated", "truncated", "done")


def _where(condition: Tensor, chosen: Any, otherwise: Any) -> Any:
    return map_leaves(lambda a, b: torch.where(expand_as_right(condition, a), a, b), chosen, otherwise)


def _select(data: Columns, keys: tuple[str, ...]) -> Columns:
    return {key: data[key] for key in keys if key in data}


class TurnPolicy(nn.Module):
    """What a policy carries from step to step, such as memory, is kept for each player under `seats`."""

    def __init__(self, groups: list[AgentGroup], policies: list[nn.Module]) -> None:
        super().__init__()
        self.groups, self.policies = groups, nn.ModuleList(policies)
        self._players = sum(group.size for group in groups)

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
            observation = group.observation(shown["observation"], player)
            given = from_tensordict(policy(to_tensordict(own | {"observation": observation}, state.shape)))
            given = {key: value for key, value in given.items() if key not in (*_SHOWN, "is_init")}
            output = _where(player == group.start, given, output) if output else given
        if carried := output.get("next"):
            seats = seats or map_leaves(lambda x: x.new_zeros(len(x), self._players, *x.shape[1:]), carried)
            after = map_leaves(lambda old, new: old.index_put(movers, new), seats, carried)
            output |= {"seats": seats, "next": carried | {"seats": after}}
        return state.update(to_tensordict(output, state.shape))


class Turns(Layout):
    """A turn that is still open when a rollout ends is kept, and comes out with the one that closes it."""

    def __init__(self, task: Task, config: TeamConfig) -> None:
        self._config, self._players = config, task.specs.state["player"].n
        self.sides = [f"player_{number}" for number in range(self._players)]
        specs = task.observation_spec, task.action_spec
        self.groups = form_groups(
            "player", self.sides, *specs, shared=config.share_weights, numbered=config.agent_ids
        )
        shape = config.num_envs, self._players
        self._open, self._moved, self._earned = np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape)
        self._last_turns: Columns = {}

    def policy(self, policies: list[nn.Module]) -> nn.Module:
        return TurnPolicy(self.groups, policies)

    def rewards(self, agent_reward: Any) -> Mapping[str, Tensor]:
        return dict(zip(self.sides, agent_reward.unbind(-1), strict=True))

    def act_as(self, side: str, state: Columns, action: Any, otherwise: Any) -> Any:
        return _where(state["player"] == self.sides.index(side), action, otherwise)

    def seen(self, group: AgentGroup, rollout: TensorDict) -> TensorDict:
        player = rollout.get("player")
        observation = group.observation(from_tensordict(rollout.get("observation")), player)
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
        for state in (own, own["next"]):
            state["observation"] = group.observation(state["observation"], own["player"])
        return to_tensordict(own, own["player"].shape)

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
