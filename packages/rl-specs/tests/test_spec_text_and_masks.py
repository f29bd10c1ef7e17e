"""Text as bytes, masks of bits, and bounds too large to be meant."""

import pytest
import torch

from rl_specs import Binary, Bounded, Text, from_json, to_json

LARGEST = torch.finfo(torch.float32).max


def test_text_is_padded_utf8_and_is_cut_at_a_whole_character():
    spec = Text(4)
    assert spec.encode("hé").tolist() == [104, 195, 169, 0]
    assert spec.decode(spec.encode(["go", "abcé", ""])) == ["go", "abc", ""]


def test_text_stays_text_through_json_and_expansion():
    assert from_json(to_json(Text(4))) == Text(4) != Bounded(0, 255, (4,), torch.uint8)
    assert Text(4).expand(3, 4)[0] == Text(4)


def test_a_mask_of_bits_says_for_each_whether_it_may_be_off_and_on():
    mask = torch.tensor([True, False, False, True, True, True])
    drawn = Binary(3).rand((100,), mask=mask, generator=torch.Generator().manual_seed(0))
    assert drawn.unique(dim=0).tolist() == [[0, 1, 0], [0, 1, 1]]


def test_a_mask_of_bits_may_have_a_row_for_each_agent():
    mask = torch.tensor([[True, False, False, True], [False, True, False, True]])
    assert Binary((2, 2)).rand((5,), mask=mask.expand(5, 2, 4)).tolist() == [[[0, 1], [1, 1]]] * 5


@pytest.mark.parametrize(
    ("low", "high", "dtype", "finite"),
    [
        (0, LARGEST, torch.float32, False),
        (-1e10, 5, torch.float32, False),
        (-1e300, 1e300, torch.float64, False),
        (0, 65504, torch.float16, False),
        (0, 2**31 - 1, torch.int32, False),
        (-1e6, 1e6, torch.float32, True),
        (1e9, 2e9, torch.float32, True),
        (0, 255, torch.uint8, True),
    ],
)
def test_a_huge_bound_is_no_range(low, high, dtype, finite):
    spec = Bounded(low, high, (), dtype)
    drawn = spec.rand((200,), generator=torch.Generator().manual_seed(0))
    assert spec.finite.item() is finite
    assert spec.is_in(drawn)
    if dtype.is_floating_point:
        assert (drawn.abs().max() < 20).item() is not finite
