"""The networks of a latent world model (Hafner et al., 2023)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ..functional import uniform_mix
from .composite import masked
from .mlp import MLP


class RSSM(nn.Module):
    """A recurrent state-space model. A latent is its `memory`, followed by `groups` one-hot vectors.

    The memory sums up all before a step, and is zeros at the start of an episode. The one-hot vectors are
    drawn from the posterior, which also sees the step's embedded observation, or from the prior, which does
    not. Actions are numbers in [-1, 1] and one-hot codes: a tensor, or a dict of such tensors.

    Args:
        embedding_features: The width of an embedded observation.
        action_features: The width of an action, over all its parts.
        memory: The width of the memory.
        classes: The length of each one-hot vector.
        unimix: The share of each distribution's mass that is spread evenly.
    """

    def __init__(
        self,
        embedding_features: int,
        action_features: int,
        memory: int = 256,
        groups: int = 16,
        classes: int = 16,
        *,
        unimix: float = 0.01,
    ) -> None:
        super().__init__()
        if min(memory, groups, classes - 1) < 1 or not 0 < unimix < 1:
            raise ValueError(
                f"Found memory={memory}, groups={groups}, classes={classes} and unimix={unimix}, "
                "but need at least 1, 1 and 2, and 0 < unimix < 1."
            )
        self.state_size, self.out_features = memory, memory + groups * classes
        self.action_features, self.unimix, self._grid = action_features, unimix, (groups, classes)
        network = partial(MLP, hidden=[memory], activation="silu", norm="layer")
        self.inputs = network(groups * classes + action_features)
        self.gates = nn.Sequential(nn.Linear(2 * memory, 3 * memory, bias=False), nn.LayerNorm(3 * memory))
        self.prior_logits = network(memory, out_features=groups * classes)
        self.posterior_logits = network(memory + embedding_features, out_features=groups * classes)

    def advance(self, latent: Tensor, action: Any) -> Tensor:
        """The memory of the next step, after `action` is taken at `latent`."""
        if not isinstance(action, Tensor):
            action = torch.cat([action[name] for name in sorted(action.keys())], -1)
        if action.shape != (*latent.shape[:-1], self.action_features):
            needed = [*latent.shape[:-1], self.action_features]
            raise ValueError(f"action has shape {list(action.shape)}, but this model needs {needed}.")
        memory, codes = latent[..., : self.state_size], latent[..., self.state_size :]
        # Scaled so that an action weighs as much as all the one-hot vectors together.
        inputs = self.inputs(codes, action.to(latent.dtype).clamp(-1, 1) * self._grid[0] ** 0.5)
        reset, candidate, update = self.gates(torch.cat((memory, inputs), -1)).chunk(3, -1)
        # The offset makes a new network keep most of what it remembers.
        return torch.lerp(memory, (reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())

    def prior(self, memory: Tensor) -> Tensor:
        """Probabilities `[..., groups, classes]`, predicted from `memory` alone."""
        return uniform_mix(self.prior_logits(memory).unflatten(-1, self._grid), self.unimix)

    def posterior(self, memory: Tensor, embedding: Tensor) -> Tensor:
        """Probabilities `[..., groups, classes]`, given `memory` and the `embedding` of the observation."""
        return uniform_mix(self.posterior_logits(memory, embedding).unflatten(-1, self._grid), self.unimix)

    def latent(self, memory: Tensor, probs: Tensor, *, sample: bool = True) -> Tensor:
        """Joins `memory` and a draw from `probs`, or their mode. Gradients pass straight to `probs`."""
        fixed = probs.detach()
        if sample:
            # One random number for each group costs a fraction of Gumbel noise for each class.
            index = (fixed[..., :-1].cumsum(-1) < torch.rand_like(fixed[..., :1])).sum(-1, keepdim=True)
        else:
            index = fixed.argmax(-1, keepdim=True)
        codes = torch.zeros_like(fixed).scatter_(-1, index, 1.0)
        if probs.requires_grad:
            codes = codes + (probs - fixed)
        return torch.cat((memory, codes.flatten(-2)), -1)

    def imagine(self, latent: Tensor, action: Any) -> Tensor:
        """A draw of the next latent, without an observation."""
        memory = self.advance(latent, action)
        return self.latent(memory, self.prior(memory))

    def forward(self, embedding: Tensor, action: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Follows `[batch, time + 1]` embeddings and the `[batch, time]` actions between them.

        Returns the latent, the posterior and the prior for each embedding. The memory starts as zeros.
        """
        latents: list[Tensor] = []
        posteriors = []
        memory = embedding.new_zeros(len(embedding), self.state_size)
        for time, seen in enumerate(embedding.unbind(1)):
            if time:
                memory = self.advance(latents[-1], action[:, time - 1])
            posteriors.append(self.posterior(memory, seen))
            latents.append(self.latent(memory, posteriors[-1]))
        latent = torch.stack(latents, 1)
        return latent, torch.stack(posteriors, 1), self.prior(latent[..., : self.state_size])


