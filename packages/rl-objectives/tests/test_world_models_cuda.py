"""Dreamer's losses on a GPU."""

import copy

import pytest
import torch
from torch.testing import assert_close
from world_parts import LATENT, Actor, N, slices, two_hot_head, world_model

from rl_objectives.losses import DreamerLoss, WorldModelLoss
from rl_objectives.nn import TwoHotHead

pytestmark = pytest.mark.cuda


def test_the_model_gets_gradients_and_its_dreams_have_the_loss_of_the_host():
    model = world_model().cuda()
    fit = WorldModelLoss(model, free_nats=0)(slices().cuda())
    fit.loss.backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in model.parameters())
    host = DreamerLoss(Actor(LATENT, N), two_hot_head()).double()
    device = copy.deepcopy(host).cuda()
    dreams = model.imagine(fit.latent[:, 0], device.actor, N)
    assert_close(device(dreams).loss.cpu(), host(dreams.cpu()).loss)


def test_a_new_head_predicts_exactly_zero_on_the_device():
    assert not TwoHotHead(3).cuda()(torch.randn(5, 3, device="cuda")).mean.any()
