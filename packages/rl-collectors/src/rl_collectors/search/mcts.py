"""Monte Carlo tree search as a policy: one tree for each env, all grown by the same tensor calls."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from rl_envs import TensorEnv
from rl_envs.columns import Columns, from_tensordict, map_leaves, take, to_device, to_tensordict
from rl_specs import Categorical

from ..worker import device_of
from .scores import PUCT, Score
from .tree import Trees, sample

MAX_EDGES = 2**27
"""Envs times simulations times actions. An edge takes 29 bytes."""


class MCTS(nn.Module):
    """Searches with `env.transition`, and writes `action`, `search_policy` and `search_value`.

    `env` only supplies the rules, and is never moved. It has one player, or two of whom each gains what the
    other loses. `network(observation)` gives logits `[batch, action]` and the mover's value `[batch]`.
    Without one, priors are uniform and a value is the return of up to `playout_steps` random moves.

    Scores see returns scaled to [0, 1]: by `value_range`, or else by the lowest and highest that each node
    has seen. The action is the most visited. In training mode, a share `noise` of the root's prior is
    Dirichlet noise, and a `temperature` above 0 draws the action by `visits ** (1 / temperature)`.

    Args:
        simulations: How many nodes each move adds to its tree.
        score: The rule by which a simulation picks its actions.
        gamma: The discount, for each move of either player.
        noise_alpha: The concentration of the Dirichlet noise.
    """

    def __init__(
        self,
        env: TensorEnv,
        network: Callable[[Any], tuple[Tensor, Tensor]] | None = None,
        *,
        simulations: int = 50,
        score: Score = PUCT(),  # noqa: B008 (it is frozen)
        gamma: float = 1.0,
        value_range: tuple[float, float] | None = None,
        playout_steps: int = 100,
        temperature: float = 0.0,
        noise: float = 0.0,
        noise_alpha: float = 1.0,
    ) -> None:
        super().__init__()
        self._actions, self._turns = _check_rules(env)
        if not isinstance(score, Score):
            raise TypeError(f"score must be a Score such as PUCT() or UCB1(), not {score!r}.")
        for name, value, valid, needed in [
            ("simulations", simulations, simulations >= 1, "at least 1"),
            ("gamma", gamma, 0 <= gamma <= 1, "between 0 and 1"),
            ("value_range", value_range, value_range is None or _is_range(value_range), "(low, high)"),
            ("playout_steps", playout_steps, playout_steps >= 0, "at least 0"),
            ("temperature", temperature, temperature >= 0, "at least 0"),
            ("noise", noise, 0 <= noise <= 1, "between 0 and 1"),
            ("noise_alpha", noise_alpha, noise_alpha > 0, "above 0"),
        ]:
            if not valid:
                raise ValueError(f"{name} is {value}, but must be {needed}.")
        self.network, self.simulations, self.score, self.gamma = network, simulations, score, gamma
        self.value_range, self.playout_steps = value_range, playout_steps
        self.temperature, self.noise, self.noise_alpha = temperature, noise, noise_alpha
        # A generator of its own, so that a search neither uses up nor foresees the env's chance events.
        self._env = copy.copy(env)
        self._env.generator = torch.Generator(env.device)
        self._keys = tuple(self._env.initial(1))

    def check_size(self, num_envs: int) -> None:
        """Raises if the trees of so many envs would be larger than the limit."""
        if num_envs * (self.simulations + 1) * self._actions > MAX_EDGES:
            raise ValueError(
                f"{num_envs:,} envs, {self.simulations:,} simulations and {self._actions:,} actions make "
                f"more than {MAX_EDGES:,} edges, the limit. Take fewer envs or simulations."
            )

    @torch.no_grad()
    def forward(self, state: TensorDictBase) -> TensorDictBase:
        if state.ndim != 1:
            raise ValueError(f"MCTS takes a state of batch size [env], not {list(state.shape)}.")
        if missing := [key for key in self._keys if key not in state]:
            raise ValueError(
                f"The search needs {missing}, which the state lacks. To show an env's hidden entries, call "
                "env.append(rl_envs.transforms.ShowHidden(env))."
            )
        self.check_size(len(state))
        roots = {key: from_tensordict(state.get(key)) for key in self._keys}
        trees = self._search(to_device(roots, self._env.device), len(state))
        edges, value = trees.edges(trees.roots), trees.root_values()
        if not value.isfinite().all():
            raise ValueError("The search met NaN or infinity in the network's output or the env's rewards.")
        if self.training and self.temperature > 0:
            action = sample((edges.visits / edges.visits.amax(-1, keepdim=True)) ** (1 / self.temperature))
        else:
            # Of the most visited actions, the one with the best mean.
            action = edges.mean.where(edges.visits == edges.visits.amax(-1, keepdim=True), -math.inf).argmax(
                -1
            )
        found = {
            "action": action.to(self._env.simulator_specs.action.dtype),
            "search_policy": edges.visits / self.simulations,
            "search_value": value,
        }
        return state.update(found)

    def _search(self, roots: Columns, count: int) -> Trees:
        self._env.generator.manual_seed(int(torch.randint(2**62, ())))
        going = torch.ones(count, dtype=torch.bool, device=self._env.device)
        device = device_of(self) or going.device
        prior, legal, value = self._evaluate(roots, going, device)
        if self.training and self.noise:
            sample = torch.distributions.Gamma(torch.full_like(prior, self.noise_alpha), 1.0).sample() * legal
            prior = prior.lerp(sample / sample.sum(-1, keepdim=True), self.noise)
        trees = Trees(
            prior, legal, value, simulations=self.simulations, score=self.score, value_range=self.value_range
        )
        states = map_leaves(lambda leaf: leaf.new_empty(trees.capacity, *leaf.shape[1:]), roots)

        def keep(column: Tensor, newest: Tensor) -> None:
            column[trees.size - count : trees.size] = newest

        map_leaves(keep, states, roots)
        for _ in range(self.simulations):
            path, last = trees.walk()
            before = map_leaves(lambda column, rows=last: column.index_select(0, rows), states)
            after, discount, ended = self._step(before, trees.action.take(last))
            prior, legal, value = self._evaluate(after, ~ended, device)
            value = value.masked_fill(after["terminated"], 0.0)
            move = {"reward": after["reward"].float(), "discount": discount, "ended": ended}
            trees.grow(path, last, **move, prior=prior, legal=legal, value=value)
            map_leaves(keep, states, after)
        return trees

    def _step(self, state: Columns, action: Tensor) -> tuple[Columns, Tensor, Tensor]:
        """The transition; the factor on the next mover's return; and whether the episode is over."""
        after = self._env.transition(state, action)
        discount = torch.full_like(action, self.gamma, dtype=torch.float32)
        if self._turns:
            discount = discount.where(after["player"] == state["player"], -self.gamma)
        return after, discount, after["terminated"] | after.get("truncated", False)

    def _legal(self, state: Columns, rows: Tensor) -> Tensor:
        mask = state.get("action_mask")
        return rows.new_ones(len(rows), self._actions, dtype=torch.bool) if mask is None else mask.bool()

    def _evaluate(self, state: Columns, going: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """The prior, the legal actions and the mover's value of each state. `device` is the network's."""
        legal = self._legal(state, going)
        if self.network is None:
            return legal / legal.sum(-1, keepdim=True), legal, self._play_out(state, going)
        seen = to_device({"observation": state["observation"]}, device)
        logits, value = self.network(to_tensordict(seen, going.shape).get("observation"))
        if logits.shape != legal.shape or value.shape not in (going.shape, (len(going), 1)):
            raise ValueError(
                f"The network gave logits {list(logits.shape)} and values {list(value.shape)}, "
                f"but the search needs {list(legal.shape)} and {list(going.shape)}."
            )
        logits, value = (part.to(legal.device, torch.float32) for part in (logits, value))
        return logits.where(legal, -math.inf).softmax(-1), legal, value.reshape(-1)

    def _play_out(self, state: Columns, going: Tensor) -> Tensor:
        """The mover's return under random legal moves. Only episodes that go on are stepped."""
        total = torch.zeros_like(going, dtype=torch.float32)
        rows, factor = torch.arange(len(going), device=going.device), torch.ones_like(total)
        for _ in range(self.playout_steps):
            state = {key: state[key] for key in self._keys}
            if not going.all():
                rows, factor, state = rows[going], factor[going], take(state, going)
            if len(rows) == 0:
                break
            state, discount, ended = self._step(state, sample(self._legal(state, rows).float()))
            total[rows] += factor * state["reward"]
            factor, going = factor * discount, ~ended
        return total


def _is_range(bounds: tuple[float, float]) -> bool:
    return len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf


def _check_rules(env: TensorEnv) -> tuple[int, bool]:
    """The number of actions and whether players take turns, if the env can be searched."""
    if not isinstance(env, TensorEnv):
        raise ValueError(
            "A search needs a TensorEnv, such as the native envs other than chess, "
            f"but got a {type(env).__name__}, which cannot step an imagined state."
        )
    specs = env.simulator_specs
    if not isinstance(specs.action, Categorical) or specs.action.shape != ():
        raise ValueError(f"A search needs one categorical action, but the env takes {specs.action!s:.200}.")
    if specs.reward.shape != ():
        raise ValueError(f"A search needs one reward a step, but the env gives {list(specs.reward.shape)}.")
    turns = "player" in specs.state
    if turns and specs.state["player"].n > 2:
        raise ValueError(f"A search takes one player or two, but the env has {specs.state['player'].n}.")
    return specs.action.n, turns
