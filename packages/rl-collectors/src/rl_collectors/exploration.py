"""Exploration: modules that perturb the actions of a policy, and a schedule for how much."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from rl_specs import Bounded, Composite, Spec, Unbounded

from .protocol import Policy

Amount = float | Callable[[int], float]


@dataclass(frozen=True)
class Linear:
    """Stays at `start` for `delay` frames, moves to `end` over `frames` more, and stays there."""

    start: float
    end: float
    frames: int
    delay: int = 0

    def __post_init__(self) -> None:
        if self.frames < 0 or self.delay < 0:
            raise ValueError(f"frames and delay cannot be negative, but are {self.frames} and {self.delay}.")

    def __call__(self, frames: int) -> float:
        if frames >= self.delay + self.frames:
            return self.end
        return self.start + (self.end - self.start) * max(frames - self.delay, 0) / max(self.frames, 1)


class Explorer(nn.Module):
    """It runs `policy` and perturbs the action, except in evaluation mode. `action_spec` is the env's.

    With None as the policy, it perturbs the action that its input already holds. The amount of exploration is
    a number, or a function of the frame count such as `Linear`. That count is a buffer, so it reaches workers
    with the weights.
    """

    def __init__(self, policy: Policy | None, action_spec: Spec, amount: Amount) -> None:
        super().__init__()
        if not isinstance(action_spec, Spec):
            raise TypeError(f"The second argument must be the env's action_spec, not {action_spec!r}.")
        self.policy, self.action_spec, self.schedule = policy, action_spec, amount
        self._device: torch.device | None = None
        self._buffers["frames"] = torch.zeros((), dtype=torch.int64)
        self._frames = 0  # Reading the buffer would wait for a GPU.
        self._amount: Tensor | None = None

    def make_capturable(self, device: torch.device | str) -> None:
        """From now on it does the same torch operations at every step, for states on `device`.

        A schedule is then read when `set_frames` moves it. The random numbers differ from the usual ones.
        """
        self._amount, self._filled = torch.zeros((), device=device), 0.0
        self.set_frames(self._frames)
        self._move(self._amount.device)
        self.action_spec.rand(generator=torch.Generator(device))  # A spec prepares at its first draw.

    def set_frames(self, frames: int) -> None:
        """Moves the schedule. The learner calls this, as only it knows the count over all workers."""
        vars(self)["_frames"] = frames  # A module's own way to set it would double this call's cost.
        if self._amount is not None and callable(self.schedule) and (amount := self.amount) != self._filled:
            self._filled = amount
            self._amount.fill_(amount)

    @property
    def frames(self) -> Tensor:
        """The frame count. The buffer is written only when it is read, as it moves at every step."""
        frames: Any = self._buffers["frames"]
        return frames.fill_(self._frames)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._buffers["frames"] = self.frames
        super()._save_to_state_dict(*arguments)

    def _present_amount(self) -> Any:
        return self._amount if self._amount is not None and callable(self.schedule) else self.amount

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self.set_frames(int(vars(self)["_buffers"]["frames"]))

    @property
    def amount(self) -> float:
        """The schedule's present value."""
        return self.schedule(self._frames) if callable(self.schedule) else self.schedule

    def forward(self, state: TensorDict) -> TensorDictBase:
        return self.perturb(state, state if self.policy is None else self.policy(state))

    def perturb(self, state: TensorDictBase, output: TensorDictBase) -> TensorDictBase:
        """Replaces `action` in the `output` that a policy gave for `state`."""
        if not self.training:
            return output
        if (device := state.get("is_init").device) != self._device:
            self._move(device)
        if output.get("log_prob", None) is not None:
            del output["log_prob"]  # It is not that of the behaviour.
        self._explore(state, output)
        return output

    def _move(self, device: torch.device) -> None:
        """Prepares for states on `device`."""
        self.action_spec, self._device = self.action_spec.to(device), device

    def _explore(self, state: TensorDictBase, output: TensorDictBase) -> None:
        raise NotImplementedError


