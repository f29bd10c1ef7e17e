"""Random options and random calls, against a plain list that works everything out from scratch."""

import pickle
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from buffer_data import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import TensorDict

from rl_buffers import (
    ConsumeOnce,
    EmptyError,
    Episodes,
    FrameStack,
    Groups,
    Hindsight,
    NStep,
    Prioritized,
    Recent,
    ReplayBuffer,
    ReturnToGo,
    Slices,
    Steps,
    Storage,
    TopK,
    Uniform,
    WithoutReplacement,
)

GAMMA = 0.5


@dataclass(eq=False)
class Row:
    stream: int
    episode: int
    step: int
    reward: float
    terminated: bool
    truncated: bool
    version: int
    score: int
    last: bool = False
    id: int = -1
    priority: float = 0.0
    taken: bool = False

    @property
    def value(self):
        return float(100_000 * self.stream + 100 * self.episode + self.step)


class Model:
    def __init__(self, capacity, options):
        self.capacity, self.options, self.unit = capacity, options, options["unit"]
        self.rows, self.newest, self.version, self.dropped = [], {}, 0, 0

    def make_row(self, stream, rng):
        before = self.newest.get(stream)
        groups = isinstance(self.unit, Groups)
        if before and not groups and rng.random() < 0.1:  # A reset that no flag announced.
            before.last = True
        fresh = before is None or before.last
        episode, step = (
            ((before.episode + 1 if before else 0), 0) if fresh else (before.episode, before.step + 1)
        )
        flags = rng.random() < 0.12, rng.random() < 0.12
        row = Row(stream, episode, step, float(rng.randrange(8)), *flags, self.version, rng.randrange(6))
        row.last = step + 1 == self.unit.size if groups else any(flags)
        self.newest[stream] = row
        return row

    def write(self, rows):
        old = list(self.rows)
        for row in rows:
            self.rows.append(row)
            if len(self.rows) > self.capacity:
                self.rows.remove(
                    min(self.rows, key=lambda r: r.score) if self.options["eviction"] else self.rows[0]
                )
        highest = max((row.priority for row in old if row in self.rows), default=0) or 1
        for row in rows:
            row.priority = highest

    def walk(self, row, count, direction=1):
        """The row and up to `count` of its neighbours on one side."""
        stored = {other.value: other for other in self.rows}
        found = [row]
        while len(found) <= count and found[-1].value + direction in stored:
            found.append(stored[found[-1].value + direction])
        return found

    def fits(self, row):
        unit, options = self.unit, self.options
        ahead, history = self.walk(row, 99), unit.burn_in + (2 if options["frame_stack"] else 0)
        if len(self.walk(row, 99, -1)) - 1 < min(history, row.step):
            return False
        if options["max_staleness"] is not None and row.version < self.version - options["max_staleness"]:
            return False
        if (options["returns"] or isinstance(unit, Episodes)) and not ahead[-1].last:
            return False
        if isinstance(unit, Slices):
            return row.step % unit.stride == 0 and (unit.pad or len(ahead) >= unit.length)
        if isinstance(unit, Groups):
            return row.step == 0 and len(ahead) == unit.size
        return row.step == 0 or not isinstance(unit, Episodes)

    def anchors(self):
        return [row for row in self.rows if self.fits(row) and not row.taken]

    def window(self, anchor, width):
        """The rows of a draw, and their mask."""
        burn_in = self.unit.burn_in
        behind, ahead = self.walk(anchor, burn_in, -1), self.walk(anchor, width - burn_in - 1)
        rows = [behind[min(k, len(behind) - 1)] for k in range(burn_in, 0, -1)]
        rows += [ahead[min(k, len(ahead) - 1)] for k in range(width - burn_in)]
        return rows, [0 <= k - burn_in < len(ahead) for k in range(width)]

    def frames(self, row):
        behind = self.walk(row, 2, -1)
        return [behind[min(k, len(behind) - 1)].value for k in (2, 1, 0)]

    def expect(self, row, goal):
        path = self.walk(row, self.unit.n - 1) if isinstance(self.unit, NStep) else [row]
        last = path[-1]
        rewards = [step.reward if goal < 0 else float(step.value + 1 == goal) for step in path]
        stacked = self.options["frame_stack"]
        expected = {
            "index": row.id,
            "observation": self.frames(row) if stacked else row.value,
            "next.observation": [*self.frames(last)[1:], last.value + 1] if stacked else last.value + 1,
            "next.reward": sum(GAMMA**k * reward for k, reward in enumerate(rewards)),
            "next.terminated": last.terminated,
            "next.truncated": last.truncated,
            "goal": goal,
        }
        if isinstance(self.unit, NStep):
            expected["discount"] = 0.0 if last.terminated else GAMMA ** len(path)
        if self.options["returns"]:
            expected["return_to_go"] = sum(
                GAMMA**k * step.reward for k, step in enumerate(self.walk(row, 99))
            )
        return expected


