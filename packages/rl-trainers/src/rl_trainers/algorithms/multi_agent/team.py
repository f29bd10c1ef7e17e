"""What all multi-agent algorithms share: their settings, their members and their evaluation."""

from functools import cached_property, partial
from typing import Any, ClassVar, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env, Inner, Transform
from rl_envs.columns import Columns, from_tensordict, to_tensordict

from ...core.algorithm import Metrics
from ...data.task import Task
from ...errors import RunError, unknown
from ...networks.reading import Reading, require_known
from ...networks.widths import without
from ...optim import distributed
from ..agent import Agent
from .config import TeamConfig
from .context import Context
from .groups import Groups
from .layout import AgentGroup, Layout, TeamTask
from .turns import Turns


class Member(Agent):
    """Goes before a one-agent algorithm among the base classes, and makes it learn for a group.

    Its critic takes `context` features beyond its own.
    """

    def __init__(self, config: Any, group: AgentGroup, context: int = 0) -> None:
        self.group, self.context = group, context
        super().__init__(config)

    def _make_task(self) -> Task:
        return cast(Task, self.group)

    def _adopt_task(self) -> None:
        """The team has done so."""

    @cached_property
    def _reading(self) -> Reading:
        return self._read(self.task.observation_spec, root=("own",))

    def _refuse_actions(self, needs: str, obstacle: str, instead: str) -> RunError:
        return super()._refuse_actions(needs, obstacle, "ippo or mappo")

    def for_others(self, features: Tensor) -> Tensor:
        """A critic's features without the agent's id, which its place in a context tells the others."""
        if (ids := self._ids()) is None:
            return features
        return torch.cat((features[..., : ids.start], features[..., ids.stop :]), -1)

    def width_for_others(self, width: int) -> int:
        return width if self._ids() is None else without(width, ("id",))

    def _ids(self) -> slice | None:
        trunk: Any = self.trunk
        return trunk.critic_encoder.columns(("id",)) if self.config.network_version > 1 else None

    def shown_widths(self) -> tuple[int, int]:
        """Of the features and of the action that the other agents' critics see."""
        raise NotImplementedError


class Team(Agent):
    """A subclass names the algorithm that its members run, and writes `source` and `update`."""

    config: Any
    layout: Layout
    member_type: ClassVar[type[Member]]
    _task_type = TeamTask
    _members_make: ClassVar[tuple[str, ...]] = ("encoder", "trunk", "mlp", "critic", "loss", "optimizer")
    members: Any
    """A `Member` for each group."""

    def __init__(self, config: TeamConfig, *, centralized: bool = False) -> None:
        super().__init__(config)
        for name in (f"make_{part}" for part in self._members_make):
            if getattr(type(self), name, None) is not getattr(Agent, name, None):
                advice = "Override it in a subclass of the algorithm's member_type, and set that."
                raise RunError(f"{type(self).__name__} overrides {name}, which only members call. {advice}")
        self.layout = (Groups if self.task.groups else Turns)(self.task, config)
        groups = self.layout.groups
        if isinstance(self.layout, Turns) and distributed.world_size() > 1:
            raise RunError("Turn-based play takes one learner process: several would get unequal batches.")
        self._eval_sides = self._choose_sides()
        self.context = self.make_context() if centralized else None
        members = [self.make_member(group, 0) for group in groups]
        if self.context is not None:
            # A critic's width depends on all members' networks, so they are built again once those are known.
            widths = self.context.widths([member.shown_widths() for member in members])
            members = list(map(self.make_member, groups, widths))
        self.members = nn.ModuleList(members)
        require_known([member._reading for member in members])
        for member in members:
            member._update_counter = self._update_counter
        self.capturable = not isinstance(self.layout, Turns)
        self.actor_policy = cast(Any, self.layout.policy([member.actor_policy for member in members]))
        self.behaviour = self.layout.policy([member.behaviour for member in members])
        self.random_steps = members[0].random_steps

    def _make_curiosity(self) -> None:
        """Each member has its own."""

    def make_member(self, group: AgentGroup, context: int) -> Member:
        return self.member_type(self.config, group, context)

    def make_context(self) -> Context:
        if isinstance(self.layout, Turns):
            raise RunError(
                f"In {self.task.name} players take turns, so there is no joint step to centralise. "
                "Try ippo, idqn or iddpg, or --centralized false."
            )
        normalize, version = self.config.normalize_observations, self.config.network_version
        return Context(self.task, self.layout.groups, normalize=normalize, version=version).to(
            self.config.device
        )

    def rewarded(self, view: TensorDict) -> tuple[TensorDict, Metrics]:
        """A member's view with the team's `reward`. The member then adds its own curiosity."""
        reward, metrics = self.reward(with_mask(view, taken_part(view)))
        return view.copy().set(("next", "reward"), reward), metrics

    def update_targets(self) -> None:
        for member in self.members:
            member.update_targets()

    def named(self, member: Member, metrics: Metrics) -> Metrics:
        """A member's metrics, under its group's name if there are several."""
        if len(self.members) == 1:
            return metrics
        return {f"{member.group.name}/{name}": value for name, value in metrics.items()}

    def observe(self, rollout: TensorDict) -> None:
        if self.config.normalize_observations or self.config.curiosity:
            for member in self.members:
                member.observe(self.layout.seen(member.group, rollout))
        if self.context is not None and self.config.normalize_observations:
            self.context.observe(rollout)

    def schedule(self, steps: int) -> None:
        super().schedule(steps)
        for member in self.members:
            member.schedule(steps)

    def evaluate(self, episodes: int, seed: int) -> list[float]:
        def against_random(side: str, count: int) -> Env:
            return self.task.maker(count)().append(_AgainstRandom(self.layout, side))

        sides = [partial(against_random, side) for side in self._eval_sides]
        return (
            self._play(self.actor_policy, episodes, seed, sides)
            if sides
            else super().evaluate(episodes, seed)
        )

    def _choose_sides(self) -> list[str]:
        """Those that are evaluated against random others; none if all play together."""
        sides = self.layout.sides
        choices = {side: [side] for side in sides} | {"all": [], "each": sides}
        side = self.config.eval_side or ("all" if self.task.groups else "each")
        if side not in choices:
            raise unknown("eval_side", side, choices, f"The choices are {', '.join(choices)}.")
        return choices[side]


def taken_part(view: TensorDict) -> Tensor | None:
    """The steps of a view to learn from, or None if that is all of them."""
    mask, present = view.get("mask", None), view.get("present", None)
    if present is None:
        return mask
    return present if mask is None else mask & present


def with_mask(steps: TensorDict, mask: Tensor | None) -> TensorDict:
    return steps if mask is None else steps.copy().set("mask", mask)


class _AgainstRandom(Transform):
    """All but one side take random legal actions, and the reward is that side's."""

    def __init__(self, layout: Layout, side: str) -> None:
        super().__init__()
        self._layout, self._side = layout, side

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        mask = to_tensordict(inputs, rows.shape).get("action_mask", None)
        random = inner.specs.action.rand(rows.shape, generator=inner.env.generator, mask=mask)
        action = self._layout.act_as(self._side, inputs, inputs["action"], from_tensordict(random))
        data = inner.step({**inputs, "action": action}, rows)
        return {**data, "reward": self._layout.rewards(data["agent_reward"])[self._side]}
