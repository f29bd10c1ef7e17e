"""The batched env: its interface, same-step reset and the rollout loop."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_specs import Composite, Spec

from .columns import (
    Columns,
    from_tensordict,
    map_leaves,
    put,
    to_array,
    to_device,
    to_tensor,
    to_tensordict,
)
from .recording import record
from .seeding import RandomActions, derive, env_seeds
from .specs import EnvSpecs, require_layout, shapes
from .transform import Inner, Transform

Policy = Callable[[TensorDict], TensorDictBase]
STATE_VERSION = 1


class Env:
    """A batch of `num_envs` environments. One that ends starts its next episode within the same step.

    A subclass passes its specs to this constructor and writes `_reset` and `_step`. Both get `rows`, the
    ascending numbers of the envs to act on, and return a dict of new arrays with `len(rows)` rows.
    Randomness comes from `self.generator`. See `TensorEnv` for dynamics that are a function of tensors.
    """

    numpy = False
    """Whether `_reset` and `_step` take and return NumPy arrays instead of tensors on `device`."""
    restorable = False
    """Whether `state_dict` holds the simulator's state. If not, loading starts new episodes."""
    groups: Mapping[str, Sequence[str]] = {}
    """For a simultaneous multi-agent env, the names of each group's agents in the order of their rows."""

    def __init__(self, specs: EnvSpecs, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, but is {num_envs}.")
        self.num_envs = num_envs
        self.device = torch.empty(0, device=device).device
        self.simulator_specs = self.specs = specs.to(self.device)
        self.transforms = nn.ModuleList()
        self.training = True
        self.generator = torch.Generator(self.device)
        self.closed = False
        self._inners: list[Inner] = []
        self._chain_reset, self._chain_step = self._source_reset, self._source_step
        self._state: Columns | None = None
        self._steps = 0
        self._root_seed = secrets.randbits(63)
        self.generator.manual_seed(self._root_seed)
        self._prepare()

    # What a subclass writes.

    def _reset(self, rows: Any) -> Columns:
        """Starts new episodes and returns the entries of the state spec."""
        raise NotImplementedError

    def _step(self, action: Any, rows: Any) -> Columns:
        """Returns the entries of the state and outcome specs, `reward`, `terminated` and `truncated`."""
        raise NotImplementedError

    def _seed(self, seeds: list[int]) -> None:
        """Takes one seed per env for the full reset that follows. Only for generators of its own."""

    def _save(self) -> Any:
        """The simulator's state as tensors and JSON values, if `restorable`."""
        raise NotImplementedError

    def _load(self, saved: Any) -> None:
        raise NotImplementedError

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        target = getattr(self, name)
        return [target(*args, **kwargs) if callable(target) else target] * len(rows)

    def _render(self, rows: list[int]) -> Sequence[Any]:
        raise NotImplementedError(f"{type(self).__name__} does not render.")

    def _detach(self) -> None:
        """Cuts the simulator's state off from the autograd graph."""

    def _close(self) -> None:
        """Releases the simulator."""

    # What a caller uses.

    @property
    def state_spec(self) -> Composite:
        return self.specs.state

    @property
    def observation_spec(self) -> Spec:
        return self.specs.state["observation"]

    @property
    def action_spec(self) -> Spec:
        return self.specs.action

    @property
    def reward_spec(self) -> Spec:
        return self.specs.reward

    def append(self, *transforms: Transform) -> Self:
        """Adds transforms outside the present ones. Episodes under way are dropped."""
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected an instance of Transform, but got {transform!r}.")
            inner = Inner(self, self.specs, self._chain_reset, self._chain_step)
            self.specs = transform.transform_specs(self.specs).to(self.device)
            self.transforms.append(transform.to(self.device))
            self._inners.append(inner)
            self._chain_reset = partial(transform.reset, inner)
            self._chain_step = partial(transform.step, inner)
            self._prepare()
        return self

    def train(self, mode: bool = True) -> Self:
        """Whether transforms may learn from what they see. Evaluation turns it off."""
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def statistics(self) -> dict[str, Tensor]:
        """Copies of what the transforms learned, such as a normaliser's sums. Save it with the policy."""
        return {name: value.clone() for name, value in self._statistics().items()}

    def load_statistics(self, statistics: Mapping[str, Tensor]) -> None:
        """Takes the `statistics` of an env with the same transforms and any `num_envs`."""
        own = self._statistics()
        found, expected = ({k: list(v.shape) for k, v in each.items()} for each in (statistics, own))
        if found != expected:
            raise ValueError(f"The statistics are {found}, but this env's transforms keep {expected}.")
        for name, value in own.items():
            value.copy_(statistics[name])

    def _statistics(self) -> dict[str, Tensor]:
        parts = enumerate(cast(Iterable[Transform], self.transforms))
        return {f"{i}.{name}": value for i, part in parts for name, value in part.statistics().items()}

    def seed(self, seed: int) -> Self:
        """Seeds the simulator, the transforms and the random actions. Episodes under way are dropped."""
        self._seed(env_seeds(seed, self.num_envs))
        self._root_seed, self._steps = int(seed), 0
        self.generator.manual_seed(derive(self._root_seed, 0))
        self._prepare()
        return self

    def reset(self, seed: int | None = None) -> TensorDict:
        """Starts a new episode in every env and returns the state `[env]`."""
        if seed is not None:
            self.seed(seed)
        return to_tensordict(self._restart(), (self.num_envs,))

    def step(self, state: TensorDictBase) -> tuple[TensorDict, TensorDict]:
        """Takes `state["action"]`. Returns the transition and the state to act on next, both `[env]`."""
        self._require_open()
        if self._state is None:
            raise RuntimeError("Call reset() before step().")
        transition = self._advance(self._checked(from_tensordict(state)))
        return to_tensordict(transition, (self.num_envs,)), to_tensordict(self._state, (self.num_envs,))

    def rollout(self, steps: int, policy: Policy | None = None, *, grad: bool = False) -> TensorDict:
        """Takes `steps` steps from where the env is and returns them as `[env, time]`.

        Without a policy, actions are uniform over the legal ones. With `grad`, the result is
        differentiable as far as the policy and the simulator are, back to the start of this call.
        """
        self._require_open()
        if steps < 1:
            raise ValueError(f"steps must be at least 1, but is {steps}.")
        with torch.set_grad_enabled(grad):
            columns = record(self._transitions(steps, policy), steps)
        if grad:
            self._state = map_leaves(_detached, self._state)
            for inner in self._inners:
                inner.memory = map_leaves(_detached, inner.memory)
            self._detach()
        return to_tensordict(columns, (self.num_envs, steps))

    def call(self, name: str, /, *args: Any, rows: Sequence[int] | None = None, **kwargs: Any) -> list:
        """Calls a method of each simulator (or of those in `rows`), or reads an attribute of that name."""
        return self._call(name, args, kwargs, self._selection(rows))

    def render(self, rows: Sequence[int] | None = None) -> Tensor:
        """A picture of each env (or of those in `rows`), as uint8 `[env, height, width, 3]`."""
        return torch.from_numpy(np.stack(self._render(self._selection(rows))))

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of tensors and JSON values from which `load_state_dict` goes on."""
        running = self.restorable and self._state is not None
        snapshot = {
            "generator": self.generator.get_state(),
            "random_actions": self._random.state_dict(),
            "transforms": dict(self.transforms.state_dict()),
            "state": self._state if running else None,
            "memory": {str(i): inner.memory for i, inner in enumerate(self._inners)} if running else None,
        }
        return {
            "version": STATE_VERSION,
            "num_envs": self.num_envs,
            "seed": self._root_seed,
            "steps": self._steps,
            "simulator": self._save() if running else None,
            **map_leaves(_copied, snapshot),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from a snapshot of an env that was made with the same arguments."""
        for key, value in (("version", STATE_VERSION), ("num_envs", self.num_envs)):
            if saved.get(key) != value:
                raise ValueError(f"The saved state has {key} {saved.get(key)}, but this env has {value}.")
        if saved["state"] is not None:
            state = {key: value for key, value in saved["state"].items() if key in self._state_keys}
            require_layout(self.specs.state, state, self.num_envs, "The saved state")
        self.transforms.load_state_dict(saved["transforms"])
        if saved["state"] is None:
            # A seed that depends on the progress made, so that a resumed run does not replay its start.
            self.seed(derive(saved["seed"], saved["steps"], 0) if saved["steps"] else saved["seed"])
            return
        self._load(saved["simulator"])
        self._root_seed, self._steps = saved["seed"], saved["steps"]
        self.generator.set_state(saved["generator"].cpu())
        self._random.load_state_dict(saved["random_actions"])
        self._state = to_device(map_leaves(_copied, saved["state"]), self.device)
        for i, inner in enumerate(self._inners):
            inner.memory = to_device(map_leaves(_copied, saved["memory"][str(i)]), self.device)

    def close(self) -> None:
        """Releases simulators, threads and processes. Closing twice is harmless."""
        if not self.closed:
            self.closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    # The loop.

    def _prepare(self) -> None:
        """Decides all that the loop would otherwise ask at every step."""
        # With nothing between a host simulator and the caller, columns stay NumPy until they are handed out.
        self._host = self.numpy and not self._inners and self.device.type == "cpu"
        self._all = (
            np.arange(self.num_envs) if self._host else torch.arange(self.num_envs, device=self.device)
        )
        self._state_keys = tuple(self.specs.state.keys())
        self._action_shapes = shapes(self.specs.action, self.num_envs)
        seed = derive(self._root_seed, 1)
        self._random = RandomActions(self.specs.action, self.num_envs, seed, numpy=self._host)
        self._state = None
        self._step_checked = False

    def _source_reset(self, rows: Any) -> Columns:
        if self._host or not self.numpy:
            return self._reset(rows)
        return to_device(self._reset(to_array(rows)), self.device)

    def _source_step(self, inputs: Columns, rows: Any) -> Columns:
        if not self.numpy:
            return self._step(inputs["action"], rows)
        data = self._step(map_leaves(to_array, inputs["action"]), to_array(rows))
        return data if self._host else to_device(data, self.device)

    def _restart(self) -> Columns:
        self._require_open()
        for inner in self._inners:
            inner.memory = {}
        state = self._chain_reset(self._all)
        require_layout(self.specs.state, state, self.num_envs, "The result of a reset")
        self._state = {**state, "is_init": self._all >= 0}
        return self._state

    def _transitions(self, steps: int, policy: Policy | None) -> Iterator[Columns]:
        for _ in range(steps):
            state = self._state or self._restart()
            if policy is None:
                # Nothing renews what an earlier policy carried, so it is left behind.
                inputs = {key: state[key] for key in self._state_keys}
                inputs["is_init"] = state["is_init"]
                inputs["action"] = self._random.draw(state.get("action_mask"))
            else:
                output = from_tensordict(policy(to_tensordict(state, (self.num_envs,))))
                if type(output) is not dict:
                    raise TypeError(f"A policy must return a TensorDict, not a {type(output).__name__}.")
                # The env's own observation is recorded even if the policy replaced it, as under `next`.
                inputs = self._checked({**state, **output, "observation": state["observation"]})
            yield self._advance(inputs)

    def _checked(self, inputs: Columns) -> Columns:
        if "action" not in inputs:
            raise KeyError(f"No 'action' was written. The state holds {sorted(inputs)}.")
        found = map_leaves(lambda leaf: leaf.shape, inputs["action"])
        if found != self._action_shapes:
            found, expected = map_leaves(list, found), map_leaves(list, self._action_shapes)
            raise ValueError(f"'action' has shape {found}, but this env takes {expected}.")
        return inputs

    def _advance(self, inputs: Columns) -> Columns:
        """Steps all envs, resets those that ended, and returns the transition. Takes over `inputs`."""
        carried = inputs.pop("next", None) or {}
        data = self._chain_step(inputs, self._all)
        if not self._step_checked:
            require_layout(self.specs.step, data, self.num_envs, "The result of a step")
            self._step_checked = True
        self._steps += 1
        done = data["terminated"] | data["truncated"]
        state = {key: data[key] for key in self._state_keys}
        ended = done.nonzero()[0] if self._host else done.nonzero(as_tuple=True)[0]
        if ended.shape[0]:
            state = put(state, ended, self._chain_reset(ended))
        self._state = {**carried, **state, "is_init": done}
        inputs["next"] = {**carried, **data, "done": done}
        return inputs

    def _selection(self, rows: Sequence[int] | None) -> list[int]:
        self._require_open()
        chosen = list(range(self.num_envs)) if rows is None else [int(row) for row in rows]
        if not all(0 <= row < self.num_envs for row in chosen):
            raise IndexError(f"rows must lie between 0 and {self.num_envs - 1}, but are {chosen}.")
        return chosen

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This env is closed.")


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _copied(leaf: Any) -> Any:
    return to_tensor(leaf).detach().clone() if isinstance(leaf, Tensor | np.ndarray) else leaf
