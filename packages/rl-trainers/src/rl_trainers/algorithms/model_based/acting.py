"""Acting in the real env from a world model's latent."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.functional import uniform_mix
from rl_objectives.nn import RSSM, Distribution, Normal, masked

from ...networks.actions import Actions, RelaxedActions
from ...networks.heads import Actor, MakeNetwork
from .senses import seen_in


class MixedActions(RelaxedActions):
    """Each choice keeps 1% of its mass spread evenly, so that no action is ever ruled out."""

    def _choose(self, logits: Tensor) -> Distribution:
        probs = torch.cat([uniform_mix(part) for part in logits.split(self.counts, -1)], -1)
        return super()._choose(probs.log())


class BoundedActor(Actor):
    """Draws real numbers from a normal with its mean in [-1, 1] and its deviation in [0.1, 1]."""

    def __init__(self, actions: Actions, make_network: MakeNetwork) -> None:
        super().__init__(actions, make_network, "squashed")

    def _real_distribution(self, output: Tensor) -> Distribution | None:
        if self._real is None:
            return None
        loc, spread = output.chunk(2, -1)
        return Normal(loc.tanh(), 0.1 + 0.9 * (spread + 2).sigmoid())


class Belief(nn.Module):
    """Lets `chooser` act on the entry `latent`, and carries the model's `memory` from step to step.

    In eval mode the latent is the posterior's mode.
    """

    def __init__(self, encoder: nn.Module, rssm: RSSM, actions: Actions, chooser: nn.Module) -> None:
        super().__init__()
        self.encoder, self.rssm, self.actions, self.chooser = encoder, rssm, actions, chooser

    def forward(self, state: TensorDict) -> TensorDict:
        rssm, embedding = self.rssm, self.encoder(seen_in(state, self.actions))
        if "memory" not in state:
            state.set("memory", embedding.new_zeros(len(state), rssm.state_size))
        memory = torch.where(state.get("is_init").unsqueeze(-1), 0.0, state.get("memory"))
        latent = rssm.latent(memory, rssm.posterior(memory, embedding), sample=self.training)
        state = self.chooser(state.set("latent", latent)).del_("latent")
        return state.set(("next", "memory"), rssm.advance(latent, self.actions.from_env(state.get("action"))))


class ActorChoice(nn.Module):
    """A legal draw from the actor; in eval mode, its mode."""

    def __init__(self, actor: nn.Module, actions: Actions) -> None:
        super().__init__()
        self.actor, self.actions = actor, actions

    def forward(self, state: TensorDict) -> TensorDict:
        choices = masked(self.actor(state.get("latent")), self.actions.legal(state.get("action_mask", None)))
        return state.set("action", self.actions.to_env(choices.sample() if self.training else choices.mode))
