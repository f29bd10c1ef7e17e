"""Chess, with the rules supplied by python-chess."""

import itertools
from functools import cache
from typing import Any

import numpy as np
import torch

from rl_specs import Bounded

from ..columns import Columns
from ..errors import require
from ..serial import Simulator, SimulatorBatch
from .boards import two_player_specs

PLANES = 20
# Squares are numbered from a1 along the ranks, so this bit pattern mirrors the board top to bottom.
_MIRROR = 56
_KNIGHT, _QUEEN = 2, 5


@cache
def _actions() -> dict[tuple[int, int, int | None], int]:
    """Numbers every (from, to, promotion) that a piece could make, for the side that plays up the board."""
    moves: list[tuple[int, int, int | None]] = []
    for start, end in itertools.permutations(range(64), 2):
        ranks, files = abs(start // 8 - end // 8), abs(start % 8 - end % 8)
        if ranks == files or ranks * files in (0, 2):
            moves.append((start, end, None))
        if start // 8 == 6 and end // 8 == 7 and files <= 1:
            moves += [(start, end, piece) for piece in range(_KNIGHT, _QUEEN + 1)]
    return {move: number for number, move in enumerate(moves)}


class Chess(Simulator):
    """One game. Observations and actions are mirrored for Black, so both sides play up the board.

    The planes are the mover's pawns to king, the other side's, four castling rights, the en passant square,
    the fifty-move clock, whether the position has occurred before, and whether the mover is Black.
    Threefold repetition and the fifty-move rule end the game without a claim.
    """

    restorable = True

    def __init__(self, fen: str | None = None) -> None:
        self._chess = require("chess", "chess")
        self._fen = self._chess.STARTING_FEN if fen is None else fen
        self.board = self._chess.Board(self._fen)
        if not self.board.is_valid() or self._over():
            raise ValueError(f"No game can be played from the position {fen!r}.")
        self.specs = two_player_specs(Bounded(0.0, 1.0, (8, 8, PLANES)), len(_actions()))

    def legal_actions(self) -> dict[str, int]:
        """The action for each legal move, under its UCI name such as "e2e4"."""
        return {move.uci(): action for action, move in self._legal_moves().items()}

    def reset(self, seed: int | None) -> Columns:
        self.board = self._chess.Board(self._fen)
        return self._state_of()

    def step(self, action: Any) -> Columns:
        if int(action) not in self._moves:
            raise ValueError(f"Action {int(action)} is illegal in the position {self.board.fen()}.")
        self.board.push(self._moves[int(action)])
        won = float(self.board.is_checkmate())
        rewards = [-won, won] if self.board.turn else [won, -won]
        outcome = {"reward": won, "agent_reward": rewards, "terminated": self._over(), "truncated": False}
        return {**self._state_of(), **outcome}

    def state_dict(self) -> list[str]:
        return [move.uci() for move in self.board.move_stack]

    def load_state_dict(self, saved: list[str]) -> None:
        self.board = self._chess.Board(self._fen)
        for move in saved:
            self.board.push_uci(move)
        self._moves = self._legal_moves()

    def _over(self) -> bool:
        return self.board.is_game_over() or self.board.halfmove_clock >= 100 or self.board.is_repetition(3)

    def _legal_moves(self) -> dict[int, Any]:
        flip, actions = 0 if self.board.turn else _MIRROR, _actions()
        return {
            actions[m.from_square ^ flip, m.to_square ^ flip, m.promotion]: m for m in self.board.legal_moves
        }

    def _state_of(self) -> Columns:
        self._moves = self._legal_moves()
        # No mask is ever empty, not even after mate.
        mask = np.full(len(_actions()), not self._moves)
        mask[list(self._moves)] = True
        return {"observation": self._planes(), "action_mask": mask, "player": int(not self.board.turn)}

    def _planes(self) -> np.ndarray:
        board = self.board
        flip, sides = 0 if board.turn else _MIRROR, (board.turn, not board.turn)
        planes = np.zeros((64, PLANES), np.float32)
        for square, piece in board.piece_map().items():
            planes[square ^ flip, piece.piece_type - 1 + 6 * (piece.color != board.turn)] = 1
        rights = (board.has_kingside_castling_rights, board.has_queenside_castling_rights)
        planes[:, 12:16] = [has(side) for side in sides for has in rights]
        if board.has_legal_en_passant():
            planes[board.ep_square ^ flip, 16] = 1
        planes[:, 17:] = board.halfmove_clock / 100, board.is_repetition(2), not board.turn
        return planes.reshape(8, 8, PLANES)


def chess_env(
    *, fen: str | None = None, num_envs: int = 1, device: torch.device | str = "cpu"
) -> SimulatorBatch:
    """A batch of games that begin at `fen`, by default the usual position."""
    return SimulatorBatch([Chess(fen) for _ in range(num_envs)], device=device)
