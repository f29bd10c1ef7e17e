"""The kinds of action with which a probe's cue can be answered, and their scores."""

from typing import Any

import torch
from torch import Generator, Tensor

from rl_specs import Binary, Bounded, Categorical, Composite, MultiCategorical, Spec

from ..errors import unknown

CUES = 4


class Answers:
    """An action spec, and the right action for each cue. The right action scores 1."""

    mask_spec: Any = None

    def __init__(self, spec: Spec, table: Any) -> None:
        self.spec, self._table = spec, torch.tensor(table, dtype=spec.dtype, device=spec.device)

    def right(self, cue: Tensor) -> Any:
        """The action that each cue asks for."""
        return self._table[cue]

    def score(self, cue: Tensor, action: Any) -> Tensor:
        """The share of the action's elements that are right."""
        return (action == self.right(cue)).float().reshape(*cue.shape, -1).mean(-1)

    def sample_mask(self, cue: Tensor, generator: Generator) -> Any:
        """A random set of legal actions that includes the right one."""
        raise NotImplementedError

    def legal(self, mask: Any, action: Any) -> Tensor:
        """Whether each action is legal under its mask."""
        raise NotImplementedError


class Amounts(Answers):
    """Two numbers, in ranges that exclude the output of a policy that forgets to rescale."""

    def __init__(self, device: torch.device | str) -> None:
        self.bounds = Bounded([2.0, -6.0], [4.0, -2.0], device=device)
        super().__init__(self.bounds, [[2.4, -3.6], [2.8, -5.2], [3.2, -2.8], [3.6, -4.4]])

    def score(self, cue: Tensor, action: Tensor) -> Tensor:
        low, high = self.bounds.low, self.bounds.high
        error = (action.clamp(low, high) - self.right(cue)) / (high - low)
        # The factor gives the middle of the ranges, the best guess without the cue, a mean score of 0.5.
        return (1 - 10 * error.square().mean(-1)).float()


class MaskedChoices(Answers):
    """Each choice has one more, last category that is right whatever the cue, but is seldom legal."""

    def __init__(self, spec: Categorical | MultiCategorical, table: Any) -> None:
        super().__init__(spec, table)
        counts = (
            spec.counts if isinstance(spec, MultiCategorical) else torch.tensor([spec.n], device=spec.device)
        )
        self._tempting, self._offsets = counts - 1, counts.cumsum(0) - counts
        self._odds = torch.full((int(counts.sum()),), 0.5, device=spec.device)
        self._odds[self._offsets + self._tempting] = 0.25
        self.mask_spec = Binary(self._odds.shape, torch.bool, spec.device)

    def score(self, cue: Tensor, action: Tensor) -> Tensor:
        chosen, right = action.reshape(*cue.shape, -1), self.right(cue).reshape(*cue.shape, -1)
        return ((chosen == right) | (chosen == self._tempting)).float().mean(-1)

    def sample_mask(self, cue: Tensor, generator: Generator) -> Tensor:
        mask = torch.rand(*cue.shape, len(self._odds), generator=generator, device=cue.device) < self._odds
        return mask.scatter(-1, self.right(cue).reshape(*cue.shape, -1) + self._offsets, True)

    def legal(self, mask: Tensor, action: Tensor) -> Tensor:
        return mask.gather(-1, action.reshape(*mask.shape[:-1], -1) + self._offsets).all(-1)


class Hybrid(Answers):
    """A choice and amounts, which count for half each."""

    def __init__(self, choice: Answers, amount: Answers) -> None:
        self._choice, self._amount = choice, amount
        self.spec = Composite(choice=choice.spec, amount=amount.spec)
        self.mask_spec = None if choice.mask_spec is None else Composite(choice=choice.mask_spec)

    def right(self, cue: Tensor) -> Any:
        return {"choice": self._choice.right(cue), "amount": self._amount.right(cue)}

    def score(self, cue: Tensor, action: Any) -> Tensor:
        return (self._choice.score(cue, action["choice"]) + self._amount.score(cue, action["amount"])) / 2

    def sample_mask(self, cue: Tensor, generator: Generator) -> Any:
        return {"choice": self._choice.sample_mask(cue, generator)}

    def legal(self, mask: Any, action: Any) -> Tensor:
        return self._choice.legal(mask["choice"], action["choice"])


def answers(kind: str, masked: bool = False, device: torch.device | str = "cpu") -> Answers:
    """The answers of one kind."""
    choices = MaskedChoices if masked else Answers
    if masked and kind in ("continuous", "multi-binary"):
        raise ValueError(f"A {kind} action takes no mask; discrete, multi-discrete and hybrid ones do.")
    match kind:
        case "discrete":
            return choices(Categorical(CUES + masked, device=device), [0, 1, 2, 3])
        case "multi-discrete":
            spec = MultiCategorical([CUES + masked, 3 + masked], device=device)
            return choices(spec, [[1, 0], [2, 1], [3, 2], [0, 1]])
        case "multi-binary":
            return Answers(Binary((2,), device=device), [[0, 0], [0, 1], [1, 0], [1, 1]])
        case "continuous":
            return Amounts(device)
        case "hybrid":
            return Hybrid(answers("discrete", masked, device), Amounts(device))
    raise unknown(
        "kind of action", kind, ["discrete", "multi-discrete", "multi-binary", "continuous", "hybrid"]
    )
