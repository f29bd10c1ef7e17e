"""Each entry of an observation is read as what it is, and by its name."""

import pytest
import torch

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Text, Unbounded
from rl_trainers import RunError
from rl_trainers.networks.encoder import Encoder
from rl_trainers.networks.reading import Reading, require_known

ROWS, FLAGS = Unbounded((6, 2)), Binary(6)


def read(spec, **settings):
    """Each entry's kind, under the names of its leaves."""
    reading = Reading(spec, **settings)
    require_known([reading])
    return {"+".join(map(".".join, entry.paths)): entry.kind for entry in reading.actor_entries}


@pytest.mark.parametrize(
    ("spec", "kind"),
    [
        (Unbounded((5, 6, 5)), "vector"),
        (Bounded(0, 10_000, (8, 8, 2), torch.int32), "vector"),
        (Bounded(0, 255, (7, 7, 3), torch.uint8), "grid"),
        (Bounded(0, 3, (40, 40), torch.uint8), "grid"),
        (Binary((10, 10, 4), torch.bool), "grid"),
        (Bounded(0, 255, (4, 84, 84), torch.uint8), "image"),
        (Bounded(0.0, 1.0, (64, 64, 3)), "image"),
        (MultiCategorical(3, (6, 6, 6)), "vector"),
    ],
)
def test_three_dimensions_do_not_make_a_photograph(spec, kind):
    assert read(spec) == {"": kind}
    assert read(spec, network_version=1) == {"": "vector" if isinstance(spec, MultiCategorical) else "image"}


def test_pixels_in_floats_are_scaled_as_bytes_are():
    image = torch.randint(256, (2, 3, 28, 28), dtype=torch.uint8)
    specs = (Bounded(0, 255, (3, 28, 28), dtype) for dtype in (torch.uint8, torch.float32))
    whole, real = (Encoder(spec, normalize=False, images="conv") for spec in specs)
    real.load_state_dict(whole.state_dict())
    torch.testing.assert_close(real(image.float()), whole(image))


@pytest.mark.parametrize(
    ("entries", "lists"),
    [
        ({"entities": ROWS, "mask": FLAGS, "own": Unbounded(6)}, ["entities+mask"]),
        ({"units": ROWS, "type": MultiCategorical([3] * 6), "alive": FLAGS}, ["type+units+alive"]),
        (
            {"allies": ROWS, "enemies": ROWS, "ally_mask": FLAGS, "enemyMask": Bounded(0.0, 1.0, (6, 1))},
            ["allies+ally_mask", "enemies+enemyMask"],
        ),
        ({"cars": {"items": Unbounded(6), "mask": FLAGS}}, ["cars.items+cars.mask"]),
        ({"history": ROWS, "mask": FLAGS}, []),
        ({"entities": ROWS, "padding_mask": FLAGS}, []),
        ({"entities": ROWS, "switches": FLAGS}, []),
    ],
)
def test_a_list_is_found_by_its_mask(entries, lists):
    assert [name for name, kind in read(Composite(entries)).items() if kind == "entities"] == lists


def test_neither_the_order_of_a_list_nor_its_padding_counts():
    spec = Composite(entities=ROWS, type=MultiCategorical([3] * 6), mask=FLAGS)
    encoder, seen = Encoder(spec, normalize=True, images="conv"), spec.rand((50,))
    seen["mask"][0] = 0
    shuffled = seen.apply(lambda leaf: leaf[:, [3, 5, 0, 1, 4, 2]])
    shuffled["entities"][shuffled["mask"] == 0] = torch.nan
    encoder.observe(shuffled)
    torch.testing.assert_close(encoder(shuffled), encoder(seen))
    mean = encoder.parts[0].columns[0].moments.centre
    torch.testing.assert_close(mean, seen["entities"][seen["mask"] == 1].mean(0))


def test_rows_that_an_action_may_point_at_keep_their_order_unless_asked():
    spec = Composite(targets=ROWS, mask=FLAGS)
    with pytest.warns(UserWarning, match="point at the 6 rows of targets"):
        assert read(spec, action_spec=Categorical(6)) == {"mask": "vector", "targets": "vector"}
    asked = read(spec, action_spec=Categorical(6), encode_as={"targets": "entities"})
    assert asked == {"targets+mask": "entities"}


def test_text_is_left_out_with_a_notice_unless_it_is_asked_for_or_all_there_is():
    spec = Composite(mission=Text(16), place=Unbounded(2))
    with pytest.warns(UserWarning, match="left out: mission.*--encode-as"):
        assert read(spec) == {"place": "vector"}
    for settings in ({"encode_as": {"mission": "text"}}, {"observation_keys": ("place", "mission")}):
        assert read(spec, **settings) == {"mission": "text", "place": "vector"}
    assert read(Text(16)) == {"": "text"}


def test_text_features_tell_the_order_of_words():
    encoder = Encoder(Text(32), normalize=False, images="conv")
    features = encoder(Text(32).encode(["red key then blue box", "blue box then red key", ""]))
    assert not torch.equal(features[0], features[1])
    assert not features[2].any()


def test_entries_are_chosen_and_ordered_by_name():
    spec = Composite(z=Unbounded(1), arm=Composite(speed=Unbounded(2), angle=Unbounded(3)), a=Categorical(4))
    assert [*read(spec)] == ["a", "arm.angle", "arm.speed", "z"]
    assert [*read(spec, network_version=1)] == ["z", "arm.speed", "arm.angle", "a"]
    assert [*read(spec, observation_keys=("z", "arm"), critic_only=("arm.speed",))] == ["arm.angle", "z"]
    assert Encoder(spec, normalize=False, images="conv").columns(("arm", "speed")) == slice(7, 9)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"observation_keys": ("plase",)}, "entry in observation_keys: 'plase'. Did you mean 'place'"),
        ({"critic_only": ("state",)}, "entry in critic_only: 'state'"),
        ({"critic_only": ("place", "speed")}, "leave the policy none"),
        ({"encode_as": {"place": "image"}}, "cannot read place as image"),
        ({"encode_as": {"place": "vector"}, "observation_keys": ("speed",)}, "observation_keys leaves out"),
    ],
)
def test_settings_that_do_not_fit_the_observation_are_refused(settings, message):
    with pytest.raises(RunError, match=message):
        read(Composite(place=Unbounded(2), speed=Unbounded(2)), **settings)
