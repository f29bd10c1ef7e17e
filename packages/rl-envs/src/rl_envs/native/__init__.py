"""Envs written in torch, which run batched on any device, and chess: `make("native/NAME")`."""

from collections.abc import Callable
from functools import partial

from ..env import Env
from .acrobot import Acrobot
from .boards import InARow
from .cartpole import cartpole
from .catch import Catch
from .chess import chess_env
from .data import Bandit, Model
from .mountain_car import MountainCar, MountainCarContinuous
from .pendulum import Pendulum

ENVS: dict[str, Callable[..., Env]] = {
    "CartPole-v1": cartpole,
    "Pendulum-v1": Pendulum,
    "Acrobot-v1": Acrobot,
    "MountainCar-v0": MountainCar,
    "MountainCarContinuous-v0": MountainCarContinuous,
    "Catch": Catch,
    "TicTacToe": partial(InARow, height=3, width=3, length=3, gravity=False),
    "ConnectFour": partial(InARow, height=6, width=7, length=4, gravity=True),
    "Chess": chess_env,
    "Model": Model,
    "Bandit": Bandit,
}

__all__ = ["ENVS"]
