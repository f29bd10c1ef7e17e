"""`rl import`: a Stable-Baselines3 model as a run that gives the same actions and trains on."""

from collections.abc import Mapping
from typing import Any

from ..config import other_names, registry
from ..config.base import describe
from ..config.sb3_settings import translate
from ..core.trainer import Trainer
from ..errors import RunError
from ..runs.run_folder import RunFolder
from .saved_model import SavedModel
from .vec_normalize import Statistics
from .weights import Weights, network_settings


def import_model(
    model: SavedModel, out: str | None, given: Mapping[str, Any], statistics: Statistics | None
) -> tuple[Trainer, list[str]]:
    """The run, and remarks on what it does differently. `given` are settings that beat the model's."""
    if model.was_normalized and statistics is None:
        raise RunError(
            f"{model.path} was trained under VecNormalize, and acts wrongly without its statistics. "
            "Add --vec-normalize FILE.pkl --unpickle."
        )
    ours = describe(registry.find(model.algorithm).Config)
    given = other_names.translated(given, ours)
    theirs, remarks = model.hyperparameters()
    theirs["normalize"] = statistics.options if statistics else False
    settings, lost = translate(model.algorithm, theirs, model.total_steps, ours)
    if "activation" not in settings:
        raise RunError(
            f"{model.path} has an activation that these networks lack: {model.options['activation_fn']}."
        )
    settings |= network_settings(model)
    trainer = Trainer.create(model.algorithm, out=out, **settings | given)
    try:
        remarks += Weights(model, trainer.algorithm).copy()
        if statistics:
            statistics.copy_into(trainer.algorithm)
    except BaseException:
        RunFolder(trainer.path).discard_if_untrained()
        raise
    remarks += [f"not translated: {line}" for line in lost if not line.startswith(("net_arch", "ortho_init"))]
    if statistics is None and model.algorithm not in ("ppo", "a2c"):
        remarks.append(
            "if it was trained under VecNormalize, which the file does not say, add --vec-normalize"
        )
    anew = "the optimizers" + " and the replay buffer" * hasattr(trainer.config, "buffer_size")
    return trainer.run(0, quiet=True), [*remarks, f"{anew} begin anew"]
