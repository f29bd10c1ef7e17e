"""Round trips between Gymnasium's spaces and specs, and between their values."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given
from hypothesis import strategies as st

from rl_specs import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    OneHot,
    Unbounded,
    from_gymnasium,
    from_json,
    stack,
    to_gymnasium,
    to_json,
)

LEAVES = [
    spaces.Box(-1, 1, (2, 3)),
    spaces.Box(np.array([0.1, -np.inf]), np.array([np.inf, 1e300]), dtype=np.float64),
    spaces.Box(-np.inf, np.inf, ()),
    spaces.Box(-2, 2, (2,), np.float16),
    spaces.Box(0, 255, (2, 2, 3), np.uint8),
    spaces.Box(0, 60_000, (2,), np.uint16),
    spaces.Box(-np.inf, np.inf, (2,), np.int32),
    spaces.Box(0, np.inf, (2,), np.int64),
    spaces.Box(-(2**62) - 1, 2**62 + 1, (1,), np.int64),
    spaces.Box(0, 1, (3,), np.bool_),
    spaces.Box(0, 1, (3,), np.int8),
    spaces.Box(0, 1, (0,)),
    spaces.Discrete(1),
    spaces.Discrete(5, start=-2),
    spaces.MultiDiscrete([3, 2], start=[1, -1]),
    spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32),
    spaces.MultiBinary(3),
    spaces.MultiBinary([2, 3]),
    spaces.Text(5, charset="ab"),
    spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    spaces.Sequence(spaces.Discrete(3, start=1), stack=True),
    spaces.Sequence(spaces.MultiDiscrete([2, 3]), stack=True),
    spaces.Sequence(spaces.MultiBinary(2), stack=True),
    spaces.Sequence(spaces.Discrete(3)),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
]
nested = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: (
        st.lists(parts, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from(["z", "a", "shape"]), parts).map(
            lambda d: spaces.Dict(list(d.items()))
        )
    ),
    max_leaves=4,
)


def assert_lossless(space):
    spec = from_gymnasium(space)
    for back in (to_gymnasium(spec), to_gymnasium(from_json(to_json(spec)))):
        assert back == space
        assert repr(back) == repr(space)
    space.seed(0)
    sample = space.sample()
    spec.assert_is_in(spec.encode(sample), ())
    assert data_equivalence(spec.decode(spec.encode(sample)), sample, exact=True)
    assert space.contains(spec.decode(spec.rand()))


@pytest.mark.parametrize("space", LEAVES, ids=lambda space: type(space).__name__)
def test_each_space_and_its_values_survive_the_round_trip(space):
    assert_lossless(space)


@given(nested)
def test_nested_spaces_survive_the_round_trip(space):
    assert_lossless(space)


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Box(-1, 1, (2,)), Bounded(-1, 1, (2,))),
        (spaces.Box(-np.inf, np.inf, (2,), np.float64), Unbounded((2,), torch.float64)),
        (spaces.Discrete(3), Categorical(3)),
        (spaces.MultiDiscrete([3, 2]), MultiCategorical([3, 2])),
        (spaces.Tuple([spaces.MultiBinary(2)]), Composite([Binary(2)])),
        (spaces.Sequence(spaces.Discrete(3), stack=True), Categorical(3, (-1,))),
    ],
)
def test_spaces_become_the_expected_specs(space, spec):
    assert from_gymnasium(space) == spec


def test_categories_count_from_zero_whatever_the_space_starts_at():
    spec = from_gymnasium(spaces.Discrete(3, start=-1))
    assert spec.encode([-1, 0, 1]).tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "spec",
    [
        OneHot(3),
        OneHot([2, 3]),
        Categorical(3, (2,)),
        Categorical(3, dtype=torch.float32, start=5),
        Binary((), torch.bool),
        stack([Composite(a=Categorical(2)), Composite(b=Unbounded())]),
    ],
    ids=repr,
)
def test_specs_that_gymnasium_lacks_get_the_space_of_their_decoded_values(spec):
    assert all(to_gymnasium(spec).contains(spec.decode(spec.rand())) for _ in range(9))


@pytest.mark.parametrize(
    "spec", [Choice([1, 5]), Unbounded((2, -1, -1)), Unbounded((), torch.bfloat16)], ids=repr
)
def test_a_spec_without_a_space_is_refused(spec):
    with pytest.raises(ValueError, match="no space for"):
        to_gymnasium(spec)
