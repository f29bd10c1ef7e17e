"""Evolution against random search, from the same wide draw of settings: the table of docs/results.md.

    python benchmarks/evolution.py [--agilerl PYTHON] [--tasks NAME ...] [--seeds N ...] [--out FOLDER]

Random search is a population of elites: it has the same first members, steps and evaluations, and never
selects. The fittest member at the end is scored on episodes that no selection has seen. AgileRL needs an
environment of its own. The exit status is 1 unless evolution has the better mean on every task.
"""

import argparse
import copy
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

POPULATION, GENERATIONS, ROLLOUT_STEPS, FINAL_EPISODES, FINAL_SEED = 8, 10, 32, 96, 10**6
RANGES = {
    "lr": [1e-6, 0.1],
    "gamma": [0.5, 0.999],
    "gae_lambda": [0.5, 0.99],
    "entropy_coef": [1e-5, 1.0],
    "clip": [0.005, 0.9],
    "epochs": [1, 10],
    "minibatch_size": [128, 1024],
}
TASKS = {
    "pendulum": {"env": "native/Pendulum-v1", "num_envs": 32, "steps": 81_920},
    "double-pendulum": {"env": "InvertedDoublePendulum-v5", "num_envs": 16, "steps": 40_960},
}
SEEDS = [3, 4, 5]
"""Selection and mutation were tuned on seeds 0 to 2 and from 10 up."""
METHODS = {"evolution": {}, "random search": {"elites": POPULATION}}
AGILERL_TASK = "double-pendulum"
AGILERL_NAMES = {
    "entropy_coef": "ent_coef",
    "clip": "clip_coef",
    "epochs": "update_epochs",
    "minibatch_size": "batch_size",
}


@contextmanager
def timed() -> Iterator[dict]:
    seconds, wall, cpu = {}, time.perf_counter(), time.process_time()
    yield seconds
    seconds |= {"cpu": time.process_time() - cpu, "wall": time.perf_counter() - wall}


def ours(method: str, task: str, seed: int, out: Path) -> tuple[dict, list[dict]]:
    """The result, and the first members' settings."""
    from rl_trainers import Trainer
    from rl_trainers.evolution import Population

    settings = TASKS[task] | METHODS[method] | {"generation_steps": TASKS[task]["steps"] // GENERATIONS}
    settings |= {"population": POPULATION, "rollout_steps": ROLLOUT_STEPS, "start": "drawn", "ranges": RANGES}
    population = Population.create("ppo", out=out / f"{task}-{method}-{seed}", seed=seed, **settings)
    with timed() as seconds:
        population.run(quiet=True)
    score = statistics.fmean(Trainer.load(population.best).evaluate(FINAL_EPISODES, seed=FINAL_SEED))
    first = [member.genes for member in population.history[0]]
    return {"return": score, "steps": population.total_steps, **seconds}, first


def agilerl(seed: int, first: list[dict]) -> dict:
    """The same first members, ranges and steps, with AgileRL's default tournament and chances of mutation."""
    import numpy as np
    import torch
    from agilerl.algorithms import PPO
    from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
    from agilerl.hpo.mutation import Mutations
    from agilerl.hpo.tournament import TournamentSelection
    from agilerl.training.train_on_policy import train_on_policy
    from agilerl.utils.utils import make_vect_envs

    name, envs, steps = (TASKS[AGILERL_TASK][key] for key in ("env", "num_envs", "steps"))
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)
    env = make_vect_envs(name, num_envs=envs, should_async_vector=False)
    env.reset(seed=seed)
    # Its usual factors, 0.8 and 1.2, would throw a discount from one end of its range to the other.
    gentle = {gene: {"shrink_factor": 0.98, "grow_factor": 1.02} for gene in ("gamma", "gae_lambda")}
    ranges = {
        AGILERL_NAMES.get(gene, gene): RLParameter(low, high, dtype=type(low), **gentle.get(gene, {}))
        for gene, (low, high) in RANGES.items()
    }
    members = [
        PPO(
            env.single_observation_space,
            env.single_action_space,
            index=index,
            hp_config=HyperparameterConfig(**copy.deepcopy(ranges)),
            num_envs=envs,
            learn_step=envs * ROLLOUT_STEPS,
            **{AGILERL_NAMES.get(gene, gene): genes[gene] for gene in RANGES},
        )
        for index, genes in enumerate(first)
    ]
    chances = {"no_mutation": 0.4, "architecture": 0.2, "parameters": 0.2, "activation": 0.0, "rl_hp": 0.2}
    with timed() as seconds:
        members, _ = train_on_policy(
            env,
            name,
            "PPO",
            members,
            max_steps=steps,
            evo_steps=steps // GENERATIONS,
            selection_strategy=TournamentSelection(2, True, POPULATION),
            mutation=Mutations(**chances, new_layer_prob=0.2, mutate_elite=False, rand_seed=seed),
            wb=False,
            verbose=False,
        )
    # The loop ends with a selection, which puts the elite first.
    env.reset(seed=FINAL_SEED)
    score = members[0].test(env, loop=FINAL_EPISODES // envs)
    return {"return": score, "steps": sum(member.steps for member in members), **seconds}


def ask_agilerl(python: str, seed: int, first: list[dict]) -> dict:
    command = [python, __file__, "--as-agilerl", json.dumps([seed, first])]
    offline = os.environ | {"WANDB_MODE": "disabled"}
    return json.loads(subprocess.run(command, env=offline, stdout=subprocess.PIPE, check=True).stdout)


def compare(options: argparse.Namespace, out: Path) -> bool:
    results = defaultdict(list)
    for task, seed in itertools.product(options.tasks, options.seeds):
        rows = {}
        for method in METHODS:
            rows[method], first = ours(method, task, seed, out)
        if options.agilerl and task == AGILERL_TASK:
            rows["AgileRL"] = ask_agilerl(options.agilerl, seed, first)
        for method, row in rows.items():
            results[task, method].append(row)
            print(task, seed, method, row, file=sys.stderr)

    def mean(task: str, method: str, key: str = "return") -> float:
        return statistics.fmean(row[key] for row in results[task, method])

    print("| Task | Method | Return by seed | Mean | Steps in all | CPU s | Wall s |\n" + "| --- " * 7 + "|")
    for (task, method), rows in results.items():
        returns = ", ".join(f"{row['return']:,.0f}" for row in rows)
        means = " | ".join(f"{mean(task, method, key):,.0f}" for key in ("return", "steps", "cpu", "wall"))
        print(f"| `{TASKS[task]['env']}` | {method} | {returns} | {means} |")
    return all(mean(task, "evolution") > mean(task, "random search") for task in options.tasks)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--agilerl", metavar="PYTHON", help="An interpreter that has AgileRL and MuJoCo.")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    parser.add_argument("--out", metavar="FOLDER", type=Path, help="Keep the populations here.")
    parser.add_argument("--as-agilerl", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_agilerl:
        with redirect_stdout(sys.stderr):
            result = agilerl(*options.as_agilerl)
        print(json.dumps(result))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        return int(not compare(options, options.out or Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
