"""`rl train`, `rl resume` and `rl list`."""

import argparse
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.registry import ALGORITHMS
from ..errors import RunError
from .arguments import add_no_code, check_no_code, count, require_algorithm_first

if TYPE_CHECKING:
    from ..core.trainer import Trainer


def train(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "rl train ALGORITHM --env ID [--steps N] [--out RUN] [--config FILE] [--SETTING VALUE ...]"
    parser.add_argument(
        "algorithm", help=f"{', '.join(ALGORITHMS)}; `rl train ppo --help` lists ppo's settings"
    )
    parser.add_argument(
        "--out", metavar="RUN", help="The run folder to create. (default: runs/ALGORITHM-ENV-N)"
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags beat it.")
    add_no_code(parser)
    require_algorithm_first(parser, arguments)

    from ..config.flags import parse_with_settings
    from ..config.registry import find

    options, overrides = parse_with_settings(parser, arguments, find(arguments[0]).Config)
    check_no_code(options, options.config, overrides.get("init_from"))

    from ..core.trainer import Trainer
    from ..optim import distributed

    with distributed.process_group():
        _run(Trainer.create(options.algorithm, out=options.out, config=options.config, **overrides))


def resume(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.usage = "rl resume RUN [--steps TOTAL] [--device DEVICE] [--no-code] [--SETTING VALUE ...]"
    parser.add_argument(
        "run", metavar="RUN", help="The run folder. `rl resume RUN --help` lists its settings."
    )
    parser.add_argument("--steps", type=count, metavar="TOTAL", help="A new total, counting the steps taken.")
    parser.add_argument("--device", help="Another device than the run's.")
    add_no_code(parser)
    # The run decides which other flags there are.
    known = [word for word in arguments if word not in ("-h", "--help")] or arguments
    first, others = parser.parse_known_args(known)
    if others and known.index(first.run) > known.index(others[0]):
        raise RunError("Name the run first, as in `rl resume RUN --lr 1e-4`.")
    check_no_code(first, first.run)

    from ..config.flags import parse_with_settings
    from ..config.registry import find
    from ..config.settings import read_saved
    from ..runs.run_folder import RunFolder

    if not others and known == arguments:
        options, changes = parser.parse_args(arguments), dict[str, Any]()
    else:
        algorithm = read_saved(RunFolder.open(Path(first.run)).config)[0]
        options, changes = parse_with_settings(parser, arguments, find(algorithm).Config, resuming=True)
    changes = {"steps": options.steps, "device": options.device} | changes

    from ..core.trainer import Trainer
    from ..optim import distributed

    with distributed.process_group():
        trainer = Trainer.load(options.run, **changes)
        if trainer.steps < trainer.config.steps:
            _run(trainer)
        else:
            _finish(trainer)
            print(f"{trainer.path} has taken {trainer.steps:,} steps already. For more, raise --steps.")


def _finish(trainer: "Trainer") -> None:
    """Does what follows the last checkpoint again, as a kill may have kept the run from its last files."""
    from ..config.settings import read_settings
    from ..optim import distributed
    from ..runs.run_folder import RunFolder

    folder = RunFolder(trainer.path)
    # A total that was given by mistake is not written into the run.
    if read_settings(folder.config).get("steps") == trainer.config.steps:
        trainer.run(quiet=True)
        if not distributed.rank():
            with folder.locked():
                folder.checkpoints.prune(trainer.config.keep_checkpoints)


def _run(trainer: "Trainer") -> None:
    from ..optim import distributed

    if distributed.rank():
        trainer.run()
        return
    print(f"Training {trainer.name} in {trainer.path}", file=sys.stderr)
    trainer.run()
    print(f"Trained for {trainer.steps:,} steps in {trainer.train_seconds:,.1f} s.", end=" ")
    print(f"To evaluate: rl eval {shlex.quote(str(trainer.path))}")


def list_algorithms(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.parse_args(arguments)
    width = max(map(len, ALGORITHMS)) + 2
    print(f"{'algorithm':<{width}}{'actions':<10}what it is")
    for name, entry in ALGORITHMS.items():
        print(f"{name:<{width}}{entry.actions:<10}{entry.summary}")
    print("\n`bounded` covers discrete, bounded continuous and hybrid actions.")
