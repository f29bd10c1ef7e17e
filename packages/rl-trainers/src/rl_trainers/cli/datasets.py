"""`rl record` and `rl estimate`."""

import argparse
import os
import statistics
from typing import Any

from ..runs.json_text import to_json
from .arguments import count, parse_for_run


def _add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="The run folder.")
    parser.add_argument("--checkpoint", metavar="STEP", help="A saved step, or best. (default: the last)")
    parser.add_argument("--epsilon", type=float, help="Chance of a random action. (default: 0)")
    parser.add_argument(
        "--noise-scale", type=float, help="Noise on continuous actions, in half-ranges. (default: 0)"
    )
    parser.add_argument("--seed", type=count, help="(default: 0)")


def _given(options: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if value is not None}


def record(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    _add_policy_arguments(parser)
    formats = "FILE.rlb, .hdf5, .npz, .parquet or .csv, or minari:ID. (default: RUN/dataset.rlb)"
    parser.add_argument("--out", metavar="DATASET", help=formats)
    parser.add_argument("--episodes", type=count, metavar="N", help="(default: 100, unless --steps is given)")
    parser.add_argument("--steps", type=count, metavar="N", help="Stop with the episode that reaches this.")
    options = _given(parse_for_run(parser, arguments))
    out = options.setdefault("out", os.path.join(options["run"], "dataset.rlb"))

    from .. import offline

    returns = offline.record(**options)
    print(f"Recorded {len(returns):,} episodes of mean return {statistics.fmean(returns):,.2f} in {out}.")


def estimate(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    _add_policy_arguments(parser)
    parser.add_argument("--dataset", required=True, help="A file, a folder, a URL, minari:ID or d4rl:NAME.")
    parser.add_argument("--dataset-options", metavar="YAML", help="Options of its format.")
    parser.add_argument("--gamma", type=float, help="(default: the run's)")
    parser.add_argument(
        "--steps", type=count, metavar="N", help="Gradient steps of fitted Q. (default: 10000)"
    )
    parser.add_argument("--device", help="(default: cpu)")
    parser.add_argument("--json", action="store_true", help="Print the estimates as JSON.")
    options = _given(parse_for_run(parser, arguments))
    as_json = options.pop("json")

    from .. import offline
    from ..config.settings import parse_yaml

    options["dataset_options"] = parse_yaml(options.get("dataset_options", "{}"), "--dataset-options")
    found = offline.estimate(**options, quiet=False)
    if as_json:
        print(to_json(found))
        return
    weighted = "none: it needs log_prob in the dataset and, for continuous actions, --noise-scale"
    if found["importance_sampling"] is not None:
        weighted = (
            f"{found['importance_sampling']:,.2f}, from {found['effective_episodes']:,.1f} episodes in effect"
        )
    print(f"Discounted return by fitted Q: {found['fitted_q']:,.2f}\nBy importance sampling: {weighted}")
    print(f"Of the dataset's own episodes: {found['data']:,.2f}")
