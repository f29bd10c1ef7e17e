from dataclasses import dataclass

import pytest
import torch

from rl_specs import Bounded, Categorical, Composite


def test_refined_names_reach_nested_specs_and_never_replace_a_name():
    inner = Composite(x=Categorical(2, (3, 4, 5)), shape=(3, 4, 5), names=[None, None, "hand"])
    spec = Composite(inner=inner, shape=(3, 4), names=[None, None]).refine_names(..., "agent")
    assert spec.refine_names("team", ...)["inner"].names == ("team", "agent", "hand")
    assert spec.rand().names == [None, "agent"]
    for names in [("team", "other"), ("team", None), ("team",)]:
        with pytest.raises(ValueError, match="do not refine"):
            spec.refine_names(*names)


@dataclass
class Move:
    speed: object
    gear: object


def test_a_dataclass_is_taken_as_a_value_and_given_by_decode():
    spec = Composite(speed=Bounded(0.0, 1.0, ()), gear=Categorical(3), container=Move).to("cpu")
    assert spec.decode(spec.encode(Move(0.5, 2))) == Move(0.5, 2)
    assert spec.is_in(Move(torch.tensor(0.5), torch.tensor(2)))
    assert spec.project(Move(torch.tensor(7.0), torch.tensor(2)))["speed"] == 1
    assert spec.select("gear").container is None
    with pytest.raises(ValueError, match="fields"):
        Composite(speed=Categorical(2), container=Move)


def test_container_may_still_name_an_entry():
    assert list(Composite(container=Categorical(2))) == ["container"]
