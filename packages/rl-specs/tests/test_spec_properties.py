"""Laws that hold for every spec."""

import json
import math

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from tensordict import TensorDictBase

from rl_specs import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    NonTensor,
    OneHot,
    Unbounded,
    from_json,
    infer,
    stack,
    to_json,
)

FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
batches = st.sampled_from([(), (1,), (3,), (2, 2)])


def numbered(shape):
    return torch.arange(math.prod(shape)).reshape(shape)


@st.composite
def tensor_specs(draw, lead=()):
    """Bounds differ by element, so that an operation which moves them wrongly shows."""
    shape = (lead + draw(shapes))[: max(3, len(lead))]
    dtype, at = draw(st.sampled_from(FLOATS + INTEGERS)), numbered(shape)
    builders = [
        lambda: Bounded(3 * at, 3 * at + 1, shape, dtype),
        lambda: Bounded(
            torch.where(at % 2 == 0, -math.inf, 1.0), torch.where(at % 3 == 0, math.inf, 2.0), shape, dtype
        ),
        lambda: Unbounded(shape, dtype),
        lambda: Categorical(3, shape, dtype, start=2),
        lambda: MultiCategorical(at + 1, dtype=dtype, start=at % 3),
        lambda: Binary(shape, draw(st.sampled_from([dtype, torch.bool]))),
        lambda: OneHot(3, (*shape, 3), dtype),
        lambda: OneHot([2, 3], (*shape, 5)),
        lambda: Choice([1, 5, 9], shape, dtype),
        lambda: Choice(torch.tensor([[0.5, 1.0], [1.0, 0.5]]), (*shape, 2)),
    ]
    return builders[draw(st.integers(0, len(builders) - 1))]()


@st.composite
def composites(draw):
    shape = draw(shapes)
    names = draw(st.sampled_from([None, ["x", "y", "z"][: len(shape)]]))
    inner = Composite([draw(tensor_specs(shape))], shape=shape, names=names)
    return Composite(first=draw(tensor_specs(shape)), inner=inner, shape=shape, names=names)


def object_specs():
    return st.builds(NonTensor, shapes, st.just("text")) | st.builds(Choice, st.just(["a", "b"]), shapes)


def unlike_agents():
    parts = [Composite(place=Bounded(0, 1, (2,))), Composite(place=Bounded(2, 3, (3,)), gear=Categorical(2))]
    return st.sampled_from([stack(parts), stack([stack(parts), stack(parts[::-1])])])


dense = tensor_specs() | composites()
variable = st.sampled_from([Bounded([0, 5], [1, 6], (-1, 2)), Categorical(4, (2, -1)), Unbounded((-1,))])
specs = st.one_of(tensor_specs(), tensor_specs(), composites(), object_specs(), unlike_agents(), variable)


def equal(left, right):
    if isinstance(left, torch.Tensor):
        return left.dtype == right.dtype and torch.equal(left, right)
    if isinstance(left, TensorDictBase):
        return left.shape == right.shape and bool((left == right).all())
    return left.tolist() == right.tolist()


@given(specs, batches)
def test_draws_are_members_that_repeat_with_the_seed_and_project_to_themselves(spec, batch):
    value, again = (spec.rand(batch, generator=torch.Generator().manual_seed(1)) for _ in range(2))
    spec.assert_is_in(value, batch)
    assert spec.is_in(value) is True
    assert equal(value, again)
    assert equal(spec.project(value), value)
    spec.assert_is_in(spec.project(spec.zero(batch)), batch)


@given(tensor_specs(), st.lists(st.floats() | st.floats(-5, 99), min_size=1, max_size=5), st.booleans())
def test_whatever_project_returns_is_a_member(spec, numbers, single):
    numbers = torch.tensor(numbers, dtype=torch.float32 if single else torch.float64)
    spec.assert_is_in(spec.project(numbers[numbered((2, *spec.shape)) % len(numbers)]), (2,))


@given(specs)
@example(Choice([1, 5], dtype=torch.bfloat16))
def test_decoding_and_encoding_are_inverse(spec):
    value = spec.rand()
    assert equal(spec.encode(spec.decode(value)), value)


@given(specs)
def test_json_and_clones_give_an_equal_spec(spec):
    text = to_json(spec)
    json.loads(text, parse_constant=pytest.fail)
    assert from_json(text) == spec == spec.clone() == spec.to("cpu")
    assert repr(from_json(text)) == repr(spec)


