"""Model-predictive control: policies that try action sequences ahead, and take the best plan's first step."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rl_envs import Env, TensorEnv
from rl_specs import Bounded, Composite, Spec

from .lookahead import Outcome, in_model, in_tensor_env, in_twin, per_row

MAX_CHOICES = 1024


class Planner(nn.Module):
    """Refines a normal distribution over action sequences, for all envs at once.

    The rest of a plan is carried to the next step as the entry `plan`, and dropped when an episode starts.

    Args:
        model: The env that is acted in, or `model(observation, action)`, which returns
            `(observation, reward)` or `(observation, reward, terminated)` for any number of rows.
        action_spec: Of a model. Real entries need finite bounds. A finite entry is planned as one score for
            each of its values, of which the highest is taken.
        twin: For an env that is no `TensorEnv`, or has transforms: a second one, made with the same
            arguments. It plays each candidate in turn from the first one's `state_dict`.
        horizon: Steps in a sequence.
        candidates: Sequences tried for each env in each of `iterations` rounds.
        sigma: Their deviation from the plan, in units of half the action's range.
        value: Maps observations to the return that follows them, to score where a sequence stops.
        key: The entry of the state that a model starts from.
        gamma: The discount of a sequence's rewards.
    """

    def __init__(
        self,
        model: Env | Callable[[Any, Any], tuple[Any, ...]],
        action_spec: Spec | None = None,
        *,
        twin: Env | None = None,
        horizon: int = 20,
        candidates: int = 128,
        iterations: int = 2,
        sigma: float = 1.0,
        gamma: float = 1.0,
        value: Callable[[Any], Tensor] | None = None,
        key: str = "observation",
    ) -> None:
        super().__init__()
        if min(horizon, candidates - 1, iterations) < 1 or not (0 < sigma < math.inf and 0 <= gamma <= 1):
            raise ValueError(
                f"Found horizon={horizon}, candidates={candidates}, iterations={iterations}, sigma={sigma} "
                f"and gamma={gamma}, but need at least 1, 2 and 1, sigma > 0, and gamma from 0 to 1."
            )
        if isinstance(model, Env):
            _check_env(model, twin)
            action_spec = model.action_spec if action_spec is None else action_spec
        elif twin is not None or not isinstance(action_spec, Spec):
            raise TypeError("A model needs the env's action_spec as the second argument, and no twin.")
        self.model, self.twin, self.value, self.key = model, twin, value, key
        self.horizon, self.candidates, self.iterations = horizon, candidates, iterations
        self.sigma, self.gamma = sigma, gamma
        self._coding = _Coding(action_spec)

    @torch.no_grad()
    def forward(self, state: TensorDict) -> TensorDict:
        if "action_mask" in state:
            raise ValueError(f"{type(self).__name__} cannot keep to an action_mask. Use a tree search.")
        fresh, start, count = state.get("is_init"), state[self.key], len(state)
        if self._coding.spec.device != fresh.device:
            self._coding = _Coding(self._coding.spec.to(fresh.device))
        coding = self._coding
        shape = count, self.horizon, coding.width
        # The env may still carry the plan of a planner with another horizon.
        if "plan" not in state or state.get("plan").shape != shape:
            state.set("plan", torch.zeros(shape, device=fresh.device))
        mean = torch.where(fresh[:, None, None], 0.0, state.get("plan")).unsqueeze(1)
        sigma = torch.full_like(mean, self.sigma)
        for _ in range(self.iterations):
            noise = mean.new_empty(count, self.candidates, *mean.shape[2:]).normal_()
            plans = torch.addcmul(mean, noise, sigma).clamp(-coding.limit, coding.limit)
            returns = self._returns(self._look_ahead(start, coding.decode(plans.flatten(0, 1))))
            mean, sigma = self._refit(plans, _rankable(returns.view(count, -1)), sigma)
        plan = mean.squeeze(1)
        state.set(("next", "plan"), nn.functional.pad(plan[:, 1:], (0, 0, 0, 1)))
        return state.set("action", coding.decode(plan[:, 0]))

    def _refit(self, plans: Tensor, returns: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        """The next mean and deviation `[env, 1, time, width]`, from the `[env, candidate]` plans tried."""
        raise NotImplementedError

    def _look_ahead(self, start: Any, actions: Any) -> Iterator[Outcome]:
        model: Any = self.model
        if self.twin is not None:
            return in_twin(model, self.twin, start, actions)
        return (in_tensor_env if isinstance(model, Env) else in_model)(model, start, actions)

    def _returns(self, outcomes: Iterator[Outcome]) -> Tensor:
        total: Any = 0.0
        running: Any = None
        for time, outcome in enumerate(outcomes):
            gain = outcome.reward
            if self.value is not None:
                cut = (outcome.truncated | (time == self.horizon - 1)) & ~outcome.terminated
                if cut.any():
                    value = per_row("value", self.value(outcome.observation), len(gain))
                    gain = gain + self.gamma * torch.where(cut, value, 0.0)
            goes_on = ~(outcome.terminated | outcome.truncated)
            total = total + self.gamma**time * (torch.where(running, gain, 0.0) if time else gain)
            running = running & goes_on if time else goes_on
        return total


class CEM(Planner):
    """A policy that plans by the cross-entropy method, in an env or a model.

    Each round has the mean and deviation of the `elites` best sequences of the round before. By default those
    are a tenth of the candidates.
    """

    def __init__(
        self, model: Any, action_spec: Spec | None = None, *, elites: int | None = None, **options: Any
    ):
        super().__init__(model, action_spec, **options)
        self.elites = max(self.candidates // 10, 2) if elites is None else elites
        if not 2 <= self.elites <= self.candidates:
            raise ValueError(f"elites is {elites}, but must be from 2 to the {self.candidates} candidates.")

    def _refit(self, plans: Tensor, returns: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        best = plans.take_along_dim(returns.topk(self.elites).indices[..., None, None], 1)
        return best.mean(1, keepdim=True), best.std(1, keepdim=True)


class MPPI(Planner):
    """A policy that plans by model-predictive path integral control, in an env or a model.

    Each round moves to the mean of the sequences, weighted by exp(return / `temperature`). The deviation
    stays `sigma`.
    """

    def __init__(
        self, model: Any, action_spec: Spec | None = None, *, temperature: float = 1.0, **options: Any
    ):
        super().__init__(model, action_spec, **options)
        if not 0 < temperature < math.inf:
            raise ValueError(f"temperature is {temperature}, but must be positive.")
        self.temperature = temperature

    def _refit(self, plans: Tensor, returns: Tensor, sigma: Tensor) -> tuple[Tensor, Tensor]:
        weights = ((returns - returns.amax(1, keepdim=True)) / self.temperature).softmax(1).to(plans.dtype)
        return (weights[..., None, None] * plans).sum(1, keepdim=True), sigma


class _Coding:
    """An action as `width` numbers, each within plus or minus its `limit`."""

    def __init__(self, spec: Spec) -> None:
        self.spec: Any = spec
        self._parts: dict[str, _Coding] = {}
        self._values: Any = None
        if isinstance(spec, Composite):
            self._parts = {name: _Coding(entry) for name, entry in spec.items()}
            self.limit: Tensor = torch.cat([part.limit for part in self._parts.values()])
        elif (
            isinstance(spec, Bounded)
            and spec.dtype.is_floating_point
            and (spec.high - spec.low).isfinite().all()
        ):
            self.limit = torch.ones(spec.shape.numel(), device=spec.device)
        elif spec.cardinality() <= MAX_CHOICES:
            self._values = spec.enumerate()
            # Scores are not clipped: ties at a bound would favour the first values.
            self.limit = torch.full((len(self._values),), math.inf, device=spec.device)
        else:
            raise ValueError(f"A planner needs finite bounds or at most {MAX_CHOICES:,} values, not {spec}.")
        self.width = len(self.limit)

    def decode(self, numbers: Tensor) -> Any:
        spec, batch = self.spec, numbers.shape[:-1]
        if self._parts:
            pieces = numbers.split([part.width for part in self._parts.values()], -1)
            parts = zip(self._parts.items(), pieces, strict=True)
            return TensorDict({name: part.decode(piece) for (name, part), piece in parts}, batch)
        if self._values is not None:
            return self._values[numbers.argmax(-1)]
        share = (numbers.reshape(batch + spec.shape).to(spec.dtype) + 1) / 2
        return torch.lerp(spec.low, spec.high, share).clamp(spec.low, spec.high)


def _check_env(env: Env, twin: Env | None) -> None:
    if env.reward_spec.shape != ():
        raise ValueError(f"A planner needs one reward a step, but this env gives {env.reward_spec}.")
    if twin is None and isinstance(env, TensorEnv) and not env.transforms:
        return
    if not env.restorable:
        raise ValueError("This env cannot save its state, so nothing can be tried ahead. Plan in a model.")
    if twin is None or twin is env or (twin.specs, twin.num_envs) != (env.specs, env.num_envs):
        raise ValueError("To plan in this env, pass as `twin` a second one made with the same arguments.")


def _rankable(returns: Tensor) -> Tensor:
    """A learned model may diverge on some sequences. Those rank last."""
    finite = returns.isfinite()
    if not finite.any(1).all():
        raise ValueError("For one env, the model gave no sequence a finite return.")
    return torch.where(finite, returns, -math.inf)
