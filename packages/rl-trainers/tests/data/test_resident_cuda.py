"""Runs that stay on a GPU: no waits between rows of metrics, and updates in CUDA graphs.

Each test runs on the stand-in device, and on a real one if there is one.
"""

import json
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from feature_table import ENV_ALGORITHMS, family, replays
from simulated_cuda import simulated_cuda
from test_algorithm_features import logged, weights

from rl_buffers import ReplayBuffer
from rl_trainers import Callback, RunError, Trainer
from rl_trainers.algorithms.online.ppo import PPO
from rl_trainers.core.loop import Loop
from rl_trainers.data.rollouts import Rollouts

pytestmark = pytest.mark.filterwarnings("ignore:.*(without cuDNN|Disabling autocast)")
CAPTURED = [name for name in ENV_ALGORITHMS if name != "reinforce"]
CARTPOLE, PENDULUM = "native/CartPole-v1", "native/Pendulum-v1"
PRIORITIZED = {"prioritized": True, "n_step": 3}
CASES = [(name, {}) for name in CAPTURED] + [
    ("ppo", {"env": PENDULUM, "kl_target": 0.01, "curiosity": 0.1}),
    ("ppo", {"memory": "lstm", "sequence_length": 2}),
    ("ppo", {"accumulate": 3, "optimizer": "nadam", "schedules": {"clip": {0: 0.01, 64: 0.3}}}),
    ("a2c", {"env": "native/Catch", "env_options": {}, "precision": "bfloat16"}),
    ("sac", PRIORITIZED | {"env": CARTPOLE, "schedules": {"lr": {0: 0.01, 64: 0.001}}}),
]


@contextmanager
def _real_waits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: [f"{w.filename}:{w.lineno}" for w in caught if "called a synchr" in str(w.message)]
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.cuda(real=True))])
def waits(request):
    """Lists the places that have waited for the device so far."""
    if request.param == "stand-in":
        if torch.cuda.is_available():
            pytest.skip("the stand-in is for machines without a GPU")
        with simulated_cuda() as device:
            yield partial(list, device.waits)
    else:
        with _real_waits() as listed:
            yield listed


def create(algorithm, out, **own):
    settings = {"env": PENDULUM if family(algorithm) == "actor-critic" else CARTPOLE, "device": "cuda"}
    settings |= {"env_options": {"max_steps": 3}, "hidden": [8], "num_envs": 4, "lr_decay_steps": 100}
    settings |= {"steps": 64, "log_every": 32, "rollout_steps": 2}
    if replays(algorithm):
        settings |= {"warmup_steps": 8, "updates_per_step": 0.125, "batch_size": 8, "buffer_size": 26}
    settings |= {
        "ppo": {"epochs": 1, "minibatch_size": 4},
        "impala": {"workers": 0, "sync": True},
        "redq": {"policy_delay": 2},
        "dqn": {"target_interval": 2},
    }.get(algorithm, {})
    return Trainer.create(algorithm, out=out, **settings | own)


@pytest.mark.parametrize(("algorithm", "settings"), CASES, ids=str)
def test_the_loop_never_waits_and_graphs_change_no_result(algorithm, settings, waits, tmp_path, monkeypatch):
    rounds, advance = [], Loop._advance

    def counted(trainer, source):
        before = len(waits())
        advance(trainer, source)
        rounds.append(waits()[before:])

    monkeypatch.setattr(Loop, "_advance", counted)
    plain = create(algorithm, tmp_path / "plain", **settings).run(quiet=True)
    # The first round builds things.
    assert rounds[1:] == [[]] * 7
    captured = create(algorithm, tmp_path / "captured", compile=True, **settings).run(quiet=True)
    assert rounds[-1] == []
    summary = json.loads((captured.path / "summary.json").read_text())
    assert summary["capture"] == {"update": "captured", "rollout": "captured"}
    torch.testing.assert_close(weights(captured), weights(plain), atol=2e-4, rtol=1e-3)
    for ours, theirs in zip(logged(captured), logged(plain), strict=True):
        assert numbers(ours) == pytest.approx(numbers(theirs), rel=0.01, abs=1e-3)


