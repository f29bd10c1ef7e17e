"""A fast, safe replay buffer for PyTorch on a C++ core."""

from . import datasets
from .buffer import ReplayBuffer
from .derived import FrameStack, ReturnToGo
from .device_buffer import DeviceBuffer
from .eviction import TopK
from .export import export_hdf5, flat_episodes
from .forest import Forest
from .hashing import RandomProjection
from .hindsight import Hindsight
from .limiter import RateLimit
from .mix import Mix
from .n_step import n_step_return
from .remote import RemoteBuffer
from .samplers import ConsumeOnce, EmptyError, Linear, Prioritized, Recent, Uniform, WithoutReplacement
from .storage import Storage
from .tensor_map import TensorMap
from .units import Episodes, Groups, NStep, Slices, Steps

__all__ = [
    "ConsumeOnce",
    "DeviceBuffer",
    "EmptyError",
    "Episodes",
    "Forest",
    "FrameStack",
    "Groups",
    "Hindsight",
    "Linear",
    "Mix",
    "NStep",
    "Prioritized",
    "RandomProjection",
    "RateLimit",
    "Recent",
    "RemoteBuffer",
    "ReplayBuffer",
    "ReturnToGo",
    "Slices",
    "Steps",
    "Storage",
    "TensorMap",
    "TopK",
    "Uniform",
    "WithoutReplacement",
    "datasets",
    "export_hdf5",
    "flat_episodes",
    "n_step_return",
]
