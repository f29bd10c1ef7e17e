"""The algorithms that learn from a dataset, `rl record`, `rl estimate` and the bandits."""

import json
import math
import statistics

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from test_algorithm_features import logged, weights
from torch.testing import assert_close

import rl_envs
from rl_buffers import datasets
from rl_collectors import EpsilonGreedy, split_episodes
from rl_envs.transforms import TargetReturn
from rl_trainers import RunError, Trainer, train
from rl_trainers.algorithms.offline.noisy import Noisy
from rl_trainers.cli import main
from rl_trainers.offline import estimate, record

SMALL = {"env": "probe/Cue", "hidden": [16], "log_every": 4, "num_envs": 2, "rollout_steps": 2}
TRANSFORMER = {"memory_size": 8, "sequence_length": 2, "memory_layers": 1}
ONLINE = {"offline_steps": 4, "updates_per_step": 0.5, "batch_size": 16, "buffer_size": 16}
OWN = {
    "bc": {"batch_size": 16},
    "decision-transformer": TRANSFORMER | {"batch_size": 16},
    "online-decision-transformer": TRANSFORMER | ONLINE,
    "gail": {"epochs": 1, "minibatch_size": 4, "discriminator_steps": 1},
    **dict.fromkeys(["cql", "iql", "td3-bc"], ONLINE),
}
RICH = {"observation": "pixels", "masked": True, "delay": 2, "action": "hybrid"}
LSTM = {"memory": "lstm", "memory_size": 8, "sequence_length": 2}
CASES = [
    ("bc", RICH, LSTM),
    ("iql", RICH, LSTM | {"n_step": 2, "burn_in": 1}),
    ("iql", {"observation": "dict", "masked": True, "delay": 1}, {"n_step": 2, "curiosity": 0.1}),
    ("cql", RICH | {"action": "multi-discrete"}, {"target_gap": 1}),
    ("cql", {"action": "continuous", "observation": "discrete"}, {"target_gap": 1, "samples": 2}),
    ("td3-bc", RICH, {}),
    ("decision-transformer", RICH, {}),
    ("online-decision-transformer", RICH, {}),
    ("gail", RICH, {}),
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RL_DATASETS_CACHE", str(tmp_path / "cache"))


def played(path, options, epsilon=0.5, episodes=32):
    """A dataset of the cue task's expert, which acts at random with chance `epsilon`."""
    env = rl_envs.make("probe/Cue", num_envs=episodes, seed=0, **options)
    rollout = env.rollout(options.get("delay", 0) + 1, EpsilonGreedy(env.expert, env.action_spec, epsilon))
    datasets.write(rollout.unbind(0), path)
    return path


def create(algorithm, folder, options, **more):
    dataset = folder.parent / "cue.rlb"
    settings = {"dataset": dataset if dataset.exists() else played(dataset, options), "env_options": options}
    return Trainer.create(algorithm, out=folder, **SMALL | OWN[algorithm] | settings | more)


@pytest.mark.parametrize(("algorithm", "options", "settings"), CASES)
def test_runs_resume_bit_for_bit_offline_and_online(tmp_path, algorithm, options, settings):
    settings = settings | {"lr_decay_steps": 30}
    whole = create(algorithm, tmp_path / "whole", options, steps=20, **settings)
    before = weights(whole)
    whole.run(quiet=True)
    create(algorithm, tmp_path / "parts", options, steps=20, **settings).run(3, quiet=True)
    Trainer.load(tmp_path / "parts").run(12, quiet=True)
    parts = Trainer.load(tmp_path / "parts").run(quiet=True)
    assert_close(weights(parts), weights(whole), atol=0, rtol=0)
    assert logged(parts)[-1] == logged(whole)[-1]
    trained = [name for name, value in whole.algorithm.named_parameters() if value.requires_grad]
    assert [name for name in trained if torch.equal(before[name], weights(whole)[name])] == []
    assert whole.algorithm.updates == (
        12 if "offline_steps" in OWN[algorithm] else 5 if algorithm == "gail" else 20
    )
    assert len(whole.evaluate(2)) == 2


@pytest.mark.parametrize(
    ("algorithm", "action", "settings"),
    [
        ("iql", "discrete", {"beta": 10}),
        ("iql", "continuous", {"beta": 10}),
        ("cql", "discrete", {"penalty_weight": 0.1}),
        ("cql", "continuous", {"penalty_weight": 0.1, "samples": 2, "alpha": 0.01}),
        ("td3-bc", "continuous", {"policy_delay": 1}),
        ("decision-transformer", "discrete", {"hidden": [64]}),
    ],
)
def test_offline_methods_find_the_good_action_in_random_data(tmp_path, algorithm, action, settings):
    options = {"action": action}
    played(tmp_path / "cue.rlb", options, epsilon=1.0, episodes=256)
    settings = settings | ({"offline_steps": None, "tau": 0.2} if "offline_steps" in OWN[algorithm] else {})
    trainer = create(algorithm, tmp_path / "run", options, steps=120, lr=0.01, batch_size=64, **settings)
    assert statistics.fmean(trainer.run(quiet=True).evaluate(32)) > 0.8


def test_fine_tuning_draws_the_stated_share_from_the_dataset(tmp_path):
    trainer = create("iql", tmp_path / "run", {}, offline_steps=1, offline_ratio=0.25)
    source = trainer.algorithm.source()
    batches = [batch for _ in range(2) for batch in source.advance()]
    source.close()
    assert [int(batch["source"].sum()) for batch in batches[1:]] == [4, 4]
    assert (source.steps, len(source.finished)) == (5, 4)


def test_a_decision_transformer_acts_on_what_training_sees(tmp_path):
    settings = {"env": "CartPole-v1", "sequence_length": 3, "memory_layers": 2, "desired_return": 9}
    trainer = create("decision-transformer", tmp_path / "run", {}, **settings)
    policy, seen = trainer.policy(), []
    policy.trunk.wanted.fill_(9)
    policy.actor.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    env = rl_envs.make("CartPole-v1", seed=0, max_episode_steps=5, transforms=[TargetReturn(0)])
    episodes = split_episodes(env.rollout(10, policy).set("features", torch.stack(seen, 1)))
    action, to_go = policy.actions.from_env(episodes["action"]), 9 - torch.arange(5.0).expand(2, 5)
    for time in range(5):
        window = slice(max(time - 2, 0), time + 1)
        features = policy.trunk(
            episodes["observation"][:, window], to_go[:, window], 9 - to_go[:, window], action[:, window]
        )
        assert_close(features[:, -1], episodes["features"][:, time])
    with pytest.raises(RunError, match=r"TargetReturn\(0\)"):
        rl_envs.make("CartPole-v1").rollout(1, policy)


def table(path, **changes):
    arrays = {"obs": np.zeros((4, 3)), "action": np.zeros(4), "reward": np.ones(4)}
    np.savez(path, **arrays | {"terminated": np.ones(4), "truncated": np.zeros(4)} | changes)
    return path


@pytest.mark.parametrize(
    ("env", "changes", "message"),
    [
        ("CartPole-v1", {}, r"has observation of shape \[3\], but CartPole-v1 has \[4\]"),
        ("CartPole-v1", {"obs": np.zeros((4, 4)), "action": [0, 1, 2, 0]}, "step 2: action is 2"),
        ("CartPole-v1", {"obs": np.zeros((4, 4)), "action": [0, 0.5, 1, 0]}, "step 1: action is 0.5"),
        ("Blackjack-v1", {}, "needs observation/0, but .* holds action"),
        ("Pendulum-v1", {"reward": np.ones(3)}, "is ragged"),
    ],
)
def test_a_dataset_that_does_not_fit_the_env_is_refused(tmp_path, env, changes, message):
    with pytest.raises(RunError, match=message):
        train("iql", env=env, dataset=table(tmp_path / "d.npz", **changes), out=tmp_path / "run")


def test_actions_are_clipped_with_a_warning_and_a_changed_dataset_stops_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table("d.npz", action=[0, 1, 2, 3])
    trainer = Trainer.create(
        "bc", env="Pendulum-v1", dataset="d.npz", steps=1, hidden=[], out=tmp_path / "run"
    )
    monkeypatch.chdir(tmp_path / "run")
    with pytest.warns(UserWarning, match="action up to 1 outside the bounds"):
        (batch,) = trainer.run(quiet=True).algorithm.source().advance()
    assert batch["action"].unique(dim=0).tolist() == [[0], [1], [2]]
    table(tmp_path / "d.npz", reward=np.zeros(4))
    with pytest.raises(RunError, match="has changed since this run began"):
        Trainer.load(".", steps=2).run()


@pytest.fixture(scope="module")
def expert(tmp_path_factory):
    """A run that has cloned the cue task's expert, whose answer comes at the second step."""
    folder, options = tmp_path_factory.mktemp("expert"), {"delay": 1}
    played(folder / "cue.rlb", options, epsilon=0.0)
    trainer = create("bc", folder / "run", options, steps=60, lr=0.02, batch_size=64, hidden=[], **LSTM).run(
        quiet=True
    )
    assert trainer.evaluate(8) == [1.0] * 8
    return trainer.path


def test_record_writes_whole_episodes_that_train_takes(tmp_path, expert, capsys, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    out = str(tmp_path / "data.csv")
    assert main(["record", str(expert), "--out", out, "--episodes", "20"]) == 0
    assert "20 episodes of mean return 1.00" in capsys.readouterr().out
    assert datasets.load(out).episode_lengths().tolist() == [2] * 20
    assert main(["record", str(expert), "--out", out]) == 1
    assert "already exists" in capsys.readouterr().err
    assert (
        main(["train", "iql", "--dataset", out, "--env", "probe/Cue", "--steps", "2", "--out", out + "run"])
        == 0
    )
    returns = record(expert, "minari:cue/noisy-v0", steps=41, epsilon=0.5)
    assert returns == record(expert, tmp_path / "again.rlb", steps=41, epsilon=0.5)
    assert datasets.load("minari:cue/noisy-v0").episode_returns().tolist() == returns
    assert len(returns) == 21
    assert 0 < sum(returns) < 21
    with pytest.raises(RunError, match="has memory"):
        estimate(expert, out)


@pytest.mark.parametrize("options", [{"action": "hybrid", "masked": True}, {"action": "multi-discrete"}])
def test_recorded_probabilities_are_those_of_the_draws(tmp_path, options):
    """If they are, the ratio of two policies' probabilities has a mean of 1 under the one that drew."""
    run = create("bc", tmp_path / "run", options).path
    noise = 1.0 if options["action"] == "hybrid" else 0.0
    drawing, other = Noisy(run, None, 0.6, noise), Noisy(run, None, 0.3, 0.7 * noise)
    other.load_state_dict(drawing.state_dict())
    steps = rl_envs.make("probe/Cue", num_envs=20_000, seed=0, **options).rollout(1, drawing)[:, 0]
    assert_close(drawing.log_prob(steps), steps["log_prob"])
    assert (other.log_prob(steps) - steps["log_prob"]).exp().mean() == pytest.approx(1, abs=0.03)


def test_both_estimates_find_the_value_of_a_policy_that_never_played(tmp_path, capsys):
    played(tmp_path / "cue.rlb", {}, epsilon=0.0)
    run = create("bc", tmp_path / "run", {}, steps=30, lr=0.03).run(quiet=True).path
    record(run, tmp_path / "random.rlb", episodes=400, epsilon=1.0)
    chance = datasets.load(tmp_path / "random.rlb").column("log_prob").exp().mean().item()
    found = estimate(run, tmp_path / "random.rlb", epsilon=0.4, steps=150, hidden=[32], lr=0.02)
    assert found["data"] == pytest.approx(chance, abs=0.06)
    assert found["importance_sampling"] == pytest.approx(0.6 + 0.4 * chance, abs=0.06)
    assert found["fitted_q"] == pytest.approx(0.6 + 0.4 * chance, abs=0.06)
    assert 100 < found["effective_episodes"] < 300
    assert main(["estimate", str(run), "--dataset", str(tmp_path / "cue.rlb"), "--steps", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["importance_sampling"] is None


@pytest.mark.parametrize("algorithm", ["neural-ucb", "neural-ts"])
def test_bandits_learn_a_table_and_resume_bit_for_bit(tmp_path, algorithm):
    rows = [f"{100 + kind + noise / 10},{noise},{'abc'[kind]}" for kind in range(3) for noise in range(3)]
    (tmp_path / "table.csv").write_text("\n".join(["size,noise,kind", *rows]))
    settings = {"dataset": tmp_path / "table.csv", "dataset_options": {"label": "kind"}, "hidden": [16]}
    settings |= {"steps": 160, "num_envs": 4, "updates_per_step": 0.5, "lr": 0.03, "quiet": True}
    whole = train(algorithm, out=tmp_path / "whole", **settings)
    assert whole.evaluate(32) == [1.0] * 32
    train(algorithm, out=tmp_path / "parts", **settings | {"steps": 40})
    parts = Trainer.load(tmp_path / "parts", steps=160).run(quiet=True)
    assert_close(weights(parts), weights(whole), atol=0, rtol=0)


def test_the_bonus_is_the_deviation_from_the_last_layers_gradients(tmp_path):
    agent = Trainer.create("neural-ucb", env="probe/Cue", hidden=[3], prior=2, out=tmp_path).algorithm
    confidence, contexts, tried = agent.confidence, torch.randn(6, 6), [0, 2, 2, 1, 2]
    network = confidence.network

    def gradient(context, action):
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(network(context)[action], [*network[1].parameters()])]
        )

    slopes = torch.stack([gradient(*pair) for pair in zip(contexts, tried, strict=False)])
    inverse = (2 * torch.eye(slopes.shape[1]) + slopes.T @ slopes).inverse()
    confidence.observe(contexts[:5], torch.tensor(tried))
    bonus = confidence(contexts[5:]).logits - network(contexts[5:])
    slopes = [gradient(contexts[5], action) for action in range(bonus.shape[1])]
    assert bonus[0].tolist() == pytest.approx([0.5 * math.sqrt(g @ inverse @ g) for g in slopes], abs=1e-5)
    state = TensorDict(observation=contexts, batch_size=[6])
    assert agent.policy()(state)["action"].tolist() == network(contexts).argmax(1).tolist()


def test_settings_without_a_meaning_are_refused(tmp_path):
    with pytest.raises(RunError, match="either --dataset"):
        Trainer.create("neural-ts", out=tmp_path)
    with pytest.raises(RunError, match="no prioritized"):
        create("iql", tmp_path / "run", {}, prioritized=True)
    with pytest.raises(RunError, match="either discrete or continuous actions"):
        create("cql", tmp_path / "run", {"action": "hybrid"})
