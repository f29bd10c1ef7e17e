"""Adapters against their real packages, mostly by replaying our rollout in the bare simulator."""

import gymnasium
import mo_gymnasium
import numpy as np
import pettingzoo
import pyspiel
import pytest
import torch
import vmas
from counting_simulators import CountingParallel
from gymnasium import spaces

from rl_envs import check_env, make, wrap

close = np.testing.assert_allclose


@pytest.mark.parametrize(
    ("id", "options"),
    [
        ("mo_gymnasium:deep-sea-treasure-v0", {}),
        ("pettingzoo/mpe/simple_speaker_listener-v4", {"max_cycles": 4, "continuous_actions": True}),
        ("pettingzoo/classic/connect_four-v3", {}),
        ("vmas/simple_tag", {"max_steps": 4, "continuous_actions": False}),
        ("openspiel/leduc_poker", {}),
        ("openspiel/goofspiel", {"num_cards": 3}),
    ],
)
def test_check_env_passes(id, options):
    with make(id, 2, **options) as env:
        check_env(env, steps=10)
        assert env.rollout(100 if "four" in id or "sea" in id else 10)["next", "done"].any()


@pytest.mark.parametrize("pixels", [True, "with_state"])
def test_pixels_are_the_rendered_frames(pixels):
    env = make("CartPole-v1", 2, seed=0, pixels=pixels)
    last = env.rollout(2)["next", "observation"][:, -1]
    assert torch.equal(last if pixels is True else last["pixels"], env.render())
    assert env.render().shape == (2, 400, 600, 3)


def test_rendering_without_a_render_mode_is_explained():
    with pytest.warns(UserWarning, match="render"), pytest.raises(ValueError, match="render_mode"):
        make("CartPole-v1").render()


def test_gymnasiums_numpy_cartpole_keeps_running_rows_when_others_end():
    rollout = wrap(gymnasium.make_vec("CartPole-v1", 4), seed=0).rollout(60)
    before, after = rollout["observation"], rollout["next", "observation"]
    close(after[..., 0], before[..., 0] + 0.02 * before[..., 1], atol=1e-6)
    assert rollout["next", "done"].sum() > 4
    assert before[rollout["is_init"]].abs().max() <= 0.05


def test_multi_objective_rewards_are_vectors_unless_scalarised():
    id = "deep-sea-treasure-v0"
    rollout, bare = make(f"mo_gymnasium:{id}", seed=0).rollout(40)[0], mo_gymnasium.make(id)
    for step in rollout:
        if step["is_init"]:
            bare.reset()
        close(step["next", "reward"], bare.step(int(step["action"]))[1])
    scalar = wrap(mo_gymnasium.wrappers.LinearReward(bare, np.array([1.0, 0.5])), seed=0).rollout(40)[0]
    close(scalar["next", "reward"], rollout["next", "reward"] @ torch.tensor([1.0, 0.5]), rtol=1e-6)
    vector = mo_gymnasium.wrappers.vector.MOSyncVectorEnv([lambda: mo_gymnasium.make(id)])
    assert (wrap(vector, seed=0).rollout(40)[0] == rollout).all()


def test_mpe_groups_hold_what_each_agent_got():
    env = make("pettingzoo/mpe/simple_adversary-v3", seed=0, max_cycles=4, global_state=True)
    assert env.groups == {"adversary": ["adversary_0"], "agent": ["agent_0", "agent_1"]}
    bare = pettingzoo.make("parallel", "mpe/simple_adversary-v3", max_cycles=4)
    bare.reset(seed=0)
    places = {name: (group, i) for group, names in env.groups.items() for i, name in enumerate(names)}
    for time, step in enumerate(env.rollout(8)[0]):
        seen, rewards, *_ = bare.step({n: int(step["action", g][i]) for n, (g, i) in places.items()})
        after = step["next"]
        for name, (group, i) in places.items():
            close(after["observation", group][i], seen[name])
            close(after["agent_reward", group][i], rewards[name], rtol=1e-6)
        close(after["global_state"], bare.state())
        assert (after["terminated"], after["truncated"]) == (False, time % 4 == 3)
        assert after["present"].all()
        if not bare.agents:
            bare.reset()


class Shifts(pettingzoo.ParallelEnv):
    """Worker 1 joins after step 1. Worker 0 leaves with a reward of 5 at step 2, and worker 1 at step 3."""

    possible_agents = ("worker_0", "worker_1")

    def observation_space(self, agent):
        return spaces.Discrete(9)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, ["worker_0"]
        return {"worker_0": 7}, {"worker_0": {}}

    def step(self, actions):
        assert list(actions) == self.agents
        self.time += 1
        self.agents = list(self.possible_agents[self.time - 1 :])
        gone = {agent: agent not in self.agents for agent in [*actions, *self.agents]}
        rewards = {agent: 5.0 * left for agent, left in gone.items()}
        return dict.fromkeys(gone, self.time), rewards, gone, dict.fromkeys(gone, False), {}


