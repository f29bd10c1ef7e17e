"""Random actions, recording the rollout, against TorchRL, Gymnasium and EnvPool.

    python benchmarks/envs.py [single] [serial] [native] [workers]

Times are for 100 steps of the whole batch. Only TorchRL records as we do: the
other peers get ready-made actions and keep nothing. The exit status is 1 if
the native CartPoles are slower than Gymnasium's NumPy version.
"""

import sys
from contextlib import ExitStack, closing
from functools import partial

import envpool
import gymnasium
import numpy as np
import torch
from timing import compare
from torchrl.envs import GymEnv, ParallelEnv

import rl_envs

STEPS = 100


def stepping(env, actions):
    env.reset()

    def run():
        for action in actions:
            env.step(action)

    return run


def pushes(*shape):
    return np.random.default_rng(0).integers(2, size=(STEPS, *shape))


def single():
    ours, peer, bare = rl_envs.make("CartPole-v1"), GymEnv("CartPole-v1"), gymnasium.make("CartPole-v1")
    actions = pushes().tolist()
    bare.reset()

    def run_bare():
        for action in actions:
            if any(bare.step(action)[2:4]):
                bare.reset()

    contenders = {
        "rl_envs": partial(ours.rollout, STEPS),
        "TorchRL": partial(peer.rollout, STEPS, break_when_any_done=False),
        "the bare env": run_bare,
    }
    compare("One Gymnasium CartPole", contenders)


def serial():
    ours, peer = rl_envs.make("CartPole-v1", 64), gymnasium.make_vec("CartPole-v1", 64, "sync")
    contenders = {"rl_envs": partial(ours.rollout, STEPS), "SyncVectorEnv": stepping(peer, pushes(64))}
    compare("64 Gymnasium CartPoles", contenders)


def native():
    ours, actions = rl_envs.make("native/CartPole-v1", 1024), pushes(1024)
    contenders = {
        "rl_envs": partial(ours.rollout, STEPS),
        "EnvPool": stepping(envpool.make("CartPole-v1", "gymnasium", num_envs=1024), actions),
        "Gymnasium's NumPy version": stepping(gymnasium.make_vec("CartPole-v1", 1024), actions),
    }
    seconds = compare("1,024 native CartPoles", contenders, seconds=0.05, rounds=25)
    return seconds["rl_envs"] < seconds["Gymnasium's NumPy version"]


def workers():
    id = "HalfCheetah-v5"
    actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, 16, 6)).astype(np.float32)
    with ExitStack() as stack:
        # Both peers take one process per env. They come first, so that they fork a process without threads.
        vector = stack.enter_context(closing(gymnasium.make_vec(id, 16, "async")))
        parallel = stack.enter_context(closing(ParallelEnv(16, partial(GymEnv, id), mp_start_method="fork")))
        parallel.reset()
        spread, alone = (stack.enter_context(rl_envs.make(id, 16, workers=count)) for count in (2, 0))
        contenders = {
            "rl_envs, 2 workers": partial(spread.rollout, STEPS),
            "rl_envs, one process": partial(alone.rollout, STEPS),
            "AsyncVectorEnv": stepping(vector, actions),
            "TorchRL's ParallelEnv": partial(parallel.rollout, STEPS, break_when_any_done=False),
        }
        compare("16 HalfCheetahs", contenders)


if __name__ == "__main__":
    torch.set_num_threads(1)
    cases = {case.__name__: case for case in (single, serial, native, workers)}
    sys.exit(False in [cases[name]() for name in sys.argv[1:] or cases])
