"""Bad arguments and scrambled state, straight into the C++. Each call has to return or raise.

Reads out of bounds and undefined behaviour show under `nox -s sanitize`.
"""

import random

import numpy as np
import pytest
import torch

from rl_buffers import _core

REFUSALS = (ValueError, IndexError, TypeError)
EXTREMES = [-(2**63), -(2**32), -2, -1, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]
REALS = [0.0, 1.0, 0.5, 3.0, 1e38, -1.0, 1e308, 5e-324, np.nan, np.inf]


class Chaos(random.Random):
    """Mostly plausible values, so that calls get past the first check."""

    def number(self, bound=12):
        return self.choice(EXTREMES) if self.random() < 0.04 else self.randrange(bound)

    def size(self):
        return self.choice([-1, 0, 1, 1, 2, 2, 3, 5, 2**62])

    def numbers(self, count=None, bound=12):
        return np.array(
            [self.number(bound) for _ in range(self.randrange(5) if count is None else count)], np.int64
        )

    def reals(self, count):
        return np.array([self.choice(REALS[:5] if self.random() < 0.9 else REALS) for _ in range(count)])

    def maybe(self, value):
        return value if self.random() < 0.5 else None

    def scramble(self, array):
        for _ in range(self.randint(1, 3)):
            words = array[: len(array) // 8 * 8].view(self.choice([np.int32, np.int64, np.float64]))
            value = self.choice(REALS) if words.dtype.kind == "f" else self.choice([self.number(), *EXTREMES])
            words[self.randrange(min(len(words), 40))] = np.array(value).astype(words.dtype)

    def attempt(self, calls):
        try:
            self.choice(calls)()
        except REFUSALS:
            return "refused"
        return "done"


def index_calls(index, rng):
    def write():
        streams, steps = rng.randint(1, 3), rng.randint(0, 4)
        rows = streams * steps + (rng.random() < 0.05)
        starts, ends, inherits = (rng.numbers(rows, 5) == 0 for _ in range(3))
        keys, places, priorities = rng.numbers(rows, 200), rng.numbers(rows, 6), rng.reals(rows)
        optional = [rng.maybe(value) for value in (keys, starts, priorities, places, inherits)]
        index.write(streams, steps, *optional[:2], [ends], rng.numbers(rows), *optional[2:])
        if rng.random() < 0.9:
            index.commit()

    return [
        *[write] * 6,
        lambda: index.draw(rng.size(), rng.choice(REALS), rng.random() < 0.5),
        lambda: index.update(rng.numbers(3), rng.reals(rng.choice([3, 3, 2]))),
        lambda: index.update(rng.numbers(20, 3), rng.reals(20)),
        lambda: index.windows(rng.numbers(), rng.size(), rng.size()),
        lambda: index.seek(rng.numbers(2), rng.numbers()),
        lambda: rng.choice([index.ids, index.find, index.next, index.ended])(rng.numbers()),
        lambda: rng.choice([index.chains, index.tails, index.priorities])(rng.numbers()),
        lambda: rng.choice([index.rebuild, index.recover, index.refill, index.reset_sampler])(),
        lambda: index.locate(rng.choice(REALS)),
        lambda: index.uniform(rng.size()),
        lambda: index.advance_version(rng.number()),
        lambda: setattr(index, "alpha", rng.choice(REALS)),
        lambda: (index.available, index.filled, index.stream_bytes, index.total),
    ]


@pytest.mark.parametrize("scrambled", [False, True])
def test_the_index_survives_any_calls_on_any_state(scrambled):
    outcomes = []
    for seed in range(150):
        rng, arrays = Chaos(seed), []

        def allocate(name, size, arrays=arrays):
            arrays.append(np.zeros(size, np.uint8))
            return arrays[-1]

        rules = {name: rng.random() < 0.5 for name in ("whole", "weighted", "takes", "skips")}
        rules |= {name: abs(rng.number(3)) % 2**63 for name in ("history", "future", "group")}
        rules |= {
            "stride": rng.randint(1, 2),
            "half_life": rng.choice(REALS),
            "max_staleness": rng.number(4) - 1,
        }
        rules["max_staleness"] = max(rules["max_staleness"], -1)
        calls = index_calls(_core.Index(allocate, rng.choice([1, 6, 8, 12, 65, 600]), **rules), rng)
        for _ in range(60):
            if scrambled and rng.random() < 0.2:
                rng.scramble(rng.choice(arrays))
            outcomes.append(rng.attempt(calls))
    assert min(outcomes.count("done"), outcomes.count("refused")) > len(outcomes) / 5


def test_copies_and_pools_survive_any_arguments():
    rng = Chaos(0)
    table, links, items = np.zeros(96, np.uint8), np.zeros(96, np.uint8), np.zeros(24, np.uint32)

    def copy():
        slots, width = rng.numbers(), rng.number(9)
        dense = rng.choice([np.zeros(len(slots) * min(max(width, 0), 9), np.uint8), table])
        # A huge width is refused in any case, but a read would first reserve its memory.
        fields = _core.Fields(
            [(("x",), rng.number(4), torch.empty(0, dtype=torch.uint8), (min(width, 999),))]
        )
        if rng.random() < 0.5:
            _core.gather(table, rng.number(), slots, fields)
        else:
            _core.scatter(table, rng.number(), slots, fields, [dense][: rng.choice([1, 1, 1, 0])])

    def at_once():
        data = {"key": torch.from_numpy(rng.numbers(2)), "flag": torch.ones(2, dtype=torch.bool)}
        fields = _core.Fields([((name,), rng.number(3), value, ()) for name, value in data.items()])
        index = _core.Index(lambda name, size: np.zeros(size, np.uint8), rng.choice([1, 6, 600]))
        roles = rng.choice([(0, 1, [1]), (-1, -1, []), (rng.number(2), rng.number(2), [rng.number(2)])])
        direct = _core.Direct(index, table, rng.number(20), fields, *roles)
        direct.write(data, rng.choice([[2], rng.numbers(2).tolist(), []]), rng.number(2))
        direct.read(rng.numbers(), rng.choice([None, rng.reals(2)]), lambda entries, size: entries, ())

    def assign():
        _core.pool_assign(links, items, rng.number(3), rng.numbers(2), rng.numbers(), rng.numbers())

    def label():
        overlaps = rng.numbers(6, 8).astype(np.uint8).reshape(rng.choice([(2, 3), (6, 1), (6,)]))
        _core.frame_labels(overlaps, rng.numbers(4).reshape(rng.choice([(2, 2), (1, 4), (4, 1)])))

    calls = [
        copy,
        at_once,
        assign,
        label,
        lambda: _core.pool_allocate(links, np.minimum(rng.numbers(bound=4), 50)),
        lambda: _core.pool_blocks(links, rng.numbers()),
        lambda: _core.returns_to_go(rng.reals(6).reshape(-1, rng.choice([1, 2])), rng.numbers(bound=4), 0.9),
        lambda: rng.scramble(links) if rng.random() < 0.7 else links.fill(0),
    ]
    outcomes = [rng.attempt(calls) for _ in range(8000)]
    assert min(outcomes.count("done"), outcomes.count("refused")) > len(outcomes) / 5


@pytest.mark.parametrize(
    "array",
    [
        lambda size: np.zeros(size - 1, np.uint8),
        lambda size: np.zeros(size + 1, np.uint8)[1:],
        lambda size: np.zeros(2 * size, np.uint8)[::2],
        lambda size: np.frombuffer(bytes(size), np.uint8),
        lambda size: np.empty(size, object),
        bytearray,
    ],
    ids=["short", "unaligned", "strided", "read-only", "objects", "no array"],
)
def test_memory_that_does_not_fit_is_refused(array):
    with pytest.raises((ValueError, IndexError)):
        _core.Index(lambda name, size: array(size), 8)


@pytest.mark.parametrize("capacity", [0, -1, 2**31, 2**63 - 1])
def test_a_capacity_out_of_range_is_refused(capacity):
    with pytest.raises(ValueError, match="capacity"):
        _core.Index(lambda name, size: np.zeros(size, np.uint8), capacity)
