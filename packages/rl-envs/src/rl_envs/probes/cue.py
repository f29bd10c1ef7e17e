"""Probes for policies: the observation shows which action is right."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Generator, Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, Spec, Unbounded

from ..columns import Columns, map_leaves
from ..errors import unknown
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv
from .answers import CUES, answers

# The symbols shown are the cues, then these two.
WAIT, CHOOSE = CUES, CUES + 1
SYMBOLS = CUES + 2


def _pictures(kind: str) -> tuple[Spec, Any]:
    """The observation spec, and the observation for each symbol."""
    symbol, codes = torch.arange(SYMBOLS), torch.eye(SYMBOLS)
    match kind:
        case "vector":
            return Bounded(0.0, 1.0, (SYMBOLS,)), codes
        case "discrete":
            return Categorical(SYMBOLS), symbol
        case "dict":
            # Neither entry is enough by itself.
            spec = Composite(row=Categorical(3), column=Bounded(0.0, 1.0, (2,)))
            return spec, {"row": symbol // 2, "column": torch.eye(2)[symbol % 2]}
        case "pixels":
            lit = codes.reshape(SYMBOLS, 3, 2).repeat_interleave(4, 1).repeat_interleave(6, 2)
            return Bounded(0, 255, (12, 12, 3), torch.uint8), (lit[..., None].repeat(1, 1, 1, 3) * 255).byte()
    raise unknown("kind of observation", kind, ["vector", "discrete", "dict", "pixels"])


class _Puzzle:
    """The cue task for a tensor of cues of any shape, so that it serves one agent or a group."""

    def __init__(
        self, action: str, observation: str, delay: int, masked: bool, device: torch.device | str
    ) -> None:
        if delay < 0:
            raise ValueError(f"delay must not be negative, but is {delay}.")
        self.answers, self._delay, self._masked = answers(action, masked, device), delay, masked
        observation_spec, pictures = _pictures(observation)
        self._pictures = map_leaves(lambda leaf: leaf.to(device), pictures)
        self.shown = {"observation": observation_spec.to(device)}
        if masked:
            self.shown["action_mask"] = self.answers.mask_spec

    def start(self, shape: tuple[int, ...], generator: Generator) -> Columns:
        cue = torch.randint(CUES, shape, generator=generator, device=generator.device)
        return self._state_of(cue, torch.zeros_like(cue), generator)

    def advance(self, state: Columns, action: Any, generator: Generator, present: Any = True) -> Columns:
        if self._masked and (present & ~self.answers.legal(state["action_mask"], action)).any():
            raise ValueError("An action was chosen that action_mask forbids.")
        last = state["time"] == self._delay
        reward = torch.where(last & present, self.answers.score(state["cue"], action), 0.0)
        return {
            **self._state_of(state["cue"], state["time"] + 1, generator),
            "reward": reward,
            "terminated": last,
        }

    def _state_of(self, cue: Tensor, time: Tensor, generator: Generator) -> Columns:
        symbol = torch.where(time == 0, cue, torch.where(time == self._delay, CHOOSE, WAIT))
        state = {
            "observation": map_leaves(lambda leaf: leaf[symbol], self._pictures),
            "cue": cue,
            "time": time,
        }
        if self._masked:
            state["action_mask"] = self.answers.sample_mask(cue, generator)
        return state


class Cue(TensorEnv):
    """Shows one of four cues. The action `delay` steps later ends the episode and scores 1 if it is right."""

    optimal_return = 1.0

    def __init__(
        self,
        *,
        action: str = "discrete",
        observation: str = "vector",
        delay: int = 0,
        masked: bool = False,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        self._puzzle = _Puzzle(action, observation, delay, masked, device)
        specs = EnvSpecs(Composite(self._puzzle.shown), self._puzzle.answers.spec)
        super().__init__(specs, num_envs=num_envs, device=device)

    def expert(self, state: TensorDictBase) -> TensorDictBase:
        """A policy that earns `optimal_return` in this env, by looking at its hidden state."""
        return state.set("action", self._puzzle.answers.right(self.full_state["cue"]))

    def initial(self, count: int) -> Columns:
        return self._puzzle.start((count,), self.generator)

    def transition(self, state: Columns, action: Any) -> Columns:
        return self._puzzle.advance(state, action, self.generator)


class TeamCue(TensorEnv):
    """Each agent answers a cue of its own, and the team's reward is the mean of their scores.

    `action` may map group names to kinds, for groups of unlike agents. With `shared`, the agents get equal
    parts of the team's reward instead of their own. With `absent`, each agent after a group's first sits out
    half of the episodes.
    """

    optimal_return = 1.0

    def __init__(
        self,
        *,
        agents: int = 2,
        action: str | Mapping[str, str] = "discrete",
        observation: str = "vector",
        delay: int = 0,
        masked: bool = False,
        shared: bool = False,
        absent: bool = False,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        kinds = {"agent": action} if isinstance(action, str) else action
        if agents < 1 or not kinds:
            raise ValueError(f"A team needs at least one group and one agent, not {len(kinds)} and {agents}.")
        self._puzzles = {
            group: _Puzzle(kind, observation, delay, masked, device) for group, kind in kinds.items()
        }
        self._agents, self._shared, self._absent = agents, shared, absent
        self.groups = {group: [f"{group}_{number}" for number in range(agents)] for group in kinds}
        super().__init__(self._specs(device), num_envs=num_envs, device=device)

    def expert(self, state: TensorDictBase) -> TensorDictBase:
        """A policy that earns `optimal_return` in this env, by looking at its hidden state."""
        cues = self.full_state["cue"]
        right: Any = {group: puzzle.answers.right(cues[group]) for group, puzzle in self._puzzles.items()}
        return state.set("action", right)

    def initial(self, count: int) -> Columns:
        shape = (count, self._agents)
        states = {group: puzzle.start(shape, self.generator) for group, puzzle in self._puzzles.items()}
        for state in states.values():
            drawn = torch.rand(shape, generator=self.generator, device=self.device)
            drawn[:, 0] = 0
            state["present"] = drawn < (0.5 if self._absent else 1.0)
        return _transposed(states)

    def transition(self, state: Columns, action: Any) -> Columns:
        present, states = state["present"], _transposed(state)
        results = {
            group: puzzle.advance(states[group], action[group], self.generator, present[group])
            for group, puzzle in self._puzzles.items()
        }
        result = _transposed(results)
        count = torch.cat(list(present.values()), -1).sum(-1, keepdim=True)
        rewards = map_leaves(lambda score: score / count, result["reward"])
        total = torch.cat(list(rewards.values()), -1).sum(-1, keepdim=True)
        if self._shared:
            rewards = map_leaves(lambda here: torch.where(here, total / count, 0.0), present)
        ended = result["terminated"]
        outcome = {"agent_reward": rewards, "agent_terminated": map_leaves(torch.logical_and, ended, present)}
        over = next(iter(ended.values()))[:, 0]
        return {**result, **outcome, "present": present, "reward": total[:, 0], "terminated": over}

    def _specs(self, device: torch.device | str) -> EnvSpecs:
        def grouped(specs: Mapping[str, Spec]) -> Composite:
            return Composite(
                {g: spec.expand(self._agents, *spec.shape) for g, spec in specs.items()}, device=device
            )

        shown = _transposed({group: puzzle.shown for group, puzzle in self._puzzles.items()})
        flags = grouped(dict.fromkeys(self._puzzles, Binary((), torch.bool)))
        return EnvSpecs(
            Composite({key: grouped(specs) for key, specs in shown.items()}, present=flags),
            grouped({group: puzzle.answers.spec for group, puzzle in self._puzzles.items()}),
            outcome=Composite(
                agent_reward=grouped(dict.fromkeys(self._puzzles, Unbounded())), agent_terminated=flags
            ),
        )


def _transposed(table: Columns) -> Columns:
    """Swaps the outer two levels of a nested dict."""
    return {
        inner: {outer: row[inner] for outer, row in table.items()} for inner in next(iter(table.values()))
    }
