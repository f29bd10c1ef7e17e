"""Envs whose dynamics are a function of batched tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .columns import Columns, copied, map_leaves, put, take, to_device
from .env import Env
from .errors import EnvError
from .scanning import InPython, Scan, Scanner, Step
from .specs import EnvSpecs, require_layout


class TensorEnv(Env):
    """An env made of two functions, `initial` and `transition`, over a dict of tensors.

    The dict holds the entries of the state spec and any hidden ones. This class keeps it, so partial resets,
    the time limit `max_steps` and saving come with it, and a planner can call `transition` on any batch.
    """

    restorable = True
    capturable = False
    """Set it to True in a class whose two functions are pure torch, with no branch on a tensor's value and no
    state in Python. A trainer then captures whole rollouts."""

    def __init__(
        self,
        specs: EnvSpecs,
        *,
        num_envs: int = 1,
        device: torch.device | str = "cpu",
        max_steps: int | None = None,
    ) -> None:
        super().__init__(specs, num_envs=num_envs, device=device)
        self.max_steps = max_steps
        self.full_state: Columns = {}
        """The present state of every env, hidden entries included."""
        self._elapsed = torch.zeros(num_envs, dtype=torch.int64, device=self.device)
        self._shown = tuple(specs.state.keys())
        self._returned = (*self._shown, *specs.outcome.keys(), "reward", "terminated")

    def initial(self, count: int) -> Columns:
        """`count` first states, drawn with `self.generator`."""
        raise NotImplementedError

    def transition(self, state: Columns, action: Any) -> Columns:
        """The next state with `reward`, `terminated` and maybe `truncated`. Leaves `state` as it is."""
        raise NotImplementedError

    def _scanner_for(self, compile: Callable[[Step], Scan], in_python: InPython) -> Scanner | None:
        opted_in = any(vars(each).get("capturable") is True for each in (self, type(self)))
        plain = (type(self)._step, type(self)._reset) == (TensorEnv._step, TensorEnv._reset)
        if opted_in and (plain or self.numpy):
            return _TensorScanner(self, compile)
        return super()._scanner_for(compile, in_python)

    def _reset(self, rows: Tensor) -> Columns:
        state = self.initial(rows.shape[0])
        self._keep(state, rows)
        if self.max_steps is not None:
            self._elapsed.index_fill_(0, rows, 0)
        return _select(state, self._shown, "initial")

    def _masked_reset(self) -> Callable[[Tensor], Columns] | None:
        plain = not self.numpy and type(self)._reset is TensorEnv._reset
        return self._reset_where if plain and self.device.type != "cpu" else None

    def _reset_where(self, done: Tensor) -> Columns:
        self.full_state = _restarted(self, self.full_state, done)
        self._elapsed.masked_fill_(done, 0)
        return _select(self.full_state, self._shown, "initial")

    def _step(self, action: Any, rows: Tensor) -> Columns:
        whole = rows.shape[0] == self.num_envs
        result = self.transition(self.full_state if whole else take(self.full_state, rows), action)
        self._keep(_select(result, self.full_state, "transition"), rows)
        elapsed = self._elapsed
        if self.max_steps is not None:
            elapsed = elapsed.add_(1) if whole else elapsed[rows] + 1
            if not whole:
                self._elapsed[rows] = elapsed
        return _outcome(self, result, elapsed)

    def _keep(self, state: Columns, rows: Tensor) -> None:
        self.full_state = state if rows.shape[0] == self.num_envs else put(self.full_state, rows, state)

    def _detach(self) -> None:
        self.full_state = map_leaves(Tensor.detach, self.full_state)

    def _save(self) -> Columns:
        return copied({"state": self.full_state, "elapsed": self._elapsed})

    def _load(self, saved: Columns) -> None:
        saved = to_device(copied(saved), self.device)
        self.full_state, self._elapsed = saved["state"], saved["elapsed"]


class _TensorScanner(Scanner):
    """The whole step is torch. It draws a first state for every env, so the random numbers differ."""

    def __init__(self, env: TensorEnv, compile: Callable[[Step], Scan]) -> None:
        super().__init__(env, compile)
        self._numbers: dict[str, Any] = {}

    def attribute_set(self, name: str, value: Any) -> None:
        """A compiled step holds the attribute's old value, so a new value needs a new one."""
        number = value if isinstance(value, int | float) else None
        if number is None or self._numbers.get(name) != number:
            self._scan_for.cache_clear()
        self._numbers[name] = number

    def advance(self, carry: Columns, action: Any) -> tuple[Columns, Columns]:
        env, elapsed = self.env, carry["elapsed"] + 1
        result = env.transition(carry["hidden"], action)
        data = _outcome(env, result, elapsed)
        require_layout(self.step_spec, data, env.num_envs, "The result of a step")
        done = data["terminated"] | data["truncated"]
        hidden = _restarted(env, _select(result, carry["hidden"], "transition"), done)
        state = _select(hidden, env._shown, "initial") | {"is_init": done}
        return {"state": state, "hidden": hidden, "elapsed": elapsed.masked_fill(done, 0)}, data | {
            "done": done
        }

    def take(self) -> Columns:
        return {"hidden": self.env.full_state, "elapsed": self.env._elapsed}

    def give_back(self, carry: Columns) -> None:
        self.env.full_state, self.env._elapsed = copied(carry["hidden"]), carry["elapsed"].clone()


def _restarted(env: TensorEnv, state: Columns, done: Tensor) -> Columns:
    """Draws a first state for every env: that costs a GPU less than a wait, and varies no shape."""

    def choose(old: Tensor, new: Tensor) -> Tensor:
        return torch.where(done.view(-1, *[1] * (old.ndim - 1)), new, old)

    return map_leaves(choose, state, env.initial(env.num_envs))


def _outcome(env: TensorEnv, result: Columns, elapsed: Tensor) -> Columns:
    data, truncated = _select(result, env._returned, "transition"), result.get("truncated")
    if env.max_steps is not None:
        late = elapsed >= env.max_steps
        truncated = late if truncated is None else truncated | late
    data["truncated"] = torch.zeros_like(data["terminated"]) if truncated is None else truncated
    return data


def _select(data: Columns, keys: Any, method: str) -> Columns:
    try:
        return {key: data[key] for key in keys}
    except KeyError as error:
        raise EnvError(f"{method}() must return {error}, but gave only {sorted(data)}.") from None
