"""What a checkpoint holds of a run, how it is saved, and how training goes on from it."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from ..config import comparing, settings
from ..config.base import Config
from ..errors import Damaged, NotFinite, RunError
from ..optim import distributed
from ..runs.checkpoints import STATE, own_part
from ..runs.metrics import Tally
from ..runs.run_folder import RunFolder
from ..runs.state_file import checksum, load_state, save_shards, save_state
from . import faults
from .algorithm import Algorithm, Source
from .loading import none_left, read_state, say_going_back
from .randomness import Randomness


class RunState:
    """`replaced` is as in `loading.Opened`."""

    folder: RunFolder

    def __init__(self, name: str, config: Config, algorithm: Algorithm, randomness: Randomness) -> None:
        self.name, self.config, self.algorithm, self.randomness = name, config, algorithm, randomness
        self.tally, self.replaced = Tally(), dict[str, Any]()
        self.stopping = False
        """Whether the loop is to save and return once the present batch is done."""
        self._leading = distributed.rank() == 0
        self._infinite = faults.meant_to_be_infinite(algorithm)
        self._origin: Path | None = None
        """The checkpoint that the algorithm was loaded from or saved to, unless it has trained since."""
        self._weights: str | None = None
        """The checksum of the weights when the user last got them."""

    def as_saved(self) -> dict[str, Any]:
        """Raises `NotFinite` rather than give a state that nothing could go on from."""
        snapshot = self.algorithm.snapshot()
        if fault := next(filter(None, distributed.all_gather(self.fault(snapshot))), None):
            raise NotFinite(fault)
        return {
            "settings": comparing.recorded(self.name, self.config),
            "tally": self.tally.state_dict(),
            "randomness": self.randomness.state_dict(),
            "algorithm": snapshot,
        }

    def fault(self, snapshot: Mapping[str, Any]) -> str | None:
        return faults.fault_in(snapshot, self.algorithm, self._infinite)

    def save(self, source: Source) -> Path | None:
        """Gives the new checkpoint, or None if this step has one."""
        checkpoints = self.folder.checkpoints
        whole = checkpoints.path / str(self.tally.steps)
        if distributed.all_gather(whole.exists())[0]:
            return None
        state = self.as_saved()
        with checkpoints.new(self.tally.steps, self.config.keep_checkpoints) as folder:
            state = save_shards(state, (folder if self._leading else folder.parent) / "shards")
            if not self._leading:
                # Weights and moments are those of rank 0. Running statistics may differ.
                state["algorithm"] = dict(self.algorithm.named_buffers())
            save_state(state, folder / STATE)
            source.save(folder)
        return whole

    def load(self, file: Path, state: Mapping[str, Any]) -> None:
        self._restore(file, state)
        self._origin, self._weights = file.parent, self._checksum()

    def _restore(self, file: Path, state: Mapping[str, Any], *, algorithm: bool = True) -> None:
        try:
            if algorithm:
                self.algorithm.restore(state["algorithm"])
        except (RuntimeError, KeyError, ValueError) as error:
            earlier = comparing.earlier_settings(state, file) or self.replaced
            names = ", ".join(sorted(comparing.changed(earlier, self.config) - {"steps", "device"}))
            cause = f"with the new {names}" if names else f"of {self.folder.config}. Was that edited?"
            details = " ".join(str(error).split())
            raise RunError(f"{file} does not fit the networks {cause} ({details:.300})") from None
        self.tally.load_state_dict(state["tally"])
        self.randomness.load_state_dict(state["randomness"])

    def _checksum(self) -> str:
        weights = self.algorithm.snapshot().get("weights", {})
        return checksum("", {name: each for name, each in weights.items() if isinstance(each, Tensor)})

    @contextmanager
    def training(self) -> Iterator[None]:
        """Refuses, before anything is written, a run that could go on only by losing something."""
        self.folder.require_checkpoint_if_trained()
        if self._leading:
            self.folder.metrics.read()
        self._edited = self._weights is not None and self._weights != self._checksum()
        self._require_edits_to_last(self.folder.checkpoints.latest())
        try:
            yield
            self._origin = self.folder.checkpoints.latest()
        finally:
            # Edits that were refused, or not reached, are still edits. A GPU that failed gives no weights.
            with suppress(RuntimeError):
                self._weights = self._weights if self._edited else self._checksum()

    def _require_edits_to_last(self, checkpoint: Path | None) -> None:
        if self._edited and checkpoint not in (None, self._origin):
            raise RunError(
                f"The weights have been edited, but training goes on from {checkpoint}, and they are not "
                "from there. Load the run without `checkpoint`, and edit those weights."
            )

    def resumed_source(self, stack: ExitStack) -> Source:
        """Goes back to the last whole checkpoint: an error may have left this object ahead of it.

        An algorithm that comes from that checkpoint stays as it is, so that a user's edits to it last.
        """
        checkpoints, found = self.folder.checkpoints.all(), list[str]()
        newest_first: list[Any] = [*reversed(checkpoints)] or [None]
        for checkpoint in newest_first:
            with ExitStack() as attempt:
                try:
                    source, fault = self._opened_at(checkpoint, attempt), None
                except Damaged as error:
                    fault = str(error)
                if fault := next(filter(None, distributed.all_gather(fault)), None):
                    found.append(fault)
                    continue
                stack.enter_context(attempt.pop_all())
            if found and checkpoint is not None and checkpoint != self._origin:
                say_going_back(found, checkpoint)
            self._origin, self._edited = None, False
            if self._leading:
                self._rewind_folder(checkpoints[len(checkpoints) - len(found) :])
            return source
        raise none_left(found, self.folder)

    def _opened_at(self, checkpoint: Path | None, stack: ExitStack) -> Source:
        algorithm = self.algorithm
        if checkpoint is None:
            return stack.enter_context(closing(algorithm.source()))
        state, stays = read_state(file := checkpoint / STATE, self.config), checkpoint == self._origin
        if fault := self.fault(state["algorithm"]):
            raise Damaged(f"{file} is of no use: {fault}.")
        self._require_edits_to_last(checkpoint)
        earlier = comparing.earlier_settings(state, file) or self.replaced
        comparing.require_allowed(earlier, self.name, self.config, self.folder.config)
        own = own_part(checkpoint)
        if not own.exists() and algorithm._ranks_share_source:
            own = checkpoint
        elif not own.exists():
            size = distributed.world_size()
            raise RunError(f"{self.folder.path} was trained by fewer than {size} processes.")
        # Before the first update, opening a source may fit normalisers, which has been done already.
        buffers = {name: each.clone() for name, each in algorithm.named_buffers() if stays}
        source = stack.enter_context(closing(algorithm.source()))
        self._origin = self._origin if stays else None
        self._restore(file, state, algorithm=not stays)
        if own != checkpoint:
            state = load_state(own / STATE)
            self.randomness.load_state_dict(state["randomness"])
            buffers = state["algorithm"]
        for name, buffer in algorithm.named_buffers():
            if name in buffers:
                buffer.copy_(buffers[name])
        if comparing.needs_new_scores(earlier, self.config):
            self.tally.record, self.tally.stale, self.tally.recent = None, 0, []
        algorithm._changed = comparing.changed(earlier, self.config)
        try:
            source.load(own)
        except FileNotFoundError as error:
            raise Damaged(f"{error.filename or own} is missing.") from error
        finally:
            algorithm._changed = frozenset()
        return source

    def _rewind_folder(self, damaged: list[Path]) -> None:
        folder, steps = self.folder, self.tally.steps
        kept = [folder.checkpoints.set_aside(each) for each in damaged]
        if (damaged or folder.steps_saved() > steps) and folder.metrics.has_rows():
            kept.append(folder.metrics.keep_copy())
        if kept:
            places = " and ".join(map(str, kept))
            logging.getLogger(__name__).warning(f"What came after step {steps:,} is kept in {places}.")
        folder.write_config(settings.to_yaml(self.name, self.config))
        folder.metrics.rewind(steps)
