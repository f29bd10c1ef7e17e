"""Q-learning of a team's value, which a mixer forms from the values of its agents: VDN and QMIX."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from ..functional import greedy
from ..nn import Target
from ..shapes import align, per_step
from .base import LossOutput
from .q_learning import DQNLoss
from .steps import Key, Steps, map_tensors


class MixedQLoss(DQNLoss):
    """Q-learning of a team's value, which a `mixer` forms from its agents' values: VDN and QMIX.

    `networks` maps each group to a network that gives `[*batch, agents, actions]`. Observations, actions,
    action masks and `present` have an entry for each group. The reward and the flags are the team's.

    `mixer(values, state)` gets all agents' values, with 0 for those that are absent. Its state is the entry
    that `state` names, or else the agents' observations side by side. The successors of `present` and `state`
    are under "next".
    """

    def __init__(
        self,
        networks: Mapping[str, nn.Module],
        mixer: nn.Module,
        *,
        state: Key | None = None,
        present: Key = "present",
        **options: Any,
    ) -> None:
        super().__init__(nn.ModuleList(networks.values()), **options)
        self.groups, self._state_key, self._present_key = list(networks), state, present
        self.mixer, self.target_mixer = mixer, Target(mixer)

    def forward(self, batch: TensorDictBase) -> LossOutput:
        steps = Steps(batch, self.keys)
        present = self._present(steps, self._present_key)
        observations, actions = self._own(steps.observation(), present), self._own(steps.action(), present)
        outputs = self._outputs(steps, self.network, observations)
        chosen = [self._index(action, output) for action, output in zip(actions, outputs, strict=True)]
        state = self._state(steps, self._state_key, observations)
        taken = self._mix(self.mixer, outputs, chosen, present, state)
        with torch.no_grad():
            following = self._next_value(steps)
        loss, priority = self._compare(steps, per_step("The mixer's output", taken, steps.shape), following)
        return self._output(steps, "q_loss", loss, priority, q=taken.detach())

    def _next_value(self, steps: Steps) -> Tensor:
        """The mixer rises with each value, so the team's best action is each agent's own best."""
        present = self._present(steps, ("next", self._present_key))
        lagging = self._own(steps.critic_observation(following=True), present)
        judges = scores = self._outputs(steps, self.target_network.module, lagging)
        if self.double_q:
            judges = self._outputs(steps, self.network, self._own(steps.observation(following=True), present))
        masks = steps.action_mask(following=True)
        best = [
            greedy(judge, None if masks is None else masks.get(group, None))
            for group, judge in zip(self.groups, judges, strict=True)
        ]
        state = self._state(steps, self._state_key and ("next", self._state_key), lagging)
        return self._mix(self.target_mixer, scores, best, present, state)

    def _present(self, steps: Steps, key: Any) -> list[Tensor | None]:
        flags = steps.batch.get(key, None)
        return [None if flags is None else flags[group] for group in self.groups]

    def _own(self, entry: Any, present: list[Tensor | None]) -> list[Any]:
        """Each group's part of `entry`, with zeros in place of whatever absent agents hold."""
        return [_masked(entry[group], here) for group, here in zip(self.groups, present, strict=True)]

    def _outputs(self, steps: Steps, networks: Any, observations: list[Any]) -> list[Tensor]:
        outputs = [network(own) for network, own in zip(networks, observations, strict=True)]
        for group, output in zip(self.groups, outputs, strict=True):
            if output.shape[:-2] != steps.shape:
                needed = ", ".join([*map(str, steps.shape), "agents", "actions"])
                raise ValueError(
                    f"The network of {group!r} gives {list(output.shape)}, but needs [{needed}]."
                )
        return outputs

    def _index(self, action: Tensor, output: Tensor) -> Tensor:
        if action.shape == output.shape:
            return action.max(-1).indices
        return per_step(self.keys.action, action, output.shape[:-1]).long()

    def _state(self, steps: Steps, key: Any, observations: list[Any]) -> Tensor:
        if key is not None:
            return _masked(steps.batch[key], steps.mask)
        parts = [
            part
            for own in observations
            for part in ([own] if isinstance(own, Tensor) else own.values(True, True, sort=True))
        ]
        return torch.cat([part.flatten(len(steps.shape)) for part in parts], -1)

    def _mix(
        self,
        mixer: nn.Module,
        outputs: list[Tensor],
        actions: list[Tensor],
        present: list[Any],
        state: Tensor,
    ) -> Tensor:
        groups = zip(outputs, actions, present, strict=True)
        values = torch.cat([_masked(self._pick(output, action), here) for output, action, here in groups], -1)
        return mixer(values, state.to(values.dtype))


def _masked(tree: Any, keep: Tensor | None) -> Any:
    if keep is None:
        return tree
    return map_tensors(lambda value: torch.where(align(keep, value), value, False), tree)
