"""What all algorithms that act in an env share: their settings, their trunk and their evaluation."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from functools import cached_property, partial
from typing import Annotated, Any, ClassVar, Literal, get_args

import torch
from pydantic import AfterValidator, Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_collectors import evaluate
from rl_objectives.nn import GRU, LSTM, MLP, Transformer
from rl_specs import Spec

from ..config.base import Config, Count, Fraction, NonNegative, Positive, Ranges, Size, Width
from ..config.changes import Changeable, Rescored
from ..config.objects import OrObject, RunPath
from ..config.shaping import Stages, Track, Transforms, Wrappers
from ..core.algorithm import Algorithm, Metrics
from ..core.evaluation import Returns
from ..data.curriculum import judged_measures
from ..data.dataset_specs import specs_of_dataset
from ..data.task import Preprocess, Task
from ..data.training_envs import TrainingEnvs
from ..errors import RunError
from ..networks.actions import Actions, arranged, require_fitting
from ..networks.encoder import ENCODERS, Encoder
from ..networks.images import IMAGE_SIZES, ImageNetwork
from ..networks.kinds import Entry, Kind
from ..networks.policy import Policy
from ..networks.reading import Reading, privileged_entries, require_known
from ..networks.trunk import Trunk, memory_width
from ..optim import distributed
from .constraint import Lagrangian, is_constrained
from .curiosity import Curiosity

Activation = Literal["relu", "tanh", "elu", "gelu", "silu", "mish", "leaky_relu"]
Depth = Annotated[Width, Field(le=256)]
Layers = Annotated[tuple[Width, ...], Field(min_length=1, max_length=256)]
_ENCODER_SIZES = (*IMAGE_SIZES, "latent_size", "simba_blocks")


def _encoder_name(name: str) -> str:
    """A file's path becomes absolute, so that the run can be loaded from any folder."""
    place, colon, factory = name.rpartition(":")
    if not colon and name not in ENCODERS:
        raise ValueError(f"it should be {', '.join(ENCODERS)} or module:factory")
    return f"{os.path.abspath(place)}:{factory}" if place.endswith(".py") else name


