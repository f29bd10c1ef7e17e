"""What is recorded of a member, and the selection among the members of a generation."""

import statistics
from dataclasses import dataclass, field
from random import Random
from typing import Any

from .config import EvolutionConfig

BIRTH = "member.json"
"""In a member's run folder: its record, as it was before it trained."""


@dataclass
class Member:
    """One run during one generation."""

    name: str
    """`GENERATION-SLOT`, both counted from 0."""
    parent: str | None
    mutation: str
    """The kind that made it from its parent; or "elite", "given" or "drawn"."""
    genes: dict[str, Any]
    """The settings that evolution may change, as this member had them."""
    first_step: int = 0
    first_id: int = 0
    """In its replay buffer, that of the first step which it took itself."""
    steps: int = 0
    scores: list[float] = field(default_factory=list)
    """The window of mean evaluation returns: its latest ancestors', and last its own."""
    noise: float = 0.0
    """The standard error of its own score."""
    error: str | None = None
    """Why it has no scores: its training or its evaluation was not finite."""

    @property
    def fitness(self) -> float:
        return statistics.fmean(self.scores) if self.scores else -float("inf")


def ranked(members: list[Member]) -> list[Member]:
    """Those that did not fail, the fittest first."""
    return sorted((member for member in members if member.scores), key=lambda member: -member.fitness)


def select(members: list[Member], config: EvolutionConfig, random: Random) -> list[tuple[Member, bool]]:
    """The parent of each member of the next generation, and whether that goes on as an elite."""
    order = ranked(members)
    elites = order[: config.elites]
    entrants = min(config.tournament, len(order))
    chosen = [(member, True) for member in elites]
    failed = [member for member in members if not member.scores]
    for holder in order[len(elites) :] + failed:
        winner = order[min(random.sample(range(len(order)), entrants))]
        # Before anyone has learned, slight leads go to those that change least, which would then take over.
        is_tie = abs(winner.fitness - holder.fitness) < max(winner.noise, holder.noise)
        chosen.append((holder if is_tie else winner, False))
    return chosen