def numbers(row):
    return {name: float(value) for name, value in row.items() if value}


def test_a_replay_runs_none_of_the_update_s_python(waits, tmp_path, monkeypatch):
    calls, update = [], PPO.update
    monkeypatch.setattr(PPO, "update", lambda self, batch: calls.append(1) or update(self, batch))
    trainer = create("ppo", tmp_path, compile=True).run(quiet=True)
    assert (len(calls), trainer.algorithm.updates) == (2, 16)


def test_counting_later_gives_the_rows_of_counting_at_once(waits, tmp_path, monkeypatch):
    later = create("dqn", tmp_path / "later").run(quiet=True)
    monkeypatch.setattr(Rollouts, "_may_defer", False)
    rows = logged(create("dqn", tmp_path / "at once").run(quiet=True))
    assert logged(later) == rows
    assert [(row["episodes"], row["return"]) for row in rows] == [("8", "3.0"), ("20", "3.0")]


def test_a_callback_still_gets_each_update_s_numbers(waits, tmp_path):
    seen = []

    class Watch(Callback):
        def on_update(self, trainer, batch, metrics):
            seen.append(metrics["grad_norm"])

    create("a2c", tmp_path, compile=True).run(quiet=True, callbacks=[Watch()])
    assert len(set(seen)) == 8
    assert {type(value) for value in seen} == {float}


@pytest.mark.parametrize("stop", [16, 40])
def test_prioritized_replay_resumes_exactly_from_an_ordinary_buffer_file(stop, waits, tmp_path):
    whole = create("sac", tmp_path / "whole", **PRIORITIZED).run(quiet=True)
    create("sac", tmp_path / "parts", steps=stop, **PRIORITIZED).run(quiet=True)
    parts = Trainer.load(tmp_path / "parts", steps=64).run(quiet=True)
    torch.testing.assert_close(weights(parts), weights(whole), atol=0, rtol=0)
    saved = [ReplayBuffer.load(next(run.path.rglob("replay.rlb"))) for run in (whole, parts)]
    rows = [buffer.get() for buffer in saved]
    assert len(rows[0]) == 26
    assert (rows[0].exclude("index") == rows[1].exclude("index")).all()
    priorities = [buffer.priority(each["index"]) for buffer, each in zip(saved, rows, strict=True)]
    torch.testing.assert_close(*priorities)
    assert len(priorities[0].unique()) > 5


def test_a_run_moves_to_the_cpu_and_back(waits, tmp_path):
    create("dqn", tmp_path, steps=16, compile=True, **PRIORITIZED).run(quiet=True)
    for steps, device in ((32, "cpu"), (48, "cuda")):
        trainer = Trainer.load(tmp_path, steps=steps, device=device).run(quiet=True)
        assert {parameter.device.type for parameter in trainer.algorithm.parameters()} == {device}
    assert trainer.algorithm.updates == 5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"env_options": {"g": float("nan")}}, "'observation' holds nan"), ({"lr": 1e30}, "on finite data")],
)
def test_a_fault_is_named_and_reaches_no_checkpoint(settings, cause, waits, tmp_path):
    with pytest.raises(RunError, match=cause):
        create("sac", tmp_path, log_every=1000, **PRIORITIZED, **settings).run(quiet=True)
    assert Trainer.load(tmp_path).steps == 0


@pytest.mark.parametrize(
    ("algorithm", "settings", "cause"),
    [
        ("reinforce", {}, "reinforce cannot be captured"),
        ("ppo", {"device": "cpu"}, "needs --device cuda"),
    ],
)
def test_what_a_graph_would_get_wrong_is_refused(algorithm, settings, cause, waits, tmp_path):
    with pytest.raises(RunError, match=cause):
        create(algorithm, tmp_path / "run", compile=True, **settings)
    assert not (tmp_path / "run").exists()
