"""One batched environment interface over many simulators."""

from .env import Env
from .factory import make, wrap
from .serial import Simulator
from .specs import EnvSpecs
from .tensor_env import TensorEnv
from .transform import Inner, Transform

__all__ = ["Env", "EnvSpecs", "Inner", "Simulator", "TensorEnv", "Transform", "make", "wrap"]
