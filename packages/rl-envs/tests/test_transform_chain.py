"""What holds for every transform, alone and in a chain."""

import copy
import pickle

import numpy as np
import pytest
import torch
from transform_cases import ALL, OTHERS, REPLAYABLE, Counting

from rl_envs import make
from rl_envs import transforms as T
from rl_specs import Categorical


@pytest.mark.parametrize("name", REPLAYABLE | OTHERS)
def test_one_envs_ending_does_not_cut_the_others_episode(name):
    done = Counting(ALL[name]()).rollout(12)["next", "done"]
    assert [(row.nonzero()[:, 0] + 1).tolist() for row in done] == [[4, 8, 12], [6, 12]]


@pytest.mark.parametrize("outer", [[], ["noops", "repeat"]], ids=["alone", "on-some-rows"])
@pytest.mark.parametrize("name", ALL)
def test_data_keeps_to_the_specs_and_resumes_exactly(name, outer):
    env, other = (Counting(*[ALL[each]() for each in [name, *outer]], lengths=(7, 17, 12)) for _ in range(2))
    earlier = env.rollout(5)
    kept = earlier.clone()
    other.load_state_dict(env.state_dict())
    rollout = env.rollout(9)
    assert (rollout == other.rollout(9)).all()
    assert (earlier == kept).all()
    env.state_spec.assert_is_in(rollout)
    env.specs.step.assert_is_in(rollout["next"])


@pytest.mark.parametrize("name", REPLAYABLE)
def test_a_call_on_stored_steps_gives_what_the_env_would_have(name):
    raw, live = Counting().rollout(7), Counting(ALL[name]()).rollout(7)
    raw["note"] = "text"
    before = raw.clone()
    replayed = ALL[name]()(raw)
    assert np.all(np.array(replayed["note"]) == "text")
    assert (replayed.exclude("note") == live).all()
    assert (raw.exclude("note") == before.exclude("note")).all()


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda chain: pickle.loads(pickle.dumps(chain))])
def test_a_copy_for_a_worker_shares_nothing_with_the_original(copier):
    chain = [T.Scale(2), T.Normalize(), T.NormalizeReward(), T.FrameStack(2)]
    env = Counting(*chain)
    copies = copier(chain)
    expected = env.rollout(5)
    chain[0].scale.zero_()
    assert (Counting(*copies).rollout(5) == expected).all()
    assert copies[1].statistics()["observation.count"] == chain[1].statistics()["observation.count"] == 13


@pytest.mark.parametrize("name", ["frames", "repeat", "limit", "skill", "normalize", "rescale"])
def test_a_transform_that_cannot_work_on_stored_steps_says_so(name):
    with pytest.raises((TypeError, ValueError), match=r"stored steps|to an env first"):
        ALL[name]()(Counting().rollout(2))


def test_per_agent_flags_and_rewards_pass_through_a_chain():
    chain = [T.FrameStack(2, dim=-1), T.Normalize(), T.Repeat(2), T.NormalizeReward()]
    env = make("probe/TeamCue", 4, seed=0, agents=3, delay=3, absent=True, transforms=chain)
    after = env.rollout(4, env.expert)["next"]
    assert after["observation", "agent"].shape == (4, 4, 3, 12)
    assert after["done"].tolist() == [[False, True] * 2] * 4
    torch.testing.assert_close(after["agent_reward", "agent"].sum(-1), after["reward"])


def test_gradients_flow_through_transforms():
    env = make(
        "native/Pendulum-v1", 2, transforms=[T.RescaleAction(), T.Normalize(), T.FrameStack(2), T.Repeat(2)]
    )
    push = torch.zeros(2, 1, requires_grad=True)
    for _ in range(2):
        env.rollout(3, lambda state: state.set("action", push), grad=True)[
            "next", "observation"
        ].sum().backward()
    assert (push.grad != 0).all()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: T.Clip(0, 1, key="observaton"), "nearest are 'observation'"),
        (lambda: T.Exclude("reward"), "cannot remove"),
        (lambda: T.Rename("info", "done"), "belongs to the env"),
        (lambda: T.Map(torch.sum), "a row for each env"),
        (lambda: T.Scale([1, 2]), "Scale does not fit 'observation'"),
        (lambda: T.Stack(["observation", "info"]), "Stack does not fit"),
        (lambda: T.WeightedSum([1, 2]), "weights have shape"),
        (lambda: T.Resize(8), "is no image"),
        (lambda: T.FrameStack(0), "at least 1"),
        (lambda: T.FrameStack(2, key="reward"), "Unknown entry 'reward'"),
        (lambda: T.GoalDistance(torch.zeros(1)), "one shape"),
        (lambda: T.DiscretizeAction(2000, joint=True), "over 1,048,576"),
        (lambda: T.MapAction(torch.neg, Categorical(2)), "does not give an action"),
        (lambda: T.MaskActions(None), "Only categorical"),
        (lambda: T.EndOfLife("lives"), "info_keys"),
        (lambda: T.ToDevice("meta"), "Make it with device='meta'"),
        (T.Opponent, "turn-based"),
    ],
)
def test_a_transform_that_does_not_fit_is_refused_at_once(build, message):
    with pytest.raises(ValueError, match=message):
        Counting(build())


def test_a_key_that_stored_steps_lack_is_refused():
    with pytest.raises(ValueError, match="Unknown entry 'pixels'"):
        T.ToFloat("pixels")(Counting().rollout(2))


def test_removed_transforms_leave_the_bare_env_and_can_be_appended_again():
    chain = [T.FrameStack(3), T.Flatten()]
    env = make("native/CartPole-v1", 2, seed=0, transforms=chain)
    expected = env.rollout(4)
    assert env.remove_transforms() == chain
    assert env.rollout(1)["observation"].shape == (2, 1, *env.observation_spec.shape) == (2, 1, 4)
    assert (env.append(*chain).seed(0).rollout(4) == expected).all()
