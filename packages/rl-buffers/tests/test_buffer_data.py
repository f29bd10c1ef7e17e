"""What goes in comes out, in every storage, and what does not fit is refused."""

import gc
import sys

import numpy as np
import pytest
import torch
from buffer_data import assert_same, holding, seen, stacked_episode, steps
from hypothesis import given
from hypothesis import strategies as st
from tensordict import NonTensorStack, TensorDict, lazy_stack

import rl_buffers
from rl_buffers import (
    EmptyError,
    Groups,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slices,
    Storage,
    pools,
    storage,
    tables,
)

DTYPES = [
    getattr(torch, name)
    for name in (
        "bool",
        "uint8",
        "int16",
        "int64",
        "float16",
        "bfloat16",
        "float64",
        "complex128",
        "float8_e5m2",
    )
]


@pytest.fixture(params=["ram", "files", "shared", "compressed", "torch table"])
def place(request, tmp_path, monkeypatch):
    """Arguments of Storage. The last runs the code for GPUs on the CPU."""
    if request.param == "torch table":
        for module in (storage, pools):
            monkeypatch.setattr(module, "make_table", tables.DeviceTable)
    named = {
        "files": {"path": tmp_path / "rows"},
        "shared": {"shared": True},
        "compressed": {"compress": True},
    }
    return named.get(request.param, {})


def test_every_dtype_comes_back_bit_for_bit(place, tmp_path):
    data = TensorDict({"none": torch.zeros(7, 0)}, [7])
    for dtype in DTYPES:
        values = (torch.rand(7, 300) * 2).floor().to(dtype)
        data[str(dtype)] = {"wide": values, "scalar": values[:, 0], "strided": values[:, :6:2]}
    buffer = holding(data[:6], 5, storage=Storage(**place))
    buffer.add(data[6])
    buffer.save(tmp_path / "save")
    for batch in (buffer.sample(9), ReplayBuffer.load(tmp_path / "save").get()):
        for key, value in data.items(True, True):
            assert batch[key].dtype == value.dtype
            assert batch[key].tolist() == value[batch["index"]].tolist(), key


def test_ragged_and_non_tensor_items_come_back(place, tmp_path):
    items = ["é\n", None, {"a": [1, 2.5, (b"\0", True)]}, "x" * 1000]
    buffer = ReplayBuffer(3, storage=Storage(ragged="tokens", **place), seed=0)
    for length, item in enumerate(items * 2):
        buffer.add(TensorDict({"tokens": torch.arange(1, length + 1)}).set_non_tensor("item", item))
    buffer.save(tmp_path / "save")
    for batch in (buffer.get(), ReplayBuffer.load(tmp_path / "save", read_only=True).get()):
        assert batch["tokens_length"].tolist() == [5, 6, 7]
        assert batch["tokens"][0].tolist() == [1, 2, 3, 4, 5, 0, 0]
        assert batch.get("item").tolist() == items[1:]


@pytest.mark.parametrize("form", ["lists", "steps", "lazy", "nested"])
def test_ragged_items_may_come_in_any_form(form):
    tokens, texts = [torch.tensor([1]), torch.tensor([2, 3])], ["a", "b"]
    rows = [{"tokens": row, "text": text} for row, text in zip(tokens, texts, strict=True)]
    data = {
        "lists": lambda: {"tokens": tokens, "text": texts},
        "steps": lambda: rows,
        "lazy": lambda: lazy_stack([TensorDict(row) for row in rows]),
        "nested": lambda: {
            "tokens": torch.nested.nested_tensor(tokens, layout=torch.jagged),
            "text": np.array(texts),
        },
    }[form]()
    batch = holding(data, unit=Slices(2)).sample(1)
    assert (batch["tokens"].tolist(), batch.get("text").tolist()) == ([[[1, 0], [2, 3]]], [texts])


def test_one_text_for_a_whole_batch_goes_to_each_row():
    data = steps([[0, 1], [2, 3]], task="push", name=NonTensorStack.from_list([["a", "b"], ["c", "d"]]))
    batch = holding(data).get()
    assert (batch.get("task").tolist(), batch.get("name").tolist()) == (["push"] * 4, ["a", "c", "b", "d"])


def test_plain_dicts_take_arrays_and_python_numbers():
    buffer = ReplayBuffer(9, unit=Slices(2), seed=0)
    buffer.add({"observation": np.zeros(3, np.float32), "reward": 0.5, "done": False})
    buffer.add({"observation": np.ones(3, ">f4"), "reward": 1, "done": True})
    buffer.extend({"observation": np.ones((1, 3), np.float32), "reward": [2.0], "done": [False]})
    batch = buffer.sample(9)
    assert (seen(batch, "reward"), batch["observation"].shape) == ({(0.5, 1)}, (9, 2, 3))


