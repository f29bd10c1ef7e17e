"""Groups of agents that act at once. A squad's agents are folded into the first dimension of the batch."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, map_leaves, to_tensordict

from ...data.task import Task
from .layout import Layout, Squad, form_squads, learned_rewards

if TYPE_CHECKING:
    from .team import TeamConfig

_WRITTEN = ("memory", "noise", "draw", "log_prob")
"""What one-agent policies write beside the action. A rollout has an entry for each squad under these keys."""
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


def _own(squad: Squad, grouped: Columns, dims: int) -> Any:
    """The squad's part of an entry that holds each group's."""
    return fold(
        map_leaves(lambda leaf: leaf.narrow(dims, squad.start, squad.size), grouped[squad.group]), dims
    )


def _one_agent(squad: Squad, state: Columns, dims: int) -> Columns:
    """What a state, a step or its `next` holds for the squad."""
    present = _own(squad, state["present"], dims)
    number = torch.arange(len(present), device=present.device) % squad.size
    number = number if dims == 1 else number.unsqueeze(1).expand_as(present)
    own = {
        "observation": squad.observation(_own(squad, state["observation"], dims), number),
        "present": present,
    }
    own |= {key: fold(state[key][squad.name], dims) for key in _WRITTEN if squad.name in state.get(key, ())}
    own |= {key: state[key].repeat_interleave(squad.size, 0) for key in _COMMON if key in state}
    if squad.group in state.get("action_mask", ()):
        own["action_mask"] = _own(squad, state["action_mask"], dims)
    return own


class GroupPolicy(nn.Module):
    def __init__(self, squads: list[Squad], policies: list[nn.Module]) -> None:
        super().__init__()
        self.squads, self.policies = squads, nn.ModuleList(policies)

    def forward(self, state: TensorDict) -> TensorDict:
        shown = from_tensordict(state)
        actions: dict[str, list] = {}
        written: Columns = {}
        for squad, policy in zip(self.squads, self.policies, strict=True):
            own = to_tensordict(_one_agent(squad, shown, 1), (len(state) * squad.size,))
            output, apart = from_tensordict(policy(own)), partial(unfold, agents=squad.size, dims=1)
            actions.setdefault(squad.group, []).append(apart(output["action"]))
            for key in output.keys() & _WRITTEN:
                written.setdefault(key, {})[squad.name] = apart(output[key])
            for key, value in output.get("next", {}).items():
                written.setdefault("next", {}).setdefault(key, {})[squad.name] = apart(value)
        written["action"] = {
            group: parts[0] if len(parts) == 1 else map_leaves(lambda *leaves: torch.cat(leaves, 1), *parts)
            for group, parts in actions.items()
        }
        for key, value in sorted(written.items()):
            state.set(key, to_tensordict(value, state.shape))
        return state


class Groups(Layout):
    """An arranged step's reward is a vector: each agent's in the order of the squads, and last the team's.

    A replay buffer then forms all of their n-step sums at once.
    """

    def __init__(self, task: Task, config: "TeamConfig") -> None:
        self._config, self.sides = config, list(task.groups)
        form = partial(form_squads, shared=config.share_weights, numbered=config.agent_ids)
        self.squads = [
            squad
            for group, agents in task.groups.items()
            for squad in form(group, agents, task.observation_spec[group][0], task.action_spec[group][0])
        ]
        sizes = [squad.size for squad in self.squads]
        self._offsets = {squad.name: sum(sizes[:number]) for number, squad in enumerate(self.squads)}

    def policy(self, policies: list[nn.Module]) -> nn.Module:
        return GroupPolicy(self.squads, policies)

    def rewards(self, agent_reward: Any) -> Mapping[str, Tensor]:
        return {group: agent_reward[group].sum(-1) for group in self.sides}

    def act_as(self, side: str, state: Columns, action: Any, otherwise: Any) -> Any:
        return {**otherwise, side: action[side]}

    def seen(self, squad: Squad, rollout: TensorDict) -> TensorDict:
        own = _one_agent(squad, from_tensordict(rollout.select("observation", "present")), 2)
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

    def view(self, squad: Squad, steps: TensorDict) -> TensorDict:
        data, dims = from_tensordict(steps), steps.ndim
        own, outcome = _one_agent(squad, data, dims), _one_agent(squad, data["next"], dims)
        for key, source in (("reward", "reward"), ("terminated", "ended")):
            outcome[key] = fold(data["next"][source].narrow(-1, self._offsets[squad.name], squad.size), dims)
        if "discount" in own:
            own["discount"] = torch.where(outcome["terminated"], 0.0, own["discount"])
        streams = data["env_id"].unsqueeze(-1) * squad.size + torch.arange(squad.size).to(data["env_id"])
        own |= {"action": _own(squad, data["action"], dims), "env_id": fold(streams, dims), "next": outcome}
        return to_tensordict(own, own["present"].shape)

    def per_step(self, squad: Squad, steps: TensorDict, value: Tensor) -> Tensor:
        return unfold(value, squad.size, steps.ndim).sum(-1)

    def rows(self, squad: Squad) -> int:
        return squad.size
