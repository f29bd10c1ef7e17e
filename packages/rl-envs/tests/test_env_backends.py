"""One expected table for every backend."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from counting_simulators import (
    LENGTHS,
    TERMINATES,
    CountingDm,
    CountingEnv,
    CountingGym,
    CountingHabitat,
    CountingIsaacGym,
    CountingIsaacLab,
    CountingMeltingPot,
    CountingOldGym,
    CountingParallel,
    CountingSmac,
    CountingTensorEnv,
    CountingTurns,
    CountingUnity,
)
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import TimeLimit

from rl_envs import Transform, make, to_gymnasium, wrap
from rl_envs.columns import from_tensordict, leaves, map_leaves

GYMS = [partial(CountingGym, index) for index in range(3)]


def singles(kind):
    return lambda: wrap([kind(index) for index in range(3)])


def vector(kind, mode, **options):
    return lambda: wrap(kind(GYMS, autoreset_mode=mode, **options))


BACKENDS = {
    "gymnasium": singles(CountingGym),
    "tasks": lambda: make(GYMS),
    "threads": lambda: make(GYMS, threads=2),
    "env subclass": lambda: make(CountingEnv, 3),
    "tensor env": CountingTensorEnv,
    "old gym": singles(CountingOldGym),
    "habitat": singles(CountingHabitat),
    "dm_env": singles(CountingDm),
    "melting pot": singles(CountingMeltingPot),
    "pettingzoo parallel": singles(CountingParallel),
    "pettingzoo turns": singles(CountingTurns),
    "smac": singles(CountingSmac),
    **{f"sync {mode.value}": vector(SyncVectorEnv, mode) for mode in AutoresetMode},
    **{f"async {mode.value}": vector(AsyncVectorEnv, mode) for mode in AutoresetMode},
    "sync without copies": vector(SyncVectorEnv, AutoresetMode.NEXT_STEP, copy=False),
    "async without shared memory": vector(AsyncVectorEnv, AutoresetMode.NEXT_STEP, shared_memory=False),
    "isaac lab": lambda: wrap(CountingIsaacLab()),
    "isaac gym": lambda: wrap(CountingIsaacGym()),
    "unity": lambda: wrap(CountingUnity()),
    "exported vector": lambda: wrap(to_gymnasium(CountingEnv())),
    "exported singles": lambda: wrap([to_gymnasium(wrap(CountingOldGym(index))) for index in range(3)]),
}
CANNOT_RESTART = ("unity", "exported vector")
LOCKSTEP = [name for name in BACKENDS if name.startswith(("sync", "async", "isaac"))]


class Limit(Transform):
    """Cuts episodes off after four steps."""

    def observe(self, data):
        if "truncated" not in data:
            return data
        return {**data, "truncated": (counts(data["observation"], 1)[:, 2] >= 4) & ~data["terminated"]}


class Twice(Transform):
    def step(self, inner, inputs, rows):
        return inner.step_again(inner.step(inputs, rows), inputs, rows, rows >= 0)


class LateStart(Transform):
    """Env 1 takes a step by itself after each reset."""

    def reset(self, inner, rows):
        state, late = inner.reset(rows), (rows == 1).nonzero()[:, 0]
        if len(late) == 0:
            return state
        action = map_leaves(torch.ones_like, from_tensordict(inner.specs.action.zero((1,))))
        later = inner.step({"action": action}, rows[late])
        return map_leaves(lambda old, new: old.index_copy(0, late, new), state, later)


def counts(observation, batch_dims=2):
    """The (env, episode, step) in any layout, as the first agent sees it."""
    _, value = next(leaves(from_tensordict(observation)))
    return value[..., 0, :] if value.ndim > batch_dims + 1 else value


def alternate(env):
    """Action 1 on even steps of an episode and 2 on odd ones."""

    def policy(state):
        choice = 1 + counts(state["observation"], 1)[:, 2] % 2
        zero = from_tensordict(env.action_spec.zero((3,)))
        action = map_leaves(lambda x: x + choice.to(x.dtype).view(3, *[1] * (x.ndim - 1)), zero)
        return state.set("action", action)

    return policy


def table(steps, lengths=LENGTHS, stride=1, starts=(0, 0, 0)):
    """Rows of (observation, next observation, reward, terminated, truncated, is_init), by a plain loop."""
    result = []
    for env, length in enumerate(lengths):
        rows, episode, step = [], 0, starts[env]
        for _ in range(steps):
            after = min(step + stride, length)
            terminated = after == LENGTHS[env] and TERMINATES[env]
            ends = [terminated, after == length and not terminated, step == starts[env]]
            rows.append([env, episode, step, env, episode, after, (1 + step % 2) * (after - step), *ends])
            episode, step = (episode + 1, starts[env]) if after == length else (episode, after)
        result.append(rows)
    return np.array(result, np.float32)


def flat(rollout):
    after = rollout["next"]
    assert torch.equal(after["done"], after["terminated"] | after["truncated"])
    assert after["reward"].dtype == torch.float32
    scalars = torch.stack([after["reward"], after["terminated"], after["truncated"], rollout["is_init"]], -1)
    return torch.cat([counts(rollout["observation"]), counts(after["observation"]), scalars], -1).numpy()


@pytest.mark.parametrize("transforms", [0, 1])
@pytest.mark.parametrize("backend", BACKENDS)
def test_rollouts_and_steps_give_the_table(backend, transforms):
    with BACKENDS[backend]().append(*[Transform()] * transforms) as env:
        policy = alternate(env)
        state, kept = env.reset(), []
        for _ in range(5):
            transition, state = env.step(policy(state))
            kept.append(transition)
        # Nothing is copied here, so the table also shows that earlier results stay as they were.
        parts = [env.rollout(steps, policy) for steps in (1, 8, 5)]
        np.testing.assert_array_equal(flat(torch.cat([torch.stack(kept, 1), *parts], 1)), table(19))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in CANNOT_RESTART])
def test_a_transform_can_cut_episodes_short(backend):
    with BACKENDS[backend]().append(Limit()) as env:
        np.testing.assert_array_equal(flat(env.rollout(9, alternate(env))), table(9, (4, 4, 3)))


@pytest.mark.parametrize("backend", CANNOT_RESTART)
def test_a_backend_that_cannot_restart_one_env_says_so(backend):
    env = BACKENDS[backend]().append(Limit())
    with pytest.raises((NotImplementedError, ValueError), match=r"cannot restart|reset_mask"):
        env.rollout(9, alternate(env))


@pytest.mark.parametrize("backend", [name for name in BACKENDS if name not in CANNOT_RESTART])
def test_repeated_actions_stop_at_the_end_of_an_episode(backend):
    with BACKENDS[backend]().append(Twice()) as env:
        found, expected = flat(env.rollout(9, alternate(env))), table(9, stride=2)
    # A simulator that steps all its envs together spends an episode on each that has to wait.
    columns = [0, 2, 3, 5, 6, 7, 8, 9] if backend in LOCKSTEP else slice(None)
    np.testing.assert_array_equal(found[..., columns], expected[..., columns])


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_env_steps_alone_or_the_backend_says_it_cannot(backend):
    with BACKENDS[backend]().append(LateStart()) as env:
        if backend in (*LOCKSTEP, *CANNOT_RESTART):
            with pytest.raises(NotImplementedError, match="steps all its envs together"):
                env.reset()
        else:
            np.testing.assert_array_equal(flat(env.rollout(12, alternate(env))), table(12, starts=(0, 1, 0)))


def test_workers_give_every_table():
    with make(GYMS, workers=2) as env:
        np.testing.assert_array_equal(flat(env.rollout(19, alternate(env))), table(19))
        env.append(Transform()).seed(0)
        np.testing.assert_array_equal(flat(env.rollout(19, alternate(env))), table(19))
        env.append(LateStart()).seed(0)
        np.testing.assert_array_equal(flat(env.rollout(12, alternate(env))), table(12, starts=(0, 1, 0)))
        env.append(Twice()).seed(0)
        np.testing.assert_array_equal(flat(env.rollout(9, alternate(env))), table(9, LENGTHS, 2, (0, 1, 0)))


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_short_episodes_and_endings_on_the_last_allowed_step(mode):
    limits = [(0, 1), (0, 2), (2, 3)]
    builds = [lambda i=i, limit=limit: TimeLimit(CountingGym(i), limit) for i, limit in limits]
    env = wrap(SyncVectorEnv(builds, autoreset_mode=mode) if mode else [build() for build in builds])
    rollout = env.rollout(6, lambda state: state.set("action", torch.ones(3).long()))
    after = rollout["next"]
    assert rollout["observation"][..., 2].tolist() == [[0] * 6, [0, 1] * 3, [0, 1, 2] * 2]
    assert torch.equal(after["observation"][..., 2], rollout["observation"][..., 2] + 1)
    assert after["truncated"][:, -1].all()
    target = after["reward"] + 0.9 * torch.where(after["terminated"], 0.0, 10.0)
    assert target[:, -1].tolist() == [10, 10, 1]


@pytest.mark.parametrize("backend", ["gymnasium", *[f"sync {mode.value}" for mode in AutoresetMode]])
def test_info_fields_belong_to_the_final_step_not_the_reset(backend):
    mode = backend.partition(" ")[2]
    simulator = SyncVectorEnv(GYMS, autoreset_mode=mode) if mode else [build() for build in GYMS]
    rollout = wrap(simulator, info_keys=["clock"]).rollout(13)
    for part in (rollout, rollout["next"]):
        assert torch.equal(part["info", "clock"], part["observation"][..., 2])


def test_isaac_lab_without_final_observations_never_shows_the_reset_one():
    env = wrap(CountingIsaacLab(compute_final_obs=False))
    with pytest.warns(UserWarning, match="compute_final_obs"):
        assert env.rollout(5)["next", "observation", "policy"][0, :, 2].tolist() == [1, 2, 3, 3, 1]


def test_a_time_out_of_an_isaac_task_with_a_finite_horizon_is_a_termination():
    plain, finite = (
        wrap(CountingIsaacLab(is_finite_horizon=each)).rollout(9)["next"] for each in (False, True)
    )
    assert plain["truncated"].any()
    assert torch.equal(finite["terminated"], plain["done"])
    assert not finite["truncated"].any()


def test_isaac_gets_discrete_actions_as_a_column_and_real_ones_within_a_limit():
    task = CountingIsaacLab()
    task.single_action_space = gymnasium.spaces.Discrete(3)
    rollout = wrap(task).rollout(3)
    assert torch.equal(rollout["next", "reward"], rollout["action"].float())
    assert wrap(CountingIsaacLab(), action_limit=2).action_spec.high == 2
    with pytest.raises(ValueError, match="without bounds"):
        wrap(task, action_limit=2)


def test_an_evaluation_in_isaac_plays_whole_first_episodes():
    env = wrap(task := CountingIsaacLab())
    env.reset()
    assert task.episode_length_buf.all()
    env.eval().reset()
    assert not task.episode_length_buf.any()


def test_each_copy_of_habitat_has_its_own_order_of_episodes():
    copies = [CountingHabitat(index) for index in range(3)]
    wrap(copies).reset(5)
    orders = [each.habitat_env.episode_iterator for each in copies]
    assert len({each["seed"] for each in orders}) == 3
    assert all(each["shuffle"] for each in orders)


def test_a_unity_agent_that_is_disabled_is_named():
    class Disabling(CountingUnity):
        def _decide(self, order, rewards):
            super()._decide([each for each in order if each or not self.counters[0].value[1]], rewards)

    with pytest.raises(RuntimeError, match="Agent 10 ended its episode and began no other"):
        wrap(Disabling()).rollout(9)


def test_unity_marks_barred_actions_and_we_mark_legal_ones():
    rollout = wrap(CountingUnity()).rollout(20)
    assert rollout["action_mask", "discrete"][0, 0].tolist() == [False, True, True]
    assert set(rollout["action", "discrete"].flatten().tolist()) == {1, 2}


def test_smac_marks_dead_units_and_splits_the_team_reward():
    rollout = singles(CountingSmac)().rollout(6)
    assert rollout["present", "agent"][0, :, 1].tolist() == [True, False, False, False, True, False]
    assert rollout["next", "agent_terminated", "agent"][0, :4].tolist() == [[0, 1], [0, 0], [0, 0], [1, 0]]
    assert rollout["next", "present", "agent"][1, 5].tolist() == [True, False]
    assert torch.equal(rollout["next", "agent_reward", "agent"].sum(-1), rollout["next", "reward"])
    assert torch.equal(rollout["global_state"], counts(rollout["observation"]))


def test_old_gym_is_seeded_through_its_method():
    simulator = CountingOldGym(0)
    wrap(simulator, seed=5).rollout(9)
    assert simulator.seeds == [5]
