import json
import subprocess
import sys
import zipfile

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rl_envs.columns import from_tensordict, leaves
from rl_trainers import Trainer
from rl_trainers.cli import main

heavy = pytest.mark.heavy

# Plays recorded observations through exported files, with memory handled as the manual says.
STRANGER = """
import os
import sys
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
kind, *folders = sys.argv[1:]
for name in ("specs", "buffers", "envs", "collectors", "objectives", "llm", "trainers"):
    sys.modules["rl_" + name] = None
for name in ("tensordict", "gymnasium", *["torch"] * (kind == "onnx")):
    sys.modules[name] = None
import json


def open_program(path):
    import torch

    files = {"policy.json": ""}
    module = torch.export.load(path, extra_files=files).module()
    described = json.loads(files["policy.json"])

    def act(inputs):
        tree = {}
        for name in described["inputs"]:
            *parents, last = name.split(".")
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = torch.from_numpy(inputs[name])
        outputs = torch.utils._pytree.tree_leaves(module(*tree.values()))
        return dict(zip(described["outputs"], (each.numpy() for each in outputs)))

    return act, described


def open_onnx(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    described = json.loads(session.get_modelmeta().custom_metadata_map["policy.json"])
    names = list(described["outputs"])
    return lambda inputs: dict(zip(names, session.run(names, inputs))), described


for folder in folders:
    act, described = (open_onnx if kind == "onnx" else open_program)(f"{folder}/policy.{kind}")
    steps, outputs = dict(np.load(f"{folder}/steps.npz")), []
    count, length = steps["is_init"].shape
    memory = np.zeros((count, described["inputs"].get("memory", {"shape": [0]})["shape"][-1]), "float32")
    for time in range(length):
        memory[steps["is_init"][:, time]] = 0
        inputs = {name: value[:, time].copy() for name, value in steps.items()} | {"memory": memory}
        outputs.append(act({name: inputs[name] for name in described["inputs"]}))
        memory = outputs[-1].pop("next_memory", memory).copy()
    actions = {name: np.stack([output[name] for output in outputs], 1) for name in outputs[0]}
    np.savez(f"{folder}/actions.npz", **actions)
"""


def cue(env="probe/Cue", **options):
    return {"env": env, "env_options": {"delay": 3} | options}


QUICK = {
    "dict-mask-hybrid": ("ppo", cue(observation="dict", action="hybrid", masked=True) | {"memory": "lstm"}),
}
SLOW = {
    "pixels": ("dqn", cue(observation="pixels", action="multi-discrete", masked=True)),
    "normalised": ("ppo", {"env": "native/Pendulum-v1"}),
    "gru": ("sac", cue(action="hybrid") | {"memory": "gru"}),
    "transformer": ("ppo", cue(action="continuous") | {"memory": "transformer", "sequence_length": 4}),
    "rainbow": ("rainbow", cue(observation="discrete", action="multi-binary")),
    "dreamer": ("dreamer", cue(action="hybrid", masked=True)),
    "team": ("mappo", cue("probe/TeamCue", masked=True, absent=True) | {"memory": "gru"}),
    "turns": ("ippo", {"env": "native/TicTacToe", "memory": "lstm"}),
    "network-alone": ("alphazero", {"env": "native/TicTacToe", "eval_simulations": 0}),
}


def saved_run(folder, algorithm, **settings):
    """An untrained run whose weights and statistics are stirred, so that its actions depend on them."""
    trainer = Trainer.create(algorithm, out=folder, **{"hidden": [16]} | settings)
    with torch.no_grad():
        for name, value in trainer.algorithm.state_dict().items():
            if name.endswith(("weight", "centre", "scale")) and "layers" not in name:
                value.add_(torch.randn_like(value), alpha=0.3)
            elif algorithm == "rainbow" and "bias" in name:
                value.zero_()
    return trainer.run(until=0, quiet=True)


def flat(steps):
    return {".".join(path): leaf.numpy() for path, leaf in leaves(from_tensordict(steps))}


def strangers_actions(kind, folders):
    subprocess.run([sys.executable, "-c", STRANGER, kind, *map(str, folders)], check=True)
    return [dict(np.load(folder / "actions.npz")) for folder in folders]


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        pytest.param("pt2", QUICK, id="pt2"),
        pytest.param("pt2", SLOW, id="pt2-more", marks=heavy),
        pytest.param("onnx", QUICK, id="onnx", marks=heavy),
        pytest.param("onnx", SLOW, id="onnx-more", marks=heavy),
    ],
)
def test_a_process_without_our_packages_takes_the_same_actions(tmp_path, kind, cases):
    expected = []
    for name, (algorithm, settings) in cases.items():
        trainer = saved_run(tmp_path / name, algorithm, **settings)
        assert main(["export", str(trainer.path), "--out", str(trainer.path / f"policy.{kind}")]) == 0, name
        with trainer.algorithm.task.maker(7)() as env:
            rollout = env.seed(5).rollout(12, trainer.policy())
        np.savez(trainer.path / "steps.npz", **flat(rollout.exclude("next", "action", "memory")))
        expected.append(flat(rollout.select("action")))
    found = strangers_actions(kind, [tmp_path / name for name in cases])
    for name, ours, theirs in zip(cases, expected, found, strict=True):
        assert ours.keys() == theirs.keys()
        assert any(len(np.unique(action.reshape(7 * 12, -1), axis=0)) > 1 for action in ours.values()), name
        for key, action in ours.items():
            assert theirs[key].dtype == action.dtype
            np.testing.assert_allclose(theirs[key], action, atol=1e-4, err_msg=name)


