"""What a run stores comes back whole, or is refused with the reason."""

import json

import pytest
import torch
from tensordict import TensorDict

from rl_trainers import RunError, Trainer, train
from rl_trainers.config.settings import parse_yaml
from rl_trainers.runs import migrations
from rl_trainers.runs.state_file import load_state, save_state

SMALL = {"num_envs": 4, "rollout_steps": 8, "hidden": [8], "steps": 64, "quiet": True}


def test_a_tree_of_tensors_and_json_comes_back(tmp_path):
    tensors = [torch.ones(2, 3, dtype=torch.bfloat16).T, torch.tensor(True), torch.empty(0)]
    save_state({"tensors": tensors, "plain": [None, 2**70, "é", 0.1]}, tmp_path / "state")
    loaded = load_state(tmp_path / "state")
    torch.testing.assert_close(loaded["tensors"], tensors, atol=0, rtol=0)
    assert loaded["plain"] == [None, 2**70, "é", 0.1]


@pytest.mark.parametrize("harm", [lambda data: data[:-1], lambda data: data[:-1] + b"\x01", lambda data: b""])
def test_a_damaged_file_is_refused(harm, tmp_path):
    path = tmp_path / "state"
    save_state({"weights": torch.zeros(4)}, path)
    path.write_bytes(harm(path.read_bytes()))
    with pytest.raises(RunError, match="damaged"):
        load_state(path)


def test_a_newer_format_is_refused(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(migrations, "FORMAT", 99)
        save_state({}, tmp_path / "state")
    with pytest.raises(RunError, match="has format 99"):
        load_state(tmp_path / "state")


def test_the_normaliser_is_saved_with_the_policy_and_frozen_in_evaluation(tmp_path):
    trainer = train("a2c", env="Pendulum-v1", out=tmp_path, **SMALL)
    raw = TensorDict(observation=torch.randn(5, 3), batch_size=5)
    action = trainer.policy()(raw.clone())["action"]
    loaded = Trainer.load(tmp_path)
    loaded.evaluate(1)
    policy = loaded.policy()
    policy(raw.clone().zero_())
    assert torch.equal(policy(raw.clone())["action"], action)
    assert policy.trunk.encoders[0].parts[0].moments.count == 64


def test_the_same_seed_repeats_and_another_differs(tmp_path):
    runs = [
        train("dqn", env="CartPole-v1", out=tmp_path / str(number), seed=seed, warmup_steps=16, **SMALL)
        for number, seed in enumerate((0, 0, 1))
    ]
    first, again, other = (torch.nn.utils.parameters_to_vector(run.policy().parameters()) for run in runs)
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_config_that_lost_its_algorithm_is_named(tmp_path):
    (tmp_path / "config.yaml").write_text("env: CartPole-v1")
    with pytest.raises(RunError, match="does not say what was trained"):
        Trainer.load(tmp_path)


def test_an_edited_config_that_no_longer_fits_is_named(tmp_path):
    train("a2c", env="CartPole-v1", out=tmp_path, **SMALL)
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("hidden: [8]", "hidden: [9]"))
    with pytest.raises(RunError, match="Was that edited"):
        Trainer.load(tmp_path)


def test_a_buffer_that_cannot_fit_names_the_flag(tmp_path):
    with pytest.raises(RunError, match="smaller --buffer-size"):
        train("dqn", env="CartPole-v1", out=tmp_path, buffer_size=10**13, **SMALL)
    assert train("dqn", env="CartPole-v1", out=tmp_path, buffer_size=1000, **SMALL).steps == 64


def test_an_old_run_passes_through_each_later_migration_once(tmp_path, monkeypatch):
    train("a2c", env="CartPole-v1", out=tmp_path, **SMALL)

    def more_episodes(state, path):
        if path.name == "trainer.safetensors":
            state["tally"]["episodes"] += 1000
        return state

    halve, add = (lambda old, _: old | {"gamma": old["gamma"] / 2}), (lambda old, _: old | {"lr": 0.125})
    monkeypatch.setattr(migrations, "FORMAT", 4)
    monkeypatch.setattr(migrations, "SETTINGS", {2: [halve, add], 3: [halve]})
    monkeypatch.setattr(migrations, "STATES", {2: [more_episodes]})
    gamma = parse_yaml((tmp_path / "config.yaml").read_text(), "")["gamma"]
    for steps in (96, 128):
        config = Trainer.load(tmp_path, steps=steps).run(quiet=True).config
        summary = json.loads((tmp_path / "summary.json").read_text())
        assert (config.gamma, config.lr) == (gamma / 4, 0.125)
        assert (summary["format"], summary["episodes"] // 1000) == (4, 1)


def test_a_checkpoint_is_as_readable_as_any_other_file(tmp_path):
    save_state({"weights": torch.zeros(4)}, tmp_path / "state")
    (tmp_path / "other").touch()
    assert (tmp_path / "state").stat().st_mode == (tmp_path / "other").stat().st_mode
