"""Which entries of the observation a run's networks read, in which order, and as what."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch

from rl_specs import Categorical, Composite, MultiCategorical, Spec, Text

from ..errors import RunError, unknown
from .kinds import Entry, Kind, Leaves, entity_lists, extent, fits, is_flags, is_image, kind_of
from .leaves import Path, by_name, category_counts, leaves

_PRIVILEGED = (("policy", "critic"), ("state", "privileged_state"))
"""The actor's and the critic's entry in Isaac Lab and in MuJoCo Playground."""


def privileged_entries(spec: Spec, observation_keys: Sequence[str] | None) -> tuple[str, ...]:
    """What a simulator means for critics alone, unless the user has said what to read."""
    if observation_keys is not None or not isinstance(spec, Composite):
        return ()
    return tuple(critic for actor, critic in _PRIVILEGED if actor in spec and critic in spec)


class Reading:
    """The first keywords are the settings of those names. `require_known` checks the names that they give.

    Args:
        convolve: Whether the settings describe a network for images, which tables then get too.
        plain: Whether boards and lists are read as vectors, for an encoder that nothing trains.
        action_spec: Actions may point at the rows of a list, whose order then matters.
        root: Where the entries' names start. What lies outside it is always read.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        observation_keys: Sequence[str] | None = None,
        critic_only: Sequence[str] = (),
        encode_as: Mapping[str, Kind] | None = None,
        network_version: int = 2,
        convolve: bool = False,
        plain: bool = False,
        action_spec: Spec | None = None,
        root: Path = (),
    ) -> None:
        self._as_in_0_1, self._action_spec = network_version == 1, action_spec
        self._convolve, self._plain = convolve, plain
        self._leaves = dict(leaves(spec if self._as_in_0_1 else by_name(spec), "observation"))
        self.names = {path: ".".join(path[len(root) :]) for path in self._leaves if path[: len(root)] == root}
        self.unknown: list[tuple[str, str]] = []
        """Each setting and name that stands for no entry."""
        self._asked = [(kind, self._named("encode_as", [name])) for name, kind in (encode_as or {}).items()]
        hidden = self._named("critic_only", critic_only)
        chosen = self._named("observation_keys", observation_keys or ()) or [*self.names]
        asked = {path for _, paths in self._asked for path in paths}
        text = [path for path in chosen if isinstance(self._leaves[path], Text) and path not in asked]
        text = [path for path in text if self.names[path] not in (*(observation_keys or ()), *critic_only)]
        self._left_out = text if {*chosen} - {*hidden, *text} else []
        read = {*chosen, *hidden} - {*self._left_out}
        self.paths = [path for path in self._leaves if path in read or path not in self.names]
        """The leaves that some network reads."""
        self.actor_paths = [path for path in self.paths if path not in hidden]
        if observation_keys == () or not any(path in self.names for path in self.actor_paths):
            raise RunError(
                f"The settings leave the policy none of the observation's entries: {_all([self])}."
            )
        if unread := asked - read:
            raise RunError(f"encode_as names {self._shown(min(unread))}, which observation_keys leaves out.")

    @cached_property
    def entries(self) -> list[Entry]:
        """All that is read."""
        return self.actor_entries if self.actor_paths == self.paths else self._entries(self.paths)

    @cached_property
    def actor_entries(self) -> list[Entry]:
        if names := [self.names[path] for path in self._left_out]:
            remedy = f"To read it, add --encode-as '{{{names[0]}: text}}'."
            warnings.warn(f"The observation's text is left out: {', '.join(names)}. {remedy}", stacklevel=1)
        return self._entries(self.actor_paths)

    def _named(self, setting: str, names: Iterable[str]) -> list[Path]:
        """A name stands for all the leaves under it, and `a+b` for those of both."""
        found: list[Path] = []
        for name in names:
            paths = self._under(name) or self._under(name.removeprefix("observation."))
            if not paths and "+" in name:
                paths = self._named(setting, name.split("+"))
            elif not paths and name == "observation":
                paths = [*self.names]
            elif not paths:
                self.unknown.append((setting, name))
            found += paths
        return found

    def _under(self, name: str) -> list[Path]:
        whole = [path for path, full in self.names.items() if name and full == name]
        return whole or [path for path, full in self.names.items() if full.startswith(f"{name}.")]

    def _shown(self, path: Path) -> str:
        return self.names[path] or "observation"

    def _entries(self, paths: list[Path]) -> list[Entry]:
        read = {path: self._leaves[path] for path in paths}
        entries: list[Entry] = []
        for kind, named in self._asked:
            chosen = {path: leaf for path, leaf in read.items() if path in named}
            if kind != "entities":
                entries += [self._entry(path, kind) for path in chosen]
            elif chosen:
                entries.append(self._list(chosen, read))
        if twice := [path for path in read if sum(path in entry.leaves for entry in entries) > 1]:
            raise RunError(f"encode_as names {self._shown(twice[0])} twice.")
        if not (self._as_in_0_1 or self._plain):
            found = entity_lists(_left(read, entries))
            entries += [entry for entry in found if not self._pointed_at(entry)]
        entries += [self._entry(path) for path in _left(read, entries)]
        return sorted(entries, key=lambda entry: paths.index(entry.path))

    def _entry(self, path: Path, asked: Kind | None = None) -> Entry:
        leaf = self._leaves[path]
        kind = asked or kind_of(leaf, convolve=self._convolve)
        categories = isinstance(leaf, Categorical | MultiCategorical)
        if self._as_in_0_1 and not asked and not categories and is_image(leaf):
            return Entry("image", {path: leaf})
        if (kind == "text") != isinstance(leaf, Text) or (kind in ("image", "grid") and leaf.ndim < 2):
            raise RunError(f"encode_as cannot read {self._shown(path)} as {kind}: it is {leaf!s:.200}.")
        if kind != "image":
            return Entry("vector" if self._plain and kind == "grid" else kind, {path: leaf})
        size = max(map(abs, extent(leaf)))
        scaled = 0 < size <= 65535 and size != (255 if leaf.dtype == torch.uint8 else 1)
        return Entry(kind, {path: leaf}, scale=1 / size if scaled else None)

    def _list(self, chosen: Leaves, read: Leaves) -> Entry:
        """The list that `encode_as` asks for. Its mask is one that is named so, or the only one that fits."""
        first, leaf = max(chosen.items(), key=lambda item: item[1].ndim)
        lengths = {each.shape[:1] for each in chosen.values()}
        if len(lengths) > 1 or not leaf.ndim or any(isinstance(each, Text) for each in chosen.values()):
            raise RunError(f"encode_as cannot read {self._shown(first)} as entities, which need a row each.")
        masks = [entry.mask for entry in entity_lists(read) if entry.leaves.keys() & chosen.keys()]
        others = {path: each for path, each in read.items() if path != first and is_flags(each)}
        masks = masks or [path for path, each in others.items() if fits(path, each, first, leaf)]
        if len(masks) > 1:
            names = " and ".join(self._shown(path or ()) for path in masks)
            raise RunError(f"{names} could each mask {self._shown(first)}. Put `mask` into the name of one.")
        rows = {path: each for path, each in chosen.items() if path not in masks}
        return Entry("entities", rows, masks[0] if masks else None)

    def _pointed_at(self, entry: Entry) -> bool:
        """Whether an action has a choice for each row, and perhaps one more, or a part for each row."""
        rows = entry.spec.shape[0]
        for _, leaf in [] if self._action_spec is None else leaves(self._action_spec, "action"):
            if leaf.shape[:1] == (rows,) or {rows, rows + 1} & {*category_counts(leaf)}:
                name = "+".join(map(self._shown, entry.leaves))
                warnings.warn(
                    f"Actions may point at the {rows} rows of {name}, so those are read in their order. "
                    f"To read them in any order, add --encode-as '{{{name}: entities}}'.",
                    stacklevel=1,
                )
                return True
        return False


def require_known(readings: Sequence[Reading]) -> None:
    """Raises for a name in the settings that none of these observations has."""
    for setting, name in readings[0].unknown:
        if all((setting, name) in reading.unknown for reading in readings):
            names = [each for reading in readings for each in reading.names.values()]
            raise unknown(f"entry in {setting}:", name, names, f"The env shows: {_all(readings)}.")


def _all(readings: Sequence[Reading]) -> str:
    return ", ".join(
        dict.fromkeys(name or "observation" for each in readings for name in each.names.values())
    )


def _left(read: Leaves, entries: list[Entry]) -> Leaves:
    taken = {path for entry in entries for path in entry.paths}
    return {path: leaf for path, leaf in read.items() if path not in taken}
