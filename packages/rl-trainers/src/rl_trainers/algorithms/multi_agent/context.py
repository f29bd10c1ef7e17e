"""What a centralised critic knows beyond its own agent: the other agents, or the env's global state."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ...capture.varying import active
from ...data.task import Task
from ...errors import RunError
from ...networks.encoder import Encoder
from ...networks.reading import Reading
from ...optim import distributed
from .groups import fold, unfold
from .layout import AgentGroup

STATE = "global_state"
_MOST_RECORDED = 2**21


class Context(nn.Module):
    """Each agent shows the others whether it is present, its action if given, and its features.

    Where the env has a global state, that takes the place of the features. No gradient flows through here.
    """

    def __init__(self, task: Task, groups: list[AgentGroup], *, normalize: bool, version: int = 2) -> None:
        super().__init__()
        self._sizes = [group.size for group in groups]
        spec = task.specs.state.get(STATE)
        self.encoder = None
        if spec is not None:
            entries = Reading(spec, network_version=version, plain=True).entries
            self.encoder = Encoder(spec, normalize=normalize, images="conv", entries=entries)
        if any(True for _ in self.parameters()):
            raise RunError(f"The {STATE} of {task.name} holds an image. Make the env without it.")

    def widths(self, shown: Sequence[tuple[int, int]]) -> list[int]:
        """Of each group's context, given those of its features and its action."""
        own = [1 + action + (0 if self.encoder else features) for features, action in shown]
        total = sum(width * size for width, size in zip(own, self._sizes, strict=True))
        return [total - width + (self.encoder.out_features if self.encoder else 0) for width in own]

    @torch.no_grad()
    def forward(
        self,
        steps: TensorDict,
        present: Sequence[Tensor],
        features: Sequence[Tensor],
        actions: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """`steps` are the team's, or their `next`. The rest has an entry for each group's view."""
        shown = [*([] if self.encoder else [features]), *([] if actions is None else [actions])]
        blocks = []
        for size, here, *parts in zip(self._sizes, present, *shown, strict=True):
            here = here.unsqueeze(-1)
            block = torch.where(here, torch.cat((*parts, here.float()), -1), 0.0)
            blocks.append(unfold(block, size, steps.ndim))
        contexts = _others(blocks)
        if active.recorder is not None and sum(own.numel() for own in contexts) > _MOST_RECORDED:
            active.recorder.refuse("its critics' inputs are so large that a recording would only take memory")
        if self.encoder:
            state = self.encoder(steps.get(STATE)).unsqueeze(-2)
            contexts = [torch.cat((own, state.expand(*own.shape[:-1], -1)), -1) for own in contexts]
        return [fold(own, steps.ndim) for own in contexts]

    def observe(self, rollout: TensorDict) -> None:
        if self.encoder:
            self.encoder.observe(rollout.get(STATE))
            distributed.broadcast(self.encoder.buffers())


def _others(blocks: list[Tensor]) -> list[Tensor]:
    """For each agent of each `[..., agents, width]`, all other agents' rows, starting with the next one's.

    In this order a critic that agents share finds the same layout from each one's point of view.
    """
    joint = torch.cat([block.flatten(-2) for block in blocks], -1)
    twice, start, contexts = torch.cat((joint, joint), -1), 0, []
    for block in blocks:
        agents, width = block.shape[-2:]
        windows = twice[..., start + width :].unfold(-1, joint.shape[-1] - width, width)
        contexts.append(windows[..., :agents, :])
        start += agents * width
    return contexts
