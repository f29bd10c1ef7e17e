"""A stand-in for a CUDA device, so that a machine without one checks what would go wrong there.

Tensors stay in host memory, but those on "cuda" say so, cannot be mixed with the host's or given to NumPy,
and count each operation that would make the host wait. A graph records operations with their scalars and
tensors, and replays them without running any Python. Kernels, streams and other threads are left out.
"""

import traceback
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CUDA, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
_FROM_DATA = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}
_Generator = torch.Generator
_CUDA_GENERATORS = {}
"""By address, since a dispatch mode sees each in a new Python object. Kept, so that none comes twice."""


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class Device:
    def __init__(self):
        self.waits = []
        """Where each wait for the device came from."""
        self.tape = self.target = None
        self.beside_arguments = self.strict = False
        self._storages = weakref.WeakSet()

    def holds(self, tensor):
        with torch._C.DisableTorchFunction():
            return torch._C._has_storage(tensor) and tensor.untyped_storage() in self._storages

    def take(self, result):
        with torch._C.DisableTorchFunction():
            self._storages.update(tensor.untyped_storage() for tensor in _tensors(result))
        return result

    def wait(self, *_):
        if self.tape is not None:
            raise RuntimeError("operation not permitted when stream is capturing")
        if self.strict:
            raise RuntimeError("called a synchronizing CUDA operation")
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        self.waits.append(next((f"{f.filename}:{f.lineno}" for f in frames if "/src/rl_" in f.filename), ""))

    @contextmanager
    def making(self, target):
        """Inside, every new tensor is on `target`."""
        earlier, self.target = self.target, target
        try:
            yield
        finally:
            self.target = earlier


class _Calls(TorchFunctionMode):
    """Translates the devices in Python's calls."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        device, kwargs, name = self.device, dict(kwargs or {}), getattr(func, "__name__", "")
        there = bool(args) and isinstance(args[0], Tensor) and device.holds(args[0])
        if name == "__get__" and there:
            answers = {Tensor.device: CUDA, Tensor.is_cuda: True, Tensor.is_cpu: False}
            if func.__self__ in answers:
                return answers[func.__self__]
        if name in ("to", "cpu", "cuda"):
            return self._move(name, there, *args, **kwargs)
        if there and name in ("numpy", "__array__", "tolist"):
            if name != "tolist" and not kwargs.get("force"):
                raise TypeError("can't convert cuda:0 device type tensor to numpy.")
            device.wait()
            return func(self._move("cpu", there, args[0].detach()), *args[1:], **kwargs)
        generator = kwargs.get("generator")
        if generator is not None and (generator._cdata in _CUDA_GENERATORS) != (
            there or _is_cuda(kwargs.get("device"))
        ):
            raise RuntimeError(f"{name} got a generator on {generator.device}.")
        if kwargs.get("device") is None and not (there and func is Tensor.new_tensor):
            # What torch's own code makes from nothing, as in a backward pass, goes where the arguments are.
            device.beside_arguments = there or any(map(device.holds, _tensors(args[:1])))
            return func(*args, **kwargs)
        if func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        wanted = CUDA if _is_cuda(kwargs.get("device") or CUDA) else CPU
        kwargs |= {"device": CPU} if wanted == CUDA else {}
        if func in _FROM_DATA:
            tracked = kwargs.pop("requires_grad", False)
            made = func(*args, **kwargs)
            moved = self._move("to", device.holds(made), made, wanted)
            return moved.requires_grad_() if tracked else moved
        with device.making(wanted):
            return func(*args, **kwargs)

    def _move(self, name, there, tensor, *args, copy=False, **kwargs):
        if name != "to":
            args, kwargs = (name,), {}
        if args and isinstance(args[0], Tensor):
            args = CUDA if self.device.holds(args[0]) else CPU, args[0].dtype
        target, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        options = {"dtype": dtype or tensor.dtype, "memory_format": layout or torch.preserve_format}
        if target is None or _is_cuda(target) == there:
            return tensor.to(copy=copy, **options)
        self.device.wait()
        with self.device.making(CPU if there else CUDA):
            return tensor.to(copy=True, **options)


class _Operations(TorchDispatchMode):
    """Follows the devices through torch's operations, those of the backward pass included."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        device, kwargs, kind = self.device, kwargs or {}, func.overloadpacket
        inputs = _tensors(args, kwargs)
        there = [device.holds(tensor) for tensor in inputs]
        hosted = [t for t, held in zip(inputs, there, strict=True) if not held and t.ndim and t.numel()]
        if any(there):
            self._check(func, args, there[0], hosted)
        on_device = device.target == CUDA if device.target else any(there or [device.beside_arguments])
        if device.tape is not None:
            device.tape.before(func, args, kwargs)
        result = func(*args, **kwargs)
        if on_device and (there[:1] != [False] or kind not in (aten.copy_, *_INDEXING)):
            device.take(result)
        if device.tape is not None and on_device:
            device.tape.operations.append((func, *tree_map(_alias, (args, kwargs, result))))
        return result

    def _check(self, func, args, first_is_there, hosted):
        kind = func.overloadpacket
        if kind in _WAITING or (kind in _INDEXING and any(i.dtype == torch.bool for i in _tensors(args[1]))):
            self.device.wait()
        elif kind in (aten.copy_, aten._foreach_copy_) or (kind in _INDEXING and first_is_there):
            if hosted or not first_is_there:
                self.device.wait()
        elif hosted:
            raise RuntimeError(f"Expected all tensors to be on the same device in {func}.")


