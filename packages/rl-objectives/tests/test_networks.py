"""Networks, noise, normalisers and targets."""

import copy

import pytest
import torch
from tensordict import TensorDict
from torch import nn, tensor
from torch.testing import assert_close

from rl_objectives.nn import (
    GSDE,
    MLP,
    BatchRenorm,
    ConsistentDropout,
    ConvNet,
    ImpalaResNet,
    MultiInput,
    NoisyLinear,
    QHead,
    RunningMoments,
    SimBa,
    Target,
    init_orthogonal,
    resample_noise,
)

ENCODERS = {
    "mlp": (lambda: MLP(3, [4, 5], norm="layer"), (3,)),
    "no layers": (lambda: MLP(3, []), (3,)),
    "simba": (lambda: SimBa(3, 4), (3,)),
    "dqn": (lambda: ConvNet((2, 36, 44)), (2, 36, 44)),
    "3-d": (lambda: ConvNet((1, 4, 7, 6), [2], [(2, 3, 3)], [(1, 2, 2)], None, padding=1), (1, 4, 7, 6)),
    "impala": (lambda: ImpalaResNet((2, 9, 6), [2, 3], None), (2, 9, 6)),
}


@pytest.mark.parametrize("name", ENCODERS)
def test_encoders_take_any_batch_dimensions(name):
    make, shape = ENCODERS[name]
    network, x = make(), torch.randn(2, 3, *shape)
    output = network(x)
    assert output.shape == (2, 3, network.out_features)
    assert_close(network(x[1]), output[1])
    assert_close(network(x[1, 2]), output[1, 2])


def test_byte_images_are_scaled_and_left_unchanged():
    network, image = ImpalaResNet((1, 4, 4), [2], 3), torch.full((1, 4, 4), 51, dtype=torch.uint8)
    assert_close(network(image), network(torch.full((1, 4, 4), 0.2)))
    assert (image == 51).all()


def test_multi_input_joins_nested_entries_in_order():
    first, second = MLP(2, [3]), MLP(1, [4])
    network = MultiInput({"values": first, "arm": MultiInput({"a.b": second})})
    observation = TensorDict({"arm": {"a.b": torch.randn(5, 1)}, "values": torch.randn(5, 2)}, [5])
    assert network.out_features == 7
    assert_close(
        network(observation), torch.cat((first(observation["values"]), second(observation["arm", "a.b"])), 1)
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda **size: MLP(3, [3, 3], 3, **size),
        lambda **size: MLP(3, [3, 3], 3, norm="layer", **size),
        lambda **size: MLP(3, [3, 3], 3, norm="batch", **size),
        lambda **size: SimBa(3, 3, 1, 3, **size),
    ],
)
def test_an_ensemble_equals_its_members_run_alone(make):
    ensemble, x = make(ensemble=3).double(), torch.randn(3, 3, 3, dtype=torch.float64)
    for parameter in ensemble.parameters():
        parameter.data.normal_()
    output = ensemble(x[..., :2], x[..., 2:])
    for index in range(3):
        member = make().double()
        for ours, stacked in zip(member.parameters(), ensemble.parameters(), strict=True):
            ours.data.copy_(stacked[index].T.reshape(ours.shape))
        assert_close(output[index], member(x))


def test_ensemble_members_drop_different_units():
    output = MLP(1, [200], activation="tanh", dropout=0.5, ensemble=2)(torch.ones(1))
    assert 60 < ((output[0] == 0) != (output[1] == 0)).sum() < 140


@pytest.mark.parametrize("atoms", [None, 3])
def test_dueling_values_average_to_the_state_value(atoms):
    head, x = QHead(3, 3, [4], atoms=atoms, dueling=True), torch.randn(3, 3)
    output = head(x).reshape(3, 3, -1)
    advantage = head.advantage(x).reshape(3, 3, -1)
    assert_close(output.mean(1), head.value(x))
    assert_close(output.diff(dim=1), advantage.diff(dim=1))


def test_orthogonal_initialisation_gives_the_last_layer_its_own_gain():
    first, _, last = init_orthogonal(MLP(4, [4], 4, ensemble=2), gain=2.0, last_gain=0.1).layers
    assert_close(first.weight @ first.weight.mT, 4 * torch.eye(4).expand(2, 4, 4))
    assert_close(last.weight @ last.weight.mT, 0.01 * torch.eye(4).expand(2, 4, 4))
    assert not first.bias.any()


def test_weight_noise_holds_until_resampled_and_is_off_in_eval_mode():
    network, x = MLP(3, [], 2, linear=NoisyLinear), torch.randn(3)
    layer, before = network.layers[0], network(x)
    noise = ((x * layer.in_noise) @ layer.weight_sigma.T + layer.bias_sigma) * layer.out_noise
    assert_close(before, layer.weight @ x + layer.bias + noise)
    assert torch.equal(network(x), before)
    resample_noise(network)
    assert not torch.equal(network(x), before)
    assert_close(network.eval()(x), layer.weight @ x + layer.bias)


