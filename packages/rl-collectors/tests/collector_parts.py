"""A counting env, a policy that reports what it holds and sees, and a backend that tests can steer."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from torch import nn

from rl_collectors.wire import decode, encode
from rl_collectors.worker import Server
from rl_envs import Env, EnvSpecs
from rl_specs import Categorical, Composite, Unbounded

ACTIONS = 1000
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class Counting(Env):
    """Observes (env, episode, step) and pays 1 a step. Even episodes terminate and odd ones are truncated.

    A file in `folder` named `fault-<first>` makes the next step raise, exit or hang, once.
    """

    restorable = True

    def __init__(self, lengths=(3, 4, 6), first=0, folder=None, device="cpu"):
        state = {
            "observation": Unbounded((3,)),
            "level": Unbounded((1,)),
            "draw": Unbounded(()),
            "pid": Unbounded((), dtype=torch.int64),
        }
        super().__init__(
            EnvSpecs(Composite(state), Categorical(ACTIONS)), num_envs=len(lengths), device=device
        )
        self.lengths, self.first, self.folder = torch.tensor(lengths, device=device), first, folder
        self.counts = torch.tensor([[first + row, -1, 0] for row in range(len(lengths))], device=device)

    def _state_of(self, rows):
        return {
            "observation": self.counts[rows].float(),
            "level": torch.full((len(rows), 1), 100.0 + 10 * self.first, device=self.device),
            "draw": torch.rand(len(rows), generator=self.generator, device=self.device),
            "pid": torch.full_like(rows, os.getpid()),
        }

    def _seed(self, seeds):
        self.counts[:, 1] = -1

    def _reset(self, rows):
        self.counts[rows, 1] += 1
        self.counts[rows, 2] = 0
        return self._state_of(rows)

    def _step(self, action, rows):
        if self.folder is not None:
            misbehave(Path(self.folder, f"fault-{self.first}"))
        self.counts[rows, 2] += 1
        ended, odd = self.counts[rows, 2] == self.lengths[rows], self.counts[rows, 1] % 2 == 1
        reward = torch.ones(len(rows), device=self.device)
        return {
            **self._state_of(rows),
            "reward": reward,
            "terminated": ended & ~odd,
            "truncated": ended & odd,
        }

    def _save(self):
        return self.counts.clone()

    def _load(self, saved):
        self.counts = saved.to(self.device, copy=True)

    def _close(self):
        if self.folder is not None:
            Path(self.folder, f"closed-{self.first}").touch()


def misbehave(path):
    if path.exists():
        fault = path.read_text()
        path.unlink()
        if fault == "raise":
            raise ZeroDivisionError("the simulator broke")
        if fault == "exit":
            os._exit(7)
        time.sleep(600)


def arrange(fault, folder, first):
    Path(folder, "pending").write_text(fault)
    Path(folder, "pending").rename(Path(folder, f"fault-{first}"))


class Reporter(nn.Module):
    """Acts with its one parameter. Records its buffer, what it saw, a random number and its memory."""

    def __init__(self):
        super().__init__()
        self.parameter = nn.Parameter(torch.ones(()))
        self.register_buffer("buffer", torch.ones(()))

    def set(self, value):
        with torch.no_grad():
            self.parameter.fill_(value)
            self.buffer.fill_(value)

    def forward(self, state):
        zeros = torch.zeros_like(state["draw"])
        memory = torch.where(state["is_init"], 0, state.get("memory", zeros))
        report = {
            "action": (zeros + self.parameter).long(),
            "buffer": zeros + self.buffer,
            "seen": state["observation"],
            "sample": torch.rand_like(zeros),
            "memory": memory,
            ("next", "memory"): memory + 1,
        }
        return state.update(report)


class Steered:
    """A backend whose workers share this process, but are reached only through encoded messages.

    A worker's answer arrives after it has been polled `delays[worker]` times.
    """

    def __init__(self, *delays):
        self.delays, self.servers, self.answers, self.polls_left = list(delays), {}, {}, {}
        self.weights_sent, self._workers = [], self

    def start(self, worker):
        self.servers[worker] = Server()

    def send(self, worker, request, weights):
        if weights is not None:
            self.weights_sent.append((worker, weights.version))
        self.answers[worker] = self.servers[worker].answer(*decode(encode((request, weights))))
        self.polls_left[worker] = self.delays[worker] if request.method == "collect" else 0

    def ready(self, workers, timeout):
        for worker in workers:
            self.polls_left[worker] -= 1
        return [worker for worker in workers if self.polls_left[worker] < 0]

    def receive(self, worker):
        return decode(self.answers.pop(worker))

    def close(self):
        for server in self.servers.values():
            server.close()


def stored(state):
    """The state after a trip through JSON and a flat dict of tensors, as a checkpoint keeps it."""
    tensors = []

    def put_aside(tensor):
        tensors.append(tensor.clone())
        return {"$tensor": len(tensors) - 1}

    text = json.dumps(state, default=put_aside)
    return json.loads(
        text, object_hook=lambda entry: tensors[entry["$tensor"]] if "$tensor" in entry else entry
    )


def same(one, other):
    """Whether two batches are equal in all but the process that made them."""
    one, other = (batch.exclude("pid", ("next", "pid")) for batch in (one, other))
    return one.shape == other.shape and bool((one == other).all())


def assert_unbroken(batches):
    """Each env's steps follow one another across the batches, unless `is_init` marks a new beginning."""
    last = {}
    for batch in batches:
        for row in batch.unbind(0):
            env = int(row["env_id"][0])
            before = torch.cat([last.get(env, row["observation"][:1]), row["next", "observation"][:-1]])
            assert (row["is_init"] | (row["observation"] == before).all(-1)).all()
            last[env] = row["next", "observation"][-1:]


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
