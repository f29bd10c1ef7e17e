"""Groups of agents that act at once. A group's agents are folded into the first dimension of the batch."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, map_leaves, to_tensordict

from ...data.task import Task
from .config import TeamConfig
from .layout import AgentGroup, Layout, form_groups, learned_rewards

_WRITTEN = ("memory", "noise", "draw", "log_prob")
"""What one-agent policies write beside the action. A rollout has an entry for each group under these keys."""
_COMMON = ("is_init", "mask", "weight", "discount", "truncated", "done")


def fold(value: Any, dims: int) -> Any:
    """`[batch, (time), agents, ...]` as `[batch * agents, (time), ...]`. With time, `dims` is 2."""
    return map_leaves(lambda leaf: (leaf if dims == 1 else leaf.movedim(dims, 1)).flatten(0, 1), value)


def unfold(value: Any, agents: int, dims: int) -> Any:
    """The inverse of `fold`."""

    def apart(leaf: Tensor) -> Tensor:
        leaf = leaf.unflatten(0, (-1, agents))
        return leaf if dims == 1 else leaf.movedim(1, dims)

    return map_leaves(apart, value)


def _own(group: AgentGroup, grouped: Columns, dims: int) -> Any:
    """The group's part of an entry that holds each group's."""
    return fold(
        map_leaves(lambda leaf: leaf.narrow(dims, group.start, group.size), grouped[group.env_group]), dims
    )


def _one_agent(group: AgentGroup, state: Columns, dims: int) -> Columns:
    """What a state, a step or its `next` holds for the group."""
    present = _own(group, state["present"], dims)
    number = torch.arange(len(present), device=present.device) % group.size
    number = number if dims == 1 else number.unsqueeze(1).expand_as(present)
    own = {
        "observation": group.observation(_own(group, state["observation"], dims), number),
        "present": present,
    }
    own |= {key: fold(state[key][group.name], dims) for key in _WRITTEN if group.name in state.get(key, ())}
    own |= {key: state[key].repeat_interleave(group.size, 0) for key in _COMMON if key in state}
    if group.env_group in state.get("action_mask", ()):
        own["action_mask"] = _own(group, state["action_mask"], dims)
    return own


class GroupPolicy(nn.Module):
    def __init__(self, groups: list[AgentGroup], policies: list[nn.Module]) -> None:
        super().__init__()
        self.groups, self.policies = groups, nn.ModuleList(policies)

    def forward(self, state: TensorDict) -> TensorDict:
        shown = from_tensordict(state)
        actions: dict[str, list] = {}
        written: Columns = {}
        for group, policy in zip(self.groups, self.policies, strict=True):
            own = to_tensordict(_one_agent(group, shown, 1), (len(state) * group.size,))
            output, apart = from_tensordict(policy(own)), partial(unfold, agents=group.size, dims=1)
            actions.setdefault(group.env_group, []).append(apart(output["action"]))
            for key in output.keys() & _WRITTEN:
                written.setdefault(key, {})[group.name] = apart(output[key])
            for key, value in output.get("next", {}).items():
                written.setdefault("next", {}).setdefault(key, {})[group.name] = apart(value)
        written["action"] = {
            group: parts[0] if len(parts) == 1 else map_leaves(lambda *leaves: torch.cat(leaves, 1), *parts)
            for group, parts in actions.items()
        }
        for key, value in sorted(written.items()):
            state.set(key, to_tensordict(value, state.shape))
        return state


class Groups(Layout):
    """An arranged step's reward is a vector: each agent's in the order of the groups, and last the team's.

    A replay buffer then forms all of their n-step sums at once.
    """

    def __init__(self, task: Task, config: TeamConfig) -> None:
        self._config, self.sides = config, list(task.groups)
        form = partial(form_groups, shared=config.share_weights, numbered=config.agent_ids)
        self.groups = [
            group
            for name, agents in task.groups.items()
            for group in form(name, agents, task.observation_spec[name][0], task.action_spec[name][0])
        ]
        sizes = [group.size for group in self.groups]
        self._offsets = {group.name: sum(sizes[:number]) for number, group in enumerate(self.groups)}

    def policy(self, policies: list[nn.Module]) -> nn.Module:
        return GroupPolicy(self.groups, policies)

    def rewards(self, agent_reward: Any) -> Mapping[str, Tensor]:
        return {group: agent_reward[group].sum(-1) for group in self.sides}

    def act_as(self, side: str, state: Columns, action: Any, otherwise: Any) -> Any:
        return {**otherwise, side: action[side]}

    def seen(self, group: AgentGroup, rollout: TensorDict) -> TensorDict:
        own = _one_agent(group, from_tensordict(rollout.select("observation", "present")), 2)
        return to_tensordict(
            {"observation": own["observation"], "mask": own["present"]}, own["present"].shape
        )

    def arrange(self, rollout: TensorDict) -> TensorDict:
        steps = from_tensordict(rollout)
        outcome, config = steps["next"], self._config

        def joined(grouped: Columns) -> Tensor:
            return torch.cat([grouped[group] for group in self.sides], -1)

        present, earned = joined(steps["present"]), joined(outcome.pop("agent_reward"))
        earned = learned_rewards(earned, pooled=config.team_reward, clip=config.reward_clip)
        outcome["reward"] = torch.cat(
            (torch.where(present, earned, 0.0), outcome["reward"].unsqueeze(-1)), -1
        )
        # An absent agent counts as ended, so that an n-step return does not bootstrap from beyond its death.
        outcome["ended"] = (
            joined(outcome.pop("agent_terminated")) | ~present | outcome["terminated"].unsqueeze(-1)
        )
        return to_tensordict(steps, rollout.shape)

    def view(self, group: AgentGroup, steps: TensorDict) -> TensorDict:
        data, dims = from_tensordict(steps), steps.ndim
        own, outcome = _one_agent(group, data, dims), _one_agent(group, data["next"], dims)
        for key, source in (("reward", "reward"), ("terminated", "ended")):
            outcome[key] = fold(data["next"][source].narrow(-1, self._offsets[group.name], group.size), dims)
        if "discount" in own:
            own["discount"] = torch.where(outcome["terminated"], 0.0, own["discount"])
        streams = data["env_id"].unsqueeze(-1) * group.size + torch.arange(group.size).to(data["env_id"])
        own |= {"action": _own(group, data["action"], dims), "env_id": fold(streams, dims), "next": outcome}
        return to_tensordict(own, own["present"].shape)

    def per_step(self, group: AgentGroup, steps: TensorDict, value: Tensor) -> Tensor:
        return unfold(value, group.size, steps.ndim).sum(-1)

    def rows(self, group: AgentGroup) -> int:
        return group.size
