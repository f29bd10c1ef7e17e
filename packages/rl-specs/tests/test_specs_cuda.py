import pytest
import torch

from rl_specs import (
    Binary,
    Bounded,
    Categorical,
    Choice,
    Composite,
    MultiCategorical,
    OneHot,
    Unbounded,
    from_json,
    infer,
    stack,
    to_json,
)

pytestmark = pytest.mark.cuda
DEVICE = "cuda"

SPECS = [
    Bounded([0, 2], [1, torch.inf]),
    Bounded(0, 3, (2,), torch.uint8),
    Unbounded((2,), torch.bfloat16),
    Categorical(3, start=1),
    MultiCategorical([3, 2]),
    Binary(2, torch.bool),
    OneHot([2, 3]),
    Choice([1, 5, 9]),
    Composite(move=Categorical(2), inner={"force": Bounded(0, 1)}),
    stack([Composite(a=Categorical(2)), Composite(b=Binary(2))]),
]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: type(spec).__name__)
def test_a_moved_spec_draws_checks_and_projects_on_its_device(spec):
    moved = spec.to(DEVICE)
    assert moved.device == torch.empty(0, device=DEVICE).device
    assert moved.to("cpu") == spec
    assert from_json(to_json(moved), DEVICE) == moved
    here, there = (each.rand((8,), generator=torch.Generator().manual_seed(0)) for each in (spec, moved))
    for value in (
        there,
        moved.rand((8,), generator=torch.Generator(DEVICE)),
        moved.project(moved.zero((8,))),
    ):
        moved.assert_is_in(value, (8,))
        assert infer(value, 1).device == moved.device
    assert moved.expand(4, *spec.shape)[1] == moved
    assert infer(moved.encode(spec.decode(here[0]))).device == moved.device
    if spec.cardinality() < 100:
        assert (there.cpu() == here).all()
        assert (moved.enumerate().cpu() == spec.enumerate()).all()


@pytest.mark.parametrize("mask_device", ["cpu", DEVICE])
@pytest.mark.parametrize(
    ("spec", "mask", "expected"),
    [
        (Categorical(3), [0, 0, 1], 2),
        (MultiCategorical([2, 2]), [0, 1, 1, 0], [1, 0]),
        (MultiCategorical([2]).expand(2, 1), [[0, 1], [1, 0]], [[1], [0]]),
        (OneHot(2), [0, 1], [False, True]),
    ],
)
def test_masked_draws_land_on_the_specs_device(spec, mask, expected, mask_device):
    moved = spec.to(DEVICE)
    drawn = moved.rand((4,), mask=torch.tensor(mask, device=mask_device).bool())
    assert (drawn.device, drawn.tolist()) == (moved.device, [expected] * 4)
