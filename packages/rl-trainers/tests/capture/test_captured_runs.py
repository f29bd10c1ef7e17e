"""Captured runs against `eager` ones: every algorithm, a user's own code, callbacks and faults."""

import json

import pytest
import torch
from test_algorithm_features import logged, weights
from torch.testing import assert_close

from rl_trainers import Callback, RunError, Trainer
from rl_trainers.capture.captured import Capture
from rl_trainers.capture.tape import TOO_LARGE
from rl_trainers.config.registry import ALGORITHMS
from rl_trainers.offline import record

CARTPOLE, PENDULUM, TEAM = "native/CartPole-v1", "native/Pendulum-v1", "probe/TeamCue"
SMALL = {
    "hidden": [8],
    "num_envs": 4,
    "rollout_steps": 4,
    "steps": 96,
    "log_every": 32,
    "lr_decay_steps": 150,
}
REPLAY = {"warmup_steps": 12, "batch_size": 16, "updates_per_step": 0.125, "buffer_size": 64}
EPOCHS = {"epochs": 2, "minibatch_size": 8}
OFFLINE = {"env": PENDULUM, "dataset": "dataset", "steps": 8, "log_every": 4, "batch_size": 16}
TRANSFORMER = {"memory_size": 8, "sequence_length": 2, "memory_layers": 1}
DREAMER = {
    "memory_size": 8,
    "groups": 2,
    "classes": 4,
    "bins": 9,
    "sequence_length": 4,
    "dreams": 8,
    "horizon": 2,
}
RUNS = {
    "ppo": {"env": "CartPole-v1", **EPOCHS},
    "a2c": {"env": "native/Acrobot-v1"},
    "impala": {"env": "native/MountainCarContinuous-v0", "workers": 0, "sync": True},
    **{
        name: {"env": CARTPOLE, "epsilon_steps": 50, **REPLAY} for name in ("dqn", "c51", "qr-dqn", "rainbow")
    },
    **{name: {"env": PENDULUM, **REPLAY} for name in ("ddpg", "td3", "crossq", "tqc", "xqc")},
    "pqn": {"env": CARTPOLE, "epsilon_steps": 50, **EPOCHS},
    "sac": {"env": "Pendulum-v1", **REPLAY, "rollout_steps": 1, "prioritized": True},
    "redq": {"env": PENDULUM, **REPLAY, "policy_delay": 3},
    "dreamer": {"env": PENDULUM, **REPLAY, **DREAMER},
    **dict.fromkeys(["bc", "cql", "iql", "td3-bc"], OFFLINE),
    "decision-transformer": OFFLINE | TRANSFORMER,
    "online-decision-transformer": OFFLINE
    | TRANSFORMER
    | {"offline_steps": 4, "steps": 20, "buffer_size": 64},
    "fqe": OFFLINE | {"policy": "run"},
    "gail": {"env": PENDULUM, "dataset": "dataset", "discriminator_steps": 2, **EPOCHS},
    **{name: {"env": CARTPOLE, **REPLAY} for name in ("neural-ucb", "neural-ts")},
    **{name: {"env": TEAM, **EPOCHS} for name in ("ippo", "mappo")},
    **{
        name: {"env": TEAM, **REPLAY} for name in ("iddpg", "maddpg", "matd3", "masac", "idqn", "vdn", "qmix")
    },
    "alphazero": {"env": "native/TicTacToe", "simulations": 2, **REPLAY},
}
SCHEDULES = {"lr": {0: 0.003, 96: 0.001}, "gamma": {0: 0.8, 96: 0.95}, "max_grad_norm": {0: 0.1, 96: 5}}


def create(algorithm, out, **settings):
    return Trainer.create(algorithm, out=out, **SMALL | RUNS.get(algorithm, {}) | settings)


def parts(trainer):
    summary = json.loads((trainer.path / "summary.json").read_text())
    assert summary["captured"] == (summary["capture"]["update"] == "captured")
    return summary["capture"]


def assert_same_run(ours, theirs):
    assert_close(weights(ours), weights(theirs), atol=2e-4, rtol=1e-3)
    for row, expected in zip(logged(ours), logged(theirs), strict=True):
        numbers, wanted = (
            {name: float(value) for name, value in each.items() if value} for each in (row, expected)
        )
        assert numbers == pytest.approx(wanted, rel=1e-3, abs=1e-3)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    create("td3", folder / "run", steps=16, eager=True).run(quiet=True)
    record(folder / "run", folder / "steps.rlb", episodes=2, noise_scale=0.5)
    return {"run": str(folder / "run"), "dataset": str(folder / "steps.rlb")}


