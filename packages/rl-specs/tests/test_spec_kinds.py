"""Each kind of spec, against values worked out by hand."""

import json
import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

from rl_specs import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Stacked,
    Unbounded,
    from_json,
    infer,
    stack,
    to_json,
)

T, F = True, False


@pytest.mark.parametrize(
    ("spec", "value", "nearest"),
    [
        (MultiCategorical([3, 2]), [-1, 4], [0, 1]),
        (Bounded([0, 2], [1, 3]), [math.nan, math.nan], [0, 2]),
        (Bounded(0, 255, (3,), torch.uint8), [-1, 256, 7], [0, 255, 7]),
        (Categorical(3, (3,)), [0.6, math.inf, -1e30], [1, 2, 0]),
        (Unbounded((1,), torch.int64), [2**63 - 1], [2**63 - 1]),
        (Binary((3,), torch.bool), [-2, 0, 5], [F, F, T]),
        (OneHot([2, 3]), [0.1, 0.2, -1, -3, -2], [F, T, T, F, F]),
        (Choice([1, 5, 9], (3,)), [-7, 6, 8], [1, 5, 9]),
        (Choice([1.0, 5.0, 9.0], (3,)), [math.inf, 1e30, -math.inf], [9, 9, 1]),
        (Choice([2**60, 2**60 + 1], (2,)), [2**60 + 1, 2**60], [2**60 + 1, 2**60]),
        (Choice(torch.tensor([[0, 0], [4, 1]])), [1, 9], [4, 1]),
    ],
)
def test_project_finds_the_nearest_member(spec, value, nearest):
    assert spec.project(value).tolist() == nearest
    spec.assert_is_in(spec.project(value))


@pytest.mark.parametrize(
    ("spec", "value", "reason"),
    [
        (Bounded(0, [1, 2]), torch.tensor([[0, 0], [1, 2.5]]), r"2.5 at \[1, 1\] is not in \[0.0, 2.0\]"),
        (Unbounded(), torch.tensor(math.nan), "nan"),
        (Unbounded((2,)), torch.zeros(2).double(), "float64 should be torch.float32"),
        (Unbounded((2,)), torch.zeros(2, 3), r"\[2, 3\] does not end in \[2\]"),
        (Unbounded(), 1.0, "Found float"),
        (Categorical(3, dtype=torch.float32), torch.tensor(0.5), "not a whole number"),
        (OneHot([2, 2]), torch.tensor([T, T, F, F]), "not one-hot"),
        (Choice([1, 5]), torch.tensor(2), "Value 2"),
        (Choice(["a", "b"]), "c", "'c' is not in"),
        (NonTensor(), torch.zeros(1), "Python object"),
        (Composite(a={"b": Categorical(2)}), {"a": {"b": torch.tensor(2)}}, "In 'a': In 'b': Value 2"),
        (Composite(a=Unbounded()), {"b": torch.zeros(())}, "'a' is missing"),
        (Composite(a=Unbounded()), TensorDict(a=torch.zeros(4, 1), batch_size=[4]), r"should be \[4\]"),
        (Composite([Unbounded()] * 2), {"0": torch.zeros(2), "1": torch.zeros(3)}, r"should be \[2\]"),
    ],
)
def test_a_mismatch_is_explained(spec, value, reason):
    assert spec.is_in(value) is False
    with pytest.raises(ValueError, match=reason):
        spec.assert_is_in(value)


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Bounded(1, 0), "exceeds"),
        (lambda: Bounded(math.nan, 0), "NaN"),
        (lambda: Bounded([0, 0], 1, (3,)), r"shape \[2\], not \[3\]"),
        (lambda: Bounded(0, 256, dtype=torch.uint8), "does not fit"),
        (lambda: Bounded(0, 0.5, dtype=torch.int64), "not whole"),
        (lambda: Unbounded((-2,)), "negative"),
        (lambda: Categorical(0), "positive integer"),
        (lambda: Categorical(300, dtype=torch.uint8), "do not fit"),
        (lambda: Categorical([2, 3]), "MultiCategorical"),
        (lambda: OneHot(3, (2,)), "end in the width 3"),
        (lambda: Choice([]), "at least one"),
        (lambda: Choice([1, 1]), "repeat"),
        (lambda: Choice([1.0, math.nan]), "NaN"),
        (lambda: Composite(a=Unbounded((3,)), shape=(2,)), r"must begin with \[2\]"),
        (lambda: Composite(a=3), "not a spec"),
        (lambda: Composite(shape=(2, 2), names=["a", "a"]), "distinct name"),
        (lambda: stack([Unbounded((2,)), Unbounded((3,))]), "Put each in a Composite"),
        (lambda: OneHot(3, (2, 3)).transpose(0, 1), "must stay whole"),
        (lambda: Categorical(2, (21,)).enumerate(), "too many"),
        (lambda: Bounded(0, 255, (), torch.uint8).encode(256), "256"),
        (lambda: Categorical(3).encode(0.5), "whole"),
        (lambda: Categorical(2).rand(mask=torch.tensor([F, F])), "no legal choice"),
        (lambda: Categorical(2).rand(mask=torch.ones(2)), "must be bool"),
        (lambda: Categorical(2).rand((3,), mask=torch.ones(2, 2).bool()), "does not fit"),
        (lambda: Unbounded().rand(mask=torch.tensor([T])), "takes no mask"),
        (lambda: to_json(NonTensor(example=object())), "no JSON form"),
    ],
)
def test_bad_arguments_are_explained(build, reason):
    with pytest.raises(ValueError, match=reason):
        build()


