"""Probes for teams: a game that needs coordination, and one whose agents come and go."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, Spec, Unbounded

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


class _Team(TensorEnv):
    """One group, `agent`, whose members see `features` flags and take one of two actions."""

    def __init__(
        self, agents: int, features: int, num_envs: int, device: torch.device | str, **shared: Spec
    ) -> None:
        flags = Composite(agent=Binary((agents,), torch.bool))
        specs = EnvSpecs(
            Composite(
                shared, observation=Composite(agent=Bounded(0.0, 1.0, (agents, features))), present=flags
            ),
            Composite(agent=Categorical(2, (agents,))),
            outcome=Composite(agent_reward=Composite(agent=Unbounded((agents,))), agent_terminated=flags),
        )
        self.groups = {"agent": [f"agent_{number}" for number in range(agents)]}
        super().__init__(specs, num_envs=num_envs, device=device)

    def _outcome(self, rewards: Tensor, ended: Tensor, terminated: Tensor) -> Columns:
        per_agent = {"agent_reward": {"agent": rewards}, "agent_terminated": {"agent": ended}}
        return {**per_agent, "reward": rewards.sum(-1), "terminated": terminated}


class TwoStep(_Team):
    """The game of the QMIX paper (Rashid et al., 2018), whose best policy no sum of agents' values describes.

    The first agent's first action picks the second step's game. In game 0 the team gets 7. In game 1 it gets
    8 if both agents take action 1, 1 if one does, and else 0.
    """

    optimal_return = 8.0

    def __init__(self, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        super().__init__(2, 3, num_envs, device, global_state=Bounded(0.0, 1.0, (3,)))
        self._payoffs = torch.tensor([[0.0, 0.0, 0.0], [7.0, 7.0, 7.0], [0.0, 1.0, 8.0]], device=self.device)

    def initial(self, count: int) -> Columns:
        start = torch.zeros(count, dtype=torch.int64, device=self.device)
        return self._state_of(start, start == 0)

    def transition(self, state: Columns, action: Columns) -> Columns:
        stage, chosen = state["global_state"].argmax(-1), action["agent"]
        over = stage > 0
        halves = (self._payoffs[stage, chosen.sum(-1)] / 2).unsqueeze(-1).repeat(1, 2)
        following = self._state_of(torch.where(over, stage, 1 + chosen[:, 0]), ~over)
        return following | self._outcome(halves, ~following["present"]["agent"], over)

    def _state_of(self, stage: Tensor, playing: Tensor) -> Columns:
        code = F.one_hot(stage, 3).float()
        return {
            "observation": {"agent": code.unsqueeze(1).repeat(1, 2, 1)},
            "present": {"agent": playing.unsqueeze(1).repeat(1, 2)},
            "global_state": code,
        }


class Relay(_Team):
    """Agent `i` joins at step `i` and acts twice. Action 1 earns 1 and lets it live; action 0 kills it.

    An agent sees whether it is its first or its second step. What it is worth does not depend on the others:
    `1 + gamma` at the first and 1 at the second.
    """

    def __init__(self, *, agents: int = 3, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        if agents < 1:
            raise ValueError(f"A team needs at least one agent, not {agents}.")
        super().__init__(agents, 2, num_envs, device)
        self.optimal_return = 2.0 * agents
        self._joins = torch.arange(agents, device=self.device)

    def initial(self, count: int) -> Columns:
        age = -self._joins.repeat(count, 1)
        return self._state_of(age, age == 0)

    def transition(self, state: Columns, action: Columns) -> Columns:
        age, present = state["age"] + 1, state["present"]["agent"]
        scores = present & (action["agent"] == 1)
        stays = scores & (age == 1)
        outcome = self._outcome(scores.float(), present & ~stays, age[:, -1] == 2)
        return self._state_of(age, stays | (age == 0)) | outcome

    def _state_of(self, age: Tensor, present: Tensor) -> Columns:
        # The absent look like newcomers, so that learning from them, or bootstrapping from them, shows.
        seen = F.one_hot((present & (age == 1)).long(), 2).float()
        return {"observation": {"agent": seen}, "present": {"agent": present}, "age": age}
