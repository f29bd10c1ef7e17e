"""A plain PyTorch DQN that takes only its replay from us: prioritized, with 3-step returns."""

import copy
import statistics

import gymnasium
import torch
from torch import nn

from rl_buffers import NStep, Prioritized, ReplayBuffer

torch.manual_seed(0)
torch.set_num_threads(1)
env = gymnasium.make("CartPole-v1")
env.action_space.seed(0)
network = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
target = copy.deepcopy(network)
optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
buffer = ReplayBuffer(50_000, sampler=Prioritized(), unit=NStep(3, gamma=0.99), seed=0)

(observation, _), returns = env.reset(seed=0), [0.0]
for step in range(20_000):
    explores = torch.rand(()) < max(0.05, 1 - step / 2000)
    action = env.action_space.sample() if explores else int(network(torch.tensor(observation)).argmax())
    following, reward, terminated, truncated, _ = env.step(action)
    # The first write fixes each dtype, and some envs give now an int and now a NumPy float as the reward.
    outcome = {"reward": float(reward), "terminated": terminated, "truncated": truncated}
    buffer.add({"observation": observation, "action": action, "next": {"observation": following, **outcome}})
    observation = following
    returns[-1] += reward
    if terminated or truncated:
        if statistics.fmean(returns[-10:]) > 150:
            break
        observation, _ = env.reset()
        returns.append(0.0)

    if step >= 500 and step % 4 == 0:
        batch = buffer.sample(128)
        with torch.no_grad():
            # `discount` is gamma to the power of the steps summed, or 0 after a termination.
            best = target(batch["next", "observation"]).amax(-1)
            wanted = batch["next", "reward"] + batch["discount"] * best
        error = network(batch["observation"]).gather(1, batch["action"][:, None])[:, 0] - wanted
        optimizer.zero_grad()
        (batch["weight"] * error**2).mean().backward()
        optimizer.step()
        buffer.update_priority(batch["index"], error.abs())
    if step % 100 == 0:
        target.load_state_dict(network.state_dict())

print(f"Mean return {statistics.fmean(returns[-10:]):.1f} after {step:,} steps")
