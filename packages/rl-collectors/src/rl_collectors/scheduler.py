"""Decides which workers collect when, and whose rollouts make the next batch."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from threading import Event
from typing import Any

from tensordict import TensorDict

from .episodes import truncate
from .options import Options
from .pool import Pool
from .protocol import Request, Statistics, Tracked
from .wire import from_tree, to_tree


@dataclass
class _Stream:
    """What is known of one worker's envs."""

    first_id: int
    steps: int = 0
    """Steps asked of each env so far."""
    held: TensorDict | None = None
    """The last step, if it is held back."""
    gap: bool = False
    """Whether the last rollout was dropped."""


@dataclass
class _Order:
    """A rollout that was asked for and is not handed out yet."""

    version: int
    rollout: TensorDict | None = None
    added: Statistics = field(default_factory=dict)
    tracked: Tracked = field(default_factory=dict)


class Scheduler:
    """A batch is the `quorum` oldest finished rollouts, of `steps` steps each.

    Synchronous collection has a quorum of all workers, first-ready collection a quorum of one. A worker
    waits until its rollout is taken, so that memory levels off when the consumer pauses.
    """

    def __init__(
        self, pool: Pool, options: Options, env_counts: Sequence[int], statistics: Statistics
    ) -> None:
        self.pool, self.quorum, self.max_staleness = pool, options.quorum, options.max_staleness
        self.steps, self.hold_back = options.steps(sum(env_counts)), options.hold_back
        self.random_steps = math.ceil(options.random_frames / sum(env_counts))
        self.statistics, self.in_process = statistics, not options.workers
        self.streams = [_Stream(sum(env_counts[:worker])) for worker in range(options.size)]
        self.idle = deque(range(options.size))
        self.orders: dict[int, _Order] = {}  # Oldest first.
        self.dropped_frames = 0
        self.attributes: dict[str, tuple[int, Any]] = {}
        """What the envs are to have, each with the count of its assignments. It goes with every request."""
        self.tracked: Tracked = {}
        """Of the rollouts taken since it was last emptied."""

    def gather(self, halt: Event) -> list[TensorDict] | None:
        """The rollouts of the next batch in the order of their workers, or None once `halt` is set."""
        if self.in_process:
            return None if halt.is_set() else [self._collect_in_process()]
        wait = False
        while not halt.is_set():
            self._dispatch(batches_ahead=0)
            self.pool.poll(self._deliver, wait=wait)
            self._drop_stale()
            if chosen := self._choose():
                return [self._join(worker, self._take(worker)) for worker in chosen]
            wait = True
        return None

    def _collect_in_process(self) -> TensorDict:
        """Nothing can be late, stale or lost here, and off-policy algorithms come by at every step."""
        stream = self.streams[0]
        random_steps = max(0, self.random_steps - stream.steps)
        rollout, _, tracked = self.pool.own_worker().collect(self.steps, random_steps, 0, {}, self.attributes)
        self._keep(tracked)
        stream.steps += self.steps
        return rollout

    def _keep(self, tracked: Tracked) -> None:
        for name, values in tracked.items():
            self.tracked.setdefault(name, []).extend(values)

    def prefetch(self) -> None:
        """Sets idle workers to work on batches that will be taken after the learner's next update."""
        self._dispatch(batches_ahead=1)

    def settle(self) -> None:
        """Waits for the rollouts under way, so that all workers are free for other requests."""
        while self.pool.open:
            self.pool.poll(self._deliver)

    def _dispatch(self, batches_ahead: int) -> None:
        # With one update per batch, a longer queue than this would grow stale before its end is reached.
        room = len(self.idle)
        if self.max_staleness is not None:
            room = min(room, (self.max_staleness + 1 - batches_ahead) * self.quorum - len(self._usable()))
        for _ in range(room):
            worker = self.idle[0]
            stream, version = self.streams[worker], self.pool.channel.latest.version
            steps = self.steps + (self.hold_back and stream.held is None)
            random_steps = max(0, self.random_steps - stream.steps)
            arguments = steps, random_steps, stream.first_id, self.statistics, self.attributes
            self.pool.send(worker, Request("collect", arguments))
            stream.steps += steps
            self.orders[self.idle.popleft()] = _Order(version)

    def _deliver(self, worker: int, result: tuple[TensorDict, Statistics, Tracked]) -> None:
        order = self.orders[worker]
        order.rollout, order.added, order.tracked = result

    def _slack(self, worker: int) -> int:
        """How many more updates a worker's rollout can wait."""
        assert self.max_staleness is not None
        return self.orders[worker].version + self.max_staleness - self.pool.channel.latest.version

    def _usable(self) -> list[int]:
        return [worker for worker in self.orders if self.max_staleness is None or self._slack(worker) >= 0]

    def _drop_stale(self) -> None:
        if self.max_staleness is not None:
            for worker, order in list(self.orders.items()):
                if order.rollout is not None and self._slack(worker) < 0:
                    self.dropped_frames += self._take(worker).numel()
                    self.streams[worker].gap = True

    def _choose(self) -> list[int]:
        queue = self._usable()
        ready = [worker for worker in queue if self.orders[worker].rollout is not None][: self.quorum]
        if len(ready) < self.quorum:
            return []
        if self.max_staleness is not None:
            # Wait for the oldest rollouts if passing them over would push any past its last batch.
            due = max(place - self._slack(worker) * self.quorum for place, worker in enumerate(queue, 1))
            if not set(queue[: min(max(due, 0), self.quorum)]) <= set(ready):
                return []
        return sorted(ready)

    def _take(self, worker: int) -> TensorDict:
        order = self.orders.pop(worker)
        self.idle.append(worker)
        # Added here and not on arrival, so that the rounding does not depend on who finished first.
        if order.added:
            self.statistics = {name: total + order.added[name] for name, total in self.statistics.items()}
        self._keep(order.tracked)
        assert order.rollout is not None
        return order.rollout

    def _join(self, worker: int, rollout: TensorDict) -> TensorDict:
        """Continues a worker's stream, marking any break between the last rollout and this one."""
        stream = self.streams[worker]
        if stream.gap:
            rollout["is_init"][:, 0], stream.gap = True, False
        if stream.held is not None:
            truncate(stream.held, rollout["is_init"][:, :1])
            rollout, stream.held = TensorDict.cat([stream.held, rollout], 1), None
        if self.hold_back:
            rollout, stream.held = rollout[:, :-1].clone(), rollout[:, -1:].clone()
        return rollout

    def state_dict(self) -> dict[str, Any]:
        """Needs `settle` first."""
        return {
            "streams": [{"steps": s.steps, "held": to_tree(s.held), "gap": s.gap} for s in self.streams],
            "idle": list(self.idle),
            "orders": [
                {
                    "worker": worker,
                    "version": o.version,
                    "rollout": to_tree(o.rollout),
                    "added": dict(o.added),
                    "tracked": dict(o.tracked),
                }
                for worker, o in self.orders.items()
            ],
            "statistics": dict(self.statistics),
            "dropped_frames": self.dropped_frames,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for stream, entry in zip(self.streams, saved["streams"], strict=True):
            stream.steps, stream.held, stream.gap = entry["steps"], from_tree(entry["held"]), entry["gap"]
        self.idle = deque(saved["idle"])
        self.orders = {
            o["worker"]: _Order(o["version"], from_tree(o["rollout"]), dict(o["added"]), o.get("tracked", {}))
            for o in saved["orders"]
        }
        self.statistics = dict(saved["statistics"])
        self.dropped_frames = saved["dropped_frames"]
