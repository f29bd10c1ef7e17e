"""A Python interpreter that keeps its variables between calls, in a limited subprocess."""

import json
import math
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib import resources

from .toolbox import Tool, ToolError, object_schema

_START_SECONDS = 60
_SYSTEM_PATHS = ("/usr", "/bin", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives")


@dataclass(frozen=True, kw_only=True)
class Python:
    """The `python` tool, for Linux. Each episode that calls it gets its own process and scratch folder."""

    timeout: float = 10.0
    """The seconds that one call may take."""
    memory_mb: int = 2048
    """The address space of each process, and the size of each file."""
    output_bytes: int = 1_000_000
    """What one call may print."""
    isolate: bool | None = None
    """Whether to run under bubblewrap, without the network or the user's files. None: if it is installed."""

    def __post_init__(self) -> None:
        if min(self.timeout, self.memory_mb, self.output_bytes) <= 0:
            raise ValueError(f"Found {self}, but the limits must be positive.")
        if self.isolate and not shutil.which("bwrap"):
            raise RuntimeError("isolate=True needs bubblewrap: apt install bubblewrap")

    @property
    def isolated(self) -> bool:
        """Whether code runs under bubblewrap."""
        return self.isolate is not False and shutil.which("bwrap") is not None

    def open(self, stack: ExitStack) -> list[Tool]:
        """One episode's interpreter."""
        interpreter = Interpreter(self)
        stack.callback(interpreter.close)
        description = "Runs Python code and returns what it prints. Variables are kept between calls."
        return [Tool("python", description, object_schema({"code": {"type": "string"}}), interpreter.run)]

    def start(self) -> None:
        """Raises if an interpreter cannot start here, which would otherwise be said only to the model."""
        with ExitStack() as stack:
            self.open(stack)[0].function(code="")

    def close(self) -> None:
        """Nothing is shared between episodes."""


class Interpreter:
    """One process, started on first use and again after it broke a limit. The scratch folder outlives it."""

    def __init__(self, limits: Python) -> None:
        self._limits = limits
        self._scratch: tempfile.TemporaryDirectory[str] | None = None
        self._running: ExitStack | None = None

    def run(self, code: str) -> str:
        """What `code` prints, the value of its last expression and its traceback."""
        if self._running is None:
            self._start()
        with suppress(OSError):  # a process that has died is noticed below
            self._control.sendall(json.dumps(code).encode() + b"\n")
        output, failure = self._wait(self._limits.timeout)
        if failure:
            self._stop()
            raise ToolError(f"The interpreter {failure}. Its variables are lost.\n{output}".rstrip())
        return output.rstrip() or "(no output)"

    def close(self) -> None:
        """Ends the process and its children, and removes the scratch folder."""
        self._stop()
        if self._scratch is not None:
            self._scratch.cleanup()
            self._scratch = None

    def _start(self) -> None:
        limits = self._limits
        self._scratch = self._scratch or tempfile.TemporaryDirectory(
            prefix="rl-python-", ignore_cleanup_errors=True
        )
        home = "/scratch" if limits.isolated else self._scratch.name
        environment = {
            "PATH": f"{os.path.dirname(sys.executable)}:/usr/bin:/bin",
            "HOME": home,
            "TMPDIR": home,
            "OMP_NUM_THREADS": "1",  # each thread of a numerical library takes address space
        }
        source = resources.files(__package__).joinpath("python_worker.py").read_text(encoding="utf-8")
        self._running = stack = ExitStack()
        self._control, theirs = socket.socketpair()
        stack.enter_context(self._control).settimeout(limits.timeout)
        with theirs:
            numbers = (theirs.fileno(), limits.memory_mb * 2**20, math.ceil(limits.timeout) + 5)
            command = [sys.executable, "-I", "-u", "-X", "utf8", "-c", source, *map(str, numbers)]
            process = subprocess.Popen(
                _bubblewrap(self._scratch.name, home) + command if limits.isolated else command,
                cwd=self._scratch.name,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        stack.enter_context(process)
        stack.callback(_kill_group, process.pid)
        assert process.stdout is not None
        self._output = process.stdout.fileno()
        output, failure = self._wait(_START_SECONDS)
        if failure:
            self._stop()
            advice = " If bubblewrap cannot run here, isolate=False runs code without it." * limits.isolated
            raise RuntimeError(f"The Python tool did not start: {output.strip() or failure}.{advice}")

    def _stop(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None

    def _wait(self, seconds: float) -> tuple[str, str | None]:
        """The output until the process is ready again, and what went wrong if it never was."""
        output, deadline, failure = bytearray(), time.monotonic() + seconds, None
        with selectors.DefaultSelector() as selector:
            selector.register(self._output, selectors.EVENT_READ)
            selector.register(self._control, selectors.EVENT_READ)
            while failure is None:
                ready = [key.fd for key, _ in selector.select(deadline - time.monotonic())]
                if self._output in ready:  # first, so that nothing printed is left for the next call
                    if not (chunk := os.read(self._output, 65536)):
                        selector.unregister(self._output)
                    output += chunk
                elif ready:
                    with suppress(OSError):
                        if self._control.recv(1):
                            break
                    failure = "exited"
                if len(output) > self._limits.output_bytes:
                    failure = f"was stopped for printing more than {self._limits.output_bytes} bytes"
                elif time.monotonic() >= deadline:
                    failure = f"was stopped after {seconds:g} seconds"
        return output[: self._limits.output_bytes].decode(errors="replace"), failure


def _bubblewrap(scratch: str, home: str) -> list[str]:
    # No --die-with-parent: it follows the thread that started the process, and tool threads are short-lived.
    command = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--cap-drop", "ALL"]
    for path in (*_SYSTEM_PATHS, sys.base_prefix, sys.prefix):
        command += ["--ro-bind-try", path, path]
    command += ["--proc", "/proc", "--dev", "/dev", "--bind", scratch, home]
    return [*command, "--chdir", home, "--remount-ro", "/"]


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)
