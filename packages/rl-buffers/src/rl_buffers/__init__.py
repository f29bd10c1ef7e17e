"""A fast, safe replay buffer for PyTorch on a C++ core."""

from .buffer import ReplayBuffer
from .derived import FrameStack, ReturnToGo
from .eviction import TopK
from .hindsight import Hindsight
from .limiter import RateLimit
from .samplers import ConsumeOnce, EmptyError, Linear, Prioritized, Recent, Uniform, WithoutReplacement
from .storage import Storage
from .units import Episodes, Groups, NStep, Slices, Steps

__all__ = [
    "ConsumeOnce",
    "EmptyError",
    "Episodes",
    "FrameStack",
    "Groups",
    "Hindsight",
    "Linear",
    "NStep",
    "Prioritized",
    "RateLimit",
    "Recent",
    "ReplayBuffer",
    "ReturnToGo",
    "Slices",
    "Steps",
    "Storage",
    "TopK",
    "Uniform",
    "WithoutReplacement",
]