def as_batch(grid):
    def column(read):
        return torch.tensor([[read(row) for row in rows] for rows in grid])

    value = column(lambda row: row.value)
    data = {
        name: column(lambda row, name=name: getattr(row, name))
        for name in ("reward", "terminated", "truncated")
    }
    return TensorDict(
        {
            "observation": value,
            "goal": torch.full_like(value, -1),
            "env_id": column(lambda row: row.stream),
            "is_init": column(lambda row: row.step == 0),
            "policy_version": column(lambda row: row.version),
            "score": column(lambda row: row.score),
            "next": {"observation": value + 1, "achieved": value + 1, **data},
        },
        value.shape,
    )


def write(buffer, model, rng):
    streams, length = rng.sample(range(3), rng.randint(1, 3)), rng.choice([1, 1, 2, 3, 5])
    grid = [[model.make_row(stream, rng) for _ in range(length)] for stream in streams]
    batch = as_batch(grid)
    ids = buffer.add(batch[:, 0]) if length == 1 else buffer.extend(batch)
    in_order = grid if isinstance(model.unit, Groups) else zip(*grid, strict=True)
    model.write([row for rows in in_order for row in rows])
    for row, row_id in zip((row for rows in grid for row in rows), ids.flatten().tolist(), strict=True):
        row.id = row_id


def sample(buffer, model, rng):
    sampler, count = model.options["sampler"], rng.randint(1, 6)
    if isinstance(sampler, WithoutReplacement) and not model.anchors():
        for row in model.rows:
            row.taken = False
    anchors = {row.id: row for row in model.anchors() if row.priority or not isinstance(sampler, Prioritized)}
    if len(anchors) < (count if isinstance(sampler, ConsumeOnce) else 1):
        with pytest.raises(EmptyError):
            buffer.sample(count)
        return
    batch = buffer.sample(count)
    assert len(batch) == (min(count, len(anchors)) if isinstance(sampler, WithoutReplacement) else count)
    windows = batch.ndim == 2
    got = {
        key: (value if windows else value[:, None]).tolist() for key, value in batch.flatten_keys().items()
    }
    for draw, ids in enumerate(got["index"]):
        anchor = anchors[ids[model.unit.burn_in]]
        assert not anchor.taken
        anchor.taken = isinstance(sampler, WithoutReplacement | ConsumeOnce)
        rows, mask = model.window(anchor, len(ids))
        assert got.get("mask", [[True] * len(ids)] * count)[draw] == mask
        assert not isinstance(model.unit, Episodes) or rows[-1].last
        goal = got["goal"][draw][0]
        assert goal == -1 or goal - 1 in [row.value for row in model.walk(anchor, 99)]
        for step, row in enumerate(rows):
            for key, value in model.expect(row, goal).items():
                assert got[key][draw][step] == pytest.approx(value), key
        if isinstance(sampler, Prioritized):
            lowest = min(row.priority for row in anchors.values())
            weight = (lowest / anchor.priority) ** (sampler.alpha * sampler.beta)
            assert got["weight"][draw] == pytest.approx([weight] * len(ids), rel=1e-5)


