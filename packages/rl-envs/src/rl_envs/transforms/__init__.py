"""Transforms of observations, rewards, actions and episodes, for `make(..., transforms=[...])`."""

from .actions import DiscretizeAction, MapAction, MaskActions, RescaleAction
from .episodes import EndOfLife, EpisodeCount, EpisodeStatistics, StepLimit, Timing
from .hidden import ShowHidden
from .history import FrameStack, LastAction, MaxPool
from .images import Crop, Encode, Grayscale, Resize, ToFloat
from .keys import CheckFinite, Combine, Concatenate, Defaults, Exclude, Hash, Rename, Select, Stack, ToDevice
from .maps import Cast, Clip, Flatten, Map, Permute, Scale, Sign, WeightedSum
from .normalize import Normalize, NormalizeReward
from .presets import atari
from .rewards import GoalDistance, KLPenalty, TargetReturn
from .skills import Skills
from .tokens import Tokenize
from .turns import Chunk, NoopStart, Opponent, Repeat, Skip

__all__ = [
    "Cast",
    "CheckFinite",
    "Chunk",
    "Clip",
    "Combine",
    "Concatenate",
    "Crop",
    "Defaults",
    "DiscretizeAction",
    "Encode",
    "EndOfLife",
    "EpisodeCount",
    "EpisodeStatistics",
    "Exclude",
    "Flatten",
    "FrameStack",
    "GoalDistance",
    "Grayscale",
    "Hash",
    "KLPenalty",
    "LastAction",
    "Map",
    "MapAction",
    "MaskActions",
    "MaxPool",
    "NoopStart",
    "Normalize",
    "NormalizeReward",
    "Opponent",
    "Permute",
    "Rename",
    "Repeat",
    "RescaleAction",
    "Resize",
    "Scale",
    "Select",
    "ShowHidden",
    "Sign",
    "Skills",
    "Skip",
    "Stack",
    "StepLimit",
    "TargetReturn",
    "Timing",
    "ToDevice",
    "ToFloat",
    "Tokenize",
    "WeightedSum",
    "atari",
]
