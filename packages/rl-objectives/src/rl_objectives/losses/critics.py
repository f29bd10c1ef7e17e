"""The mechanism shared by all losses that train an actor through an ensemble of action critics."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..nn import Target
from .base import ActorCriticLoss, LossOutput, policy, require_gamma
from .keyed import plain
from .steps import Steps, constant, map_tensors

Critic = nn.Module | Sequence[nn.Module]


class _Members(nn.ModuleList):
    """Separate critics as one ensemble."""

    def forward(self, *inputs: Any) -> Tensor:
        return torch.stack([member(*inputs) for member in self])


def _call_frozen(module: nn.Module, *inputs: Any) -> Tensor:
    """Calls `module` so that gradients reach its inputs but not its parameters."""
    if torch.compiler.is_compiling():
        constants = {name: parameter.detach() for name, parameter in module.named_parameters()}
        return torch.func.functional_call(module, constants, inputs)
    # Several times cheaper than functional_call, but not traceable.
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
    try:
        for parameter in trained:
            parameter.requires_grad = False
        return module(*inputs)
    finally:
        for parameter in trained:
            parameter.requires_grad = True


class ActionCriticLoss(ActorCriticLoss):
    """Every critic is regressed on one target, which is discounted by `gamma`.

    `critic(observation, action)` returns `[ensemble, *batch]`. One plain critic, or a list of them, works
    too. The priority is the critics' mean absolute TD error.
    """

    _per_step: str | None = None  # the name of the critic's last dimension, if it gives more than one number
    _has_target = True

    def __init__(self, actor: nn.Module, critic: Critic, *, gamma: float = 0.99, **options: Any) -> None:
        super().__init__(**options)
        self.actor, self.gamma = actor, require_gamma(gamma)
        self.critic = _Members(map(plain, critic)) if isinstance(critic, Sequence | nn.ModuleList) else critic
        if self._has_target:
            self.target_critic = Target(self.critic)

    @torch.no_grad()
    def next_action(self, batch: TensorDictBase) -> Any:
        """An action at the next observation, drawn as for the target. Other agents' critics need it."""
        return self._next_action(Steps(batch, self.keys))

    def _next_action(self, steps: Steps) -> Any:
        return policy(self.actor, steps, following=True).sample()

    def _ensemble(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """A critic's output as `[ensemble, *batch]`, with a further dimension if `_per_step` names one."""
        needed = (*shape, values.shape[-1]) if self._per_step else tuple(shape)
        if values.shape[1:] == needed:
            return values
        if values.shape[1:] == (*needed, 1):
            return values.squeeze(-1)
        if values.shape == needed or values.shape == (*needed, 1):
            return values.reshape(1, *needed)
        names = ", ".join(["ensemble", *map(str, shape), *([self._per_step] if self._per_step else [])])
        raise ValueError(f"The critic's output has shape {list(values.shape)}, but needs [{names}].")

    def _q_values(self, steps: Steps, action: Any) -> Tensor:
        """The critics' values of the actor's `action`. Only the action gets a gradient."""
        observation = map_tensors(constant, steps.critic_observation())
        return self._ensemble(_call_frozen(self.critic, observation, action), steps.shape)

    def _target_values(self, steps: Steps, *action: Any) -> Tensor:
        return self._ensemble(
            self.target_critic(steps.critic_observation(following=True), *action), steps.shape
        )

    def _next_value(self, steps: Steps) -> Tensor:
        raise NotImplementedError

    def _taken_values(self, steps: Steps, critic: nn.Module) -> Tensor:
        """`critic`'s values of the batch's own actions."""
        if self._per_step != "actions":
            return self._ensemble(critic(steps.critic_observation(), steps.action()), steps.shape)
        values = self._ensemble(critic(steps.critic_observation()), steps.shape)
        index = steps.chosen(values.shape[-1]).expand(values.shape[:-1]).unsqueeze(-1)
        return values.gather(-1, index).squeeze(-1)

    def _critic_output(self, steps: Steps, values: Tensor, target: Tensor) -> LossOutput:
        error = values - target
        loss, priority = error.square().mean(0), error.detach().abs().mean(0)
        return self._output(steps, "critic_loss", loss, priority, q=values.detach()[0])

    def _critic_term(self, steps: Steps) -> LossOutput:
        with torch.no_grad():
            target = steps.backup(self._next_value(steps), self.gamma)
        return self._critic_output(steps, self._taken_values(steps, self.critic), target)
