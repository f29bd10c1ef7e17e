"""Rollouts cut at episode borders."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from .wire import from_tree, to_tree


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
    """Joins the pieces of episodes across rollouts, and hands out those that have ended."""

    def __init__(self) -> None:
        self.open: defaultdict[int, list[TensorDictBase]] = defaultdict(list)
        self.ended: list[TensorDictBase] = []
        self.ended_frames = 0

    def add(self, rollout: TensorDictBase) -> None:
        ids, fresh = rollout["env_id"][:, 0].tolist(), rollout["is_init"][:, 0].tolist()
        borders: defaultdict[int, list[int]] = defaultdict(list)
        for row, time in rollout["next", "done"].nonzero().tolist():
            borders[row].append(time + 1)
        for row, steps in enumerate(rollout.unbind(0)):
            pieces, start = self.open[ids[row]], 0
            if pieces and fresh[row]:  # The env was restarted in the middle of an episode.
                self._end(pieces)
            for stop in borders[row]:
                pieces.append(steps[start:stop])
                self._end(pieces)
                start = stop
            if start < len(steps):
                pieces.append(steps[start:] if start else steps)

    def _end(self, pieces: list[TensorDictBase]) -> None:
        episode = TensorDict.cat(pieces)
        pieces.clear()
        time = torch.arange(len(episode), device=episode["is_init"].device)
        truncate(episode, time == len(episode) - 1)
        self.ended.append(episode)
        self.ended_frames += len(episode)

    def take(self) -> TensorDictBase:
        """The ended episodes, as padded `[episode, longest]`."""
        ended, self.ended, self.ended_frames = self.ended, [], 0
        return split_episodes(TensorDict.cat(ended))

    def state_dict(self) -> dict[str, Any]:
        return {
            "open": {
                str(env_id): to_tree(TensorDict.cat(pieces)) for env_id, pieces in self.open.items() if pieces
            },
            "ended": [to_tree(episode) for episode in self.ended],
        }

    def load_state_dict(self, saved: Mapping[str, Any], device: torch.device) -> None:
        self.open.clear()
        self.open.update(
            {int(env_id): [from_tree(tree).to(device)] for env_id, tree in saved["open"].items()}
        )
        self.ended = [from_tree(tree).to(device) for tree in saved["ended"]]
        self.ended_frames = sum(map(len, self.ended))
