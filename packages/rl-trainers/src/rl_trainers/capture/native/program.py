"""A tape as a program of the C++ executor."""

import os
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _executor
from ..tape import TOO_LARGE, Call, InPython, Memory, Operation, Report, Tape, Uncapturable
from ..terms import View, contiguous_strides
from . import planning
from .builder import TYPES, Instruction, Unsupported
from .lowering import Lowering

MOST_TEMPORARY_BYTES = 2**26
_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def instruction_set() -> str:
    """The fastest that the processor has, unless RL_INSTRUCTION_SET names another."""
    return os.environ.get("RL_INSTRUCTION_SET") or _executor.instruction_sets()[0]


class Program:
    """Its arguments are the tape's inputs and then its outputs, which it reads and writes where they lie."""

    def __init__(self, tape: Tape, numbers: list[tuple[Callable[[], Any], Tensor]]) -> None:
        self.tape = tape
        self.numbers = [(read, tensor.numpy(force=True)) for read, tensor in numbers]
        for program in {entry.program for entry in tape.entries if type(entry) is Call}:
            self.numbers += program.numbers
        self._b = Lowering([Memory(each.kind, each.size, each.tensor) for each in tape.memories])
        self._bound: tuple[list[Tensor], list[Tensor]] | None = None
        self._arguments = [view.memory for view in tape.inputs]
        self._reports = [entry.names for entry in tape.entries if type(entry) is Report]
        self._metrics = self._b.constant(
            torch.zeros(max(map(len, self._reports), default=0), dtype=torch.float64)
        )
        try:
            for entry in tape.entries:
                self._lower(entry)
            self._write_outputs()
        except Unsupported:
            raise Uncapturable("a metric or a result has a type or rank that the executor lacks") from None
        self._assemble()
        del self._b

    def run(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        dense = self._bind(inputs, outputs)
        self._fill_numbers()
        self._native.run(0, self._length)
        if self.changed:
            self._copy_back(inputs, dense)

    def steps(self, inputs: list[Tensor], outputs: list[Tensor]) -> Iterator[tuple[Any, bool]]:
        """Yields each report's metrics, or None after the last, and whether the program has ended."""
        dense, start = self._bind(inputs, outputs), 0
        for names, stop, ended in self._segments:
            self._fill_numbers()
            self._native.run(start, start := stop)
            if ended and self.changed:
                self._copy_back(inputs, dense)
            yield None if names is None else dict(zip(names, self._values.tolist(), strict=False)), ended

    def scan(
        self, inputs: list[Tensor], columns: list[Tensor], carry: list[Tensor], time: int, count: int
    ) -> None:
        """`count` steps from `time` on, of which each after the first reads the `carry` that it replaces."""
        places = [column.data_ptr() + time * row for column, row in zip(columns, self._rows, strict=True)]
        carried, dense = [each.data_ptr() for each in carry], [each.contiguous() for each in inputs]
        self._onward, self._bound = carried + places + carried, None
        self._increments = [0] * len(carry) + self._rows + [0] * len(carry)
        self._native.bind([each.data_ptr() for each in dense] + places + carried)
        self._fill_numbers()
        self._native.run(0, self._length)
        if len(inputs) == len(carry):
            self._native.bind(self._onward)
        if count > 1:
            self._native.repeat(count - 1, self._increments)

    def scan_again(self) -> None:
        """After a `scan` of all steps: the next ones, from its carry and into its columns."""
        self._fill_numbers()
        if self.tape.steps == 1:
            self._native.run(0, self._length)
        else:
            self._native.bind(self._onward)
            self._native.run(0, self._length)
            self._native.repeat(self.tape.steps - 1, self._increments)

    def _bind(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        if self._bound is not None and inputs is self._bound[0] and outputs is self._bound[1]:
            return inputs
        dense = inputs if all(map(Tensor.is_contiguous, inputs)) else [each.contiguous() for each in inputs]
        self._native.bind(list(map(Tensor.data_ptr, dense + outputs)))
        self._bound = dense, outputs
        return dense

    def _copy_back(self, inputs: list[Tensor], dense: list[Tensor]) -> None:
        for place in self.changed:
            inputs[place].copy_(dense[place])

    def _fill_numbers(self) -> None:
        for read, array in self.numbers:
            array[()] = read()

    def _lower(self, entry: Operation | InPython | Call | Report) -> None:
        b = self._b
        if isinstance(entry, Operation):
            b.operate(entry)
        elif isinstance(entry, InPython):
            b.in_torch(entry.tensors, entry.tensors, partial(_with_tensors, entry), needed=True)
        elif isinstance(entry, Call):
            if entry.program.changed:
                raise Uncapturable("a subroutine changes its argument")
            inputs = [b.value(raw, raw.dtype) for raw in map(_raw, entry.inputs)]
            b.instructions.append(Instruction("call", inputs, entry.outputs, entry.program, needed=True))
        else:
            for place, value in enumerate(entry.values):
                b.assign(View(self._metrics.memory, place, (), (), torch.float64), value)
            b.instructions.append(Instruction("report", [], [], entry.names, needed=True))

    def _write_outputs(self) -> None:
        b, tape = self._b, self.tape
        self._computed, self._rows = len(b.instructions), []
        for place, value in enumerate(map(_raw, tape.outputs)):
            strides, size = contiguous_strides(value.shape), value.count * value.dtype.itemsize
            if place < tape.columns:
                self._rows.append(strides[0] * value.dtype.itemsize)
                strides, size = (strides[0] * tape.steps, *strides[1:]), size * tape.steps
                size -= self._rows[-1] * (tape.steps - 1)
            self._arguments.append(len(b.memories))
            b.memories.append(Memory("input", max(size, 0)))
            b.assign(View(self._arguments[-1], 0, value.shape, strides, value.dtype), value)

    def _stage_inputs(self, instructions: list[Instruction]) -> list[Instruction]:
        """Torch's tensors cannot move from run to run, so what it touches of the inputs is copied."""
        memories, before, after = self._b.memories, [], []
        written = {view.memory for each in instructions for view in each.writes}
        self.changed = [place for place, view in enumerate(self.tape.inputs) if view.memory in written]
        """Which inputs it writes to."""
        shown = {
            v.memory for each in instructions if each.kind == "callback" for v in each.reads + each.writes
        }
        for place, view in enumerate(self.tape.inputs):
            if view.memory in shown:
                size, self._arguments[place] = memories[view.memory].size, len(memories)
                memories.append(Memory("input", size))
                memories[view.memory].kind = "temporary"
                inside, outside = (
                    View(n, 0, (size,), (1,), torch.uint8) for n in (view.memory, len(memories) - 1)
                )
                before.append(Instruction("map", [outside], [inside], []))
                after += [Instruction("map", [inside], [outside], [])] * (place in self.changed)
        return before + instructions + after

    def _assemble(self) -> None:
        b, memories = self._b, self._b.memories
        homes = b.homes

        def home(number: int) -> int:
            return homes.get(number, number)

        computed = b.instructions[: self._computed]
        instructions = self._stage_inputs(planning.needed(b.instructions, memories, home))
        offsets, size = planning.placed(instructions, memories, home)
        if size > MOST_TEMPORARY_BYTES:
            raise Uncapturable(TOO_LARGE)
        fixed = [number for number, memory in enumerate(memories) if memory.tensor is not None]
        # Kept here, since the executor knows them only by address.
        self._storages = [torch.zeros(size, dtype=torch.uint8).untyped_storage()]
        self._storages += [memories[number].storage for number in fixed]
        first = len(self._arguments)
        self._places = {number: (block, 0) for block, number in enumerate([*self._arguments, -1, *fixed])}
        self._places |= {number: (first, offset) for number, offset in offsets.items()}
        self._places |= {own: self._places[number] for own, number in homes.items() if number in self._places}
        blocks = [(storage.data_ptr(), storage.nbytes()) for storage in self._storages]
        self._native = _executor.Program(
            instruction_set(), [memories[n].size for n in self._arguments], blocks
        )
        self._values = self._tensor(self._metrics).numpy()
        self._segments: list[tuple[list[str] | None, int, bool]] = []
        self._callbacks: list[Callable[[], Any]] = []
        for instruction in instructions:
            self._emit(instruction)
        self._length = len(self._native)
        # If the function ends at its last report, so does the program, and the results are there by then.
        at_report = bool(computed) and computed[-1].kind == "report"
        self._segments.append((self._segments.pop()[0] if at_report else None, self._length, True))

    def _tensor(self, view: View) -> Tensor:
        block, offset = self._places[view.memory]
        return view.on(self._storages[block - len(self._arguments)], offset)

    def _operand(self, view: View) -> Any:
        block, offset = self._places[view.memory]
        return block, offset // view.dtype.itemsize + view.offset, view.strides, TYPES[view.dtype]

    def _emit(self, instruction: Instruction) -> None:
        native, operand, kind, details = self._native, self._operand, instruction.kind, instruction.details
        views = instruction.writes + instruction.reads
        if kind == "map":
            native.add_map(views[0].shape, list(map(operand, views)), details)
        elif kind == "reduce":
            native.add_reduce(*details, *(operand(view.strided((view.count,), (1,))) for view in views))
        elif kind == "product":
            out, left, right, *rest = map(operand, views)
            start = rest[0] if rest else None
            batch, rows, columns = views[0].shape
            native.add_product(batch, rows, columns, views[1].shape[-1], out, left, right, start, details)
        elif kind == "index":
            direction, values, index, table, step, limit = details
            native.add_index(
                direction, index.shape, operand(values), operand(index), operand(table), step, limit
            )
        elif kind == "adam":
            count, mean_share, square_share, epsilon = details
            flat = [operand(view.strided((view.count,), (1,))) for view in instruction.reads]
            native.add_adam(count, mean_share, square_share, epsilon, flat)
        elif kind == "call":
            places = [(self._places[v.memory], v) for v in instruction.reads + instruction.writes]
            native.add_call(
                details._native, [(block, at + v.offset * v.dtype.itemsize) for (block, at), v in places]
            )
        elif kind == "callback":
            # The garbage collector cannot see what the executor holds, so a cycle through it would stay.
            self._callbacks.append(details(self._tensor))
            native.add_callback(weakref.proxy(self._callbacks[-1]))
        else:
            self._segments.append((details, len(native), False))


def _with_tensors(entry: InPython, tensor_of: Callable[[View], Tensor]) -> Callable[[], Any]:
    return partial(entry.function, list(map(tensor_of, entry.tensors)))


def _raw(view: View) -> View:
    """For a copy, which needs no arithmetic, any type of the same size will do."""
    if view.dtype in TYPES:
        return view
    return View(view.memory, view.offset, view.shape, view.strides, _OF_SIZE[view.dtype.itemsize])
