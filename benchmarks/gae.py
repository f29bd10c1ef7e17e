"""GAE against both of TorchRL's versions: `python benchmarks/gae.py`."""

from functools import partial

import torch
from timing import compare
from torchrl.objectives.value.functional import (
    generalized_advantage_estimate,
    vec_generalized_advantage_estimate,
)

from rl_objectives.functional import gae

GAMMA, LMBDA = 0.99, 0.95
TARGETS = {(64, 1024): 10.0, (1, 2048): 3.0, (1024, 32): 1.0}


def speedup(shape: tuple[int, int]) -> float:
    """How many times faster we are than the faster of TorchRL's two, with episodes of about 100 steps."""
    reward, value, next_value = torch.randn(3, *shape)
    terminated, truncated = torch.rand(2, *shape) < 0.005
    columns = [x.unsqueeze(-1) for x in (value, next_value, reward, terminated | truncated, terminated)]
    contenders = {
        "rl_objectives": partial(gae, reward, value, next_value, terminated, truncated, GAMMA, LMBDA),
        "TorchRL loop": partial(generalized_advantage_estimate, GAMMA, LMBDA, *columns),
        "TorchRL vectorised": partial(vec_generalized_advantage_estimate, GAMMA, LMBDA, *columns),
    }
    ours, *theirs = (work()[0].reshape(shape) for work in contenders.values())
    for advantage in theirs:
        torch.testing.assert_close(ours, advantage, atol=1e-4, rtol=1e-4)
    own_time, *their_times = compare(f"GAE at {list(shape)}", contenders, seconds=0.1).values()
    return min(their_times) / own_time


if __name__ == "__main__":
    torch.manual_seed(0)
    for shape, target in TARGETS.items():
        print(f"  {speedup(shape):.1f}x the faster TorchRL version (target {target:g}x)")
