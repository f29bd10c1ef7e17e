import pytest
import torch
from buffer_data import holding, seen, steps

from rl_buffers import (
    EmptyError,
    Episodes,
    Mix,
    NStep,
    Prioritized,
    ReplayBuffer,
    Slices,
    Storage,
    WithoutReplacement,
)


def test_each_buffer_gives_its_share():
    mix = Mix([holding(steps([0])), holding(steps([1]))], weights=[1, 3])
    batch = mix.sample(8)
    assert batch["observation"].tolist() == batch["source"].tolist() == [0] * 2 + [1] * 6
    assert sum(mix.sample(1)["source"].item() for _ in range(300)) == pytest.approx(225, abs=25)
    mix.weights = [1, 0]
    assert (seen(mix.sample(8)), len(mix)) == ({0}, 2)


def test_a_buffer_with_too_little_gives_its_share_to_the_others():
    empty, short, full = (
        ReplayBuffer(9, unit=Slices(2)),
        *(holding(steps(range(n)), unit=Slices(2)) for n in (1, 2)),
    )
    assert Mix([empty, short, full]).sample(7)["source"].tolist() == [[2, 2]] * 7
    with pytest.raises(EmptyError):
        Mix([empty, short]).sample(7)


def test_the_end_of_an_epoch_does_not_shorten_a_batch():
    assert len(Mix([holding(steps(range(3)), sampler=WithoutReplacement())]).sample(8)) == 8


def test_batches_have_the_same_keys_whichever_buffers_are_in_them():
    offline = holding(steps(range(2), log_prob=[0.0, 0.0]), unit=Slices(2))
    online = holding(steps(range(2)), sampler=Prioritized(), unit=Slices(2, pad=True))
    for weights in ([1, 0], [1, 1], [0, 1]):
        batch = Mix([offline, online], weights).sample(4)
        assert set(batch.keys()) == {"observation", "next", "index", "source", "weight", "mask"}


def test_episodes_and_ragged_items_are_padded_to_the_longest():
    buffers = []
    for n in (1, 3):
        rows = [{"tokens": torch.ones(n), "text": str(n), "done": k == n - 1} for k in range(n)]
        buffers.append(holding(rows, unit=Episodes(), storage=Storage(ragged="tokens")))
    batch = Mix(buffers).sample(2)
    assert batch["mask"].tolist() == [[True, False, False], [True, True, True]]
    assert batch["tokens"][:, 0].tolist() == [[1, 0, 0], [1, 1, 1]]
    assert batch.get("text").tolist() == [["1"] * 3, ["3"] * 3]


def test_priorities_reach_their_own_buffer_or_none_does():
    first, plain, last = (holding(steps([0]), sampler=s) for s in (Prioritized(), None, Prioritized()))
    mix = Mix([first, plain, last])
    index = mix.sample(3)["index"]
    mix.update_priority(index, torch.tensor([2.0, 3.0, 4.0]))
    with pytest.raises(ValueError, match="finite"):
        mix.update_priority(index, [9, 9, float("nan")])
    assert (first.priority(0), last.priority(0)) == (2, 4)


def test_buffers_that_do_not_go_together_are_refused():
    plain = holding(steps([0], action=[1]))
    with pytest.raises(ValueError, match="one kind of unit"):
        Mix([plain, ReplayBuffer(3, unit=NStep(2))])
    with pytest.raises(ValueError, match="as many weights"):
        Mix([plain], [1, 1])
    with pytest.raises(ValueError, match=r"hold 'action' as torch.float32 \[\] and torch.int64 \[\]"):
        Mix([plain, holding(steps([0], action=[1.0]))]).sample(2)
