"""All that the trainer knows of an algorithm and of where its data comes from."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Protocol

from tensordict import TensorDict
from torch import Tensor, nn

from ..capture.varying import counted
from ..config.base import Config as BaseConfig
from ..config.schedules import lr_factor
from ..errors import RunError
from ..optim import distributed
from ..optim.optimizer import Optimizer

Metrics = dict[str, Tensor]


class Source(Protocol):
    """A stream of batches that can stop and go on: fresh rollouts, replay, a dataset.

    One that samples a buffer may report in `sample_seconds` how long that took in the last `advance`.
    """

    finished: list[tuple[float, int]]
    """Return and length of each episode that ended in the last `advance`."""

    @property
    def steps(self) -> int:
        """Progress, in the unit of the `steps` setting."""

    def advance(self) -> Iterator[TensorDict]:
        """Takes some steps and yields the batches to learn from, if any."""

    def save(self, folder: Path) -> None:
        """Writes what is needed to go on into a checkpoint's `folder`."""

    def load(self, folder: Path) -> None:
        """Goes on from what `save` wrote into `folder`."""

    def close(self) -> None:
        """Releases its envs, workers and files."""


class Algorithm(nn.Module, ABC):
    """Networks and their update, built from a config alone.

    A subclass names its `Config` class, and writes `source`, `update`, `policy` and `evaluate`. For one that
    acts in an env, start from `extending.Agent`, which has the last two.
    """

    Config: ClassVar[type[BaseConfig]]
    capturable = False
    """Set it to True in a class of your own to have its torch code recorded and run natively."""
    _ranks_share_source: ClassVar[bool] = False
    """Whether all ranks take their share of one stream of batches, so that a run can go on with more."""
    _sharded = False
    """Whether each rank holds a part of the weights. All ranks then call `publish`."""

    def __init__(self, config: BaseConfig) -> None:
        super().__init__()
        self.config = config
        self._scales_lr = any(getattr(config, name, 0) for name in ("lr_warmup_steps", "lr_decay_steps"))
        if getattr(config, "lr_decay", None) == "cosine" and not vars(config)["lr_decay_steps"]:
            raise RunError("lr_decay is cosine, but over 0 steps. Set lr_decay_steps, usually to steps.")
        self._update_counter = [0]
        """In a list, which the parts of an algorithm can share."""
        self._fast_path: Any = None
        """The trainer's, while it runs."""
        self._changed: frozenset[str] = frozenset()
        """While a source loads a checkpoint: the settings that had other values when that was saved."""

    @property
    def updates(self) -> int:
        """Gradient steps so far, counted by the trainer."""
        return counted(self._update_counter)

    @updates.setter
    def updates(self, count: int) -> None:
        self._update_counter[0] = count

    @abstractmethod
    def source(self) -> Source:
        """Opens the data to learn from."""

    @abstractmethod
    def update(self, batch: TensorDict) -> Iterator[Metrics]:
        """Learns from one batch, yielding the scalar metrics of each gradient step."""

    @abstractmethod
    def policy(self) -> nn.Module:
        """A snapshot of what was learned, without exploration."""

    @abstractmethod
    def evaluate(self, episodes: int, seed: int) -> list[float]:
        """The return of each of `episodes` episodes. Changes nothing."""

    def phase(self) -> Hashable | None:
        """Whatever in Python, beside `updates` and the settings, decides what the next `update` does.

        Capture makes one recording for each phase, since a recording runs no Python.
        """
        return None

    def schedule(self, steps: int) -> None:
        """Sets all that depends on progress, never from the total: raising that changes no past step."""
        if self._scales_lr:
            factor = lr_factor(self.config, steps)
            for optimizer in self.optimizers.values():
                optimizer._scale_lr(factor)

    def publish(self, run: Path) -> None:
        """Writes what was learned into the run folder in another library's format, if it has one."""

    @property
    def data_seed(self) -> int:
        """The seed for a source: the run's, and another for each further rank."""
        return self.config.seed + distributed.rank() * 2**33

    def make_optimizer(self, parameters: Iterable[nn.Parameter], **overrides: Any) -> Optimizer:
        """An optimizer as the config describes it. Keep it in an attribute, and it is saved with the run."""
        config = self.config
        settings: dict[str, Any] = {
            "lr": config.lr,
            "max_grad_norm": config.max_grad_norm,
            "rule": config.optimizer,
            "options": config.optimizer_options,
            "accumulate": config.accumulate,
        }
        return Optimizer(parameters, **(settings | overrides))

    @cached_property
    def optimizers(self) -> dict[str, Optimizer]:
        """Every attribute of this module and its parts that is an `Optimizer`."""
        return {
            f"{path}.{name}".lstrip("."): value
            for path, module in self.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, Optimizer)
        }

    def snapshot(self) -> dict[str, Any]:
        """The weights, the optimizers' state and the count of updates, as a checkpoint stores them."""
        optimizers = {name: optimizer.state_dict() for name, optimizer in self.optimizers.items()}
        return {"weights": self.state_dict(), "optimizers": optimizers, "updates": self.updates}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Loads what `snapshot` gave."""
        self.load_state_dict(snapshot["weights"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(snapshot["optimizers"][name])
        self.updates = snapshot["updates"]
