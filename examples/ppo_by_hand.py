"""PPO on CartPole as a hand-written loop over the public layers, without the trainer."""

from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor, nn

import rl_envs
from rl_collectors import Collector, evaluate
from rl_objectives.losses import PPOLoss, with_advantage
from rl_objectives.nn import MLP, Categorical, init_orthogonal


class Actor(nn.Module):
    def __init__(self, observations: int, actions: int) -> None:
        super().__init__()
        self.logits = init_orthogonal(MLP(observations, [64, 64], actions, "tanh"), last_gain=0.01)

    def forward(self, observation: Tensor) -> Categorical:
        return Categorical(self.logits(observation))

    def act(self, state: TensorDict, *, greedy: bool = False) -> TensorDict:
        distribution = self(state["observation"])
        state["action"] = distribution.mode if greedy else distribution.sample()
        state["log_prob"] = distribution.log_prob(state["action"])
        return state


torch.manual_seed(0)
torch.set_num_threads(1)
make_env = partial(rl_envs.make, "CartPole-v1", num_envs=8)
test_env = make_env()
observations = test_env.observation_spec.shape[0]
actor = Actor(observations, test_env.action_spec.n)
critic = init_orthogonal(MLP(observations, [64, 64], 1, "tanh"), last_gain=1.0)
loss = PPOLoss(actor, critic)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)
decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=60)

with Collector(make_env, actor.act, frames_per_batch=512, total_frames=30_000, seed=0) as collector:
    for rollout in collector:  # [env, time]
        rollout["next", "reward"] *= 0.05  # keeps values near 1, which the trainer does by running statistics
        steps = with_advantage(rollout, critic, gamma=0.98, lmbda=0.9).reshape(-1)
        for _ in range(4):
            for chosen in torch.randperm(len(steps)).split(256):
                optimizer.zero_grad()
                loss(steps[chosen]).loss.backward()
                nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        decay.step()
        collector.update_weights()

result = evaluate(test_env, partial(actor.act, greedy=True), episodes=20, seed=1)
print(f"Mean return {result.mean_return:.1f}")
