"""The collector against TorchRL's, with one Gymnasium CartPole and a linear policy, in this process.

Off-policy algorithms take one step per batch, so the fixed cost of a batch is paid at every step. Then two
workers against one process, on HalfCheetahs. The exit status is 1 if they are less than 1.6 times as fast.
"""

import sys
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


class Torques(Greedy):
    def __init__(self) -> None:
        super().__init__()
        self.values = nn.Sequential(nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 6), nn.Tanh())

    def forward(self, tensordict):
        action = self.values(tensordict.get("observation").float())
        return tensordict.set("action", (action + torch.randn_like(action)).clamp(-1, 1))


def workers(envs: int) -> float:
    """How many times as fast two workers are, with the same envs in all and rollouts of 128 steps."""
    make, policy = partial(rl_envs.make, "HalfCheetah-v5"), Torques()
    with (
        Collector(partial(make, envs), policy, 128 * envs) as alone,
        Collector(partial(make, envs // 2), policy, 128 * envs, workers=2) as spread,
        Collector(partial(make, envs, workers=2), policy, 128 * envs) as stepped,
    ):
        contenders = {"the collector's workers": spread, "the env's workers": stepped, "one process": alone}
        runs = {name: partial(next, each) for name, each in contenders.items()}
        seconds = compare(f"{envs} HalfCheetahs", runs, rounds=15)
    return seconds["one process"] / seconds["the collector's workers"]


def batches() -> None:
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
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches()
    sys.exit(min(workers(16), workers(64)) < 1.6)
