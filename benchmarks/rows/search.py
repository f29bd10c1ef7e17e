"""AlphaZero, beside its untrained network with the same search and its trained network without one."""

import statistics
from functools import cache, partial
from pathlib import Path
from typing import Any

from . import Row

_TRAINED, _UNTRAINED, _ALONE = "with search", "untrained, with search", "without search"


def agent(row: Row, seed: int, folder: Path, kind: str) -> Any:
    """The trainer to judge. An env's rows share one run for each seed."""
    from filelock import FileLock

    from rl_trainers import Trainer

    settings = {"env": row.env, "steps": row.steps, "seed": seed, **row.settings}
    if kind == _UNTRAINED:
        return Trainer.create("alphazero", out=folder, **settings)
    shared = folder.with_name(f"alphazero-{Path(row.env).name}-run-{seed}")
    with FileLock(f"{shared}.lock"):
        trained = (
            Trainer.load(shared) if shared.exists() else Trainer.create("alphazero", out=shared, **settings)
        )
        trained.run(quiet=True)
    if kind == _TRAINED:
        return trained
    alone = Trainer.create("alphazero", out=folder, eval_simulations=0, **settings)
    alone.algorithm.network.load_state_dict(trained.algorithm.network.state_dict())
    return alone


def share_won(kind: str, row: Row, seed: int, folder: Path) -> float:
    return statistics.fmean(result > 0 for result in agent(row, seed, folder, kind).evaluate(row.episodes))


_LINES = [(0, 1, 2), (3, 4, 5), (6, 7, 8), (0, 3, 6), (1, 4, 7), (2, 5, 8), (0, 4, 8), (2, 4, 6)]
Board = tuple[frozenset[int], frozenset[int]]
"""The cells of the player to move, and the other's."""


def _lost(board: Board) -> bool:
    return any(board[1].issuperset(line) for line in _LINES)


def _successors(board: Board) -> dict[int, Board]:
    mine, theirs = board
    return {} if _lost(board) else {cell: (theirs, mine | {cell}) for cell in set(range(9)) - mine - theirs}


@cache
def _minimax(board: Board) -> int:
    return max((-_minimax(after) for after in _successors(board).values()), default=-_lost(board))


def _moves(policy: Any, boards: list[Board], seat: int) -> list[int]:
    import torch
    from tensordict import TensorDict

    planes = torch.tensor([[[cell in side for side in board] for cell in range(9)] for board in boards])
    state = {
        "observation": planes.float().view(-1, 3, 3, 2),
        "action_mask": ~planes.any(-1),
        "player": torch.full((len(boards),), seat),
    }
    return policy(TensorDict(state, [len(boards)]))["action"].tolist()


def lines_lost(policy: Any, *, perfect: bool) -> int:
    """TicTacToe games lost in either seat, when the opponent tries every best move, or else every move."""
    lost = 0
    for seat in (0, 1):
        boards: list[Board] = [(frozenset(), frozenset())]
        for turn in range(9):
            if turn % 2 == seat and boards:
                chosen = zip(boards, _moves(policy, boards, seat), strict=True)
                boards = [_successors(board)[move] for board, move in chosen]
            else:
                boards = [
                    after
                    for board in boards
                    for after in _successors(board).values()
                    if not perfect or -_minimax(after) == _minimax(board)
                ]
                lost += sum(map(_lost, boards))
            boards = [board for board in boards if _successors(board)]
    return lost


def minus_lines_lost(kind: str, row: Row, seed: int, folder: Path, *, perfect: bool) -> float:
    return -lines_lost(agent(row, seed, folder, kind).policy(), perfect=perfect)


def rows(env: str, steps: int, target: float, what: str, measure: Any, **options: Any) -> list[Row]:
    return [
        Row(
            "alphazero",
            env,
            0 if kind == _UNTRAINED else steps,
            target,
            variant=f"{what}, {kind}",
            control=kind == _UNTRAINED,
            measure=partial(measure, kind),
            **options,
        )
        for kind in (_TRAINED, _UNTRAINED, _ALONE)
    ]


ROWS = [
    *rows("native/TicTacToe", 50_000, 0, "perfect play", partial(minus_lines_lost, perfect=True)),
    *rows("native/TicTacToe", 50_000, 0, "all play", partial(minus_lines_lost, perfect=False)),
    *rows("native/ConnectFour", 32_000, 0.95, "share won", share_won, episodes=400),
]
