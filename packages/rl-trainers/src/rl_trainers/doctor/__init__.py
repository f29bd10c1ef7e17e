"""`rl doctor`: finds the usual faults of an env or a run by trying them out. It changes no file."""

from pathlib import Path
from typing import Any

from ..algorithms.agent import Agent
from ..config import registry, settings
from ..core.randomness import Randomness
from ..core.trainer import Trainer
from ..data.task import Preprocess, Task
from ..errors import RunError
from ..reporting.records import Record
from ..runs.run_folder import RunFolder
from . import contract, exploration, on_policy, outcomes, values
from .experience import gather
from .findings import Finding


class _AnyTask(Task):
    def check_agents(self) -> None:
        pass


def examine_env(env: str, options: dict[str, Any], preprocess: Preprocess, steps: int) -> list[Finding]:
    task = _AnyTask(env, options, preprocess, "cpu")
    with Randomness(0, "cpu").active():
        findings = contract.check(task)
        if _unusable(findings):
            return findings + _skipped("reward scale", "time limits")
        random = gather(task, None, steps)
    remedy = "the Atari preset's reward_clip" if preprocess == "atari" else None
    return [*findings, outcomes.reward_scale(random, remedy), outcomes.time_limits(random)]


def examine_run(run: Path, steps: int) -> list[Finding]:
    """The checks of the run's env, and those of its last checkpoint."""
    name = str(settings.read_settings(RunFolder.open(run).config).get("algorithm"))
    if not issubclass(registry.find(name), Agent):
        raise RunError(f"{name} acts in no env, and rl doctor has no checks for it.")
    trainer, record = Trainer.load(run, device="cpu"), Record.read(run)
    agent: Any = trainer.algorithm
    agent.policy()  # Refuses a run that learns none.
    with Randomness(0, "cpu").active():
        findings = contract.check(agent.task)
        if _unusable(findings):
            later = ("reward scale", "time limits", "entropy", "values", "first ratio", "stale data")
            return findings + _skipped(*later)
        explores = exploration.is_by_chance(agent, record)
        random = gather(agent.task, None, steps)
        played = gather(agent.task, agent.behaviour if explores else agent.actor_policy.eval(), steps)
        remedies = [
            name for name in ("normalize_rewards", "reward_clip") if getattr(agent.config, name, None)
        ]
        findings += [
            outcomes.reward_scale(random, f"this run's {remedies[0]}" if remedies else None),
            outcomes.time_limits(random, played),
            exploration.check(trainer, played, random) if explores else exploration.NOT_BY_CHANCE,
        ]
        # Last, since it trains this copy of the networks.
        rehearsal = on_policy.rehearse(agent, RunFolder(run).checkpoints.latest())
    largest_reward = max(random.largest_reward, played.largest_reward)
    return [
        *findings,
        values.check(agent, record, largest_reward, rehearsal),
        *on_policy.check(agent, rehearsal),
    ]


def _unusable(findings: list[Finding]) -> bool:
    return any(finding.text.startswith(contract.CANNOT_RUN) for finding in findings)


def _skipped(*checks: str) -> list[Finding]:
    return [Finding(check, "skipped", "The env has to run first.") for check in checks]
