"""Whether a policy that explores by chance still does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_envs.columns import from_tensordict, leaves, lookup

from ..algorithms.online.on_policy import OnPolicy
from ..core.trainer import Trainer
from ..reporting.records import Record
from .experience import Experience
from .findings import Finding

CHECK = "entropy"
COLLAPSED = 0.97
NEAR = 0.05
"""Real actions count as the same within this share of their half-range."""
EPISODES = 20
NOT_BY_CHANCE = Finding(CHECK, "skipped", "This algorithm does not explore by its policy's entropy.")


def is_by_chance(agent: Any, record: Record) -> bool:
    if any(isinstance(module, OnPolicy) for module in agent.modules()):
        return True
    logs_entropy = any(name.rpartition("/")[2] == "entropy" for name in record.columns)
    return logs_entropy and not hasattr(agent.config, "dataset")


def check(trainer: Trainer, played: Experience, random: Experience) -> Finding:
    """Certainty is a fault only in a policy that has gained nothing by it."""
    agent: Any = trainer.algorithm
    with torch.no_grad():
        first, second = (from_tensordict(agent.behaviour(played.states.clone())["action"]) for _ in range(2))
    parts = leaves(agent.task.action_spec)
    same = np.mean([_agreement(lookup(first, path), lookup(second, path), spec) for path, spec in parts])
    found = f"Asked twice in one state, the policy repeats its action {same:.0%} of the time"
    if same < COLLAPSED:
        return Finding(CHECK, "ok", f"{found}, so it still explores.")
    returns = np.array(trainer.evaluate(EPISODES))
    baselines = {"the untrained policy": np.array(Trainer(trainer.name, trainer.config).evaluate(EPISODES))}
    # A game's evaluation is one side's return, which the sum over all players says nothing about.
    if len(random.returns) and not agent.task.groups and "player" not in agent.task.specs.state:
        baselines["random play"] = random.returns
    name, baseline = max(baselines.items(), key=lambda entry: entry[1].mean())
    scores = f"Its return is {returns.mean():,.4g}, and that of {name} {baseline.mean():,.4g}."
    doubt = 2 * np.sqrt(returns.var() / len(returns) + baseline.var() / len(baseline))
    lucky = "random play" in baselines and returns.mean() >= random.returns.max() > random.returns.mean()
    # A clear gain is a deviation of the baseline's episodes, or most of the way to the best of them.
    clear = min(baseline.std(), 0.7 * (baseline.max() - baseline.mean()))
    if returns.mean() > baseline.mean() + max(doubt, clear) or lucky:
        return Finding(
            CHECK, "note", f"{found}. {scores} It will find little more, which is fine if that will do."
        )
    knobs = [knob for knob in ("entropy_coef", "log_std", "alpha") if hasattr(agent.config, knob)]
    if not any(spec.dtype.is_floating_point for _, spec in leaves(agent.task.action_spec)):
        knobs = [knob for knob in knobs if knob != "log_std"]
    fix = "Train again with a lower lr" + "".join(f" or a higher {knob}" for knob in knobs)
    return Finding(
        CHECK, "problem", f"The entropy has collapsed before the task was learned. {found}. {scores} {fix}."
    )


def _agreement(first: Tensor, second: Tensor, spec: Any) -> float:
    if not first.is_floating_point():
        return float((first == second).reshape(len(first), -1).all(1).float().mean())
    radius = ((spec.high - spec.low) / 2).nan_to_num(posinf=1.0) if hasattr(spec, "high") else 1.0
    return float(((first - second).abs() <= NEAR * radius).float().mean())