def test_the_runs_here_cover_every_algorithm_whose_shapes_are_fixed():
    assert RUNS.keys() == {name for name, entry in ALGORITHMS.items() if entry.actions != "text"} - {
        "reinforce"
    }


@pytest.mark.parametrize("algorithm", RUNS)
def test_a_captured_run_with_schedules_equals_the_eager_one(algorithm, recorded, tmp_path):
    files = {
        name: recorded[value] for name, value in RUNS[algorithm].items() if name in ("dataset", "policy")
    }
    captured, eager = (
        create(algorithm, tmp_path / str(eager), eager=eager, schedules=SCHEDULES, **files).run(quiet=True)
        for eager in (False, True)
    )
    assert captured.algorithm.updates >= 5
    assert_same_run(captured, eager)
    assert parts(eager)["update"] == "eager is set"
    outcomes = {
        outcome for part, outcome in parts(captured).items() if (algorithm, part) != ("alphazero", "acting")
    }
    assert outcomes == {"captured"}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *(("a2c", {"activation": name}) for name in ("elu", "gelu", "silu", "mish", "leaky_relu")),
        *(
            ("ppo", {"memory": name, "memory_size": 8, "sequence_length": 2})
            for name in ("lstm", "gru", "transformer")
        ),
        *(("a2c", {"encoder": name, "latent_size": 8}) for name in ("mlp", "simba")),
        *(
            ("a2c", {"env": "native/Catch", "images": name, "channels": [4], "image_features": 8})
            for name in ("conv", "impala")
        ),
        *(("ppo", {"optimizer": name}) for name in ("adamw", "sgd", "rmsprop", "lion", "adafactor")),
        ("ppo", {"accumulate": 3, "kl_target": 0.01, "curiosity": 0.1}),
        (
            "ppo",
            {
                "schedules": {
                    "epochs": {0: 1, 96: 3},
                    "clip": {0: 0.01, 96: 0.3},
                    "entropy_coef": {16: 0, 96: 1},
                }
            },
        ),
        (
            "td3",
            {
                "schedules": {
                    "policy_delay": {0: 1, 96: 3},
                    "tau": {0: 0.9, 96: 0.1},
                    "noise_scale": {0: 1, 96: 0},
                }
            },
        ),
        (
            "dqn",
            {"env": "probe/Cue", "env_options": {"masked": True, "action": "multi-discrete"}, "n_step": 2},
        ),
    ],
    ids=str,
)
def test_each_kind_of_network_optimizer_and_schedule_is_captured(algorithm, settings, tmp_path):
    captured, eager = (
        create(algorithm, tmp_path / str(eager), eager=eager, **settings).run(quiet=True)
        for eager in (False, True)
    )
    assert set(parts(captured).values()) == {"captured"}
    assert_same_run(captured, eager)


@pytest.mark.parametrize(
    ("algorithm", "settings", "line"),
    [
        ("a2c", {}, "Captured: update, rollout."),
        ("ppo", {}, "Captured: update, acting."),
        ("a2c", {"eager": True}, "Not captured: update, acting, rollout (eager is set)."),
        (
            "reinforce",
            {"env": CARTPOLE},
            "Captured: rollout. Not captured: update (its batches vary in shape).",
        ),
    ],
)
def test_a_run_says_once_what_was_captured(algorithm, settings, line, tmp_path, capsys):
    create(algorithm, tmp_path, **settings).run()
    assert [each for each in capsys.readouterr().err.splitlines() if "aptured" in each] == [line]


OWN = """
import torch
from rl_envs.native.pendulum import Pendulum
from rl_trainers.extending import find


class Shaped(find("a2c")):
    capturable = {opts_in}
    bonus = 0.0

    def schedule(self, steps):
        super().schedule(steps)
        self.bonus = float(steps > 50)

    def reward(self, batch):
        reward, metrics = super().reward(batch)
        return reward * (-1 if self.updates % 5 == 4 else 1) + self.bonus, metrics

class Encoder(torch.nn.Linear):
    capturable = {opts_in}

    def __init__(self, spec):
        super().__init__(spec.shape[0], 8)

    def forward(self, observation):
        return super().forward(observation).sin()

class Heavy(Pendulum):
    capturable = {opts_in}

    def transition(self, state, action):
        return super().transition(state, action / 2)
"""


