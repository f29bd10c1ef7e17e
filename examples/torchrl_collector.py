"""TorchRL's env, actor and collector, with our advantages and PPO loss. Needs torchrl."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, RewardSum, TransformedEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor

from rl_objectives.losses import Keys, PPOLoss, with_advantage
from rl_objectives.nn import MLP


class Actor(nn.Module):
    """Our losses call the network itself: from an observation to a distribution, which may be TorchRL's."""

    def __init__(self, logits):
        super().__init__()
        self.logits = logits

    def forward(self, observation):
        return OneHotCategorical(logits=self.logits(observation))


torch.manual_seed(0)
torch.set_num_threads(1)
env = TransformedEnv(GymEnv("CartPole-v1"), RewardSum())
env.set_seed(0)
logits, critic = MLP(4, [64, 64], 2, "tanh"), MLP(4, [64, 64], 1, "tanh")
policy = ProbabilisticActor(
    TensorDictModule(logits, in_keys=["observation"], out_keys=["logits"]),
    in_keys=["logits"],
    distribution_class=OneHotCategorical,
    return_log_prob=True,
)
keys = Keys(log_prob="action_log_prob")
loss = PPOLoss(Actor(logits), critic, keys=keys)
optimizer = torch.optim.Adam(loss.parameters(), lr=1e-3)

collector = Collector(
    env, policy, frames_per_batch=512, total_frames=8192, auto_register_policy_transforms=False
)
returns = []
for batch in collector:  # [time], with trailing dimensions of 1 and one-hot actions
    returns += batch["next", "episode_reward"][batch["next", "done"]].tolist()
    batch["next", "reward"] *= 0.05  # keeps values near 1
    steps = with_advantage(batch, critic, gamma=0.98, lmbda=0.9, keys=keys)
    for _ in range(8):
        for chosen in torch.randperm(len(steps)).split(128):
            optimizer.zero_grad()
            loss(steps[chosen]).loss.backward()
            optimizer.step()
    collector.update_policy_weights_()
collector.shutdown()
print(f"Mean return {sum(returns[-10:]) / 10:.1f}")
