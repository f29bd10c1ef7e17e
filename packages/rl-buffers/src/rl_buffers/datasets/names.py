"""Which column or array of a plain file holds what."""

import re
from collections.abc import Collection, Mapping, Sequence

from ..fields import DONE, REWARD, TERMINATED, TRUNCATED, Key
from .steps import DatasetError

Names = Mapping[str, str | Sequence[str] | None]
"""From a role to its column, to the columns of its vector, or to None for zeros."""

EPISODE = ("episode",)
ROLES: dict[str, tuple[Key, str]] = {
    "observation": (("observation",), "observations?|obs|states?"),
    "next_observation": (("next", "observation"), "next[_/.]?(?:observations?|obs|states?)"),
    "action": (("action",), "actions?|acts?"),
    "reward": (REWARD, "(?:next[/.])?(?:rewards?|rews?)"),
    "terminated": (TERMINATED, "(?:next[/.])?(?:terminated|terminals?|terminations?)"),
    "truncated": (TRUNCATED, "(?:next[/.])?(?:truncated|time_?outs?|truncations?)"),
    "done": (DONE, "(?:next[/.])?dones?"),
    "episode": (EPISODE, "episode(?:_ids?|_index)?"),
    "log_prob": (("log_prob",), "log_probs?|infos/action_log_probs"),
    "action_mask": (("action_mask",), "(?:infos?[/.])?action_masks?"),
    "next_action_mask": (("next", "action_mask"), "next[_/.]action_masks?"),
}
_STRUCTURED = ("observation", "next_observation", "action", "action_mask", "next_action_mask")
_PARTS = r"(?:[_.]?(?P<number>\d+)|[/.](?P<path>.+?))?(?:\[(?P<index>\d+)\])?"


def role_of(name: str) -> tuple[str, Key, int | None] | None:
    """A column's role, its key, and its place in a vector if it has one."""
    for role, (key, pattern) in ROLES.items():
        parts = _PARTS if role in _STRUCTURED else ""
        if match := re.fullmatch(f"(?:{pattern}){parts}", re.sub(r"[-\s]", "_", name), re.IGNORECASE):
            found = match.groupdict()
            path = tuple(re.split("[/.]", name[slice(*match.span("path"))])) if found.get("path") else ()
            place = found.get("number") or found.get("index")
            return role, key + path, None if place is None else int(place)
    return None


def claim(where: str, names: Collection[str], given: Names | None) -> dict[Key, str | list[str] | None]:
    """Each key's column, or the columns of its vector in order. `given` beats the usual names."""
    claimed = _given(where, names, given or {})
    used = {name for found in claimed.values() for name in listed(found)}
    places: dict[Key, dict[int | None, str]] = {}
    for name in names:
        if name not in used and (match := role_of(name)) and match[0] not in (given or {}):
            vector = places.setdefault(match[1], {})
            if vector and (match[2] in vector or None in (match[2], *vector)):
                both = f"{vector.get(match[2]) or next(iter(vector.values()))!r} and {name!r}"
                raise DatasetError(f"{where} has both {both}. Choose with columns={{{match[0]!r}: ...}}.")
            vector[match[2]] = name
    for key, vector in places.items():
        claimed[key] = vector[None] if None in vector else _in_order(where, vector)
    for role in ("observation", "action", "reward", "terminated"):
        wanted = [ROLES[role][0], *[DONE] * (role == "terminated")]
        if not any(key[: len(prefix)] == prefix for key in claimed for prefix in wanted):
            zeros = ", or give None there for zeros" * (role in ("reward", "terminated"))
            advice = f"Rename a column, or name it in columns={{{role!r}: ...}}{zeros}."
            raise DatasetError(f"{where} has no {role} column among {list(names)!s:.400}. {advice}")
    return claimed


def listed(found: str | Sequence[str] | None) -> list[str]:
    return [found] if isinstance(found, str) else list(found or ())


def _given(where: str, names: Collection[str], given: Names) -> dict[Key, str | list[str] | None]:
    claimed: dict[Key, str | list[str] | None] = {}
    for role, found in given.items():
        if role not in ROLES:
            raise DatasetError(f"columns names {role!r}, but the roles are {', '.join(ROLES)}.")
        for name in listed(found):
            if name not in names:
                raise DatasetError(f"{where} has no column {name!r}, only {list(names)!s:.400}.")
        if found or role in ("reward", "terminated", "truncated"):
            claimed[ROLES[role][0]] = found if isinstance(found, str) else listed(found) or None
    return claimed


def _in_order(where: str, vector: Mapping[int | None, str]) -> list[str]:
    numbers = sorted(number for number in vector if number is not None)
    for expected, number in enumerate(numbers, min(numbers[0], 1)):
        if number != expected:
            raise DatasetError(f"{where} has the column {vector[number]!r}, but none numbered {expected}.")
    return [vector[number] for number in numbers]