def update(buffer, model, rng):
    rows = [row for row in [*model.rows, *model.newest.values()] if row.id >= 0]
    if not rows or not isinstance(model.options["sampler"], Prioritized):
        return
    rows = rng.choices(rows, k=4)
    for row in rows:
        row.priority = rng.choice([0, 0.25, 2, 1e6])
        model.dropped += row not in model.rows
    buffer.update_priority([row.id for row in rows], [row.priority for row in rows])


def advance(buffer, model, rng):
    model.version += 1
    buffer.policy_version = model.version


def reload(buffer, model, folder):
    """Goes on with the loaded buffer, which has to draw what the original would."""
    path, functions = Path(folder, "save"), {"hindsight": model.options["hindsight"]}
    buffer.save(path)
    twin = ReplayBuffer.load(path, read_only=True, **functions)
    if buffer.available >= 2 and all(row.priority for row in model.rows):
        assert_same(buffer.sample(2), twin.sample(2))
    return pickle.loads(pickle.dumps(buffer)) if not model.rows else ReplayBuffer.load(path, **functions)


def reached(achieved, desired):
    return achieved == desired


UNITS = st.one_of(
    st.just(Steps()),
    st.builds(NStep, st.integers(1, 4), st.just(GAMMA)),
    st.builds(Slices, st.integers(1, 3), st.booleans(), st.integers(0, 2), st.integers(1, 2)),
    st.just(Episodes()),
    st.builds(Groups, st.integers(1, 3), st.just("env_id")),
)


@pytest.mark.parametrize(
    "sampler", [Uniform(), Prioritized(0.5, 0.7), WithoutReplacement(), ConsumeOnce(), Recent(2.0)], ids=repr
)
@settings(max_examples=50)
@given(capacity=st.integers(1, 9) | st.just(70), unit=UNITS, seed=st.integers(0, 2**32))
def test_buffer_agrees_with_a_plain_list(sampler, capacity, unit, seed):
    rng = random.Random(seed)
    capacity = max(capacity, unit._rules().get("future", 0) + 1)
    episodic = not isinstance(unit, Groups)
    derived = rng.choice(["returns", "hindsight", None]) if episodic else None
    options = {
        "sampler": sampler,
        "unit": unit,
        "eviction": rng.choice([None, None, TopK("score")]) if episodic else None,
        "frame_stack": FrameStack(3) if episodic and rng.random() < 0.3 else None,
        "returns": ReturnToGo(GAMMA) if derived == "returns" else None,
        "hindsight": Hindsight(reached, achieved="achieved", desired="goal")
        if derived == "hindsight"
        else None,
        "max_staleness": rng.choice([None, None, 0, 2]),
    }
    with tempfile.TemporaryDirectory() as folder:
        storage = Storage(path=rng.choice([None, None, folder]), once=rng.choice([(), "observation"]))
        buffer, model = (
            ReplayBuffer(capacity, storage=storage, seed=seed, **options),
            Model(capacity, options),
        )
        for action in rng.choices([write, sample, update, advance, reload], [10, 8, 4, 2, 1], k=24):
            if action is reload:
                buffer = reload(buffer, model, folder)
            else:
                action(buffer, model, rng)
            assert (len(buffer), buffer.available) == (len(model.rows), len(model.anchors()))
            assert buffer.dropped_updates == model.dropped
        ids = [row.id for row in model.rows]
        assert ids == sorted(set(ids)) == buffer.get()["index"].tolist()
        if isinstance(sampler, Prioritized):
            assert buffer.priority(ids).tolist() == [row.priority for row in model.rows]
