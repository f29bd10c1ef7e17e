"""The batched env: what a subclass writes and what a caller uses."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_specs import Composite, Spec

from .attributes import assign
from .columns import Columns, copied, from_tensordict, to_tensordict
from .loop import Loop, Policy
from .recording import record
from .scanning import HostScanner, InPython, Scan, Scanner, Step
from .seeding import derive, env_seeds, restore
from .specs import EnvSpecs
from .transform import Transform

STATE_VERSION = 1


class Env:
    """A batch of `num_envs` environments. One that ends starts its next episode within the same step.

    A subclass passes its specs to this constructor and writes `_reset` and `_step`. Both get `rows`, the
    ascending numbers of the envs to act on, and return a dict of new arrays with `len(rows)` rows.
    Randomness comes from `self.generator`. See `TensorEnv` for dynamics that are a function of tensors.
    """

    numpy = False
    """Whether `_reset` and `_step` take and return NumPy arrays instead of tensors on `device`."""
    simulator: Any = None
    """The batched object that an adapter wraps, which `call` and `close` go to."""
    restorable = False
    """Whether `state_dict` holds the simulator's state. If not, loading starts new episodes."""
    groups: Mapping[str, Sequence[str]] = {}
    """For a simultaneous multi-agent env, the names of each group's agents in the order of their rows."""
    _scanner: Scanner | None = None
    _tracker: Any = None

    def __init__(self, specs: EnvSpecs, *, num_envs: int = 1, device: torch.device | str = "cpu") -> None:
        if num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, but is {num_envs}.")
        self.num_envs = num_envs
        self.device = torch.empty(0, device=device).device
        self.simulator_specs = self.specs = specs.to(self.device)
        self.transforms: list[Transform] = []
        self._inner_specs: list[EnvSpecs] = []
        """The specs inside each transform."""
        self.training = True
        self.closed = False
        seed = secrets.randbits(63)
        self.generator = torch.Generator(self.device).manual_seed(seed)
        self._loop = Loop(self, seed)

    # What a subclass writes.

    def _reset(self, rows: Any) -> Columns:
        """Starts new episodes and returns the entries of the state spec."""
        raise NotImplementedError

    def _step(self, action: Any, rows: Any) -> Columns:
        """Returns the entries of the state and outcome specs, `reward`, `terminated` and `truncated`."""
        raise NotImplementedError

    def _masked_reset(self) -> Callable[[Tensor], Columns] | None:
        """A `_reset` that takes a flag for each env and returns all their states, if that is faster."""
        return None

    def _seed(self, seeds: list[int]) -> None:
        """Takes one seed per env for the full reset that follows. Only for generators of its own."""

    def _save(self) -> Any:
        """The simulator's state as tensors and JSON values, if `restorable`."""
        raise NotImplementedError

    def _load(self, saved: Any) -> None:
        """Puts the simulator back into a state that `_save` gave."""
        raise NotImplementedError

    def _call(self, name: str, args: tuple, kwargs: dict, rows: list[int]) -> list:
        target = getattr(self if self.simulator is None else self.simulator, name)
        return [invoke(target, args, kwargs)] * len(rows)

    def _set(self, name: str, value: Any, rows: list[int]) -> None:
        if len(set(rows)) < self.num_envs:
            raise ValueError(
                f"All envs of a {type(self).__name__} share {name}, so it cannot be set for some."
            )
        assign(self if self.simulator is None else self.simulator, name, value)

    def _infos(self, rows: list[int]) -> list[Mapping] | None:
        """The info dict of each env's latest step, or None if the simulator has no such thing."""
        return None

    def _render(self, rows: list[int]) -> Sequence[Any]:
        """A uint8 image `[height, width, 3]` for each of the envs `rows`."""
        raise NotImplementedError(f"{type(self).__name__} does not render.")

    def _detach(self) -> None:
        """Cuts the simulator's state off from the autograd graph."""

    def _close(self) -> None:
        """Releases the simulator."""
        if hasattr(self.simulator, "close"):
            self.simulator.close()

    # What a caller uses.

    @property
    def state_spec(self) -> Composite:
        """The spec of one env's state: its observation, and entries such as `action_mask`."""
        return self.specs.state

    @property
    def observation_spec(self) -> Spec:
        """The spec of one env's observation, after the transforms."""
        return self.specs.state["observation"]

    @property
    def action_spec(self) -> Spec:
        """The spec of one env's action, as the outermost transform takes it."""
        return self.specs.action

    @property
    def reward_spec(self) -> Spec:
        """The spec of one env's reward, after the transforms."""
        return self.specs.reward

    def append(self, *transforms: Transform) -> Self:
        """Adds transforms outside the present ones. Episodes under way are dropped."""
        for transform in transforms:
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected an instance of Transform, but got {transform!r}.")
            specs = transform.transform_specs(self.specs).to(self.device)
            self.transforms.append(transform.to(self.device))
            self._inner_specs.append(self.specs)
            self.specs = specs
            self._loop = Loop(self, self._loop.seed)
        return self

    def remove_transforms(self) -> list[Transform]:
        """Takes all transforms off, and returns them in order. Episodes under way are dropped."""
        removed, self.transforms, self._inner_specs = self.transforms, [], []
        self.specs = self.simulator_specs
        self._loop = Loop(self, self._loop.seed)
        return removed

    def train(self, mode: bool = True) -> Self:
        """Whether transforms may learn from what they see. Evaluation turns it off."""
        self.training = mode
        return self

    def eval(self) -> Self:
        """Switches to evaluation mode, as `train(False)` does, and returns the env."""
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
        parts = enumerate(self.transforms)
        return {f"{i}.{name}": value for i, part in parts for name, value in part.statistics().items()}

    def seed(self, seed: int) -> Self:
        """Seeds the simulator, the transforms and the random actions. Episodes under way are dropped."""
        self._require_open()
        self._seed(env_seeds(seed, self.num_envs))
        self.generator.manual_seed(derive(int(seed), 0))
        self._loop = Loop(self, int(seed))
        return self

    def reset(self, seed: int | None = None) -> TensorDict:
        """Starts a new episode in every env and returns the state `[env]`."""
        self._require_open()
        if seed is not None:
            self.seed(seed)
        return to_tensordict(self._loop.restart(), (self.num_envs,))

    def step(self, state: TensorDictBase) -> tuple[TensorDict, TensorDict]:
        """Takes `state["action"]`. Returns the transition and the state to act on next, both `[env]`."""
        self._require_open()
        loop = self._settled_loop()
        if loop.state is None:
            raise RuntimeError("Call reset() before step().")
        transition = loop.advance(loop.checked(from_tensordict(state)))
        return to_tensordict(transition, (self.num_envs,)), to_tensordict(loop.state, (self.num_envs,))

    def rollout(self, steps: int, policy: Policy | None = None, *, grad: bool = False) -> TensorDict:
        """Takes `steps` steps from where the env is and returns them as `[env, time]`.

        Without a policy, actions are uniform over the legal ones. With `grad`, the result is
        differentiable as far as the policy and the simulator are, back to the start of this call.
        """
        self._require_open()
        if steps < 1:
            raise ValueError(f"steps must be at least 1, but is {steps}.")
        if self._scanner is not None and policy is not None and not grad and not self.transforms:
            return self._scanner.rollout(steps, policy)
        with torch.set_grad_enabled(grad):
            columns = record(self._settled_loop().transitions(steps, policy), steps)
        if grad:
            self._loop.detach()
            self._detach()
        return to_tensordict(columns, (self.num_envs, steps))

    def scan_with(self, compile: Callable[[Step], Scan], in_python: InPython) -> None:
        """Lets `rollout` hand one step of its policy and this env to `compile`, once for each policy.

        A step takes a dict of tensors, the carry, and returns the next carry and a transition. What `compile`
        returns takes a carry and a number of steps, and returns the last carry and the `[env, time]` columns.
        A simulator that is not torch is stepped by `in_python(function, tensors)`, which must come down to
        `function(tensors)`. An env with transforms, or a `TensorEnv` that is not `capturable`, is left out.
        """
        self._scanner = None if self.transforms else self._scanner_for(compile, in_python)

    def _scanner_for(self, compile: Callable[[Step], Scan], in_python: InPython) -> Scanner | None:
        return HostScanner(self, compile, in_python) if HostScanner.serves(self) else None

    def _settled_loop(self) -> Loop:
        if self._scanner is not None:
            self._scanner.settle()
        return self._loop

    def call(self, name: str, /, *args: Any, rows: Sequence[int] | None = None, **kwargs: Any) -> list:
        """Calls a method of each simulator (or of those in `rows`), or reads an attribute of that name."""
        return self._call(name, args, kwargs, self._selection(rows))

    def set(self, name: str, value: Any, rows: Sequence[int] | None = None) -> None:
        """Sets an attribute that each simulator (or each in `rows`) has, also under wrappers."""
        self._set(name, value, self._selection(rows))
        if self._scanner is not None:
            self._scanner.attribute_set(name, value)

    def render(self, rows: Sequence[int] | None = None) -> Tensor:
        """A picture of each env (or of those in `rows`), as uint8 `[env, height, width, 3]`."""
        frames = self._render(self._selection(rows))
        if not all(isinstance(frame, np.ndarray) for frame in frames):
            raise ValueError('To render, make the env with render_mode="rgb_array".')
        return torch.from_numpy(np.stack(frames))

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of tensors and JSON values from which `load_state_dict` goes on."""
        loop, episodes = self._settled_loop(), None
        if self.restorable and loop.state is not None:
            generator = self.generator.get_state()
            episodes = {"simulator": self._save(), "generator": generator, "loop": loop.state_dict()}
        return {
            "version": STATE_VERSION,
            "made": self._made(),
            "seed": loop.seed,
            "steps": loop.steps,
            "transforms": [copied(dict(transform.state_dict())) for transform in self.transforms],
            "episodes": episodes,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Goes on from a snapshot of an env that was made with the same arguments."""
        self._require_open()
        if saved.get("version") != STATE_VERSION:
            raise ValueError(f"The saved state has version {saved.get('version')}, not {STATE_VERSION}.")
        if saved["made"] != self._made():
            raise ValueError(f"The state was saved by an env with {saved['made']}, not {self._made()}.")
        if (episodes := saved["episodes"]) is None:
            # A seed that depends on the progress made, so that a resumed run does not replay its start.
            self.seed(derive(saved["seed"], saved["steps"], 0) if saved["steps"] else saved["seed"])
        else:
            loop = Loop(self, saved["seed"])
            loop.steps = saved["steps"]
            loop.load_state_dict(episodes["loop"])
            self._load(episodes["simulator"])
            restore(self.generator, episodes["generator"])
            self._loop = loop
        for transform, state in zip(self.transforms, saved["transforms"], strict=True):
            transform.load_state_dict(state)

    def _made(self) -> dict[str, int]:
        """What a saved state must agree on."""
        return {"num_envs": self.num_envs, "transforms": len(self.transforms)}

    def close(self) -> None:
        """Releases simulators, threads and processes. Closing twice is harmless."""
        if not self.closed:
            self.closed = True
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _selection(self, rows: Sequence[int] | None) -> list[int]:
        self._require_open()
        self._settled_loop()
        chosen = list(range(self.num_envs)) if rows is None else [int(row) for row in rows]
        if not all(0 <= row < self.num_envs for row in chosen):
            raise IndexError(f"rows must lie between 0 and {self.num_envs - 1}, but are {chosen}.")
        return chosen

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This env is closed.")


def invoke(target: Any, args: tuple, kwargs: dict) -> Any:
    """What `Env.call` does with an attribute."""
    return target(*args, **kwargs) if callable(target) else target