class WorldModel(nn.Module):
    """An `RSSM` with the networks round it.

    Args:
        encoder: From an observation to its embedding.
        decoder: From a latent and an observation to the error `[*batch]` of reconstructing it.
        reward: From the latent after a step to a distribution of its reward, such as a `TwoHot`.
        termination: From that latent to the logit `[*batch, 1]` of the step having terminated.
    """

    def __init__(
        self, encoder: nn.Module, rssm: RSSM, decoder: nn.Module, reward: nn.Module, termination: nn.Module
    ) -> None:
        super().__init__()
        self.encoder, self.rssm, self.decoder = encoder, rssm, decoder
        self.reward, self.termination = reward, termination

    def forward(self, latent: Tensor, action: Any) -> tuple[Tensor, Tensor, Tensor]:
        """One imagined step as planners and `native/Model` take it: the latent, reward and `terminated`."""
        latent = self.rssm.imagine(latent, action)
        return latent, self.reward(latent).mean, self.termination(latent).squeeze(-1) > 0

    @torch.no_grad()
    def imagine(
        self,
        starts: Tensor,
        actor: Callable[[Tensor], Any],
        horizon: int,
        legal: Callable[[Tensor], Any] | None = None,
    ) -> TensorDict:
        """Lets `actor` play on from the latents `starts`, keeping to the masks that `legal` predicts.

        The result is `[len(starts), horizon]`. Its observations are latents, and `terminated` is a
        probability.
        """
        if horizon < 1:
            raise ValueError(f"horizon must be at least 1, but is {horizon}.")
        latents, choices = [starts], []
        for _ in range(horizon):
            choice = {} if legal is None else {"action_mask": legal(latents[-1])}
            choice["action"] = masked(actor(latents[-1]), choice.get("action_mask")).sample()
            latents.append(self.rssm.imagine(latents[-1], choice["action"]))
            choices.append(choice)
        before, after = torch.stack(latents[:-1], 1), torch.stack(latents[1:], 1)
        ended = self.termination(after).squeeze(-1).sigmoid()
        outcome = {"observation": after, "reward": self.reward(after).mean, "terminated": ended}
        return TensorDict({"observation": before, **_stack(choices), "next": outcome}, [len(starts), horizon])


def _stack(steps: list[Any]) -> Any:
    """Tensors, or nested dicts of them, along a new time dimension."""
    if isinstance(steps[0], Tensor):
        return torch.stack(steps, 1)
    return {name: _stack([step[name] for step in steps]) for name in steps[0]}


class ConvDecoder(nn.Module):
    """From `[*batch, in_features]` to images of any `out_shape`: `[*batch, channels, height, width]`.

    Transposed convolutions double a map of at most 6 by 6. The last has `depth` input channels, and each
    earlier one twice as many as the next.
    """

    def __init__(self, in_features: int, out_shape: Sequence[int], depth: int = 16) -> None:
        super().__init__()
        if len(out_shape) != 3 or min(*out_shape, depth) < 1:
            raise ValueError(
                f"Found out_shape {list(out_shape)} and depth {depth}, but need a positive depth, channels, "
                "height and width."
            )
        self.out_shape = channels, height, width = tuple(out_shape)
        doublings = max(((max(height, width) - 1) // 6).bit_length(), 1)
        widths = [depth << level for level in reversed(range(doublings))]
        first = widths[0], -(-height >> doublings), -(-width >> doublings)
        layers = [nn.Linear(in_features, first[0] * first[1] * first[2]), nn.Unflatten(-1, first)]
        for before, after in zip(widths, [*widths[1:], channels], strict=True):
            layers += [nn.GroupNorm(1, before), nn.SiLU(), nn.ConvTranspose2d(before, after, 4, 2, 1)]
        self.layers = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        _, height, width = self.out_shape
        images = self.layers(features.reshape(-1, features.shape[-1]))[..., :height, :width]
        return images.reshape(*features.shape[:-1], *self.out_shape)
