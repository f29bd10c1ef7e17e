"""Where an env keeps its action mask: in the observation, in `info`, or behind a method."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from ..attributes import holder
from ..columns import listed
from ..errors import EnvError
from .info import field, row_of
from .masks import Choices, Listed, MaskError, Nested, has_choices, mask_form
from .spaces import parts_of

MaskKey = str | bool | None
Methods = Callable[[str], Callable[[], Any] | None]
"""Gives the env's method of a name, ready to be called, or None."""

SURE = ("action_mask", "action_masks")
"""What has one of these names is a mask, and an error if it does not fit."""
LIKELY = (
    "legal_actions",
    "legal_moves",
    "legal_action_mask",
    "legal_actions_mask",
    "valid_actions",
    "valid_action_mask",
    "avail_actions",
    "available_actions",
)
"""What has one of these is a mask if it fits."""
_PATIENCE = 1000


class Rows(list):
    """What a method gives for a batch of envs: the mask of each."""


def methods_of(simulator: Any, *agent: Any) -> Methods:
    """Of a simulator under any wrappers. A method may take the `agent`, or give all agents' masks."""

    def ask(layer: Any, name: str, arguments: tuple) -> Any:
        mask = getattr(layer, name)
        mask = mask(*arguments) if callable(mask) else mask
        return mask[agent[0]] if agent and isinstance(mask, Mapping) and agent[0] in mask else mask

    def find(name: str) -> Callable[[], Any] | None:
        if (layer := holder(simulator, name)) is None:
            return None
        if not callable(method := getattr(layer, name)):
            return partial(ask, layer, name, ())
        for arguments in (agent, ()):
            with suppress(TypeError):
                inspect.signature(method).bind(*arguments)
                return partial(ask, layer, name, arguments)
        return None

    return find


