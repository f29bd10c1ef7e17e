"""`rl export`: a policy and its preprocessing as one file that works without these packages."""

import json
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import nn

from rl_collectors import MCTS
from rl_envs.columns import from_tensordict
from rl_envs.transforms import TargetReturn

from ..algorithms.agent import Agent
from ..algorithms.offline.history import SPENT, ConditionedTask
from ..config import registry, settings
from ..core.randomness import Randomness
from ..core.trainer import Trainer
from ..errors import RunError
from ..networks.trunk import Trunk
from ..reporting.files import file_kind, replacing
from ..runs.run_folder import RunFolder
from .formats import FORMATS, trace
from .portable import Portable
from .preprocessing import divide
from .trial import StandIn, compare, play

FORMAT = 1
"""Of policy.json and of the inputs and outputs that it describes, which users' own programs read."""


def export(run: Path, out: Path, checkpoint: str | None = None) -> dict[str, Any]:
    """Writes `out` only if the file, loaded again, acts as the policy does. Returns its description."""
    kind = FORMATS[file_kind(out, FORMATS)]
    name = str(settings.read_settings(RunFolder.open(run).config).get("algorithm"))
    if not issubclass(registry.find(name), Agent):
        raise RunError(f"{name} acts in no env, so it has no policy to export.")
    trainer = Trainer.load(run, device="cpu", checkpoint=checkpoint)
    agent: Any = trainer.algorithm
    policy = trainer.policy()
    if isinstance(policy, MCTS):
        raise RunError(
            "This policy is a tree search, which needs the env's rules and cannot be exported. To export "
            f"its network alone, set eval_simulations: 0 in {run / 'config.yaml'}."
        )
    if kind is FORMATS[".onnx"] and agent.config.precision == "bfloat16":
        raise RunError(
            "ONNX Runtime cannot compute in bfloat16 on a CPU. Export a .pt2 file, or accept slightly "
            f"different actions and set precision: float32 in {run / 'config.yaml'}."
        )
    with Randomness(0, "cpu").active(), torch.no_grad():
        portable, played, usage = _prepared(agent, policy)
        described = {"format": FORMAT, "algorithm": name, "env": agent.config.env, "steps": trainer.steps}
        described |= portable.describe() | ({"usage": " ".join(usage)} if usage else {})
        with replacing(out) as partial:
            try:
                kind.save(trace(portable), portable, json.dumps(described), partial)
                act = kind.load(partial, portable)
                agreeing, total = compare(act, portable, played)
            except RunError:
                raise
            except Exception as error:
                # Tracers and runtimes refuse an operation with any kind of exception, the cause innermost.
                raise RunError(f"Cannot export this policy as {kind.title}: {_cause(error)}") from error
            if agreeing < 0.98 * total:
                raise RunError(
                    f"As {kind.title}, this policy gave its own action in only {agreeing} of {total} steps, "
                    "so nothing was written. Does it draw random numbers, or keep state outside `memory`?"
                )
    return described | {"agreeing": agreeing, "compared": total}


def _prepared(agent: Agent, policy: nn.Module) -> tuple[Portable, TensorDict, list[str]]:
    """The function to export, the steps to try it on, and what its caller must do."""
    task, config = agent.task, agent.config
    for module in policy.modules():
        if isinstance(module, Trunk):
            module.privileged = None
    whole = task.transformed(StandIn(task.inner_specs))
    preprocessing = divide(whole.simulator_specs, whole.transforms, atari=config.preprocess == "atari")
    env, beside = StandIn(preprocessing.specs), [SPENT] * isinstance(task, ConditionedTask)
    played = play(
        env.append(*preprocessing.included, *(TargetReturn(0.0, key) for key in beside)), policy, beside
    )
    usage = preprocessing.usage
    if config.wrappers:
        names = ", ".join(each if isinstance(each, str) else next(iter(each)) for each in config.wrappers)
        usage = [f"Wrap the env as the run did: {names}.", *usage]
    return Portable(policy, preprocessing, from_tensordict(played["given"][:, 0])), played, usage


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    line = str(error).strip().partition("\n")[0][:300]
    if line.startswith("Constraints violated"):
        return "a network turns the batch's size into a plain number, as TensorDict.reshape does."
    return f"it branches on its data. {line}" if "data-dependent" in line else line
