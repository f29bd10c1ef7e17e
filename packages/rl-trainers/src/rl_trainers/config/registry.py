"""The code that settings name: algorithms and reporting. The loop knows both through this module alone.

Each is imported on use, so listing the algorithms imports none of them, nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import RunError, unknown
from . import plugins
from .objects import labelled

if TYPE_CHECKING:
    from ..core.algorithm import Algorithm


class Entry(NamedTuple):
    class_name: str
    actions: str
    summary: str
    module: str = ""
    """Within `algorithms`; by default the algorithm's name within `online`."""


ALGORITHMS = {
    "ppo": Entry("PPO", "any", "Proximal policy optimisation; the first thing to try"),
    "a2c": Entry("A2C", "any", "Advantage actor-critic"),
    "reinforce": Entry("Reinforce", "any", "Monte Carlo policy gradient with a learned baseline"),
    "impala": Entry("Impala", "any", "Asynchronous actor-critic with V-trace"),
    "dqn": Entry("DQN", "discrete", "Deep Q-learning, double and dueling"),
    "c51": Entry("C51", "discrete", "Q-learning of a categorical return distribution"),
    "qr-dqn": Entry("QRDQN", "discrete", "Q-learning of return quantiles"),
    "rainbow": Entry("Rainbow", "discrete", "C51 with noisy layers, prioritized replay and n-step returns"),
    "pqn": Entry("PQN", "discrete", "Q-learning from many envs at once, without replay"),
    "sac": Entry("SAC", "bounded", "Soft actor-critic"),
    "ddpg": Entry("DDPG", "bounded", "Deep deterministic policy gradient"),
    "td3": Entry("TD3", "bounded", "DDPG with twin critics, target smoothing and a delayed actor"),
    "redq": Entry("REDQ", "bounded", "SAC with a large critic ensemble and many updates per step"),
    "crossq": Entry("CrossQ", "bounded", "SAC with batch renormalisation instead of target networks"),
    "tqc": Entry("TQC", "bounded", "SAC with truncated quantile critics"),
    "xqc": Entry("XQC", "bounded", "SAC with normalised networks and categorical critics"),
    "dreamer": Entry("Dreamer", "bounded", "DreamerV3: learning in a world model", "model_based.dreamer"),
    "bc": Entry("BC", "any", "Behaviour cloning of a dataset", "offline.bc"),
    "cql": Entry("CQL", "bounded", "Conservative Q-learning from a dataset", "offline.cql"),
    "iql": Entry("IQL", "bounded", "Implicit Q-learning from a dataset", "offline.iql"),
    "td3-bc": Entry("TD3BC", "bounded", "TD3 that stays near a dataset's actions", "offline.td3_bc"),
    "decision-transformer": Entry(
        "DecisionTransformer", "any", "Cloning given the return to come", "offline.decision_transformer"
    ),
    "online-decision-transformer": Entry(
        "OnlineDecisionTransformer", "any", "The same, going on in the env", "offline.decision_transformer"
    ),
    "gail": Entry("GAIL", "any", "Adversarial imitation of a dataset, by PPO", "offline.gail"),
    "fqe": Entry("FQE", "any", "Fitted Q evaluation of another run; see `rl estimate`", "offline.fqe"),
    "neural-ucb": Entry("NeuralUCB", "discrete", "A contextual bandit with optimism", "bandits.neural"),
    "neural-ts": Entry(
        "NeuralTS", "discrete", "A contextual bandit with Thompson sampling", "bandits.neural"
    ),
    "ippo": Entry("IPPO", "any", "PPO for each of several agents, or in self-play", "multi_agent.ippo"),
    "mappo": Entry("MAPPO", "any", "Multi-agent PPO with centralised critics", "multi_agent.ippo"),
    "iddpg": Entry("IDDPG", "bounded", "DDPG for each of several agents", "multi_agent.maddpg"),
    "maddpg": Entry("MADDPG", "bounded", "DDPG with centralised critics", "multi_agent.maddpg"),
    "matd3": Entry("MATD3", "bounded", "TD3 with centralised critics", "multi_agent.maddpg"),
    "masac": Entry("MASAC", "bounded", "SAC with centralised critics", "multi_agent.maddpg"),
    "idqn": Entry("IDQN", "discrete", "Independent Q-learning for several agents", "multi_agent.idqn"),
    "vdn": Entry("VDN", "discrete", "A team's value as the sum of its agents'", "multi_agent.vdn"),
    "qmix": Entry("QMIX", "discrete", "A team's value as a learned monotonic mix", "multi_agent.vdn"),
    "alphazero": Entry(
        "AlphaZero", "discrete", "Tree search and self-play, in native envs", "model_based.alphazero"
    ),
    "grpo": Entry("GRPO", "text", "Group relative policy optimisation and its variants", "language.grpo"),
    "token-ppo": Entry("TokenPPO", "text", "PPO on tokens, with a value head", "language.token_ppo"),
    "expert-iteration": Entry(
        "ExpertIteration", "text", "Sample, keep the best and imitate it", "language.expert_iteration"
    ),
    "sft": Entry("SFT", "text", "Supervised fine-tuning on demonstrations", "language.sft"),
    "dpo": Entry("DPO", "text", "Direct preference optimisation, IPO, SimPO and ORPO", "language.dpo"),
    "kto": Entry("KTO", "text", "Learning from replies that are labelled good or bad", "language.kto"),
    "distill": Entry("Distill", "text", "Learning a teacher model's next tokens", "language.distill"),
    "reward-model": Entry("RewardModel", "text", "A reward model from preferences", "language.reward_model"),
    "ilql": Entry("ILQL", "text", "Offline Q-learning from replies with rewards", "language.ilql"),
}


def name_of(algorithm: Any) -> str:
    """What a run calls `algorithm`, which is a name or a class."""
    if isinstance(algorithm, str):
        return labelled(algorithm, "algorithm")
    if not _is_algorithm(algorithm):
        raise RunError(
            f"The algorithm should be a name such as 'ppo', or a subclass of rl_trainers.Algorithm that has "
            f"a `Config`, not {algorithm!r:.80}."
        )
    alike = (name for name, entry in ALGORITHMS.items() if entry.class_name == algorithm.__name__)
    return next((name for name in alike if find(name) is algorithm), None) or labelled(algorithm, "algorithm")


def _is_algorithm(found: Any) -> bool:
    return isinstance(found, type) and hasattr(found, "snapshot") and hasattr(found, "Config")


def find(name: str) -> "type[Algorithm]":
    """Imports the algorithm called `name`, which for one of the user's is `module:Class`."""
    if ":" in name:
        if not _is_algorithm(found := plugins.load(labelled(name, "algorithm"))):
            raise RunError(f"{name} should be a subclass of rl_trainers.Algorithm that has a `Config`.")
        return found
    if name not in ALGORITHMS:
        raise unknown("algorithm", name, ALGORITHMS, "`rl list` shows them all.")
    path = ALGORITHMS[name].module or f"online.{name.replace('-', '_')}"
    module = importlib.import_module(f"..algorithms.{path}", __package__)
    return getattr(module, ALGORITHMS[name].class_name)


def callbacks_for(config: Any) -> list[Any]:
    """The callbacks that a run's settings ask for, such as loggers and videos."""
    return importlib.import_module("..reporting", __package__).callbacks_for(config)


def predictor_for(name: str, algorithm: Any) -> Any:
    """The function behind `Trainer.predict`."""
    return importlib.import_module("..algorithms.prediction", __package__).Predictor(name, algorithm)