@pytest.mark.parametrize(
    ("spec", "mask", "legal"),
    [
        (Categorical(4), [F, T, F, T], [1, 3]),
        (MultiCategorical([2, 3]), [F, T, T, F, T], [[1, 0], [1, 2]]),
        (MultiCategorical([2, 1]).expand(2, 2), [[T, T, T], [F, T, T]], [[[0, 0], [1, 0]], [[1, 0], [1, 0]]]),
        (stack([Categorical(1), Categorical(3)]), [T, T, F, T], [[0, 0], [0, 2]]),
        (OneHot([2, 2]), [T, F, T, T], [[T, F, F, T], [T, F, T, F]]),
        (Choice([7, 8, 9]), [T, F, T], [7, 9]),
    ],
)
def test_masked_draws_are_uniform_over_the_legal_actions(spec, mask, legal):
    drawn, counts = spec.rand((2000,), mask=torch.tensor(mask)).unique(dim=0, return_counts=True)
    assert drawn.tolist() == legal
    assert counts.min() > 900


def test_each_row_and_each_entry_has_its_own_mask():
    spec = Composite(move=Categorical(3), force=Bounded(0, 1))
    assert spec.rand((3,), mask={"move": torch.eye(3).bool()})["move"].tolist() == [0, 1, 2]


def test_draws_cover_their_range():
    assert Bounded(-1, 1, (), torch.int8).rand((200,)).unique().tolist() == [-1, 0, 1]
    wide = Bounded(-3e38, 3e38).rand((1000,))
    assert wide.isfinite().all()
    assert 400 < (wide > 0).sum() < 600
    drawn = Bounded([2, -6], [4, -2]).rand((4000,))
    assert drawn.mean(0).tolist() == pytest.approx([3, -4], abs=0.05)
    assert drawn.var(0).tolist() == pytest.approx([1 / 3, 4 / 3], rel=0.06)


def test_cardinality_is_exact():
    assert Composite(a=MultiCategorical([3, 2]), b=OneHot(4), c=Binary(2)).cardinality() == 96
    assert Bounded(0, 255, (10,), torch.uint8).cardinality() == 256**10
    assert Bounded(0, 1).cardinality() == math.inf
    assert MultiCategorical([2, 2]).enumerate().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]


def test_equality_sees_every_difference():
    unlike = [
        *(Bounded(0, 1), Bounded(0, 2), Bounded(0, 1, (1,)), Bounded(0, 1, dtype=torch.float64)),
        *(Categorical(2), Categorical(2, start=1), Binary(dtype=torch.int64), OneHot(4), OneHot([2, 2])),
        *(Composite([Binary()]), Composite({"0": Binary()}), Composite({"0": Unbounded()})),
        *(Composite(shape=(2,)), Composite(shape=(2,), names=["agent"])),
    ]
    assert [[left == right for right in unlike] for left in unlike] == np.eye(
        len(unlike), dtype=bool
    ).tolist()
    assert Composite(a=Binary(), b=Unbounded()) == Composite(b=Unbounded(), a=Binary())


def test_a_spec_shares_no_memory_with_its_arguments_or_results():
    low = torch.zeros(2)
    spec, choice = Bounded(low, 1.0), Choice(torch.eye(2))
    low += 5
    choice.rand().add_(5)
    assert (spec, choice) == (Bounded(0, 1, (2,)), Choice(torch.eye(2)))


def test_a_composite_of_two_by_three_unbinds_along_either_dimension():
    low = torch.arange(6.0).reshape(2, 3)
    spec = Composite(x=Bounded(low, low + 0.5), shape=(2, 3), names=["team", "agent"])
    assert [part["x"].low.tolist() for part in spec.unbind(1)] == [[0, 3], [1, 4], [2, 5]]
    assert [(part.shape, part.names) for part in spec.unbind(0)] == [((3,), ("agent",))] * 2
    assert spec.rand((4,)).names == [None, "team", "agent"]


