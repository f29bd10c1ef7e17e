"""`rl doctor`."""

import argparse
import shutil
import sys
import textwrap
from contextlib import redirect_stdout
from pathlib import Path

from ..errors import RunError
from ..runs.json_text import to_json
from .arguments import count, parse_for_run

MOST_STEPS = 100_000


def doctor(parser: argparse.ArgumentParser, arguments: list[str]) -> int:
    parser.usage = (
        "rl doctor RUN [--no-code] | --env ID [--env-options YAML] [--preprocess atari] [--steps N] [--json]"
    )
    parser.epilog = "The exit status is 1 if a problem is found."
    add = parser.add_argument
    add("run", metavar="RUN", nargs="?", type=Path, help="A run folder, to check with its env.")
    add("--env", metavar="ID", help="An env to check by itself, named as for rl train.")
    add("--env-options", metavar="YAML", help="Keyword arguments for that env.")
    add("--preprocess", choices=("none", "atari"), help="As for rl train. (default: none)")
    add("--steps", type=count, default=1250, metavar="N", help="Steps in each of 4 envs. (default: 1250)")
    add("--json", action="store_true", help="Print the findings as JSON.")
    options = parse_for_run(parser, arguments)
    if (options.run is None) == (options.env is None):
        raise RunError("Name either a run folder or an env, as in `rl doctor --env CartPole-v1`.")
    if options.run and (options.env_options or options.preprocess):
        raise RunError("A run is checked with its own env: --env-options and --preprocess go with --env.")
    if options.run and not options.run.exists():
        raise RunError(f"There is no folder {options.run}. To check an env: rl doctor --env {options.run}")
    if not 1 <= options.steps <= MOST_STEPS:
        raise RunError(f"--steps is {options.steps:,}, but should lie between 1 and {MOST_STEPS:,}.")

    from ..config.settings import parse_yaml

    env_options = parse_yaml(options.env_options or "{}", "--env-options")
    if not isinstance(env_options, dict):
        raise RunError("--env-options should be a mapping, such as '{max_episode_steps: 100}'.")

    from ..doctor import examine_env, examine_run

    with redirect_stdout(sys.stderr):  # What an env prints is no part of the findings.
        if options.run:
            findings = examine_run(options.run, options.steps)
        else:
            findings = examine_env(options.env, env_options, options.preprocess or "none", options.steps)
    problems = [finding.check for finding in findings if finding.verdict == "problem"]
    if options.json:
        print(to_json({"problems": problems, "findings": [finding._asdict() for finding in findings]}))
        return int(bool(problems))
    width = max(min(shutil.get_terminal_size((110, 0)).columns, 110), 60)
    for check, verdict, text in findings:
        start = f"{verdict.upper() if verdict == 'problem' else verdict:<9}{check:<14}"
        print(textwrap.fill(text, width, initial_indent=start, subsequent_indent=" " * len(start)))
    print(f"\nProblems: {', '.join(problems)}." if problems else "\nNo problem found.")
    return int(bool(problems))
