"""The one-agent sources, with each rollout arranged by the team's layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensordict import TensorDict
from torch import nn

from ...data.episodes import EpisodeSum
from ...data.replay import Replay
from ...data.rollouts import Rollouts
from ...runs.state_file import load_state, save_state

_STATE = "team.safetensors"


class _Arranged(Rollouts):
    """If there are several sides, `reports` has their returns in the episodes of `finished`."""

    _may_defer = False

    def __init__(self, team: Any) -> None:
        super().__init__(team)
        self._layout, config = team.layout, team.config
        sides = self._layout.sides if len(self._layout.sides) > 1 else []
        self._side_sums = nn.ModuleList(EpisodeSum(config.num_envs) for _ in sides).to(config.device)

    def _count_episodes(self, rollout: TensorDict) -> None:
        super()._count_episodes(rollout)
        done, rewards = rollout.get(("next", "done")), self._layout.rewards(rollout["next", "agent_reward"])
        self.reports += [
            {f"{side}/return": value}
            for sums, (side, reward) in zip(self._side_sums, rewards.items(), strict=False)
            for value in sums(rollout, reward)[done].tolist()
        ]

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_state(
            {"layout": self._layout.state_dict(), "sums": self._side_sums.state_dict()}, folder / _STATE
        )

    def load(self, folder: Path) -> None:
        super().load(folder)
        state = load_state(folder / _STATE)
        if self._same_episodes:
            self._layout.load_state_dict(state["layout"])
        self._side_sums.load_state_dict(state["sums"])


class TeamRollouts(_Arranged):
    def _batches(self, rollout: TensorDict) -> Iterator[TensorDict]:
        yield self._layout.arrange(rollout)


class TeamReplay(_Arranged, Replay):
    def _store(self, rollout: TensorDict) -> None:
        steps = self._layout.arrange(rollout)
        if "mask" not in steps:
            self._buffer.extend(steps)
            return
        for column in steps.unbind(1):
            self._buffer.add(column.exclude("mask")[column.get("mask")])
