"""Observations and actions in the form that an env has them, to and from batches of tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rl_envs import EnvSpecs
from rl_envs.columns import Columns, from_tensordict, leaves, lookup, map_leaves, take, to_arrays
from rl_specs import Binary, Categorical, Composite, MultiCategorical, Spec, Text

from ..networks.leaves import Path, category_counts

_CPU = torch.device("cpu")


class Form:
    """That of one agent, or of the player whose turn it is."""

    def __init__(self, specs: EnvSpecs) -> None:
        specs = specs.to(_CPU)
        self._spec = spec = specs.state["observation"]
        self._observation, self._action = Reader(spec, "observation"), Writer(specs.action)
        self._mask = specs.state.get("action_mask")
        self._mask = mask_spec(specs.action) if self._mask is None else self._mask
        self._player = Reader(specs.state["player"], "player") if "player" in specs.state else None
        self._unwraps = not (isinstance(spec, Composite) and "observation" in spec)
        """Whether an entry called `observation` is the whole of it, as beside PettingZoo's action masks."""

    def read(self, value: Any, mask: Any) -> tuple[Columns, int | None]:
        """The state `[env]` that the policy takes, and the size of the batch if `value` is one."""
        entries = value if isinstance(value, Mapping) else {}
        observation, size = self._observation(entries.get("observation", value) if self._unwraps else value)
        state = {"observation": observation}
        if mask is not None and self._mask is None:
            raise ValueError("action_masks was given, but this env's action has no choices to mask.")
        if (
            self._mask is not None
            and (mask := entries.get("action_mask") if mask is None else mask) is not None
        ):
            state["action_mask"] = read_mask(mask, self._mask, size or 1)
        if self._player is not None and "player" in entries:
            state["player"] = np.broadcast_to(self._player(entries["player"])[0], size or 1).copy()
        return state, size

    def write(self, action: Any, state: Columns, size: int | None) -> Any:
        return self._action(action, None if size else 0)

    def absent(self, state: Columns) -> list[str]:
        """The entries that `read` did not find."""
        paths = [path for path, _ in leaves(self._spec, ("observation",))]
        return [
            ".".join(path)
            for path in paths + [("player",)] * bool(self._player)
            if lookup(state, path) is None
        ]


class AgentsForm:
    """That of PettingZoo's parallel envs: a dict with an entry for each agent that is present."""

    def __init__(self, specs: EnvSpecs, groups: Mapping[str, Sequence[str]]) -> None:
        self._groups, self._specs = groups, specs.to(_CPU)
        self._forms: dict[str, Form] = {}
        for group, agents in groups.items():
            own = {key: lookup(self._specs.state, (key, group)) for key in ("observation", "action_mask")}
            state = Composite({key: spec[0] for key, spec in own.items() if spec is not None})
            self._forms |= dict.fromkeys(agents, Form(EnvSpecs(state, self._specs.action[group][0])))

    def read(self, value: Any, masks: Any) -> tuple[Columns, int | None]:
        masks = {} if masks is None else self._by_agent(masks, "action_masks")
        value = self._by_agent(value, "The observation")
        found = {agent: self._forms[agent].read(own, masks.get(agent)) for agent, own in value.items()}
        size = _one_size({agent: size for agent, (_, size) in found.items()})
        blank = self._specs.state.select("observation", "present").zero((size or 1,))
        state = to_arrays(from_tensordict(blank))
        for group, agents in self._groups.items():
            for row, agent in enumerate(agents):
                if agent in found:
                    self._fill(state, group, row, found[agent][0], agent)
        return state, size

    def _fill(self, state: Columns, group: str, row: int, own: Columns, agent: str) -> None:
        if absent := self._forms[agent].absent(own):
            raise ValueError(f"The observation of {agent} lacks {', '.join(absent)}.")
        present = state["present"][group]
        present[:, row] = True
        if "action_mask" in own and group not in state.setdefault("action_mask", {}):
            state["action_mask"][group] = map_leaves(
                lambda leaf: np.ones((*present.shape, *leaf.shape[1:]), bool), own["action_mask"]
            )
        for path, leaf in leaves(own):
            lookup(state, (path[0], group, *path[1:]))[:, row] = leaf

    def _by_agent(self, value: Any, name: str) -> dict[str, Any]:
        if not (isinstance(value, Mapping) and value and all(str(key) in self._forms for key in value)):
            found = f"has {list(value)}" if isinstance(value, Mapping) else f"is a {type(value).__name__}"
            raise ValueError(f"{name} should be a dict by agent, of {list(self._forms)}, but {found}.")
        return {str(key): own for key, own in value.items()}

    def write(self, action: Any, state: Columns, size: int | None) -> Any:
        return {
            agent: self._forms[agent].write(take(action[group], np.s_[:, row]), state, size)
            for group, agents in self._groups.items()
            for row, agent in enumerate(agents)
            if state["present"][group][0, row]
        }

    def absent(self, state: Columns) -> list[str]:
        return []


class Reader:
    """Reads one value of `spec`, or a batch of them. Entries that the spec lacks are passed over."""

    def __init__(self, spec: Spec, name: str) -> None:
        self._name = name
        self._leaves = [_Leaf(leaf, path, name) for path, leaf in leaves(spec)]

    def __call__(self, value: Any) -> tuple[Any, int | None]:
        """The entries that `value` has, as arrays `[env, ...]`, and the size of its batch if it is one."""
        found: Columns = {}
        sizes = {}
        for leaf in self._leaves:
            if (entry := _at(value, leaf.path)) is not None:
                array, sizes[leaf.name] = leaf.read(entry)
                _put(found, ("value", *leaf.path), array)
        if not sizes:
            names = ", ".join(leaf.name for leaf in self._leaves)
            raise ValueError(f"The {self._name} is a {type(value).__name__} without any of {names}.")
        return found["value"], _one_size(sizes)


