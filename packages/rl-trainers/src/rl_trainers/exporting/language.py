"""`rl export` for a language model: whole weights with any adapter merged in, in transformers' format."""

import tempfile
from pathlib import Path
from typing import Any

import torch

from ..algorithms.language.saving import published, save_whole
from ..config import registry, settings
from ..core.trainer import Trainer
from ..errors import RunError, explained
from ..runs.run_folder import RunFolder


def export_merged(run: Path, out: Path, checkpoint: str | None, dtype: str) -> int:
    """Writes the folder `out`, whole or not at all, and returns the step of its weights."""
    if out.suffix.lower() in (".pt2", ".onnx") or (out.exists() and (out.is_file() or any(out.iterdir()))):
        raise RunError(f"Cannot write {out}: a language model is exported to a new or empty folder.")
    folder = RunFolder.open(run)
    kind: Any = registry.find(settings.read_saved(folder.config)[0])
    latest = folder.checkpoints.latest()
    with explained():
        # The run's own copy needs neither its data nor its rewards, which may be gone.
        found = None if checkpoint or not latest else published(run, int(latest.name), kind.scores_sequences)
        if found and latest:
            steps = int(latest.name)
        else:
            trainer: Any = Trainer.load(run, device="cpu", checkpoint=checkpoint)
            found, steps = (trainer.algorithm.policy(), trainer.algorithm.chat), trainer.steps
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent) as temporary:
            save_whole(*found, Path(temporary, "model"), getattr(torch, dtype))
            if out.exists():
                out.rmdir()
            Path(temporary, "model").rename(out)
    return steps
