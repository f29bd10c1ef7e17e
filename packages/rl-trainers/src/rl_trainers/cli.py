"""The `rl` command. Torch is imported only by the commands that need it."""

import argparse
import json
import os
import shlex
import statistics
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .errors import Interrupted, RunError, unknown
from .registry import ALGORITHMS

if TYPE_CHECKING:
    from .trainer import Trainer


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        if name in ("-h", "--help"):
            print("usage: rl COMMAND ...\n\nTrain and evaluate reinforcement-learning agents.\n\ncommands:")
            for listed, command in COMMANDS.items():
                print(f"  {listed:<10}{command.__doc__}")
            print("\nexample: rl train ppo --env CartPole-v1")
        elif name in COMMANDS:
            command = COMMANDS[name]
            command(
                argparse.ArgumentParser(f"rl {name}", description=command.__doc__, allow_abbrev=False), rest
            )
        else:
            raise unknown("command", name, COMMANDS, "`rl --help` shows them all.")
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 130
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


def _train(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Train an agent in a new run folder."""
    parser.usage = "rl train ALGORITHM --env ID [--steps N] [--out RUN] [--config FILE] [--SETTING VALUE ...]"
    parser.add_argument(
        "algorithm", help=f"{', '.join(ALGORITHMS)}; `rl train ppo --help` lists ppo's settings"
    )
    parser.add_argument(
        "--out", metavar="RUN", help="The run folder to create. (default: runs/ALGORITHM-ENV-N)"
    )
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings. Flags beat it.")
    if not arguments or arguments[0] in ("-h", "--help"):
        parser.parse_args(arguments)
    if arguments[0].startswith("-"):
        raise RunError("Name the algorithm first, as in `rl train ppo --env CartPole-v1`.")

    from .flags import parse_with_settings
    from .registry import find

    options, overrides = parse_with_settings(parser, arguments, find(arguments[0]).Config)

    from . import learners
    from .trainer import Trainer

    with learners.joined():
        _run(Trainer.create(options.algorithm, out=options.out, config=options.config, **overrides))


def _resume(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Go on from a run's last checkpoint."""
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--steps", type=count, metavar="TOTAL", help="A new total, counting the steps taken.")
    parser.add_argument("--device", help="Another device than the run's.")
    options = parser.parse_args(arguments)

    from . import learners
    from .trainer import Trainer

    with learners.joined():
        trainer = Trainer.load(options.run, steps=options.steps, device=options.device)
        if trainer.steps < trainer.config.steps:
            _run(trainer)
        else:
            print(f"{trainer.path} has taken {trainer.steps:,} steps already. For more, raise --steps.")


def _run(trainer: "Trainer") -> None:
    from . import learners

    if learners.rank():
        trainer.run()
        return
    print(f"Training {trainer.name} in {trainer.path}", file=sys.stderr)
    trainer.run()
    print(f"Trained for {trainer.steps:,} steps in {trainer.train_seconds:,.1f} s.", end=" ")
    print(f"To evaluate: rl eval {shlex.quote(str(trainer.path))}")


def _evaluate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Play episodes with a run's policy, without exploration."""
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--episodes", type=count, metavar="N", help="(default: the run's eval_episodes)")
    parser.add_argument("--seed", type=count, help="(default: derived from the run's seed)")
    parser.add_argument("--device", default="cpu", help="(default: cpu)")
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    parser.add_argument("--json", action="store_true", help="Print mean_return and returns as JSON.")
    options = parser.parse_args(arguments)

    from .trainer import Trainer

    trainer = Trainer.load(options.run, device=options.device, checkpoint=options.checkpoint)
    returns = trainer.evaluate(options.episodes, seed=options.seed)
    mean = statistics.fmean(returns)
    if options.json:
        print(json.dumps({"mean_return": mean, "returns": returns, "steps": trainer.steps}))
    else:
        spread = f"{min(returns):,.2f} to {max(returns):,.2f}"
        print(f"Mean return {mean:,.2f} over {len(returns)} episodes ({spread}), at step {trainer.steps:,}.")


def _add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    parser.add_argument("--epsilon", type=float, help="Chance of a random action. (default: 0)")
    parser.add_argument(
        "--noise", type=float, help="Noise on continuous actions, in half-ranges. (default: 0)"
    )
    parser.add_argument("--seed", type=count, help="(default: 0)")


def _given(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def _record(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Write a dataset of episodes that a run's policy plays."""
    _add_policy_arguments(parser)
    formats = "FILE.rlb, .hdf5, .npz, .parquet or .csv, or minari:ID. (default: RUN/dataset.rlb)"
    parser.add_argument("--out", metavar="DATASET", help=formats)
    parser.add_argument("--episodes", type=count, metavar="N", help="(default: 100, unless --steps is given)")
    parser.add_argument("--steps", type=count, metavar="N", help="Stop with the episode that reaches this.")
    options = _given(parser.parse_args(arguments))
    out = options.setdefault("out", os.path.join(options["run"], "dataset.rlb"))

    from .offline import record

    returns = record(**options)
    print(f"Recorded {len(returns):,} episodes of mean return {statistics.fmean(returns):,.2f} in {out}.")


def _estimate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """Estimate a run's discounted return from a dataset, without playing."""
    _add_policy_arguments(parser)
    parser.add_argument("--dataset", required=True, help="A file or folder of episodes, a URL, or minari:ID.")
    parser.add_argument("--dataset-options", metavar="YAML", help="Options of its format.")
    parser.add_argument("--gamma", type=float, help="(default: the run's)")
    parser.add_argument(
        "--steps", type=count, metavar="N", help="Gradient steps of fitted Q. (default: 10000)"
    )
    parser.add_argument("--device", help="(default: cpu)")
    parser.add_argument("--json", action="store_true", help="Print the estimates as JSON.")
    options = _given(parser.parse_args(arguments))
    as_json = options.pop("json")

    from .offline import estimate
    from .settings import parse_yaml

    options["dataset_options"] = parse_yaml(options.get("dataset_options", "{}"), "--dataset-options")
    found = estimate(**options, quiet=False)
    if as_json:
        print(json.dumps(found))
        return
    weighted = "none: it needs log_prob in the dataset and, for continuous actions, --noise"
    if found["importance_sampling"] is not None:
        weighted = (
            f"{found['importance_sampling']:,.2f}, from {found['effective_episodes']:,.1f} episodes in effect"
        )
    print(f"Discounted return by fitted Q: {found['fitted_q']:,.2f}\nBy importance sampling: {weighted}")
    print(f"Of the dataset's own episodes: {found['data']:,.2f}")


def _list(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    """List the algorithms."""
    parser.parse_args(arguments)
    width = max(map(len, ALGORITHMS)) + 2
    print(f"{'algorithm':<{width}}{'actions':<10}what it is")
    for name, entry in ALGORITHMS.items():
        print(f"{name:<{width}}{entry.actions:<10}{entry.summary}")
    print("\n`bounded` covers discrete, bounded continuous and hybrid actions.")


def count(text: str) -> int:
    """A whole number, which may be typed as 1e6. Argparse shows this function's name in its message."""
    number = float(text)
    if number < 0 or not number.is_integer():
        raise ValueError(text)
    return int(number)


COMMANDS = {
    "train": _train,
    "resume": _resume,
    "eval": _evaluate,
    "record": _record,
    "estimate": _estimate,
    "list": _list,
}
