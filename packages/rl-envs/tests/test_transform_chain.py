"""Transforms on an env whose observation is (env, episode, step), and whose episodes differ in length."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rl_envs import Env, EnvSpecs, make
from rl_envs import transforms as T
from rl_specs import Bounded, Categorical, Composite, MultiCategorical, Unbounded


class Counting(Env):
    """The reward is the step's number. A life is lost every second step. `taken` is the last action."""

    restorable = True

    def __init__(self, *transforms, lengths=(4, 6), action=None):
        action = Bounded([0.0, -4.0], [2.0, 4.0]) if action is None else action
        state = Composite(observation=Bounded(0.0, 1000.0, (3,)), info={"lives": Unbounded()})
        super().__init__(EnvSpecs(state, action, outcome=Composite(taken=action)), num_envs=len(lengths))
        self.lengths = torch.tensor(lengths)
        self.counts = torch.tensor([[row, -1.0, 0.0] for row in range(len(lengths))])
        self.append(*transforms).seed(0)

    def _reset(self, rows):
        self.counts[rows] = self.counts[rows] * torch.tensor([1, 1, 0]) + torch.tensor([0, 1, 0])
        return self.shown(rows)

    def _step(self, action, rows):
        self.counts[rows, 2] += 1
        ended = self.counts[rows, 2] >= self.lengths[rows]
        flags = {"terminated": ended, "truncated": torch.zeros_like(ended)}
        return {**self.shown(rows), **flags, "reward": self.counts[rows, 2], "taken": action}

    def shown(self, rows):
        return {"observation": self.counts[rows], "info": {"lives": 9 - self.counts[rows, 2] // 2}}

    def _save(self):
        return self.counts.clone()

    def _load(self, saved):
        self.counts = saved.clone()


def always(action, **extras):
    def policy(state):
        for key, value in {"action": action, **extras}.items():
            value = torch.as_tensor(value)
            state[key] = value.expand(len(state), *value.shape)
        return state

    return policy


def steps(observation):
    return observation[..., 2].tolist()


def first_two(observation):
    return observation[:, :2]


REPLAYABLE = {
    "map": lambda: T.Map(first_two, out="pair"),
    "cast": lambda: T.Cast(torch.int32),
    "flatten": lambda: T.Flatten(key="info"),
    "permute": lambda: T.Permute([0]),
    "scale": lambda: T.Scale([1, -2, 3], 5),
    "clip": lambda: T.Clip(1, 2),
    "clip-reward": lambda: T.Clip(high=2, key="reward"),
    "sign": T.Sign,
    "weighted": lambda: T.WeightedSum([1, 2, 3], key="observation", out="reward"),
    "rename": lambda: T.Rename(("info", "lives"), "lives"),
    "select": lambda: T.Select("lives", key="info"),
    "exclude": lambda: T.Exclude("info", "taken"),
    "combine": lambda: T.Combine(torch.mul, ["reward", "info"], "product"),
    "concatenate": lambda: T.Concatenate(["observation", "info"]),
    "stack": lambda: T.Stack(["observation", "observation"], dim=-1),
    "hash": T.Hash,
    "defaults": lambda: T.Defaults({"taken": 0, "task": 3, "observation": 0}),
    "finite": T.CheckFinite,
    "device": lambda: T.ToDevice("cpu"),
    "goal": lambda: T.GoalDistance(torch.ones(3), progress=True),
}
OTHERS = {
    "frames": lambda: T.FrameStack(3),
    "joined-frames": lambda: T.FrameStack(2, dim=0),
    "pool": T.MaxPool,
    "normalize": T.Normalize,
    "normalize-reward": T.NormalizeReward,
    "target": lambda: T.TargetReturn(10),
    "rescale": T.RescaleAction,
    "discretize": lambda: T.DiscretizeAction(3),
    "map-action": lambda: T.MapAction(
        lambda action: torch.stack([action, action], 1).float(), Categorical(2)
    ),
    "limit": lambda: T.StepLimit(6),
    "statistics": T.EpisodeStatistics,
    "skill": lambda: T.Defaults({"skill": Categorical(1000)}),
}
RETIMING = {
    "repeat": lambda: T.Repeat(3),
    "chunk": lambda: T.Chunk(3),
    "skip": lambda: T.Skip(lambda state: state["action"][:, 0] > 1),
    "noops": lambda: T.NoopStart(4),
    "lives": T.EndOfLife,
}
ALL = REPLAYABLE | OTHERS | RETIMING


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


def test_stacks_restart_with_each_episode_and_the_final_one_is_true():
    rollout = Counting(T.FrameStack(3), lengths=(2, 3)).rollout(4)
    assert steps(rollout["observation"][0]) == [[0, 0, 0], [0, 0, 1], [0, 0, 0], [0, 0, 1]]
    assert steps(rollout["next", "observation"][1]) == [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 1]]
    assert rollout["observation"][0, 2, :, 1].tolist() == [1, 1, 1]


def test_max_pool_forgets_the_last_episode():
    rollout = Counting(T.Scale([1, 1, -1]), T.MaxPool(2), lengths=(3,)).rollout(4)
    assert steps(rollout["next", "observation"]) == [[0, -1, -2, 0]]


def test_three_episodes_of_three_steps_each_return_three():
    after = Counting(T.Sign(), T.EpisodeStatistics(), lengths=(3, 9)).rollout(9)["next"]
    assert after["episode_return"][after["done"]].tolist() == [3, 3, 3, 9]
    assert after["episode_length"][after["done"]].tolist() == [3, 3, 3, 9]


def test_the_policy_sees_a_transformed_first_observation_in_every_episode():
    rollout = Counting(T.Scale(1, 7)).rollout(12)
    assert steps(rollout["observation"][rollout["is_init"]]) == [7] * 5


def test_a_step_limit_truncates_and_keeps_a_termination():
    after = Counting(T.StepLimit(4)).rollout(4)["next"]
    assert after["truncated"].tolist() == [[False, False, False, True]] * 2
    assert after["terminated"][:, 3].tolist() == [True, False]


def test_repeats_add_rewards_and_stop_at_the_end():
    after = Counting(T.Repeat(3)).rollout(3)["next"]
    assert after["reward"].tolist() == [[6, 4, 6], [6, 15, 6]]
    assert steps(after["observation"]) == [[3, 4, 3], [3, 6, 3]]


def test_a_repeat_keeps_the_flag_of_an_agent_that_left_midway():
    leaves = T.Map(lambda reward: reward[:, None] == torch.tensor([2, 5]), "reward", "agent_terminated")
    after = Counting(leaves, T.Repeat(3), lengths=(6,)).rollout(2)["next"]
    assert after["agent_terminated"][0].tolist() == [[True, False], [False, True]]


def test_a_chunk_is_played_in_order():
    env = Counting(T.Chunk(3), action=Categorical(9))
    assert env.action_spec == Categorical(9, (3,))
    assert env.rollout(2, always([5, 6, 7]))["next", "taken"].tolist() == [[7, 5], [7, 7]]


def test_skipped_envs_stand_still():
    after = Counting(
        T.Skip(lambda state: state["observation"][:, 0] + state["observation"][:, 2] == 2)
    ).rollout(3)["next"]
    assert steps(after["observation"]) == [[1, 2, 2], [1, 1, 1]]
    assert after["reward"].tolist() == [[1, 2, 0], [1, 0, 0]]


def test_noop_starts_vary_by_env_and_never_begin_with_an_ended_episode():
    state = Counting(T.NoopStart(5), lengths=[4] * 100 + [9] * 100).reset()
    assert set(steps(state["observation"][:100])) == {1, 2, 3}
    assert set(steps(state["observation"][100:])) == {1, 2, 3, 4, 5}
    with pytest.raises(RuntimeError, match="ended within the opening"):
        Counting(T.NoopStart(2), lengths=(1,)).reset()


def test_a_lost_life_ends_the_episode_but_not_the_game():
    env = Counting(T.EndOfLife(), lengths=(5,))
    rollout = env.rollout(7)[0]
    assert steps(rollout["observation"]) == [0, 1, 2, 3, 4, 0, 1]
    assert rollout["next", "terminated"].int().tolist() == [0, 1, 0, 1, 1, 0, 1]
    assert rollout["next", "game_over"].int().tolist() == [0, 0, 0, 0, 1, 0, 0]
    assert steps(env.eval().reset()["observation"]) == [0]
    assert env.rollout(5)["next", "done"].int().tolist() == [[0, 0, 0, 0, 1]]


def test_timing_tells_the_step_from_the_wait(monkeypatch):
    clock = [0.0]

    def spend(seconds, value):
        clock[0] += seconds
        return value

    monkeypatch.setattr(T.episodes.time, "perf_counter", lambda: clock[0])
    env = Counting(T.Map(lambda value: spend(2, value)), T.Timing())
    after = env.rollout(6, lambda state: spend(5, always([0.0, 0.0])(state)))["next"]
    assert (after["step_seconds"].unique().tolist(), after["wait_seconds"].unique().tolist()) == ([2], [5])


def test_target_return_counts_down_and_restarts():
    rollout = Counting(T.TargetReturn(10), lengths=(3,)).rollout(4)
    assert rollout["target_return"].tolist() == [[10, 9, 7, 10]]
    assert rollout["next", "target_return"].tolist() == [[9, 7, 4, 9]]


def test_a_drawn_default_lasts_for_one_episode():
    skill = Counting(ALL["skill"](), lengths=(3,)).rollout(9)["skill"].reshape(3, 3)
    assert (skill == skill[:, :1]).all()
    assert len(skill.unique()) == 3


def test_goal_rewards():
    goal = torch.tensor([0.0, 4.0, 3.0])
    assert Counting(T.GoalDistance(goal), lengths=(9,)).rollout(6)["next", "reward"][0, 2::3].tolist() == [
        -4,
        -5,
    ]
    gains = Counting(T.GoalDistance(goal, progress=True), lengths=(3,)).rollout(3)["next", "reward"]
    assert float(gains.sum()) == pytest.approx(5 - 4)
    keyed = T.GoalDistance(("observation", "desired_goal"), ("observation", "achieved_goal"), progress=True)
    env = make("probe/PointReach", 8, seed=0, transforms=[keyed])
    assert (env.rollout(5, env.expert)["next", "reward"] > 0).all()


def test_kl_penalty_is_the_scaled_log_ratio():
    penalty = T.KLPenalty(lambda state: -3 * state["action"].float(), coef=0.5)
    env, policy = Counting(penalty, action=Categorical(2)), always(1, log_prob=-1.0)
    after = env.rollout(2, policy)["next"]
    assert (after["kl"][0].tolist(), after["reward"][0].tolist()) == ([2, 2], [0, 1])
    assert (penalty(Counting(action=Categorical(2)).rollout(2, policy))["next"] == after).all()
    with pytest.raises(ValueError, match="log_prob"):
        env.rollout(1)


@pytest.mark.parametrize("name", ["sign", "clip-reward", "normalize-reward"])
def test_evaluation_sees_raw_rewards(name):
    assert Counting(ALL[name]()).rollout(4)["next", "reward"].tolist() != [[1, 2, 3, 4]] * 2
    assert Counting(ALL[name]()).eval().rollout(4)["next", "reward"].tolist() == [[1, 2, 3, 4]] * 2


@pytest.mark.parametrize(
    ("transform", "action", "taken", "back"),
    [
        (T.RescaleAction(), [0.0, 0.5], [1, 2], [0, 0.5]),
        (T.RescaleAction(0, 1), [7.0, -7.0], [2, -4], [1, 0]),
        (T.DiscretizeAction(5), [4, 1], [2, -2], [4, 1]),
        (T.DiscretizeAction(5, joint=True), 21, [2, -2], 21),
    ],
)
def test_actions_are_mapped_to_the_simulator_and_back(transform, action, taken, back):
    assert Counting(transform).rollout(1, always(action))["next", "taken"][0, 0].tolist() == taken
    assert transform(TensorDict(action=torch.tensor([taken]).float(), batch_size=[1]))["action"].tolist() == [
        back
    ]


def test_only_the_continuous_part_of_a_dict_action_is_changed():
    env = make("probe/Cue", 4, action="hybrid", transforms=[T.DiscretizeAction(6)])
    assert env.action_spec == Composite(choice=Categorical(4), amount=MultiCategorical([6, 6]))
    rollout = env.rollout(3, lambda state: env.transforms[0](env.expert(state)))
    assert (rollout["next", "reward"] > 0.999).all()


def test_masks_narrow_the_envs_own():
    env = make(
        "native/TicTacToe",
        16,
        transforms=[T.MaskActions(lambda state: torch.arange(9).expand(len(state), 9) != 4)],
    )
    rollout = env.rollout(6)
    assert set(rollout["action"].flatten().tolist()) == {0, 1, 2, 3, 5, 6, 7, 8}
    assert rollout["action_mask"][0].sum(-1).tolist()[:4] == [8, 7, 6, 5]


def first_free(state):
    return state.set("action", state["action_mask"].int().argmax(-1))


@pytest.mark.parametrize(
    ("seat", "actions", "rewards"), [(0, [0, 2, 4, 6], [0, 0, 0, 1]), (1, [1, 3, 5], [0, 0, -1])]
)
def test_a_scripted_opponent_takes_the_other_turns(seat, actions, rewards):
    env = make("native/TicTacToe", 2, transforms=[T.Opponent(first_free, player=seat)])
    rollout = env.rollout(2 * len(actions), first_free)
    assert rollout["action"].tolist() == [actions * 2] * 2
    assert rollout["next", "reward"].tolist() == [rewards * 2] * 2
    assert list(env.state_spec) == ["observation", "action_mask"]


def test_random_seats_against_a_random_opponent_are_fair():
    def mean_reward(seat):
        after = make("native/TicTacToe", 500, seed=0, transforms=[T.Opponent(player=seat)]).rollout(40)[
            "next"
        ]
        return float(after["reward"][after["done"]].mean())

    # Under random play the first player wins 58.5% of games and loses 28.8%.
    assert [mean_reward(seat) for seat in (0, 1, None)] == pytest.approx([0.297, -0.297, 0], abs=0.04)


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


def test_normalised_values_use_all_observations_so_far():
    rollout, raw = Counting(T.Normalize()).rollout(7), Counting().rollout(7)
    seen = torch.cat([raw["next", "observation"].reshape(-1, 3), raw["observation"][raw["is_init"]]])
    expected = (raw["next", "observation"][:, -1] - seen.mean(0)) / seen.std(0, correction=0)
    torch.testing.assert_close(rollout["next", "observation"][:, -1], expected, rtol=1e-4, atol=1e-4)


def test_a_loaded_normaliser_is_frozen_in_evaluation():
    trained = Counting(T.Scale(1, 100), T.Normalize(clip=1000))
    trained.rollout(20)
    saved = trained.statistics()
    evaluated = Counting(T.Scale(0), T.Normalize(clip=1000), lengths=(5,)).eval()
    evaluated.load_statistics(saved)
    expected = trained.transforms[1](TensorDict(observation=torch.zeros(1, 3), batch_size=[1]))["observation"]
    assert (evaluated.rollout(12)["observation"] == expected).all()
    assert (expected < -40).all()
    assert all(torch.equal(value, saved[key]) for key, value in evaluated.statistics().items())


def test_statistics_of_workers_add_up_to_those_of_one_shared_transform():
    shared, total = [T.Normalize(), T.NormalizeReward()], {}
    for lengths in ((3,), (4, 7)):
        together, alone = (
            Counting(*shared, lengths=lengths),
            Counting(T.Normalize(), T.NormalizeReward(), lengths=lengths),
        )
        together.rollout(9), alone.rollout(9)
        total = {key: total.get(key, 0) + value for key, value in alone.statistics().items()}
    torch.testing.assert_close(total, together.statistics())


def test_a_normaliser_fitted_on_a_dataset_keeps_precision_far_from_zero():
    data = TensorDict(
        observation={"x": 1e5 + torch.randn(100, 50, 2), "id": torch.ones(100, 50).long()},
        batch_size=[100, 50],
    )
    result = T.Normalize().fit(data)(data)["observation"]
    assert (float(result["x"].mean()), float(result["x"].std())) == pytest.approx((0, 1), abs=1e-3)
    assert (result["id"] == 1).all()


def test_rewards_are_scaled_by_the_deviation_of_the_discounted_return():
    rewards = Counting(T.NormalizeReward(gamma=0.5), lengths=(3,)).rollout(5)["next", "reward"]
    assert float(rewards[0, 4]) == pytest.approx(2 / np.std([1, 2.5, 4.25, 1, 2.5]), rel=1e-4)


def test_a_weighted_sum_scalarises_vector_rewards():
    batch = TensorDict({"next": {"reward": torch.tensor([[1.0, 2.0], [3.0, 4.0]])}}, [2])
    assert T.WeightedSum([10, 1])(batch)["next", "reward"].tolist() == [12, 34]


def test_a_tuple_observation_becomes_one_bounded_vector():
    env = make("Blackjack-v1", seed=3, transforms=[T.Concatenate(), T.Cast(torch.float32)])
    assert env.observation_spec == Bounded(0, [31, 10, 1])
    assert env.reset()["observation"][0].tolist() == list(gymnasium.make("Blackjack-v1").reset(seed=3)[0])


def test_hashes_are_equal_just_for_equal_values():
    values = Categorical(3, (8,)).enumerate().float()
    hashes = T.Hash()(TensorDict(observation=torch.cat([values, -torch.zeros(1, 8)]), batch_size=[6562]))[
        "hash"
    ]
    assert len(hashes.unique()) == 6561
    assert hashes[0] == hashes[-1]
    # One byte of 1 gives SplitMix64's first output for the seed 0.
    one = T.Hash()(TensorDict(observation=torch.ones(1, dtype=torch.uint8), batch_size=[1]))["hash"]
    assert int(one) % 2**64 == 0xE220A8397B1DCDAF


def test_the_first_value_that_is_not_finite_is_named():
    with pytest.raises(ValueError, match=r"'action' holds nan at \[0, 1\]"):
        Counting(T.CheckFinite()).rollout(1, always([0, torch.nan]))
    with pytest.raises(ValueError, match=r"\('info', 'lives'\) holds inf"):
        Counting(T.Map(lambda lives: 1 / (lives - 8), key="info"), T.CheckFinite()).rollout(3)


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
