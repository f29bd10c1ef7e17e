"""Tracing a policy, and writing and loading the two kinds of file."""

import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.export import Dim, ExportedProgram

from rl_envs.columns import Columns, map_leaves

from ..networks import actions
from ..networks.leaves import category_counts
from .portable import Portable, flat
from .trial import Act

DESCRIPTION = "policy.json"


class Format(NamedTuple):
    title: str
    save: Callable[[ExportedProgram, Portable, str, Path], None]
    load: Callable[[Path, Portable], Act]


def trace(portable: Portable) -> ExportedProgram:
    """The policy's operations, for any size of batch."""
    example = tuple(portable.example.values())
    shapes = tuple(map_leaves(lambda _: {0: Dim.DYNAMIC}, each) for each in example)
    counts = _remembering(category_counts)
    with _quietly(), patch.object(actions, "category_counts", counts), patch("builtins.len", _symbolic(len)):
        portable(*example)
        program = torch.export.export(portable, example, dynamic_shapes=(shapes,))
    for node in program.graph.nodes:
        # They name our classes and the files of this machine.
        for key in ("stack_trace", "nn_module_stack", "source_fn_stack"):
            node.meta.pop(key, None)
    return program


def _remembering(read: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A tracer cannot read the numbers in a spec's tensors, so an ordinary call reads them beforehand."""
    known: dict[int, Any] = {}
    return lambda spec: known[id(spec)] if id(spec) in known else known.setdefault(id(spec), read(spec))


def _symbolic(length: Callable[[Any], int]) -> Callable[[Any], Any]:
    """Python's `len` must give a plain number, which would fix the batch's size at the example's."""
    return lambda x: x.shape[0] if isinstance(x, Tensor | TensorDictBase) and x.ndim else length(x)


def _save_program(program: ExportedProgram, portable: Portable, description: str, path: Path) -> None:
    # Only given examples does torch check a dict's entries by name and not by position. It stores them with
    # `torch.save`, so a file without a dict goes without them.
    named = any(isinstance(each, dict) for each in portable.example.values())
    blank = tuple(map_leaves(torch.zeros_like, each) for each in portable.example.values())
    program.example_inputs = (blank, {}) if named else None
    program._guards_code = []  # They would refuse a batch of one.
    with _quietly():
        torch.export.save(program, path, extra_files={DESCRIPTION: description})


def _load_program(path: Path, portable: Portable) -> Act:
    with _quietly():
        module = torch.export.load(path).module()
    return lambda inputs: flat(portable.outputs(module(*inputs.values())))


def _save_onnx(program: ExportedProgram, portable: Portable, description: str, path: Path) -> None:
    # ONNX Runtime, which is about to try the file, would report its use to Microsoft.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    names = {"input_names": list(flat(portable.example)), "output_names": list(flat(portable.example_output))}
    with _quietly():
        program = program.run_decompositions(_LACKING_IN_ONNX)
        converted: Any = torch.onnx.export(program, dynamo=True, verbose=False, **names)  # type: ignore[arg-type]
    graph = converted.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = type(value.shape)(["batch", *value.shape[1:]])
    converted.model.metadata_props[DESCRIPTION] = description
    converted.save(path, external_data=False)


def _cummax(values: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Quadratic, but a transformer's memory takes it over a few steps only."""
    spans = [values.narrow(dim, 0, end + 1) for end in range(values.shape[dim])]
    places = torch.cat([span.argmax(dim, keepdim=True) for span in spans], dim)
    return values.gather(dim, places), places


def _copysign(size: Tensor, sign: Tensor) -> Tensor:
    return torch.where(sign < 0, -size.abs(), size.abs())


_LACKING_IN_ONNX: Any = {torch.ops.aten.cummax.default: _cummax, torch.ops.aten.copysign.Tensor: _copysign}


def _load_onnx(path: Path, portable: Portable) -> Act:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def act(inputs: Columns) -> dict[str, Tensor]:
        outputs = session.run(names, {name: leaf.numpy() for name, leaf in flat(inputs).items()})
        return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

    return act


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals. Whether the file is right is measured instead."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)


FORMATS = {
    ".pt2": Format("a torch.export program", _save_program, _load_program),
    ".onnx": Format("ONNX", _save_onnx, _load_onnx),
}
