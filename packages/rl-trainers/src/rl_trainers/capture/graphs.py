"""A tape as CUDA graphs, which cost one launch however many kernels they hold."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .tape import Call, InPython, Operation, Report, Tape, Uncapturable
from .terms import View

Pause = Callable[[], Any] | tuple[list[str], Tensor]
"""What comes between two graphs: a function that stays in Python, or the metrics of a gradient step."""


class Graphs:
    """Has the methods of the executor's `Program`. Its graphs work on tensors of their own."""

    def __init__(
        self,
        tape: Tape,
        numbers: list[tuple[Callable[[], Any], Tensor]],
        device: Any,
        inputs: list[Tensor] | None,
    ) -> None:
        self.tape, self._device = tape, device
        self.numbers = list(numbers)
        for program in {entry.program for entry in tape.entries if type(entry) is Call}:
            self.numbers += program.numbers
        self._filled: dict[int, Any] = {}
        self._parts: list[tuple[Any, Pause | None]] = []
        # Copied now, since a copy from the host cannot be part of a graph.
        constants = [(n, memory) for n, memory in enumerate(tape.memories) if memory.kind == "constant"]
        self._constants = {n: memory.bytes().to(device).untyped_storage() for n, memory in constants}
        if inputs is not None:
            self._capture(inputs)

    def run(self, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        for _ in self.steps(inputs, outputs):
            pass

    def steps(self, inputs: list[Tensor], outputs: list[Tensor]) -> Iterator[tuple[Any, bool]]:
        _copy(self._inputs, inputs)
        for graph, pause in self._parts:
            self._fill_numbers()
            if graph is not None:
                graph.replay()
            if callable(pause):
                pause()
            elif pause is not None:
                yield dict(zip(pause[0], pause[1].clone().unbind(), strict=True)), False
        _copy(outputs, self._outputs)
        _copy([inputs[i] for i in self._changed], [self._inputs[i] for i in self._changed])
        yield None, True

    def scan(
        self, inputs: list[Tensor], columns: list[Tensor], carry: list[Tensor], time: int, count: int
    ) -> None:
        for now in range(time, time + count):
            self.run(inputs if now == time else carry, [column[:, now] for column in columns] + carry)

    def scan_again(self) -> None:
        raise NotImplementedError("Nothing is reused on a GPU, whose results may still be unread.")

    def _fill_numbers(self) -> None:
        for place, (read, tensor) in enumerate(self.numbers):
            if self._filled.get(place) != (value := read()):
                self._filled[place] = value
                tensor.fill_(value)

    def _capture(self, inputs: list[Tensor]) -> None:
        self._inputs = [each.clone(memory_format=torch.contiguous_format) for each in inputs]
        written = {view.memory for view in _written(self.tape)}
        self._changed = [i for i, view in enumerate(self.tape.inputs) if view.memory in written]
        stream, pool = torch.cuda.Stream(self._device), torch.cuda.graph_pool_handle()
        gc.collect()  # An earlier graph must not be collected in the middle of this capture.
        pauses, done, parts = self._operate(self._inputs), False, []
        while not done:
            graph = torch.cuda.CUDAGraph()
            for generator in self._generators():
                graph.register_generator_state(generator)
            try:
                with torch.no_grad(), torch.cuda.graph(graph, pool=pool, stream=stream):
                    pause = next(pauses)
            except StopIteration as end:
                self._outputs, pause, done = end.value, None, True
            except RuntimeError as error:
                cause = str(error.__context__ or error).splitlines()[0]
                raise Uncapturable(f"CUDA refused it: {cause}") from error
            parts.append((graph, pause))
        self._parts = parts

    def _generators(self) -> list[torch.Generator]:
        found: dict[int, torch.Generator] = {}
        for entry in self.tape.entries:
            if type(entry) is Call:
                found |= {each._cdata: each for each in entry.program._generators()}
            elif type(entry) is Operation and (given := entry.options.get("generator")) is not None:
                found[given.identity] = given.value
        return list(found.values())

    def _operate(self, inputs: list[Tensor]) -> Any:
        """Does the tape's operations in torch, yielding at each pause. Returns the outputs."""
        tape = self.tape
        storages = {n: memory.storage for n, memory in enumerate(tape.memories) if memory.tensor is not None}
        storages |= self._constants
        storages |= {view.memory: x.untyped_storage() for view, x in zip(tape.inputs, inputs, strict=True)}
        last_use = {view.memory: n for n, entry in enumerate(tape.entries) for view in _touched(entry)}
        last_use |= dict.fromkeys((view.memory for view in tape.outputs), len(tape.entries))

        def tensor(view: View) -> Tensor:
            return view.on(storages[view.memory])

        def keep(view: View, result: Tensor) -> None:
            if view.memory not in storages:
                if (result.storage_offset(), result.stride()) == (view.offset, view.strides):
                    storages[view.memory] = result.untyped_storage()
                    return
                block = result.new_empty(tape.memories[view.memory].size, dtype=torch.uint8)
                storages[view.memory] = block.untyped_storage()
            if storages[view.memory] is not result.untyped_storage():
                tensor(view).copy_(result)

        for number, entry in enumerate(tape.entries):
            if isinstance(entry, Operation):
                arguments, options = entry.call_with(tensor)
                options |= {"device": self._device} if options.get("device") else {}
                result = entry.function(*arguments, **options)
                results = result if isinstance(result, tuple | list) else [result] * len(entry.results)
                for view, each in zip(entry.results, results, strict=True):
                    if view is not None:
                        keep(view, each)
            elif isinstance(entry, Call):
                copies = [tensor(view).clone(memory_format=torch.contiguous_format) for view in entry.inputs]
                results = yield from entry.program._operate(copies)
                for view, each in zip(entry.outputs, results, strict=True):
                    keep(view, each.clone())
            elif isinstance(entry, InPython):
                yield partial(entry.function, list(map(tensor, entry.tensors)))
            elif entry.values:
                yield entry.names, torch.stack([tensor(view).double() for view in entry.values])
            else:
                yield [], torch.empty(0, device=self._device)
            for view in _touched(entry):
                if last_use[view.memory] == number:
                    storages.pop(view.memory, None)
        return list(map(tensor, tape.outputs))


def _touched(entry: Operation | InPython | Call | Report) -> list[View]:
    if isinstance(entry, Operation):
        return [*entry.views(), *filter(None, entry.results)]
    if isinstance(entry, Call):
        return entry.inputs + entry.outputs
    return entry.tensors if isinstance(entry, InPython) else entry.values


def _written(tape: Tape) -> Iterator[View]:
    for entry in tape.entries:
        yield from entry.written if isinstance(entry, Operation) else ()


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