def test_a_plain_dict_has_the_batch_shape_of_its_scalars():
    buffer = ReplayBuffer(20)
    assert buffer.extend({"observation": np.zeros((2, 3, 4)), "reward": np.zeros((2, 3))}).shape == (2, 3)
    assert buffer.add({"observation": np.zeros((2, 4)), "reward": np.zeros(2)}).shape == (2,)
    assert buffer.get(0)["observation"].shape == (4,)


def test_the_buffer_keeps_no_link_to_what_it_takes_or_gives():
    data = steps([1]).apply(lambda value: value.requires_grad_(value.is_floating_point()))
    buffer = holding(data)
    batch = buffer.sample(1)
    assert not batch["observation"].requires_grad
    data["observation"].data.fill_(7)
    buffer.sample(1)["observation"].fill_(8)
    assert batch["observation"] == buffer.sample(1)["observation"] == 1


def test_the_final_observation_is_kept_when_observations_are_stored_once(place):
    buffer = holding(steps([0, 1, 100], truncated=[1]), storage=Storage(once="observation", **place))
    assert buffer.get()["next", "observation"].tolist() == [1, 2, 101]


@pytest.mark.parametrize("chunk", [1, 7])
def test_stacked_frames_are_stored_once_and_come_back_whole(place, chunk, tmp_path):
    data = torch.stack([torch.cat([stacked_episode(n) for n in lengths]) for lengths in ([30, 2, 24], [56])])
    buffer = ReplayBuffer(40, storage=Storage(once="observation", frames=4, **place))
    for part in data.split(chunk, 1):
        buffer.extend(part)
    buffer.save(tmp_path / "save")
    for stored in (buffer, ReplayBuffer.load(tmp_path / "save")):
        assert_same(stored.get().exclude("index"), data.transpose(0, 1).reshape(-1)[-40:])
    frame_bytes = 16 * 16 * (1.5 if place.get("compress") else 1)  # Noise grows when it is compressed.
    assert (tmp_path / "save").stat().st_size < 72 * frame_bytes + 8000


@given(
    st.lists(
        st.lists(st.sampled_from([0.0, -0.0, float("nan")]), min_size=4, max_size=4), min_size=1, max_size=30
    )
)
def test_storing_once_loses_nothing_whatever_the_data(rows):
    values = torch.tensor(rows)
    data = TensorDict({"observation": values[:, :2], "next": {"observation": values[:, 2:]}}, len(rows))
    buffer = ReplayBuffer(5, storage=Storage(once="observation", frames=2))
    for part in data.split(3):
        buffer.extend(part)
    got = buffer.get()
    got = torch.cat([got["observation"], got["next", "observation"]], 1)
    assert torch.equal(got.view(torch.int32), values[-5:].view(torch.int32))


def test_compression_shrinks_rows_and_reuses_their_room(tmp_path):
    buffer = ReplayBuffer(10, storage=Storage(compress=True))
    for _ in range(30):
        buffer.extend({"pixels": torch.zeros(10, 10_000)})
    buffer.save(tmp_path / "save")
    assert (tmp_path / "save").stat().st_size < 10_000


def test_a_mapped_buffer_needs_no_ram_and_removes_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Free", (), {"available": 1_000_000}))
    data = {"pixels": torch.ones(2, 1000)}
    with pytest.raises(MemoryError, match="of RAM"):
        holding(data, 1000)
    buffer = holding(data, 1000, storage=Storage(path=tmp_path))
    assert buffer.sample(3)["pixels"].sum() == 3000
    del buffer
    gc.collect()
    assert list(tmp_path.iterdir()) == []


