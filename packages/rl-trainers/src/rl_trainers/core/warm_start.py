"""`init_from`: a new run begins from the weights and normalisers of an earlier one."""

import logging
from typing import Any

from ..config import settings
from ..config.implied import locate
from ..config.objects import is_label, labelled
from ..errors import RunError
from ..networks.carrying import carry, outcomes
from ..runs.run_folder import RunFolder

_STARTS = {"log_std": "log_std", "alpha": "log_alpha", "prior": "gram"}
"""Settings that give a tensor its first value. If one has been changed, its tensor is not carried over."""
_HEADINGS = {"whole": "Carried over", "partly": "Carried over in part", "new": "Not carried over, so new"}
_HEADINGS |= {"unused": "Left behind"}


def warm_start(trainer: Any) -> None:
    """Does nothing for a run without `init_from`. Says on the log what it carried over, and what not."""
    if not (run := getattr(trainer.config, "init_from", None)):
        return
    earlier = _earlier(trainer, run)
    old, new = earlier.algorithm, trainer.algorithm
    anew = {
        tensor
        for name, tensor in _STARTS.items()
        if getattr(trainer.config, name, None) != getattr(earlier.config, name, _default(trainer, name))
    }
    origins, remarks = carry(old, new, anew=anew) if hasattr(old, "actor_policy") else ({}, [])
    if origins.keys().isdisjoint(new.actor_policy.parameters()):
        raise RunError(
            f"init_from is {run}, but no weight of its {earlier.name} policy fits that of {trainer.name}."
        )
    if earlier.config.activation != trainer.config.activation:
        remarks.append(f"the activation was {earlier.config.activation}, so the same weights act differently")
    lines = [f"Starting from the {earlier.name} run {earlier.path} at step {earlier.steps:,}."]
    found = outcomes(old, new, origins)
    found["new"].append("optimizers" + " and replay buffer" * hasattr(trainer.config, "buffer_size"))
    lines += [f"  {_HEADINGS[outcome]}: {', '.join(parts)}." for outcome, parts in found.items() if parts]
    lines += [f"  Note: {remark}." for remark in remarks]
    if trainer._leading:
        logging.getLogger(__name__).warning("\n".join(lines))


def _default(trainer: Any, name: str) -> Any:
    return getattr(type(trainer.config), name, None)


def _earlier(trainer: Any, run: str) -> Any:
    """Where that run had a Python object, it gets this run's."""
    path, checkpoint = locate(run)
    folder = RunFolder(path)
    if not folder.checkpoints.all():
        raise RunError(f"init_from is {run}, which has no checkpoint yet.")
    saved, objects = settings.read_settings(folder.config), {}
    for name, ours in {"algorithm": trainer.name, "encoder": trainer.config.encoder}.items():
        if is_label(labelled(str(saved.get(name)), name)):
            if ":" not in ours:
                raise RunError(f"The {name} of {run} was a Python object. Give this run the same {name}.")
            objects[name] = ours
    return type(trainer).load(folder.path, device="cpu", checkpoint=checkpoint, **objects)
