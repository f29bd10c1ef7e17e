"""Action codecs and encoders for every kind of spec."""

import pytest
import torch
from tensordict import TensorDict

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, NonTensor, OneHot, Unbounded
from rl_trainers import RunError
from rl_trainers.networks.actions import Actions, JointActions, RelaxedActions
from rl_trainers.networks.encoder import Encoder

FINITE = [
    Categorical(3),
    MultiCategorical([2, 4]),
    OneHot(3),
    Binary(3),
    Composite(arm=Composite(joint=Categorical(4)), fire=Binary(2)),
]
MIXED = [
    Bounded(torch.tensor([0.0, -8.0]), torch.tensor([1.0, 2.0])),
    Bounded(-1.0, 3.0, (2, 3)),
    Composite(move=Bounded(2.0, 4.0, ()), tool=OneHot(3), aim=Bounded(0.0, 1.0, (2,))),
]
CODECS = [(codec, spec) for spec in FINITE for codec in (Actions, RelaxedActions, JointActions)]
CODECS += [(codec, spec) for spec in MIXED for codec in (Actions, RelaxedActions)]


@pytest.mark.parametrize(("codec", "spec"), CODECS)
@pytest.mark.parametrize("batch", [(5,), (3, 3)])
def test_an_action_survives_the_round_trip(codec, spec, batch):
    actions, action = codec(spec), spec.rand(batch)
    back = actions.to_env(actions.from_env(action))
    assert spec.is_in(back)
    plain = (lambda x: x.to_dict()) if isinstance(spec, Composite) else (lambda x: x)
    torch.testing.assert_close(plain(back), plain(action))


def test_minus_one_and_one_are_the_bounds_and_beyond_is_clipped():
    actions = Actions(MIXED[0])
    assert actions.to_env(torch.tensor([[-1.0, 1.0], [5.0, 0.0]])).tolist() == [[0, 2], [1, -3]]


def test_a_combination_is_legal_if_all_its_choices_are():
    actions = JointActions(MultiCategorical([2, 3]))
    legal = actions.legal(torch.tensor([[False, True, True, False, True]]))
    assert actions.to_env(legal[0].nonzero().squeeze(1)).tolist() == [[1, 0], [1, 2]]


def test_categories_become_one_hot_beside_flat_numbers():
    spec = Composite(cell=MultiCategorical([2, 3]), place=Unbounded((2, 1)))
    encoder = Encoder(spec, normalize=False, images="conv")
    observation = TensorDict(cell=torch.tensor([[1, 0]]), place=torch.tensor([[[7.0], [8.0]]]), batch_size=1)
    assert encoder(observation).tolist() == [[0, 1, 1, 0, 0, 7, 8]]


def test_channels_may_come_first_or_last():
    image = torch.randint(256, (4, 3, 8, 9), dtype=torch.uint8)
    shapes = [(3, 8, 9), (8, 9, 3)]
    first, last = (Encoder(Bounded(0, 255, s, torch.uint8), normalize=True, images="conv") for s in shapes)
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(last(image.movedim(1, -1)), first(image))


def test_text_observations_are_refused_by_name():
    with pytest.raises(RunError, match=r"observation\.mission"):
        Encoder(Composite(mission=NonTensor()), normalize=False, images="conv")
