"""An encoder with optional memory: all that stands between an observation and the heads."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.nn import MLP, Memory

from .encoder import Encoder
from .widths import Joined

MakeMemory = Callable[[int], Memory]

HEADS = 4


def memory_width(size: int, kind: str) -> int:
    """A transformer's width is that of its heads side by side."""
    return HEADS * Joined(size // HEADS) if kind == "transformer" else Joined(size)


class Trunk(nn.Module):
    """Gives a list of features: one entry that actor and critic share, or the actor's and the critic's.

    The state of all memories is one flat entry, `memory`, which rollouts record before and after each step.
    A `privileged` encoder reads more than the actor may, and gives the critic's features. Acting never calls
    it, so it has no memory: the critic sees what the actor remembers, without training that.
    """

    def __init__(
        self,
        encoders: list[Encoder],
        make_memory: MakeMemory | None,
        memory_size: int,
        privileged: Encoder | None = None,
    ) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)
        width = encoders[0].out_features
        memories = [_Recall(width, memory_size, make_memory) for _ in encoders] if make_memory else []
        self.memories = nn.ModuleList(memories)
        self.out_features: int = memories[0].out_features if memories else width
        self.state_size = sum(recall.memory.state_size for recall in memories)
        self.privileged, self.critic_features = privileged, self.out_features
        self._remembered = memories[0].memory.out_features if memories else 0
        if privileged is not None:
            self.critic_features = Joined(privileged.out_features, self._remembered)

    @property
    def critic_encoder(self) -> Any:
        """The one that reads all that a critic may see."""
        return self.privileged or self.encoders[0]

    def forward(self, steps: TensorDict) -> list[Tensor]:
        """With memory, `steps` is `[batch, time]`, and only its first step's recorded state is used."""
        features = self._features(steps)
        if self.privileged is None:
            return features
        seen = self.privileged(steps.get("observation"))
        if self._remembered:
            seen = torch.cat((seen, features[0].detach()[..., -self._remembered :]), -1)
        return [features[0], seen]

    def _features(self, steps: TensorDict) -> list[Tensor]:
        if not self.state_size:
            return self._encode(steps.get("observation"))
        # What is recorded under "next" has no `is_init`, since a successor never starts an episode.
        is_init = steps.get("is_init", None)
        if is_init is None:
            is_init = torch.zeros(steps.shape, dtype=torch.bool, device=steps.get("memory").device)
        return self._recall(self._encode(steps.get("observation")), steps.get("memory")[:, 0], is_init)[0]

    def act(self, state: TensorDict) -> Tensor:
        """The actor's features for one step `[env]`. Writes the memory before and after it into `state`."""
        observation = state.get("observation")
        if not self.state_size:
            return self.encoders[0](observation)
        encoded = [features.unsqueeze(1) for features in self._encode(observation)]
        if "memory" not in state:
            state.set("memory", encoded[0].new_zeros(len(state), self.state_size))
        features, memory = self._recall(encoded, state.get("memory"), state.get("is_init").unsqueeze(1))
        state.set(("next", "memory"), memory)
        return features[0].squeeze(1)

    def _encode(self, observation: Any) -> list[Tensor]:
        return [encoder(observation) for encoder in self.encoders]

    def _recall(self, encoded: list[Tensor], state: Tensor, is_init: Tensor) -> tuple[list[Tensor], Tensor]:
        parts = zip(self.memories, encoded, state.chunk(len(encoded), -1), strict=True)
        features, states = zip(*(recall(x, before, is_init) for recall, x, before in parts), strict=True)
        return list(features), torch.cat(states, -1)


class _Recall(nn.Module):
    """The heads see the present step beside what is remembered, so memory never hides the observation."""

    def __init__(self, in_features: int, width: int, make_memory: MakeMemory) -> None:
        super().__init__()
        self.embed = MLP(in_features, [width])
        self.memory = make_memory(width)
        self.out_features = in_features + self.memory.out_features

    def forward(self, x: Tensor, state: Tensor, is_init: Tensor) -> tuple[Tensor, Tensor]:
        remembered, state = self.memory(self.embed(x), state, is_init)
        return torch.cat((x, remembered), -1), state
