"""Unity ML-Agents, through `mlagents_envs`' low-level interface."""

from typing import Any

import numpy as np
import torch

from rl_specs import Bounded, Composite, MultiCategorical, Spec, Unbounded

from ..columns import Columns, map_leaves, put, take
from ..errors import unknown
from ..specs import EnvSpecs, flags
from .lockstep import LockstepEnv

# Steps that the scene may take without our agents' asking for a decision.
_PATIENCE = 10_000


class Unity(LockstepEnv):
    """Each agent of one behaviour is one env of the batch, as in scenes that copy a training area.

    An agent's reward includes its team's. The agents must ask for decisions at the same steps.
    Those of other behaviours get zero actions.
    """

    numpy = True

    def __init__(self, env: Any, *, device: torch.device | str = "cpu", behavior: str | None = None) -> None:
        env.reset()
        known = list(env.behavior_specs)
        if behavior is None and len(known) != 1:
            raise ValueError(f"The scene has the behaviours {known}. Choose one with behavior=.")
        self._behavior = behavior or known[0]
        if self._behavior not in known:
            raise unknown("behaviour", self._behavior, known)
        spec = env.behavior_specs[self._behavior]
        self._actions = spec.action_spec
        actions: dict[str, Spec] = {}
        if self._actions.continuous_size:
            actions["continuous"] = Bounded(-1.0, 1.0, (self._actions.continuous_size,))
        state: dict[str, Any] = {
            "observation": Composite([Unbounded(o.shape) for o in spec.observation_specs])
        }
        if branches := self._actions.discrete_branches:
            actions["discrete"] = MultiCategorical(list(branches))
            state["action_mask"] = {"discrete": flags(sum(branches))}
        count = len(env.get_steps(self._behavior)[0])
        if count == 0:
            raise ValueError(f"No agent of {self._behavior!r} asks for a decision after a reset.")
        super().__init__(env, EnvSpecs(Composite(state), Composite(actions)), num_envs=count, device=device)
        self._ids: list[int] = []
        self._order = np.arange(count)  # The row of each agent, in the order that Unity last listed them.

    def _reset_rows(self, rows: np.ndarray, seeds: list[int] | None) -> Columns:
        if len(rows) < self.num_envs:
            raise self._cannot_reset_rows()
        self.simulator.reset()
        decisions, _ = self.simulator.get_steps(self._behavior)
        self._ids = decisions.agent_id.tolist()
        return self._states(decisions)

    def _step_all(self, action: Columns) -> tuple[Columns, Columns]:
        actions = self._actions.empty_action(self.num_envs)
        for kind, values in action.items():
            getattr(actions, kind)[:] = values[self._order]
        self.simulator.set_actions(self._behavior, actions)
        decisions, endings = self._run_to_decision()
        if gone := [self._ids[row] for row in endings if self._ids[row] not in decisions]:
            raise RuntimeError(
                f"Agent {gone[0]} ended its episode and began no other, as one does that the scene disables. "
                "Keep it in the scene until its team's episode ends."
            )
        states = self._states(decisions)
        reward = (decisions.reward + decisions.group_reward)[np.argsort(self._order)].astype(np.float32)
        data = {**states, "reward": reward, "terminated": self._never, "truncated": self._never}
        for row, ending in endings.items():
            final = {
                "observation": {str(i): np.float32(part) for i, part in enumerate(ending.obs)},
                "reward": np.float32(ending.reward + ending.group_reward),
                "terminated": not ending.interrupted,
                "truncated": bool(ending.interrupted),
            }
            final = map_leaves(lambda leaf: np.array([leaf]), final)
            data |= put({key: data[key] for key in final}, np.array([row]), final)
        return data, states

    def _run_to_decision(self) -> tuple[Any, dict[int, Any]]:
        """Endings arrive as they happen, often in steps between two decisions."""
        endings: dict[int, Any] = {}
        for _ in range(_PATIENCE):
            self.simulator.step()
            decisions, terminals = self.simulator.get_steps(self._behavior)
            for agent in terminals:
                if agent in self._ids:
                    endings.setdefault(self._ids.index(agent), terminals[agent])
            if len(decisions):
                # An agent that was destroyed and spawned again has a new id.
                ids = set(decisions.agent_id.tolist())
                vacant = [row for row in endings if self._ids[row] not in ids]
                for row, agent in zip(vacant, sorted(ids - set(self._ids)), strict=False):
                    self._ids[row] = agent
                return decisions, endings
        raise RuntimeError(f"No agent of {self._behavior!r} asked for a decision in {_PATIENCE} steps.")

    def _states(self, decisions: Any) -> Columns:
        ids, rows = decisions.agent_id.tolist(), {agent: row for row, agent in enumerate(self._ids)}
        if len(ids) != self.num_envs or set(ids) != set(rows):
            raise RuntimeError(
                f"{len(ids)} agents asked for a decision, but the batch is the same {self.num_envs} at every "
                "step. Give all agents of the behaviour one decision period and no offset."
            )
        self._order = np.array([rows[agent] for agent in ids])
        state = {
            "observation": {str(i): np.asarray(part, np.float32) for i, part in enumerate(decisions.obs)}
        }
        if branches := self._actions.discrete_branches:
            # Unity marks the actions that are *not* available.
            barred = decisions.action_mask or [np.zeros((self.num_envs, sum(branches)), bool)]
            state["action_mask"] = {"discrete": ~np.concatenate(barred, -1)}
        return take(state, np.argsort(self._order))
