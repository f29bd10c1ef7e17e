"""Opens a run's dataset, checks it against the env, and gives its batches the env's shapes and dtypes."""

import warnings
from dataclasses import dataclass, field
from typing import Annotated, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from rl_buffers import FrameStack, datasets
from rl_buffers.datasets import Dataset
from rl_specs import Bounded

from ..config.changes import Changeable
from ..config.paths import Absolute
from ..errors import RunError, explained
from ..networks.encoder import is_image
from ..networks.leaves import Path, category_counts, leaves

_KEPT = ["observation", "action", "action_mask", "is_init"]
_KEPT += ["index", "mask", "discount", "return_to_go", "episode_step"]
_KEPT_NEXT = ("observation", "action_mask", "reward", "terminated", "truncated", "done")


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    dataset: Changeable[Annotated[str, Absolute]]
    """A file or folder of recorded episodes, a URL, or minari:ID."""
    dataset_options: dict[str, Any] = field(default_factory=dict)
    """Options of its format, such as '{max_steps: 1000}' or '{columns: {action: torque}}'."""


def open_dataset(agent: Any, **options: Any) -> Dataset:
    """The dataset of `agent.config`. `options` are those of `ReplayBuffer`."""
    config = agent.config
    with explained():
        fit = _Fit(datasets.load(config.dataset, **config.dataset_options, seed=0), agent)
        options |= {"on_sample": fit, "frame_stack": fit.frame_stack, "seed": 0, "verify": False}
        return datasets.load(config.dataset, **config.dataset_options | options)


def reseed(dataset: Dataset) -> Dataset:
    """Draws follow the run's generator, which is saved with it."""
    dataset.seed(int(torch.randint(2**62, (), device="cpu")))
    return dataset


class _Fit:
    def __init__(self, dataset: Dataset, agent: Any) -> None:
        self._dataset, self._name, self._env = dataset, agent.config.dataset, agent.task.name
        self._reward_clip = agent.config.reward_clip
        self._casts: list[tuple[Path, Any]] = []
        self._clips: list[tuple[Path, Tensor, Tensor]] = []
        self.frame_stack: FrameStack | None = None
        example, state = dataset.sample(1)[0], agent.task.specs.state
        self._keys: list[Any] = [*_KEPT, *(("next", key) for key in _KEPT_NEXT)]
        for key in ("reward", "terminated"):
            self._require(example, ("next", key))
        for path, leaf in leaves(agent.task.action_spec, "action"):
            self._match(example, ("action", *path), leaf.to("cpu"))
        for role in ("observation", "action_mask"):
            if role == "observation" or (role in state and role in example):
                for path, leaf in leaves(state[role], role):
                    self._match(example, (role, *path), leaf.to("cpu"))
                    self._match(example, ("next", role, *path), leaf.to("cpu"))
            else:
                self._keys = [key for key in self._keys if key not in (role, ("next", role))]

    def _require(self, example: TensorDict, key: Path) -> Tensor:
        found = example.get(key[0], None)
        for name in key[1:]:
            found = found.get(name, None) if isinstance(found, TensorDict) else None
        if not isinstance(found, Tensor):
            held = ", ".join(sorted(_shown(key) for key in example.keys(True, True)))
            raise RunError(f"{self._env} needs {_shown(key)}, but {self._name} holds {held}.")
        return found

    def _match(self, example: TensorDict, key: Path, leaf: Any) -> None:
        found = self._require(example, key)
        if is_image(leaf) and found.shape == leaf.shape[1:] and "action" not in key:
            self.frame_stack = FrameStack(leaf.shape[0])
            found = found.expand(leaf.shape)
        flat = found.squeeze().ndim <= 1 and found.numel() == leaf.shape.numel()
        if not (flat or found.squeeze().shape == torch.empty(leaf.shape, device="meta").squeeze().shape):
            shapes = f"{list(found.shape)}, but {self._env} has {list(leaf.shape)}"
            raise RunError(f"{self._name} has {_shown(key)} of shape {shapes}.")
        if (found.shape, found.dtype) != (leaf.shape, leaf.dtype):
            self._casts.append((key, leaf))
        if category_counts(leaf) or (found.is_floating_point() and not leaf.dtype.is_floating_point):
            self._check_whole(key, leaf)
        elif key[0] == "action" and isinstance(leaf, Bounded):
            self._check_range(key, leaf)

    def _check_whole(self, key: Path, leaf: Any) -> None:
        values = self._dataset.column(key).reshape(-1, *leaf.shape)
        cast = values.to(leaf.dtype)
        bad = ((leaf.project(cast) != cast) | (cast != values)).reshape(len(values), -1).any(1)
        if bad.any():
            step = int(bad.nonzero()[0])
            found = f"{_shown(key)} is {values[step].tolist()!s:.80}"
            raise RunError(f"{self._name}, step {step}: {found}, but {self._env} has {leaf!s:.200}.")

    def _check_range(self, key: Path, leaf: Any) -> None:
        values = self._dataset.column(key).reshape(-1, *leaf.shape)
        excess = (values - values.clamp(leaf.low, leaf.high)).abs().max()
        if excess > 0:
            self._clips.append((key, leaf.low, leaf.high))
        if excess > 1e-3:
            found = f"{_shown(key)} up to {excess:.3g} outside the bounds of {self._env}"
            warnings.warn(f"{self._name} has {found}. It is clipped to them.", stacklevel=1)

    def __call__(self, batch: TensorDict) -> TensorDict:
        batch = batch.select(*self._keys, strict=False)
        for key, leaf in self._casts:
            batch.set(key, batch.get(key).reshape(batch.shape + leaf.shape).to(leaf.dtype))
        for key, low, high in self._clips:
            batch.get(key).clamp_(low, high)
        if self._reward_clip is not None:
            batch.get(("next", "reward")).clamp_(-self._reward_clip, self._reward_clip)
        return batch


def _shown(key: str | Path) -> str:
    return key if isinstance(key, str) else "/".join(key)
