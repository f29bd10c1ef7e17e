"""A small world model and batches for it. Batch, time and every width are `N`, so no broadcast raises."""

import torch
from tensordict import TensorDict
from torch import nn

from rl_objectives.nn import RSSM, Normal, TwoHotHead, WorldModel

N = 4
LATENT = N + N * N


class Decoder(nn.Linear):
    def forward(self, latent, observation):
        return (super().forward(latent) - observation).square().sum(-1)


class Actor(nn.Linear):
    def forward(self, latent):
        loc = super().forward(latent)
        return Normal(loc, loc.sigmoid())


def two_hot_head():
    head = TwoHotHead(LATENT, 9, 3.0)
    nn.init.normal_(head.linear.weight, std=0.5)
    return head


def world_model():
    rssm = RSSM(N, N, N, N, N)
    return WorldModel(
        nn.Linear(N, N), rssm, Decoder(LATENT, N), two_hot_head(), nn.Linear(LATENT, 1)
    ).double()


def slices():
    """Row 0 is whole, row 1 terminates at its second step, row 2 is cut at its third, and row 3 is padded."""
    observation, flags = torch.randn(N, N + 1, N).double(), torch.zeros(3, N, N, dtype=torch.bool)
    terminated, truncated, padded = flags
    terminated[1, 1] = truncated[2, 2] = padded[3, 1:] = True
    outcome = {"observation": observation[:, 1:], "reward": 5 * torch.randn(N, N).double()}
    outcome |= {"terminated": terminated, "truncated": truncated}
    entries = {"observation": observation[:, :-1], "action": torch.randn(N, N, N).double(), "mask": ~padded}
    return TensorDict({**entries, "weight": torch.rand(N, N).double(), "next": outcome}, [N, N]).clone()
