"""Tiny envs with known answers. Each tests one ability of an algorithm: `make("probe/NAME")`."""

from collections.abc import Callable
from functools import partial

from ..env import Env
from .cue import Cue, TeamCue
from .goals import BitFlip, PointReach
from .teams import Relay, TwoStep
from .values import CHAINS, ValueProbe

ENVS: dict[str, Callable[..., Env]] = {
    **{name: partial(ValueProbe, chain) for name, chain in CHAINS.items()},
    "Cue": Cue,
    "TeamCue": TeamCue,
    "TwoStep": TwoStep,
    "Relay": Relay,
    "BitFlip": BitFlip,
    "PointReach": PointReach,
}

__all__ = ["ENVS"]
