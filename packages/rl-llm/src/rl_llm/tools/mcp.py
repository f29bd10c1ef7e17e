"""The tools of a Model Context Protocol server, through the official SDK."""

import json
import shlex
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from ..errors import require
from .toolbox import Tool, ToolError


class MCP:
    """A server at an http(s) URL, or a command to start and talk to over its standard streams.

    All episodes share the one connection, and so any state that the server keeps. `only` names the tools
    to offer, `env` is added to a command's environment, and a call may take `timeout` seconds.
    """

    def __init__(
        self,
        server: str | Sequence[str],
        *,
        only: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 30.0,
    ) -> None:
        if not server:
            raise ValueError("An MCP server needs a URL or a command.")
        self._server, self._only, self._env, self._timeout = server, only, env, timeout
        self._stack = ExitStack()
        self._tools: list[Tool] = []

    def start(self) -> None:
        """Connects, and asks for the list of tools."""
        sdk, threads = require("mcp"), require("anyio.from_thread", "anyio")
        try:
            self._portal = self._stack.enter_context(threads.start_blocking_portal())
            client = self._portal.wrap_async_context_manager(self._client(sdk))
            self._connection = self._stack.enter_context(client)
            listed = {tool.name: tool for tool in self._portal.call(self._list)}
        except Exception as error:
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            raise RuntimeError(f"The MCP server {self._server!r} did not answer: {cause}") from error
        if unknown := [name for name in self._only or () if name not in listed]:
            raise ValueError(f"The MCP server has no tool {unknown[0]!r}. It has {', '.join(listed)}.")
        self._tools = [
            Tool(name, listed[name].description or "", listed[name].input_schema, partial(self._call, name))
            for name in (listed if self._only is None else self._only)
        ]

    def open(self, stack: ExitStack) -> list[Tool]:
        """The server's tools."""
        return self._tools

    def close(self) -> None:
        """Disconnects, and stops a server that was started by command."""
        self._stack.close()

    def _client(self, sdk: Any) -> Any:
        server, seconds = self._server, max(self._timeout, 60)  # starting may take longer than a call
        if isinstance(server, str) and server.startswith(("http://", "https://")):
            return sdk.Client(server, read_timeout_seconds=seconds, keep_open_on_network_error=True)
        command, *arguments = shlex.split(server) if isinstance(server, str) else server
        process = sdk.StdioServerParameters(command=command, args=arguments, env=self._env)
        return sdk.Client(process, read_timeout_seconds=seconds)

    async def _list(self) -> list[Any]:
        page = await self._connection.list_tools()
        tools = list(page.tools)
        while page.next_cursor:
            page = await self._connection.list_tools(cursor=page.next_cursor)
            tools += page.tools
        return tools

    def _call(self, name: str, /, **arguments: Any) -> str:
        result = self._portal.call(self._connection.call_tool, name, arguments, self._timeout)
        text = "\n".join(map(_text, result.content))
        if result.is_error:
            raise ToolError(text)
        if not text and result.structured_content is not None:
            return json.dumps(result.structured_content, ensure_ascii=False)
        return text


def _text(part: Any) -> str:
    return getattr(getattr(part, "resource", part), "text", f"[{part.type} left out]")
