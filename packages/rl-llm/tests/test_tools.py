import contextlib
import json
import os
import select
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from rl_llm.tools import MCP, Python, Toolbox

needs_bubblewrap = pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
both_ways = pytest.mark.parametrize("isolate", [False, pytest.param(True, marks=needs_bubblewrap)])


def repeat(text: str, times: int) -> str:
    """Repeats a text.

    Args:
        text: What to repeat.
        times: How often.
    """
    return text * (10 // (10 // times))


def said(session, body):
    [message] = session.respond(f"<tool_call>{body}</tool_call>")
    return message["content"]


def call(session, tool, **arguments):
    return said(session, json.dumps({"name": tool, "arguments": arguments}))


@contextlib.contextmanager
def interpreter(**limits):
    with Toolbox([Python(**limits)]) as toolbox, toolbox.session() as session:
        yield lambda code: call(session, "python", code=code)


@pytest.mark.parametrize(
    ("body", "result"),
    [
        ('{"name": "repeat", "arguments": {"text": "a", "times": 2}}', "aa"),
        ("<function=repeat><parameter=text>07</parameter><parameter=times>2</parameter></function>", "0707"),
        ('{"name": "repeat", ', "Error: The call is malformed"),
        ('{"name": "repaet"}', "Error: There is no tool 'repaet'. The tools are repeat."),
        ('{"name": "repeat", "arguments": {"text": "a"}}', "Error: Wrong arguments for repeat: 'times' is"),
        (
            '{"name": "repeat", "arguments": {"text": 1, "times": 1}}',
            "Error: Wrong arguments for repeat, text",
        ),
        ('{"name": "repeat", "arguments": {"text": "a", "times": 0}}', "Error: ZeroDivisionError"),
        ('{"name": "repeat", "arguments": {"text": "\\ud83d", "times": 1}}', "?"),
    ],
)
def test_every_call_gets_a_message(body, result):
    assert said(Toolbox([repeat]).session(), body).startswith(result)


def test_output_and_the_number_of_calls_are_limited():
    session = Toolbox([repeat], max_calls=2, max_output=60).session()
    result = call(session, "repeat", text="a" * 100 + "z", times=1)
    assert result == f"{'a' * 30}\n[41 characters left out]\n{'a' * 29}z"
    messages = session.respond("<tool_call>x</tool_call>" * 9)
    assert len(messages) == 3


def test_tools_are_described_and_their_names_are_unique():
    text = Toolbox([repeat], format="xml").instructions()
    assert '"description": "How often."' in text
    assert "<function=NAME>" in text
    with pytest.raises(ValueError, match="Two tools are named 'repeat'"):
        Toolbox([repeat, repeat])


@both_ways
def test_python_keeps_variables_across_calls_errors_and_threads(isolate):
    with interpreter(isolate=isolate) as run:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(run, "x = 6").result() == "(no output)"
        assert run("1 / 0").startswith('Traceback (most recent call last):\n  File "<call 2>"')
        assert "SyntaxError" in run("def")
        assert "EOFError" in run("input()")
        assert run("import os; print('é'); os.system('echo child'); x * 7") == "é\nchild\n42"


@both_ways
def test_python_has_an_emptied_environment_and_a_scratch_folder(isolate, monkeypatch, tmp_path):
    monkeypatch.setenv("MY_SETTING", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with interpreter(isolate=isolate) as run, interpreter(isolate=isolate) as other:
        assert (
            run("import os; x = open('a', 'w'); 'MY_SETTING' in os.environ, os.listdir()") == "(False, ['a'])"
        )
        assert other("import os; os.listdir(), 'x' in dir()") == "([], False)"
        assert len(list(tmp_path.iterdir())) == 2
    assert not list(tmp_path.iterdir())


@both_ways
def test_python_survives_breaking_each_limit(isolate):
    with interpreter(isolate=isolate, memory_mb=200, output_bytes=10_000) as run:
        assert run("bytearray(300 * 2**20)").endswith("MemoryError")
        assert "for printing more than 10000 bytes" in run("while True: print('x' * 99)")
        assert run("import os; os._exit(1)") == "Error: The interpreter exited. Its variables are lost."
        assert run("1 + 1") == "2"
    with interpreter(isolate=isolate, timeout=1) as run:
        result = run("print('so far'); import time; time.sleep(60)")
        assert result == "Error: The interpreter was stopped after 1 seconds. Its variables are lost.\nso far"


@both_ways
def test_child_processes_end_with_the_episode(isolate, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with interpreter(isolate=isolate) as run:
        run("import os, subprocess; os.mkfifo('pipe')")
        reader = os.open(next(tmp_path.glob("*/pipe")), os.O_RDONLY | os.O_NONBLOCK)
        run("child = subprocess.Popen(['sleep', '100'], stdout=open('pipe', 'w'))")
        assert not select.select([reader], [], [], 0)[0]
    assert select.select([reader], [], [], 30)[0], "the pipe still has a writer"
    os.close(reader)


@both_ways
def test_only_bubblewrap_hides_files_and_the_network(isolate, tmp_path):
    (tmp_path / "mine").write_text("")
    with socket.create_server(("127.0.0.1", 0)) as server, interpreter(isolate=isolate) as run:
        assert run(f"import os; os.path.exists('{tmp_path}/mine')") == str(not isolate)
        assert run(f"import socket; socket.socket().connect_ex({server.getsockname()}) == 0") == str(
            not isolate
        )
        if isolate:
            assert (
                run("import sys; os.access(sys.prefix, os.W_OK), os.access('/', os.W_OK)") == "(False, False)"
            )


def test_a_bubblewrap_that_cannot_run_is_an_error_not_a_silent_loss_of_isolation(tmp_path, monkeypatch):
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no namespaces\nexit 1\n")
    (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"no namespaces.*isolate=False"):
        Toolbox([Python()])


SERVER = """
import os, socket, sys
import anyio, uvicorn
from mcp.server import MCPServer

server = MCPServer("sums", log_level="CRITICAL")

@server.tool()
def divide(a: int, name: int) -> float:
    "Divides."
    return a / name

@server.tool()
async def wait() -> str:
    await anyio.sleep(100)

@server.tool()
def crash() -> str:
    os._exit(1)

if sys.argv[1:]:
    listener = socket.socket(fileno=int(sys.argv[1]))
    uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="critical")).run([listener])
else:
    server.run()
"""


def test_mcp_server_started_by_command():
    with Toolbox([MCP([sys.executable, "-c", SERVER], timeout=2)]) as toolbox, toolbox.session() as session:
        assert toolbox.schemas[0]["description"] == "Divides."
        assert call(session, "divide", a=1, name=0).startswith("Error: ")
        assert "timed out" in call(session, "wait").lower()
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda a: call(session, "divide", a=a, name=2), [1, 3])) == ["0.5", "1.5"]
        assert call(session, "crash").startswith("Error: ")
        assert call(session, "divide", a=1, name=2).startswith("Error: ")


def test_mcp_server_over_http():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", listener.fileno()
        server = subprocess.Popen([sys.executable, "-c", SERVER, str(descriptor)], pass_fds=[descriptor])
    try:
        with pytest.raises(ValueError, match="no tool 'add'"):
            Toolbox([MCP(url, only=["add"])])
        with Toolbox([MCP(url, only=["divide"])]) as toolbox, toolbox.session() as session:
            assert list(session.tools) == ["divide"]
            assert call(session, "divide", a=6, name=4) == "1.5"
            server.kill()
            server.wait()
            assert call(session, "divide", a=6, name=4).startswith("Error: ")
    finally:
        server.kill()
        server.wait()


def test_an_mcp_server_that_does_not_start_is_named():
    with pytest.raises(RuntimeError, match="The MCP server 'false' did not answer"):
        Toolbox([MCP("false")])
