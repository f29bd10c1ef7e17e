"""The collector against TorchRL's, with one Gymnasium CartPole and a linear policy, in this process.

Off-policy algorithms take one step per batch, so the fixed cost of a batch is paid at every step.
"""

from functools import partial

import torch
import torchrl.collectors
import torchrl.envs
from timing import compare
from torch import nn

import rl_envs
from rl_collectors import Collector


class Greedy(nn.Module):
    in_keys, out_keys = ("observation",), ("action",)

    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Linear(4, 2)

    def forward(self, tensordict):
        return tensordict.set("action", self.values(tensordict.get("observation")).argmax(-1))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy, make_env = Greedy(), partial(rl_envs.make, "CartPole-v1", seed=0)
    make_theirs = partial(torchrl.envs.GymEnv, "CartPole-v1", categorical_action_encoding=True)
    for steps in (1, 256):
        theirs = torchrl.collectors.Collector(
            make_theirs,
            policy,
            frames_per_batch=steps,
            trust_policy=True,
            auto_register_policy_transforms=False,
        )
        with Collector(make_env, policy, steps) as ours, make_env() as env:
            contenders = {
                "Collector": partial(next, ours),
                "env.rollout alone": partial(env.rollout, steps, policy),
                "TorchRL Collector": partial(next, iter(theirs)),
            }
            compare(f"A batch of {steps}", contenders)
        theirs.shutdown()


if __name__ == "__main__":
    main()
