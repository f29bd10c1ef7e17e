"""What all algorithms that act in an env share: their settings, their trunk and their evaluation."""

import copy
from dataclasses import field
from functools import partial
from typing import Any, Literal

from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_collectors import evaluate
from rl_objectives.nn import GRU, LSTM, MLP, Transformer

from . import learners
from .algorithm import Algorithm, Metrics
from .config import Config, Count, Fraction, NonNegative, Positive, Size, Width
from .curiosity import Curiosity
from .errors import RunError
from .networks.encoder import Encoder, ImageNetwork
from .networks.policy import Policy
from .networks.trunk import Trunk
from .task import Preprocess, Task

EVALUATION_ENVS = 16
Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "mish", "leaky_relu"]


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Config):
    env: str
    """The env's id, such as CartPole-v1 or native/Pendulum-v1."""
    env_options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for the env, such as '{max_episode_steps: 100}'."""
    env_device: str = "cpu"
    """Where the env's tensors live. Native envs can run on a GPU."""
    preprocess: Preprocess = "none"
    """atari: the standard frame skip, grey 84x84 frames and a stack of four."""
    num_envs: Size = 1
    """Envs stepped side by side, in all workers together."""
    rollout_steps: Size = 1
    """Steps that each env takes between rounds of learning."""
    workers: Count = 0
    """Workers that collect rollouts. With 0, this process does."""
    backend: Literal["process", "ray"] = "process"
    """Where the workers run. Ray needs a running cluster, named by RAY_ADDRESS."""
    sync: bool = True
    """If false, workers go on while the learner learns, and a run no longer repeats exactly."""
    max_staleness: Count = 4
    """Without sync: how many rounds of learning a rollout's policy may be behind."""
    restarts: Count = 0
    """How many failed workers are replaced before the run stops."""
    eval_max_steps: Size = 30_000
    """An evaluation episode is cut after this many steps."""
    eval_video: bool = False
    """Film one episode at each evaluation, into the run's videos folder."""
    gamma: Fraction = 0.99
    """Discount."""
    lr_decay_steps: Count = 0
    """Steps over which the learning rate falls linearly to lr_floor of itself; 0 keeps it constant."""
    lr_floor: Fraction = 0.05
    """The share of the learning rate that is left after its decay."""
    hidden: tuple[Width, ...] = (64, 64)
    """Widths of the hidden layers of each head."""
    activation: Activation = "relu"
    """The heads' activation."""
    images: ImageNetwork = "conv"
    """The encoder of image observations: conv (DQN's, or one layer for small images) or impala."""
    normalize_observations: bool = False
    """Standardise vector observations by running statistics, which are saved with the policy."""
    memory: Literal["none", "lstm", "gru", "transformer"] = "none"
    """For tasks that one observation does not describe: lstm, gru or transformer."""
    memory_size: Width = 64
    """Width of the memory."""
    sequence_length: Size = 16
    """With memory: steps that gradients flow through, and a transformer's context."""
    reward_clip: Positive | None = None
    """Rewards are clipped to plus or minus this for learning. Reported returns never are."""
    curiosity: NonNegative = 0.0
    """Weight of a bonus for novel observations (random network distillation)."""

    def __post_init__(self) -> None:
        if self.num_envs % max(self.workers, 1):
            raise ValueError(f"num_envs ({self.num_envs}) must be a multiple of workers ({self.workers}).")
        if self.backend == "ray" and not self.workers:
            raise ValueError("--backend ray needs --workers, the number of Ray actors.")
        if self.memory == "transformer" and (self.memory_size % 4 or self.sequence_length < 2):
            raise ValueError(
                "A transformer needs a memory_size that 4 divides, and a sequence_length above 1."
            )


class Agent(Algorithm):
    """A subclass builds `actor_policy` on a trunk, and `behaviour`, which adds any exploration to it."""

    config: AgentConfig
    actor_policy: Policy
    behaviour: nn.Module
    random_steps = 0

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self.task = self.make_task()
        curious = config.curiosity > 0
        self.curiosity = (
            Curiosity(self.task.observation_spec, config.curiosity, config.device) if curious else None
        )

    def make_task(self) -> Task:
        config = self.config
        return Task(config.env, config.env_options, config.preprocess, config.env_device)

    def make_trunk(self, copies: int = 1) -> Trunk:
        config = self.config
        encoder = partial(Encoder, normalize=config.normalize_observations, images=config.images)
        memories: dict[str, Any] = {
            "none": None,
            "lstm": partial(LSTM, hidden=config.memory_size),
            "gru": partial(GRU, hidden=config.memory_size),
            "transformer": partial(Transformer, hidden=config.memory_size, context=config.sequence_length),
        }
        encoders = [encoder(self.task.observation_spec) for _ in range(copies)]
        return Trunk(encoders, memories[config.memory], config.memory_size)

    def make_mlp(self, in_features: int, out_features: int, **options: Any) -> MLP:
        return MLP(in_features, self.config.hidden, out_features, self.config.activation, **options)

    def refuse_actions(self, needs: str, obstacle: str, instead: str) -> RunError:
        spec = f"{self.task.action_spec!s:.200}"
        return RunError(
            f"This algorithm needs {needs}, but {self.task.name} {obstacle}: {spec}. Try {instead}."
        )

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        """The reward to learn from, with any curiosity bonus."""
        reward = batch.get(("next", "reward"))
        if self.curiosity is None:
            return reward, {}
        bonus, metrics = self.curiosity(batch)
        return reward + bonus, metrics

    def observe(self, rollout: TensorDict) -> None:
        """Lets the normalisers see a fresh rollout."""
        if self.config.normalize_observations or self.curiosity is not None:
            seen = rollout[rollout.get("mask")] if "mask" in rollout else rollout
            for owner in filter(None, (self.actor_policy, self.curiosity)):
                for module in owner.modules():
                    if isinstance(module, Encoder):
                        module.observe(seen.get("observation"))
                        learners.follow_leader(module.buffers())

    def schedule(self, steps: int) -> None:
        """Sets all that depends on progress, never from the total: raising that changes no past step."""
        if self.config.lr_decay_steps:
            progress = min(steps / self.config.lr_decay_steps, 1.0)
            for optimizer in self.optimizers.values():
                optimizer.scale_lr(1 - progress * (1 - self.config.lr_floor))

    def policy(self) -> nn.Module:
        return copy.deepcopy(self.actor_policy).eval().requires_grad_(False)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        if episodes < 1:
            raise RunError(f"An evaluation needs at least one episode, not {episodes}.")
        with self.task.maker(min(episodes, EVALUATION_ENVS))() as env:
            return evaluate(
                env, self.actor_policy, episodes, seed, max_steps=self.config.eval_max_steps
            ).returns
