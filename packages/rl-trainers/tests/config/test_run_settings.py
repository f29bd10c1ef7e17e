import codecs

import pytest
from pydantic.dataclasses import dataclass

from rl_trainers import RunError, Trainer
from rl_trainers.config import settings
from rl_trainers.config.base import describe
from rl_trainers.config.registry import ALGORITHMS, find


def resolve(tmp_path, text, **flags):
    path = tmp_path / "config.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return settings.resolve("ppo", find("ppo").Config, path, flags)


def test_flags_beat_the_file_which_beats_the_preset_which_beats_the_defaults(tmp_path):
    preset = settings.preset("ppo", "CartPole-v1")
    assert {"lr", "gamma", "epochs"} <= preset.keys()
    assert "clip" not in preset
    config = resolve(tmp_path, "env: CartPole-v1\nlr: 0.5\ngamma: 0.25\n", lr=0.75)
    assert (config.lr, config.gamma, config.epochs, config.clip) == (0.75, 0.25, preset["epochs"], 0.2)
    assert config.epochs != resolve(tmp_path, "env: Unheard-v0").epochs


def test_a_given_value_beats_a_presets_schedule():
    def resolved(**given):
        return settings.resolve("dqn", find("dqn").Config, None, {"env": "MountainCar-v0", **given})

    assert list(resolved().schedules) == ["curiosity"]
    assert (resolved(curiosity=0.5).curiosity, resolved(curiosity=0.5).schedules) == (0.5, {})


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({}, 100_000),
        ({"lr": 1e-4}, 0),
        ({"learning_rate": 1e-4}, 0),
        ({"schedules": {"lr": {0: 1e-3, 10: 1e-4}}}, 0),
        ({"lr": 1e-4, "lr_decay_steps": 7}, 7),
        ({"env": "ALE/Pong-v5"}, 0),
    ],
)
def test_the_default_decay_of_dqn_leaves_a_chosen_learning_rate_alone(given, steps):
    config = settings.resolve("dqn", find("dqn").Config, None, {"env": "Unheard-v0"} | given)
    assert config.lr_decay_steps == steps


def test_another_configs_default_decay_stays_when_lr_is_chosen():
    @dataclass(frozen=True, kw_only=True)
    class Decaying(find("ppo").Config):
        lr_decay_steps: int = 50

    assert settings.resolve("mine", Decaying, None, {"env": "Unheard-v0", "lr": 0.1}).lr_decay_steps == 50


CLEAN = "env: CartPole-v1\nlr: 3e-4\nsteps: 1e6\nnum_envs: 4\nsync: false\nhidden: [32, 16]\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("1e6", "1_000_000").replace("3e-4", "'3e-4'"),
        CLEAN.replace("1e6", "'1e6'"),
        CLEAN.replace("num_envs", "num-envs").replace("false", "no"),
        "---\n# tuned by hand\n" + CLEAN.replace("[32, 16]", "\n  - 32\n  - 16"),
    ],
)
def test_a_file_means_what_people_mean(tmp_path, text):
    config = resolve(tmp_path, text)
    assert (config.lr, config.steps, config.num_envs, config.sync) == (0.0003, 1_000_000, 4, False)
    assert type(config.steps) is int
    assert config.hidden == (32, 16)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("learning: 1\nlrr: 1", "Unknown setting in .*config.yaml: 'learning'"),
        ("num_env: 2", "Did you mean 'num_envs'"),
        ("lr: 1\nlr: 2", 'line 2.*duplicate key "lr"'),
        ("num_envs: 1\nnum-envs: 2", "sets 'num_envs' twice"),
        ("lr: 0,001", "lr in .*config.yaml is '0,001'"),
        ("lr: .nan", "finite"),
        ("lr:", "lr in .* is None"),
        ("steps: true", "should be a number"),
        ("hidden: 64", r"a list, such as \[64, 64\]"),
        ("lr:0.1", "space after the colon"),
        ("a: 1\n\tb: 2", "line 2"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        (b"# caf\xe9\nlr: 1", "not valid YAML"),
        ("algorithm: sac", "a config for sac, not for ppo"),
        ("format: 99", "has format 99"),
        pytest.param("#" * 2**21, "larger than 1 MiB", id="huge"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(tmp_path, text, expected):
    with pytest.raises(RunError, match=expected):
        resolve(tmp_path, text, env="CartPole-v1")


def test_a_runs_config_file_describes_the_same_run(tmp_path):
    options = {"max_episode_steps": 9}
    first = Trainer.create("ppo", env="CartPole-v1", out=tmp_path / "a", lr=1e-5, env_options=options)
    assert Trainer.create("ppo", config=first.path / "config.yaml", out=tmp_path / "b").config == first.config


def test_every_preset_is_valid():
    for entry in settings.presets():
        for algorithm in entry["algorithms"]:
            for env in entry["envs"]:
                needs_data = "dataset" in describe(find(algorithm).Config)
                given = {"env": env} | ({"dataset": "episodes.rlb"} if needs_data else {})
                config = settings.resolve(algorithm, find(algorithm).Config, None, given)
                assert config.env == env


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_setting_has_a_line_of_help(algorithm):
    assert [name for name, (_, text) in describe(find(algorithm).Config).items() if not text] == []
