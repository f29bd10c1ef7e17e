"""Who descends from whom in the next generation.

Scores alone favour members that hardly train: they have no dip before learning, and they hold on to a
parent's lucky peak. Copying them would end all learning, so settings spread only once they raise the score.
"""

import math
from random import Random
from typing import Literal

from .config import EvolutionConfig
from .member import Member

Fate = Literal["elite", "kept", "drawn", "mutated"]
"""The first two go on unchanged. The third keeps its weights and has its hyperparameters drawn anew."""


def ranked(members: list[Member]) -> list[Member]:
    """Those that did not fail, the fittest first."""
    return sorted((member for member in members if member.scores), key=lambda member: -member.fitness)


def has_improved(member: Member) -> bool:
    """By two standard errors, since it got its settings."""
    doubt = 2 * math.hypot(member.noise, member.baseline_noise)
    return bool(member.scores) and member.scores[-1] - member.baseline > doubt


def select(members: list[Member], config: EvolutionConfig, random: Random) -> list[tuple[Member, Fate]]:
    """The parent of each member of the next generation, and what becomes of it."""
    order = ranked(members)
    elites, others = order[: config.elites], order[config.elites :]
    # A score that has fallen may be on its way up. One that stands still is the likelier to stay there.
    unproven = sorted((member for member in others if not has_improved(member)), key=_movement)
    idle = {member.name for member in unproven[: (len(unproven) + 1) // 2]}
    remedy: Fate = "mutated" if any(map(has_improved, order)) else "drawn"
    chosen: list[tuple[Member, Fate]] = [(member, "elite") for member in elites]
    for holder in others + [member for member in members if not member.scores]:
        entrants = ranked(random.sample(order, min(config.tournament, len(order))))
        winner = next(filter(has_improved, entrants), None)
        if not holder.scores:
            chosen.append((winner or entrants[0], "mutated"))
        elif winner and winner.fitness - holder.fitness > max(winner.noise, holder.noise):
            chosen.append((winner, "mutated"))
        else:
            chosen.append((holder, remedy if holder.name in idle else "kept"))
    return chosen


def _movement(member: Member) -> float:
    return max(abs(score - member.baseline) for score in member.scores)
