"""AlphaZero (Silver et al., 2018): a tree search plays every seat, and its network learns from the search."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field
from pydantic.dataclasses import dataclass
from tensordict import TensorDict
from torch import Tensor, nn

from rl_collectors import EXP3, MCTS, PUCT, UCB1, UCB1Tuned
from rl_envs import Env
from rl_envs.transforms import Opponent, ShowHidden
from rl_objectives.losses import AlphaZeroLoss, Keys
from rl_objectives.nn import init_orthogonal

from ...config.base import Count, Fraction, NonNegative, Positive, Ranges, Real, Size, Width
from ...config.changes import Changeable, Rescored
from ...config.schedules import env_curves
from ...core.algorithm import Metrics, Source
from ...data.searched import SearchedSteps
from ...data.task import Task
from ...errors import RunError
from ...networks.actions import Actions
from ...networks.heads import Actor
from ...networks.policy import Policy
from ...networks.trunk import Trunk
from ..agent import Agent, AgentConfig
from ..online.off_policy import ReplayConfig

SCORES: dict[str, Any] = {"puct": PUCT, "ucb1": UCB1, "ucb1-tuned": UCB1Tuned, "exp3": EXP3}
EVALUATION_ENVS = 256


@dataclass(frozen=True, kw_only=True)
class AlphaZeroConfig(ReplayConfig):
    tunable: ClassVar[Ranges] = {"value_lambda": (0.0, 1.0), "noise": (0.05, 0.5), "temperature": (0.3, 2.0)}

    num_envs: Size = 128
    rollout_steps: Size = 16
    hidden: tuple[Width, ...] = (128, 128)
    lr: Positive = 2e-3
    buffer_size: Count = 50_000
    warmup_steps: Count = 0
    """Steps before learning starts."""
    updates_per_step: Positive = 1 / 32
    simulations: Rescored[Size] = 32
    """Simulations in the search for each move of training."""
    eval_simulations: Rescored[Count | None] = None
    """The same in evaluation, if it differs. With 0 the network plays alone."""
    score: Changeable[Literal["puct", "ucb1", "ucb1-tuned", "exp3"]] = "puct"
    """How the search picks the action to try: puct, ucb1, ucb1-tuned or exp3."""
    exploration: NonNegative | None = None
    """The score's constant, if not its usual one: 1.25, 1.41, 2 and 0.1."""
    value_range: tuple[Real, Real] | None = None
    """The lowest and the highest return. Without it, each node scales by the returns that it has seen."""
    temperature: Annotated[NonNegative, Field(le=1000)] = 1.0
    """Training draws moves by visits ** (1 / temperature); 0 takes the most visited."""
    noise: Fraction = 0.25
    """In training, the share of the root's prior that is Dirichlet noise."""
    noise_alpha: Annotated[Positive, Field(ge=1e-6, le=1e6)] = 1.0
    """Its concentration: about 10 over the usual number of legal moves."""
    value_lambda: Fraction = 0.8
    """Value targets run from the next move's search value (0) to the game's outcome (1)."""
    value_coef: NonNegative = 1.0
    """Weight of the critic's loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("memory", "curiosity", "reward_clip", "preprocess", "transforms", "stages"):
            if getattr(self, name) != getattr(AgentConfig, name):
                raise ValueError(f"alphazero cannot use {name}: its search steps the env's own rules.")
        if env_curves(self):
            raise ValueError("alphazero cannot schedule the env: its search steps a copy of the env's rules.")


class SearchTask(Task):
    """Its envs show their hidden entries, which a search starts from."""

    def check_agents(self) -> None:
        if self.groups:
            raise RunError(f"The agents of {self.name} act at once, but a search takes turns. Try ippo.")

    def rules(self) -> Any:
        return super().maker(1)()

    def maker(self, num_envs: int, seat: int | None = None) -> Callable[[], Env]:
        """With a `seat`, the other player makes random legal moves."""
        return partial(_revealed, super().maker(num_envs), seat)


def _revealed(make: Callable[[], Any], seat: int | None) -> Env:
    env = make()
    if seat is not None:
        env.append(Opponent(player=seat))
    return env.append(ShowHidden(env))


class PolicyAndValue(nn.Module):
    def __init__(self, trunk: Trunk, actor: nn.Module, critic: nn.Module) -> None:
        super().__init__()
        self.encoder, self.actor, self.critic = trunk.encoders[0], actor, critic

    def forward(self, observation: Any) -> tuple[Tensor, Tensor]:
        features = self.encoder(observation)
        return self.actor(features).logits, self.critic(features).squeeze(-1)


class AlphaZero(Agent):
    """`actor_policy` is the network alone, and `player` what is evaluated: by default, it with a search."""

    Config = AlphaZeroConfig
    config: AlphaZeroConfig
    task: SearchTask
    _task_type = SearchTask

    def __init__(self, config: AlphaZeroConfig) -> None:
        super().__init__(config)
        trunk, actions = self.make_trunk(), Actions(self.task.action_spec)

        def head(outputs: int) -> nn.Module:
            # A small last layer starts the search from even priors and values of 0.
            return init_orthogonal(self.make_mlp(trunk.out_features, outputs), last_gain=0.01)

        actor, critic = Actor(actions, head, "exact"), head(1)
        self.network = PolicyAndValue(trunk, actor, critic)
        self.actor_policy = Policy(trunk, actor, actions, "mode")
        exploring = {"temperature": config.temperature, "noise": config.noise}
        self.behaviour = self._search(config.simulations, config.num_envs, **exploring)
        simulations = config.simulations if config.eval_simulations is None else config.eval_simulations
        self.player = self._search(simulations, EVALUATION_ENVS) if simulations else self.actor_policy
        self.loss = AlphaZeroLoss(
            actor, critic, value_coef=config.value_coef, keys=Keys(observation="features")
        )
        self.to(config.device)
        self.optimizer = self.make_optimizer(self.network.parameters())

    def _search(self, simulations: int, num_envs: int, **options: Any) -> MCTS:
        config = self.config
        options |= {
            "gamma": config.gamma,
            "value_range": config.value_range,
            "noise_alpha": config.noise_alpha,
        }
        try:
            score = SCORES[config.score](*([] if config.exploration is None else [config.exploration]))
            with self.task.rules() as rules:
                search = MCTS(rules, self.network, simulations=simulations, score=score, **options)
            search.check_size(num_envs)
        except ValueError as error:
            raise RunError(f"Cannot search {self.task.name} by {config.score}. {error}") from None
        return search

    def source(self) -> Source:
        return SearchedSteps(self)

    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        output = self.loss(batch.copy().set("features", self.network.encoder(batch.get("observation"))))
        yield output.metrics | {"grad_norm": self.optimizer.step(output.loss)}

    def policy(self) -> nn.Module:
        return copy.deepcopy(self.player).eval().requires_grad_(False)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        """In a game, the agent takes each seat for half of the episodes, against random moves."""
        seats = [0, 1] if "player" in self.task.specs.state else [None]
        sides = [lambda count, seat=seat: self.task.maker(count, seat)() for seat in seats]
        return self._play(self.player, episodes, seed, sides, EVALUATION_ENVS)