class EpsilonGreedy(Explorer):
    """With probability `epsilon`, takes a uniformly random action among those that `action_mask` allows.

    Each env tosses one coin. With `per_agent`, each row of each action entry tosses its own.
    """

    def __init__(
        self, policy: Policy | None, action_spec: Spec, epsilon: Amount = 0.1, *, per_agent: bool = False
    ) -> None:
        super().__init__(policy, action_spec, epsilon)
        self.per_agent = per_agent
        if not 0 <= self.amount <= 1:
            raise ValueError(f"epsilon must lie between 0 and 1, but is {self.amount}.")

    def _explore(self, state: TensorDictBase, output: TensorDictBase) -> None:
        spec, epsilon = self.action_spec, self._present_amount()
        toss = torch.rand(state.batch_size, device=self._device)
        # With few envs, most steps explore nowhere. A GPU is not asked, as that would wait for it.
        if self._amount is None and toss.is_cpu and not self.per_agent and toss.min().item() >= epsilon:
            return
        shared = toss < epsilon

        def choose(action: Any, random: Any) -> Any:
            if isinstance(action, TensorDictBase):
                return action.apply(choose, random)
            coin = shared
            if self.per_agent:
                coin = torch.rand(action.shape[: state.batch_dims + 1], device=spec.device) < epsilon
            coin = coin.view(*coin.shape, *[1] * (action.dim() - coin.dim()))
            return torch.where(coin, random.to(action.dtype), action)

        random = spec.rand(state.batch_size, mask=state.get("action_mask", None))
        output.set("action", choose(output["action"], random))


class GaussianNoise(Explorer):
    """Adds normal noise to continuous actions and clips them. Other entries of a Composite are kept.

    `sigma` is in units of half the action's range, or of the action itself where the range is infinite.
    """

    def __init__(self, policy: Policy | None, action_spec: Spec, sigma: Amount = 0.1) -> None:
        super().__init__(policy, action_spec, sigma)
        if not _continuous(action_spec):
            raise ValueError(f"{action_spec} has no continuous entry to add noise to. Use EpsilonGreedy.")
        if not self.amount >= 0:
            raise ValueError(f"sigma cannot be negative, but is {self.amount}.")

    def _move(self, device: torch.device) -> None:
        super()._move(device)
        self._entries = [(path, _limits(spec)) for path, spec in _continuous(self.action_spec)]

    def _explore(self, state: TensorDictBase, output: TensorDictBase) -> None:
        sigma = self._present_amount()
        for path, limits in self._entries:
            key = ("action", *path) if path else "action"
            action = output[key]
            noise = self._noise(state, output, path, torch.randn_like(action))
            if limits is None:
                output.set(key, torch.add(action, noise, alpha=sigma))
            else:
                low, high, half_range = limits
                output.set(key, torch.addcmul(action, noise, half_range, value=sigma).clamp(low, high))

    def _noise(self, state: TensorDictBase, output: TensorDictBase, path: tuple, normal: Tensor) -> Tensor:
        return normal


class OrnsteinUhlenbeck(GaussianNoise):
    """Noise that drifts: `x <- (1 - theta) x + normal`, scaled by `sigma` (Lillicrap et al., 2016).

    `x` starts each episode at 0. It is carried from step to step as the entry `noise`, like any memory.
    """

    def __init__(
        self, policy: Policy | None, action_spec: Spec, sigma: Amount = 0.2, theta: float = 0.15
    ) -> None:
        super().__init__(policy, action_spec, sigma)
        if not 0 <= theta <= 1:
            raise ValueError(f"theta must lie between 0 and 1, but is {theta}.")
        self.theta = theta

    def _noise(self, state: TensorDictBase, output: TensorDictBase, path: tuple, normal: Tensor) -> Tensor:
        before = state.get(("noise", *path), None)
        fresh = state["is_init"].view(*state.shape, *[1] * (normal.dim() - state.batch_dims))
        before = torch.zeros_like(normal) if before is None else torch.where(fresh, 0.0, before)
        after = (1 - self.theta) * before + normal
        output["noise", *path], output["next", "noise", *path] = before, after
        return after


def _continuous(spec: Spec, path: tuple[str, ...] = ()) -> list[tuple[tuple[str, ...], Spec]]:
    """The continuous entries of a spec, with their keys."""
    if isinstance(spec, Composite):
        return [found for key, entry in spec.items() for found in _continuous(entry, (*path, key))]
    return [(path, spec)] if isinstance(spec, Bounded | Unbounded) and spec.dtype.is_floating_point else []


def _limits(spec: Spec) -> tuple[Tensor, Tensor, Tensor] | None:
    """The bounds and the unit of noise. None without bounds."""
    if not isinstance(spec, Bounded):
        return None
    return spec.low, spec.high, ((spec.high - spec.low) / 2).nan_to_num(posinf=1.0)
