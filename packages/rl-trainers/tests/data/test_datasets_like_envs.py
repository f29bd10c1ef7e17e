"""A dataset's batches are those of its env, with or without the env at hand."""

import json
import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy_envs import PPO, Counting, evaluated, rl

from rl_trainers import Callback, RunError, Trainer, train

MASKS = np.array([[1, 0, 1], [0, 1, 1]] * 3, np.int8)[:5]


class Arm(Counting):
    observation_space = spaces.Dict(
        {"arm.pos": spaces.Box(0, 9, (2, 2)), "gear": spaces.Discrete(5, start=3), "say": spaces.Text(8)}
    )
    action_space = spaces.Discrete(3, start=1)

    def look(self):
        return {"arm.pos": np.float32([[1, 2], [3, self.time]]), "gear": 3 + self.time, "say": "left"}

    def info(self):
        return {"action_mask": MASKS[self.time]}


@pytest.fixture(autouse=True)
def _folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RL_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    with warnings.catch_warnings(action="ignore"):
        yield


def batch_of(dataset, algorithm="bc", **settings):
    class Watch(Callback):
        def on_update(self, trainer, batch, metrics):
            self.batch = batch.clone()

    options = {"steps": 1, "batch_size": 32, "hidden": [8], "quiet": True, "callbacks": [watch := Watch()]}
    return train(algorithm, dataset=dataset, **options | settings), watch.batch


def minari_dataset(env, observations, actions, infos):
    minari = pytest.importorskip("minari")
    ends = {"terminations": np.arange(4) == 3, "truncations": np.zeros(4, bool), "rewards": np.ones(4)}
    episode = minari.data_collector.EpisodeBuffer(
        observations=observations, actions=actions, infos=infos, **ends
    )
    declared = {"observation_space": env.observation_space, "action_space": env.action_space}
    minari.create_dataset_from_buffers("toy-v0", [episode], **declared)
    return "minari:toy-v0"


def assert_like_arm(batch):
    time = batch["observation", "arm.pos"][:, 1, 1].long()
    assert torch.equal(batch["observation", "gear"], time)
    assert torch.equal(batch["next", "observation", "gear"], time + 1)
    assert batch["action_mask"].tolist() == MASKS[time].astype(bool).tolist()
    assert batch["next", "action_mask"].tolist() == MASKS[time + 1].astype(bool).tolist()
    assert batch["action_mask"].gather(1, batch["action"][:, None]).all()
    assert bytes(batch["observation", "say"][0].tolist()) == b"left\0\0\0\0"


@pytest.mark.parametrize("out", ["a.rlb", "a.npz", "a.csv", "a.hdf5", "a.parquet", "minari:a-v0"])
def test_what_record_writes_trains_for_its_env(out):
    env = f"{__name__}:Arm"
    run = train("ppo", env=env, quiet=True, **PPO).path
    assert rl("record", run, "--episodes", 8, "--epsilon", 1, "--out", out) == 0
    assert_like_arm(batch_of(out, env=env, encode_as={"say": "text"})[1])


@pytest.mark.parametrize("env", [Arm, None])
def test_a_minari_dataset_has_the_numbers_of_its_spaces_and_masks_in_its_infos(env, capsys):
    positions = np.float32([[[1, 2], [3, time]] for time in range(5)])
    seen = {"arm.pos": positions, "gear": 3 + np.arange(5), "say": ["left"] * 5}
    data = minari_dataset(Arm, seen, np.array([1, 2, 1, 2]), {"action_mask": MASKS})
    trainer, batch = batch_of(data, "cql", env=env)
    assert_like_arm(batch)
    assert set(batch["action"].tolist()) == {0, 1}
    first = Arm().reset()[0]
    assert trainer.predict(first, action_masks=[0, 0, 1])[0] == 3
    if env is None:
        assert evaluated(capsys, trainer.path, "--env", f"{__name__}:Arm")["mean_return"] == 4


