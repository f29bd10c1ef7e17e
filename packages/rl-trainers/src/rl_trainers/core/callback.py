"""Hooks into the training loop."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tensordict import TensorDict

if TYPE_CHECKING:
    from .trainer import Trainer


class Callback:
    """Override what you need, and pass it to `Trainer.run`. Any hook may call `trainer.stop()`.

    `trainer.envs` reaches the training envs. Under torchrun, hooks run in the first process only.
    """

    def on_start(self, trainer: "Trainer") -> None:
        """Before the first batch of this call to `run`."""

    def on_update(self, trainer: "Trainer", batch: TensorDict, metrics: Mapping[str, float]) -> None:
        """After each gradient step."""

    def on_log(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        """After each row of metrics.csv. The row holds `eval_return` if the policy was just evaluated."""

    def on_checkpoint(self, trainer: "Trainer", checkpoint: Path) -> None:
        """After a checkpoint is whole and on disk."""

    def on_end(self, trainer: "Trainer") -> None:
        """When `run` returns or raises."""
