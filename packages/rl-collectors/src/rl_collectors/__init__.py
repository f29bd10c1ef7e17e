"""Collect and evaluate policies, on one core or a cluster."""

from rl_envs import WorkerError

from .backends.distributed import DistributedBackend, serve
from .backends.ray import RayBackend, connect_ray
from .collector import Collector
from .episodes import EndlessEpisode, split_episodes
from .evaluation import Evaluation, evaluate
from .exploration import EpsilonGreedy, Explorer, GaussianNoise, Linear, OrnsteinUhlenbeck
from .planning import CEM, MPPI
from .profiling import profile
from .search import EXP3, MCTS, PUCT, UCB1, Edges, Score, UCB1Tuned
from .services import RayService

__all__ = [
    "CEM",
    "EXP3",
    "MCTS",
    "MPPI",
    "PUCT",
    "UCB1",
    "Collector",
    "DistributedBackend",
    "Edges",
    "EndlessEpisode",
    "EpsilonGreedy",
    "Evaluation",
    "Explorer",
    "GaussianNoise",
    "Linear",
    "OrnsteinUhlenbeck",
    "RayBackend",
    "RayService",
    "Score",
    "UCB1Tuned",
    "WorkerError",
    "connect_ray",
    "evaluate",
    "profile",
    "serve",
    "split_episodes",
]
