"""Evolution against random search with the same steps, from the same wide draw of settings.

    python benchmarks/evolution.py ours --out DIR
    OTHER_PYTHON benchmarks/evolution.py agilerl --out DIR    # with AgileRL installed, after `ours`
    python benchmarks/evolution.py table --out DIR

Random search is a population of elites: it has the same first members and evaluations, and never selects.
The fittest member at the end is scored on episodes that no selection has seen.
"""

import argparse
import copy
import itertools
import json
import statistics
import time
from collections import defaultdict
from pathlib import Path

ENVS, ROLLOUT_STEPS, FINAL_EPISODES = 32, 32, 96
RANGES = {
    "lr": [1e-5, 3e-2],
    "gamma": [0.8, 0.999],
    "gae_lambda": [0.5, 0.99],
    "entropy_coef": [1e-5, 0.1],
    "clip": [0.02, 0.6],
    "epochs": [1, 10],
    "minibatch_size": [128, 1024],
}
WIDE = RANGES | {"lr": [1e-6, 0.1], "gamma": [0.5, 0.999], "entropy_coef": [1e-5, 1.0], "clip": [0.005, 0.9]}
PPO_SETTINGS = {"num_envs": ENVS, "rollout_steps": ROLLOUT_STEPS}
SHORT = {"population": 6, "steps": 8 * 6144, "generation_steps": 6144, "ranges": RANGES}
LONG = {"population": 8, "steps": 14 * 4096, "generation_steps": 4096, "ranges": WIDE}
DQN_RANGES = {
    "lr": [1e-5, 3e-2],
    "gamma": [0.8, 0.999],
    "tau": [1e-3, 0.5],
    "n_step": [1, 10],
    "batch_size": [16, 256],
    "epsilon_end": [0.005, 0.5],
}
TASKS = {
    "pendulum-wide": ("ppo", "native/Pendulum-v1", PPO_SETTINGS | LONG),
    "double-pendulum-wide": (
        "ppo",
        "InvertedDoublePendulum-v5",
        PPO_SETTINGS
        | LONG
        | {"steps": 14 * 2048, "generation_steps": 2048, "num_envs": 16, "eval_episodes": 4},
    ),
    "pendulum": ("ppo", "Pendulum-v1", PPO_SETTINGS | SHORT),
    "cartpole": (
        "dqn",
        "native/CartPole-v1",
        SHORT | {"steps": 8 * 1536, "generation_steps": 1536, "ranges": DQN_RANGES},
    ),
}
METHODS = ["evolution", "random search"]
AGILERL_NAMES = {
    "entropy_coef": "ent_coef",
    "clip": "clip_coef",
    "epochs": "update_epochs",
    "minibatch_size": "batch_size",
}


def ours(method, task, seed, out):
    from rl_trainers import Trainer
    from rl_trainers.evolution import Population

    algorithm, env, settings = TASKS[task]
    own = (
        {"elites": settings["population"]}
        if method == "random search"
        else {"share_replay": algorithm == "dqn"}
    )
    population = Population.create(
        algorithm,
        env=env,
        out=out / f"{task}-{method}-{seed}",
        seed=seed,
        start="drawn",
        **settings | own,
    )
    yield
    population.run(quiet=True)
    yield
    returns = Trainer.load(population.best).evaluate(FINAL_EPISODES, seed=10**6)
    yield statistics.fmean(returns), population.total_steps


def agilerl(method, task, seed, out):
    """The same first members, ranges and steps, with AgileRL's default tournament and chances of mutation."""
    import numpy as np
    import torch
    from agilerl.algorithms import PPO
    from agilerl.algorithms.core.registry import HyperparameterConfig, RLParameter
    from agilerl.hpo.mutation import Mutations
    from agilerl.hpo.tournament import TournamentSelection
    from agilerl.training.train_on_policy import train_on_policy
    from agilerl.utils.utils import make_vect_envs

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    np.random.seed(seed)
    env = make_vect_envs(TASKS[task][1], num_envs=ENVS, should_async_vector=False)
    env.reset(seed=seed)
    # Its usual factors, 0.8 and 1.2, would throw a discount from one end of its range to the other.
    gentle = {"shrink_factor": 0.98, "grow_factor": 1.02}
    ranges = {
        AGILERL_NAMES.get(name, name): RLParameter(
            low, high, dtype=type(low), **gentle if name[:2] == "ga" else {}
        )
        for name, (low, high) in RANGES.items()
    }
    first = json.loads((out / f"{task}-evolution-{seed}" / "history.json").read_text())["generations"][0]
    members = [
        PPO(
            env.single_observation_space,
            env.single_action_space,
            index=index,
            hp_config=HyperparameterConfig(**copy.deepcopy(ranges)),
            num_envs=ENVS,
            learn_step=ENVS * ROLLOUT_STEPS,
            **{AGILERL_NAMES.get(name, name): member["genes"][name] for name in RANGES},
        )
        for index, member in enumerate(first)
    ]
    chances = {"no_mutation": 0.4, "architecture": 0.2, "parameters": 0.2, "activation": 0.0, "rl_hp": 0.2}
    yield
    members, _ = train_on_policy(
        env,
        TASKS[task][1],
        "PPO",
        members,
        max_steps=SHORT["steps"],
        evo_steps=SHORT["generation_steps"],
        selection_strategy=TournamentSelection(2, True, SHORT["population"]),
        mutation=Mutations(**chances, new_layer_prob=0.2, mutate_elite=False, rand_seed=seed),
        wb=False,
        verbose=False,
    )
    yield
    # The loop ends with a selection, which puts the elite first.
    env.reset(seed=10**6)
    yield members[0].test(env, loop=FINAL_EPISODES // ENVS), sum(member.steps for member in members)


def measure(run, method, task, seed, out):
    """`run` yields before its loop, after it, and then the final score and the steps taken."""
    stages = run(method, task, seed, out)
    next(stages)
    wall, cpu = time.perf_counter(), time.process_time()
    next(stages)
    seconds = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    score, steps = next(stages)
    row = {"task": task, "method": method, "seed": seed, "return": score, "steps": steps, **seconds}
    with (out / "results.jsonl").open("a") as file:
        print(json.dumps(row), file=file)
    print(row, flush=True)


def table(out):
    groups = defaultdict(list)
    for row in map(json.loads, (out / "results.jsonl").read_text().splitlines()):
        groups[row["task"], row["method"]].append(row)
    print("| Task | Method | Return by seed | Mean | Steps | CPU s | Wall s |\n" + "| --- " * 7 + "|")
    for (task, method), rows in sorted(groups.items()):
        returns = ", ".join(f"{row['return']:,.0f}" for row in sorted(rows, key=lambda row: row["seed"]))
        means = (statistics.fmean(row[key] for row in rows) for key in ("return", "steps", "cpu", "wall"))
        print(f"| {task} | {method} | {returns} | " + " | ".join(f"{mean:,.0f}" for mean in means) + " |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["ours", "agilerl", "table"])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.what == "ours":
        for task, seed in itertools.product(options.tasks, options.seeds):
            for method in options.methods:
                measure(ours, method, task, seed, options.out)
    elif options.what == "agilerl":
        for seed in options.seeds:
            measure(agilerl, "AgileRL", "pendulum", seed, options.out)
    table(options.out)
