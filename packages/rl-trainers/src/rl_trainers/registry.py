"""The algorithms by name. Listing them imports none of them, nor torch."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from .errors import unknown

if TYPE_CHECKING:
    from .algorithm import Algorithm


class Entry(NamedTuple):
    class_name: str
    actions: str
    summary: str
    module: str = ""
    """Within this package; by default the algorithm's name within `algorithms`."""


ALGORITHMS = {
    "ppo": Entry("PPO", "any", "Proximal policy optimisation; the first thing to try"),
    "a2c": Entry("A2C", "any", "Advantage actor-critic"),
    "reinforce": Entry("Reinforce", "any", "Monte Carlo policy gradient with a learned baseline"),
    "impala": Entry("Impala", "any", "Asynchronous actor-critic with V-trace"),
    "dqn": Entry("DQN", "discrete", "Deep Q-learning, double and dueling"),
    "c51": Entry("C51", "discrete", "Q-learning of a categorical return distribution"),
    "qr-dqn": Entry("QRDQN", "discrete", "Q-learning of return quantiles"),
    "rainbow": Entry("Rainbow", "discrete", "C51 with noisy layers, prioritized replay and n-step returns"),
    "sac": Entry("SAC", "bounded", "Soft actor-critic"),
    "ddpg": Entry("DDPG", "bounded", "Deep deterministic policy gradient"),
    "td3": Entry("TD3", "bounded", "DDPG with twin critics, target smoothing and a delayed actor"),
    "redq": Entry("REDQ", "bounded", "SAC with a large critic ensemble and many updates per step"),
    "crossq": Entry("CrossQ", "bounded", "SAC with batch renormalisation instead of target networks"),
    "tqc": Entry("TQC", "bounded", "SAC with truncated quantile critics"),
}


def find(name: str) -> "type[Algorithm]":
    """Imports the algorithm called `name`."""
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS, "`rl list` shows them all.")
    path = ALGORITHMS[name].module or f"algorithms.{name.replace('-', '_')}"
    module = importlib.import_module(f".{path}", __package__)
    return getattr(module, ALGORITHMS[name].class_name)
