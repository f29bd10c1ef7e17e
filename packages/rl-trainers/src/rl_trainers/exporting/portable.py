"""A policy as a pure function of tensors, with the preprocessing that the run put before it."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env
from rl_envs.columns import Columns, from_tensordict, leaves, lookup, map_leaves, to_tensordict
from rl_envs.transforms import Grayscale, Resize

from ..algorithms.offline.history import SPENT
from ..errors import RunError

SCREENS = "screens"
"""Where a state holds the emulator's last two screens."""
_FRAMES = "atari_frames"


class Portable(nn.Module):
    """`forward(*inputs)` gives the action, and with memory the action and the next memory.

    All that is carried from step to step lies in one vector, which is zeros at the start of an episode.
    """

    def __init__(self, policy: nn.Module, env: Env, first: TensorDict, *, atari: bool) -> None:
        """`first` is a step that `policy` took in `env`."""
        super().__init__()
        self.policy, self._atari = policy, atari
        self._screen_steps = [step.observe for step in env.transforms if isinstance(step, Grayscale | Resize)]
        state = first.select(*env.state_spec, "is_init").exclude(SCREENS)
        self._keys = [key for key in env.state_spec if key != SCREENS and _is_read(policy, state, key)]
        self._observation_starts = {} if atari else _starts(env.observation_spec)
        self._action_starts = _starts(env.action_spec)
        carried = from_tensordict(policy(state.clone()).get("next", {}))
        if any(leaf.dtype != torch.float32 for _, leaf in leaves(carried)):
            raise RunError("Cannot export a policy that carries anything but float32 from step to step.")
        if atari:
            carried[_FRAMES] = {"earlier": state["observation"][:, 1:], "started": state["is_init"]}
        self._carried = map_leaves(lambda leaf: leaf.shape[1:], carried)
        self._sizes = [shape.numel() for _, shape in leaves(self._carried)]
        self.example = self.inputs(first, torch.zeros(len(first), sum(self._sizes)))
        self.example_output = self.outputs(self(*self.example.values()))

    def inputs(self, step: TensorDict, memory: Tensor) -> Columns:
        """The arguments of `forward`, by name, for a step of the run's env."""
        given = {key: from_tensordict(step[key]) for key in self._keys}
        observation = step[SCREENS] if self._atari else given["observation"]
        given["observation"] = _shifted(observation, self._observation_starts, 1)
        if SPENT in given:
            given["earned"] = -given.pop(SPENT)
        return map_leaves(torch.Tensor.contiguous, given | ({"memory": memory} if self._sizes else {}))

    def outputs(self, result: Any) -> Columns:
        """The result of `forward`, by name."""
        return {"action": result[0], "next_memory": result[1]} if self._sizes else {"action": result}

    def simulators_action(self, action: Any) -> Any:
        return _shifted(action, self._action_starts, 1)

    def forward(self, *arguments: Any) -> Any:
        state = dict(zip(self.example, arguments, strict=True))
        state["observation"] = _shifted(state["observation"], self._observation_starts, -1)
        some = next(leaves(state))[1]
        count = some.shape[0]
        if "earned" in state:
            state[SPENT] = -state.pop("earned")
        if self._sizes:
            parts = iter(state.pop("memory").split(self._sizes, 1))
            state |= map_leaves(lambda shape: next(parts).reshape(count, *shape), self._carried)
        carried: Columns = {}
        if self._atari:
            state["observation"], carried[_FRAMES] = self._stacked(state["observation"], state.pop(_FRAMES))
        state["is_init"] = torch.zeros(count, dtype=torch.bool)
        result = from_tensordict(self.policy(to_tensordict(state, (count,))))
        action = self.simulators_action(result["action"])
        if not self._sizes:
            return action
        carried |= result.get("next", {})
        kept = [lookup(carried, path).reshape(count, -1).float() for path, _ in leaves(self._carried)]
        return action, torch.cat(kept, 1)

    def _stacked(self, screens: Tensor, before: Columns) -> tuple[Tensor, Columns]:
        """The Atari preset: grey, the maximum of two screens, the resizing, and the stack of frames."""
        grey, resize = self._screen_steps[-2:]
        pair = [grey({"observation": screen})["observation"].float() for screen in screens.unbind(1)]
        frame = resize({"observation": torch.maximum(*pair).byte()})["observation"].float().unsqueeze(1)
        started = before["started"].reshape(-1, 1, 1, 1) > 0
        stack = torch.cat((torch.where(started, before["earlier"], frame), frame), 1)
        return stack.byte(), {"earlier": stack[:, 1:], "started": torch.ones_like(before["started"])}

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


def _is_read(policy: nn.Module, state: TensorDict, key: str) -> bool:
    """An env may show more than the policy needs, such as the global state that only critics see."""
    if key in ("observation", "action_mask"):
        return True
    try:
        policy(state.exclude(key).clone())
    except Exception:
        return True
    return False


def _starts(spec: Any) -> dict[tuple[str, ...], Tensor]:
    """Gymnasium's categories may start at any number, where ours start at 0."""
    found = {path: torch.as_tensor(getattr(leaf, "start", 0)).cpu() for path, leaf in leaves(spec)}
    return {path: start for path, start in found.items() if start.any()}


def _shifted(tree: Any, starts: dict[tuple[str, ...], Tensor], sign: int, path: tuple[str, ...] = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _shifted(value, starts, sign, (*path, key)) for key, value in tree.items()}
    return tree + sign * starts[path].to(tree.dtype) if path in starts else tree
