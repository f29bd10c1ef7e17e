"""`rl import`."""

import argparse
import shlex
from pathlib import Path

from ..errors import RunError


def import_model(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = (
        "rl import MODEL.zip --env ID [--out RUN] [--vec-normalize FILE --unpickle] [--SETTING VALUE ...]"
    )
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL.zip",
        type=Path,
        help="A PPO, A2C, DQN, SAC or TD3 model, as `model.save` wrote it.",
    )
    add("--out", metavar="RUN", help="The run folder to create. (default: runs/ALGORITHM-ENV-N)")
    add("--vec-normalize", metavar="FILE", type=Path, help="The statistics that `VecNormalize.save` wrote.")
    add("--unpickle", action="store_true", help="Allow loading that file, which can run any code.")
    if not arguments or arguments[0] in ("-h", "--help"):
        parser.parse_args(arguments)
    if arguments[0].startswith("-"):
        raise RunError("Name the model first, as in `rl import model.zip --env CartPole-v1`.")

    from .. import importing
    from ..config.flags import parse_with_settings
    from ..config.registry import find

    model = importing.SavedModel(Path(arguments[0]))
    options, settings = parse_with_settings(parser, arguments, find(model.algorithm).Config)
    if options.vec_normalize and not options.unpickle:
        raise RunError(
            f"{options.vec_normalize} is a pickle, which can run any code. If you trust it, add --unpickle."
        )
    statistics = importing.Statistics(options.vec_normalize) if options.vec_normalize else None
    trainer, remarks = importing.import_model(model, options.out, settings, statistics)
    print(
        f"Imported the {trainer.name} model into {trainer.path}.",
        *(f"  Note: {each}." for each in remarks),
        sep="\n",
    )
    run = shlex.quote(str(trainer.path))
    print(f"To evaluate: rl eval {run}\nTo train on: rl resume {run} --steps {trainer.config.steps}")
