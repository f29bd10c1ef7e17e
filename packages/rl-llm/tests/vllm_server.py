"""A real `vllm serve` on loopback, for the heavy tests."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

_SWITCHES = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}


@contextmanager
def served(folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The command `vllm` fails in the CPU build, whose package has another name.
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", f"--model={folder}"]
    command += ["--host=127.0.0.1", f"--port={port}"]
    command += ["--logprobs-mode=processed_logprobs", "--max-logprobs=-1", "--enforce-eager", *flags]
    with subprocess.Popen(command, env=os.environ | _SWITCHES | _QUIET) as server:
        try:
            while not _answers(port):
                assert server.poll() is None, "the server did not start"
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            for each in psutil.Process(server.pid).children(recursive=True) if server.poll() is None else ():
                each.kill()
            server.kill()


def _answers(port):
    with socket.socket() as client:
        return not client.connect_ex(("127.0.0.1", port))
