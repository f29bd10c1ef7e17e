"""Learning rates, the stop on KL, bounds on alpha and gSDE, each checked by what it does to a run."""

import json
import math

import pytest
import torch
from test_algorithm_features import assert_resumes_exactly, create, logged, weights
from tiny_runs import files, tiny  # noqa: F401

import rl_envs
from rl_trainers import Callback, RunError

PENDULUM = {"env": "native/Pendulum-v1"}


def moved(trainer, until):
    """How far each weight went, at most."""
    before, after = weights(trainer), weights(trainer.run(until, quiet=True))
    return {name: float((after[name] - old).abs().max()) for name, old in before.items() if "weight" in name}


@pytest.mark.parametrize("options", [{}, {"eager": True, "optimizer": "adamw"}])
def test_adams_first_step_is_as_long_as_each_parts_learning_rate(options, tmp_path):
    rates = {"lr": 0.001, "actor_lr": 0.01, "critic_lr": 0.1, "encoder": "mlp", "max_grad_norm": None}
    found = moved(create("a2c", tmp_path, **PENDULUM | rates | options), 16)
    for part, lr in {"trunk.": 0.001, "loss.actor.": 0.01, "loss.critic.": 0.1}.items():
        assert max(v for name, v in found.items() if name.startswith(part)) == pytest.approx(lr, rel=0.03)


@pytest.mark.parametrize("name", ["sac", "td3", "iql", "mappo", "maddpg", "dreamer"])
def test_a_tiny_critic_lr_holds_the_critic_alone_still(name, tiny):  # noqa: F811
    found = moved(tiny(name, critic_lr=1e-20), None)
    assert max(v for key, v in found.items() if "loss.critic." in key) < 1e-12
    assert max(v for key, v in found.items() if "loss.actor." in key) > 1e-6


def test_cosine_decay_follows_half_a_wave(tmp_path):
    decay = {"lr_decay": "cosine", "lr_floor": 0.2, "eager": True}
    algorithm = create("a2c", tmp_path / "a", lr_decay_steps=300, **decay).algorithm
    for step, factor in {0: 1, 100: 0.8, 150: 0.6, 200: 0.4, 300: 0.2, 900: 0.2}.items():
        algorithm.schedule(step)
        assert algorithm.optimizer._lr_factor == pytest.approx(factor)
    with pytest.raises(RunError, match="Set lr_decay_steps"):
        create("a2c", tmp_path / "b", **decay)


class Divergences(Callback):
    def __init__(self):
        self.by_rollout = {}

    def on_update(self, trainer, batch, metrics):
        self.by_rollout.setdefault(trainer.steps, []).append(metrics["kl"])


def test_ppo_stops_at_the_first_minibatch_beyond_target_kl_also_when_captured(tmp_path):
    settings, runs = PENDULUM | {"target_kl": 0.002, "lr": 0.01, "epochs": 20}, []
    for eager in (True, False):
        trainer = create("ppo", tmp_path / str(eager), eager=eager, **settings)
        runs.append(trainer.run(quiet=True, callbacks=[seen := Divergences()]))
        assert len(seen.by_rollout) == 3
        for *earlier, last in seen.by_rollout.values():
            assert max(earlier) <= 0.003 < last
    torch.testing.assert_close(weights(runs[1]), weights(runs[0]), atol=1e-4, rtol=0)
    assert json.loads((trainer.path / "summary.json").read_text())["captured"]


def test_a_run_with_target_kl_resumes_bit_for_bit(tmp_path):
    assert_resumes_exactly("ppo", tmp_path, target_kl=0.002, lr=0.01, epochs=20, **PENDULUM)


@pytest.mark.parametrize(("target", "bound"), [(50, {"max_alpha": 0.1}), (-50, {"min_alpha": 0.5})])
def test_alpha_starts_and_stays_within_its_bounds(target, bound, tmp_path):
    trainer = create("sac", tmp_path, target_entropy=target, lr=0.05, **PENDULUM | bound).run(quiet=True)
    alphas = [float(row["alpha"]) for row in logged(trainer) if row["alpha"]]
    assert alphas == pytest.approx(2 * list(bound.values()))


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
def test_sde_repeats_its_noise_in_a_state_until_it_is_resampled(algorithm, tmp_path):
    torch.manual_seed(0)
    agent = create(algorithm, tmp_path, sde=True, sde_every=3, **PENDULUM).algorithm
    state, actions = rl_envs.make(PENDULUM["env"], num_envs=4000, seed=0).reset(), []
    state["observation"] = state["observation"][:1].expand(4000, -1)
    for _ in range(4):
        output = agent.behaviour(state.copy())
        state.update({"noise": output["next", "noise"], "is_init": torch.zeros(4000, dtype=torch.bool)})
        actions.append(output["action"].detach() / 2)
    assert [actions[0].equal(each) for each in actions] == [True, True, True, False]
    # Over the envs, the noise is that of the distribution which scores it.
    expected = agent.loss.actor(agent.trunk.act(state)[0])
    raw = actions[0].atanh() if algorithm == "sac" else actions[0]
    assert float(raw.std()) == pytest.approx(expected.scale.item(), rel=0.05)
    assert float(raw.mean()) == pytest.approx(expected.loc.item(), abs=0.1 * expected.scale.item())


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("ppo", {"env_options": {"action": "hybrid"}, "memory": "gru"}), ("sac", {"env": "Pendulum-v1"})],
)
def test_a_run_with_sde_learns_its_noise_and_resumes_bit_for_bit(algorithm, settings, tmp_path):
    assert_resumes_exactly(algorithm, tmp_path, sde=True, sde_every=3, **settings)
    assert set(json.loads((tmp_path / "whole" / "summary.json").read_text())["capture"].values()) == {
        "captured"
    }


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("ppo", {"sde": True}, "sde is for continuous actions"),
        ("ppo", {"sde": True, "log_std": -1}, "starts at sde_log_std"),
        ("sac", {"min_alpha": 0.2, "max_alpha": 0.1}, "cannot exceed"),
        ("sac", {"min_alpha": 0.2, "learn_alpha": False}, "learn_alpha is false"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(algorithm, settings, message, tmp_path):
    with pytest.raises(RunError, match=message):
        create(algorithm, tmp_path, **settings)


@pytest.mark.parametrize("algorithm", ["ppo", "a2c", "reinforce", "impala"])
def test_on_policy_runs_log_explained_variance_and_effective_sample_size(algorithm, tmp_path):
    row = logged(create(algorithm, tmp_path, eager=True).run(quiet=True))[-1]
    assert -math.inf < float(row["explained_variance"]) <= 1
    assert 0.9 < float(row["effective_sample_size"]) <= 1 + 1e-6
