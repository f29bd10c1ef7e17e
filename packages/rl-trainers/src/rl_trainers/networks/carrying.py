"""Carries the networks of one agent over into another, of any algorithm, and says what became of each."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rl_objectives.nn import MLP, QHead, RunningMoments, Target

from .actions import JointActions
from .encoder import Encoder
from .heads import Actor, Greedy
from .leaves import category_counts
from .policy import Policy
from .transplant import Origins, copy_weights, entries, saved_tensors
from .widths import Joined, matched

TANH_GAIN = 1.25
"""With it, `tanh(gain * x)` is nearest to `x` between -1 and 1."""
_SAMPLES_KEPT = 10_000
"""By a normaliser that has gained features, which it could otherwise never get to know."""
_CONTAINERS = {"loss", "members", "actor_policy", "behaviour", "policies", "policy", "trunk"}
_PARTS = {
    "encoders": "encoder",
    "memories": "memory",
    "network": "Q network",
    "log_alpha": "alpha",
    "return_moments": "reward normaliser",
    "largest_reward": "reward normaliser",
    "env_statistics": "transforms' statistics",
}
_PASSING = {"carried", "frames", "in_noise", "out_noise", "directions"}
"""Buffers that belong to the present step, and hold nothing learned."""


@torch.no_grad()
def carry(old: Any, new: Any, *, anew: set[str]) -> tuple[Origins, list[str]]:
    """Copies what fits, except the tensors named in `anew`. Also returns remarks on what differs."""
    origins: Origins = {}
    remarks: list[str] = []
    kept = [(tensor, tensor.clone()) for path, tensor in _learned(new) if path[-1] in anew]
    passing = [(each, each.clone()) for name, each in new.named_buffers() if _last(name) in _PASSING]
    if _design(old.actor_policy) != _design(new.actor_policy):
        return origins, remarks
    for before, after in zip(_all(old.actor_policy, Policy), _all(new.actor_policy, Policy), strict=False):
        remarks += _carry_policy(before, after, origins)
    # Another algorithm's network of the same name must also have the same job.
    copy_weights(old, new, origins, _not_actor if type(old) is type(new) else _same_job)
    for tensor, value in (*kept, *passing):
        tensor.copy_(value)
        origins.pop(tensor, None)
    for moments in _all(new, RunningMoments):
        if moments.mean in origins and origins[moments.mean][0].numel() < moments.mean.numel():
            moments.count.clamp_(max=_SAMPLES_KEPT)
    for target in _all(new, Target):
        target.update()
    return origins, list(dict.fromkeys(remarks))


def _all(root: nn.Module, kind: type) -> list[Any]:
    return [module for module in root.modules() if isinstance(module, kind)]


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def _design(policy: nn.Module) -> tuple[type, ...]:
    """Weights mean nothing in a policy of another design, such as a team's or a world model's."""
    return type(policy), type(getattr(policy, "trunk", None))


def _not_actor(before: nn.Module, after: nn.Module) -> bool:
    return not isinstance(after, Policy | Target)


def _same_job(before: Any, after: Any) -> bool:
    if isinstance(after, QHead):
        return False
    if isinstance(after, MLP):
        alone = isinstance(before, MLP) and (before.ensemble is None) == (after.ensemble is None)
        return alone and before.out_features == after.out_features
    return _not_actor(before, after) and not isinstance(after, Actor)


def _carry_policy(old: Policy, new: Policy, origins: Origins) -> Iterator[str]:
    copy_weights(old.trunk, new.trunk, origins)
    # A critic that has gained an encoder of its own goes on with the one that it shared.
    for encoder in _all(new.trunk, Encoder)[1:]:
        if origins.keys().isdisjoint(encoder.state_dict(keep_vars=True).values()):
            copy_weights(_all(old.trunk, Encoder)[-1], encoder, origins)
    for before, after in zip(_all(old.trunk, Encoder)[:1], _all(new.trunk, Encoder)[:1], strict=False):
        yield from _changed_entries(entries(before), entries(after))
    heads = _head(old), _head(new)
    if heads[0] is None or heads[1] is None:
        if _kind(old.actor) == _kind(new.actor):
            copy_weights(old.actor, new.actor, origins)
        return
    for policy, head in zip((old, new), heads, strict=True):
        _name_outputs(head, policy)
    copy_weights(*heads, origins)
    if type(old.actor) is type(new.actor):
        copy_weights(old.actor, new.actor, origins)
    squashed = [getattr(policy.actor, "_real", None) in ("squashed", "exact") for policy in (old, new)]
    if squashed[0] != squashed[1] and old.actions.reals and new.actions.reals:
        gain = TANH_GAIN if squashed[1] else 1 / TANH_GAIN
        for tensor in heads[1].layers[-1].parameters():
            tensor[: new.actions.reals] *= gain
        yield "only one of the two algorithms squashes actions with tanh, so they are near the old ones"
    if old.actions.reals == new.actions.reals and not (
        old.actions.low.equal(new.actions.low.cpu()) and old.actions.high.equal(new.actions.high.cpu())
    ):
        yield "the actions' bounds have changed, and actions are stretched to the new ones"


def _changed_entries(old: Joined, new: Joined) -> Iterator[str]:
    pairs = matched(old, new)

    def title(path: Any) -> str:
        return ".".join(("observation", *path))

    for before, after in pairs:
        if (sizes := (int(old.parts[before]), int(new.parts[after])))[0] != sizes[1]:
            yield f"{title(new.names[after])} had {sizes[0]} features and now has {sizes[1]}"
    for side, (width, state) in enumerate([(old, "is gone"), (new, "is new, and has no effect yet")]):
        found = {pair[side] for pair in pairs}
        yield from (f"{title(name)} {state}" for place, name in enumerate(width.names) if place not in found)


def _head(policy: Policy) -> Any:
    """The network with one output for each number or choice of the action, if the actor is such a one."""
    network = getattr(policy.actor, "network", None)
    if isinstance(policy.actor, Greedy) and isinstance(network, QHead) and network.atoms is None:
        return network.advantage
    return network if isinstance(policy.actor, Actor) and isinstance(network, MLP) else None


def _kind(actor: Any) -> tuple[Any, ...]:
    """Atoms of a return's distribution are probabilities in one algorithm, and quantiles in another."""
    atoms = getattr(getattr(actor, "network", None), "atoms", None)
    return type(actor), type(getattr(actor, "_action_values", None)), atoms