class MaskPlace:
    """Finds the mask from the spaces and a first `info`, and then reads it.

    `key` names it, or is False to ignore it. `form` stays None if there is none.
    """

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        info: Mapping,
        methods: Methods,
        key: MaskKey = None,
    ) -> None:
        if not (key is None or key is False or isinstance(key, str)):
            raise ValueError(f"mask_key must be the name of the mask, or False to ignore it, but is {key!r}.")
        self._actions, self._absent = action_space, 0
        self._method: Callable[[], Any] = lambda: None
        self.form: Choices | Nested | None = None
        self.source: Literal["observation", "info", "method", None] = None
        self.path: tuple = ()
        self.watched: frozenset[str] = frozenset()
        """Names under which `info` must not bring a mask later."""
        entries = dict(_entries(observation_space))
        if key is False:
            return
        for names in [(key,)] if key else [SURE, LIKELY]:
            for source, path, sample in self._candidates(names, entries, info, methods):
                try:
                    self._take(source, path, sample)
                    return
                except EnvError:
                    if names is not LIKELY:
                        raise
                    if has_choices(action_space):
                        _notice(f"The env's {path[-1]} does not fit its actions, so it is not obeyed.")
        if key:
            self._take("info", (key,), None)
            self._absent = 1
        else:
            self.watched = frozenset(SURE + LIKELY * has_choices(action_space))
            self._look_at_other_masks(entries, info)

    def _candidates(
        self, names: tuple, entries: Mapping[tuple, Any], info: Mapping, methods: Methods
    ) -> Iterator[tuple[Any, tuple, Any]]:
        for path in sorted(entries, key=len):
            if path[-1] in names or ".".join(map(str, path)) in names:
                yield "observation", path, _example(entries[path])
        yield from (("info", (name,), mask) for name in names if (mask := field(info, name)) is not None)
        # Envs have helpers under the other names, which need not be safe to call.
        for name in () if names is LIKELY else ("action_masks",) if names is SURE else names:
            if (method := methods(name)) is not None:
                self._method = method
                mask = method() if has_choices(self._actions) else None
                yield "method", (name,), mask[0] if isinstance(mask, Rows) else mask

    def _take(self, source: Any, path: tuple, sample: Any) -> None:
        name = ".".join(map(str, path))
        numbers = (
            source != "observation" and "mask" not in name and isinstance(self._actions, spaces.Discrete)
        )
        form = Listed(self._actions, name, sample) if numbers else mask_form(self._actions, name, sample)
        if source != "method":  # In a game of turns, that may speak of another player.
            form(sample)
        self.form, self.source, self.path = form, source, path

    def _look_at_other_masks(self, entries: Mapping[tuple, Any], info: Mapping) -> None:
        """Under a name such as `mask`, flags that fit the actions may still be about something else."""
        others = [("observation", path, _example(space)) for path, space in entries.items()]
        for source, path, sample in [*others, *[("info", (key,), value) for key, value in info.items()]]:
            if "mask" in str(path[-1]).lower() and sample is not None:
                with suppress(EnvError):
                    name = ".".join(map(str, path))
                    mask_form(self._actions, name, sample)(sample)
                    if path == ("mask",) and ("obs",) in entries:  # Tianshou's convention.
                        self._take(source, path, sample)
                        return
                    _notice(
                        f"The env's {name} could be an action mask. The env option mask_key={name} obeys it."
                    )

    def read(self, observation: Any, info: Mapping, *, ask: bool = True) -> Any:
        """One env's mask. Without `ask` a method is not called, as the env has moved on."""
        assert self.form is not None
        if self.source == "method":
            return self.form(self._method() if ask else None)
        return self.form(self._given(observation, info))

    def read_batch(self, observation: Any, info: Mapping, count: int) -> Any:
        """From values in Gymnasium's vector format."""
        assert self.form is not None
        mask = self._method() if self.source == "method" else self._given(observation, info)
        marks = info.get(f"_{self.path[0]}") if self.source == "info" else None
        if isinstance(mask, Mapping) and marks is not None:
            mask = [row_of(mask, row, count) for row in range(count)]
        by_row = isinstance(mask, list) or getattr(mask, "dtype", None) == np.dtype(object)
        if not by_row and (marks is None or marks.all()):
            return self.form(mask, (count,))
        given = [True] * count if marks is None else marks
        return listed([self.form(row if known else None) for row, known in zip(mask, given, strict=True)])

    def _given(self, observation: Any, info: Mapping) -> Any:
        if self.source == "observation":
            for key in self.path:
                try:
                    observation = observation[key]
                except (LookupError, TypeError):
                    raise EnvError(f"The env's observation lacks {key}, which it declares.") from None
            return observation
        mask = field(info, self.path[0])
        if self._absent:
            self._absent = self._absent + 1 if mask is None else 0
            if self._absent == _PATIENCE:
                _notice(f"mask_key is {self.path[0]!r}, but the env has given no such mask so far.")
        return mask

    def refuse_late(self, info: Mapping) -> None:
        """For an `info` that holds one of the names in `watched`."""
        for name in self.watched.intersection(info):
            if info[name] is None:
                continue
            advice = f"Give it from reset too, or give the env option mask_key={name}."
            if name in SURE:
                mask_form(self._actions, name, None)
                raise MaskError(f"The env gave the mask {name}, but not after its first reset. {advice}")
            self.watched -= {name}
            _notice(f"The env gave {name}, but no mask after its first reset, so it is not obeyed. {advice}")


def _entries(space: spaces.Space, path: tuple = ()) -> Iterator[tuple[tuple, spaces.Space]]:
    for key, part in (parts_of(space) or {}).items():
        yield (*path, key), part
        yield from _entries(part, (*path, key))


def _example(space: Any) -> Any:
    """A mask in the form that `space` declares."""
    if (parts := parts_of(space)) is not None:
        examples = {key: _example(part) for key, part in parts.items()}
        return examples if isinstance(space, spaces.Dict) else tuple(examples.values())
    if space.shape is None:
        return ""
    highest = space.nvec - 1 if isinstance(space, spaces.MultiDiscrete) else getattr(space, "high", 1)
    return np.full(space.shape, 2 if np.all(highest == 2) else 1, space.dtype)


def _notice(message: str) -> None:
    warnings.warn(f"{message} With mask_key=False, no mask is looked for.", stacklevel=1)
