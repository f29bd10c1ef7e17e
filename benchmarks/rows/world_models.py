"""Dreamer with its presets, and both planners in native Pendulum and in a model learned from it."""

from pathlib import Path

import torch

import rl_envs
from rl_collectors import CEM, MPPI, evaluate
from rl_objectives.nn import MLP

from . import Row


def learned_model(steps: int, seed: int):
    """A network fitted to `steps` random steps of Pendulum."""
    data = rl_envs.make("native/Pendulum-v1", num_envs=steps // 50, seed=seed).rollout(50).reshape(-1)
    scale = torch.tensor([1.0, 1.0, 8.0])
    network = MLP(4, [32, 32], 4, "silu")

    def model(observation, action):
        output = network(observation / scale, action / 2)
        return observation + output[:, :3], 8 * output[:, 3]

    columns = data["observation"], data["action"], data["next", "observation"], data["next", "reward"]
    optimizer = torch.optim.Adam(network.parameters(), 0.02, fused=True)
    for update in range(2000):
        rows = torch.randint(steps, (256,))
        observation, action, following, reward = (column[rows] for column in columns)
        predicted, paid = model(observation, action)
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - update / 2000)
        optimizer.zero_grad()
        ((predicted - following).abs().mean() + (paid - reward).abs().mean() / 50).backward()
        optimizer.step()
    return model


def planned_return(row: Row, seed: int, folder: Path) -> float:
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, planner = rl_envs.make(row.env, num_envs=row.episodes), {"cem": CEM, "mppi": MPPI}[row.algorithm]
    model = learned_model(row.steps, seed) if row.steps else env
    return evaluate(env, planner(model, env.action_spec, **row.settings), row.episodes, seed).mean_return


ROWS = [
    Row("dreamer", "Pendulum-v1", 30_000, -200, episodes=96),
    Row("dreamer", "native/Catch", 10_000, 0.9, variant="pixels", episodes=200),
    # DreamerV3's 336, less a tenth. Each step is two of the simulator's.
    Row("dreamer", "dm_control/cheetah-run", 50_000, 302, episodes=8),
    *(
        Row(name, "native/Pendulum-v1", steps, -200, {"candidates": 64}, variant, measure=planned_return)
        for steps, variant in ((0, ""), (10_000, "learned model"))
        for name in ("cem", "mppi")
    ),
]
