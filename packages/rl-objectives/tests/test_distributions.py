"""Our distributions against torch's, SciPy's and their own samples."""

import math

import pytest
import torch
from scipy import stats
from tensordict import TensorDict
from torch import distributions, tensor
from torch.testing import assert_close

from rl_objectives.nn import (
    Categorical,
    Composite,
    Delta,
    GumbelSoftmax,
    MultiCategorical,
    Normal,
    OneHot,
    Ordinal,
    TanhNormal,
    TruncatedNormal,
    masked,
)

LEGAL = tensor([False, True, True, False, True])
DISCRETE = {
    "categorical": Categorical,
    "one-hot": OneHot,
    "ordinal": Ordinal,
    "gumbel": lambda x: GumbelSoftmax(x, temperature=0.5),
    "multi": lambda x: MultiCategorical(x, tensor([3, 2])),
    "multi-gumbel": lambda x: GumbelSoftmax(x, [3, 2]),
}
CONTINUOUS = {
    "normal": lambda x: Normal(x, torch.full((5,), 0.7)),
    "tanh": lambda x: TanhNormal(x, x.sigmoid()),
    "truncated": lambda x: TruncatedNormal(x.tanh(), x.sigmoid()),
    "delta": Delta,
}
ALL = DISCRETE | CONTINUOUS


def gaussian_parameters():
    loc, log_scale = torch.randn(2, 3, 3, 3, dtype=torch.float64)
    return loc.requires_grad_(), (0.3 * log_scale).exp().requires_grad_()


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("batch", [(), (5,), (5, 5)])
def test_scores_have_the_batch_shape(name, batch):
    distribution = ALL[name](torch.randn(*batch, 5, requires_grad=True))
    action = distribution.sample()
    assert not action.requires_grad
    assert (action.shape, action.dtype) == (distribution.mode.shape, distribution.mode.dtype)
    assert distribution.log_prob(action).shape == distribution.entropy().shape == batch
    assert distribution.log_prob(distribution.sample((2,))).shape == (2, *batch)


