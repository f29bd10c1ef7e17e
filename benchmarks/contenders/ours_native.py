"""As `ours`, on the native CartPole."""

from . import Workload, ours


def train(work: Workload, seed: int) -> dict[str, float] | None:
    return ours.train(work, seed, native=True) if work.env == "CartPole-v1" else None
