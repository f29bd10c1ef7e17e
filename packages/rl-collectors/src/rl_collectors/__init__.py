"""Collect and evaluate policies, on one core or a cluster."""

from .backends.distributed import DistributedBackend, serve
from .backends.ray import RayBackend
from .collector import Collector
from .episodes import split_episodes
from .evaluation import Evaluation, evaluate
from .exploration import EpsilonGreedy, GaussianNoise, Linear, OrnsteinUhlenbeck
from .protocol import WorkerError
from .services import RayService

__all__ = [
    "Collector",
    "DistributedBackend",
    "EpsilonGreedy",
    "Evaluation",
    "GaussianNoise",
    "Linear",
    "OrnsteinUhlenbeck",
    "RayBackend",
    "RayService",
    "WorkerError",
    "evaluate",
    "serve",
    "split_episodes",
]
