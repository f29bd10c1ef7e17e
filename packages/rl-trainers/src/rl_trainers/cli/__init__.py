"""The `rl` command. Torch is imported only by the commands that need it."""

import argparse
import importlib.metadata
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress

from ..errors import Interrupted, RunError, unknown

# Each command's module within this package, its function there, and its line of help.
COMMANDS = {
    "train": ("training", "train", "Train an agent in a new run folder."),
    "resume": ("training", "resume", "Go on from a run's last checkpoint."),
    "eval": ("evaluation", "evaluate", "Play episodes with a run's policy, without exploration."),
    "evolve": ("evolve", "evolve", "Train a population, and evolve its settings and networks."),
    "sweep": ("sweep", "sweep", "Train a grid of algorithms, envs, seeds and settings, or search ranges."),
    "import": ("importing", "import_model", "Turn a Stable-Baselines3 model into a run."),
    "plot": ("plot", "plot", "Draw the learning curves of runs."),
    "doctor": ("doctor", "doctor", "Check an env or a run for common faults."),
    "export": ("export", "export", "Write a run's policy to a file that works without these packages."),
    "record": ("datasets", "record", "Write a dataset of episodes that a run's policy plays."),
    "estimate": ("datasets", "estimate", "Estimate a run's discounted return from a dataset."),
    "list": ("training", "list_algorithms", "List the algorithms."),
}
_LAYERS = ("layers", "specs", "buffers", "envs", "collectors", "objectives", "llm", "trainers")


def _versions() -> Iterator[str]:
    for name in (*(f"rl-{layer}" for layer in _LAYERS), "torch", "tensordict", "gymnasium"):
        with suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the `rl` command with `arguments`, by default the process's own. Returns its exit status."""
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    usual, warnings.formatwarning = warnings.formatwarning, lambda message, *_, **__: f"warning: {message}\n"
    try:
        if name in ("-h", "--help"):
            print("usage: rl COMMAND ...\n\nTrain and evaluate reinforcement-learning agents.\n\ncommands:")
            for listed, (*_, summary) in COMMANDS.items():
                print(f"  {listed:<10}{summary}")
            print("\n`rl COMMAND --help` explains one, and `rl --version` shows what is installed.")
            print("example: rl train ppo --env CartPole-v1")
            return 0
        if name == "--version":
            print(*_versions(), sep="\n")
            return 0
        if name not in COMMANDS:
            raise unknown("command", name, COMMANDS, "`rl --help` shows them all.")
        module, function, summary = COMMANDS[name]
        command = getattr(importlib.import_module(f".{module}", __package__), function)
        return (
            command(argparse.ArgumentParser(f"rl {name}", description=summary, allow_abbrev=False), rest) or 0
        )
    except Interrupted as interruption:
        print(interruption, file=sys.stderr)
        return 128 + interruption.signal_number
    except KeyboardInterrupt:
        return 130
    except (RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = usual
