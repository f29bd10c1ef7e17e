"""The `checkpoint/` folder of a run: a folder for each step saved, and the state with the best evaluation."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import RunError, writing
from ..optim import distributed
from .folders import numbered
from .state_file import save_shards, save_state

STATE = "trainer.safetensors"


class Checkpoints:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self._partial = path / "best.safetensors", path / "partial"

    def all(self) -> list[Path]:
        """Oldest first."""
        return sorted((p for p in self.path.glob("*") if p.name.isdecimal()), key=lambda p: int(p.name))

    def latest(self) -> Path | None:
        return next(reversed(self.all()), None)

    def state_file(self, which: int | str) -> Path:
        """The trainer's state at a step, or for "best"."""
        files = {path.name: path / STATE for path in self.all()}
        if self.best.exists():
            files["best"] = self.best
        if str(which) not in files:
            hint = " Only a run with --eval-every has a best one." * (which == "best")
            raise RunError(f"{self.path} holds {', '.join(files) or 'nothing'}, but not {which!r}.{hint}")
        return files[str(which)]

    @contextmanager
    def new(self, steps: int, keep: int) -> Iterator[Path]:
        """An empty folder for this learner to fill. Older checkpoints go once it is whole and on disk."""
        partial, leading = self._partial, distributed.rank() == 0
        if leading:
            shutil.rmtree(partial, ignore_errors=True)
        distributed.all_gather(None)
        own = own_part(partial)
        own.mkdir(parents=True, exist_ok=True)
        with self._leaving_nothing():
            with writing(own):
                yield own
            distributed.all_gather(None)
            if leading:
                for path in partial.rglob("*"):
                    if path.is_file():
                        _flush(path)
                partial.rename(self.path / str(steps))
                self.prune(keep)
        distributed.all_gather(None)

    @contextmanager
    def _leaving_nothing(self) -> Iterator[None]:
        """Half a checkpoint would keep a full disk full."""
        try:
            yield
        except Exception:
            shutil.rmtree(self._partial, ignore_errors=True)
            raise

    def set_aside(self, damaged: Path) -> Path:
        """Renames a checkpoint, so that it is neither loaded, pruned nor written over."""
        free = next(path for path in numbered(self.path, f"damaged-{damaged.name}") if not path.exists())
        return damaged.rename(free)

    def prune(self, keep: int) -> None:
        """Removes all but the latest `keep`, and what a kill left of another."""
        shutil.rmtree(self._partial, ignore_errors=True)
        for old in self.all()[:-keep]:
            # Renamed first, so that a kill leaves no half of a checkpoint under its number.
            shutil.rmtree(old.rename(self._partial))

    def save_best(self, state: dict[str, Any]) -> None:
        """All ranks call this. Their shards go into a new folder, so the old best is whole until the end."""
        earlier = distributed.all_gather(sorted(self.path.glob("best-shards*")))[0]
        shards = next(each for each in numbered(self.path, "best-shards") if each not in earlier)
        state = save_shards(state, shards)
        for path in shards.glob(f"{distributed.rank()}.*"):
            _flush(path)
        distributed.all_gather(None)
        if not distributed.rank():
            self._replace_best(state)
            for folder in earlier:
                shutil.rmtree(folder)

    def _replace_best(self, state: dict[str, Any]) -> None:
        # In the folder that is cleared, because safetensors writes under a random name of its own.
        self._partial.mkdir(parents=True, exist_ok=True)
        partial = self._partial / self.best.name
        with self._leaving_nothing():
            save_state(state, partial)
            _flush(partial)
        partial.replace(self.best)
        shutil.rmtree(self._partial, ignore_errors=True)


def own_part(checkpoint: Path) -> Path:
    """Where this learner's data stream and generators are."""
    return checkpoint / f"learner-{distributed.rank()}" if distributed.rank() else checkpoint


def _flush(path: Path) -> None:
    with writing(path), path.open("r+b") as file:
        os.fsync(file.fileno())
