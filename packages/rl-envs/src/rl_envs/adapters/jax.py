"""Functional JAX envs: Brax and Jumanji. Arrays cross by DLPack, and gradients by `jax.vjp`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rl_specs import Bounded, Composite, Unbounded

from ..columns import Columns, from_tensordict, map_leaves, take
from ..env import Env
from ..errors import require, unknown
from ..specs import EnvSpecs, flags
from ..tensor_env import TensorEnv
from .dm_env import space_of
from .spaces import spec_of


class JaxEnv(TensorEnv):
    """Batches and compiles two functions of one env.

    `reset(key)` returns a pytree and the entries of the state spec. `step(pytree, action)` returns the next
    pytree and those entries with `reward`, `terminated` and `truncated`. The action is one array.
    The pytree travels as two flat tensors, so its number of leaves does not add to the cost of a step.
    """

    def __init__(self, reset: Callable, step: Callable, specs: EnvSpecs, **options: Any) -> None:
        import jax

        super().__init__(specs, **options)
        pack, unpack = _packing(jax.eval_shape(reset, jax.random.PRNGKey(0))[0])
        self._dtypes = map_leaves(lambda leaf: leaf.dtype, from_tensordict(specs.step.zero()))

        def first(seed: Any) -> Columns:
            tree, shown = reset(seed.astype("uint32"))
            return {**shown, **pack(tree)}

        def following(floats: Any, integers: Any, action: Any) -> Columns:
            tree, shown = step(unpack(floats, integers), action)
            # A constant reward may be a plain number.
            return {**jax.tree.map(jax.numpy.asarray, shown), **pack(tree)}

        def pull_back(floats: Any, integers: Any, action: Any, cotangents: list) -> tuple:
            def smooth(floats: Any, action: Any) -> list:
                return [x for x in jax.tree.leaves(following(floats, integers, action)) if _is_float(x)]

            return jax.vjp(smooth, floats, action)[1](cotangents)

        self._first, self._following, self._pull_back = (
            jax.jit(jax.vmap(f)) for f in (first, following, pull_back)
        )

    def initial(self, count: int) -> Columns:
        # Always a whole batch: every new size would compile again.
        keys = torch.randint(
            2**31, (self.num_envs, 2), generator=self.generator, device=self.device, dtype=torch.int32
        )
        return self._cast(take(map_leaves(torch.from_dlpack, self._first(_to_jax(keys))), slice(count)))

    def transition(self, state: Columns, action: Tensor) -> Columns:
        inputs, count = [state["floats"], state["integers"], action], len(action)
        if count < self.num_envs:
            padded = torch.arange(self.num_envs, device=self.device) % count
            inputs = [value[padded] for value in inputs]
        structure: list = []
        outputs = _Step.apply(self, structure, *inputs)
        result = structure[0].unflatten(outputs)
        return self._cast(take(result, slice(count)) if count < self.num_envs else result)

    def _cast(self, data: Columns) -> Columns:
        return {
            k: map_leaves(Tensor.to, v, self._dtypes[k]) if k in self._dtypes else v for k, v in data.items()
        }


class _Step(torch.autograd.Function):
    """One step of a `JaxEnv`. The backward pass runs the step again, so only its inputs are kept."""

    @staticmethod
    def forward(context: Any, env: JaxEnv, structure: list, *inputs: Tensor) -> tuple:
        import jax

        arrays, tree = jax.tree.flatten(env._following(*map(_to_jax, inputs)))
        structure.append(tree)
        context.env, context.smooth = env, [_is_float(array) for array in arrays]
        context.save_for_backward(*inputs)
        return tuple(torch.from_dlpack(array) for array in arrays)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple:
        cotangents = [_to_jax(g) for g, smooth in zip(gradients, context.smooth, strict=True) if smooth]
        floats, action = context.env._pull_back(*map(_to_jax, context.saved_tensors), cotangents)
        by_action = torch.from_dlpack(action) if context.needs_input_grad[-1] else None
        return None, None, torch.from_dlpack(floats), None, by_action


def _to_jax(tensor: Tensor) -> Any:
    import jax

    tensor = tensor.detach().contiguous()
    # On the CPU, DLPack needs an alignment that a slice of a tensor may lack.
    return (
        jax.device_put(tensor.numpy(), jax.devices("cpu")[0])
        if tensor.is_cpu
        else jax.dlpack.from_dlpack(tensor)
    )


def _is_float(array: Any) -> bool:
    return np.issubdtype(array.dtype, np.floating)


def _packing(template: Any) -> tuple[Callable, Callable]:
    """Functions between a pytree like `template` and two vectors: its floats and its other leaves."""
    import jax
    import jax.numpy as jnp

    likes, structure = jax.tree.flatten(template)

    def pack(tree: Any) -> Columns:
        # One leading zero keeps a vector from being empty.
        parts: dict[bool, list] = {True: [jnp.zeros(1, float)], False: [jnp.zeros(1, int)]}
        for like, leaf in zip(likes, jax.tree.leaves(tree), strict=True):
            parts[_is_float(like)].append(jnp.ravel(leaf).astype(float if _is_float(like) else int))
        return {"floats": jnp.concatenate(parts[True]), "integers": jnp.concatenate(parts[False])}

    def unpack(floats: Any, integers: Any) -> Any:
        vectors, values = {True: floats[1:], False: integers[1:]}, []
        for like in likes:
            part, vectors[_is_float(like)] = jnp.split(vectors[_is_float(like)], [like.size])
            values.append(part.reshape(like.shape).astype(like.dtype))
        return structure.unflatten(values)

    return pack, unpack


def adapt_brax(env: Any, *, max_steps: int | None = None, **options: Any) -> Env:
    """Brax's own wrappers for batching, time limits and autoreset are replaced by ours."""
    max_steps = max_steps or getattr(env, "episode_length", 1000)
    if getattr(env, "action_repeat", 1) != 1:
        raise ValueError("Brax's action_repeat is not supported. Repeat actions with a transform.")
    return from_states(env.unwrapped, max_steps=max_steps, **options)


