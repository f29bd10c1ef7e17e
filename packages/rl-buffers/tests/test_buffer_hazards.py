"""Saving between draws, other libraries' names, a fork during prefetch and a disk without room."""

import errno
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_buffers import (
    NStep,
    Prioritized,
    ReplayBuffer,
    ReturnToGo,
    Slices,
    Steps,
    Storage,
    WithoutReplacement,
)


def rollout(seed, steps):
    draw = torch.Generator().manual_seed(seed)
    done, seen = torch.rand(2, steps, generator=draw) < 0.15, torch.rand(2, steps, 3, generator=draw)
    outcome = {"observation": seen + 1, "reward": seen[..., 0], "done": done, "terminated": done}
    return TensorDict(
        {"observation": seen, "env_id": torch.arange(2)[:, None].expand(2, steps), "next": outcome},
        [2, steps],
    )


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    unit=st.sampled_from([Steps(), NStep(3, 0.9), Slices(4, pad=True), Slices(2, pad=True, burn_in=2)]),
    sampler=st.sampled_from([lambda: None, Prioritized, WithoutReplacement]),
    returns=st.sampled_from([None, ReturnToGo(), ReturnToGo(step_key="step")]),
    seed=st.integers(0, 99),
)
def test_a_loaded_buffer_draws_the_same_batches(unit, sampler, returns, seed, tmp_path_factory):
    buffer = ReplayBuffer(50, unit=unit, sampler=sampler(), returns=returns, seed=seed)
    for part in range(4):
        buffer.extend(rollout(seed + part, 11))
    buffer.sample(3)
    buffer.save(path := tmp_path_factory.mktemp("buffer") / "saved.rlb")
    loaded = ReplayBuffer.load(path)
    for part in range(3):
        torch.testing.assert_close(loaded.sample(5).to_dict(), buffer.sample(5).to_dict(), atol=0, rtol=0)
        for each in (buffer, loaded):
            each.extend(rollout(part, 5))


def test_cleanrls_names_give_a_step_for_each_env_and_ours_where_they_are_needed():
    step = {"obs": np.zeros((4, 3)), "actions": np.zeros(4), "rewards": np.zeros(4), "dones": np.zeros(4)}
    (buffer := ReplayBuffer(10)).add(step)
    assert buffer.sample(2)["obs"].shape == (2, 3)
    assert len(buffer) == 4
    with pytest.raises(ValueError, match=r"Rename .*'rewards' to \('next', 'reward'\)"):
        ReplayBuffer(10, unit=NStep(2, 0.9)).add(step)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_prefetch_can_sample():
    buffer = ReplayBuffer(1000, batch_size=256, prefetch=4)
    buffer.extend(rollout(0, 400))
    for _ in range(10):
        buffer.sample()
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(20)
            os._exit(len(buffer.sample()) != 256)
        assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(not hasattr(os, "posix_fallocate"), reason="needs posix_fallocate")
def test_a_buffer_in_files_claims_its_room_before_it_writes(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    buffer = ReplayBuffer(100, storage=Storage(path=tmp_path))
    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(MemoryError, match=f"{tmp_path}.*No space left"):
        buffer.extend(rollout(0, 4))
