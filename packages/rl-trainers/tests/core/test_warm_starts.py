"""`init_from` carries a policy into another env, other settings or another algorithm."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import PPO, REPLAY, Counting, rl

from rl_trainers import RunError, Trainer, train
from rl_trainers.evolution import Population

SEEN = np.random.default_rng(0).uniform(-1, 1, (50, 3)).astype(np.float32)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RL_DATASETS_CACHE", str(tmp_path / "cache"))


def test_a_new_run_acts_as_the_old_one_with_other_settings_and_options(caplog):
    old = train("sac", env="Pendulum-v1", normalize_observations=True, quiet=True, **REPLAY)
    new = Trainer.create("sac", init_from=old.path, env_options={"g": 3.0}, lr=1e-4)
    np.testing.assert_array_equal(new.predict(SEEN)[0], old.predict(SEEN)[0])
    assert (new.steps, new.config.env) == (0, "Pendulum-v1")
    assert "Not carried over, so new: optimizers and replay buffer" in caplog.text
    np.testing.assert_array_equal(Trainer.load(new.path).predict(SEEN)[0], old.predict(SEEN)[0])


@pytest.mark.parametrize(("algorithm", "settings", "tolerance"), [("ppo", PPO, 1e-6), ("sac", REPLAY, 0.2)])
def test_a_clone_goes_on_as_ppo_or_sac(algorithm, settings, tolerance, caplog):
    flags = {"rewards": np.ones(50), "terminals": np.arange(50) % 5 == 4, "timeouts": np.zeros(50, bool)}
    np.savez("steps.npz", observations=SEEN, actions=SEEN[:, :1], **flags)
    clone = train("bc", env="Pendulum-v1", dataset="steps.npz", steps=200, hidden=[8], lr=0.01, quiet=True)
    new = Trainer.create(algorithm, init_from=clone, **settings)
    np.testing.assert_allclose(new.predict(SEEN)[0], clone.predict(SEEN)[0], atol=tolerance)
    assert "critic" in caplog.text.partition("Not carried over")[2]
    assert new.run(quiet=True).steps == 64


def test_entries_are_matched_by_name_and_a_new_one_has_no_effect_yet(caplog):
    def env(*names):
        class Named(Counting):
            observation_space = spaces.Dict({name: spaces.Box(-1, 1, (3,)) for name in names})
            action_space = spaces.Box(-1, 1, (2,))

            def look(self):
                return self.observation_space.sample()

        return Named

    old = train("ppo", env=env("b", "c"), quiet=True, **PPO)
    new = Trainer.create("ppo", env=env("a", "b", "c"), init_from=old.path)
    seen = {"a": 1 - SEEN, "b": SEEN, "c": SEEN**2}
    np.testing.assert_allclose(new.predict(seen)[0], old.predict(seen)[0], atol=1e-7)
    assert "observation.a is new" in caplog.text


def test_the_best_checkpoint_and_a_population_can_be_named():
    old = train("ppo", env="CartPole-v1", eval_every=32, quiet=True, **PPO)
    assert (
        rl("train", "a2c", "--init-from", old.path / "checkpoint" / "best", "--steps", 0, "--out", "new") == 0
    )
    ours, theirs = (
        each.policy().state_dict()
        for each in (Trainer.load("new"), Trainer.load(old.path, checkpoint="best"))
    )
    torch.testing.assert_close(ours, theirs)
    assert Population.create("ppo", init_from=old.path).config.hidden == (8,)
    with pytest.raises(RunError, match="init_from is nowhere"):
        Trainer.create("ppo", env="CartPole-v1", init_from="nowhere")
