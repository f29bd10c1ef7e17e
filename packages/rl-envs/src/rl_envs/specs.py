"""What an env shows and takes, and the check of data against it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from rl_specs import Binary, Composite, Spec, Unbounded

from .columns import from_tensordict, leaves, to_arrays, to_tensor
from .errors import EnvError


class _NoArray(EnvError, TypeError):
    """Caught as either."""


@dataclass(frozen=True)
class EnvSpecs:
    """The specs of one env, without the batch dimension."""

    state: Composite
    """What a policy sees after every reset and step: `observation`, and maybe `action_mask` or others."""
    action: Spec
    """What a policy writes at `action`."""
    reward: Spec = field(default_factory=lambda: Unbounded(shape=()))
    """The reward of one step. By default one float32."""
    outcome: Composite = field(default_factory=lambda: Composite({}))
    """Further entries that only a step gives, such as `agent_reward`. They are recorded under `next`."""

    @property
    def step(self) -> Composite:
        """All that one step returns."""
        ends = {"reward": self.reward, "terminated": flags(), "truncated": flags()}
        return Composite({**self.state, **self.outcome, **ends}, device=self.action.device)

    def to(self, device: torch.device) -> "EnvSpecs":
        """The same specs on `device`."""
        return EnvSpecs(**{part: spec.to(device) for part, spec in vars(self).items()})


def flags(*shape: int) -> Spec:
    """The spec of a bool tensor."""
    return Binary(shape, dtype=torch.bool)


def require_layout(spec: Any, data: Any, count: int, source: str) -> None:
    """Raises unless `data` is `count` rows with exactly the keys, shapes and dtypes of `spec`."""
    expected, found = dict(leaves(spec)), dict(leaves(data))
    if missing := [name(path) for path in expected if path not in found]:
        raise EnvError(f"{source} lacks {', '.join(missing)}, which the specs declare.")
    if extra := [name(path) for path in found if path not in expected]:
        raise EnvError(f"{source} holds {', '.join(extra)}, which the specs do not declare.")
    for path, leaf in expected.items():
        value = to_tensor(found[path])
        if not isinstance(value, torch.Tensor):
            raise _NoArray(f"{source} holds a {type(value).__name__} as {name(path)}; it must be an array.")
        if value.shape != (count, *leaf.shape) or value.dtype != leaf.dtype:
            raise EnvError(
                f"{source} holds {name(path)} as {value.dtype} {list(value.shape)}, "
                f"but its spec asks for {leaf.dtype} {[count, *leaf.shape]}."
            )


def placeholder(spec: Spec) -> Any:
    """The member of a spec that is nearest to zero, as NumPy columns without a batch dimension."""
    return to_arrays(from_tensordict(spec.project(spec.zero())))


def name(path: tuple[str, ...]) -> str:
    """A key as the user would write it."""
    return repr(path[0] if len(path) == 1 else path)
