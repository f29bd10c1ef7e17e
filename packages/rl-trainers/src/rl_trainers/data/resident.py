"""Replay for a run whose env and learner share a GPU."""

from pathlib import Path
from typing import Any

from rl_buffers import DeviceBuffer

from .replay import Replay


class ResidentReplay(Replay):
    """Samples on the GPU. The buffer on the host gets the new rows at each checkpoint.

    So a checkpoint is that of any other run, and may go on with other devices.
    """

    _resident: DeviceBuffer | None = None

    @staticmethod
    def serves(agent: Any) -> bool:
        """Slices, hindsight goals and shared frames need the index of a `ReplayBuffer`."""
        config = agent.config
        together = config.device == config._env_on == config._buffer_on != "cpu" and not config.workers
        return together and config.memory == "none" and not config.hindsight and agent.task.frames == 1

    def _rows_device(self) -> str:
        return "cpu"

    @property
    def _replay(self) -> DeviceBuffer:
        # Made at the first step, since loading a checkpoint replaces the buffer.
        if self._resident is None:
            self._resident = DeviceBuffer(self._buffer)
        return self._resident

    def save(self, folder: Path) -> None:
        if self._resident is not None:
            self._resident.flush()
        super().save(folder)