@heavy
@pytest.mark.parametrize("kind", ["pt2", "onnx"])
def test_an_atari_policy_plays_from_the_emulators_own_screens(tmp_path, kind):
    trainer = Trainer.create("ppo", env="ALE/Pong-v5", num_envs=1, out=tmp_path / "run")
    policy = trainer.algorithm.actor_policy
    with trainer.algorithm.task.maker(1)() as env, torch.no_grad():
        # With the background's share taken out, a few pixels decide the action.
        features = policy.trunk(env.seed(0).rollout(60))[0]
        list(policy.actor.parameters())[-1].sub_(policy.actor(features).logits.mean((0, 1)))
    trainer.run(until=0, quiet=True)
    assert main(["export", str(trainer.path), "--out", str(trainer.path / f"policy.{kind}")]) == 0
    screens = []
    with trainer.algorithm.task.maker(1)() as env:
        emulator = env.simulators[0].simulator
        step = emulator.step
        emulator.step = lambda action: (screens.append((result := step(action))[0]), result)[1]
        env.reset(3)
        screens[:] = [emulator.unwrapped.ale.getScreenGrayscale()] * 4
        rollout = env.rollout(60, trainer.policy())
    pairs = np.stack(screens).reshape(61, 4, 210, 160)[None, :60, 2:]
    np.savez(trainer.path / "steps.npz", observation=pairs, is_init=rollout["is_init"].numpy())
    assert len(rollout["action"].unique()) > 2
    np.testing.assert_array_equal(strangers_actions(kind, [trainer.path])[0]["action"], rollout["action"])


@heavy
def test_a_decision_transformer_takes_what_it_has_earned(tmp_path):
    teacher = saved_run(tmp_path / "teacher", "ppo", env="native/Pendulum-v1")
    assert main(["record", str(teacher.path), "--episodes", "2"]) == 0
    dataset = str(teacher.path / "dataset.rlb")
    trainer = saved_run(tmp_path / "run", "decision-transformer", env="native/Pendulum-v1", dataset=dataset)
    with trainer.algorithm.task.maker(2)() as env:
        rollout = env.seed(1).rollout(12, trainer.policy())
    reward = rollout["next", "reward"].numpy()
    steps = flat(rollout.select("observation", "is_init")) | {"earned": reward.cumsum(1) - reward}
    np.savez(trainer.path / "steps.npz", **steps)
    for kind in ("pt2", "onnx"):
        assert main(["export", str(trainer.path), "--out", str(trainer.path / f"policy.{kind}")]) == 0
        found = strangers_actions(kind, [trainer.path])[0]["action"]
        np.testing.assert_allclose(found, rollout["action"], atol=1e-4)


class Offset(gymnasium.Env):
    """Its categories start at 10 and at -1."""

    observation_space, action_space = spaces.Discrete(4, start=10), spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 10 + self.np_random.integers(4), {}

    def step(self, action):
        return 10, 0.0, True, False, {}


@pytest.fixture(scope="module")
def offset_run(tmp_path_factory):
    return saved_run(tmp_path_factory.mktemp("offset") / "run", "ppo", env=f"{__name__}:Offset")


def test_the_file_speaks_the_simulators_numbers_and_holds_no_pickle_or_path(offset_run, capsys):
    assert main(["export", str(offset_run.path)]) == 0
    assert "150 of 150 steps" in capsys.readouterr().out
    with offset_run.algorithm.task.maker(20)() as env:
        state = offset_run.policy()(env.reset(0))
    file = offset_run.path / "policy.pt2"
    assert torch.equal(torch.export.load(file).module()(state["observation"] + 10), state["action"] - 1)
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    assert not [name for name, data in contents.items() if data[:2] == b"PK" or b"rl_trainers" in data]
    (description,) = (json.loads(data) for name, data in contents.items() if name.endswith("policy.json"))
    assert description["inputs"] == {"observation": {"dtype": "int64", "shape": ["batch"]}}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda features: features + 9 * torch.randn_like(features), "Does it draw random numbers"),
        (lambda features: features if features.sum() > 0 else -features, "it branches on its data"),
    ],
)
def test_a_policy_that_a_file_cannot_repeat_is_refused(
    offset_run, tmp_path, monkeypatch, capsys, change, message
):
    trunk = type(offset_run.algorithm.trunk)
    monkeypatch.setattr(trunk, "act", lambda self, state, act=trunk.act: change(act(self, state)))
    (tmp_path / "old.pt2").write_text("earlier")
    assert main(["export", str(offset_run.path), "--out", str(tmp_path / "old.pt2")]) == 1
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_search_a_wrong_suffix_and_a_missing_package_are_named(tmp_path, monkeypatch, capsys):
    run = str(Trainer.create("alphazero", env="native/TicTacToe", out=tmp_path / "run").path)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for words, message in [
        ([run], "set eval_simulations: 0"),
        ([run, "--out", "policy.pt"], "ends in .pt2 or .onnx"),
        ([run, "--out", "policy.onnx"], "pip install"),
        ([str(tmp_path)], "is not a run folder"),
    ]:
        assert main(["export", *words]) == 1
        assert message in capsys.readouterr().err
