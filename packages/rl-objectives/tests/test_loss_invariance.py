"""What must hold for every loss, whatever its mathematics."""

import dataclasses

import pytest
import torch
from loss_cases import CASES, GAMMA, N, evaluate, make_case
from tensordict import TensorDict
from torch.testing import assert_close

from rl_objectives import losses
from rl_objectives.losses import Keys

# These draw noise by position in the batch, so a step's loss changes when the step moves.
POSITIONAL = [
    "reinforce-baseline",
    "ppo-kl",
    "td3",
    "td3-hybrid",
    "sac-hybrid",
    "crossq-hybrid",
    "cql",
    "gail",
]
MOVABLE = [name for name in CASES if name not in POSITIONAL]
ON_POLICY = ["reinforce", "reinforce-baseline", "a2c", "ppo", "ppo-kl", "impala"]
IMITATION = ["bc", "online-dt", "gail"]
OFF_POLICY = [name for name in CASES if name not in [*ON_POLICY, *IMITATION, "rnd", "bandit"]]
TWO_TERMS = [
    name
    for name in CASES
    if issubclass(CASES[name][0], losses.base.ActorCriticLoss) and name not in ("reinforce", "fqe")
]
MASK = torch.tensor([[True, True, True], [True, False, False], [True, True, False]])


def result(name, change=lambda batch: batch, call=lambda loss: loss, **options):
    """The loss, its metrics, its gradients and the state that it leaves, on a changed batch."""
    loss, batch = make_case(name, **options)
    output, gradients = evaluate(loss, change(batch), call(loss))
    return output.loss, output.metrics, gradients, loss.state_dict()


def spoil(batch, mask):
    """Fills the padded steps with NaN, illegal indices and empty action masks."""
    batch = batch.clone()
    for value in batch.values(include_nested=True, leaves_only=True):
        value[~mask] = torch.nan if value.is_floating_point() else False if value.dtype == torch.bool else -7
    return batch.set("mask", mask)


@pytest.mark.parametrize("name", CASES)
def test_what_padded_steps_hold_changes_nothing(name):
    assert_close(result(name, lambda b: spoil(b, MASK)), result(name, lambda b: b.set("mask", MASK)))
    loss, batch = make_case(name, reduction="none")
    output = loss(spoil(batch, MASK))
    assert (output.loss[~MASK] == 0).all()
    if name not in IMITATION:
        assert (output.priority[~MASK] == 0).all()
        assert (output.priority >= 0).all()


@pytest.mark.parametrize("name", MOVABLE)
def test_padding_equals_leaving_the_steps_out(name):
    mask = torch.arange(N).expand(N, N) < 2
    assert_close(result(name, lambda b: spoil(b, mask)), result(name, lambda b: b[:, :2]))


@pytest.mark.parametrize("name", CASES)
def test_an_all_false_mask_gives_zero(name):
    loss, metrics, gradients, state = result(name, lambda b: spoil(b, torch.zeros_like(MASK)))
    assert loss == 0
    assert all((gradient == 0).all() for gradient in gradients)
    assert all(value.isfinite().all() for value in [*metrics.values(), *state.values()])


@pytest.mark.parametrize("name", MOVABLE)
def test_order_and_batch_shape_change_nothing(name):
    expected = result(name)
    assert_close(result(name, lambda b: b[torch.tensor([2, 0, 1])]), expected)
    assert_close(result(name, lambda b: b.unsqueeze(1)), expected)
    if name != "impala":
        assert_close(result(name, lambda b: b.reshape(-1)), expected)


@pytest.mark.parametrize("name", [name for name in MOVABLE if name not in ("crossq", "td3-bc")])
def test_micro_batches_add_up(name):
    options = {"normalize_advantage": False} if name == "ppo" else {}
    loss, batch = make_case(name, reduction="sum", **options)
    batch = spoil(batch, MASK)
    (first, first_gradients), (rest, rest_gradients) = evaluate(loss, batch[:1]), evaluate(loss, batch[1:])
    whole, _, gradients, _ = result(name, lambda _: batch, **options)
    assert_close((first.loss + rest.loss) / MASK.sum(), whole)
    assert_close(
        [(a + b) / MASK.sum() for a, b in zip(first_gradients, rest_gradients, strict=True)], gradients
    )