def write_csv(header, row):
    lines = [f"{header},reward,terminated,truncated"] + [f"{row(i)},1,{int(i % 4 == 3)},0" for i in range(16)]
    with open("steps.csv", "w") as file:
        file.write("\n".join(lines))
    return "steps.csv"


def test_numbered_columns_make_the_vectors_of_a_dict():
    class Two(Counting):
        observation_space = spaces.Dict(goal=spaces.Box(0, 9, (2,)), x_0=spaces.Box(0, 9, ()))

    data = write_csv("obs.goal_1,obs.x_0,obs.goal_0,action", lambda i: f"2,7,1,{i % 2}")
    Two.look = lambda self: self.observation_space.sample()
    seen = batch_of(data, env=Two)[1]["observation"][0]
    assert (seen["goal"].tolist(), seen["x_0"].item()) == ([1, 2], 7)


@pytest.mark.parametrize(
    ("actions", "from_zero", "expected"),
    [([1, 3], None, {0, 2}), ([0, 2], None, {0, 2}), ([1, 2], None, {0, 1}), ([1, 2], True, {1, 2})],
)
def test_categories_have_the_envs_numbers_unless_they_cannot_or_a_setting_says_so(
    actions, from_zero, expected
):
    class Gears(Counting):
        action_space = spaces.Discrete(3, start=1)

    data = write_csv("obs_0,obs_1,action", lambda i: f"0,1,{actions[i % 2]}")
    assert set(batch_of(data, env=Gears, dataset_from_zero=from_zero)[1]["action"].tolist()) == expected


def test_a_mask_that_forbids_the_recorded_action_is_refused():
    data = write_csv("obs_0,obs_1,action,action_mask_0,action_mask_1", lambda i: f"0,1,{i % 2},1,0")
    with pytest.raises(RunError, match="step 1: the action mask forbids the action"):
        batch_of(data, env=Counting)


def test_bytes_are_scaled_for_an_env_whose_pictures_lie_between_0_and_1():
    class Camera(Counting):
        observation_space = spaces.Box(0, 1, (3, 8, 8))

        def look(self):
            return self.observation_space.sample()

    flags = {"rewards": np.ones(4), "terminals": np.arange(4) == 3, "timeouts": np.zeros(4, bool)}
    np.savez("a.npz", observations=np.full((4, 3, 8, 8), 51, np.uint8), actions=np.zeros(4, int), **flags)
    assert batch_of("a.npz", env=Camera)[1]["observation"].unique().tolist() == [pytest.approx(0.2)]


@pytest.mark.parametrize("algorithm", ["bc", "cql", "iql", "td3-bc", "decision-transformer"])
def test_training_export_and_estimates_need_no_env(algorithm, capsys):
    data = write_csv("obs_0,obs_1,action", lambda i: f"{i % 4},1,{[-0.5, 1.5][i % 2]}")
    trainer, _ = batch_of(data, algorithm)
    assert -0.5 <= Trainer.load(trainer.path).predict(np.zeros(2))[0] <= 1.5
    assert rl("eval", trainer.path) == 1
    assert "--env" in capsys.readouterr().err
    if algorithm == "bc":
        assert rl("export", trainer.path) == 0
        capsys.readouterr()
        assert rl("estimate", trainer.path, "--dataset", data, "--steps", 5, "--gamma", 1, "--json") == 0
        assert json.loads(capsys.readouterr().out)["data"] == 4


def test_a_run_is_exported_and_judged_after_its_simulator_is_gone(monkeypatch):
    run = train("ppo", env=f"{__name__}:Arm", quiet=True, **PPO).path
    assert rl("record", run, "--episodes", 4) == 0
    monkeypatch.delitem(globals(), "Arm")
    assert rl("export", run) == 0
    assert rl("estimate", run, "--dataset", run / "dataset.rlb", "--steps", 5) == 0
