"""Opens a run's dataset, so that its batches are like those of the env."""

from dataclasses import dataclass, field
from typing import Annotated, Any

import torch

from rl_buffers import datasets
from rl_buffers.datasets import Dataset

from ..config.changes import Changeable
from ..config.objects import OrObject
from ..config.paths import Absolute
from ..errors import explained
from .dataset_fit import Fit


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    dataset: Changeable[Annotated[str, Absolute]]
    """A file or folder of recorded episodes, a URL, minari:ID or d4rl:NAME."""
    dataset_options: dict[str, Any] = field(default_factory=dict)
    """Options of its format, such as '{max_steps: 1000}' or '{columns: {action: torque}}'."""
    dataset_from_zero: bool | None = None
    """Whether it counts categories from 0 where the env starts elsewhere. By default only .rlb files do."""

    @staticmethod
    def completed(saved: dict[str, Any]) -> dict[str, Any]:
        return {"dataset_from_zero": True} | saved


@dataclass(frozen=True, kw_only=True)
class RecordedSettings(DataSettings):
    env: Annotated[str | None, OrObject] = None
    """The env that the data is from, to evaluate in. Without one, the dataset tells the spaces."""

    @property
    def _collects(self) -> bool:
        return False


def open_dataset(agent: Any, **options: Any) -> Dataset:
    """The dataset of `agent.config`. `options` are those of `ReplayBuffer`."""
    config = agent.config
    with explained():
        fit = Fit(datasets.load(config.dataset, **config.dataset_options, seed=0), agent)
        options |= {"on_sample": fit, "frame_stack": fit.frame_stack, "seed": 0, "verify": False}
        return datasets.load(config.dataset, **config.dataset_options | options)


def reseed(dataset: Dataset) -> Dataset:
    """Draws follow the run's generator, which is saved with it."""
    dataset.seed(int(torch.randint(2**62, (), device="cpu")))
    return dataset