def _name_outputs(head: Any, policy: Any) -> None:
    """Lets the last layer's rows be matched by what they stand for."""
    actions = policy.actions
    kinds = ("mean", "log_std") if getattr(policy.actor, "_real", None) == "squashed" else ("mean",)
    widths: dict[Any, int] = {
        (kind, path): leaf.shape.numel() for kind in kinds for path, leaf in actions._real_leaves
    }
    if isinstance(actions, JointActions) and len(actions.counts) > 1:
        widths[tuple(actions.counts)] = actions.logits
    else:
        for path, leaf in actions._choice_leaves:
            widths |= {(path, place): count for place, count in enumerate(category_counts(leaf))}
    head.layers[-1].out_features = Joined(*widths.values(), names=widths)


def outcomes(old: nn.Module, new: nn.Module, origins: Origins) -> dict[str, list[str]]:
    """The names of the parts that were carried `whole` or `partly`, that are `new`, and that are `unused`."""
    copied = {target: math.prod(len(places) for _, places in units) for target, (_, units) in origins.items()}
    taken = {source: copied[target] for target, (source, _) in origins.items()}
    ours, theirs = _parts(new), _parts(old)
    cut = {tensor for tensors in theirs.values() if not _whole(tensors, taken) for tensor in tensors}
    found: dict[str, list[str]] = {"whole": [], "partly": [], "new": []}
    for name, tensors in ours.items():
        sources = [origins[tensor][0] for tensor in tensors if copied.get(tensor)]
        whole = _whole(tensors, copied) and cut.isdisjoint(sources)
        found["whole" if whole else "partly" if sources else "new"].append(name)
    unused = [name for name, tensors in theirs.items() if not any(map(taken.get, tensors))]
    return found | {"unused": [name for name in unused if name not in found["new"]]}


def _whole(tensors: list[Tensor], counts: dict[Tensor, int]) -> bool:
    return all(counts.get(tensor, 0) == tensor.numel() for tensor in tensors)


def _parts(agent: nn.Module) -> dict[str, list[Tensor]]:
    parts: dict[str, list[Tensor]] = {}
    for path, tensor in _learned(agent):
        first = next((name for name in path if name not in _CONTAINERS and not name.isdigit()), path[-1])
        if "moments" in path and first != "curiosity":
            first = "observation normaliser"
        parts.setdefault("log_std" if path[-1] == "log_std" else _PARTS.get(first, first), []).append(tensor)
    return parts


def _learned(agent: nn.Module) -> Iterator[tuple[list[str], Tensor]]:
    """Each saved tensor once. Target networks are left out, as they become copies."""
    lagging = {module for target in _all(agent, Target) for module in target.modules()}
    for path, module in agent.named_modules():
        for name, tensor in saved_tensors(module).items():
            if module not in lagging and name not in _PASSING:
                yield [*filter(None, path.split(".")), name], tensor
