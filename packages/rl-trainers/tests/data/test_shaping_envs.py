"""Tracked measures, wrappers, transforms, other envs for evaluation, curricula, and envs of one copy."""

from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from toy_envs import PPO, REPLAY, Counting, Robot, column, evaluated, named, rl

from rl_trainers import Callback, RunError, Trainer, train


@pytest.fixture
def ppo(tmp_path):
    return partial(train, "ppo", out=tmp_path / "run", quiet=True, env=named(Counting), **PPO)


@pytest.mark.parametrize(
    ("algorithm", "settings"), [("ppo", PPO), ("dqn", REPLAY), ("reinforce", {"steps": 64})]
)
def test_entries_of_info_are_logged_by_their_rules(algorithm, settings, tmp_path, capsys):
    track = {"time": "mean", "cost": "sum"}
    options = {"env": named(Counting), "env_options": {"level": 2}, "track": track}
    trainer = train(algorithm, out=tmp_path, quiet=True, **options, **settings)
    expected = {"time": 2.5, "cost": 2.0, "is_success": 1.0}
    assert {name: set(column(trainer, f"episode/{name}")) for name in expected} == {
        n: {x} for n, x in expected.items()
    }
    assert evaluated(capsys, tmp_path)["tracked"] == expected


def test_workers_track_follow_a_schedule_and_answer_a_callback(ppo):
    class Ask(Callback):
        def on_log(self, trainer, row):
            self.levels = trainer.envs.call("raise_level", 0)

    trainer = ppo(workers=2, track=["time"], schedules={"env.level": {0: 1, 32: 3}}, callbacks=[ask := Ask()])
    assert column(trainer, "return") == [4, 12]
    assert (column(trainer, "episode/time"), column(trainer, "episode/is_success")) == ([4, 4], [0, 1])
    assert ask.levels == [3, 3]


def test_a_schedule_of_the_env_resumes_where_it_was(ppo):
    trainer = ppo(schedules={"env.level": {0: 0, 128: 4}})
    trainer = Trainer.load(trainer.path, steps=128).run(quiet=True)
    assert column(trainer, "return") == [0, 4, 8, 12]


def test_a_schedule_of_an_attribute_that_the_env_lacks_is_refused(ppo):
    with pytest.raises(RunError, match=r"levle.*level"):
        ppo(schedules={"env.levle": {0: 1}})


def test_stages_move_on_by_their_conditions_and_resume(ppo):
    first = {"env_options": {"level": 1}, "until": {"return": 4}, "episodes": 16}
    second = {"env_options": {"level": 2}, "until": {"is_success": 0.9}, "episodes": 8}
    trainer = ppo(stages=[first, second, {"env_options": {"level": 5}}], steps=96)
    trainer = Trainer.load(trainer.path, steps=160).run(quiet=True)
    assert (column(trainer, "stage"), column(trainer, "return")) == ([0, 0, 1, 2, 2], [4, 4, 8, 20, 20])
    assert trainer.evaluate(1) == [20]


def test_evaluation_takes_other_options_and_envs(ppo, capsys):
    trainer = ppo(
        eval_every=32, eval_env_options={"level": 3}, wrappers=[{"TimeLimit": {"max_episode_steps": 2}}]
    )
    assert (set(column(trainer, "return")), set(column(trainer, "eval_return"))) == ({2}, {6})
    assert evaluated(capsys, trainer.path, "--env-options", "{level: 5}")["mean_return"] == 10
    assert evaluated(capsys, trainer.path, "--env", named(Robot), "--episodes", 1)["mean_return"] == 2
    assert evaluated(capsys, trainer.path)["mean_return"] == 6
    assert rl("eval", trainer.path, "--env", "CartPole-v1") == 1
    assert "cannot act in CartPole-v1" in capsys.readouterr().err


def test_an_export_includes_the_transforms_and_names_the_wrappers(ppo, capsys):
    transforms = [{"Scale": {"scale": 2.0}}, {"FrameStack": {"frames": 3}}]
    trainer = ppo(transforms=transforms, wrappers=[{"TimeLimit": {"max_episode_steps": 3}}])
    assert trainer.algorithm.task.observation_spec.shape == (3, 2)
    assert rl("export", trainer.path) == 0
    said = capsys.readouterr().out
    assert "observation: float32 [batch, 2]" in said
    assert "TimeLimit" in said


