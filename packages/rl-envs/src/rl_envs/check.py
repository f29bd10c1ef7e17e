"""`check_env`: the checks that the inner loop leaves out."""

from collections.abc import Iterator
from typing import Any

import torch

from .columns import Columns, from_tensordict, leaves, lookup, map_leaves, put, take, to_tensor
from .env import Env
from .specs import name, require_layout


def check_env(env: Env, *, steps: int = 100, seeded: bool = True) -> None:
    """Runs `env` for `steps` random steps, and raises a ValueError that explains every fault it finds.

    It looks for values outside their specs, arrays that change after they were returned, and, unless
    `seeded` is False, faults of seeding, partial resets and saving. Episodes under way are lost.
    """
    training = env.training
    env.eval()  # A normaliser that went on learning would make two runs differ.
    try:
        with torch.no_grad():
            faults = dict(_watch(env, steps))
            if seeded and not faults:
                faults = dict(_seeding(env, steps))
                faults = faults or dict([*_partial_reset(env), *_saving(env, steps)])
    finally:
        env.train(training)
        env._loop.state = None
    if faults:
        raise ValueError(
            "\n".join([f"{type(env).__name__} has faults:", *[f"- {x}" for x in faults.values()]])
        )


# Each check yields (kind, explanation), so that a fault that recurs is told once.
Faults = Iterator[tuple[Any, str]]


def _watch(env: Env, steps: int) -> Faults:
    try:
        state = env.reset(seed=0)
        for time in range(steps):
            shown = {key: from_tensordict(state[key]) for key in env.state_spec}
            yield from _values(env.state_spec, shown, env.num_envs, "a reset", state["is_init"])
            for path, mask in leaves(shown.get("action_mask", {})):
                if not mask.any(-1).all():
                    yield "mask", f"{name(('action_mask', *path))} leaves no legal action at step {time}."
                    return
            state["action"] = map_leaves(to_tensor, env._loop.random.sample(shown.get("action_mask")))
            held = from_tensordict(state)
            copy = map_leaves(torch.clone, held)
            transition, state = env.step(state)
            for path in _differences(held, copy):
                yield (
                    ("alias", path),
                    (
                        f"{name(path)} was changed in place by a step, which spoils the transition. "
                        "Return copies of arrays that the env keeps, and leave the action alone."
                    ),
                )
            result = {key: from_tensordict(transition["next", key]) for key in env.specs.step}
            yield from _values(env.specs.step, result, env.num_envs, "a step", slice(None))
    except (ValueError, TypeError) as error:
        yield "error", str(error)


def _values(spec: Any, data: Columns, count: int, source: str, rows: Any) -> Faults:
    require_layout(spec, data, count, f"The result of {source}")
    for path, leaf in leaves(spec):
        value = lookup(data, path)[rows]
        if not value.isfinite().all():
            yield ("value", path), f"{name(path)} is NaN or infinite after {source}."
        elif reason := leaf.mismatch(value):
            yield ("value", path), f"{name(path)} is outside its spec after {source}. {reason}"


def _differences(left: Any, right: Any) -> list[tuple[str, ...]]:
    return [
        path
        for path, value in leaves(left)
        if not torch.equal(to_tensor(value), to_tensor(lookup(right, path)))
    ]


def _run(env: Env, seed: int, steps: int) -> Columns:
    return from_tensordict(env.seed(seed).rollout(steps))


def _seeding(env: Env, steps: int) -> Faults:
    first = _run(env, 1, steps)
    if differing := _differences(first, _run(env, 1, steps)):
        yield (
            "seed",
            (
                f"Two runs with one seed differ in {name(differing[0])}. Draw from self.generator "
                "(or the seed that reset is given), not a global one, and let a reset clear all state."
            ),
        )
        return
    starts = [{"observation": from_tensordict(env.reset(seed)["observation"])} for seed in range(20)]
    by_seed = any(_differences(starts[0], start) for start in starts)
    by_row = any(_differences(take(start, slice(1, None)), take(start, slice(-1))) for start in starts)
    if env.num_envs > 1 and by_seed and not by_row:
        yield (
            "rows",
            "First observations depend on the seed, but all envs get the same. Give each its own draws.",
        )


def _partial_reset(env: Env) -> Faults:
    """Restarting env 0 must change nothing in the next step of the others."""
    try:
        if env.num_envs > 1 and (differing := _differences(_others(env, False), _others(env, True))):
            yield (
                "rows",
                f"Resetting env 0 changed {name(differing[0])} of others. Touch only the given rows.",
            )
    except NotImplementedError:
        pass  # Some simulators can only restart an env that has ended.
    except ValueError as error:
        yield "rows", f"{error} Return only the rows that are asked for."


def _others(env: Env, restart: bool) -> Columns:
    """The third step of all envs but the first, which is restarted before it or not."""
    _run(env, 2, 2)
    loop: Any = env._loop
    state = {key: loop.state[key] for key in env.state_spec}
    if restart:
        draws, first = env.generator.get_state(), loop.rows[:1]
        fresh = loop.reset(first)
        env.generator.set_state(draws)
        require_layout(env.state_spec, fresh, 1, "The result of resetting one env")
        state = put(state, first, fresh)
    data = loop.step({**state, "action": loop.random.sample(state.get("action_mask"))}, loop.rows)
    return take(data, slice(1, None))


def _saving(env: Env, steps: int) -> Faults:
    if env.restorable:
        _run(env, 3, max(steps // 3, 1))
        saved, expected = env.state_dict(), from_tensordict(env.rollout(steps))
        env.load_state_dict(saved)
        if differing := _differences(expected, from_tensordict(env.rollout(steps))):
            yield (
                "save",
                f"After load_state_dict, {name(differing[0])} differs from an unbroken run. Save all state.",
            )
