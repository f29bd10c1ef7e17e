"""Who shares weights with whom, and what a team asks of the way that its env lays out agents."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs.columns import Columns
from rl_specs import Categorical, Composite, Spec

from ...data.task import Task
from ...errors import RunError


class TeamTask(Task):
    def check_agents(self) -> None:
        if not self.groups and "player" not in self.specs.state:
            raise RunError(f"{self.name} has one agent, but this algorithm is for several. Try ppo or dqn.")


@dataclass(frozen=True)
class AgentGroup:
    """The agents `start` to `start + size` of `env_group`, with one policy. To their member: the task."""

    name: str
    env_group: str
    start: int
    size: int
    observation_spec: Composite
    """`own` is one agent's observation, and `id`, if there is one, its number in the group."""
    action_spec: Spec

    @property
    def agents(self) -> slice:
        return slice(self.start, self.start + self.size)

    def observation(self, own: Any, number: Tensor) -> Columns:
        return {"own": own, "id": number} if "id" in self.observation_spec else {"own": own}


def form_groups(
    group: str, agents: Sequence[str], observation: Spec, action: Spec, *, shared: bool, numbered: bool
) -> list[AgentGroup]:
    """The whole group of the env as one group, or each of its agents as one."""
    spec = Composite(own=observation)
    if not shared:
        return [AgentGroup(name, group, start, 1, spec, action) for start, name in enumerate(agents)]
    if numbered and len(agents) > 1:
        spec = Composite(own=observation, id=Categorical(len(agents), device=observation.device))
    return [AgentGroup(group, group, 0, len(agents), spec, action)]


class Layout(ABC):
    groups: list[AgentGroup]
    sides: list[str]
    """The groups or the players: those whose returns are told apart."""

    @abstractmethod
    def policy(self, policies: list[nn.Module]) -> nn.Module:
        """A policy for the env, from a one-agent policy for each group."""

    @abstractmethod
    def rewards(self, agent_reward: Any) -> Mapping[str, Tensor]:
        """Each side's reward, from the env's entry `agent_reward`."""

    @abstractmethod
    def act_as(self, side: str, state: Columns, action: Any, otherwise: Any) -> Any:
        """The env's action in which `side` takes its part of `action`, and all others that of `otherwise`."""

    @abstractmethod
    def seen(self, group: AgentGroup, rollout: TensorDict) -> TensorDict:
        """The observations on which the group's agents acted in a fresh rollout, for normalisers."""

    @abstractmethod
    def arrange(self, rollout: TensorDict) -> TensorDict:
        """A fresh rollout as steps to learn from, `[stream, time]`. It is called once for each, in order."""

    @abstractmethod
    def view(self, group: AgentGroup, steps: TensorDict) -> TensorDict:
        """Arranged steps, or a sample of them, as one agent's.

        `mask` is the batch's own, if it has one. `present`, if there, is false where the agent took no part.
        """

    @abstractmethod
    def per_step(self, group: AgentGroup, steps: TensorDict, value: Tensor) -> Tensor:
        """A value for each step of a view as one for each of `steps`, summed over agents."""

    def rows(self, group: AgentGroup) -> int:
        """How many steps of the group's view one step of an env makes, at most."""
        return 1

    def state_dict(self) -> dict[str, Any]:
        """What `arrange` carries from one rollout to the next."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027 (most layouts carry nothing)
        pass


def learned_rewards(reward: Tensor, *, pooled: bool, clip: float | None) -> Tensor:
    """What each agent learns from, given the rewards `[..., agents]`. With `pooled`, their sum."""
    if pooled:
        reward = reward.sum(-1, keepdim=True).expand_as(reward)
    return reward if clip is None else reward.clamp(-clip, clip)
