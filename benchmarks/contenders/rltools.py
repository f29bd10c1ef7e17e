"""RLtools, which compiles its C++ for each setting and this processor, and steps Gymnasium's envs.

It has continuous actions only, no DQN and no gradient clipping. It does not tell how many updates it took,
so that count follows from the settings. Its warm-up must fill a batch, so it may take more random steps.
"""

import functools
import zlib

import gymnasium
import rltools

from . import TAU, Watch, Workload

_RETURNS: list[float] = []


class _Scaled:
    """RLtools acts between -1 and 1. Gymnasium's wrappers for that and for returns would cost it more."""

    def __init__(self, id: str) -> None:
        self._env, self._return = gymnasium.make(id), 0.0
        self.spec, self.observation_space = self._env.spec, self._env.observation_space
        self._scale = self._env.action_space.high
        self.action_space = gymnasium.spaces.Box(-1, 1, self._scale.shape)

    def reset(self):
        self._return = 0.0
        return self._env.reset()

    def step(self, action):
        outcome = _, reward, terminated, truncated, _ = self._env.step(action * self._scale)
        self._return += reward
        if terminated or truncated:
            _RETURNS.append(float(self._return))
        return outcome


def _rounds(work: Workload) -> int:
    return work.rollouts + max(work.batch_size - work.warmup_steps, 0) * (work.algorithm == "sac")


@functools.cache
def _compiled(work: Workload):
    options = {"interface_name": f"w{zlib.crc32(repr(work).encode())}", "enable_evaluation": False}
    options |= {"GAMMA": work.gamma, "OPTIMIZER_ALPHA": work.lr, "N_ENVIRONMENTS": work.num_envs}
    # Its three layers are two hidden ones and the output.
    options |= {"ACTOR_HIDDEN_DIM": work.width, "CRITIC_HIDDEN_DIM": work.width, "STEP_LIMIT": _rounds(work)}
    make = functools.partial(_Scaled, work.env)
    if work.algorithm == "sac":
        options |= {"ACTOR_BATCH_SIZE": work.batch_size, "CRITIC_BATCH_SIZE": work.batch_size, "ALPHA": 1.0}
        options |= {"N_WARMUP_STEPS": max(work.warmup_steps, work.batch_size), "CRITIC_POLYAK": 1 - TAU}
        return rltools.SAC(make, **options)
    options |= {"ACTOR_ACTIVATION_FUNCTION": "TANH", "CRITIC_ACTIVATION_FUNCTION": "TANH"}
    options |= {"ON_POLICY_RUNNER_STEPS_PER_ENV": work.rollout_steps, "BATCH_SIZE": work.batch_size}
    options |= {"N_EPOCHS": work.epochs, "LAMBDA": work.gae_lambda, "INITIAL_ACTION_STD": 1.0}
    return rltools.PPO(make, ACTION_ENTROPY_COEFFICIENT=0.0, **options)


def train(work: Workload, seed: int) -> dict[str, float] | None:
    if work.env not in ("Pendulum-v1", "HalfCheetah-v5"):
        return None
    state = _compiled(work).State(seed)
    _RETURNS.clear()
    watch = Watch()
    for _ in range(_rounds(work)):
        state.step()
    watch.returns = _RETURNS
    if work.algorithm == "sac":
        return watch.result(work.steps - work.warmup_steps)
    return watch.result(work.rollouts * work.epochs * work.rollout_size // work.batch_size)
