"""Finding and changing entries of the specs, and whether a transform can be called on stored steps."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDictBase, is_leaf_nontensor
from torch import Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Spec, Unbounded, infer

from ..columns import Columns, Key, from_tensordict, leaves, lookup, to_tensordict
from ..errors import unknown
from ..specs import EnvSpecs
from ..transform import REWARDS, Transform


class Replayable(Transform):
    """A transform that can also be called on stored steps. Its functions always see one batch dimension."""

    _needs: tuple[Key, ...] = ()
    """Keys of which a stored batch must hold each, at the top or under `next`."""

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        """The stored steps as the env would have shown them with this transform. `batch` is left as it is."""
        rows = batch if batch.ndim == 1 else batch.reshape(-1)
        items = rows.items(include_nested=True, leaves_only=True, is_leaf=is_leaf_nontensor)
        objects = {key: value for key, value in items if not isinstance(value, Tensor)}
        data = from_tensordict(rows.exclude(*objects) if objects else rows)
        for key in self._needs:
            if lookup(data, key) is None and lookup(data.get("next"), key) is None:
                raise missing(key, data)
        result = to_tensordict(self._replay(data), rows.batch_size).update(objects)
        return result if batch.ndim == 1 else result.reshape(batch.batch_size)

    def _replay(self, steps: Columns) -> Columns:
        """`forward` on columns."""
        result = self.observe({key: value for key, value in steps.items() if key != "next"})
        return {**result, "next": self.observe(steps["next"])} if "next" in steps else result


class Live(Transform):
    """A transform that depends on the course of an episode, and so cannot work on sampled steps."""

    def forward(self, batch: TensorDictBase) -> TensorDictBase:
        raise TypeError(f"{type(self).__name__} needs a running env; it cannot be called on stored steps.")


def path(key: Key) -> tuple[str, ...]:
    """A plain or nested key as a tuple."""
    return (key,) if isinstance(key, str) else tuple(key)


def missing(key: Key, tree: Any) -> ValueError:
    """The error for a key that columns or a composite spec lack."""
    return unknown("entry", "/".join(path(key)), ["/".join(found) for found, _ in leaves(tree)])


def without(tree: Columns, key: Key) -> Columns:
    """A copy of `tree` that lacks `key`."""
    head, *rest = path(key)
    if rest and head in tree:
        return {**tree, head: without(tree[head], tuple(rest))}
    return {name: value for name, value in tree.items() if name != head}


def spec_at(specs: EnvSpecs, key: Key) -> Any:
    """The spec of anything that a step returns."""
    if (spec := lookup(specs.step, key)) is None:
        raise missing(key, specs.step)
    return spec


def in_state(specs: EnvSpecs, key: Key) -> bool:
    """Whether a reset returns this entry too."""
    return path(key)[0] in specs.state


def state_spec_at(specs: EnvSpecs, key: Key) -> Any:
    """The spec of an entry that both resets and steps return."""
    if (spec := lookup(specs.state, key)) is None:
        raise missing(key, specs.state)
    return spec


def with_spec(specs: EnvSpecs, key: Key, spec: Spec, *, state: bool) -> EnvSpecs:
    """`specs` with an entry added or replaced, in the state or else in the outcome."""
    spec = spec.to(specs.action.device)
    if path(key) == ("reward",):
        return replace(specs, reward=spec)
    if path(key)[0] in ("action", "terminated", "truncated", "done", "is_init", "next"):
        raise ValueError(f"The key {key!r} belongs to the env; a transform cannot write it.")
    if state:
        return replace(specs, state=specs.state | {key: spec})
    return replace(specs, outcome=specs.outcome | {key: spec})


def without_spec(specs: EnvSpecs, key: Key) -> EnvSpecs:
    """`specs` less an entry of the state or the outcome."""
    spec_at(specs, key)
    if in_state(specs, key):
        return replace(specs, state=specs.state.exclude(key))
    if key not in specs.outcome:
        raise ValueError(f"Every env returns {key!r}; a transform cannot remove it.")
    return replace(specs, outcome=specs.outcome.exclude(key))


def with_unbounded_rewards(specs: EnvSpecs) -> EnvSpecs:
    """For rewards that are summed or rescaled, and so may leave their bounds."""
    for key in REWARDS:
        if (spec := lookup(specs.step, key)) is not None:
            unbounded = map_specs(lambda leaf: Unbounded(leaf.shape, device=leaf.device), spec)
            specs = with_spec(specs, key, unbounded, state=False)
    return specs


def map_specs(function: Callable[[Any], Spec], spec: Any) -> Any:
    """Applies `function` to each leaf of a spec."""
    if not isinstance(spec, Composite):
        return function(spec)
    entries = {key: map_specs(function, entry) for key, entry in spec.items()}
    return Composite(list(entries.values()) if spec.is_tuple else entries, device=spec.device)


def example(spec: Spec, count: int = 1) -> Any:
    """Columns of members, made without drawing random numbers."""
    return from_tensordict(spec.project(spec.zero((count,))))


def spec_of(result: Any, source: object) -> Any:
    """The spec of what a function made of two example rows."""
    for _, leaf in leaves(result):
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (2,):
            found = f"shape {list(leaf.shape)}" if isinstance(leaf, Tensor) else f"a {type(leaf).__name__}"
            raise ValueError(
                f"{type(source).__name__} must give a tensor with a row for each env; for 2 it gave {found}."
            )
    return infer(result, batch_ndim=1)


def limits(spec: Spec) -> Tensor:
    """The least and the greatest value of each element, as two rows."""
    ends = torch.tensor([-torch.inf, torch.inf], device=spec.device).reshape(2, *[1] * spec.ndim)
    if isinstance(spec, Bounded | Unbounded | Categorical | MultiCategorical | Binary):
        return spec.project(ends.expand(2, *spec.shape))
    wider = Binary if isinstance(spec, OneHot) else Unbounded
    return limits(wider(spec.shape, spec.dtype, spec.device))


def between(ends: Tensor) -> Spec:
    """The inverse of `limits`. The rows may be in either order, and NaN leaves an element unbounded."""
    if ends.dtype == torch.bool:
        return Binary(ends.shape[1:], ends.dtype, ends.device)
    low, high = ends.amin(0), ends.amax(0)
    if ends.is_floating_point():
        low, high = low.masked_fill(low.isnan(), -torch.inf), high.masked_fill(high.isnan(), torch.inf)
        if low.isinf().all() and high.isinf().all():
            return Unbounded(low.shape, low.dtype, low.device)
    return Bounded(low, high)


def axis(dim: int) -> int:
    """The dimension of a batch that is dimension `dim` of its spec."""
    return dim + 1 if dim >= 0 else dim


def wrapped(columns: Mapping[str, Any], count: int) -> TensorDictBase:
    """Columns as the TensorDict that a user's function is given."""
    return to_tensordict(dict(columns), (count,))


def at_least(least: int, **numbers: int) -> None:
    """Raises unless each is a whole number of at least `least`."""
    for name, number in numbers.items():
        if not isinstance(number, int) or number < least:
            raise ValueError(f"{name} must be a whole number of at least {least}, but is {number!r}.")