@dataclass(frozen=True, kw_only=True)
class AgentConfig(Config):
    """The settings of every algorithm that acts in an env. Subclass it as a frozen pydantic dataclass."""

    refused: ClassVar[Mapping[str, str]] = {
        "critic_only": "has no critic apart from what acts. Try ppo or sac"
    }
    tunable: ClassVar[Ranges] = {"activation": get_args(Activation)}
    resizable: ClassVar[Ranges] = {
        "hidden": (16, 512),
        "hidden.depth": (1, 4),
        "channels": (8, 256),
        "channels.depth": (1, 5),
        "kernels": (2, 9),
        "resnet_blocks": (1, 4),
        "image_features": (32, 1024),
        "latent_size": (16, 512),
        "simba_blocks": (1, 4),
        "memory_size": (16, 512),
        "memory_layers": (1, 4),
    }

    env: Rescored[Annotated[str, OrObject]]
    """The env's id, such as CartPole-v1 or native/Pendulum-v1."""
    env_options: Rescored[dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments for the env, such as '{max_episode_steps: 100}'."""
    wrappers: Rescored[Wrappers] = ()
    """Gymnasium's wrappers or file.py:Name, innermost first: '[{TimeLimit: {max_episode_steps: 50}}]'."""
    transforms: Transforms = ()
    """Those of rl_envs.transforms or file.py:Name, outside the wrappers: '[{FrameStack: {frames: 3}}]'."""
    track: Rescored[Track] = field(default_factory=dict)
    """Entries of the env's info to log: names, or '{cost: sum}' with last, sum, mean, max or min."""
    stages: Rescored[Stages] = ()
    """A curriculum: '[{env_options: {size: 4}, until: {is_success: 0.8}}, {env_options: {size: 8}}]'."""
    single_instance: Changeable[bool] = False
    """Only one copy of the env can be open, as of a robot. Evaluation then borrows the training env."""
    env_device: Changeable[str] = "auto"
    """Where the env's tensors live. auto is `device` for a native env without workers, and else cpu."""
    preprocess: Preprocess = "none"
    """atari: the standard frame skip, grey 84x84 frames and a stack of four."""
    num_envs: Changeable[Size] = 1
    """Envs stepped side by side, in all workers together."""
    rollout_steps: Changeable[Size] = 1
    """Steps that each env takes between rounds of learning."""
    workers: Changeable[Count] = 0
    """Workers that collect rollouts. With 0, this process does."""
    backend: Changeable[Literal["process", "ray"]] = "process"
    """Where the workers run. Ray needs a running cluster, named by RAY_ADDRESS."""
    sync: Changeable[bool] = True
    """If false, workers go on while the learner learns, and a run no longer repeats exactly."""
    max_staleness: Changeable[Count] = 4
    """Without sync: how many rounds of learning a rollout's policy may be behind."""
    restarts: Changeable[Count] = 0
    """How many failed workers are replaced before the run stops."""
    worker_timeout: Changeable[Annotated[Positive, Field(le=10**7)]] = 300.0
    """Seconds that a worker may take for a rollout, or an env's own process for a step."""
    eval_env: Rescored[Annotated[str, OrObject] | None] = None
    """Another env to evaluate in, with the same wrappers and transforms. By default the run's own."""
    eval_env_options: Rescored[dict[str, Any]] = field(default_factory=dict)
    """Keyword arguments for eval_env; or without one, those that replace some of env_options."""
    eval_max_steps: Rescored[Size] = 30_000
    """An evaluation episode is cut after this many steps."""
    eval_video: Changeable[bool] = False
    """Film one episode at each evaluation, into the run's videos folder."""
    init_from: Annotated[str | None, RunPath] = None
    """A run, or RUN/checkpoint/best, whose weights and normalisers this one begins with."""
    gamma: Fraction = 0.99
    """Discount."""
    lr_decay_steps: Changeable[Count] = 0
    """Steps over which the learning rate falls to lr_floor of itself; 0 keeps it constant."""
    lr_decay: Changeable[Literal["linear", "cosine"]] = "linear"
    """The shape of that fall: linear or cosine."""
    lr_floor: Fraction = 0.05
    """The share of the learning rate that is left after its decay."""
    hidden: tuple[Width, ...] = (64, 64)
    """Widths of the hidden layers of each head."""
    activation: Activation = "relu"
    """The heads' activation."""
    observation_keys: tuple[str, ...] | None = None
    """The entries of a dict observation to read, such as image arm.angle; by default all but text."""
    encode_as: dict[str, Kind] = field(default_factory=dict)
    """What entries are, if not what they seem: '{mission: text}', or vector, image, grid or entities."""
    network_version: Literal[1, 2] = 2
    """1 builds the networks of release 0.1, which read entries in the env's order and tables as images."""
    images: ImageNetwork = "conv"
    """The encoder of image observations: conv (DQN's, or one layer for small images) or impala."""
    channels: Layers | None = None
    """Of each convolution, or each stage of impala; by default 32 64 64, 16 for small images, or 16 32 32."""
    kernels: Layers | None = None
    """Of the first convolutions of conv; by default 8 4 3, or 3 for small images. Further ones have 3."""
    strides: Layers | None = None
    """Of the first convolutions of conv; by default 4 2 1, or 1 for small images. Further ones have 1."""
    resnet_blocks: Depth = 2
    """Residual blocks in each stage of impala."""
    image_features: Width | None = None
    """Width of the dense layer after the convolutions; by default 512, 128 for small images, or 256."""
    encoder: Changeable[Annotated[str, AfterValidator(_encoder_name), OrObject]] = "none"
    """What reads all entries of the observation before the heads: none, mlp, simba or module:factory."""
    encoder_options: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments for that factory, such as '{width: 64}'."""
    latent_size: Width = 128
    """Width of the encoders mlp and simba."""
    simba_blocks: Depth = 2
    """Residual blocks of the encoder simba."""
    normalize_observations: bool = False
    """Standardise vector observations by running statistics, which are saved with the policy."""
    memory: Literal["none", "lstm", "gru", "transformer"] = "none"
    """For tasks that one observation does not describe: lstm, gru or transformer."""
    memory_size: Width = 64
    """Width of the memory."""
    memory_layers: Depth | None = None
    """Layers of the memory; by default one, or two of a transformer."""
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
        if self.restarts and not self.workers:
            raise ValueError("restarts replaces failed workers, so it needs --workers.")
        if self.stages and not self._collects:
            raise ValueError("This algorithm steps no training env, so it has no stages.")
        if self.env is None:
            self._check_without_env()
        if self.single_instance:
            self._check_single_instance()
        if self.encoder_options and self.encoder in ENCODERS:
            raise ValueError("encoder_options are for your own network: add --encoder module:factory.")
        if self.memory == "transformer" and (self.memory_size % 4 or self.sequence_length < 2):
            raise ValueError(
                "A transformer needs a memory_size that 4 divides, and a sequence_length above 1."
            )

    def _check_without_env(self) -> None:
        for name in ("env_options", "wrappers", "transforms", "offline_steps"):
            if getattr(self, name, None) not in (None, (), {}):
                raise ValueError(f"{name} needs --env.")
        if self.preprocess != "none" or (self.eval_every and self.eval_env is None):
            raise ValueError(f"{'eval_every' if self.eval_every else 'preprocess'} needs --env.")

    def _check_single_instance(self) -> None:
        if self.workers:
            raise ValueError("With single_instance the env stays in this process. Use --workers 0.")
        differs = self.eval_env_options or len(self.stages) > 1
        if self.eval_every and self.eval_env is None and differs:
            other = "eval_env_options" if self.eval_env_options else "the last stage's options"
            raise ValueError(f"With single_instance, eval_every plays in the training env, not with {other}.")

    @property
    def _collects(self) -> bool:
        """Whether the algorithm steps envs to learn from."""
        return True

    @property
    def _measures(self) -> dict[str, str]:
        """What is tracked: also that which the stages are judged by."""
        costs = {vars(self)["cost_key"]: "sum"} if is_constrained(self) else {}
        return costs | judged_measures(self.stages) | self.track

    @property
    def _env_on(self) -> str:
        """The device that `env_device` stands for."""
        if self.env_device != "auto":
            return self.env_device
        in_torch = str(self.env).startswith("native/") and self.env != "native/Chess"
        return self.device if in_torch and not self.workers else "cpu"


def task_of(config: AgentConfig, kind: type[Task] = Task) -> Task:
    """Without an env, the dataset tells the specs."""
    return kind.of(config, specs=None if config.env else partial(specs_of_dataset, config))


class Agent(Algorithm):
    """A subclass builds `actor_policy` on a trunk, and `behaviour`, which adds any exploration to it."""

    config: AgentConfig
    actor_policy: Policy
    behaviour: nn.Module
    random_steps = 0
    capturable = True
    _task_type: ClassVar[type[Task]] = Task
    _always_observes = False
    """Whether `observe` has work to do even without a normaliser or curiosity."""

    def __init__(self, config: AgentConfig) -> None:
        super().__init__(config)
        self.task = self._make_task()
        if statistics := getattr(self.task, "statistics", None):
            if not config._collects:
                self.task.release()
                instead = "Use normalize_observations instead of Normalize."
                raise RunError(f"This algorithm steps no env for its transforms to learn from. {instead}")
            self.env_statistics = statistics
        self._training_envs = TrainingEnvs()
        self._built: dict[str, Any] = {}
        self._adopt_task()
        self.curiosity = self._make_curiosity()
        self.lagrangian = self._make_lagrangian() if is_constrained(config) else None

    def _make_lagrangian(self) -> Lagrangian:
        shown, key = self.task.specs.state.get("info", {}), vars(self.config)["cost_key"]
        if key not in shown:
            self.task.show_info([*shown, key])
        self._always_observes = True
        return Lagrangian(self.config)

    def _make_task(self) -> Task:
        return task_of(self.config, self._task_type)

    def _adopt_task(self) -> None:
        task = self.task
        task.action_spec = arranged(task.action_spec, self.config.network_version)
        if "action_mask" in task.specs.state:
            require_fitting(task.specs.state["action_mask"], task.action_spec)

    @cached_property
    def _reading(self) -> Reading:
        reading = self._read(self.task.observation_spec)
        require_known([reading])
        return reading

    def _read(self, spec: Spec, **options: Any) -> Reading:
        config = self.config
        keys, hidden = config.observation_keys, getattr(config, "critic_only", ())
        if config.network_version > 1 and (privileged := privileged_entries(spec, keys)):
            if self._has_critic_apart:
                hidden = (*hidden, *privileged)
            else:
                keys = tuple(name for name in spec if name not in privileged)  # type: ignore[attr-defined]
        return Reading(
            spec,
            observation_keys=keys,
            critic_only=hidden,
            encode_as=config.encode_as,
            network_version=config.network_version,
            convolve=config.images != "conv" or any((config.channels, config.kernels, config.strides)),
            action_spec=self.task.action_spec,
            **options,
        )

    @property
    def _has_critic_apart(self) -> bool:
        return hasattr(self.config, "critic_only")

    def _make_curiosity(self) -> Curiosity | None:
        config, spec = self.config, self.task.observation_spec
        if not config.curiosity > 0:
            return None
        return Curiosity(spec, config.curiosity, config.device, self._reading.actor_entries)

    def make_encoder(self) -> Encoder:
        """A new module from any observation to `out_features` numbers, as the config describes it."""
        return self._make_encoder(self._reading.actor_entries)

    def _make_encoder(self, entries: list[Entry]) -> Encoder:
        config = self.config
        names = ("images", "encoder", "encoder_options", "activation", "network_version", *_ENCODER_SIZES)
        options: Any = {name: getattr(config, name) for name in names} | {"entries": entries}
        encoder = Encoder(self.task.observation_spec, normalize=config.normalize_observations, **options)
        self._built |= encoder.sizes
        return encoder

    def make_trunk(self, copies: int = 1) -> Trunk:
        """A new encoder followed by any memory. With several `copies`, each has its own weights."""
        config = self.config
        width = memory_width(config.memory_size, config.memory)
        layers = config.memory_layers or (2 if config.memory == "transformer" else 1)
        self._built["memory_layers"] = layers
        memories: dict[str, Any] = {
            "none": None,
            "lstm": partial(LSTM, hidden=width, layers=layers),
            "gru": partial(GRU, hidden=width, layers=layers),
            "transformer": partial(Transformer, hidden=width, layers=layers, context=config.sequence_length),
        }
        if self._has_critic_apart and self._reading.actor_paths != self._reading.paths:
            encoder, privileged = self.make_encoder(), self._make_encoder(self._reading.entries)
            return Trunk([encoder], memories[config.memory], width, privileged)
        return Trunk([self.make_encoder() for _ in range(copies)], memories[config.memory], width)

    def make_mlp(self, in_features: int, out_features: int, **options: Any) -> MLP:
        """A new `MLP` with the config's `hidden` and `activation`. `options` go to it too."""
        network = MLP(in_features, self.config.hidden, out_features, self.config.activation, **options)
        # Unlike torch's, an ensemble's layers and BatchRenorm do not keep the width that they were given.
        for layer in list(network.layers)[: 2 if options.get("norm") == "batch" else 1]:
            vars(layer)["in_features"] = in_features
        return network

    def _sizes(self) -> dict[str, Any]:
        """The sizes that not every agent has, as they were built; None for those that cannot be changed."""
        sizes: dict[str, Any] = dict.fromkeys(_ENCODER_SIZES)
        for module in self.modules():
            if isinstance(module, Agent):
                sizes |= module._built
        # In a game of turns, a player's last turn waits with its memory until the next one completes it.
        if self.config.memory == "none" or "player" in self.task.specs.state:
            sizes |= dict.fromkeys(["memory_size", "memory_layers"])
        return sizes

    def _memory_layout(self) -> list[int]:
        """What recorded memory must agree on to be of use to these networks."""
        if self.config.memory == "none":
            return []
        # Where there is no trunk, the memory may hold the encoder's features.
        names = ["state_size"] + ["out_features"] * (not any(isinstance(m, Trunk) for m in self.modules()))
        holders = [m for m in self.actor_policy.modules() if hasattr(m, "state_size")]
        return [int(getattr(module, name)) for module in holders for name in names]

    def _refuse_actions(self, needs: str, obstacle: str, instead: str) -> RunError:
        spec = f"{self.task.action_spec!s:.200}"
        return RunError(
            f"This algorithm needs {needs}, but {self.task.name} {obstacle}: {spec}. Try {instead}."
        )

    def reward(self, batch: TensorDict) -> tuple[Tensor, Metrics]:
        """The reward to learn from, with any curiosity bonus and less any weighted cost."""
        reward, metrics = batch.get(("next", "reward")), Metrics()
        if self.lagrangian is not None:
            reward, metrics = self.lagrangian(batch, reward)
        if self.curiosity is None:
            return reward, metrics
        bonus, own = self.curiosity(batch)
        return reward + bonus, metrics | own

    def observe(self, rollout: TensorDict) -> None:
        """Lets the normalisers, and the weight of any cost, see a fresh rollout."""
        if self.lagrangian is not None:
            self.lagrangian.observe(rollout)
        if self.config.normalize_observations or self.curiosity is not None:
            for owner in filter(None, (self.actor_policy, self.curiosity)):
                for module in owner.modules():
                    if isinstance(module, Encoder):
                        module.observe(rollout.get("observation"), rollout.get("mask", None))
                        distributed.broadcast(module.buffers())

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {
            "entries": torch.tensor([*self._entry_names().encode()], dtype=torch.uint8)
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        names = self._entry_names()
        if "entries" in snapshot and (saved := bytes(snapshot["entries"].tolist()).decode()) != names:
            found = f"{self.task.name} and the settings now give {names}"
            raise RunError(f"The run's networks were trained on {saved}, but {found}.")
        super().restore(snapshot)

    def _entry_names(self) -> str:
        """Of what the networks read and write, in their order."""
        parts = [module for module in self.modules() if isinstance(module, Encoder | Actions)]
        return ", ".join(dict.fromkeys(name for part in parts for name in part.names))

    def policy(self) -> nn.Module:
        return copy.deepcopy(self.actor_policy).eval().requires_grad_(False)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        return self._play(self.actor_policy, episodes, seed, [lambda count: self.task.maker(count)()])

    def _play(
        self, policy: nn.Module, episodes: int, seed: int, sides: Sequence[Callable], envs: int = 16
    ) -> list[float]:
        """Shares the episodes out among `sides`, each of which makes a batch of at most `envs` envs."""
        if episodes < 1:
            raise RunError(f"An evaluation needs at least one episode, not {episodes}.")
        parts = []
        limits: dict[str, Any] = {"max_steps": self.config.eval_max_steps, "track": self.config._measures}
        for number, make_env in enumerate(sides[:episodes]):
            share = len(range(number, episodes, len(sides)))
            with self.task.choosing(self.task.evaluation), make_env(min(share, envs)) as env:
                parts.append(evaluate(env, policy, share, seed + number, **limits))
        return Returns(parts)
