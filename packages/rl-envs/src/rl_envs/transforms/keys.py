"""Transforms that add, drop, move, join or check entries."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_specs import Spec, infer

from ..columns import Columns, Key, assign, from_tensordict, leaves, lookup
from ..specs import EnvSpecs, name
from ..transform import Inner, Transform
from .entries import (
    Replayable,
    axis,
    between,
    example,
    in_state,
    limits,
    path,
    spec_at,
    spec_of,
    with_spec,
    without,
    without_spec,
)


class Rename(Replayable):
    """Moves the entry `old` to `new`, replacing what was there, even if that held `old`."""

    def __init__(self, old: Key, new: Key) -> None:
        super().__init__()
        self.old, self.new, self._needs = old, new, (old,)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        spec, state = spec_at(specs, self.old), in_state(specs, self.old)
        return with_spec(without_spec(specs, self.old), self.new, spec, state=state)

    def observe(self, data: Columns) -> Columns:
        value = lookup(data, self.old)
        return data if value is None else assign(without(data, self.old), self.new, value)


class Select(Replayable):
    """Keeps only the entries `names` of the dict at `key`."""

    def __init__(self, *names: Key, key: Key = "observation") -> None:
        if not names:
            raise ValueError("Select needs at least one name.")
        super().__init__()
        self.names, self.key = names, key
        self._needs = tuple(path(key) + path(each) for each in names)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for key in self._needs:
            spec_at(specs, key)
        selected = spec_at(specs, self.key).select(*self.names)
        return with_spec(specs, self.key, selected, state=in_state(specs, self.key))

    def observe(self, data: Columns) -> Columns:
        if (entries := lookup(data, self.key)) is None:
            return data
        kept: Columns = {}
        for each in self.names:
            kept = assign(kept, each, lookup(entries, each))
        return assign(data, self.key, kept)


class Exclude(Replayable):
    """Drops the entries at `keys`."""

    def __init__(self, *keys: Key) -> None:
        super().__init__()
        self._needs = keys

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for key in self._needs:
            specs = without_spec(specs, key)
        return specs

    def observe(self, data: Columns) -> Columns:
        for key in self._needs:
            data = without(data, key)
        return data


class Combine(Replayable):
    """Writes `function(*tensors)` to `out`, given the tensors at `keys`.

    A key that holds a dict gives its tensors, sorted by name. Without `spec`, a trial call infers the spec.
    """

    def __init__(
        self, function: Callable[..., Tensor], keys: Sequence[Key], out: Key, spec: Spec | None = None
    ) -> None:
        super().__init__()
        self._function, self.out, self._spec = function, out, spec
        self._needs = (keys,) if isinstance(keys, str) else tuple(keys)

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        parts = _in_order([spec_at(specs, key) for key in self._needs])
        try:
            spec = self._result_spec(parts) if self._spec is None else self._spec
        except (RuntimeError, IndexError) as error:
            raise ValueError(f"{type(self).__name__} does not fit {parts}: {error}") from error
        return with_spec(specs, self.out, spec, state=all(in_state(specs, key) for key in self._needs))

    def _result_spec(self, parts: list[Spec]) -> Spec:
        """The spec of the function's result on members of `parts`."""
        with torch.no_grad():
            return spec_of(self._function(*[example(part, 2) for part in parts]), self)

    def observe(self, data: Columns) -> Columns:
        values = [lookup(data, key) for key in self._needs]
        if any(value is None for value in values) or (self.out == "reward" and "reward" not in data):
            return data
        return assign(data, self.out, self._function(*_in_order(values)))


class Concatenate(Combine):
    """Joins the entries at `keys` into `out`, along their specs' `dim`, or by default as one flat vector."""

    def __init__(
        self, keys: Sequence[Key] = "observation", out: Key = "observation", dim: int | None = None
    ) -> None:
        super().__init__(self._join, keys, out)
        self.dim = dim

    def _join(self, *parts: Tensor) -> Tensor:
        if self.dim is None:
            return torch.cat([part.reshape(len(part), -1) for part in parts], 1)
        return torch.cat(parts, axis(self.dim))

    def _result_spec(self, parts: list[Spec]) -> Spec:
        return between(self._function(*map(limits, parts)))


class Stack(Concatenate):
    """Joins the entries at `keys`, which have one shape, into `out`, along a new dimension `dim`."""

    def __init__(self, keys: Sequence[Key] = "observation", out: Key = "observation", dim: int = 0) -> None:
        super().__init__(keys, out, dim)

    def _join(self, *parts: Tensor) -> Tensor:
        return torch.stack(parts, axis(self.dim or 0))


