"""The forms that `reset` and `step` must return, and what to say of older ones."""

import re
import traceback
from collections.abc import Mapping
from typing import Any

from ..border import described
from ..errors import EnvError

_RESET = "It must return (observation, info)."
_STEP = "It must return (observation, reward, terminated, truncated, info)."
_SPLIT_DONE = " Split done into terminated, for a real ending, and truncated, for a time limit."


def reset(env: Any, **options: Any) -> Any:
    try:
        return env.reset(**options)
    except (TypeError, ValueError) as error:
        if found := old_form(error, "reset"):
            raise found from None
        raise


def reset_result(result: Any) -> tuple[Any, Mapping]:
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping | None):
        return result[0], result[1] or {}
    raise EnvError(f"The env's reset gave {described(result)}. {_RESET}")


def step_info(info: Any) -> Mapping:
    if isinstance(info, Mapping | None):
        return info or {}
    raise EnvError(f"The env's step gave {described(info)} as info, which must be a dict. {_STEP}")


def require_spaces(env: Any) -> None:
    for name in ("observation_space", "action_space"):
        if getattr(env, name, None) is None:
            raise EnvError(f"The env declares no {name}. Set it to one of Gymnasium's spaces.")


def wrong_step(result: Any) -> EnvError:
    if not isinstance(result, tuple | list):
        return EnvError(f"The env's step gave {described(result)}. {_STEP}")
    return EnvError(f"The env's step gave {len(result)} values. {_STEP}{_SPLIT_DONE * (len(result) == 4)}")


def old_form(error: BaseException, method: str | None = None, trace: str | None = None) -> EnvError | None:
    """What is wrong with the env, if `error` arose where a library called it or took its result apart.

    `trace` is the error's traceback, if it comes from another process.
    """
    text = str(error)
    if found := re.search(r"\breset\(\) got an unexpected keyword argument '(seed|options)'", text):
        return EnvError(
            f"The env's reset takes no {found[1]}. Define it as reset(self, *, seed=None, options=None)."
        )
    trace = trace or "".join(traceback.format_tb(error.__traceback__))
    file = trace.rpartition('  File "')[2].partition('"')[0]
    if "unpack" not in text or not re.search(
        r"[/\\](gymnasium[/\\](core|wrappers|vector)|pettingzoo[/\\]utils)\b", file
    ):
        return None
    if found := re.search(r"expected 5, got (\d+)", text):
        return wrong_step([None] * int(found[1]))
    if "expected 5" not in text and ("expected 2" in text or method == "reset"):
        return EnvError(f"The env's reset gave something other than two values. {_RESET}")
    return EnvError(f"The env's step gave something other than five values. {_STEP}")
