"""Films an evaluation episode, in an env of its own."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rl_envs import Env, Inner, Transform
from rl_envs.columns import Columns

from ..algorithms.agent import Agent
from ..core.callback import Callback
from ..data.task import Task
from ..errors import RunError
from .extras import require
from .files import file_kind, replacing

if TYPE_CHECKING:
    from ..core.trainer import Trainer

SMALLEST_SIDE = 200
"""Smaller pictures are enlarged by a whole factor."""
_PALETTE = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1"
ENCODINGS: dict[str, dict[str, Any]] = {
    # H.264 takes only even sides.
    ".mp4": {"codec": "libx264", "output_params": ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-crf", "20"]},
    ".gif": {"codec": "gif", "pix_fmt_out": "pal8", "output_params": ["-vf", _PALETTE]},
}


class Studio:
    """Raises at once unless the run's env can be filmed."""

    def __init__(self, trainer: "Trainer") -> None:
        require("A video", "imageio-ffmpeg")
        if not isinstance(trainer.algorithm, Agent):
            raise RunError(f"{trainer.name} acts in no env, so there is nothing to film.")
        self._trainer = trainer
        # Copies that share the networks, so that the episode is played just as the algorithm evaluates.
        self._agent: Any = copy.copy(trainer.algorithm)
        with torch.random.fork_rng([]):
            self._task, self._fps = self._task_that_renders()

    def _task_that_renders(self) -> tuple[Task, float]:
        """Gymnasium and PettingZoo draw only if asked to when they are made; others take no such option."""
        task, errors = copy.copy(self._agent.task), []
        recipe = task.evaluation
        for extra in ({"render_mode": "rgb_array"}, {}):
            task.evaluation = dataclasses.replace(recipe, options=recipe.options | extra)
            try:
                with task.choosing(task.evaluation):
                    env = task.maker(1)()
            except RunError as error:
                errors.append(error)
                continue
            try:
                with env:
                    env.reset(0)
                    env.render()
                    return task, 15 if recipe.preprocess == "atari" else _frame_rate(env)
            except Exception as error:
                # A missing screen or graphics library shows as any kind of exception.
                hint = ". Without a screen, set MUJOCO_GL=egl or osmesa." * ("GL" in str(error))
                raise RunError(f"Cannot film {recipe.env}: {error}{hint}") from error
        raise errors[-1]

    def film(self, path: Path, seed: int | None = None) -> float:
        """Writes one episode to `path` and returns its return."""
        encoding = ENCODINGS[file_kind(path, ENCODINGS)]
        with replacing(path) as partial:
            with closing(_Camera(partial, self._fps, encoding, self._agent.config.eval_max_steps)) as camera:
                task: Any = copy.copy(self._task)
                self._agent.task = task
                maker = task.maker
                task.maker = lambda *arguments: camera.mounted(maker(*arguments))
                stand_in = copy.copy(self._trainer)
                stand_in.algorithm = self._agent
                (score,) = stand_in.evaluate(1, seed=seed)
            if not (partial.exists() and partial.stat().st_size):
                raise RunError(f"Cannot write {path}: the evaluation showed no step, or ffmpeg failed.")
        return score


def _frame_rate(env: Env) -> float:
    try:
        return float(env.call("metadata")[0]["render_fps"])
    except (AttributeError, KeyError, TypeError):
        return 30.0


class _Camera(Transform):
    """Streams an env's first episode to ffmpeg. A transform sees the last step before the env restarts."""

    def __init__(self, path: Path, fps: float, encoding: dict[str, Any], max_steps: int) -> None:
        super().__init__()
        self._path, self._fps, self._encoding = path, fps, encoding
        self._frames_left = max_steps + 1
        self._writer: Any = None

    def mounted(self, make: Callable[[], Env]) -> Callable[[], Env]:
        return lambda: make().append(self)

    def reset(self, inner: Inner, rows: Tensor) -> Columns:
        state = inner.reset(rows)
        self._shoot(inner.env)
        return state

    def step(self, inner: Inner, inputs: Columns, rows: Tensor) -> Columns:
        data = inner.step(inputs, rows)
        self._shoot(inner.env)
        if data["terminated"][0] or data["truncated"][0]:
            self._frames_left = 0
        return data

    def _shoot(self, env: Env) -> None:
        if not self._frames_left:
            return
        self._frames_left -= 1
        frame = env.render()[0]
        if (factor := -(-SMALLEST_SIDE // max(frame.shape[:2]))) > 1:
            frame = frame.repeat_interleave(factor, 0).repeat_interleave(factor, 1)
        if self._writer is None:
            from imageio_ffmpeg import write_frames

            options = {"fps": self._fps, "quality": None, "macro_block_size": 1, "ffmpeg_log_level": "error"}
            self._writer = write_frames(self._path, frame.shape[1::-1], **options, **self._encoding)
            next(self._writer)
        self._writer.send(frame.numpy().tobytes())

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


class Videos(Callback):
    """Writes RUN/videos/STEPS.mp4 after each evaluation."""

    def on_start(self, trainer: "Trainer") -> None:
        if not trainer.config.eval_every:
            raise RunError("eval_video films each evaluation, so it needs --eval-every.")
        self._studio = Studio(trainer)

    def on_log(self, trainer: "Trainer", row: Mapping[str, float]) -> None:
        if "eval_return" in row:
            try:
                self._studio.film(trainer.path / "videos" / f"{trainer.steps}.mp4")
            except Exception as error:
                logging.getLogger(__name__).warning("No video of step %d: %s", trainer.steps, error)