def test_a_capacity_that_cannot_fit_is_refused_and_decides_nothing():
    buffer = ReplayBuffer(1_000_000)
    with pytest.raises(MemoryError, match=r"needs 40,000.0 GB"):
        buffer.add({"pixels": np.zeros(10_000_000, np.float32)})
    buffer.add({"number": 1})
    assert len(buffer) == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data.exclude("observation"), "lacks 'observation'"),
        (lambda data: data.set("extra", torch.ones(2)), "unknown key 'extra'"),
        (
            lambda data: data.set(("next", "reward"), torch.ones(2, 2)),
            r"'reward'\) has shape \[2, 2\], .* \[2\]",
        ),
        (lambda data: data.set("observation", torch.ones(2).double()), "dtype float64, but .* float32"),
        (lambda data: data.set("observation", "text"), "a value of type"),
        (lambda data: data.set_non_tensor("note", object()), "'note'.*without pickle"),
        (lambda data: data[0], r"extend takes \[time\] or \[env, time\]"),
        (lambda data: [data, data], "along time or along env"),
        (lambda data: [data[0], data[1].exclude("note")], "Only one of steps 0 and 1 has 'note'"),
        (lambda data: {1: torch.ones(2)}, "Keys must be strings"),
        (lambda data: torch.ones(2), "Expected a TensorDict"),
    ],
)
def test_a_bad_write_names_its_fault_and_changes_nothing(spoil, message):
    buffer = holding(steps(range(2), note="kept"), 2, storage=Storage(once="observation"))
    with pytest.raises((ValueError, TypeError), match=message):
        buffer.extend(spoil(steps([5, 6], note="new")))
    stored = buffer.get()
    assert (stored["observation"].tolist(), stored.get("note").tolist()) == ([0, 1], ["kept"] * 2)
    assert buffer.add(steps([2], note="")[0]) == 2


@pytest.mark.parametrize(
    ("options", "extra", "message"),
    [
        ({}, {"index": [1]}, "its own 'index'"),
        ({"sampler": Prioritized()}, {"weight": [1.0]}, "its own 'weight'"),
        ({"unit": NStep(2)}, {"discount": [1.0]}, "its own 'discount'"),
        ({"unit": Groups(2)}, {}, "Groups needs a tensor at 'group'"),
        ({"max_staleness": 1}, {}, "needs a tensor at 'policy_version'"),
        ({}, {"env_id": [0.5]}, "one integer for each step"),
        ({"storage": Storage(once="pixels")}, {}, "needs a tensor at 'pixels'"),
        ({"storage": Storage(once="observation", frames=4)}, {}, "has 4 frames"),
    ],
)
def test_data_that_the_options_cannot_use_is_refused_at_once(options, extra, message):
    with pytest.raises(ValueError, match=message):
        holding(steps([0], **extra), **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReplayBuffer(0), "capacity must lie between 1 and"),
        (lambda: ReplayBuffer(10**12), "capacity must lie between 1 and"),
        (lambda: ReplayBuffer(1e6), "capacity must be an integer"),
        (lambda: ReplayBuffer(9, sampler=Slices(2)), "sampler takes Uniform"),
        (lambda: ReplayBuffer(3, unit=Slices(4)), "needs 4 rows"),
        (lambda: ReplayBuffer(3, prefetch=1), "batch_size"),
        (lambda: holding(steps([0])).sample(0), "batch_size must lie"),
        (lambda: holding(steps([0])).sample(), "No batch size"),
        (lambda: holding(steps([0])).update_priority([0], [1]), "need sampler=Prioritized"),
        (lambda: holding(steps([0, 1]), 1).get([0]), "No stored row has index 0"),
        (lambda: holding(steps([0]), on_write=lambda batch: None), "returned None"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        make()


def test_an_empty_buffer_says_so():
    buffer = ReplayBuffer(3, batch_size=1)
    assert buffer.extend([]).shape == buffer.get().shape == (0,)
    for draw in (buffer.sample, lambda: next(iter(buffer))):
        with pytest.raises(EmptyError, match="empty"):
            draw()


def test_transforms_run_in_order_and_leave_the_callers_batch_alone():
    def change(function):
        return lambda batch: batch.set("observation", function(batch["observation"]))

    data = steps([1])
    buffer = holding(
        data, on_write=change(torch.Tensor.byte), on_sample=[change(lambda x: x + 1), change(lambda x: x / 4)]
    )
    assert (data["observation"].dtype, buffer.get()["observation"].dtype) == (torch.float32, torch.uint8)
    assert buffer.sample(1)["observation"] == 0.5


def test_a_missing_extra_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="pip install h5py"):
        rl_buffers.export_hdf5(ReplayBuffer(1), "unused")


def test_a_reward_may_be_any_kind_of_number_once_the_first_was_a_float():
    buffer = ReplayBuffer(4)
    ids = [buffer.add({"reward": reward}) for reward in (0.5, np.float64(1.5), -100, np.int64(2))]
    rewards = buffer.get(torch.stack(ids).flatten())["reward"]
    assert (rewards.dtype, rewards.tolist()) == (torch.float32, [0.5, 1.5, -100, 2])
