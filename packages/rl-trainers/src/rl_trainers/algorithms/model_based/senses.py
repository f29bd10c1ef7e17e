"""Any observation into a world model and out of it again.

What the model sees of a step is a TensorDict: `observation`, and `legal` if the env masks its actions.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from tensordict import TensorDict
from torch import Tensor, nn

from rl_objectives.functional import symlog
from rl_objectives.nn import MLP, ConvDecoder, GumbelSoftmax, init_orthogonal
from rl_specs import Categorical, MultiCategorical, Spec

from ...networks.actions import Actions
from ...networks.encoder import Encoder, is_image
from ...networks.leaves import category_counts, leaves, pick

MakeMLP = Callable[..., MLP]
"""Builds a network from the number of its inputs and, optionally, of its outputs."""


def seen_in(state: TensorDict, actions: Actions) -> TensorDict:
    seen = state.select("observation")
    if (legal := actions.legal(state.get("action_mask", None))) is not None:
        seen.set("legal", legal["choice"] if actions.reals else legal)
    return seen


class Embedding(nn.Module):
    def __init__(self, encoder: Encoder, flags: int, make_mlp: MakeMLP) -> None:
        super().__init__()
        self.encoder, self.network = encoder, make_mlp(encoder.out_features + flags)
        self.out_features = self.network.out_features
        # With torch's default start, biases drown a sparse image, and the posterior learns to ignore it.
        init_orthogonal(self)

    def forward(self, seen: TensorDict) -> Tensor:
        features = symlog(self.encoder(seen.get("observation")))
        return self.network(features, seen.get("legal")) if "legal" in seen else self.network(features)


class Reconstruction(nn.Module):
    """The error of a latent's picture of what was seen, summed over the entries and their elements.

    It is the cross-entropy for categories and legal actions. All else has the squared error: bytes of an
    image on a scale of 1, and other numbers in symlog, standardised first if the encoder does that.
    """

    def __init__(self, spec: Spec, encoder: Encoder, flags: int, latent: int, make_mlp: MakeMLP) -> None:
        super().__init__()
        self._images: list[Any] = []
        self._vectors: list[Any] = []
        for (path, leaf), part in zip(leaves(spec, "observation"), encoder.parts, strict=True):
            if isinstance(leaf, Categorical | MultiCategorical):
                self._vectors.append((path, part, category_counts(leaf)))
            elif is_image(leaf):
                self._images.append((path, part))
            else:
                self._vectors.append((path, part, None))
        self._widths = [part.out_features for _, part, _ in self._vectors]
        self.vectors = make_mlp(latent, sum(self._widths)) if self._widths else None
        self.images = nn.ModuleList(ConvDecoder(latent, part.shape) for _, part in self._images)
        self.legal = make_mlp(latent, flags) if flags else None

    def forward(self, latent: Tensor, seen: TensorDict) -> Tensor:
        observation, errors = seen.get("observation"), []
        outputs = () if self.vectors is None else self.vectors(latent).split(self._widths, -1)
        for (path, part, counts), output in zip(self._vectors, outputs, strict=True):
            target = part(pick(observation, path))
            if counts is None:
                errors.append((output - symlog(target)).square().sum(-1))
            else:
                errors.append(-GumbelSoftmax(output, counts).log_prob(target))
        for (path, part), decoder in zip(self._images, self.images, strict=True):
            image = part.planes(pick(observation, path))
            target = image / 255 if image.dtype == torch.uint8 else symlog(image.float())
            errors.append((decoder(latent) - target).square().sum((-3, -2, -1)))
        if self.legal is not None:
            logits, legal = self.legal(latent), seen.get("legal").float()
            errors.append(F.binary_cross_entropy_with_logits(logits, legal, reduction="none").sum(-1))
        return sum(errors[1:], errors[0])
