"""A policy as a pure function of tensors, with the preprocessing that the run put before it."""

from collections.abc import Iterable
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from rl_envs.columns import Columns, from_tensordict, leaves, lookup, map_leaves, to_tensordict

from ..algorithms.offline.history import SPENT
from ..errors import RunError
from ..networks.leaves import Path
from .preprocessing import Preprocessing, observed

_WINDOWS = "windows"
"""Where the frames that transforms keep lie among what is carried."""


class Portable(nn.Module):
    """`forward(*inputs)` gives the action, and with memory the action and the next memory.

    All that is carried from step to step lies in one vector, which is zeros at the start of an episode.
    """

    def __init__(self, policy: nn.Module, preprocessing: Preprocessing, first: Columns) -> None:
        """`first` is a batch of states before `preprocessing`."""
        super().__init__()
        self.policy, self.chain = policy, nn.ModuleList(preprocessing.included)
        specs, shifts = preprocessing.specs, preprocessing.at_simulator
        self._observation_starts = _starts(specs.state.get("observation"), "observation") if shifts else {}
        self._action_starts = _starts(specs.action, "action") if shifts else {}
        self._paths = [path for path, _ in leaves(first)]
        for path in self._paths:
            fewer = [other for other in self._paths if other != path]
            if path[0] != "action_mask" and self._suffice(fewer, first):
                self._paths = fewer
        action, carried = self._act(_only(self._paths, first), {})
        if any(leaf.dtype != torch.float32 for path, leaf in leaves(carried) if path[0] != _WINDOWS):
            raise RunError("Cannot export a policy that carries anything but float32 from step to step.")
        self._carried = map_leaves(lambda leaf: leaf.shape[1:], carried)
        self._sizes = [shape.numel() for _, shape in leaves(self._carried)]
        self.example = self.inputs(first, torch.zeros(_count(action), sum(self._sizes)))
        self.example_output = self.outputs(self(*self.example.values()))

    def _suffice(self, paths: list[Path], state: Columns) -> bool:
        """An env may show more than the policy needs, such as what only critics see."""
        try:
            self._act(_only(paths, state), {})
        except Exception:
            return False
        return True

    def inputs(self, state: Columns, memory: Tensor) -> Columns:
        """The arguments of `forward`, by name."""
        given = _shifted(_only(self._paths, state), self._observation_starts, 1)
        if SPENT in given:
            given["earned"] = -given.pop(SPENT)
        return map_leaves(torch.Tensor.contiguous, given | ({"memory": memory} if self._sizes else {}))

    def outputs(self, result: Any) -> Columns:
        """The result of `forward`, by name."""
        return {"action": result[0], "next_memory": result[1]} if self._sizes else {"action": result}

    def simulators_action(self, action: Any) -> Any:
        steps: Any = self.chain
        for step in reversed(steps):
            action = step.invert(action)
        return _shifted({"action": action}, self._action_starts, 1)["action"]

    def forward(self, *arguments: Any) -> Any:
        state = _shifted(dict(zip(self.example, arguments, strict=True)), self._observation_starts, -1)
        if "earned" in state:
            state[SPENT] = -state.pop("earned")
        if not self._sizes:
            return self.simulators_action(self._act(state, {})[0])
        count, parts = _count(state), iter(state.pop("memory").split(self._sizes, 1))
        action, carried = self._act(
            state, map_leaves(lambda shape: next(parts).reshape(count, *shape), self._carried)
        )
        kept = [lookup(carried, path).reshape(count, -1).float() for path, _ in leaves(self._carried)]
        return self.simulators_action(action), torch.cat(kept, 1)

    def _act(self, state: Columns, carried: Columns) -> tuple[Any, Columns]:
        """The policy's action, and what to carry to the next step."""
        count, chain = _count(state), cast(Any, self.chain)
        # The run's transforms never saw what a decision transformer has earned.
        spent = {key: state.pop(key) for key in [SPENT] if key in state}
        state, windows = observed(chain, state, carried.pop(_WINDOWS, None))
        state = state | spent | carried | {"is_init": torch.zeros(count, dtype=torch.bool)}
        result = from_tensordict(self.policy(to_tensordict(state, (count,))))
        return result["action"], result.get("next", {}) | ({_WINDOWS: windows} if windows else {})

    def describe(self) -> dict[str, Any]:
        return {
            side: {
                name: {"dtype": str(leaf.dtype).removeprefix("torch."), "shape": ["batch", *leaf.shape[1:]]}
                for name, leaf in flat(tree).items()
            }
            for side, tree in {"inputs": self.example, "outputs": self.example_output}.items()
        }


def flat(tree: Columns) -> dict[str, Tensor]:
    """Leaves under names such as `observation.position`."""
    return {".".join(path): leaf for path, leaf in leaves(tree)}


def _count(tree: Any) -> int:
    return next(leaves(tree))[1].shape[0]


def _only(paths: Iterable[Path], tree: Columns) -> Columns:
    kept: Columns = {}
    for path in paths:
        reduce(lambda node, key: node.setdefault(key, {}), path[:-1], kept)[path[-1]] = lookup(tree, path)
    return kept


def _starts(spec: Any, role: str) -> dict[Path, Tensor]:
    """Gymnasium's categories may start at any number, where ours start at 0."""
    found = {path: torch.as_tensor(getattr(leaf, "start", 0)).cpu() for path, leaf in leaves(spec, (role,))}
    return {path: start for path, start in found.items() if start.any()}


def _shifted(tree: Any, starts: dict[Path, Tensor], sign: int, path: Path = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _shifted(value, starts, sign, (*path, key)) for key, value in tree.items()}
    return (tree.long() + sign * starts[path]).to(tree.dtype) if path in starts else tree
