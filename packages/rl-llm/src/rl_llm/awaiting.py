"""Runs the user's async code from plain threads."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import cache
from typing import Any

_starting = threading.Lock()


def started(value: Any) -> Future[Any]:
    """`value` as a future. If it is awaitable, it now runs beside all others."""
    if inspect.isawaitable(value):
        with _starting:
            return asyncio.run_coroutine_threadsafe(_awaited(value), _loop(os.getpid()))
    done: Future[Any] = Future()
    done.set_result(value)
    return done


def settled(value: Any) -> Any:
    """`value`, or its result if it is awaitable."""
    return started(value).result()


async def _awaited(value: Awaitable[Any]) -> Any:
    try:
        return await value
    except (SystemExit, asyncio.CancelledError) as error:  # which would end the loop, or the caller
        raise RuntimeError(f"The code ended with {error!r}") from error


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    """One for a whole process, since users' clients and locks belong to the loop that first ran them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="rl-llm async", daemon=True).start()
    return loop
