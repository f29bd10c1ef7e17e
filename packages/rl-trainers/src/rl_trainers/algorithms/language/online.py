"""Algorithms that learn from the model's own episodes on a task."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import field, fields
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor

from rl_llm.engines import Sampling
from rl_llm.tasks import KLController, TaskConfig

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Size
from ...config.changes import Changeable, Rescored
from ...config.objects import OrObject, OrObjects, TupleOfObjects
from ...core.algorithm import Metrics
from .batches import totals
from .config import LanguageConfig
from .generation import Generation
from .learner import LanguageAlgorithm
from .playing import Player


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(TaskConfig, LanguageConfig):
    tunable: ClassVar[Ranges] = {"temperature": (0.6, 1.3)}

    task: Rescored[Annotated[str, OrObject]] = field()
    environment: Rescored[Annotated[str | None, OrObject]] = None
    reward: Rescored[Annotated[str | tuple[str, ...] | None, OrObjects]] = None
    reward_weights: Rescored[tuple[float, ...] | None] = None
    reward_options: Rescored[dict[str, Any]] = field(default_factory=dict)
    tool_options: Rescored[dict[str, dict[str, Any]]] = field(default_factory=dict)
    max_turns: Rescored[int] = 8
    concurrency: Changeable[int] = 64
    held_out_file: Rescored[Annotated[str | None, OrObject]] = None
    tools: Rescored[Annotated[tuple[str, ...], TupleOfObjects]] = ()
    tool_format: str = "auto"
    overlap_turns: Changeable[bool] = True
    """Generate for episodes that are ready while others wait for tools. If off, envs run one at a time."""
    batch_size: Size = 8
    samples: Changeable[Size] = 8
    """Episodes of each prompt."""
    max_new_tokens: Rescored[Size] = 256
    """The most tokens in one reply."""
    temperature: Positive = 1.0
    """Of sampling, and of the log-probabilities that are trained."""
    top_k: Changeable[Size | None] = None
    """Sample among this many likeliest tokens."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    min_p: Fraction = 0.0
    """Leave out tokens whose probability is below this share of the likeliest one's."""
    repetition_penalty: Rescored[Positive] = 1.0
    """Above 1, tokens that are in the prompt or the reply already become less likely."""
    min_new_tokens: Rescored[Count] = 0
    """The fewest tokens in a reply, before its stop token."""
    stop_strings: Rescored[tuple[str, ...]] = ()
    """Texts that end a reply, and are part of it. Give a line break in a list: '["\\n"]'."""
    log_completions: Changeable[Count] = 16
    """Episodes of each logged step that go to completions.jsonl and the loggers' tables."""
    eval_temperature: Rescored[NonNegative] = 0.0
    """Of evaluation; 0 is greedy."""
    drop_truncated: Changeable[bool] = False
    """Leave out episodes that were cut off, as if they had no reward."""
    engine: Changeable[Literal["transformers", "vllm"]] = "transformers"
    """What generates the replies."""
    engine_options: Changeable[dict[str, Any]] = field(default_factory=dict)
    """Arguments of vllm.LLM; or batch_size for transformers, and device if it has its own copy."""
    max_staleness: Changeable[Count] = 0
    """Above 0, the next batch is generated during the update, with weights at most this many steps old."""
    replicas: Changeable[Count] = 0
    """Copies of the engine on the Ray cluster at RAY_ADDRESS; 0 runs it in this process."""
    replica_options: Changeable[dict[str, Any]] = field(default_factory=dict)
    """Ray's options for each replica, such as '{num_cpus: 4}'."""
    servers: Changeable[tuple[str, ...]] = ()
    """Addresses of vLLM servers that are running, to generate with: http://127.0.0.1:8000."""
    weights_folder: Changeable[str | None] = None
    """A folder that all machines see, through which servers get weights, and replicas without a broadcast."""
    send_adapter: Changeable[bool] = True
    """With LoRA, vLLM gets only the adapter if it can run that. If off, it gets merged weights."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.servers and self.replicas:
            raise ValueError("servers and replicas are two places to generate in. Give one.")
        if self.servers:
            object.__setattr__(self, "engine", "vllm")
        self.sampling()  # which checks its values

    def sampling(self) -> Sampling:
        names = (
            "temperature",
            "top_k",
            "top_p",
            "min_p",
            "repetition_penalty",
            "min_new_tokens",
            "stop_strings",
        )
        return Sampling(self.max_new_tokens, **{name: getattr(self, name) for name in names})

    @property
    def shares_model(self) -> bool:
        """Whether the engine runs the learner's own model, and so needs no weights sent."""
        return self.engine == "transformers" and not self.replicas and not self.max_staleness

    @property
    def generates(self) -> bool:
        return True

    @property
    def sleeps(self) -> bool:
        """Whether vLLM shares the learner's GPU, and is not needed during an update."""
        elsewhere = self.replicas or self.servers or self.device == "cpu"
        return self.engine == "vllm" and not (elsewhere or self.max_staleness)


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(GenerationConfig):
    epochs: Changeable[Size] = 1
    """Passes over each batch."""
    minibatches: Changeable[Size] = 1
    """Gradient steps in each pass; at most one is taken for each episode."""


