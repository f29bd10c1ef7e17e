"""The program inside an interpreter's process. It is passed as text, so it imports nothing of ours.

It reads one JSON string of code per line from a socket, and sends a byte whenever it is ready for more.
"""

import ast
import json
import linecache
import os
import resource
import signal
import socket
import sys
import traceback
import types
from typing import Any


def run(code: str, name: str, variables: dict[str, Any]) -> None:
    """Runs `code` as a notebook does, printing the value of a last expression, or the error."""
    linecache.cache[name] = (len(code), None, code.splitlines(keepends=True), name)
    try:
        module = ast.parse(code, name)
        last = [module.body.pop()] if module.body and isinstance(module.body[-1], ast.Expr) else []
        exec(compile(module, name, "exec"), variables)
        if last:
            exec(compile(ast.Interactive(last), name, "single"), variables)
    except BaseException as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != name:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)


def serve(descriptor: int, memory: int, seconds: int) -> None:
    for limit, value in (
        (resource.RLIMIT_AS, memory),
        (resource.RLIMIT_FSIZE, memory),
        (resource.RLIMIT_CORE, 0),
    ):
        resource.setrlimit(limit, (value, value))
    control, pid = socket.socket(fileno=descriptor), os.getpid()
    control.set_inheritable(False)
    main = sys.modules["__main__"] = types.ModuleType("__main__")  # where pickle looks for the code's classes
    sys.path.append(os.getcwd())
    control.sendall(b".")
    for number, line in enumerate(control.makefile("rb"), 1):
        signal.alarm(seconds)  # ends an endless loop even if the trainer was killed meanwhile
        run(json.loads(line), f"<call {number}>", vars(main))
        signal.alarm(0)
        if os.getpid() != pid:
            break
        control.sendall(b".")
    os._exit(0)  # without waiting for the code's threads


if __name__ == "__main__":
    serve(*map(int, sys.argv[1:]))
