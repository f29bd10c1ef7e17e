"""Runs a function in plain torch, writes down its operations, and then undoes them."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .tape import Call, InPython, Memory, Opaque, Operation, Report, Tape, Uncapturable
from .terms import View
from .varying import Varying, active
from .watching import Watch

aten = torch.ops.aten
MOST_OPERATIONS = 100_000
# Past these, arithmetic takes so much of the time that a recording would only cost memory.
MOST_CONVOLVED = 2**26
"""Multiplications in one convolution."""
MOST_WRITTEN = 2**27
"""Bytes of weights and other lasting state that one call changes."""
_HIDDEN = {Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}


class Recorder:
    """One recording. Inside `recording()` torch computes as usual; on leaving, all is as it was before."""

    def __init__(self, watch: Watch, device: torch.device) -> None:
        self.tape, self.watch, self.device = Tape(), watch, device
        self.guards: list[tuple[Callable[[], Any], Any]] = []
        """Each function must give that value, for the tape to hold."""
        self.numbers: list[tuple[Callable[[], Any], Tensor]] = []
        """Each function's value goes into that tensor before a run."""
        self.pins: dict[tuple[int, str], list[Any]] = {}
        """An object, its attribute's name, and the values before and after."""
        self.outer: Recorder | None = active.recorder
        self.reports = 0
        self.paused = False
        self._on_device = torch.empty(0, device=device)
        self._reason: str | None = None
        self._known: dict[int, tuple[weakref.ref, int]] = {}
        self._originals: dict[int, Tensor] = {}
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._stepped: set[int] = set()
        self._withheld: list[tuple[Tensor, Tensor]] = []
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}

    def refuse(self, reason: str) -> NoReturn:
        # Kept, since code on the way up may catch the error or wrap it in another.
        self._reason = self._reason or reason
        raise Uncapturable(self._reason)

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Raises `Uncapturable` for any failure: plain torch then either succeeds or shows the real error."""
        try:
            with ExitStack() as stack:
                stack.enter_context(torch.random.fork_rng([self.device] * (self.device.type == "cuda")))
                stack.callback(self._undo)
                stack.enter_context(self.watch.noticing())
                if self.outer is None:
                    stack.enter_context(register_optimizer_step_pre_hook(_before_optimizer_step))
                    stack.enter_context(register_optimizer_step_post_hook(_after_optimizer_step))
                stack.enter_context(torch._C._EnableTorchFunction())
                stack.enter_context(_Functions(self))
                stack.enter_context(_Operations(self))
                stack.callback(setattr, active, "recorder", self.outer)
                active.recorder = self
                yield
            self._conclude()
        except BaseException as error:
            self.watch.undo()
            for tensor, gradient in self._gradients:
                tensor.grad = gradient
            if not isinstance(error, Exception):
                raise
            plain = isinstance(error, Uncapturable)
            reason = str(error) if plain else f"recording it raised {type(error).__name__}: {error}"
            raise Uncapturable(self._reason or reason.splitlines()[0]) from None

    @contextmanager
    def pause(self) -> Iterator[None]:
        earlier, self.paused = self.paused, True
        try:
            # Through a mode, even reading a tensor's shape takes microseconds.
            with torch._C.DisableTorchFunction() if self.device.type == "cpu" else nullcontext():
                yield
        finally:
            self.paused = earlier

    def add_input(self, tensor: Tensor) -> Tensor:
        """A copy for the function to work on, which shares its memory with nothing else."""
        if tensor.requires_grad:
            raise Uncapturable("an argument needs a gradient")
        if tensor.device.type != self.device.type:
            raise Uncapturable(f"an argument is on {tensor.device}, not on {self.device}")
        copy = tensor.clone(memory_format=torch.contiguous_format)
        self.tape.inputs.append(self._view(copy, "input"))
        return copy

    def add_outputs(self, tensors: list[Tensor]) -> None:
        if any(tensor.device.type != self.device.type for tensor in tensors):
            self.refuse(f"a result is not on {self.device}")
        self.tape.outputs = self._views(tensors)

    def add_report(self, metrics: dict[str, Any]) -> None:
        values = [value if isinstance(value, Tensor) else torch.tensor(value) for value in metrics.values()]
        self.tape.entries.append(Report(list(metrics), [view.reshape(()) for view in self._views(values)]))
        self.reports += 1

    def add_python(self, function: Callable[[list[Tensor]], Any], tensors: list[Tensor]) -> None:
        self.tape.entries.append(InPython(function, self._views(tensors)))

    def add_call(self, program: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.tape.entries.append(Call(program, self._views(inputs), self._views(outputs, "temporary")))

    def add_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Torch's optimizers count in Python, so they stay there. This step gets no gradients to act on."""
        self.watch.add_optimizer(optimizer)
        trained = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        self._withheld = [(p, p.grad) for p in trained]
        self.add_python(partial(step_with, optimizer, trained), [p.grad for p in trained])
        self._stepped.update(map(id, trained))
        for parameter in trained:
            parameter.grad = None

    def pin(self, owner: Any, name: str) -> None:
        self.pins.setdefault((id(owner), name), [owner, name, getattr(owner, name), None])

    def with_numbers(self, function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        """Calls a function of torch's with a tensor in the place of each `Varying` number."""
        double = any(isinstance(each, Tensor) and each.dtype == torch.float64 for each in arguments)

        def tensor(number: Any) -> Any:
            if type(number) is not Varying:
                return number
            value = number.read()
            dtype = torch.int64 if isinstance(value, int) else torch.float64 if double else torch.float32
            with self.pause():
                holder = self._on_device.new_full((), value, dtype=dtype)
                self._view(holder, "number")
            self.numbers.append((number.read, holder))
            return holder

        options = {name: tensor(value) for name, value in options.items()}
        return _call(function, tuple(map(tensor, arguments)), options)

    def operate(self, function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
        kind, writes = _nature(function)
        if kind == "ignored":
            return function(*arguments, **options)
        if kind == "constant":
            self._view(arguments[0], "constant")
            return self.operate(aten.clone.default, arguments, {})
        described = self._described(list(arguments))
        if kind == "view":
            return function(*arguments, **options)
        self._check(function, kind, arguments)
        named = {name: self._described(value) for name, value in options.items()}
        written: list[View] = []
        for position, name in writes:
            given: Any = described[position] if position < len(described) else named.get(name)
            written += given if type(given) is list else [given] * (given is not None)
        for view in written:
            self._keep_original(view.memory)
        result = function(*arguments, **options)
        returned = result if isinstance(result, tuple | list) else [result] * (result is not None)
        results = [None if each is None else self._view(each, "temporary") for each in returned]
        self.tape.entries.append(Operation(function, described, named, written, results))
        convolves = function is aten.convolution.default and self.device.type == "cpu"
        if convolves and result.numel() * math.prod(arguments[1].shape[1:]) > MOST_CONVOLVED:
            self.refuse("its convolutions are so large that torch loses no time on dispatch")
        return result

    def _check(self, function: Any, kind: str, arguments: tuple) -> None:
        if kind == "indexing" and any(i is not None and i.dtype == torch.bool for i in arguments[1]):
            self.refuse("it picks elements by a mask, so its shapes vary")
        if kind == "reading":
            self.refuse("Python reads a tensor's value in it, as `.item()` and `if tensor:` do")
        if kind == "foreign":
            self.refuse(f"it calls {function}, whose shapes or effects cannot be known beforehand")
        if len(self.tape.entries) > MOST_OPERATIONS:
            self.refuse(f"it takes more than {MOST_OPERATIONS:,} operations")

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._view(value, "lasting")
        if isinstance(value, list | tuple):
            return [self._described(each) for each in value]
        if isinstance(value, torch.Generator):
            identity = value._cdata  # type: ignore[attr-defined]
            self._generators.setdefault(identity, (value, value.get_state()))
            return Opaque(identity, value)
        return Opaque("nan", value) if value != value else value

    def _views(self, tensors: list[Tensor], kind: Any = "lasting") -> list[View]:
        with self.pause():
            return [self._view(tensor, kind) for tensor in tensors]

    def _view(self, tensor: Tensor, kind: Any) -> View:
        """`kind` is that of the tensor's memory, if this is the first sight of it."""
        if (
            type(tensor) not in (Tensor, nn.Parameter)
            or tensor.layout != torch.strided
            or tensor.is_complex()
        ):
            self.refuse("it uses a sparse or complex tensor, or a subclass of Tensor")
        storage, memories = tensor.untyped_storage(), self.tape.memories
        reference, number = self._known.get(id(storage), (None, 0))
        if reference is None or reference() is not storage:
            self._known[id(storage)] = weakref.ref(storage), (number := len(memories))
            held = None if kind in ("temporary", "input") else tensor
            memories.append(Memory(kind, storage.nbytes(), held))
            if kind == "lasting" and tensor.requires_grad:
                if not tensor.is_leaf or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
                    self.refuse(
                        "it uses a tensor that has a hook, or a gradient function from before the call"
                    )
                self._gradients.append((tensor, tensor.grad))
        elif kind == "temporary" and storage.nbytes() != memories[number].size:
            if memories[number].kind != "temporary":
                self.refuse("it resizes a tensor")
            memories[number].size = storage.nbytes()
        return View(number, tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype)  # type: ignore[arg-type]

    def _keep_original(self, number: int) -> None:
        memory = self.tape.memories[number]
        if memory.kind == "lasting" and number not in self._originals:
            written = memory.size + sum(each.nbytes for each in self._originals.values())
            if written > MOST_WRITTEN and self.device.type == "cpu":
                self.refuse("its networks are so large that torch loses no time on dispatch")
            self._originals[number] = memory.bytes().clone()

    def _undo(self) -> None:
        for number, original in self._originals.items():
            self.tape.memories[number].bytes().copy_(original)
        for generator, state in self._generators.values():
            generator.set_state(state)
        for pinned in self.pins.values():
            owner, name, before, _ = pinned
            pinned[3] = getattr(owner, name)
            setattr(owner, name, before)

    def _conclude(self) -> None:
        if reason := self._reason or self.watch.changed_by_call():
            self.refuse(reason)
        for tensor, earlier in self._gradients:
            moved = id(tensor) in self._stepped or self._view(tensor, "lasting").memory in self._originals
            if moved or tensor.grad is None or tensor.grad is earlier:
                continue
            if self.tape.memories[self._view(tensor.grad, "lasting").memory].kind != "lasting":
                self.refuse("it leaves gradients for an optimizer step outside it")
        for reference, number in self._known.values():
            memory, storage = self.tape.memories[number], reference()
            if storage is not None and memory.kind == "temporary":
                memory.kind, memory.tensor = "escaped", View(0, 0, (0,), (1,), torch.uint8).on(storage)


def step_with(optimizer: torch.optim.Optimizer, parameters: list[Any], gradients: list[Tensor]) -> None:
    """One step of `optimizer` by these gradients. Those that the parameters hold stay."""
    held = [(p, p.grad) for group in optimizer.param_groups for p in group["params"]]
    try:
        for parameter, _ in held:
            parameter.grad = None
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    finally:
        for parameter, gradient in held:
            parameter.grad = gradient


def _before_optimizer_step(optimizer: Any, arguments: tuple, options: dict[str, Any]) -> None:
    if (recorder := active.recorder) is not None:
        if any(map(callable, (*arguments, *options.values()))):
            recorder.refuse("it gives its optimizer a closure")
        recorder.add_optimizer_step(optimizer)


def _after_optimizer_step(*_: Any) -> None:
    if (recorder := active.recorder) is not None:
        while recorder._withheld:
            parameter, gradient = recorder._withheld.pop()
            parameter.grad = gradient


@cache
def _nature(function: Any) -> tuple[str, list[tuple[int, str]]]:
    """How to treat an operation, and the positions and names of the arguments that it changes."""
    arguments = enumerate(function._schema.arguments)
    writes = [
        (i, each.name)
        for i, each in arguments
        if (each.alias_info and each.alias_info.is_write) or each.name in _UNMARKED_WRITES
    ]
    packet, tags = function.overloadpacket, function.tags
    if function.namespace == "profiler" or packet in _OF_TYPES:
        kind = "ignored"
    elif function.has_kernel_for_dispatch_key(_COMPOSITE) and not function.has_kernel_for_dispatch_key(_CPU):
        kind = "composite"
    elif packet is aten.lift_fresh:
        kind = "constant"
    elif packet is aten.index:
        kind = "indexing"
    elif torch.Tag.data_dependent_output in tags:
        kind = "reading"
    elif function.namespace != "aten" or torch.Tag.dynamic_output_shape in tags or packet in _REPLACING:
        kind = "foreign"
    else:
        viewing = function.is_view or torch.Tag.inplace_view in tags or packet in _UNMARKED_VIEWS
        kind = "view" if viewing else "computing"
    return kind, writes


_UNMARKED_WRITES = ("running_mean", "running_var")
_COMPOSITE, _CPU = torch.DispatchKey.CompositeImplicitAutograd, torch.DispatchKey.CPU
_OF_TYPES = (aten.promote_types, aten.result_type, aten.can_cast, aten.is_same_size)
_REPLACING = (aten.set_, aten.resize_, aten.resize_as_)
_UNMARKED_VIEWS = (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes)


def _call(function: Any, arguments: tuple, options: dict[str, Any]) -> Any:
    """Where torch would read a factor out of its tensor, as `alpha` of `add`, it is multiplied in first."""
    name = _FACTORS.get(getattr(function, "__name__", "").rstrip("_"), "")
    if function is torch._foreach_lerp_ and isinstance(arguments[-1], Tensor):
        arguments = (*arguments[:-1], [arguments[-1]] * len(arguments[0]))
    if isinstance(options.get(name), Tensor) and len(arguments) > 1:
        options = dict(options)
        arguments = (arguments[0], arguments[1] * options.pop(name), *arguments[2:])
    return function(*arguments, **options)


def _one_hot(index: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        return nn.functional.one_hot(index)
    return index.new_zeros(*index.shape, num_classes).scatter_(-1, index.unsqueeze(-1), 1)


def _require_all(valid: Tensor) -> bool:
    torch._assert_async(valid.all(), "A distribution got a parameter or a value outside its range.")
    return True


# Torch checks these calls' values in Python. The same checks as operations can be recorded.
_WITHOUT_READING: dict[Any, Any] = {nn.functional.one_hot: _one_hot, torch._is_all_true: _require_all}


class _Functions(TorchFunctionMode):
    """Sees the calls that never become operations."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, function: Any, _: Any, arguments: tuple = (), options: Any = None) -> Any:
        if function in _HIDDEN and not self._recorder.paused:
            self._recorder.refuse(f"it takes a tensor out of torch, by `{function.__name__}`")
        function = _WITHOUT_READING.get(function, function)
        return _call(function, arguments, options) if options else function(*arguments)


class _Operations(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, function: Any, _: Any, arguments: tuple = (), options: Any = None) -> Any:
        if self._recorder.paused:
            return function(*arguments, **(options or {}))
        if _nature(function)[0] == "composite":  # Only under `inference_mode` do these arrive whole.
            with self:
                return function.decompose(*arguments, **(options or {}))
        return self._recorder.operate(function, arguments, options or {})
