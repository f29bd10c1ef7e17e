"""Trained runs as the skills that another policy chooses among."""

import os
from collections.abc import Sequence

from rl_envs.transforms import Skills

from .trainer import Trainer


def skills(runs: Sequence[str | os.PathLike], steps: int = 1) -> Skills:
    """A transform whose action chooses one of the policies of `runs`, which then acts for `steps` steps."""
    return Skills([Trainer.load(run, device="cpu").policy() for run in runs], steps)
