import threading

import pytest
import torch
from collector_parts import Counting, Reporter, eventually
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import rl_envs
from rl_collectors import Collector, split_episodes
from rl_collectors.wire import decode, encode


class Rows(list):
    extend = list.append


def test_iteration_ends_with_the_batch_that_reaches_total_frames_and_can_go_on():
    with Collector(Counting, None, 6, 13) as collector:
        assert [batch.shape for batch in collector] == [(3, 2)] * 3
        collector.total_frames = 24
        assert (len(list(collector)), collector.frames) == (1, 24)


def test_frames_per_batch_is_rounded_up_with_a_warning():
    with pytest.warns(UserWarning, match="rounded up to 9, a multiple of 3 envs"):
        assert next(Collector(Counting, None, 7)).shape == (3, 3)


def test_counts_may_be_written_as_floats():
    assert sum(batch.numel() for batch in Collector(Counting, None, 3e0, 1.2e1, random_frames=3e0)) == 12


def test_without_a_seed_the_env_keeps_its_own():
    def make():
        return rl_envs.make("CartPole-v1", num_envs=2, seed=3)

    assert torch.equal(next(Collector(make, None, 20))["observation"], make().rollout(10)["observation"])


def test_warm_up_ends_inside_a_batch_and_keeps_keys_and_memory():
    def policy(state):
        return Reporter()(state).set("log_prob", torch.zeros(3))

    rollout = torch.cat(list(Collector(Counting, policy, 9, 18, random_frames=12, seed=0)), 1)
    assert (rollout["action"] == 1).tolist() == [[False] * 4 + [True] * 2] * 3
    assert torch.equal(rollout["log_prob"].isnan(), rollout["action"] != 1)
    assert torch.equal(rollout["memory"], rollout["observation"][..., 2])


def test_warm_up_respects_the_action_mask():
    def illegal(state):
        return state.set("action", torch.full((2,), 4))

    batch = next(
        Collector(lambda: rl_envs.make("Taxi-v4", num_envs=2), illegal, 100, random_frames=100, seed=0)
    )
    assert batch["action_mask"].gather(-1, batch["action"][..., None]).all()


def test_postprocess_sees_the_batch_on_the_storage_device():
    def note(batch):
        return batch.set("extra", batch["next", "reward"] * 2)

    assert next(Collector(Counting, None, 3, postprocess=note))["extra"].tolist() == [[2.0]] * 3
    assert next(Collector(Counting, None, 3, postprocess=note, storage_device="meta"))["extra"].is_meta


def test_whole_episodes_come_once_each_and_padded():
    seen = []
    with Collector(Counting, Reporter(), 5, 60, episodes=True) as collector:
        for batch in collector:
            assert batch["mask"].sum() >= 5
            for row in batch.unbind(0):
                episode = row[row["mask"]]
                env, number, _ = episode["observation"][0].long().tolist()
                assert episode["observation"][:, 2].tolist() == list(range((3, 4, 6)[env]))
                assert episode["next", "truncated"].sum() == number % 2
                seen.append((env, number))
        assert collector.frames == sum((3, 4, 6)[env] for env, _ in seen)
    for env in range(3):
        numbers = [number for each, number in seen if each == env]
        assert numbers == list(range(max(numbers) + 1))


def test_whole_episodes_reach_a_buffer_without_padding():
    with Collector(Counting, None, 10, 10, episodes=True) as collector:
        collector.start(buffer := Rows())
        eventually(lambda: not collector.running)
    assert sorted(map(len, buffer)) == [3, 3, 4, 4, 6]  # Two rollouts of four steps.


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(0, 4), st.integers(1, 9))
def test_split_episodes_keeps_every_step_in_order(lengths, skipped, steps):
    rollout = Counting(lengths).rollout(skipped + steps)[:, skipped:]
    episodes = split_episodes(rollout)
    assert (episodes[episodes["mask"]].exclude("mask") == rollout.reshape(-1)).all()
    owners = episodes["observation"][..., :2]
    assert (owners == owners[:, :1]).all()
    assert len(owners[:, 0].unique(dim=0)) == len(episodes)
    assert (split_episodes(episodes) == episodes).all()


def test_split_episodes_cuts_at_a_restart():
    rollout = Counting((9,)).rollout(5)[0]
    rollout["is_init"][2] = True
    assert split_episodes(rollout)["mask"].sum(1).tolist() == [2, 3]


def test_background_acts_with_a_copy_until_weights_are_updated():
    policy = Reporter()
    with Collector(Counting, policy, 3) as collector:
        collector.start(buffer := Rows())
        policy.set(2)
        count = len(buffer)
        eventually(lambda: len(buffer) > count + 1)
        with pytest.raises(RuntimeError, match="Call stop"):
            next(collector)
    assert not collector.running
    assert all((batch["action"] == 1).all() for batch in buffer)


def test_background_failure_reaches_the_learner():
    class Full:
        def extend(self, batch):
            raise MemoryError("no room")

    with Collector(Counting, None, 3) as collector:
        collector.start(Full())
        eventually(lambda: not collector.running)
        with pytest.raises(MemoryError, match="no room"):
            collector.update_weights()


def test_pause_gives_up_on_a_buffer_that_blocks():
    entered, released = threading.Event(), threading.Event()

    class Blocking:
        def extend(self, batch):
            entered.set()
            released.wait()

    with Collector(Counting, None, 3, timeout=0.2) as collector:
        collector.start(Blocking())
        entered.wait()
        with pytest.raises(TimeoutError, match="extend is waiting"):
            collector.pause()
        released.set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames_per_batch": 0}, "frames_per_batch must be a whole number of at least 1, but is 0"),
        ({"workers": -1}, "workers must be"),
        ({"workers": 1.5}, "workers must be"),
        ({"seed": -1}, "seed must be"),
        ({"timeout": 0}, "timeout must be"),
        ({"workers": 1, "backend": "rey"}, "one of process, ray, distributed"),
        ({"workers": 1, "backend": "distributed"}, "init_process_group"),
        ({"backend": "ray"}, "workers is 0"),
        ({"restarts": 1}, "workers is 0"),
        ({"workers": 2, "wait_for": 3}, "only 2 workers"),
        ({"episodes": True, "max_staleness": 1}, "whole episodes"),
        ({"make_env": [Counting] * 3, "workers": 2}, "make_env has 3 entries"),
        ({"make_env": Counting()}, "must be a function that returns an env"),
        ({"make_env": dict}, "rl_envs.wrap"),
        ({"policy": 3}, "policy must be callable"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        Collector(**{"make_env": Counting, "frames_per_batch": 6, **arguments})


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_messages_keep_tensors_of_any_dtype_and_layout(dtype):
    grid = torch.arange(12).view(3, 4).to(dtype)
    tensors = [grid, grid.T, grid[1:2, 1], grid[1, 1], grid[:0], grid[:1].expand(5, 4)]
    nested = TensorDict({"group": TensorDict({"x": grid}, [3, 4]), "name": "text"}, [3])
    *copies, nested_copy = decode(encode([*tensors, nested]))
    assert all(c.dtype == dtype and torch.equal(c, t) for c, t in zip(copies, tensors, strict=True))
    assert (nested_copy["group"].shape, nested_copy["name"]) == ((3, 4), nested["name"])
