"""Every action of a run lies in the env's spec and within its mask."""

import pytest
import torch
from tensordict import TensorDict

import rl_trainers
from rl_envs import Env, EnvSpecs
from rl_envs.columns import from_tensordict, leaves, map_leaves
from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, OneHot, Unbounded
from rl_trainers import RunError
from rl_trainers.networks.actions import Actions, arranged

T, F = True, False
LARGEST = torch.finfo(torch.float32).max
# An action's spec, its mask, and whether some actions keep to that.
SPACES = {
    "bits": (Binary(2), [T, F, F, T], lambda a: (a == torch.tensor([0, 1])).all()),
    "nested": (
        Composite(z=OneHot(3), arm=Composite([MultiCategorical([2, 2]), Categorical(2)])),
        {"z": [F, T, T], "arm": {"0": [F, T, T, T]}},
        lambda a: not a["z"][:, 0].any() and a["arm"]["0"][:, 0].all(),
    ),
    "hybrid": (
        Composite(gear=Categorical(3), push=Bounded(-0.1, 0.1, (2,), torch.float64)),
        {"gear": [T, F, T]},
        lambda a: (a["gear"] != 1).all(),
    ),
    "whole": (Bounded(-3, 4, (2,), torch.int8), None, lambda a: True),
    "huge": (Bounded(50, LARGEST, (2,)), None, lambda a: (a < 60).all()),
    "misnamed": (Composite(gear=Categorical(3)), {"gears": [T, F, T]}, None),
    "short": (MultiCategorical([2, 3]), [T, T, F], None),
    "real": (Bounded(0, 1, (2,)), [T, F], None),
}
TINY = {"steps": 32, "num_envs": 2, "rollout_steps": 8, "hidden": [4], "eager": True}
REPLAY = {"warmup_steps": 8, "batch_size": 4, "updates_per_step": 0.125}
SETTINGS = {
    "ppo": {"epochs": 1},
    "a2c": {},
    "dreamer": REPLAY | {"sequence_length": 2, "dreams": 2, "horizon": 2},
}


class Strict(Env):
    seen = set()  # noqa: RUF012

    def __init__(self, space, **options):
        action, mask, self.allows = SPACES[space]
        self.mask = {} if mask is None else {"action_mask": map_leaves(torch.tensor, mask)}
        flags = map_leaves(lambda leaf: Binary(leaf.shape, torch.bool), self.mask)
        super().__init__(EnvSpecs(Composite({"observation": Unbounded(2), **flags}), action), **options)

    def _reset(self, rows):
        masks = map_leaves(lambda leaf: leaf.repeat(len(rows), 1), self.mask)
        return {"observation": torch.randn(len(rows), 2, generator=self.generator), **masks}

    def _step(self, action, rows):
        self.action_spec.assert_is_in(action)
        assert self.allows(action)
        self.seen.update(str(leaf.tolist()) for _, leaf in leaves(from_tensordict(action)))
        ends = {"terminated": torch.zeros_like(rows).bool(), "truncated": torch.ones_like(rows).bool()}
        return self._reset(rows) | ends | {"reward": torch.ones(len(rows))}


def train(folder, algorithm, space):
    settings = TINY | SETTINGS.get(algorithm, REPLAY) | {"env_options": {"space": space}}
    return rl_trainers.train(algorithm, env=f"{__name__}:Strict", out=folder, quiet=True, **settings)


CASES = [
    (name, space)
    for name in ("ppo", "sac", "td3", "dreamer")
    for space in ("bits", "nested", "hybrid", "whole")
]
CASES += [(name, space) for name in ("dqn", "rainbow", "neural-ts") for space in ("bits", "nested")]


@pytest.mark.parametrize(("algorithm", "space"), [*CASES, ("tqc", "nested"), ("a2c", "huge")])
def test_actions_keep_to_the_spec_and_the_mask_in_training_and_evaluation(tmp_path, algorithm, space):
    Strict.seen.clear()
    trainer = train(tmp_path, algorithm, space)
    assert trainer.algorithm.updates
    assert trainer.evaluate(2) == [1, 1]
    assert len(Strict.seen) > (space != "bits")


@pytest.mark.parametrize(
    ("algorithm", "space", "message"),
    [
        ("ppo", "misnamed", "action_mask.gears .* of the same name: action.gear"),
        ("dqn", "short", r"action_mask is torch.bool \[3\], but action needs 5"),
        ("sac", "real", "a mask goes with a discrete action"),
        ("sac", "huge", "without finite bounds"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(tmp_path, algorithm, space, message):
    with pytest.raises(RunError, match=message):
        train(tmp_path, algorithm, space)


def test_without_a_range_an_action_is_measured_from_the_member_nearest_to_zero():
    spec, output = (
        Bounded(torch.tensor([0.0, 50.0, -1e9]), torch.tensor([1e9, torch.inf, 1e9])),
        torch.ones(1, 3),
    )
    assert Actions(arranged(spec, 2)).to_env(output).tolist() == [[1, 51, 1]]
    assert Actions(arranged(spec, 1)).to_env(output).tolist() == [[1e9, 50, 1e9]]


def test_the_largest_whole_action_does_not_wrap_around():
    actions = Actions(Bounded(0, 2**31 - 1, (1,), torch.int32))
    assert actions.to_env(torch.tensor([[1e12], [2.4]])).tolist() == [[2**31 - 1], [2]]


def test_the_parts_of_an_action_are_known_by_name():
    spec, output = Composite(b=Bounded(0, 1, ()), a=Bounded(0, 1, ())), torch.tensor([[-1.0, 1.0]])
    assert (Actions(arranged(spec, 2)).to_env(output) == TensorDict(a=[0.0], b=[1.0], batch_size=1)).all()
    assert (Actions(arranged(spec, 1)).to_env(output) == TensorDict(a=[1.0], b=[0.0], batch_size=1)).all()
