import json
import multiprocessing
import os
import pickle
import signal

import h5py
import pytest
import torch
from buffer_data import assert_same, holding, seen, steps
from hypothesis import given
from hypothesis import strategies as st

from rl_buffers import (
    Linear,
    NStep,
    Prioritized,
    Recent,
    ReplayBuffer,
    Slices,
    Storage,
    TensorMap,
    TopK,
    WithoutReplacement,
    archive,
    export_hdf5,
    flat_episodes,
)

FORK = multiprocessing.get_context("fork")


def run(buffer, start, stop):
    batches = []
    for time in range(start, stop):
        buffer.extend(steps([[2 * time, 2 * time + 1], [time % 7, time % 5]], truncated=[4]))
        batches.append(batch := buffer.sample(3))
        if "weight" in batch:
            buffer.update_priority(batch["index"], batch["observation"] + 1)
    return batches


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Prioritized(Linear(1, 0.2, 15), Linear(0, 1, 15)), "unit": Slices(2, pad=True)},
        {"sampler": Prioritized(), "unit": NStep(3), "prefetch": 2, "batch_size": 3},
        {"sampler": Recent(0.1), "storage": Storage(once="observation", shared=True)},
        {"sampler": WithoutReplacement(), "eviction": TopK("observation")},
    ],
)
def test_a_loaded_buffer_goes_on_as_the_uninterrupted_one(options, tmp_path):
    expected = run(ReplayBuffer(17, seed=3, **options), 0, 20)[10:]
    buffer = ReplayBuffer(17, seed=3, **options)
    run(buffer, 0, 10)
    buffer.save(tmp_path)
    for resumed in (ReplayBuffer.load(tmp_path), buffer):
        for batch, wanted in zip(run(resumed, 10, 20), expected, strict=True):
            assert_same(batch, wanted)


@pytest.mark.parametrize("route", ["file", "pickle"])
def test_prefetched_batches_are_neither_lost_nor_repeated(route, tmp_path):
    whole, buffer = (
        holding(steps(range(12)), sampler=WithoutReplacement(), batch_size=2, prefetch=3) for _ in "ab"
    )
    taken = buffer.sample()["index"].tolist()
    buffer.save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path) if route == "file" else pickle.loads(pickle.dumps(buffer))
    assert loaded.available == 10
    taken += [row for batch in loaded for row in batch["index"].tolist()]
    assert taken == [row for batch in whole for row in batch["index"].tolist()]
    assert sorted(taken) == list(range(12))


@pytest.mark.parametrize("read_only", [False, True])
def test_buffers_loaded_from_one_save_are_independent(read_only, tmp_path):
    holding(steps(range(3)), 3, storage=Storage(path=tmp_path / "rows")).save(tmp_path / "save")
    writer, other = (
        ReplayBuffer.load(tmp_path / "save"),
        ReplayBuffer.load(tmp_path / "save", read_only=read_only),
    )
    writer.extend(steps([7, 8]))
    assert seen(ReplayBuffer.load(tmp_path / "save").get()) == {0, 1, 2}
    writer.save(tmp_path / "save")
    assert (seen(other.get()), seen(ReplayBuffer.load(tmp_path / "save").get())) == ({0, 1, 2}, {2, 7, 8})


def test_a_read_only_buffer_refuses_writes_and_takes_another_sampler_and_unit(tmp_path):
    holding(steps(range(4), terminated=[1]), 1000).save(tmp_path)
    buffer = ReplayBuffer.load(tmp_path, read_only=True, sampler=Prioritized(), unit=Slices(2))
    assert seen(buffer.sample(30)) == {(0, 1), (2, 3)}
    buffer.update_priority([0], [0.0])
    assert seen(buffer.sample(30)) == {(2, 3)}
    with pytest.raises(RuntimeError, match="read-only"):
        buffer.extend(steps([9]))


def test_load_says_which_options_it_needs_and_cannot_change(tmp_path):
    holding(steps([1]), on_sample=lambda batch: batch).save(tmp_path)
    with pytest.raises(ValueError, match=r"load\(path, on_sample=...\)"):
        ReplayBuffer.load(tmp_path)
    with pytest.raises(ValueError, match="cannot change"):
        ReplayBuffer.load(tmp_path, on_sample=(), capacity=5)
    with pytest.raises(TypeError, match="no argument 'sampelr'"):
        ReplayBuffer.load(tmp_path, on_sample=(), sampelr=None)
    assert ReplayBuffer.load(tmp_path, on_sample=len, sampler=None).sample(4) == 4


