"""A setting that is changed on resume takes effect, or is refused by name."""

import dataclasses
import json
import shutil
from typing import Literal, get_args, get_origin

import pytest
import torch
from test_algorithm_features import weights
from tiny_runs import RUNS, files, tiny  # noqa: F401
from toy_envs import PPO, REPLAY, Counting, column, named, rl

from rl_buffers import ReplayBuffer
from rl_trainers import RunError, Trainer, train
from rl_trainers.config import settings
from rl_trainers.config.base import describe
from rl_trainers.config.changes import OnResume, on_resume
from rl_trainers.extending import AgentConfig, OffPolicyConfig

FAMILIES = ("ppo", "dqn", "mappo", "bc", "sft")
SHARED = describe(AgentConfig).keys() | describe(OffPolicyConfig).keys()
"""These are tried on one algorithm of each family."""
UNSEEN = ("steps", "workers", "threads", "warmup_steps", "lr_warmup_steps", "engine", "kl_target")
"""They start processes, have done their work by the checkpoint, or act only when a threshold is crossed."""


def other_values(trainer):
    """For each setting that is a number, a flag or a choice, another value that is valid."""
    values, described = dataclasses.asdict(trainer.config), describe(type(trainer.config))
    for name, value in values.items():
        if isinstance(value, bool):
            candidates = [not value]
        elif isinstance(value, int | float):
            candidates = [2 * value or 1, value // 2] if isinstance(value, int) else [value / 4 or 0.3]
        else:
            annotation = described[name][0].annotation
            candidates = (
                get_args(annotation) if get_origin(annotation) is Literal else [0.05] * (value is None)
            )
        for candidate in (each for each in candidates if each != value):
            try:
                config = settings.validate(trainer.name, type(trainer.config), values | {name: candidate}, {})
            except RunError:
                continue
            yield name, getattr(config, name)
            break


def outcome(run, tmp_path, name, **changes):
    """The weights after some more steps, or the refusal."""
    try:
        trainer = Trainer.load(shutil.copytree(run, tmp_path / name), **changes)
        return weights(trainer.run(2 * trainer.steps + 16, quiet=True))
    except RunError as error:
        return str(error)


@pytest.mark.parametrize("name", RUNS)
def test_no_change_is_ignored(name, tiny, tmp_path):  # noqa: F811
    """Whatever changes a run from its start must also change it from a checkpoint."""
    trainer = tiny(name).run(quiet=True)
    same, ignored = outcome(trainer.path, tmp_path, "same"), []
    for setting, value in other_values(trainer):
        if setting in UNSEEN or (setting in SHARED and name not in FAMILIES):
            continue
        changed = outcome(trainer.path, tmp_path, setting, **{setting: value})
        if isinstance(changed, str):
            assert setting in changed
        else:
            assert on_resume(type(trainer.config), setting) is not OnResume.FIXED
            if alike(changed, same) and not alike(
                from_start(tiny, name, trainer, {setting: value}, same), same
            ):
                ignored.append(setting)
    assert not ignored


def from_start(create, name, trainer, changes, otherwise):
    try:
        return weights(create(name, **changes).run(2 * trainer.steps + 16, quiet=True))
    except RunError:
        return otherwise


def alike(one, other):
    return all(
        value.shape == other[key].shape and torch.equal(value, other[key]) for key, value in one.items()
    )


def test_more_envs_workers_and_a_larger_buffer_take_effect_as_flags(tmp_path):
    train("dqn", env=named(Counting), out=tmp_path, quiet=True, **REPLAY | {"buffer_size": 40})
    assert rl("resume", tmp_path, "--steps", 128, "--num-envs", 4, "--workers", 2, "--buffer-size", 500) == 0
    buffer = ReplayBuffer.load(tmp_path / "checkpoint" / "128" / "replay.rlb")
    steps = buffer.get(buffer.ids())
    assert (buffer.capacity, len(buffer), steps["env_id"].unique().tolist()) == (500, 104, [0, 1, 2, 3])
    assert (steps["next", "observation"][:, 0] == steps["observation"][:, 0] + 1).all()
    assert Trainer.load(tmp_path).config.num_envs == 4


def test_the_best_is_judged_anew_when_the_env_changes(tmp_path):
    train(
        "ppo", env=named(Counting), env_options={"level": 5}, eval_every=32, out=tmp_path, quiet=True, **PPO
    )
    trainer = Trainer.load(tmp_path, steps=96, env_options={"level": 1}).run(quiet=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (column(trainer, "eval_return"), summary["best_eval_return"], summary["best_steps"]) == (
        [20, 20, 4],
        4,
        96,
    )
