import pytest
import torch
from collector_parts import Counting, Reporter
from torch import nn

import rl_envs
from rl_collectors import EpsilonGreedy, evaluate


def test_short_episodes_are_not_favoured():
    result = evaluate(Counting((1, 100)), None, 10)
    assert result.returns == result.lengths == [1] * 5 + [100] * 5
    assert (result.mean_return, result.cut) == (50.5, 0)


@pytest.mark.parametrize(("episodes", "lengths"), [(1, [3]), (2, [3, 4]), (4, [3, 3, 4, 6])])
def test_exactly_the_episodes_asked_for_are_played(episodes, lengths):
    assert evaluate(Counting(), Reporter(), episodes).lengths == lengths


def test_episode_under_way_is_not_counted():
    env = Counting((5,))
    env.rollout(2)
    assert evaluate(env, None, 2).returns == [5, 5]


def test_endless_episodes_are_cut_and_the_others_are_not():
    result = evaluate(Counting((10**9, 7, 20)), None, 6, max_steps=20)
    assert (result.returns, result.cut) == ([20, 20, 7, 7, 20, 20], 2)


def test_exploration_is_off_and_modes_are_restored():
    env, actions = Counting(), []
    explorer = EpsilonGreedy(nn.Sequential(Reporter(), nn.Identity().eval()), env.action_spec, 1.0)
    explorer.register_forward_hook(lambda module, state, output: actions.append(output["action"]))
    evaluate(env, explorer, 3)
    assert (torch.cat(actions) == 1).all()
    assert [module.training for module in explorer.modules()] == [True, True, True, False]
    assert env.training


def test_seed_repeats_the_result_and_spares_the_global_generator():
    env = rl_envs.make("CartPole-v1", num_envs=2)

    def returns(seed):
        return evaluate(env, lambda state: state.set("action", torch.randint(2, (2,))), 6, seed).returns

    before = torch.get_rng_state()
    first = returns(0)
    assert torch.equal(torch.get_rng_state(), before)
    torch.rand(1)
    assert returns(0) == first != returns(1)


def test_no_episodes_is_an_error():
    with pytest.raises(ValueError, match="at least 1"):
        evaluate(Counting(), None, 0)
