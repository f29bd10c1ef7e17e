"""The Python objects that a recording rests on, and whether they are still as they were."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from operator import itemgetter
from threading import get_ident
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from .opting_in import is_ours
from .tape import Uncapturable
from .trees import PLAIN

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_hooks_of = itemgetter(*_HOOKS)
_PLAIN = frozenset(PLAIN)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


class Watch:
    """`modules`, and all others that a recorded call runs."""

    def __init__(self, modules: Iterable[nn.Module] = ()) -> None:
        self._roots = list(modules)
        self._before: dict[int, tuple[str, dict[str, Any], dict[str, Any]]] = {}
        self._depth = 0

    def state(self) -> list[Any]:
        """Differs from an earlier one if a module, a hook, a weight's place or a setting changed."""
        found: list[Any] = [len(getattr(torch_modules, f"_global{name}")) for name in _HOOKS]
        pending: list[Any] = list(self._roots)
        seen = set()
        for module in pending:
            if module is None or (identity := id(module)) in seen:
                continue
            seen.add(identity)
            kind: Any = type(module)
            attributes = module.__dict__
            names = _settings_among(kind, *attributes)
            found += identity, kind, any(_hooks_of(attributes)), names
            for name in names:
                value = attributes[name]
                found.append(value if type(value) in _PLAIN else _setting(value))
            for tensors in (attributes["_parameters"], attributes["_buffers"]):
                if tensors:
                    found += map(tensor_state, tensors.values())
            pending += attributes["_modules"].values()
        return found

    @contextmanager
    def noticing(self) -> Iterator[None]:
        """Around a recorded call, or one inside it."""
        if self._depth:
            yield
            return
        if any(getattr(torch_modules, f"_global{name}") for name in _HOOKS):
            raise Uncapturable("there is a hook on all modules")
        self._before, self._depth = {}, 1
        try:
            for root in self._roots:
                self._add(root)
            with torch_modules.register_module_forward_pre_hook(partial(self._notice, get_ident())):
                yield
        finally:
            self._depth = 0

    def add_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        for group in optimizer.param_groups:
            self._before.setdefault(id(group), ("the optimizer's ", group, dict(group)))

    def changed_by_call(self) -> str | None:
        """Names a number that the call changed. A run of its recording would not."""
        for owner, attributes, before in self._before.values():
            for name, earlier in before.items():
                if type(earlier) in (bool, int, float) and attributes.get(name) != earlier == earlier:
                    return f"it changes {owner}{name} in Python"
        return None

    def undo(self) -> None:
        """Gives the attributes back the values that they had before the call."""
        for _, attributes, before in self._before.values():
            attributes.clear()
            attributes.update(before)

    def _notice(self, thread: int, module: nn.Module, _: Any) -> None:
        if get_ident() != thread:
            return
        if any(map(vars(module).get, _HOOKS)):
            raise Uncapturable(f"a {type(module).__name__} has a hook")
        if id(module) not in self._before:
            self._roots.append(module)
            self._add(module)

    def _add(self, root: nn.Module) -> None:
        for module in root.modules():
            if id(module) not in self._before:
                self._before[id(module)] = f"{type(module).__name__}.", vars(module), dict(vars(module))


@lru_cache(maxsize=1024)
def _settings_among(kind: Any, *names: str) -> list[str]:
    """Which of a module's attributes a recording may rest on."""
    return sorted(
        name
        for name in set(names) - _OF_EVERY_MODULE
        if type(getattr(kind, name, None)) is not cached_property
        and (name[0] != "_" or (not is_ours(kind) and name != "_fast_path"))
    )


def surroundings(function: Any) -> list[Any]:
    """The state of the variables that a function reads from outside, and of a method's attributes."""
    code, names = getattr(function, "__code__", None), getattr(function, "__globals__", {})
    values = [cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]
    values += [names[name] for name in (code.co_names if code else ()) if name in names]
    values += getattr(getattr(function, "__self__", None), "__dict__", {}).values()
    return [_setting(value) for value in values if not isinstance(value, ModuleType)]


def tensor_state(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    hooked = bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    return tensor.data_ptr(), tensor.requires_grad, hooked


def _setting(value: Any) -> Any:
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return tensor_state(value)
    own = getattr(value, "__dict__", {}).items()
    return id(value), [each for name, each in own if type(each) in _PLAIN and name[0] != "_"]
