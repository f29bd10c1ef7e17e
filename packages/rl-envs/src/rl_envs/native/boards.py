"""Two-player games of getting some number in a row: TicTacToe and Connect Four."""

import itertools

import torch
from torch import Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, Spec

from ..columns import Columns
from ..specs import EnvSpecs
from ..tensor_env import TensorEnv


def two_player_specs(observation: Spec, actions: int) -> EnvSpecs:
    """The specs of a turn-based game in which the winner gets 1 and the loser -1."""
    state = Composite(observation=observation, action_mask=Binary(actions, torch.bool), player=Categorical(2))
    outcome = Composite(agent_reward=Bounded(-1.0, 1.0, (2,)))
    return EnvSpecs(state, Categorical(actions), Bounded(-1.0, 1.0), outcome)


class InARow(TensorEnv):
    """Players take turns to place a stone, and the first with `length` in a line wins.

    The observation is `[height, width, 2]`: the stones of the player to move, then the other's. An action is
    a cell, counted row by row from the top, or with `gravity` a column.
    """

    def __init__(
        self,
        *,
        height: int,
        width: int,
        length: int,
        gravity: bool,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
    ) -> None:
        if min(height, width) < 1 or not 1 <= length <= max(height, width):
            raise ValueError(f"No line of {length} fits on a board of {height} by {width}.")
        self._actions = width if gravity else height * width
        specs = two_player_specs(Bounded(0.0, 1.0, (height, width, 2)), self._actions)
        super().__init__(specs, num_envs=num_envs, device=device)
        self._height, self._width, self._length, self._gravity = height, width, length, gravity
        self._lines = _lines(height, width, length).to(self.device)
        self._signs = torch.tensor([[1.0, -1.0], [-1.0, 1.0]], device=self.device)

    def initial(self, count: int) -> Columns:
        return {
            "observation": torch.zeros(count, self._height, self._width, 2, device=self.device),
            "action_mask": torch.ones(count, self._actions, dtype=torch.bool, device=self.device),
            "player": torch.zeros(count, dtype=torch.int64, device=self.device),
        }

    def transition(self, state: Columns, action: Tensor) -> Columns:
        mine, theirs = state["observation"].flatten(1, 2).unbind(-1)
        cell = action[:, None]
        if self._gravity:
            stacked = state["observation"].sum((1, 3)).gather(1, cell).long()
            cell = cell + (self._height - 1 - stacked).clamp(min=0) * self._width
        mine = mine.scatter(1, cell, 1.0)
        won = (mine @ self._lines).amax(1) == self._length
        # With gravity, a column is open as long as its top cell is, and those cells come first.
        free = (mine + theirs == 0)[:, : self._actions]
        full = ~free.any(1)
        return {
            "observation": torch.stack([theirs, mine], -1).view_as(state["observation"]),
            # No mask is ever empty, so that a distribution over the final observation's actions is finite.
            "action_mask": free | full[:, None],
            "player": 1 - state["player"],
            "reward": won.float(),
            "agent_reward": torch.where(won[:, None], self._signs[state["player"]], 0.0),
            "terminated": won | full,
        }

    def _step(self, action: Tensor, rows: Tensor) -> Columns:
        # Checked here, so that a planner can call `transition` without waiting for the device.
        within = action.clamp(0, self._actions - 1)
        illegal = (within != action) | ~self.full_state["action_mask"][rows, within]
        if illegal.any():
            raise ValueError(
                f"Actions {action[illegal].tolist()} in envs {rows[illegal].tolist()} are illegal."
            )
        return super()._step(action, rows)


def _lines(height: int, width: int, length: int) -> Tensor:
    """Which cells belong to each winning line, as `[cell, line]`."""
    lines = []
    for row, column, (down, right) in itertools.product(
        range(height), range(width), ((0, 1), (1, -1), (1, 0), (1, 1))
    ):
        if row + down * (length - 1) < height and 0 <= column + right * (length - 1) < width:
            lines.append([(row + down * step) * width + column + right * step for step in range(length)])
    return torch.zeros(height * width, len(lines)).scatter_(0, torch.tensor(lines).T, 1.0)
