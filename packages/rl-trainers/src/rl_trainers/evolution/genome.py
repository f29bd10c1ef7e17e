"""The genes of a config: the ranges that its class declares, changed by the user's own."""

import math
from collections.abc import Mapping
from random import Random
from typing import Any

from ..config import settings as validation
from ..config.base import Config, declared
from ..errors import RunError, unknown
from .config import Mutation
from .genes import DEPTH, Choice, Gene, Hyperparameter, Size

_THE_TASK = "would make members' scores mean different things"
_SAVED = "belongs to the saved state that a member takes over from its parent"
_FIXED = {
    **dict.fromkeys(["env_options", "eval_episodes", "eval_max_steps", "eval_temperature"], _THE_TASK),
    **dict.fromkeys(["steps", "seed", "num_envs", "workers", "buffer_size", "accumulate"], _SAVED),
    **dict.fromkeys(["lora_rank", "lora_alpha", "alpha", "log_std", "prior"], _SAVED),
}
_OWN_NETWORK = "encoder_options"


class Genome:
    def __init__(self, config_type: type[Config], ranges: Mapping[str, Any]) -> None:
        self._type, self._given = config_type, ranges
        self._tunable, self._resizable = declared(config_type, "tunable"), declared(config_type, "resizable")
        everything = self._tunable | self._resizable | dict(ranges)
        self.genes = [self._gene(name, span) for name, span in everything.items() if span is not None]

    def _gene(self, name: str, span: Any) -> Gene:
        if span and all(isinstance(word, str) for word in span):
            return Choice(name, span)
        numbers = all(type(end) in (int, float) and math.isfinite(end) for end in span)
        if not (numbers and len(span) == 2 and span[0] < span[1]):
            raise RunError(
                f"The range of {name} is {span!r:.80}, but it should be [LOW, HIGH], a list of words, "
                "or null to hold the setting still."
            )
        sized = name in self._resizable or name.endswith(DEPTH)
        whole = name.startswith(f"{_OWN_NETWORK}.") and all(isinstance(end, int) and end > 0 for end in span)
        return Size(name, span) if sized or whole else Hyperparameter(name, span)

    def check(self, algorithm: str, settings: Mapping[str, Any]) -> None:
        """Refuses a range of the user's that could not be used."""
        for name in self._given:
            if name.partition(".")[0] not in settings:
                raise unknown(
                    "setting in ranges:", name, settings, f"`rl train {algorithm} --help` lists them."
                )
        for gene in self.genes:
            if gene.name in self._given:
                self._check(algorithm, gene, settings)

    def _check(self, algorithm: str, gene: Gene, settings: Mapping[str, Any]) -> None:
        name, place, value = gene.name, gene.name.partition(".")[0], gene.read(settings)
        if place in _FIXED:
            raise RunError(f"{name} cannot evolve: it {_FIXED[place]}.")
        if name in settings["schedules"]:
            raise RunError(f"{name} has both a schedule and a range. Give it one of them.")
        if isinstance(gene, Choice):
            if name not in self._tunable and place != _OWN_NETWORK:
                raise RunError(f"{name} cannot evolve: only activation and {_OWN_NETWORK} take words.")
        elif value is None and name not in self._resizable:
            raise RunError(f"{name} has a range but no value to start from. Give it one.")
        elif not _fits(gene, value):
            raise RunError(f"{name} is {value!r:.80}, which cannot move between {list(gene.range)}.")
        if not name.endswith(DEPTH):
            listed = isinstance(value, list | tuple) or place in ("channels", "kernels")
            for end in gene.range:
                changed = {**settings, **gene.written(settings, [end] if listed else end)}
                validation.validate(algorithm, self._type, changed, {place: " in ranges"})

    def check_networks(self, as_built: Mapping[str, Any]) -> None:
        """Refuses a range of the user's for a size that the networks turned out not to have."""
        for gene in self.genes:
            if gene.name in self._given and gene.read(as_built) is None:
                raise RunError(f"{gene.name} has a range, but this run has no {gene.name} that can change.")

    def of(self, kind: Mutation, settings: Mapping[str, Any]) -> list[Gene]:
        """The genes that this kind of mutation can change in `settings`."""
        if kind != "hyperparameters" and self._type.scalars_only:
            return []
        kinds: dict[str, type] = {
            "hyperparameters": Hyperparameter,
            "architecture": Size,
            "activation": Choice,
        }
        return [
            gene
            for gene in self.genes
            if type(gene) is kinds.get(kind) and gene.read(settings) not in (None, (), [])
            if gene.name not in settings["schedules"]
        ]

    def drawn(self, settings: Mapping[str, Any], random: Random) -> dict[str, Any]:
        """Changes that put each hyperparameter anywhere in its range."""
        changes: dict[str, Any] = {}
        for gene in self.of("hyperparameters", settings):
            assert isinstance(gene, Hyperparameter)
            changes |= gene.written({**settings, **changes}, gene.drawn(gene.read(settings), random))
        return changes

    def mutated(self, kind: Mutation, settings: Mapping[str, Any], random: Random) -> dict[str, Any]:
        """Changes to one gene. Each other hyperparameter moves with it half of the time."""
        genes = self.of(kind, settings)
        changes: dict[str, Any] = {}
        first = random.choice(genes) if genes else None
        for gene in genes:
            if gene is first or (kind == "hyperparameters" and random.random() < 0.5):
                changes |= gene.written({**settings, **changes}, gene.moved(gene.read(settings), random))
        return changes

    def values(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Of all genes that `settings` have."""
        kinds: tuple[Mutation, ...] = ("hyperparameters", "architecture", "activation")
        genes = [gene for kind in kinds for gene in self.of(kind, settings)]
        return {gene.label(settings): gene.read(settings) for gene in genes}


def _fits(gene: Gene, value: Any) -> bool:
    if not isinstance(gene, Size):
        return type(value) in (int, float)
    entries = value if isinstance(value, list | tuple) else [1 if value is None else value]
    return all(type(each) is int and each > 0 for each in (*entries, *gene.range))
