"""OpenSpiel's games, as turn-based envs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rl_specs import Categorical, Composite, Unbounded

from ..columns import Columns
from ..errors import require, unknown
from ..serial import Simulator
from ..specs import flags
from .agents import turn_specs
from .masks import legal


class OpenSpielSimulator(Simulator):
    """Chance moves are played here. In a simultaneous game players move in turn, unseen by each other.

    The observation is the information state where players have secrets and the game provides one.
    """

    def __init__(self, game: Any) -> None:
        import pyspiel

        kinds = pyspiel.GameType
        if game.get_type().dynamics == kinds.Dynamics.SIMULTANEOUS:
            game = pyspiel.convert_to_turn_based(game)
        kind = game.get_type()
        if kind.dynamics != kinds.Dynamics.SEQUENTIAL:
            raise ValueError(f"{game} is a mean-field game, which has no turns to take.")
        if not (kind.provides_observation_tensor or kind.provides_information_state_tensor):
            raise ValueError(f"{game} describes its states only as text, not as tensors.")
        secrets = kind.information != kinds.Information.PERFECT_INFORMATION
        self._recall = kind.provides_information_state_tensor and (
            secrets or not kind.provides_observation_tensor
        )
        self._shape = tuple(
            game.information_state_tensor_shape() if self._recall else game.observation_tensor_shape()
        )
        self.game, self.simulator = game, game.new_initial_state()
        # Such a game draws from a generator of its own, so its history does not determine its state.
        self.restorable = kind.chance_mode != kinds.ChanceMode.SAMPLED_STOCHASTIC
        self._random = np.random.default_rng()
        self._actions = game.num_distinct_actions()
        state = Composite(observation=Unbounded(self._shape), action_mask=flags(self._actions))
        self.specs = turn_specs(state, Categorical(self._actions), game.num_players())

    def reset(self, seed: int | None) -> Columns:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        self.simulator = self.game.new_initial_state()
        self._play_chance()
        while self.simulator.is_terminal():  # Chance alone can end a game, as in blackjack.
            self.simulator = self.game.new_initial_state()
            self._play_chance()
        return self._state(self.simulator.current_player())

    def step(self, action: Any) -> Columns:
        state = self.simulator
        mover, before = state.current_player(), state.returns()
        if action not in state.legal_actions():
            raise ValueError(f"Action {action} is illegal here. Legal are {state.legal_actions()}.")
        state.apply_action(int(action))
        self._play_chance()
        rewards, over = np.subtract(state.returns(), before), state.is_terminal()
        player = (mover + 1) % len(rewards) if over else state.current_player()
        ends = {"terminated": over, "truncated": False}
        return {**self._state(player), "reward": rewards[mover], "agent_reward": rewards, **ends}

    def _play_chance(self) -> None:
        while self.simulator.is_chance_node():
            outcomes, probabilities = zip(*self.simulator.chance_outcomes(), strict=True)
            self.simulator.apply_action(outcomes[self._random.choice(len(outcomes), p=probabilities)])

    def _state(self, player: int) -> Columns:
        state = self.simulator
        values = state.information_state_tensor(player) if self._recall else state.observation_tensor(player)
        mask = np.zeros(self._actions, bool)
        mask[state.legal_actions()] = True
        return {"observation": np.reshape(values, self._shape), "action_mask": legal(mask), "player": player}

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.simulator.history(), "random": self._random.bit_generator.state}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.simulator = self.game.new_initial_state()
        for action in saved["history"]:
            self.simulator.apply_action(action)
        self._random.bit_generator.state = saved["random"]


def find(name: str, **parameters: Any) -> Callable[[], Simulator]:
    known = require("pyspiel", "open_spiel").registered_names()
    if name not in known:
        raise unknown("env", f"openspiel/{name}", [f"openspiel/{each}" for each in known])
    return partial(_build, name, parameters)


def _build(name: str, parameters: dict[str, Any]) -> Simulator:
    import pyspiel

    return OpenSpielSimulator(pyspiel.load_game(name, parameters))
