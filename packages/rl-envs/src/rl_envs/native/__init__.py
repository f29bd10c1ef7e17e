"""Envs written in torch, which run batched on any device, and chess: `make("native/NAME")`."""

from collections.abc import Callable
from functools import partial

from ..env import Env
from .boards import InARow
from .catch import Catch
from .chess import chess_env
from .control import CartPole, Pendulum
from .data import Bandit, Model

ENVS: dict[str, Callable[..., Env]] = {
    "CartPole-v1": CartPole,
    "Pendulum-v1": Pendulum,
    "Catch": Catch,
    "TicTacToe": partial(InARow, height=3, width=3, length=3, gravity=False),
    "ConnectFour": partial(InARow, height=6, width=7, length=4, gravity=True),
    "Chess": chess_env,
    "Model": Model,
    "Bandit": Bandit,
}

__all__ = ["ENVS"]
