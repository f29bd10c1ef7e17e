"""Rollouts as a scan: one step of policy and env is a function of tensors, which a compiler can take."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from .columns import Columns, from_tensordict, leaves, map_leaves, to_tensor, to_tensordict
from .loop import Policy

Step = Callable[[Columns], tuple[Columns, Columns]]
Scan = Callable[[Columns, int], tuple[Columns, Columns]]
InPython = Callable[[Callable[[list[Tensor]], None], list[Tensor]], None]


class Scanner:
    """The carry holds the loop's state under "state". A subclass writes the step, and may carry more."""

    def __init__(self, env: Any, compile: Callable[[Step], Scan]) -> None:
        self.env, self.step_spec = env, env.specs.step
        self._scan_for = cache(lambda policy: compile(partial(self.step, policy)))
        self._carry: Columns = {"state": None}
        self._columns: Columns = {}
        env.action_spec.rand(generator=torch.Generator(env.device))  # A spec prepares at its first draw.

    def step(self, policy: Policy, carry: Columns) -> tuple[Columns, Columns]:
        with torch.no_grad():
            inputs = self.env._loop.decide(carry["state"], policy)
            carried = inputs.pop("next", {})
            carry, outcome = self.advance(carry, inputs["action"])
        return carry | {"state": carried | carry["state"]}, inputs | {"next": carried | outcome}

    def advance(self, carry: Columns, action: Any) -> tuple[Columns, Columns]:
        """The next carry, and what a transition holds under "next"."""
        raise NotImplementedError

    def take(self) -> Columns:
        """What else the carry holds, from the env."""
        return {}

    def give_back(self, carry: Columns) -> None:
        """The inverse of `take`."""

    def attribute_set(self, name: str, value: Any) -> None:
        """Told of each `Env.set`."""

    def settle(self) -> None:
        """Brings the env up to date with the last rollout, before anything else reads or steps it."""
        if self.env._loop.state is self._carry["state"] is not None:
            self.give_back(self._carry)
        self._carry = {"state": None}

    def rollout(self, steps: int, policy: Policy) -> TensorDict:
        loop, carry = self.env._loop, self._carry
        if loop.state is None or loop.state is not carry["state"]:
            carry = {"state": map_leaves(to_tensor, loop.state or loop.restart()), **self.take()}
        taken = loop.steps
        self._carry, columns = self._scan_for(policy)(carry, steps)
        loop.state, loop.steps = self._carry["state"], taken + steps
        if columns is not self._columns:
            self._columns, self._rollout = columns, to_tensordict(columns, (self.env.num_envs, steps))
        return self._rollout


class HostScanner(Scanner):
    """For a simulator that takes and gives NumPy arrays. Of each step, it alone stays in Python."""

    def __init__(self, env: Any, compile: Callable[[Step], Scan], in_python: InPython) -> None:
        super().__init__(env, compile)
        outcome, state = (
            from_tensordict(spec.zero((env.num_envs,))) for spec in (self.step_spec, env.state_spec)
        )
        flag = outcome["terminated"]
        self._blank = {"outcome": outcome | {"done": flag}, "state": state | {"is_init": flag}}
        self._paths = [path for path, _ in leaves(self._blank)]
        self._in_python = in_python
        self._tensors: list[Tensor] = []

    @staticmethod
    def serves(env: Any) -> bool:
        specs = [leaf for spec in (env.specs.step, env.action_spec) for _, leaf in leaves(spec)]
        fixed = all(isinstance(leaf.dtype, torch.dtype) and -1 not in leaf.shape for leaf in specs)
        return env._loop.host and fixed

    def advance(self, carry: Columns, action: Any) -> tuple[Columns, Columns]:
        results = map_leaves(torch.empty_like, self._blank)
        tensors = [leaf for tree in (results, action) for _, leaf in leaves(tree)]
        self._in_python(partial(self._simulate, map_leaves(lambda _: None, action)), tensors)
        return {"state": results["state"]}, results["outcome"]

    def _simulate(self, action_layout: Any, tensors: list[Tensor]) -> None:
        """`tensors` are those of the results, to be filled, and then those of the action."""
        if tensors is not self._tensors:
            arrays = iter([tensor.numpy() for tensor in tensors])
            self._targets = list(zip(self._paths, arrays, strict=False))
            self._tensors, self._action = tensors, map_leaves(lambda _: next(arrays), action_layout)
        loop = self.env._loop
        # A copy, since a simulator may keep its action.
        outcome = loop.advance({"action": map_leaves(lambda array: array.copy(), self._action)})["next"]
        results = {"outcome": outcome, "state": loop.state}
        for path, target in self._targets:
            value = results
            for key in path:
                value = value[key]
            target[...] = value
