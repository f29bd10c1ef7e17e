"""Runs know an observation's entries by name, learn from every kind, and keep some for their critics."""

import csv

import numpy as np
import pytest
import torch
from cue_envs import Secret

import rl_trainers
from rl_trainers import RunError, Trainer, offline

TINY = {"steps": 32, "num_envs": 2, "rollout_steps": 8, "hidden": [8], "eager": True, "quiet": True}
REPLAY = TINY | {"warmup_steps": 8, "batch_size": 4, "updates_per_step": 0.25}
SECRET = {"env": "cue_envs:Secret", "env_options": {"continuous": True}}
MEMORY = {"memory": "gru", "memory_size": 4, "sequence_length": 2}
HIDDEN = {"critic_only": ["secret"], "encoder": "mlp", "latent_size": 8, "activation": "tanh"}


def first_states(trainer):
    with trainer.algorithm.task.maker(8)() as env:
        return env.reset(0)


def test_a_loaded_run_acts_the_same_when_the_keys_change_order_and_refuses_other_keys(tmp_path, monkeypatch):
    trainer = rl_trainers.train("ppo", out=tmp_path, **TINY, **SECRET)
    state = first_states(trainer)
    monkeypatch.setattr(Secret, "names", ("secret", "shown"))
    assert torch.equal(
        Trainer.load(tmp_path).policy()(state.clone())["action"], trainer.policy()(state)["action"]
    )
    monkeypatch.setattr(Secret, "names", ("shown", "unknown"))
    with pytest.raises(RunError, match=r"observation\.(secret|unknown)"):
        Trainer.load(tmp_path).evaluate()


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    run = rl_trainers.train("a2c", out=tmp_path_factory.mktemp("teacher"), **TINY, **SECRET).path
    offline.record(run, run / "steps.rlb", episodes=16, noise_scale=0.5)
    return str(run / "steps.rlb")


CRITICS = {
    "ppo": TINY,
    "ppo.memory": TINY | MEMORY | {"shared_trunk": False, "curiosity": 0.1},
    "reinforce": TINY,
    "impala": TINY | {"workers": 0, "sync": True},
    "sac": REPLAY,
    "sac.discrete": REPLAY | {"env_options": {}},
    "td3.memory": REPLAY | MEMORY,
    "crossq": REPLAY,
    "tqc": REPLAY | {"n_step": 2},
    "dreamer": REPLAY | MEMORY | {"dreams": 2, "horizon": 2},
    "iql": REPLAY | {"dataset": True},
    "cql": REPLAY | {"dataset": True, "samples": 2},
    "td3-bc": REPLAY | {"dataset": True},
    "gail": TINY | {"dataset": True},
}


@pytest.mark.parametrize("name", CRITICS)
def test_the_policy_learns_and_acts_without_what_only_critics_see(tmp_path, dataset, name):
    settings = SECRET | HIDDEN | CRITICS[name] | ({"dataset": dataset} if "dataset" in CRITICS[name] else {})
    del settings["quiet"]
    trainer = Trainer.create(name.partition(".")[0], out=tmp_path, **settings)
    agent = trainer.algorithm
    learning = agent.model if name == "dreamer" else agent.trunk
    before = {key: value.clone() for key, value in learning.named_parameters() if "weight" in key}
    trainer.run(quiet=True)
    unmoved = [key for key, value in before.items() if torch.equal(value, learning.get_parameter(key))]
    # In episodes of one step, nothing is remembered.
    assert not [key for key in unmoved if "encoder" in key or "privileged" in key]
    state = first_states(trainer)
    blind = trainer.policy()(state.exclude(("observation", "secret")))
    assert torch.equal(blind["action"], trainer.policy()(state)["action"])
    critics = agent.targets if name == "dreamer" else agent.trunk.privileged
    assert critics.names == ["observation.secret", "observation.shown"]


@pytest.mark.parametrize("algorithm", ["mappo", "maddpg", "masac"])
def test_a_team_keeps_entries_for_its_critics(tmp_path, algorithm):
    env = {"env": "probe/TeamCue", "env_options": {"observation": "dict", "action": "continuous"}}
    settings = (TINY if algorithm == "mappo" else REPLAY) | env
    trainer = rl_trainers.train(algorithm, out=tmp_path, **settings, critic_only=["column"])
    state = first_states(trainer)
    hidden = [key for key in state.keys(True, True) if key[-1] == "column"]
    assert hidden
    assert (trainer.policy()(state.exclude(*hidden))["action"] == trainer.policy()(state)["action"]).all()


@pytest.mark.parametrize("algorithm", ["dqn", "bc", "qmix", "alphazero", "neural-ucb"])
def test_an_algorithm_without_a_critic_of_its_own_refuses_the_setting(tmp_path, algorithm):
    with pytest.raises(RunError, match=f"{algorithm} has no critic_only"):
        Trainer.create(algorithm, out=tmp_path, **SECRET, critic_only=["secret"])


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("ppo", "Table", {}),
        ("ppo", "Table", {"env_options": {"dtype": "int32"}}),
        ("ppo", "Board", {}),
        ("dqn", "Board", {}),
        ("ppo", "Board", {"env_options": {"high": 2, "shape": [8, 8]}}),
        ("ppo", "Crowd", {}),
        ("dqn", "Crowd", {}),
        ("ppo", "Mission", {"encode_as": {"mission": "text"}}),
    ],
)
def test_each_kind_of_entry_is_learned_from(tmp_path, algorithm, env, settings):
    settings = settings | ({"rollout_steps": 64} if algorithm == "ppo" else {})
    trainer = rl_trainers.train(
        algorithm, env=f"cue_envs:{env}", out=tmp_path, steps=4096, quiet=True, **settings
    )
    assert np.mean(trainer.evaluate(200)) > 0.9


@pytest.mark.heavy
def test_ppo_soon_grows_sure_of_a_small_ball_on_a_dark_screen(tmp_path):
    """From torch's own first weights, the entropy would only have fallen from 0.69 to 0.67."""
    settings = {"num_envs": 8, "rollout_steps": 16, "hidden": [], "lr": 2.5e-4, "epochs": 4, "log_every": 512}
    rl_trainers.train("ppo", env="cue_envs:Screen", out=tmp_path, steps=2048, quiet=True, **settings)
    *_, last = csv.DictReader((tmp_path / "metrics.csv").read_text().splitlines())
    assert float(last["entropy"]) < 0.5


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", {"rollout_steps": 32}), ("sac", {"hidden": [32]})]
)
def test_a_privileged_critic_explains_what_the_policy_cannot_see(tmp_path, algorithm, settings):
    trainer = rl_trainers.train(
        algorithm, out=tmp_path, steps=3000, quiet=True, **SECRET, **HIDDEN, **settings
    )
    state = first_states(trainer)
    assert torch.equal(trainer.policy()(state)["action"][:, 0] > 0, state["observation", "shown"][:, 0] > 0)
    agent = trainer.algorithm
    features = agent.trunk(state)[-1]
    values = agent.critic(features) if algorithm == "ppo" else agent.loss.critic(features, state["action"])[0]
    assert np.corrcoef(values.detach().flatten(), state["observation", "secret"][:, 0])[0, 1] > 0.9