def test_a_save_that_is_killed_leaves_the_earlier_one(tmp_path):
    buffer = holding(steps(range(3)))
    buffer.save(tmp_path)

    def die_while_saving():
        def write_and_die(file, array):
            file.write(array)
            file.flush()
            os.kill(os.getpid(), signal.SIGKILL)

        archive._write_array = write_and_die
        buffer.extend(steps([9]))
        buffer.save(tmp_path)

    (child := FORK.Process(target=die_while_saving)).start()
    child.join()
    assert (child.exitcode, len(list(tmp_path.iterdir()))) == (-signal.SIGKILL, 2)
    assert seen(ReplayBuffer.load(tmp_path).get()) == {0, 1, 2}
    buffer.save(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["buffer.rlb"]


def test_a_write_that_is_interrupted_leaves_no_half_written_row(monkeypatch):
    buffer = holding(steps(range(4)), 4, sampler=Prioritized(), unit=Slices(2))

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("rl_buffers._core.scatter", interrupt)
        with pytest.raises(KeyboardInterrupt):
            buffer.extend(steps([4]).to_dict())
    buffer.extend(steps([5]))
    assert seen(buffer.sample(30)) == {(2, 3)}
    assert seen(buffer.get()) == {2, 3, 5}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("saves") / "whole"
    holding(steps(range(9), note="text"), sampler=Prioritized(), storage=Storage(once="observation")).save(
        path
    )
    return path


@given(fraction=st.floats(0, 1, exclude_max=True))
def test_a_truncated_save_is_refused(save, fraction):
    data = save.read_bytes()
    (path := save.with_name("short")).write_bytes(data[: int(fraction * len(data))])
    with pytest.raises(ValueError, match="truncated"):
        ReplayBuffer.load(path)


def test_a_changed_byte_is_refused_unless_it_is_padding(save):
    data, path = save.read_bytes(), save.with_name("changed")
    expected, messages = ReplayBuffer.load(save).sample(20).exclude("note"), []
    for position in range(0, len(data), 13):
        path.write_bytes(data[:position] + bytes([data[position] ^ 0x10]) + data[position + 1 :])
        try:
            assert_same(ReplayBuffer.load(path).sample(20).exclude("note"), expected)
        except ValueError as error:
            messages.append(str(error))
    assert len(messages) > len(data) / 13 * 0.7
    assert all("corrupt" in message or "format version" in message for message in messages)


def test_other_files_are_named_for_what_they_are(save, tmp_path):
    data, path = save.read_bytes(), tmp_path / "file"
    path.write_bytes(data[:8] + (archive.VERSION + 1).to_bytes(8, "little") + data[16:])
    with pytest.raises(ValueError, match="newer: upgrade rl-buffers"):
        ReplayBuffer.load(path)
    torch.save({}, path)
    with pytest.raises(ValueError, match="not a save of rl_buffers"):
        ReplayBuffer.load(path)
    with pytest.raises(ValueError, match="holds a ReplayBuffer, not a TensorMap"):
        TensorMap.load(save)


def test_flat_episodes_untangles_streams():
    flat = flat_episodes(holding(steps([[0, 1, 2], [10, 11, 12]], terminated=[0])))
    assert (flat["observation"].tolist(), flat["episode"].tolist()) == (
        [0, 1, 2, 10, 11, 12],
        [0, 1, 1, 2, 2, 2],
    )
    assert len(flat_episodes(ReplayBuffer(3))) == 0
    with pytest.raises(ValueError, match="their own 'episode'"):
        flat_episodes(holding(steps([0], episode=[4])))


def test_hdf5_holds_every_kind_of_entry(tmp_path):
    buffer = ReplayBuffer(50, storage=Storage(ragged="tokens"))
    for k in range(40):
        following = {"done": k == 29, "half": torch.tensor(k, dtype=torch.bfloat16)}
        buffer.add({"tokens": torch.full((k % 3,), k), "note": ["é", k], "next": following})
    export_hdf5(buffer, tmp_path / "steps.h5")
    with h5py.File(tmp_path / "steps.h5") as file:
        assert file["episode_lengths"][:].tolist() == [30, 10]
        assert file["steps/next/half"][:].tolist() == list(range(40))
        assert file["steps/tokens"][:].tolist() == [k for k in range(40) for _ in range(k % 3)]
        assert file["steps/tokens_length"][:].tolist() == [k % 3 for k in range(40)]
        assert [json.loads(note) for note in file["steps/note"]] == [["é", k] for k in range(40)]
