import pytest
import torch
from buffer_data import assert_same, holding, stacked_episode, steps

from rl_buffers import (
    Episodes,
    FrameStack,
    Hindsight,
    Mix,
    NStep,
    Prioritized,
    ReplayBuffer,
    ReturnToGo,
    Slices,
    Storage,
    TensorMap,
    TopK,
)

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Prioritized(), "unit": NStep(3), "frame_stack": FrameStack(2)},
        {"unit": Slices(3, pad=True, burn_in=1), "eviction": TopK("half")},
        {"unit": Episodes(), "returns": ReturnToGo(0.9)},
        pytest.param({"prefetch": 2, "batch_size": 8}, marks=pytest.mark.cuda(real=True)),
        {
            "hindsight": Hindsight(torch.eq, torch.eq, achieved="observation", desired="goal"),
            "unit": NStep(2),
        },
    ],
)
def test_a_gpu_buffer_gives_what_a_cpu_buffer_gives(options, source):
    extra = {"half": torch.arange(40).bfloat16(), "goal": torch.zeros(40), "action": torch.rand(40, 3)}
    data = steps(range(40), terminated=[20, 33], truncated=[25], **extra)
    host = holding(data, 30, **options)
    device = holding(data.to(source), 30, storage=Storage("cuda"), **options)
    for _ in range(3):
        expected, batch = host.sample(8), device.sample(8)
        assert all(value.is_cuda for value in batch.values(True, True))
        torch.testing.assert_close(batch.cpu().to_dict(), expected.to_dict())
        if "weight" in batch:
            host.update_priority(expected["index"], expected["half"])
            device.update_priority(batch["index"], batch["half"])


@pytest.mark.parametrize("source", ["cpu", "cuda"])
@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("place", ["cpu", "cuda"])
def test_frames_are_stored_once_and_saves_move_between_devices(source, compress, place, tmp_path):
    data = torch.cat([stacked_episode(length) for length in (9, 1, 2, 1, 14)])
    buffer = ReplayBuffer(20, storage=Storage(place, once="observation", frames=4, compress=compress))
    for part in data.to(source).split(4):
        buffer.extend(part)
    buffer.save(tmp_path)
    for stored in (buffer, *(ReplayBuffer.load(tmp_path, storage=Storage(to)) for to in ("cpu", "cuda"))):
        assert_same(stored.get().exclude("index"), data[-20:])


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.cuda(real=True)
def test_batches_are_pinned(prefetch):
    buffer = holding(steps(range(9), note="text"), pin_memory=True, batch_size=4, prefetch=prefetch)
    for _ in range(2):
        batch = buffer.sample()
        assert batch["index"].is_pinned()
        assert batch["next", "reward"].is_pinned()
        assert batch.get("note").tolist() == ["text"] * 4


@pytest.mark.cuda(real=True)
def test_a_capacity_beyond_the_gpu_is_refused():
    with pytest.raises(MemoryError, match="cuda"):
        holding({"pixels": torch.zeros(1, 1_000_000)}, 1_000_000, storage=Storage("cuda"))


def test_a_mix_joins_devices_on_that_of_its_first_buffer():
    mix = Mix([holding(steps([0]), storage=Storage("cuda")), holding(steps([1]))], [0, 1])
    assert mix.sample(4)["observation"].is_cuda


def test_a_map_keeps_its_values_on_the_gpu():
    table, keys = TensorMap(), torch.arange(200, device="cuda")[:, None]
    table[keys[:100]] = keys[:100, 0] * 2
    values = table.get(keys, -1)
    assert (values.is_cuda, values.tolist()) == (True, [*range(0, 200, 2), *[-1] * 100])