def test_a_composite_is_a_mapping_with_paths():
    spec = Composite({("a", "b"): Binary(), ("a", "c"): Unbounded()}, d=Categorical(2))
    assert list(spec.leaves()) == [("a", "b"), ("a", "c"), "d"]
    assert list(spec.select(("a", "c")).leaves()) == [("a", "c")]
    assert spec.exclude(("a", "c")) | {("a", "c"): Unbounded()} == spec
    assert (("a", "b") in spec, ("d", "b") in spec) == (True, False)
    with pytest.raises(KeyError, match="the entries are"):
        spec["e"]


def test_projecting_a_tensordict_keeps_its_other_keys_and_leaves_it_unchanged():
    value = TensorDict({"a": {"b": torch.tensor([9]), "c": torch.tensor([9])}, "d": torch.tensor([9])}, [1])
    result = Composite(a={"b": Categorical(3)}).project(value)
    assert [int(result[key]) for key in (("a", "b"), ("a", "c"), "d")] == [2, 9, 9]
    assert (value == 9).all()


def test_unlike_agents_stand_side_by_side():
    walker, driver = Composite(move=Categorical(2)), Composite(move=Bounded(0, 1, (3,)))
    spec = stack([walker, driver])
    assert isinstance(spec, Stacked)
    assert spec.unbind() == (walker, driver)
    value = spec.rand((4,), mask=[{"move": torch.tensor([F, T])}, None])
    assert (value[:, 0]["move"].tolist(), value[:, 1]["move"].shape) == ([1] * 4, (4, 3))
    assert spec.expand(3, 2)[2, 1] == spec.unsqueeze(1).transpose(0, 1)[0, 1] == driver
    assert "At [0]: In 'move'" in spec.mismatch(lazy_stack([driver.rand(), walker.rand()]))
    assert infer(value, 1)[1] == Composite(move=Unbounded((3,)))
    team = Composite(agents=spec, clock=Unbounded())
    team.assert_is_in(team.project(team.rand((2,))), (2,))


def test_alike_specs_stack_into_a_dense_one():
    assert stack([Bounded(0, 1, (2,)), Bounded(0, 5, (2,))], 1) == Bounded(0, [[1, 5], [1, 5]])
    assert stack([Categorical(2), Categorical(5)]) == MultiCategorical([2, 5])


def test_a_variable_dimension_takes_any_length():
    spec = Bounded([0, 5], [1, 6], (-1, 2))
    rows = [torch.tensor([0.5, 5.5]).expand(length, 2) for length in (0, 1, 40)]
    assert all(map(spec.is_in, rows))
    assert not spec.is_in(rows[2].flip(1))
    assert len({len(spec.rand()) for _ in range(20)}) > 1
    assert spec.expand(3, -1, 2).shape == (3, -1, 2)
    assert spec.expand(3, -1, 2)[0] == spec
    ragged = torch.nested.nested_tensor(rows[1:], layout=torch.jagged)
    assert (spec.is_in(ragged), spec.is_in(ragged + 1)) == (True, False)
    assert infer(ragged, 1) == Unbounded((-1, 2))
    spec.assert_is_in(spec.project(ragged + 9), (2,))


def test_objects_live_beside_tensors():
    spec = Composite(prompt=NonTensor(example="hi"), tone=Choice(["calm", "curt"]), score=Unbounded())
    value = spec.rand((20,))
    spec.assert_is_in(value, (20,))
    assert set(value["tone"]) == {"calm", "curt"}
    assert spec.decode(spec.encode({"prompt": ["a", 1], "tone": "calm", "score": 2}))["prompt"] == ["a", 1]


def test_infer_reads_plain_data():
    data = {
        "pixels": np.zeros((2, 2), np.uint8),
        "on": True,
        "speed": 0.5,
        "inner": {"name": "x", "count": 3},
    }
    assert infer(data) == Composite(
        pixels=Bounded(0, 255, (2, 2), torch.uint8),
        on=Binary((), torch.bool),
        speed=Unbounded(),
        inner={"name": NonTensor(example="x"), "count": Unbounded((), torch.int64)},
    )


def test_a_document_of_format_version_1_still_loads():
    spec = {"kind": "bounded", "low": ["-inf", 0], "high": 1.5, "shape": [2], "dtype": "float32"}
    assert from_json(json.dumps({"version": 1, "spec": spec})) == Bounded([-math.inf, 0], 1.5)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (to_json(Binary())[:-4], "not a readable spec"),
        ("[]", "not a readable spec"),
        (to_json(Binary()).replace('"version": 1', '"version": 2'), "format version 2"),
        (to_json(Binary()).replace("binary", "ternary"), "ternary"),
        (to_json(Binary()).replace("int8", "load"), "not a readable spec"),
    ],
)
def test_unreadable_json_is_explained(text, reason):
    with pytest.raises(ValueError, match=reason):
        from_json(text)