def state_spec_of(reset: Callable) -> Composite:
    """Real numbers, in the shapes of what `reset` shows."""
    import jax

    return Composite(
        map_leaves(lambda leaf: Unbounded(leaf.shape), jax.eval_shape(reset, jax.random.PRNGKey(0))[1])
    )


def from_states(env: Any, **options: Any) -> Env:
    """For an env whose `reset` and `step` give a state with `obs`, `reward` and `done`."""

    def reset(key: Any) -> tuple:
        state = env.reset(key)
        return state, {"observation": state.obs}

    def step(state: Any, action: Any) -> tuple:
        state = env.step(state, action)
        return state, {"observation": state.obs, "reward": state.reward, "terminated": state.done > 0}

    return JaxEnv(
        reset, step, EnvSpecs(state_spec_of(reset), Bounded(-1.0, 1.0, (env.action_size,))), **options
    )


def adapt_jumanji(env: Any, **options: Any) -> Env:
    """A mask is lifted out of the observation if it covers each component of the action separately."""
    actions, fields = space_of(env.action_spec), _fields(env.observation_spec)
    size = _mask_size(actions, fields.get("action_mask")) if type(fields) is dict else 0
    if size:
        fields = {name: spec for name, spec in fields.items() if name != "action_mask"}

    def read(observation: Any, spec: Any) -> Any:
        return (
            {k: read(getattr(observation, k), v) for k, v in spec.items()}
            if type(spec) is dict
            else observation
        )

    def show(observation: Any) -> Columns:
        state = {"observation": read(observation, fields)}
        if size:
            mask = observation.action_mask
            state["action_mask"] = (mask | ~mask.any(-1, keepdims=True)).reshape(size)
        return state

    def reset(key: Any) -> tuple:
        state, moment = env.reset(key)
        return state, show(moment.observation)

    def step(state: Any, action: Any) -> tuple:
        state, moment = env.step(state, action)
        terminated = moment.last() & ~moment.discount.any()
        ends = {"terminated": terminated, "truncated": moment.last() & ~terminated}
        return state, {**show(moment.observation), "reward": moment.reward, **ends}

    mask = {"action_mask": flags(size)} if size else {}
    state = Composite({"observation": spec_of(space_of(fields)), **mask})
    return JaxEnv(reset, step, EnvSpecs(state, spec_of(actions), Unbounded(env.reward_spec.shape)), **options)


def _fields(spec: Any) -> Any:
    return spec if hasattr(spec, "dtype") else {name: _fields(part) for name, part in spec._specs.items()}


def _mask_size(actions: spaces.Space, mask: Any) -> int:
    shape = tuple(getattr(mask, "shape", ()))
    if isinstance(actions, spaces.Discrete):
        return shape[0] if shape == (actions.n,) else 0
    if not isinstance(actions, spaces.MultiDiscrete) or shape == tuple(actions.nvec):
        return 0  # A mask over combinations of components stays in the observation.
    separate = len(shape) == 2 and actions.nvec.tolist() == [shape[1]] * shape[0]
    return shape[0] * shape[1] if separate else 0


def find_brax(name: str, **options: Any) -> Callable[..., Env]:
    known = require("brax.envs", "brax")._envs
    if name not in known:
        raise unknown("env", f"brax/{name}", [f"brax/{each}" for each in known])
    return partial(_build_brax, known[name], **options)


def _build_brax(kind: type, *, num_envs: int, device: Any, max_steps: int = 1000, **options: Any) -> Env:
    return adapt_brax(kind(**options), num_envs=num_envs, device=device, max_steps=max_steps)


def find_jumanji(name: str, **options: Any) -> Callable[..., Env]:
    known = require("jumanji", "jumanji").registered_environments()
    if name not in known:
        raise unknown("env", f"jumanji/{name}", [f"jumanji/{each}" for each in known])
    return partial(_build_jumanji, name, **options)


def _build_jumanji(name: str, *, num_envs: int, device: Any, **options: Any) -> Env:
    import jumanji

    return adapt_jumanji(jumanji.make(name, **options), num_envs=num_envs, device=device)