def _alias(value):
    return value.detach() if isinstance(value, Tensor) else value


@contextmanager
def _unobserved():
    with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Graph:
    """Capturing must change nothing, so what it writes to is put back afterwards."""

    def __init__(self):
        self.operations, self._written, self._generators = [], [], [torch.default_generator]

    def register_generator_state(self, generator):
        self._generators.append(generator)

    def before(self, func, args, kwargs):
        for position, argument in enumerate(func._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[position] if position < len(args) else kwargs.get(argument.name)
                self._written += [(_alias(tensor), tensor.detach().clone()) for tensor in _tensors(given)]

    @contextmanager
    def capturing(self, device):
        device.tape, states = self, [each.get_state() for each in self._generators]
        try:
            yield
        finally:
            device.tape = None
            for generator, state in zip(self._generators, states, strict=True):
                generator.set_state(state)
            with _unobserved():
                for tensor, earlier in reversed(self._written):
                    tensor.copy_(earlier)

    def replay(self):
        with _unobserved():
            for func, args, kwargs, kept in self.operations:
                if not func.is_view and torch.Tag.inplace_view not in func.tags:
                    for old, new in zip(_tensors(kept), _tensors(func(*args, **kwargs)), strict=True):
                        if old.data_ptr() != new.data_ptr():
                            old.copy_(new)


class _CudaGenerator(_Generator):
    device = CUDA

    def __init__(self):
        _CUDA_GENERATORS[self._cdata] = self


class _AnyGenerator(type):
    def __call__(cls, device="cpu"):
        return _CudaGenerator() if _is_cuda(device) else _Generator()

    def __instancecheck__(cls, value):
        return isinstance(value, _Generator)


@contextmanager
def simulated_cuda():
    """The host and the device share torch's one default generator."""
    device = Device()
    stream = mock.Mock(device=CUDA)
    replaced = {
        "_lazy_init": lambda: None,
        "current_device": lambda: 0,
        "synchronize": device.wait,
        "set_sync_debug_mode": lambda mode: setattr(device, "strict", mode == "error"),
        "device": nullcontext,
        "get_rng_state": lambda *_: torch.get_rng_state(),
        "set_rng_state": lambda state, *_: torch.set_rng_state(state),
        "Stream": lambda *_: stream,
        "current_stream": lambda *_: stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph_pool_handle": lambda: None,
        "graph": lambda graph, **_: graph.capturing(device),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **replaced))
        stack.enter_context(mock.patch.object(torch, "Generator", _AnyGenerator("Generator", (), {})))
        stack.enter_context(mock.patch.object(torch.accelerator, "synchronize", device.wait))
        stack.enter_context(_Calls(device))
        stack.enter_context(_Operations(device))
        yield device
