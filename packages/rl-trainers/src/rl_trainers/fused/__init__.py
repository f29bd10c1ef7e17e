"""Shortcuts for small plain networks on a CPU, where torch's dispatch costs more than the arithmetic.

They compute in NumPy, on the memory of the same parameters, and draw the same random numbers. Whatever they
do not recognise, such as a user's own module, is left to torch.
"""

from torch import nn

from .acting import fuse_acting
from .ppo import fuse_ppo
from .sac import fuse_sac

__all__ = ["fuse"]


def fuse(algorithm: nn.Module) -> None:
    """Gives `algorithm` each shortcut that fits it. Its state dict and its results stay the same."""
    fuse_acting(algorithm)
    fuse_ppo(algorithm)
    fuse_sac(algorithm)
