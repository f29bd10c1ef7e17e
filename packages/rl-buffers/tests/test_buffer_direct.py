"""A plain buffer writes and reads a TensorDict in one call of the core. Nothing may show but the speed."""

import ast
import inspect
import random
from pathlib import Path

import pytest
import torch
from buffer_data import assert_same, holding, steps
from tensordict import TensorDict

from rl_buffers import Prioritized, ReplayBuffer, Slices, Steps, _core


def rollout(rng, shape):
    generator = torch.Generator().manual_seed(rng.randrange(2**31))

    def real(*inner):
        return torch.randn((*shape, *inner), generator=generator)

    streams = torch.tensor([rng.randrange(4) for _ in range(shape[0])])
    entries = {
        "observation": {"joints": real(2, 3), "deep": {"pixels": real(5).to(torch.uint8), "none": real(0)}},
        "is_init": real() > 1,
        "next": {"reward": real().double(), "terminated": real() > 1, "done": real() > 1},
        "env_id": streams.view(-1, *[1] * (len(shape) - 1)).expand(shape).contiguous(),
    }
    if rng.random() < 0.7:
        del entries["observation"]["deep"]["none"]
    return TensorDict(dict(rng.sample(sorted(entries.items()), len(entries))), shape)


@pytest.mark.parametrize("seed", range(12))
def test_a_buffer_holds_and_draws_the_same_without_the_direct_calls(seed):
    rng = random.Random(seed)
    unit, sampler = rng.choice([Steps(), Steps(), Slices(2, pad=True)]), rng.choice([None, Prioritized()])
    direct, general = (ReplayBuffer(23, seed=0, unit=unit, sampler=sampler) for _ in range(2))
    first = rollout(rng, (1, 1))
    direct.extend(first), general.extend(first)
    general._contents.direct_writer = general._contents.direct_reader = None
    assert direct._contents.direct_writer is not None
    for _ in range(60):
        data = rollout(rng, rng.choice([(1, 1), (3,), (2, 3), (3, 1), (2, 20)]))
        if set(data.keys(True, True)) != set(first.keys(True, True)):
            with pytest.raises(ValueError, match="Nothing was written"):
                direct.extend(data)
            continue
        write = "add" if data.ndim == 1 and rng.random() < 0.5 else "extend"
        assert torch.equal(getattr(direct, write)(data), getattr(general, write)(data))
        ours, expected = direct.sample(5), general.sample(5)
        assert_same(ours, expected)
        assert (list(ours.keys(True)), ours.device) == (list(expected.keys(True)), expected.device)
        assert [ids.tolist() for ids in direct.episode_ids()] == [
            ids.tolist() for ids in general.episode_ids()
        ]
    assert_same(direct.get(), general.get())


@pytest.mark.parametrize(
    "observation",
    [
        lambda: torch.tensor([9.0, 5, 9, 6])[1::2],
        lambda: torch.tensor([9.0, 5, 6])[1:],
        lambda: torch.tensor([5.0, 6], requires_grad=True) * 1,
        lambda: torch.nn.Parameter(torch.tensor([5.0, 6])),
        lambda: torch.tensor([5.0, 6]).to_sparse(),
        lambda: torch._neg_view(torch.tensor([-5.0, -6])),
    ],
    ids=["strided", "offset", "in a graph", "subclass", "sparse", "lazily negated"],
)
def test_any_kind_of_tensor_is_stored_as_the_numbers_that_it_shows(observation):
    buffer = holding(steps([0]))
    buffer.extend(steps([1, 2]).set("observation", observation()))
    assert buffer.get()["observation"].tolist() == [0, 5, 6]


def test_a_batch_outlives_its_buffer_and_is_an_ordinary_tensor():
    batch = holding(steps([3])).sample(4)
    weight = torch.ones(4, requires_grad=True)
    (batch["observation"].add_(1) * weight).sum().backward()
    assert weight.grad.tolist() == [4] * 4
    assert batch.share_memory_()["observation"].tolist() == [4] * 4


def test_the_stub_names_what_the_core_has():
    def declared(node):
        members = [
            each for each in node.body if isinstance(each, ast.ClassDef | ast.FunctionDef | ast.AnnAssign)
        ]
        return {each.target.id if isinstance(each, ast.AnnAssign) else each.name: each for each in members}

    def public(names):
        return {name for name in names if not name.startswith("_")}

    stub = declared(ast.parse(Path(inspect.getfile(ReplayBuffer)).with_name("_core.pyi").read_text()))
    assert public(stub) == public(dir(_core))
    for name in ("Index", "Fields", "Direct"):
        assert public(declared(stub[name])) == public(dir(getattr(_core, name)))
