"""What a user overrides or replaces is what runs."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from test_algorithm_features import create, weights
from tiny_runs import RUNS, files, tiny  # noqa: F401

from rl_trainers import Algorithm, Callback, RunError, Trainer
from rl_trainers.config.registry import ALGORITHMS
from rl_trainers.extending import Agent, find

AGENTS = [name for name, entry in ALGORITHMS.items() if entry.actions != "text"]
CLONING = ("bc", "decision-transformer", "online-decision-transformer")


@pytest.fixture
def own(monkeypatch):
    """Gives a class the name by which a run finds it."""

    def named(algorithm):
        monkeypatch.setattr(sys.modules[__name__], "Own", algorithm, raising=False)
        return f"{__name__}:Own"

    return named


def parent(name):
    return find(name.partition(".")[0])


def differ(one, other):
    return any(not torch.equal(value, other[name]) for name, value in one.items())


@pytest.mark.parametrize("name", AGENTS)
def test_at_most_one_base_class_lies_between_an_algorithm_and_agent(name):
    """A variant may also have its parent."""
    algorithms = [find(each) for each in AGENTS]
    bases = [base for base in find(name).__mro__ if issubclass(base, Algorithm) and base not in algorithms]
    assert bases[-2:] == [Agent, Algorithm]
    assert len(bases[:-2]) <= 1, bases


@pytest.mark.parametrize("name", RUNS)
def test_a_subclass_learns_as_its_parent_does_until_it_overrides_the_reward(name, tiny, own):  # noqa: F811
    class Same(parent(name)):
        capturable = parent(name).capturable  # Without it, exploration draws other random numbers.

    class Shifted(Same):
        capturable = Same.capturable

        def reward(self, batch):
            reward, metrics = super().reward(batch)
            return reward - 1, metrics

    expected = weights(tiny(name).run(quiet=True))
    assert not differ(weights(tiny(name, own(Same)).run(quiet=True)), expected)
    if name in CLONING:
        with pytest.raises(RunError, match="Shifted overrides reward"):
            tiny(name, own(Shifted))
    elif issubclass(Same, Agent):
        assert differ(weights(tiny(name, own(Shifted)).run(quiet=True)), expected)


@pytest.mark.parametrize("name", ["ppo", "impala", "dqn", "sac", "iql", "cql", "cql.discrete"])
def test_an_overridden_make_loss_and_learn_are_called(name, tiny, own):  # noqa: F811
    calls = set()

    class Watched(parent(name)):
        def make_loss(self, *networks, **options):
            calls.add("make_loss")
            return super().make_loss(*networks, **options)

        def learn(self, inputs):
            calls.add("learn")
            return super().learn(inputs)

    tiny(name, own(Watched)).run(quiet=True)
    assert calls == {"make_loss", "learn"}


@pytest.mark.parametrize("name", ["mappo", "masac", "idqn"])
def test_a_teams_networks_are_changed_in_its_member_type(name, tiny, own):  # noqa: F811
    class Marked(parent(name).member_type):
        def make_trunk(self, copies=1):
            trunk = super().make_trunk(copies)
            trunk.mine = True
            return trunk

    class Right(parent(name)):
        member_type = Marked

    class Wrong(parent(name)):
        make_trunk = Marked.make_trunk

    assert all(member.trunk.mine for member in tiny(name, own(Right)).algorithm.members)
    with pytest.raises(RunError, match=r"Wrong overrides make_trunk.*member_type"):
        tiny(name, own(Wrong))


@pytest.mark.parametrize("algorithm", ["iql", "cql", "td3-bc"])
@pytest.mark.parametrize(
    ("settings", "each"), [({}, 2), ({"reward_clip": 1}, 1), ({"reward_scale": 3, "reward_shift": -1}, 5)]
)
def test_reward_settings_act_on_each_step_of_an_offline_n_step_return(
    algorithm, settings, each, own, tmp_path, monkeypatch
):
    """Episodes have four steps with a reward of 2, and the observation is the number of the step."""
    monkeypatch.setenv("RL_DATASETS_CACHE", str(tmp_path / "cache"))
    time, seen = np.arange(40) % 4, []
    columns = {"observations": time[:, None] * np.ones(4), "actions": time % 2, "rewards": np.full(40, 2.0)}
    np.savez(tmp_path / "steps.npz", **columns, terminals=time == 3, timeouts=time < 0)

    class Watched(find(algorithm)):
        def learn(self, inputs):
            seen.append(inputs)
            return super().learn(inputs)

    settings = settings | {"n_step": 3, "gamma": 0.5, "normalize_observations": False, "hidden": [4]}
    data = {"env": "CartPole-v1", "dataset": str(tmp_path / "steps.npz"), "steps": 1}
    Trainer.create(own(Watched), out=tmp_path / "run", **data, **settings).run(quiet=True)
    (inputs,) = seen
    start = inputs["critic_features"][:, 0].long()
    assert inputs["reward"].tolist() == (each * torch.tensor([1.75, 1.75, 1.5, 1]))[start].tolist()
    assert inputs["discount"].tolist() == torch.tensor([0.125, 0, 0, 0])[start].tolist()
    assert inputs["next_critic_features"][start == 0, 0].unique().tolist() == [3]


def test_the_off_policy_example_is_captured_and_resumes_exactly(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "examples")
    settings = {"env": "CartPole-v1", "warmup_steps": 16, "batch_size": 8, "prioritized": True, "steps": 64}
    whole = Trainer.create("munchausen:Munchausen", out=tmp_path / "whole", **settings).run(quiet=True)
    Trainer.create("munchausen:Munchausen", out=tmp_path / "parts", **settings).run(32, quiet=True)
    assert not differ(weights(Trainer.load(tmp_path / "parts").run(quiet=True)), weights(whole))
    assert whole.algorithm.updates == 12
    assert json.loads((whole.path / "summary.json").read_text())["captured"] is True


@pytest.mark.parametrize("reopened", [False, True])
def test_training_goes_on_from_edited_weights(reopened, tmp_path):
    trainer = create("a2c", tmp_path, eager=True).run(32, quiet=True)
    trainer = Trainer.load(tmp_path) if reopened else trainer
    layer = next(trainer.algorithm.actor_policy.parameters())
    layer.data.fill_(5.0)
    trainer.algorithm.largest_reward.fill_(1000.0)
    trainer.run(48, quiet=True)
    assert 0 < (layer - 5.0).abs().max() < 0.1
    assert trainer.algorithm.largest_reward == 1000.0


def test_what_a_failed_run_learned_after_its_checkpoint_is_not_taken_for_an_edit(tmp_path):
    class Fails(Callback):
        def on_update(self, trainer, batch, metrics):
            raise KeyError

    whole = create("a2c", tmp_path / "whole", eager=True).run(64, quiet=True)
    broken = create("a2c", tmp_path / "broken", eager=True).run(32, quiet=True)
    with pytest.raises(KeyError):
        broken.run(64, quiet=True, callbacks=[Fails()])
    torch.testing.assert_close(weights(broken.run(64, quiet=True)), weights(whole), atol=0, rtol=0)
