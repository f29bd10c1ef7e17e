"""The optimizer against plain torch and plain arithmetic."""

import copy

import pytest
import torch
from torch import nn

from rl_trainers import RunError
from rl_trainers.optim.optimizer import Optimizer
from rl_trainers.runs.state_file import load_state, save_state


@pytest.mark.parametrize(
    ("rule", "plain", "options"),
    [
        ("adam", torch.optim.Adam, {"betas": [0.5, 0.9]}),
        ("adam", torch.optim.Adam, {}),
        ("AdamW", torch.optim.AdamW, {"weight_decay": 0.1}),
        ("sgd", torch.optim.SGD, {"momentum": 0.9}),
        ("rmsprop", torch.optim.RMSprop, {}),
    ],
)
@pytest.mark.parametrize("accumulate", [1, 3])
def test_steps_equal_plain_torch_with_clipping(rule, plain, options, accumulate):
    ours = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    theirs = copy.deepcopy(ours)
    settings = {"lr": 0.01, "max_grad_norm": 2.0, "rule": rule, "options": options, "accumulate": accumulate}
    optimizer, reference = (
        Optimizer(ours.parameters(), **settings),
        plain(theirs.parameters(), 0.01, **options),
    )
    norms = []
    for scale in (0.1, 30, 0.1, 30):
        x = torch.randn(6, 3)
        for part in x.chunk(accumulate):
            norm = optimizer.step(ours(part).square().mean() * scale)
        reference.zero_grad()
        (theirs(x).square().mean() * scale).backward()
        norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 2.0))
        reference.step()
        torch.testing.assert_close(norm, norms[-1])
    assert min(norms) < 2 < max(norms)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_lion_steps_by_the_sign_of_its_momentum():
    weight = nn.Parameter(torch.tensor([1.0, 1.0]))
    optimizer = Optimizer([weight], lr=0.1, max_grad_norm=None, rule="lion", options={"weight_decay": 1.0})
    optimizer.step((weight * torch.tensor([100.0, -1.0])).sum())
    assert weight.tolist() == pytest.approx([0.8, 1.0])
    # The momentum is (1, -0.01): it outweighs the first gradient and not the second.
    optimizer.step((weight * torch.tensor([-1.0, 1.0])).sum())
    assert weight.tolist() == pytest.approx([0.62, 0.8])


def test_other_leaves_get_no_gradient():
    own, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    Optimizer([own], lr=0.1, max_grad_norm=None).step((own * other).sum())
    assert other.grad is None
    assert own.tolist() == pytest.approx([0.9, 0.9])


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rule": "adamm"}, "Did you mean 'adam"), ({"options": {"momentum": 0.9}}, "argument 'momentum'")],
)
def test_a_wrong_rule_or_option_is_named(settings, message):
    with pytest.raises(RunError, match=message):
        Optimizer([nn.Parameter(torch.ones(1))], lr=0.1, max_grad_norm=None, **settings)


def test_lamb_moves_each_tensor_by_a_share_of_its_length():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    Optimizer([weight], lr=0.1, max_grad_norm=None, rule="lamb").step(weight @ torch.tensor([100.0, -0.1]))
    torch.testing.assert_close(weight.detach(), torch.tensor([3 - 0.5 / 2**0.5, 4 + 0.5 / 2**0.5]))


def test_sparse_adam_leaves_rows_without_a_gradient_at_rest():
    table = nn.Parameter(torch.zeros(2, 3))
    optimizer = Optimizer([table], lr=0.1, max_grad_norm=None, rule="sparseadam")
    for row in (0, 1):
        optimizer.step(table[row].sum())
    assert table[0].tolist() == pytest.approx([-0.1] * 3)
    assert (table[1] < 0).all()


def test_lbfgs_solves_a_narrow_bowl_in_few_steps_also_when_it_is_saved_midway(tmp_path):
    weight = nn.Parameter(torch.ones(3))
    for _ in range(2):
        optimizer = Optimizer([weight], lr=1.0, max_grad_norm=None, rule="lbfgs")
        if (tmp_path / "state").exists():
            optimizer.load_state_dict(load_state(tmp_path / "state"))
        for _ in range(12):
            optimizer.step(weight.square() @ torch.tensor([1.0, 10.0, 100.0]))
        save_state(optimizer.state_dict(), tmp_path / "state")
    assert weight.abs().max() < 1e-3
