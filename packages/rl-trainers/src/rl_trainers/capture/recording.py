"""One recorded call: its tape, when that holds, and the program that runs it."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from . import trees
from .graphs import Graphs
from .native.program import Program
from .recorder import Recorder
from .tape import Uncapturable
from .watching import Watch

Mode = Literal["call", "steps"] | int
"""What the function is: an ordinary one, a generator of metrics, or one step of a scan of so many."""


class Recording:
    """Making one changes no tensor and no generator. It raises `Uncapturable` if the call cannot be held."""

    def __init__(
        self, function: Callable[..., Any], arguments: tuple, mode: Mode, watch: Watch, device: torch.device
    ) -> None:
        self.trusted = False
        """Whether a second call has given the same tape."""
        self._device, recorder = device, Recorder(watch, device)
        self.tape = recorder.tape
        arguments = trees.copied(arguments, recorder.add_input)
        with recorder.recording():
            self._record(recorder, function, arguments, mode)
            del arguments  # What is still alive after this has escaped.
        self.guards, self.numbers = recorder.guards, recorder.numbers
        self.pins = [tuple(pinned) for pinned in recorder.pins.values()]
        self._shapes = [(view.shape, view.dtype) for view in self.tape.outputs]
        self._outputs: list[Tensor] | None = None

    def _record(self, recorder: Recorder, function: Callable[..., Any], arguments: tuple, mode: Mode) -> None:
        given = trees.Flat(arguments)
        describer, result = trees.Describer(given), function(*arguments)
        if mode == "steps":
            for metrics in result:
                recorder.add_report(metrics)
            result = None
        elif mode != "call":
            # Each output then has memory of its own, so the next step may read where this one wrote.
            carry, step = trees.copied(result, Tensor.clone)
            self.steady = trees.Flat((carry,)).key == given.key
            """Whether the carry comes out in the form in which it went in."""
            describer.template(step)
            self.tape.columns, self.tape.steps, result = len(describer.outputs), mode, (carry, step)
        self.result = describer.template(result)
        self.changes = describer.changes() if isinstance(mode, str) else []
        recorder.add_outputs(describer.outputs)

    def repeats(self, other: "Recording") -> bool:
        return (self.tape, self.result, self.changes) == (other.tape, other.result, other.changes)

    def holds(self) -> bool:
        """Whether Python would decide now as it did in the recorded call."""
        for read, outcome in self.guards:
            if read() != outcome:
                return False
        return not self.pins or all(getattr(owner, name) == before for owner, name, before, _ in self.pins)

    def build(self, inputs: list[Tensor] | None) -> None:
        """Makes the program. `inputs` are those of its first run, or None if only other programs call it."""
        if self._device.type not in ("cpu", "cuda"):
            raise Uncapturable(f"it runs on {self._device}")
        for memory in self.tape.memories:
            place = memory.tensor.device if memory.tensor is not None and memory.size else self._device
            if memory.kind == "lasting" and place.type != self._device.type:
                raise Uncapturable(f"it uses a tensor on {place} beside {self._device}")
        if self._device.type == "cpu":
            self.program: Program | Graphs = Program(self.tape, self.numbers)
        else:
            self.program = Graphs(self.tape, self.numbers, self._device, inputs)

    def new_outputs(self, reuse: bool = False) -> list[Tensor]:
        if reuse and self._outputs is not None:
            return self._outputs
        outputs = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._shapes]
        self._outputs = outputs if reuse else None
        return outputs

    def finish(self, given: trees.Flat, outputs: list[Tensor]) -> Any:
        """Does in Python what the call did there, and returns its result."""
        for owner, name, _, after in self.pins:
            setattr(owner, name, after)
        for number, name, template in self.changes:
            if template is None:
                del given.mappings[number][name]
            else:
                trees.assign(given.mappings[number], name, trees.build(template, given, outputs))
        return trees.build(self.result, given, outputs)