def _one_size(sizes: dict[str, int | None]) -> int | None:
    if len(set(sizes.values())) > 1:
        counts = ", ".join(f"{name} for {size or 'a single one'}" for name, size in sizes.items())
        raise ValueError(f"The entries are for different numbers of envs: {counts}.")
    return next(iter(sizes.values()))


class _Leaf:
    def __init__(self, spec: Any, path: Path, name: str) -> None:
        self.path, self.name = path, ".".join((name, *path))
        self._spec, self._shape, self._dtype = spec, tuple(spec.shape), spec.zero().numpy().dtype
        self._start = _start(spec)
        counted = isinstance(spec, Categorical | MultiCategorical)
        self._counts = (
            np.asarray(spec.n if isinstance(spec, Categorical) else spec.counts) if counted else None
        )

    def read(self, value: Any) -> tuple[np.ndarray, int | None]:
        if isinstance(self._spec, Text):
            value = self._spec.encode(value)
        if isinstance(value, tuple) and len(value) == 2 and isinstance(value[1], dict):
            raise ValueError(
                f"{self.name} is a pair, as `reset` returns it. Write `observation, info = env.reset()`."
            )
        array = value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{self.name} should be numbers, but is {value!r:.80}.")
        size = None
        if array.shape == self._shape:
            array = array[None]
        elif array.shape[1:] == self._shape and len(array):
            size = len(array)
        else:
            wanted = list(self._shape)
            raise ValueError(
                f"{self.name} has shape {list(array.shape)}, but the policy takes {wanted}, or "
                f"{['envs', *wanted]} for a batch.".replace("'", "")
            )
        return self._converted(array if self._start is None else array - self._start), size

    def _converted(self, array: np.ndarray) -> np.ndarray:
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"{self.name} holds NaN or infinity.")
        converted = np.array(array, self._dtype, order="C")
        if self._dtype.kind != "f" and array.dtype != self._dtype and (converted != array).any():
            raise ValueError(f"{self.name} holds numbers that do not fit its dtype, {self._dtype}.")
        if self._counts is not None and ((converted < 0) | (converted >= self._counts)).any():
            raise ValueError(f"{self.name} holds a category that {self._spec} does not have.")
        return converted


def _start(spec: Spec) -> np.ndarray | None:
    """Gymnasium's categories may start at any number, where ours start at 0."""
    start = torch.as_tensor(getattr(spec, "start", 0)).numpy(force=True)
    return start if start.any() else None


def _at(value: Any, path: Path) -> Any:
    for key in path:
        if isinstance(value, Mapping):
            value = value[key] if key in value else value.get(int(key)) if key.isdecimal() else None
        elif isinstance(value, tuple | list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def _put(tree: Columns, path: Path, value: Any) -> None:
    for key in path[:-1]:
        tree = tree.setdefault(key, {})
    tree[path[-1]] = value


class Writer:
    """From arrays `[env, ...]` of `spec` to the env's own form of them, or with a `row` of that one alone."""

    def __init__(self, spec: Spec) -> None:
        self._parts = (
            {key: Writer(part) for key, part in spec.items()} if isinstance(spec, Composite) else None
        )
        self._is_tuple, self._start = getattr(spec, "is_tuple", False), _start(spec)

    def __call__(self, value: Any, row: int | None) -> Any:
        if self._parts is not None:
            parts = {key: write(value[key], row) for key, write in self._parts.items()}
            return tuple(parts.values()) if self._is_tuple else parts
        if self._start is not None:
            value = value + self._start.astype(value.dtype)
        return value if row is None else value[row, ...]


def mask_spec(action: Spec) -> Spec | None:
    """Of masks for an env that gives none itself: a flag for each value of each choice."""
    if isinstance(action, Composite):
        parts = {key: mask for key, part in action.items() if (mask := mask_spec(part)) is not None}
        return Composite(parts) if parts else None
    return Binary((size,), dtype=torch.bool) if (size := sum(category_counts(action))) else None


def read_mask(mask: Any, spec: Spec, count: int) -> Any:
    """Flags `[env, ...]` for an action of `spec`. A part that is not given is legal in full."""
    if isinstance(spec, Composite):
        parts = {key: read_mask(_at(mask, (key,)), part, count) for key, part in spec.items()}
        if mask is not None and all(_at(mask, (key,)) is None for key in spec):
            raise ValueError(f"The action mask needs an entry for the action's parts: {', '.join(spec)}.")
        return parts
    if mask is None:
        return np.ones((count, *spec.shape), bool)
    # Gymnasium gives the mask of a MultiDiscrete as a tuple of one array for each choice.
    given = np.asarray(np.concatenate(mask, -1) if isinstance(mask, tuple) and np.ndim(mask[0]) else mask)
    if (flags := given.astype(bool)).dtype != given.dtype and (flags != given).any():
        raise ValueError(f"An action mask has 1 for a legal action and 0 for another, not {mask!r:.80}.")
    if flags.size != count * spec.shape.numel() or (count > 1 and len(flags) != count):
        raise ValueError(
            f"The action mask has shape {list(flags.shape)}, but {count} env(s) need "
            f"{spec.shape.numel()} flags each."
        )
    flags = flags.reshape(count, *spec.shape)
    return flags | ~flags.any(-1, keepdims=True)