class Online(LanguageAlgorithm):
    config: OnlineConfig

    def __init__(self, config: OnlineConfig) -> None:
        super().__init__(config)
        self.player = Player(self, [each.name for each in fields(TaskConfig)], config.sampling())
        self.check_images()
        self.completions: list[dict[str, Any]] = []
        """Some episodes of the last batch as rows of a table, for the run folder and the loggers."""
        self.reported: dict[str, float] = {}
        """Metrics of the last batch that only its source knows, such as the mean of each reward."""

    @property
    def temperature(self) -> float:
        return self.config.temperature

    def source(self) -> Generation:
        return Generation(self)

    @abstractmethod
    def prepare(self, episodes: TensorDict) -> TensorDict:
        """`[prompt, sample]` episodes as flat rows, with all that is fixed before the first gradient step."""

    @abstractmethod
    def learn(self, rows: TensorDict) -> Metrics:
        """One gradient step on some of those rows."""

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        config, episodes = self.config, batch.clone()
        if config.drop_truncated:
            episodes["rewarded"] &= ~episodes["truncated"]
        episodes["mask"] &= episodes["rewarded"].unsqueeze(-1)
        rows = self.prepare(episodes)
        facts = {name: batch[name] for name in ("truncated", "staleness")}
        facts |= {"missing_rewards": ~batch["rewarded"], "trained_share": rows["mask"].any(-1)}
        sums = totals({name: each.sum() for name, each in facts.items()})
        means = {
            name: torch.tensor(each / (config.batch_size * config.samples)) for name, each in sums.items()
        }
        means |= {name: torch.tensor(value) for name, value in self.reported.items()}
        groups = torch.arange(len(rows)).view(batch.shape)
        steps = min(config.minibatches, config.batch_size * config.samples)
        for _ in range(config.epochs):
            # Whole groups stay together where they can, so that they share their prompt.
            for chosen in groups[torch.randperm(len(groups))].flatten().tensor_split(steps):
                yield self.learn(rows[chosen]) | means

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        return self.player.evaluate(self.model, episodes, seed, self.config.eval_temperature)


def engine_gap(log_probs: Tensor, rows: TensorDict, tokens: float) -> Metrics:
    """These rows' share of the mean distance between the learner's log-probabilities and the engine's."""
    return {"log_prob_gap": (log_probs.detach() - rows["log_prob"])[rows["mask"]].abs().sum() / tokens}


@dataclass(frozen=True, kw_only=True)
class PolicyGradientConfig(OnlineConfig):
    kl_coef: NonNegative = 0.0
    """The weight of the KL divergence from the model as it was loaded."""
    kl_target: Positive | None = None
    """The KL for each token that kl_coef adapts to reach; by default kl_coef is fixed."""
    kl_horizon: Changeable[Size] = 10_000
    """Episodes over which kl_coef changes by up to a fifth."""
    max_correction: Positive = 2.0
    """The cap on the weight that corrects a token for the gap between engine and learner."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.kl_target is not None and not self.kl_coef:
            raise ValueError("kl_target needs a kl_coef above 0 to start from.")


class PolicyGradient(Online):
    """An online algorithm with a KL penalty."""

    config: PolicyGradientConfig

    def __init__(self, config: PolicyGradientConfig) -> None:
        super().__init__(config)
        self.kl = KLController(config.kl_coef, config.kl_target, config.kl_horizon)
        self._kl_start = float(config.kl_coef)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        divergences = []
        for metrics in super().update(batch):
            if "kl" in metrics:
                divergences.append(metrics["kl"].item())
                metrics["kl_coef"] = torch.tensor(self.kl.coef)
            yield metrics
        if divergences:
            self.kl.update(sum(divergences) / len(divergences), self.config.batch_size * self.config.samples)

    def snapshot(self) -> dict[str, Any]:
        return super().snapshot() | {"kl": self.kl.state_dict(), "kl_start": self._kl_start}

    def restore(self, snapshot: dict[str, Any]) -> None:
        super().restore(snapshot)
        # An adapted weight goes on, unless the run was given another to start from.
        if self.config.kl_target is not None and snapshot.get("kl_start") in (None, self._kl_start):
            self.kl.load_state_dict(snapshot["kl"])
