"""How a run's time and memory grow with ten times the envs, the steps or the replay buffer.

    python benchmarks/growth.py

Each run has a process of its own. Memory is the rise of its peak, checkpoints included, from before the run
was built. The exit status is 1 if either grows by over half more than the job does.
"""

import sys
import tempfile

from peaks import fresh_processes, peak_megabytes

from rl_trainers import Trainer

PPO = {"algorithm": "ppo", "num_envs": 256, "rollout_steps": 32, "minibatch_size": 2048, "epochs": 2}
DQN = {"algorithm": "dqn", "num_envs": 256, "rollout_steps": 1, "updates_per_step": 1 / 512}
DQN |= {"prioritized": True, "hidden": [64, 64], "buffer_size": 50_000}
# The smaller run, what is ten times as large in the other, and by how much the job's time and memory grow.
CASES = {
    "PPO, envs": (PPO | {"num_envs": 1024, "steps": 131_072}, ("num_envs", "steps"), 10, 10),
    "PPO, steps": (PPO | {"steps": 106_496}, ("steps",), 10, 1),
    "DQN, envs": (DQN | {"steps": 51_200}, ("num_envs", "steps"), 10, 10),
    "DQN, steps": (DQN | {"steps": 102_400}, ("steps",), 10, 1),
    "DQN, buffer": (DQN | {"steps": 1_024_000, "buffer_size": 100_000}, ("buffer_size",), 1, 10),
}


def measure(settings: dict) -> tuple[float, float]:
    before = peak_megabytes()
    with tempfile.TemporaryDirectory() as out:
        trainer = Trainer.create(env="native/CartPole-v1", out=out, **settings).run(quiet=True)
    return trainer.train_seconds, peak_megabytes() - before


def main() -> int:
    met = True
    print(
        "| Ten times the | From | Seconds | Ratio | The job's | MB | Ratio | The job's |\n"
        + "| --- " * 8
        + "|"
    )
    with fresh_processes() as pool:
        for name, (small, grown, *needed) in CASES.items():
            runs = [
                pool.apply(measure, [each]) for each in (small, small | {k: 10 * small[k] for k in grown})
            ]
            cells = [name, f"{small[grown[0]]:,}"]
            for before, after, job in zip(*runs, needed, strict=True):
                cells += [f"{before:.1f} to {after:.1f}", f"{after / before:.2f}", str(job)]
                met &= after / before <= 1.5 * job
            print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
