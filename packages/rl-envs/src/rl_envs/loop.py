"""The inner loop: policy, transforms, simulator, and the reset of the envs that ended."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from .columns import (
    Columns,
    copied,
    from_tensordict,
    map_leaves,
    put,
    to_array,
    to_arrays,
    to_device,
    to_tensor,
    to_tensordict,
)
from .seeding import RandomActions, derive
from .specs import EnvSpecs, require_layout
from .transform import Inner, Transform

Policy = Callable[[TensorDict], TensorDictBase]


class Steppable(Protocol):
    """What the loop needs of an `Env`."""

    num_envs: int
    numpy: bool
    device: torch.device
    specs: EnvSpecs
    transforms: list[Transform]
    _inner_specs: list[EnvSpecs]
    _tracker: Any

    def _reset(self, rows: Any) -> Columns: ...
    def _step(self, action: Any, rows: Any) -> Columns: ...
    def _masked_reset(self) -> Callable[[torch.Tensor], Columns] | None: ...


class Loop:
    """Holds an env's present state. All that a step would ask is decided here, when the loop is built.

    Seeding an env or adding a transform gives it a new loop.
    """

    def __init__(self, env: Steppable, seed: int) -> None:
        self.env, self.seed, self.steps = env, seed, 0
        self.state: Columns | None = None
        # With nothing between a host simulator and the caller, columns stay NumPy until they are handed out.
        self.host = env.numpy and not env.transforms and env.device.type == "cpu"
        self.rows: Any = (
            np.arange(env.num_envs) if self.host else torch.arange(env.num_envs, device=env.device)
        )
        self.random = RandomActions(env.specs.action, env.num_envs, derive(seed, 1), numpy=self.host)
        self.reset: Callable[[Any], Columns] = self._reset_host if env.numpy else env._reset
        self.step: Callable[[Columns, Any], Columns] = self._step_host if env.numpy else self._step_tensors
        self.inners: list[Inner] = []
        for transform, specs in zip(env.transforms, env._inner_specs, strict=True):
            self.inners.append(inner := Inner(env, specs, self.reset, self.step))
            self.reset, self.step = partial(transform.reset, inner), partial(transform.step, inner)
        # Transforms take row numbers, and finding those waits for a GPU.
        self._masked_reset = None if env.transforms else env._masked_reset()
        self._keys = tuple(env.specs.state)
        self._action_kind = map_leaves(_kind, from_tensordict(env.specs.action.zero((env.num_envs,))))
        self._step_checked = False

    def _reset_host(self, rows: Any) -> Columns:
        state = self.env._reset(to_array(rows))
        return state if self.host else to_device(state, self.env.device)

    def _step_host(self, inputs: Columns, rows: Any) -> Columns:
        env, action = self.env, inputs["action"]
        data = env._step(action if type(action) is np.ndarray else to_arrays(action), to_array(rows))
        if env._tracker is not None:
            env._tracker._stepped(rows)
        return data if self.host else to_device(data, env.device)

    def _step_tensors(self, inputs: Columns, rows: Any) -> Columns:
        data = self.env._step(inputs["action"], rows)
        if self.env._tracker is not None:
            self.env._tracker._stepped(rows)
        return data

    def restart(self) -> Columns:
        """Starts a new episode in every env."""
        for inner in self.inners:
            inner.memory = {}
        state = self.reset(self.rows)
        require_layout(self.env.specs.state, state, self.env.num_envs, "The result of a reset")
        if self.env._tracker is not None:
            self.env._tracker._restarted()
        self.state = {**state, "is_init": self.rows >= 0}
        return self.state

    def transitions(self, steps: int, policy: Policy | None) -> Iterator[Columns]:
        for _ in range(steps):
            state = self.state or self.restart()
            if policy is None:
                # Nothing renews what an earlier policy carried, so it is left behind.
                inputs = {key: state[key] for key in self._keys}
                inputs["is_init"] = state["is_init"]
                inputs["action"] = self.random.sample(state.get("action_mask"))
            else:
                inputs = self.decide(state, policy)
            yield self.advance(inputs)

    def decide(self, state: Columns, policy: Policy) -> Columns:
        """The state with all that the policy adds to it."""
        output = from_tensordict(policy(to_tensordict(state, (self.env.num_envs,))))
        if type(output) is not dict:
            raise TypeError(f"A policy must return a TensorDict, not a {type(output).__name__}.")
        # The env's own observation is recorded even if the policy replaced it, as under `next`.
        return self.checked({**state, **output, "observation": state["observation"]})

    def checked(self, inputs: Columns) -> Columns:
        """`inputs`, if its action has the right shape and is whole or floating as the spec is."""
        if "action" not in inputs:
            raise ValueError(f"No 'action' was written. The state holds {sorted(inputs)}.")
        found = map_leaves(_kind, inputs["action"])
        if found != self._action_kind:
            found, expected = map_leaves(_described, found), map_leaves(_described, self._action_kind)
            raise ValueError(f"'action' holds {found}, but this env takes {expected}.")
        return inputs

    def advance(self, inputs: Columns) -> Columns:
        """Steps all envs, resets those that ended, and turns `inputs` into the transition."""
        carried = inputs.pop("next", {})
        data = self.step(inputs, self.rows)
        if not self._step_checked:
            require_layout(self.env.specs.step, data, self.env.num_envs, "The result of a step")
            self._step_checked = True
        self.steps += 1
        done = data["terminated"] | data["truncated"]
        if self._masked_reset is not None:
            state = self._masked_reset(done)
        else:
            state = {key: data[key] for key in self._keys}
            ended = done.nonzero()[0] if self.host else done.nonzero(as_tuple=True)[0]
            if ended.shape[0]:
                if self.env._tracker is not None:
                    self.env._tracker._ended(ended)
                state = put(state, ended, self.reset(ended))
        self.state = {**carried, **state, "is_init": done}
        inputs["next"] = {**carried, **data, "done": done}
        return inputs

    def detach(self) -> None:
        """Cuts the state and the transforms' memory off from the autograd graph."""
        self.state = map_leaves(lambda leaf: to_tensor(leaf).detach(), self.state)
        for inner in self.inners:
            inner.memory = map_leaves(torch.Tensor.detach, inner.memory)

    def state_dict(self) -> Columns:
        memory = {str(i): inner.memory for i, inner in enumerate(self.inners)}
        return copied({"state": self.state, "memory": memory, "random_actions": self.random.state_dict()})

    def load_state_dict(self, saved: Columns) -> None:
        saved, env = copied(saved), self.env
        shown = {key: value for key, value in saved["state"].items() if key in self._keys}
        require_layout(env.specs.state, shown, env.num_envs, "The saved state")
        self.state = to_device(saved["state"], env.device)
        self.random.load_state_dict(saved["random_actions"])
        for i, inner in enumerate(self.inners):
            inner.memory = to_device(saved["memory"][str(i)], env.device)


def _kind(leaf: Any) -> tuple[torch.Size, bool]:
    leaf = to_tensor(leaf)
    return leaf.shape, leaf.is_floating_point()


def _described(kind: tuple[torch.Size, bool]) -> str:
    return f"{'floats' if kind[1] else 'integers'} {list(kind[0])}"
