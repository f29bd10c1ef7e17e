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

from ...networks.actions import Actions
from ...networks.encoder import Encoder
from ...networks.parts import Categories, Entities, Grid, Image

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

    def __init__(self, encoder: Encoder, flags: int, latent: int, make_mlp: MakeMLP) -> None:
        super().__init__()
        self._picked = encoder.picked
        parts = list(enumerate(encoder.parts))
        self._vectors = [(number, part) for number, part in parts if _width(part)]
        self._images = [(number, part) for number, part in parts if not _width(part)]
        self._widths = [_width(part) for _, part in self._vectors]
        self.vectors = make_mlp(latent, sum(self._widths)) if self._widths else None
        self.images = nn.ModuleList(ConvDecoder(latent, part.shape) for _, part in self._images)
        self.legal = make_mlp(latent, flags) if flags else None

    def forward(self, latent: Tensor, seen: TensorDict) -> Tensor:
        picked, errors = self._picked(seen.get("observation")), []
        outputs = () if self.vectors is None else self.vectors(latent).split(self._widths, -1)
        for (number, part), output in zip(self._vectors, outputs, strict=True):
            target = _vector(part, picked[number])
            if isinstance(part, Categories):
                errors.append(-GumbelSoftmax(output, part.counts).log_prob(target))
            else:
                errors.append((output - symlog(target)).square().sum(-1))
        for (number, part), decoder in zip(self._images, self.images, strict=True):
            image = part.planes(*picked[number])
            target = image / 255 if image.dtype == torch.uint8 else symlog(image.float())
            errors.append((decoder(latent) - target).square().sum((-3, -2, -1)))
        if self.legal is not None:
            logits, legal = self.legal(latent), seen.get("legal").float()
            errors.append(F.binary_cross_entropy_with_logits(logits, legal, reduction="none").sum(-1))
        return sum(errors[1:], errors[0])


def _width(part: Any) -> int:
    """Of the vector to reconstruct; 0 for an image."""
    if isinstance(part, Image):
        return part.width if isinstance(part, Grid) else 0
    if isinstance(part, Entities):
        return part.rows * (part.row_width + 1)
    return part.out_features


def _vector(part: Any, leaves: list[Tensor]) -> Tensor:
    if isinstance(part, Grid):
        return part.planes(*leaves).flatten(-3)
    if not isinstance(part, Entities):
        return part(*leaves)
    # The latent does not know the rows' order, so they are sorted, mostly by their first number.
    rows, present = part.table(*leaves)
    weights = 0.1 ** torch.arange(part.row_width, device=rows.device)
    order = torch.where(present, (rows * weights).sum(-1, keepdim=True), torch.inf).argsort(-2)
    table = torch.cat((rows, present.float()), -1)
    return table.gather(-2, order.expand_as(table)).flatten(-2)