def test_the_best_checkpoint_and_the_stop_follow_a_tracked_measure(ppo):
    class Improve(Callback):
        def on_log(self, trainer, row):
            Counting.info, self.cost = (lambda env: {"cost": self.cost}), next(costs)

    costs, info = iter([1, 2, 3, 4]), Counting.info
    try:
        options = {"track": ["cost"], "best_by": "cost", "best_mode": "max", "eval_every": 32, "steps": 320}
        trainer = ppo(env=Counting, target_score=2, callbacks=[Improve()], **options)
    finally:
        Counting.info = info
    assert (column(trainer, "eval/cost"), trainer.steps) == ([0.5, 1, 2], 96)


def test_patience_stops_a_run_that_no_longer_improves(ppo):
    assert ppo(steps=640, eval_every=32, patience=2).steps == 96


def test_an_env_of_one_copy_trains_evaluates_records_and_exports(tmp_path):
    Robot.made.clear()
    settings = REPLAY | {"num_envs": 1, "eval_every": 32, "single_instance": True}
    trainer = train("dqn", env=named(Robot), out=tmp_path, quiet=True, **settings)
    assert (column(trainer, "eval_return"), len(Robot.made), Robot.open) == ([4, 4], 1, [])
    assert rl("export", tmp_path) == 0
    assert len(Robot.made) == 1
    assert (rl("eval", tmp_path), rl("record", tmp_path, "--episodes", 3)) == (0, 0)
    assert (len(Robot.made), Robot.open) == (3, [])


def test_more_copies_of_a_robot_are_refused_with_the_setting_to_change(tmp_path):
    with pytest.raises(RunError, match="num_envs: 1"):
        train("ppo", env=named(Robot), out=tmp_path, quiet=True, **PPO)
    assert not Robot.open


@pytest.mark.parametrize(
    "make",
    [
        Counting,
        lambda: lambda: Counting(),
        lambda: Counting,
        lambda: gymnasium.vector.SyncVectorEnv([Counting] * 3),
        lambda: pytest.importorskip("stable_baselines3.common.vec_env").DummyVecEnv([Counting] * 3),
    ],
    ids=["env", "function", "class", "vector env", "VecEnv"],
)
def test_a_python_object_trains_and_must_be_given_again(make, tmp_path):
    settings = {name: value for name, value in PPO.items() if name != "num_envs"}
    trainer = train("ppo", env=make(), out=tmp_path, quiet=True, eval_every=32, track=["time"], **settings)
    assert set(column(trainer, "eval_return")) == set(column(trainer, "episode/time")) == {4}
    assert Trainer.load(tmp_path).predict(np.zeros(2, np.float32))[0] in (0, 1)
    with pytest.raises(RunError, match=r"Trainer.load\(RUN, env="):
        Trainer.load(tmp_path).evaluate()
    assert Trainer.load(tmp_path, env=make(), steps=300).run(quiet=True).steps >= 300


def test_classes_serve_as_the_algorithm_and_the_encoder(tmp_path):
    from rl_trainers.algorithms.online.ppo import PPO as Parent

    class Mine(Parent):
        pass

    class Net(torch.nn.Linear):
        def __init__(self, spec):
            super().__init__(spec.shape[0], 5)

    trainer = train(Mine, env="CartPole-v1", encoder=Net, out=tmp_path, quiet=True, **PPO)
    with pytest.raises(RunError, match=r"algorithm was a Python object \(Mine\)"):
        Trainer.load(tmp_path)
    with pytest.raises(RunError, match=r"encoder was a Python object \(Net\)"):
        Trainer.load(tmp_path, algorithm=Mine)
    again = Trainer.load(tmp_path, algorithm=Mine, encoder=Net, steps=128)
    assert again.evaluate() == trainer.evaluate()
    assert type(again.run(quiet=True).algorithm) is Mine


@pytest.mark.parametrize(
    ("transform", "size"),
    [
        ({"Flatten": {"key": "observation.achieved_goal", "out": "observation.copy"}}, 3),
        ({"Flatten": {"key": ["observation", "achieved_goal"], "out": ["observation", "copy"]}}, 3),
        ({"Concatenate": {"keys": "observation.achieved_goal", "out": "observation.copy"}}, 3),
        ({"Concatenate": {"keys": ["observation.achieved_goal"] * 2, "out": "observation.copy"}}, 6),
    ],
)
def test_a_transform_takes_nested_keys_as_a_config_writes_them(ppo, transform, size):
    trainer = ppo(env="probe/BitFlip", env_options={"bits": 3}, transforms=[transform])
    assert Trainer.load(trainer.path).algorithm.task.observation_spec["copy"].shape == (size,)