class Hash(Combine):
    """Writes to `out` an int64 fingerprint of the bytes at `keys`.

    It is the same in every run, and is not cryptographic. With `remember`, `decode` gives those entries back.
    That keeps a copy of every different value that this instance has seen, and is not saved with the env.
    """

    def __init__(
        self, keys: Sequence[Key] = "observation", out: Key = "hash", *, remember: bool = False
    ) -> None:
        super().__init__(self._hash if remember else _fingerprint, keys, out)
        self._originals: dict[int, list[Tensor]] | None = {} if remember else None

    def _hash(self, *parts: Tensor) -> Tensor:
        assert self._originals is not None
        hashes = _fingerprint(*parts)
        for row, each in enumerate(hashes.tolist()):
            if each not in self._originals:
                self._originals[each] = [part[row].detach().clone() for part in parts]
        return hashes

    def decode(self, hashes: Tensor) -> list[Tensor]:
        """The tensors at `keys` that gave these `hashes`, each with their shape in front of its own."""
        if self._originals is None:
            raise ValueError("Only a Hash that was made with remember=True can decode.")
        if unseen := set(numbers := hashes.flatten().tolist()) - self._originals.keys():
            raise ValueError(f"This Hash has seen nothing with the hash {min(unseen)}.")
        columns = zip(*(self._originals[each] for each in numbers), strict=True)
        return [torch.stack(column).reshape(*hashes.shape, *column[0].shape) for column in columns]


class Defaults(Replayable):
    """Adds entries that the env or the stored steps lack.

    A value is a number, a tensor, or a spec from which each episode draws a member, such as a skill.
    """

    def __init__(self, entries: Mapping[Key, Any]) -> None:
        if any(path(key)[0] == "reward" for key in entries):
            raise ValueError("Every env returns 'reward', so it takes no default.")
        super().__init__()
        self.entries = {
            key: value if isinstance(value, Spec) else torch.as_tensor(value)
            for key, value in entries.items()
        }

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        for key, value in self._lacking(specs.state, specs.outcome).items():
            specs = with_spec(specs, key, value if isinstance(value, Spec) else infer(value), state=True)
        return specs

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        for number, (key, value) in enumerate(self._lacking(state, inner.specs.outcome).items()):
            if isinstance(value, Spec):
                value = from_tensordict(
                    value.rand((len(rows),), generator=inner.env.generator).to(rows.device)
                )
            else:
                value = value.to(rows.device).expand(len(rows), *value.shape).clone()
            inner.remember(str(number), rows, value)
            state = assign(state, key, value)
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        for number, key in enumerate(self._lacking(data)):
            data = assign(data, key, inner.recall(str(number), rows))
        return data

    def observe(self, data: Columns) -> Columns:
        return self._filled(data, self._lacking(data))

    def _filled(self, data: Columns, entries: dict[Key, Any]) -> Columns:
        _, some = next(leaves(data))
        for key, value in entries.items():
            if isinstance(value, Spec):
                raise TypeError(f"{key!r} is drawn for each episode, so it cannot be added to stored steps.")
            data = assign(data, key, value.to(some.device).expand(len(some), *value.shape).clone())
        return data

    def _replay(self, steps: Columns) -> Columns:
        # What only a step gives is found under `next` alone, and is not lacking at the top.
        shown = self._filled(steps, self._lacking(steps, steps.get("next")))
        return {**shown, "next": self.observe(steps["next"])} if "next" in steps else shown

    def _lacking(self, *trees: Any) -> dict[Key, Any]:
        entries = self.entries.items()
        return {key: value for key, value in entries if all(lookup(tree, key) is None for tree in trees)}


class CheckFinite(Replayable):
    """Raises at the first NaN or infinity in an action, an observation or a reward."""

    def observe(self, data: Columns) -> Columns:
        for key, leaf in leaves(data):
            if leaf.is_floating_point() and not leaf.isfinite().all():
                at = (~leaf.isfinite()).nonzero()[0].tolist()
                raise ValueError(f"{name(key)} holds {leaf[tuple(at)].item()} at {at}.")
        return data

    def invert(self, action: Any) -> Any:
        return self.observe({"action": action})["action"]

    def _replay(self, steps: Columns) -> Columns:
        return self.observe(steps)


class ToDevice(Transform):
    """Moves stored steps to `device`. An env has one device for all its transforms: that given to `make`."""

    def __init__(self, device: torch.device | str) -> None:
        super().__init__()
        self.device = torch.empty(0, device=device).device

    def transform_specs(self, specs: EnvSpecs) -> EnvSpecs:
        if specs.action.device != self.device:
            raise ValueError(
                f"This env is on {specs.action.device}. Make it with device={str(self.device)!r}."
            )
        return specs

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        return batch.to(self.device)


def _in_order(trees: list[Any]) -> list[Any]:
    # By name, since a stored batch need not keep the order of its keys.
    return [leaf for tree in trees for _, leaf in sorted(leaves(tree), key=lambda item: item[0])]


def _fingerprint(*parts: Tensor) -> Tensor:
    """A sum of the bytes, each times an odd number made from its position by SplitMix64."""
    # Adding 0 turns -0.0 into 0.0, so that equal values have equal bytes.
    rows = [(part + 0 if part.is_floating_point() else part).reshape(len(part), -1) for part in parts]
    data = torch.cat([row.contiguous().flatten().view(torch.uint8).reshape(len(row), -1) for row in rows], 1)
    mixed = torch.arange(1, data.shape[1] + 1, device=data.device) * (0x9E3779B97F4A7C15 - 2**64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1)):
        mixed = (mixed ^ ((mixed >> shift) & (2 ** (64 - shift) - 1))) * (factor - 2**64)
    return (data * (mixed | 1)).sum(1)
