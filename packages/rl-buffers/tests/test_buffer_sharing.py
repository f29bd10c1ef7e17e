"""Threads, processes, DataLoader workers and the rate limit."""

import gc
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from buffer_data import assert_same, holding, seen, steps

from rl_buffers import (
    ConsumeOnce,
    Prioritized,
    RateLimit,
    ReplayBuffer,
    Slices,
    Storage,
    WithoutReplacement,
    _core,
)

FORK = multiprocessing.get_context("fork")


def in_child(function, *arguments):
    (child := FORK.Process(target=function, args=arguments)).start()
    child.join(60)
    child.kill()
    return child.exitcode


def write_and_check(buffer, stream):
    for time in range(0, 120, 3):
        values = 1000 * stream + torch.arange(time, time + 3)
        buffer.extend(steps(values, env_id=torch.full((3,), stream), wide=values[:, None].expand(3, 3000)))
        batch = buffer.sample(8)
        assert (batch["observation"].diff() == 1).all()
        assert (batch["wide"] == batch["observation"][..., None]).all()
        buffer.update_priority(batch["index"], torch.rand(8) + 0.1)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_threads_never_see_a_torn_row(prefetch):
    buffer = ReplayBuffer(50, sampler=Prioritized(), unit=Slices(3), batch_size=8, prefetch=prefetch)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_check, [buffer] * 4, range(4)))
    assert buffer.get()["index"].tolist() == list(range(430, 480))


def test_processes_share_rows_that_none_had_when_they_started():
    storage = Storage(shared=True, compress=True, once="observation")
    buffer = ReplayBuffer(200, sampler=Prioritized(), unit=Slices(3), storage=storage)
    children = [FORK.Process(target=write_and_check, args=(buffer, stream)) for stream in (1, 2)]
    for child in children:
        child.start()
    write_and_check(buffer, 0)
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [0, 0]
    assert buffer.get()["index"].tolist() == list(range(160, 360))


def test_a_spawned_process_gets_a_handle_and_resumes_a_save_exactly(tmp_path):
    original = holding(steps(range(50)), sampler=Prioritized())
    original.sample(5)
    original.save(tmp_path)
    shared = ReplayBuffer(9, storage=Storage(shared=True))
    (
        child := multiprocessing.get_context("spawn").Process(target=copy_sample, args=(tmp_path, shared))
    ).start()
    child.join(200)
    assert_same(shared.get().exclude("index"), original.sample(9).exclude("index"))


def copy_sample(path, target):
    target.extend(ReplayBuffer.load(path).sample(9).exclude("index"))


def test_a_writer_that_is_killed_frees_the_lock_and_leaves_no_half_written_row():
    buffer = holding(steps(range(3)), storage=Storage(shared=True))

    def die_while_writing():
        _core.scatter = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)
        buffer.extend(steps([7, 8]).to_dict())

    assert in_child(die_while_writing) == -signal.SIGKILL
    buffer.extend(steps([9]))
    assert (seen(buffer.sample(50)), len(buffer)) == ({0, 1, 2, 9}, 4)


def test_a_handle_attaches_to_a_full_disk_but_not_to_a_buffer_that_is_gone(monkeypatch):
    buffer = holding(steps(range(3)), storage=Storage(shared=True))
    handle = pickle.dumps(buffer)
    monkeypatch.setattr("shutil.disk_usage", lambda folder: type("Usage", (), {"free": 0}))
    assert seen(pickle.loads(handle).get()) == {0, 1, 2}
    del buffer
    gc.collect()
    with pytest.raises(RuntimeError, match="shared buffer is gone"):
        pickle.loads(handle)


def test_a_forked_child_cannot_write_to_its_parents_files(tmp_path):
    buffer = holding(steps([0]), storage=Storage(path=tmp_path))

    def write():
        with pytest.raises(RuntimeError, match="shared=True"):
            buffer.extend(steps([1]))

    assert (in_child(write), len(buffer)) == (0, 1)


def test_prefetch_works_in_a_forked_child():
    buffer = holding(steps(range(9)), storage=Storage(shared=True), batch_size=2, prefetch=2)
    buffer.sample()
    assert in_child(lambda: [buffer.sample() for _ in range(6)]) == 0


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    "loading", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
def test_a_data_loader_gives_each_row_once_in_each_epoch(loading, tmp_path):
    holding(steps(range(21))).save(tmp_path)
    options = {"sampler": WithoutReplacement(), "batch_size": 4, "storage": Storage(shared=True)}
    loader = ReplayBuffer.load(tmp_path, read_only=True, **options).loader(**loading)
    for _ in range(2):
        assert sorted(row for batch in loader for row in batch["next", "observation"].tolist()) == [
            *range(1, 22)
        ]


def test_data_loader_workers_need_a_shared_buffer():
    with pytest.raises(RuntimeError, match="shared=True"):
        next(iter(holding(steps([0]), batch_size=1).loader(num_workers=1)))


def test_an_error_in_a_prefetched_batch_reaches_the_caller():
    results = iter([1, 0, 1])
    buffer = holding(steps([0]), on_sample=lambda batch: 1 / next(results), batch_size=1, prefetch=1)
    buffer.sample()
    with pytest.raises(ZeroDivisionError):
        buffer.sample()


def test_the_rate_limit_holds_each_side_for_the_other():
    buffer = holding(steps(range(3)), rate_limit=RateLimit(2, warmup=4, slack=1, timeout=0))
    with pytest.raises(TimeoutError, match="for writes"):
        buffer.sample(1)
    buffer.extend(steps(range(3)))
    with pytest.raises(TimeoutError, match="for samples"):
        buffer.extend(steps([0]))
    buffer.sample(4)
    buffer.sample(1)
    with pytest.raises(TimeoutError, match="for writes"):
        buffer.sample(1)
    assert len(buffer) == 6


def test_a_tight_rate_limit_lets_a_queue_fill_a_batch():
    buffer = ReplayBuffer(16, sampler=ConsumeOnce(), rate_limit=RateLimit(1, slack=0, timeout=30))
    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(lambda: [buffer.extend(steps([k])) for k in range(40)])
        rows = [row for _ in range(5) for row in seen(buffer.sample(8))]
        writing.result()
    assert sorted(rows) == list(range(40))
