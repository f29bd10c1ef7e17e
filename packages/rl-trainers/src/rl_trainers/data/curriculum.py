"""The stages of a run: which one it is in, and when it moves on."""

import operator
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from ..config.shaping import Stage, bound

EPISODES = 50
"""How many of a stage's last episodes are judged, unless it says otherwise or there are many envs."""
OWN_MEASURES = ("steps", "return", "length")
_COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def conditions(stage: Stage) -> dict[str, tuple[str, float]]:
    """A measure may be named as its column in metrics.csv is."""
    return {name.removeprefix("episode/"): bound(value) for name, value in stage.get("until", {}).items()}


def judged_measures(stages: Sequence[Stage]) -> dict[str, str]:
    """The entries of `info` that the conditions name, as `track` would."""
    return {name: "last" for stage in stages for name in conditions(stage) if name not in OWN_MEASURES}


class Curriculum:
    def __init__(self, stages: Sequence[Stage], num_envs: int) -> None:
        self._stages, self._num_envs = stages or [{}], num_envs
        self.begin(0, 0)

    def begin(self, stage: int, steps: int) -> None:
        self.stage, self._since = stage, steps
        self._conditions = conditions(self._stages[stage])
        # The first episodes to end are the short ones, so each env has to end several.
        window = self._stages[stage].get("episodes", max(EPISODES, 2 * self._num_envs))
        self._recent = {name: deque[float](maxlen=window) for name in self._conditions if name != "steps"}

    def add(self, finished: Sequence[tuple[float, int]], tracked: Mapping[str, list[float]]) -> None:
        own: dict[str, Any] = {
            "return": [total for total, _ in finished],
            "length": [length for _, length in finished],
        }
        for name, recent in self._recent.items():
            recent.extend(own[name] if name in own else tracked.get(name, ()))

    def is_passed(self, steps: int) -> bool:
        """Whether all of the stage's conditions hold, or its steps are used up."""
        if self.stage == len(self._stages) - 1:
            return False
        taken = steps - self._since
        if taken >= self._stages[self.stage].get("max_steps", taken + 1):
            return True
        if not self._conditions or any(len(recent) != recent.maxlen for recent in self._recent.values()):
            return False
        found = {name: statistics.fmean(recent) for name, recent in self._recent.items()} | {"steps": taken}
        return all(_COMPARE[sign](found[name], number) for name, (sign, number) in self._conditions.items())

    def state_dict(self) -> dict[str, Any]:
        recent = {name: list(values) for name, values in self._recent.items()}
        return {"stage": self.stage, "since": self._since, "recent": recent}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """The stages may have been edited since. The run keeps its number, as far as there are that many."""
        self.begin(min(saved["stage"], len(self._stages) - 1), saved["since"])
        for name, recent in self._recent.items():
            recent.extend(saved["recent"].get(name, ()))
