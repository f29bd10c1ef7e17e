"""Rejax, which compiles a whole run, Gymnax's env included, into one XLA program.

It clips each element of a gradient instead of its norm, and its PPO always clips values as well. It keeps no
training returns, so the last returns are those of 20 episodes played after the clock has stopped.
"""

import functools

import jax
import numpy as np
import rejax
from gymnax.wrappers import LogWrapper
from rejax.evaluate import evaluate

from . import TAU, Watch, Workload


def train(work: Workload, seed: int) -> dict[str, float] | None:
    if work.env not in ("CartPole-v1", "Pendulum-v1"):
        return None
    key = jax.random.PRNGKey(seed)
    if work.solve:
        return _solve(work, key)
    algorithm, run = _compiled(work)
    watch = Watch()
    state = jax.block_until_ready(run(key))
    result = watch.result(_updates(state))
    _, returns = evaluate(algorithm.make_act(state), key, algorithm.env, algorithm.env_params, 20)
    return result | {"return": float(returns.mean())}


def _algorithm(work: Workload):
    options = {"env": work.env, "num_envs": work.num_envs, "learning_rate": work.lr, "gamma": work.gamma}
    options |= {"total_timesteps": work.steps, "eval_freq": work.steps, "skip_initial_evaluation": True}
    layers = {"hidden_layer_sizes": (work.width,) * 2}
    if work.algorithm == "ppo":
        options |= {"num_steps": work.rollout_steps, "num_minibatches": work.rollout_size // work.batch_size}
        options |= {"num_epochs": work.epochs, "gae_lambda": work.gae_lambda, "max_grad_norm": 0.5}
        return rejax.PPO.create(**options, ent_coef=0.0, agent_kwargs={"activation": "tanh", **layers})
    options |= {"buffer_size": work.steps, "fill_buffer": work.warmup_steps, "batch_size": work.batch_size}
    options |= {"polyak": 1 - TAU, "agent_kwargs": {"activation": "relu"}}
    if work.algorithm == "sac":
        return rejax.SAC.create(**options, **layers)
    assert work.width == 64, "Rejax's DQN has no other width."
    return rejax.DQN.create(**options, ddqn=False, max_grad_norm=10.0)


@functools.cache
def _compiled(work: Workload):
    algorithm = _algorithm(work).replace(eval_callback=lambda *_: ())
    return algorithm, jax.jit(lambda key: algorithm.train(key)[0]).lower(jax.random.PRNGKey(0)).compile()


def _updates(state) -> int:
    return int((state.q_ts if hasattr(state, "q_ts") else state.critic_ts).step)


class _Logged(LogWrapper):
    def __deepcopy__(self, memo):
        """Rejax copies its env, which sends the wrapper's `__getattr__` round in a circle."""
        return self


def _solve(work: Workload, key) -> dict[str, float]:
    """One compiled call for each rollout. Of an env's episodes that end in one rollout, the last counts."""
    algorithm = _algorithm(work)
    algorithm = algorithm.replace(env=_Logged(algorithm.env))
    iterate, state = jax.jit(lambda state: algorithm.train_iteration(state)), algorithm.init_state(key)
    # The second call compiles again, since the first turns Python's numbers into arrays.
    jax.block_until_ready(iterate(iterate(state)))
    watch = Watch()
    for _ in range(work.rollouts):
        state = iterate(state)
        ended = np.asarray(state.env_state.episode_lengths) < work.rollout_steps
        watch.returns += np.asarray(state.env_state.returned_episode_returns)[ended].tolist()
        if watch.reached(work.solve):
            break
    return watch.result(_updates(state))
