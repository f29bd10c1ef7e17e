"""Rollouts cut at episode borders."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .wire import from_tree, to_tree


class EndlessEpisode(RuntimeError):
    """An episode did not end within the limit of a collector that waits for whole ones."""


def split_episodes(rollout: TensorDictBase) -> TensorDictBase:
    """Turns `[env, time]` or `[time]` into `[episode, longest]`, with `mask` true on the valid steps.

    Each row is one episode, or as much of it as the rollout holds. Padding repeats the last valid step.
    """
    if rollout.batch_dims not in (1, 2) or 0 in rollout.shape:
        raise ValueError(f"Expected a rollout of [env, time] or [time], but got {list(rollout.shape)}.")
    starts = rollout["is_init"].reshape(rollout.shape).clone()
    starts[..., 1:] |= rollout["next", "done"].reshape(rollout.shape)[..., :-1]
    starts[..., 0] = True
    steps, starts = rollout.reshape(-1), starts.flatten()
    if "mask" in steps:
        valid = steps["mask"].flatten()
        steps, starts = steps[valid], starts[valid]
    first = starts.nonzero()[:, 0]
    return _padded(steps, first.diff(append=first.new_tensor([len(starts)])))


def _padded(steps: TensorDictBase, lengths: Tensor) -> TensorDictBase:
    """Rows of the given lengths, from steps that lie end to end."""
    time = torch.arange(int(lengths.max()), device=lengths.device)
    first, lengths = (lengths.cumsum(0) - lengths)[:, None], lengths[:, None]
    return steps[first + torch.minimum(time, lengths - 1)].set("mask", time < lengths)


def truncate(steps: TensorDictBase, where: Tensor) -> None:
    """Ends the episodes that are still open at the chosen steps, in place."""
    done = steps["next", "done"]
    steps["next", "truncated"] = steps["next", "truncated"] | (where & ~done)
    steps["next", "done"] = done | where


class EpisodeGatherer:
    """Joins the pieces of episodes across rollouts, and hands out those that have ended.

    Each waiting step is labelled with its episode's number, so that data moves only once, in `take`.
    """

    def __init__(self) -> None:
        self._chunks: list[TensorDictBase] = []
        self._labels: list[int] = []
        self._lengths: list[int] = []
        self._open: dict[int, int] = {}
        self._ended: list[int] = []
        self.ended_frames = 0

    def add(self, rollout: TensorDictBase) -> None:
        ids, fresh = rollout["env_id"][:, 0].tolist(), rollout["is_init"][:, 0].tolist()
        for env_id, restarted, row in zip(ids, fresh, rollout["next", "done"].tolist(), strict=True):
            if restarted and env_id in self._open:
                self._end(env_id)
            for done in row:
                if env_id not in self._open:
                    self._open[env_id] = len(self._lengths)
                    self._lengths.append(0)
                self._labels.append(label := self._open[env_id])
                self._lengths[label] += 1
                if done:
                    self._end(env_id)
        self._chunks.append(rollout.reshape(-1))

    @property
    def longest_open(self) -> int:
        return max((self._lengths[label] for label in self._open.values()), default=0)

    def _end(self, env_id: int) -> None:
        self._ended.append(self._open.pop(env_id))
        self.ended_frames += self._lengths[self._ended[-1]]

    def take(self) -> TensorDictBase:
        """The ended episodes in the order they ended, as padded `[episode, longest]`."""
        steps, count = TensorDict.cat(self._chunks), len(self._ended)
        device = steps["is_init"].device
        # Numbered anew: the ended episodes first, then the open ones.
        ranked = [*self._ended, *self._open.values()]
        labels, order = torch.tensor(ranked).argsort()[self._labels].sort(stable=True)
        lengths = [self._lengths[label] for label in ranked]
        ended, waiting = order.to(device).tensor_split([self.ended_frames])
        self._chunks = [steps[waiting]] if len(waiting) else []
        self._labels, self._lengths = (labels[self.ended_frames :] - count).tolist(), lengths[count:]
        self._open = {env_id: label for label, env_id in enumerate(self._open)}
        self._ended, self.ended_frames = [], 0
        steps, sizes = steps[ended], torch.tensor(lengths[:count], device=device)
        truncate(steps, torch.zeros_like(ended, dtype=torch.bool).index_fill_(0, sizes.cumsum(0) - 1, True))
        return _padded(steps, sizes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": [to_tree(TensorDict.cat(self._chunks))] if self._chunks else [],
            "labels": torch.tensor(self._labels, dtype=torch.int64),
            "open": [list(pair) for pair in self._open.items()],
            "ended": list(self._ended),
        }

    def load_state_dict(self, saved: Mapping[str, Any], device: torch.device) -> None:
        self._chunks = [from_tree(tree).to(device) for tree in saved["steps"]]
        self._labels, self._lengths = saved["labels"].tolist(), saved["labels"].bincount().tolist()
        self._open, self._ended = dict(saved["open"]), list(saved["ended"])
        self.ended_frames = sum(self._lengths[label] for label in self._ended)
