import json
import sys

import gymnasium
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image

import rl_trainers
from rl_trainers import RunError
from rl_trainers.cli import main

SMALL = {"num_envs": 2, "rollout_steps": 16, "epochs": 1, "hidden": [8], "steps": 64, "eval_episodes": 2}


class Brightening(gymnasium.Env):
    """Its picture, of odd sides, gets brighter by 40 at each of 5 steps."""

    observation_space, action_space = gymnasium.spaces.Box(0, 5, (1,)), gymnasium.spaces.Discrete(2)
    metadata = {"render_fps": 7}  # noqa: RUF012
    breaks = False

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.zeros(1), {}

    def step(self, action):
        self.time += 1
        return np.array([self.time]), float(torch.rand(())), False, self.time == 5, {}

    def render(self):
        if self.breaks and self.time == 2:
            raise RuntimeError("the screen is gone")
        return np.full((201, 203, 3), 40 * self.time, np.uint8) if self.render_mode else None


def train(out, env=f"{__name__}:Brightening", **settings):
    return rl_trainers.train("ppo", env=env, out=out, quiet=True, **SMALL | settings)


def read(path):
    reader = imageio_ffmpeg.read_frames(path)
    meta = next(reader)
    return [np.frombuffer(frame, np.uint8).reshape(*meta["size"][::-1], 3) for frame in reader], meta["fps"]


def test_each_evaluation_is_filmed_from_first_to_last_frame_and_the_run_is_the_same(tmp_path):
    filmed, plain = train(tmp_path / "a", eval_every=32, eval_video=True), train(tmp_path / "b")
    assert sorted(path.name for path in (filmed.path / "videos").iterdir()) == ["32.mp4", "64.mp4"]
    frames, fps = read(filmed.path / "videos" / "64.mp4")
    assert [frame[100, 100].mean() for frame in frames] == pytest.approx([0, 40, 80, 120, 160, 200], abs=3)
    assert fps == 7
    torch.testing.assert_close(filmed.algorithm.state_dict(), plain.algorithm.state_dict(), rtol=0, atol=0)


@pytest.mark.heavy
def test_eval_films_the_first_episode_that_it_reports(tmp_path, capsys):
    run, video = train(tmp_path / "run", env="CartPole-v1").path, tmp_path / "-a; b%d.mp4"
    assert main(["eval", str(run), "--video", str(video), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    frames, _ = read(video)
    assert result["video_return"] == result["returns"][0] == len(frames) - 1
    assert frames[0].shape == (400, 600, 3)


def test_a_small_native_env_is_enlarged_into_a_gif(tmp_path):
    run = train(tmp_path / "run", env="native/Catch").path
    assert main(["eval", str(run), "--video", str(tmp_path / "catch.GIF")]) == 0
    with Image.open(tmp_path / "catch.GIF") as gif:
        assert (gif.size, gif.n_frames) == ((204, 204), 6)
        assert (np.array(gif.convert("L")) > 200).sum() == 2 * 34**2


def test_a_failing_camera_does_not_stop_training(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(Brightening, "breaks", True)
    assert train(tmp_path / "run", eval_every=32, eval_video=True).steps == 64
    assert "No video of step 32: the screen is gone" in caplog.text
    assert list((tmp_path / "run" / "videos").iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "missing", "message"),
    [
        ({"env": "native/Pendulum-v1", "eval_every": 32}, None, "Cannot film native/Pendulum-v1"),
        ({}, None, "needs --eval-every"),
        ({"eval_every": 32}, "imageio_ffmpeg", "pip install imageio-ffmpeg"),
    ],
)
def test_what_cannot_be_filmed_is_said_before_training(tmp_path, monkeypatch, settings, missing, message):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(RunError, match=message):
        train(tmp_path / "run", eval_video=True, **settings)
    assert not (tmp_path / "run" / "config.yaml").exists()