@pytest.mark.parametrize("opts_in", [False, True])
@pytest.mark.parametrize("name", ["Shaped", "Encoder", "Heavy"])
def test_a_user_s_code_is_captured_once_it_opts_in(name, opts_in, tmp_path):
    (file := tmp_path / f"own_{name}_{opts_in}.py").write_text(OWN.format(opts_in=opts_in))
    algorithm = f"{file}:Shaped" if name == "Shaped" else "a2c"
    settings = {"env": f"{file}:Heavy" if name == "Heavy" else PENDULUM, "steps": 192}
    settings |= {"encoder": f"{file}:Encoder"} if name == "Encoder" else {}
    default, eager = (
        create(algorithm, tmp_path / str(eager), eager=eager, **settings).run(quiet=True)
        for eager in (False, True)
    )
    assert_same_run(default, eager)
    if name == "Heavy":
        assert parts(default) == {"update": "captured", "rollout" if opts_in else "acting": "captured"}
    else:
        assert set(parts(default).values()) == {
            "captured" if opts_in else f"{name} has not opted in with `capturable = True`"
        }


def frozen(trainer):
    trainer.algorithm.critic.requires_grad_(False)


def hooked(trainer):
    trainer.algorithm.critic.register_forward_hook(lambda _, __, value: value * 2)


def own_reward(trainer):
    trainer.algorithm.reward = lambda batch: (-batch["next", "reward"], {})


def restored(trainer):
    trainer.algorithm.restore(trainer.first)


@pytest.mark.parametrize(
    "change",
    [frozen, hooked, own_reward, restored, lambda trainer: setattr(trainer.algorithm.loss, "clip", 1e-3)],
)
def test_a_callback_sees_each_step_and_its_changes_take_effect(change, tmp_path):
    class Meddler(list, Callback):
        def on_start(self, trainer):
            trainer.first = torch.utils._pytree.tree_map_only(
                torch.Tensor, torch.clone, trainer.algorithm.snapshot()
            )

        def on_update(self, trainer, batch, metrics):
            self.append((batch, metrics, trainer.algorithm.updates, weights(trainer)))

        def on_log(self, trainer, row):
            if row["steps"] == 64:
                change(trainer)

    seen = {eager: Meddler() for eager in (False, True)}
    for eager, meddler in seen.items():
        create("ppo", tmp_path / str(eager), eager=eager).run(quiet=True, callbacks=[meddler])
    captured, eager = ([(batch.to_dict(), *rest) for batch, *rest in each] for each in seen.values())
    assert_close(captured, eager, atol=1e-4, rtol=1e-3)


def test_a_callback_may_keep_its_batches_and_changes_no_result(tmp_path):
    class Keeper(list, Callback):
        def on_update(self, trainer, batch, metrics):
            self.append((batch, batch.clone()))

    watched = create("sac", tmp_path / "watched").run(quiet=True, callbacks=[kept := Keeper()])
    assert all((batch == copy).all() and "priority" in batch for batch, copy in kept)
    assert_close(weights(watched), weights(create("sac", tmp_path / "alone").run(quiet=True)), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"lr": 1e30}, "on finite data"), ({"env": PENDULUM, "env_options": {"g": float("nan")}}, "holds nan")],
)
@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_a_nan_stops_the_run_before_a_checkpoint_holds_it(algorithm, settings, cause, tmp_path):
    with pytest.raises(RunError, match=cause):
        create(algorithm, tmp_path, **settings).run(quiet=True)
    assert all(value.isfinite().all() for value in weights(Trainer.load(tmp_path)).values())


@pytest.mark.parametrize(("limit", "outcome"), [(2**17, "captured"), (0, TOO_LARGE)])
def test_an_update_too_large_for_one_recording_is_captured_by_minibatch(
    limit, outcome, tmp_path, monkeypatch
):
    monkeypatch.setattr("rl_trainers.capture.native.program.MOST_TEMPORARY_BYTES", limit)
    settings = {"num_envs": 64, "rollout_steps": 16, "minibatch_size": 64, "epochs": 1, "steps": 3072}
    reasons, forget = [], Capture.forget
    monkeypatch.setattr(Capture, "forget", lambda self, why=None: (reasons.append(why), forget(self, why)))
    captured, eager = (
        create("ppo", tmp_path / str(eager), eager=eager, hidden=[32, 32], **settings).run(quiet=True)
        for eager in (False, True)
    )
    assert TOO_LARGE in reasons
    assert parts(captured)["update"] == outcome
    assert_same_run(captured, eager)