OPERATIONS = [
    lambda x: x[0],
    lambda x: x[-1:],
    lambda x: x[None],
    lambda x: x[:, 0],
    lambda x: x[..., -1],
    lambda x: x[torch.tensor([0, -1, 0])],
    lambda x: x[torch.arange(x.shape[0]) % 2 == 0],
    lambda x: x.expand(2, *x.shape),
    lambda x: x.expand(*[4 if size == 1 else size for size in x.shape]) if x.ndim else x.expand(1),
    lambda x: x.reshape(-1),
    lambda x: x.flatten(0, 1),
    lambda x: x.unflatten(0, (1, x.shape[0])),
    lambda x: x.squeeze(),
    lambda x: x.squeeze(0),
    lambda x: x.unsqueeze(0),
    lambda x: x.unsqueeze(-1),
    lambda x: x.permute(1, 0, *range(2, x.ndim)),
    lambda x: x.transpose(0, -1),
    lambda x: x.unbind(0)[-1],
    lambda x: x.unbind(-1)[0],
    lambda x: x.clone(),
]


@settings(max_examples=30)
@given(dense)
def test_each_operation_on_a_spec_agrees_with_the_same_on_its_sample(spec):
    value = spec.rand()
    for operation in OPERATIONS:
        try:
            shape = operation(torch.empty(spec.shape)).shape
        except (IndexError, RuntimeError):
            with pytest.raises((IndexError, RuntimeError)):
                operation(spec)
            continue
        if (result := attempted(operation, spec)) is None:
            assert isinstance(spec, OneHot | Choice)
            continue
        assert result.shape == shape
        # TensorDict lacks some operations that begin or end at shape ().
        if isinstance(spec, Composite) and not (spec.ndim and shape):
            result.assert_is_in(result.rand(), ())
            continue
        moved = operation(value)
        result.assert_is_in(moved, ())
        if isinstance(spec, Composite):
            assert list(result.names) == list(result["inner"].names) == list(moved.names)
        if isinstance(spec, Bounded):
            assert torch.equal(result.low, operation(spec.low))


def attempted(operation, spec):
    """None if the operation would break up a code or an option."""
    try:
        return operation(spec)
    except ValueError as error:
        if "must stay whole" not in str(error):
            raise
        return None


@pytest.mark.parametrize(
    "spec", [Bounded(0, 1), Categorical(3), Composite(x=Binary()), NonTensor()], ids=repr
)
def test_a_spec_of_shape_nothing_expands_clones_and_moves_like_its_sample(spec):
    for operation in (lambda x: x.expand(2, 3), lambda x: x.clone(), lambda x: x.to("cpu")):
        operation(spec).assert_is_in(operation(spec.rand()), ())
    assert spec.expand(2, 3)[1, 2] == spec


@given(dense, st.sampled_from([torch.float64, torch.int64]))
def test_a_cast_spec_holds_the_cast_sample(spec, dtype):
    leaves = spec.leaves().values() if isinstance(spec, Composite) else [spec]
    # Cutting off the fractions could merge the options of a Choice, which is refused.
    assume(dtype.is_floating_point or not any(isinstance(leaf, Choice) for leaf in leaves))
    spec.to(dtype).assert_is_in(spec.rand((3,)).to(dtype), (3,))


@settings(max_examples=30)
@given(specs)
def test_enumerate_lists_each_member_once(spec):
    assume(spec.cardinality() <= 100)
    members = spec.enumerate()
    spec.assert_is_in(members, (spec.cardinality(),))
    assert len({repr(spec.decode(member)) for member in members.unbind(0)}) == spec.cardinality()


@given(dense, batches)
def test_an_inferred_spec_holds_its_data(spec, batch):
    value = spec.rand(batch)
    inferred = infer(value, len(batch))
    assert (inferred.shape, inferred.dtype) == (spec.shape, spec.dtype)
    inferred.assert_is_in(value, batch)


@given(dense)
def test_stacking_what_was_unbound_holds_the_same_values(spec):
    assume(spec.ndim and attempted(lambda x: x[0], spec) is not None)
    assert stack(spec.unbind(0)) == spec or any(spec.names)
    stack(spec.unbind(0)).assert_is_in(spec.rand((2,)), (2,))
