"""Whether an env keeps its promises: its specs, its seeding, and arrays that stay as they were returned."""

import copy
from typing import Any

import numpy as np

from rl_envs import Env, check_env
from rl_envs.columns import from_tensordict, leaves, lookup, to_arrays

from ..data.task import Task
from .findings import Finding

ENVS, STEPS = 2, 100
CANNOT_RUN = "The env cannot run:"


def check(task: Task) -> list[Finding]:
    try:
        with task.maker(ENVS)() as env:
            env.seed(0).rollout(STEPS)
            watched = _faults(env, seeded=False)
            seeding = [] if watched else _faults(env, seeded=True)
            reused = _reused_arrays(env)
    except Exception as error:
        # The user's own code may raise anything.
        broken = Finding("specs", "problem", f"{CANNOT_RUN} {type(error).__name__}: {error!s:.500}")
        return [broken, *(_waiting(name) for name in ("seeding", "aliasing"))]
    aliasing = [fault for fault in watched if "changed in place" in fault]
    specs = [fault for fault in watched if fault not in aliasing]
    repeats = "One seed gives one run, and the envs of a batch do not disturb each other."
    return [
        _finding("specs", specs, f"All values of {ENVS * STEPS} random steps are finite and in their specs."),
        _waiting("seeding") if watched else _finding("seeding", seeding, repeats),
        _finding("aliasing", aliasing or reused, "No array changes after the env has returned it."),
    ]


def _finding(check: str, faults: list[str], otherwise: str) -> Finding:
    return Finding(check, "problem", " ".join(faults)) if faults else Finding(check, "ok", otherwise)


def _waiting(check: str) -> Finding:
    return Finding(check, "skipped", "This can be checked once the other problems are gone.")


def _faults(env: Env, *, seeded: bool) -> list[str]:
    try:
        check_env(env, steps=STEPS, seeded=seeded)
    except ValueError as error:
        _, *faults = str(error).split("\n- ")
        if not faults:
            raise
        return faults
    return []


def _reused_arrays(env: Any) -> list[str]:
    """A batch copies what single simulators return, which hides this fault from `check_env`."""
    for simulator in getattr(env, "simulators", [])[:1]:
        state = simulator.reset(0)
        for _ in range(20):
            kept = copy.deepcopy(state["observation"])
            mask = env.simulator_specs.state.get("action_mask", None)
            mask = None if mask is None else mask.encode(state["action_mask"])
            following = simulator.step(to_arrays(from_tensordict(simulator.specs.action.rand(mask=mask))))
            for path, before in leaves(kept):
                if not np.array_equal(before, lookup(state["observation"], path), equal_nan=True):
                    return [
                        f"The env returns one array as {'.'.join(('observation', *path))} again and again, "
                        "and changes it in place. This library copies it at once, but a wrapper that keeps "
                        "an observation, such as a frame stack, sees it change. Return a copy."
                    ]
            state = simulator.reset(None) if following["terminated"] or following["truncated"] else following
    return []