@pytest.mark.parametrize("name", ALL)
def test_entropy_is_the_mean_surprise_of_samples(name):
    distribution = ALL[name](torch.randn(5).expand(20_000, 5))
    surprise = -distribution.log_prob(distribution.sample()).mean()
    assert_close(distribution.entropy().mean(), surprise, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", DISCRETE)
def test_masked_samples_are_legal_and_as_frequent_as_scored(name):
    distribution = masked(DISCRETE[name](torch.randn(5)), LEGAL)
    actions, counts = distribution.sample((20_000,)).unique(dim=0, return_counts=True)
    assert len(actions) == (2 if "multi" in name else 3)
    assert_close(distribution.log_prob(actions).exp(), counts / 20_000, atol=0.015, rtol=0)
    assert_close(distribution.log_prob(actions).exp().sum(), tensor(1.0))
    assert_close(distribution.max_entropy(), tensor(len(actions)).log())
    assert_close(distribution.mode, actions[distribution.log_prob(actions).argmax()])


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_masks_keep_gradients_finite_even_with_no_legal_action(name, dtype):
    logits = torch.randn(2, 5, dtype=dtype, requires_grad=True)
    distribution = DISCRETE[name](logits).masked(torch.stack((LEGAL, torch.zeros_like(LEGAL))))
    total = 10 * distribution.entropy().sum() + distribution.log_prob(distribution.sample()).sum()
    if "gumbel" in name:
        total = total + (distribution.rsample() * torch.arange(5)).sum()
    total.backward()
    assert total.isfinite()
    assert logits.grad.isfinite().all()


def test_masked_log_probs_are_a_plain_log_softmax_lookup():
    logits, mask = torch.randn(2, 3, 3, 4), tensor([True, False, True, True]).expand(2, 3, 3, 4)
    action = tensor([0, 2, 3])[torch.randint(3, (2, 3, 3))]
    expected = logits.masked_fill(~mask, -math.inf).log_softmax(-1).gather(-1, action[..., None])[..., 0]
    assert_close(Categorical(logits).masked(mask).log_prob(action), expected)
    assert_close(masked(distributions.Categorical(logits=logits), mask).log_prob(action), expected)
    one_hot = torch.nn.functional.one_hot(action, 4).bool()
    assert_close(masked(distributions.OneHotCategorical(logits=logits), mask).log_prob(one_hot), expected)


def test_the_mode_is_the_best_legal_action_not_its_rank():
    mask = tensor([False, False, True, False, False, True])
    assert Categorical(tensor([9.0, 9, 0, 9, 9, 1])).masked(mask).mode == 5


def test_ordinal_follows_the_papers_formula():
    s = torch.randn(4).sigmoid()
    logits = torch.stack([s[: i + 1].log().sum() + (1 - s[i + 1 :]).log().sum() for i in range(4)])
    assert_close(Ordinal(s.logit()).probs, logits.softmax(0))


@pytest.mark.parametrize("counts", [[2, 2], [3, 1], [4]])
def test_gumbel_samples_are_exact_one_hots_with_a_gradient(counts):
    logits = torch.randn(50, 4, requires_grad=True)
    action = GumbelSoftmax(logits, counts).rsample()
    assert set(action.flatten().tolist()) == {0, 1}
    assert all((part.sum(-1) == 1).all() for part in action.split(counts, -1))
    action[:, 0].sum().backward()
    assert (logits.grad[:, 0] > 0).all()


def test_normal_matches_torch():
    loc, scale = gaussian_parameters()
    ours, theirs = Normal(loc, scale), distributions.Independent(distributions.Normal(loc, scale), 1)
    action = ours.sample()
    assert_close((ours.log_prob(action), ours.entropy()), (theirs.log_prob(action), theirs.entropy()))


@pytest.mark.parametrize("same_tensor", [True, False])
def test_tanh_normal_matches_torch_in_value_and_gradient(same_tensor):
    loc, scale = gaussian_parameters()
    ours = TanhNormal(loc, scale)
    theirs = distributions.TransformedDistribution(
        distributions.Normal(loc, scale), distributions.TanhTransform()
    )
    action = ours.rsample()
    scores = ours.log_prob(action if same_tensor else action.clone()), theirs.log_prob(action).sum(-1)
    assert_close(*scores)
    assert_close(*(torch.autograd.grad(score.sum(), (loc, scale), retain_graph=True) for score in scores))


@pytest.mark.parametrize("sign", [1, -1])
def test_saturated_tanh_normal_scores_its_own_samples(sign):
    loc, scale = torch.full((100, 1), sign * 20.0, requires_grad=True), tensor([0.1])
    distribution = TanhNormal(loc, scale)
    action = distribution.rsample()
    assert_close(distribution.log_prob(action).mean(), tensor(39.5), atol=0.3, rtol=0)
    # As in PPO, where a stored action is scored by a distribution built later.
    assert_close(TanhNormal(loc, scale).log_prob(action.detach()).mean(), tensor(40.0), atol=0.1, rtol=0)


def test_tanh_normal_scores_alike_when_acting_and_when_learning():
    loc, scale = torch.linspace(-12, 12, 500).unsqueeze(-1), tensor([0.01])
    acting = TanhNormal(loc, scale)
    action = acting.sample()
    assert torch.equal(acting.log_prob(action), TanhNormal(loc, scale).log_prob(action.clone()))
    assert acting.log_prob(action).min() > -10


def test_tanh_normal_scores_the_bounds_finitely():
    loc, action = torch.zeros(2, requires_grad=True), tensor([1.0, -1.0], requires_grad=True)
    score = TanhNormal(loc, torch.ones(2)).log_prob(action)
    assert all(x.isfinite().all() for x in (score, *torch.autograd.grad(score, (loc, action))))


def test_truncated_normal_matches_scipy():
    loc, scale = tensor([-2.0, 0.3, 0.9], dtype=torch.float64), tensor([0.1, 1.0, 30.0], dtype=torch.float64)
    ours = TruncatedNormal(loc, scale, -2.0, 1.0)
    theirs = stats.truncnorm((-2 - loc) / scale, (1 - loc) / scale, loc, scale)
    actions = ours.sample((5000,))
    assert_close(ours.log_prob(actions), tensor(theirs.logpdf(actions)).sum(-1))
    assert_close(ours.entropy().item(), theirs.entropy().sum().item())
    assert stats.kstest(theirs.cdf(actions).ravel(), "uniform").pvalue > 0.01


def test_truncated_normal_samples_are_differentiable():
    def draw(loc, scale):
        torch.manual_seed(0)
        return TruncatedNormal(loc.tanh(), scale).rsample()

    assert torch.autograd.gradcheck(draw, gaussian_parameters())


def test_composite_sums_nested_parts_and_weighs_their_entropies():
    move, tool, grip = Normal(torch.randn(4, 2), torch.ones(2)), *map(Categorical, torch.randn(2, 4, 5))
    parts = {"move": move, "hand": {"tool": tool, "grip": grip}}
    composite = Composite(parts, {"move": 0.0, "hand": {"tool": 2.0}})
    mask = LEGAL.expand(4, 5)
    composite, tool = masked(composite, TensorDict({"hand": {"tool": mask}}, [4])), tool.masked(mask)
    action = TensorDict(composite.sample(), [4])
    hand = tool.log_prob(action["hand", "tool"]) + grip.log_prob(action["hand", "grip"])
    assert_close(composite.log_prob(action), move.log_prob(action["move"]) + hand)
    assert_close(composite.entropy(), 2 * tool.entropy() + grip.entropy())
    assert_close(composite.mode, {"move": move.loc, "hand": {"tool": tool.mode, "grip": grip.mode}})


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Normal(torch.zeros(3, 1), torch.ones(1)).log_prob(torch.zeros(3)), r"\[3\].*\[3, 1\]"),
        (lambda: Categorical(torch.zeros(3, 3)).log_prob(torch.zeros(3, 1)), r"\[3, 1\].*\[3\]"),
        (lambda: Categorical(torch.zeros(5, 5)).masked(LEGAL), r"action_mask has shape \[5\]"),
        (lambda: MultiCategorical(torch.zeros(4), [3, 2]), "4 logits"),
        (lambda: masked(Delta(torch.zeros(5)), LEGAL), "no discrete choices"),
        (lambda: Composite({"a": Delta(torch.zeros(5))}).masked({"b": LEGAL}), "names 'b'"),
        (lambda: Composite({"a": Delta(torch.zeros(5))}, {"b": 1.0}), "names 'b'"),
        (
            lambda: Composite({"a": Delta(torch.zeros(3, 1)), "b": Delta(torch.zeros(3, 1, 1))}).entropy(),
            "shapes",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