def test_weight_noise_is_the_signed_root_of_a_normal():
    noise = NoisyLinear(20_000, 1).in_noise
    normal = noise * noise.abs()
    assert_close(torch.std_mean(normal), (tensor(1.0), tensor(0.0)), atol=0.03, rtol=0)


def test_gsde_noise_is_a_fixed_function_of_the_state_with_the_stated_scale():
    gsde, features = GSDE(4, 2, num_envs=20_000), torch.randn(4).expand(20_000, 4)
    noise = gsde.noise(features)
    assert_close(noise.std(0), gsde(features[0]), rtol=0.03, atol=0)
    assert_close(gsde.noise(2 * features), 2 * noise)
    resample_noise(gsde)
    assert not torch.equal(gsde.noise(features), noise)
    assert GSDE(4, 2).noise(torch.randn(3, 5, 4)).shape == (3, 5, 2)


def test_consistent_dropout_replays_its_mask():
    dropout, x = ConsistentDropout(0.25), torch.ones(10_000)
    output, keep = dropout(x)
    assert_close((keep.float().mean(), output.mean()), (tensor(0.75), tensor(1.0)), atol=0.02, rtol=0)
    assert torch.equal(dropout(x, keep)[0], output)
    assert torch.equal(dropout.eval()(x)[0], x)


def test_batch_renorm_is_batch_norm_while_warming_up():
    x = torch.randn(4, 4, 4, requires_grad=True)
    outputs = BatchRenorm(4)(x), nn.BatchNorm1d(4)(x.flatten(0, 1)).view_as(x)
    direction = torch.randn_like(x)
    assert_close(*outputs)
    assert_close(*(torch.autograd.grad(output, x, direction) for output in outputs))


def test_batch_renorm_corrects_towards_running_statistics_within_its_limits():
    norm, x = BatchRenorm(2, warmup=0, momentum=0.5, eps=0.0), tensor([[-1.0, 90.0], [3.0, 110.0]])
    # The first column is within the limits, so it is normalised by the running mean 0 and variance 1.
    assert_close(norm(x), tensor([[-1.0, 5 - 3], [3.0, 5 + 3]]))
    assert_close(norm.eval()(x), (x - tensor([0.5, 50])) / tensor([2.5, 50.5]).sqrt())


def test_running_moments_equal_those_of_all_valid_samples():
    moments, x, mask = RunningMoments(3), torch.randn(6, 5, 3) + 1000, torch.rand(6, 5) < 0.7
    mask[0] = False
    padded = x.masked_fill(~mask.unsqueeze(-1), torch.nan)
    for rows in (slice(0, 1), slice(1, 2), slice(2, 6)):
        moments.update(padded[rows], mask[rows])
    assert_close((moments.var, moments.mean), torch.var_mean(x[mask].double(), 0, correction=0))
    assert_close(moments(x)[mask].std(0, correction=0), torch.ones(3))


def test_running_moments_are_saved_and_unchanged_by_use():
    trained, loaded = RunningMoments(), RunningMoments()
    trained.update(tensor([80.0, 120.0]))
    loaded.load_state_dict(trained.state_dict())
    assert loaded(tensor([0.0, 1e6])).tolist() == [-5, 10]
    assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)


def reloaded(pair):
    pair.load_state_dict(copy.deepcopy(pair.state_dict()), assign=True)
    return pair


@pytest.mark.parametrize("change", [lambda pair: pair, copy.deepcopy, reloaded, lambda pair: pair.double()])
def test_a_target_follows_its_own_online_network(change):
    online = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(online.weight)
    online, target = change(nn.ModuleList([online, Target(online)]))
    nn.init.ones_(online.weight)
    x = torch.ones(1, dtype=online.weight.dtype)
    target.update(0.1)
    assert_close(target(x), 0.1 * x)
    target.update()
    assert torch.equal(target(x), x)
    assert not target(x).requires_grad


def test_a_target_copies_statistics_and_never_drops_out():
    online = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(0.5))
    target, x = Target(online).train(), torch.randn(8, 3) + 5
    online(x)
    target.update(0.1)
    assert torch.equal(target(x), target(x))
    assert_close(target(x), online.eval()(x))


def test_tied_weights_move_once():
    online = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    online[1].weight = nn.init.zeros_(online[0].weight)
    target = Target(online)
    nn.init.ones_(online[0].weight)
    target.update(0.5)
    assert target(torch.ones(1)) == 0.25


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: MLP(3, [4], activation="rleu"), "Unknown activation 'rleu'"),
        (lambda: MLP(3, [4], norm="group"), "Unknown norm 'group'"),
        (lambda: MLP(3, [0]), "must be positive"),
        (lambda: MLP(3, [4], linear=NoisyLinear, ensemble=2), "not both"),
        (lambda: ConvNet((3, 7, 7)), "too small"),
        (lambda: ConvNet((3, 36, 36))(torch.zeros(36, 36, 3)), r"must end in \[3, 36, 36\]"),
        (lambda: RunningMoments(3).update(torch.zeros(3, 2)), r"must end in \[3\]"),
        (lambda: Target(nn.Linear(1, 1)).update(1.5), "tau is 1.5"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