def test_agents_join_late_and_get_their_last_reward():
    rollout = wrap(Shifts()).rollout(4)[0]
    assert rollout["observation", "worker"].tolist() == [[7, 0], [1, 1], [2, 2], [7, 0]]
    assert rollout["present", "worker"].tolist() == [[1, 0], [1, 1], [0, 1], [1, 0]]
    assert rollout["next", "agent_reward", "worker"].tolist() == [[0, 0], [5, 0], [0, 5], [0, 0]]
    assert rollout["next", "terminated"].tolist() == [False, False, True, False]


@pytest.mark.parametrize("id", ["pettingzoo/classic/tictactoe-v3", "openspiel/tic_tac_toe"])
def test_the_second_player_wins_tic_tac_toe(id):
    moves = iter([0, 3, 1, 4, 8, 5, 0])
    rollout = make(id).rollout(7, lambda state: state.set("action", torch.tensor([next(moves)])))[0]
    assert rollout["player"].tolist() == [0, 1, 0, 1, 0, 1, 0]
    assert rollout["action_mask"].sum(-1).tolist() == [9, 8, 7, 6, 5, 4, 9]
    assert rollout["next", "reward"].tolist() == rollout["next", "terminated"].tolist() == [0] * 5 + [1, 0]
    assert rollout["next", "agent_reward"][5].tolist() == [-1, 1]


def test_openspiel_chance_gives_kuhn_poker_its_known_value():
    after = wrap(pyspiel.load_game("kuhn_poker"), seed=0).rollout(3000)["next"]
    # Under uniform play the first player wins 1/8 a game. A game's deviation is 1.45.
    assert after["agent_reward"][after["done"]][:, 0].mean() == pytest.approx(0.125, abs=0.12)
    assert not after["agent_reward"].sum(-1).any()


def test_a_simultaneous_move_is_hidden_from_the_next_player():
    rollout = make("openspiel/matrix_rps", 30, seed=0).rollout(2)
    first, second = rollout["action"].T
    assert len(rollout["observation"][:, 1].unique(dim=0)) == 1
    assert torch.equal(rollout["next", "reward"][:, 1], ((second - first + 1) % 3 - 1).float())


def test_vmas_repeats_the_bare_simulator_while_another_instance_runs():
    env, other = (make("vmas/balance", 2, seed=seed, max_steps=3) for seed in (0, 1))
    parts = [each.rollout(2) for each in (env, other) * 3]
    rollout, bare = torch.cat(parts[::2], 1), vmas.make_env("balance", 2, max_steps=3)
    bare.reset(seed=0)
    for time, step in enumerate(rollout.unbind(1)):
        seen, rewards, *_ = bare.step(list(step["action", "agent"].unbind(1)))
        close(step["next", "observation", "agent"], torch.stack(seen, 1))
        close(step["next", "agent_reward", "agent"], torch.stack(rewards, 1))
        if time == 2:
            bare.reset()
    assert rollout["next", "truncated"][0].tolist() == [False, False, True] * 2


def test_vmas_restarts_only_the_env_that_ended():
    env = make("vmas/simple", 2, seed=0, max_steps=4)
    env.reset()
    env.simulator.steps[0] = 2
    rollout = env.rollout(6)
    assert rollout["next", "done"].nonzero().tolist() == [[0, 1], [0, 5], [1, 3]]
    joined = (rollout["observation", "agent"][:, 1:] == rollout["next", "observation", "agent"][:, :-1]).all(
        -1
    )
    assert torch.equal(joined[..., 0], ~rollout["is_init"][:, 1:])


def test_vmas_gives_gradients_rollout_after_rollout():
    env, push = make("vmas/simple", 2, seed=0, grad_enabled=True), torch.zeros(2, requires_grad=True)
    for _ in range(2):
        rollout = env.rollout(3, lambda s: s.set(("action", "agent"), push.expand(2, 1, 2)), grad=True)
        assert torch.autograd.grad(rollout["next", "reward"].sum(), push)[0].abs().min() > 0


def test_an_action_that_the_env_dictates_replaces_the_policys():
    class Dictating(CountingParallel):
        def reset(self, seed=None, options=None):
            return super().reset()[0], {"agent_0": {"env_defined_actions": 2}, "agent_1": {}}

    def idle(state):
        return state.set(("action", "agent"), torch.zeros(1, 2, dtype=torch.long))

    assert wrap(Dictating(0)).rollout(5, idle)["next", "reward"].tolist() == [[2, 0, 0, 0, 2]]