@pytest.mark.parametrize("name", CASES)
def test_torchrl_columns_are_accepted(name):
    def columns(batch):
        action = batch.pop("action")
        batch = batch.set("mask", MASK).apply(lambda x: x.unsqueeze(-1) if x.ndim == 2 else x)
        one_hot = isinstance(action, torch.Tensor) and name in OFF_POLICY and action.ndim == 2
        return batch.set("action", torch.nn.functional.one_hot(action, N) if one_hot else action)

    assert_close(result(name, columns), result(name, lambda b: b.set("mask", MASK)))


@pytest.mark.parametrize("name", CASES)
def test_every_key_can_be_remapped(name):
    moved = {field: ("moved", key) for field, key in dataclasses.asdict(Keys()).items() if key is not None}
    nested = result(name, lambda b: TensorDict(moved=spoil(b, MASK), batch_size=b.shape), keys=Keys(**moved))
    assert_close(nested, result(name, lambda b: spoil(b, MASK)))


@pytest.mark.parametrize("name", CASES)
def test_the_batch_is_unchanged_and_reports_are_detached(name):
    loss, batch = make_case(name)
    before = batch.set("mask", MASK).clone()
    output = loss(batch)
    assert_close(batch.to_dict(), before.to_dict(), rtol=0, atol=0)
    assert all(value.shape == () and not value.requires_grad for value in output.metrics.values())
    assert name in IMITATION or not output.priority.requires_grad


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_batchs_discount_replaces_gamma(name):
    def n_step(batch):
        return batch.set("discount", ~batch["next", "terminated"] * torch.tensor(GAMMA, dtype=torch.float64))

    assert_close(result(name, n_step, gamma=0.1), result(name))


@pytest.mark.parametrize("name", [name for name in [*OFF_POLICY, "impala"] if "crossq" not in name])
def test_a_terminal_state_may_be_nan_and_have_no_legal_action(name):
    def spoil_endings(batch):
        ended = batch["next", "terminated"]
        batch["next", "observation"][ended] = torch.nan
        for key, value in batch["next"].items(include_nested=True, leaves_only=True):
            if "action_mask" in key:
                value[ended] = False
        return batch

    assert_close(result(name, spoil_endings), result(name))


@pytest.mark.parametrize("name", TWO_TERMS)
def test_terms_add_up_and_train_only_their_own_network(name):
    loss, batch = make_case(name)
    torch.manual_seed(1)
    critic_term, actor_term = loss.critic_loss(batch), loss.actor_loss(batch)
    assert_close(critic_term.loss + actor_term.loss, result(name)[0])
    for term, own, other in ((actor_term, loss.actor, loss.critic), (critic_term, loss.critic, loss.actor)):
        loss.zero_grad()
        term.loss.backward()
        assert all(parameter.grad is not None for parameter in own.parameters())
        assert all(parameter.grad is None for parameter in other.parameters())


@pytest.mark.parametrize("term", ["actor_loss", "critic_loss"])
@pytest.mark.parametrize("name", TWO_TERMS)
def test_an_overridden_term_is_part_of_the_whole_loss(name, term):
    loss, batch = make_case(name)

    def raised(self, batch):
        output = getattr(CASES[name][0], term)(self, batch)
        return dataclasses.replace(output, loss=output.loss + 7)

    loss.__class__ = type("Own", (type(loss),), {term: raised})
    torch.manual_seed(1)
    assert_close(loss(batch).loss, result(name)[0] + 7)


@pytest.mark.parametrize("name", [name for name in TWO_TERMS if name in OFF_POLICY])
def test_the_critics_features_are_trained_only_by_its_own_term(name):
    keys = Keys(critic_observation="features", next_critic_observation=("next", "features"))
    loss, batch = make_case(name, keys=keys)
    features, next_features = (torch.randn(N, N, N, dtype=torch.float64, requires_grad=True) for _ in "ab")
    batch.update({"features": features, ("next", "features"): next_features})
    loss.actor_loss(batch).loss.backward()
    assert features.grad is None
    loss.critic_loss(batch).loss.backward()
    assert features.grad.abs().sum() > 0
    # CrossQ's batch statistics include the next step, and are differentiated as in the paper.
    assert (next_features.grad is not None) == ("crossq" in name)


@pytest.mark.parametrize("name", CASES)
def test_compiles_whole(name):
    torch.compiler.reset()
    compiled = result(
        name, lambda b: spoil(b, MASK), lambda f: torch.compile(f, fullgraph=True, backend="eager")
    )
    assert_close(compiled, result(name, lambda b: spoil(b, MASK)))
