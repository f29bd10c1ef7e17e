"""A function's arguments and results: tensors and plain values in tuples, lists, dicts and TensorDicts."""

from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

from tensordict import TensorDict
from torch import Tensor, nn

from .tape import Uncapturable

PLAIN = (type(None), bool, int, float, str)
Template = tuple[Any, ...]
"""How to build a value from a call's arguments and the tensors that its run wrote."""


class Flat:
    """A call's arguments, taken apart."""

    def __init__(self, arguments: tuple) -> None:
        self.tensors: list[Tensor] = []
        self.mappings: list[Any] = []
        self.key = _flatten(arguments, self.tensors, self.mappings)
        """All about them that a recording depends on."""
        self._arguments = arguments

    def is_of(self, arguments: tuple) -> bool:
        """Whether these are the very same objects. What they hold is not looked at."""
        return len(arguments) == len(self._arguments) and all(map(is_, arguments, self._arguments))


def _entries(mapping: Any) -> dict[str, Any]:
    return mapping if type(mapping) is dict else mapping._tensordict


def _flatten(tree: Any, tensors: list[Tensor], mappings: list[Any]) -> Any:
    """Appends a tree's tensors and mappings, and returns its key."""
    kind = type(tree)
    if kind is TensorDict or kind is dict:
        mappings.append(tree)
        key = [kind is dict or tree.batch_size]
        for name, value in _entries(tree).items():
            if type(value) is Tensor:  # Spelled out here, as it saves a call for each tensor of each batch.
                tensors.append(value)
                key += name, value.shape, value.dtype, value.is_cpu, value.requires_grad
            else:
                key += name, _flatten(value, tensors, mappings)
        return tuple(key)
    if kind is Tensor or kind is nn.Parameter:
        tensors.append(tree)
        return tree.shape, tree.dtype, tree.is_cpu, tree.requires_grad
    if kind is tuple or kind is list:
        return kind, *[_flatten(each, tensors, mappings) for each in tree]
    if kind in PLAIN:
        return kind, tree
    raise Uncapturable(f"it takes or returns a {kind.__name__}")


def copied(tree: Any, copy: Callable[[Tensor], Tensor]) -> Any:
    """New containers, with each tensor put through `copy`."""
    if isinstance(tree, Tensor):
        return copy(tree)
    if isinstance(tree, tuple | list):
        return type(tree)([copied(each, copy) for each in tree])
    if isinstance(tree, dict | TensorDict):
        entries = {name: copied(value, copy) for name, value in tree.items()}
        return entries if isinstance(tree, dict) else _tensordict(entries, tree.batch_size, tree.device)
    return tree


def with_steps(step: Any, steps: int) -> Any:
    """Room for so many steps like this one, as `[env, steps, ...]`."""
    return copied(step, lambda value: value.new_empty(len(value), steps, *value.shape[1:]))


def paired(columns: Any, step: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor of a step, in the step's order, after its column."""
    if isinstance(step, dict) and isinstance(columns, dict) and step.keys() == columns.keys():
        for name, value in step.items():
            yield from paired(columns[name], value)
    elif isinstance(step, Tensor) and isinstance(columns, Tensor) and _fits(columns, step):
        yield columns, step
    else:
        raise ValueError("The policy and the env must write the same keys, shapes and types at every step.")


def _fits(column: Tensor, value: Tensor) -> bool:
    return (column.shape[0], *column.shape[2:]) == value.shape and column.dtype == value.dtype


class Describer:
    """Made before a call. Afterwards it says how to build the result, and what changed in the arguments."""

    def __init__(self, given: Flat) -> None:
        tensors, mappings = given.tensors, given.mappings
        self.outputs: list[Tensor] = []
        self._given, self._mappings = given, [(each, dict(each.items())) for each in mappings]
        self._known: dict[int, Template] = {id(each): ("input", i) for i, each in enumerate(tensors)}
        self._known |= {id(each): ("mapping", i) for i, each in enumerate(mappings)}

    def template(self, value: Any) -> Template:
        kind = type(value)
        if isinstance(value, Tensor) and id(value) not in self._known:
            self._known[id(value)] = "output", len(self.outputs)
            self.outputs.append(value)
        if id(value) in self._known:
            return self._known[id(value)]
        if kind is TensorDict or kind is dict:
            entries = [(name, self.template(each)) for name, each in value.items()]
            return ("dict", entries) if kind is dict else ("dict", entries, value.batch_size, value.device)
        if kind is tuple or kind is list:
            return "sequence", kind, [self.template(each) for each in value]
        if kind in PLAIN:
            return "plain", value
        raise Uncapturable(f"it takes or returns a {kind.__name__}")

    def changes(self) -> list[tuple[int, str, Template | None]]:
        """The number of a mapping, a key, and its new value or None if it was deleted."""
        found: list[tuple[int, str, Template | None]] = []
        for number, (mapping, before) in enumerate(self._mappings):
            after = dict(mapping.items())
            found += [(number, name, None) for name in before if name not in after]
            changed = [name for name in after if name not in before or before[name] is not after[name]]
            found += [(number, name, self.template(after[name])) for name in changed]
        return found


def build(template: Template, given: Flat, outputs: list[Tensor]) -> Any:
    kind = template[0]
    if kind == "output":
        return outputs[template[1]]
    if kind == "dict":
        entries = {
            name: outputs[part[1]] if part[0] == "output" else build(part, given, outputs)
            for name, part in template[1]
        }
        return entries if len(template) == 2 else _tensordict(entries, *template[2:])
    if kind == "sequence":
        return template[1]([build(part, given, outputs) for part in template[2]])
    return (
        template[1]
        if kind == "plain"
        else (given.tensors if kind == "input" else given.mappings)[template[1]]
    )


def assign(mapping: Any, name: str, value: Any) -> None:
    if type(mapping) is dict:
        mapping[name] = value
    else:
        # The recording went through `set`, whose checks cost as much as a small network.
        mapping._set_str(name, value, inplace=False, validated=True)


def _tensordict(entries: dict[Any, Any], batch_size: Any, device: Any) -> TensorDict:
    return TensorDict._new_unsafe(entries, batch_size=batch_size, device=device)
