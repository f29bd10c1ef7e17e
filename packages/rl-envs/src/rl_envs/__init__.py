"""One batched environment interface over many simulators."""

from . import columns, transforms
from .adapters.conversion import Conversion
from .borrowing import borrow
from .check import check_env
from .env import Env
from .errors import EnvError
from .export import register, to_gymnasium
from .factory import make, wrap
from .first_ready import FirstReady
from .parallel import WorkerError
from .serial import Simulator
from .specs import EnvSpecs
from .tensor_env import TensorEnv
from .tracking import Tracker
from .transform import Inner, Transform

__all__ = [
    "Conversion",
    "Env",
    "EnvError",
    "EnvSpecs",
    "FirstReady",
    "Inner",
    "Simulator",
    "TensorEnv",
    "Tracker",
    "Transform",
    "WorkerError",
    "borrow",
    "check_env",
    "columns",
    "make",
    "register",
    "to_gymnasium",
    "transforms",
    "wrap",
]
