"""A headless Chromium, driven by Playwright, that reaches only the hosts it is given."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..errors import require
from .toolbox import Tool, ToolError, object_schema

_NAME = r"[a-z0-9_-]+(\.[a-z0-9_-]+)*"
_HOST = re.compile(rf"\*\.{_NAME}|{_NAME}(:\d{{1,5}})?")
_PART_LENGTH = 3000
_FLAGS = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-gpu",
    "--no-first-run",
    # A proxy or WebRTC would reach hosts without asking the resolver.
    "--no-proxy-server",
    "--disable-quic",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
)
# Without the first, a name that does not resolve makes Chromium probe public DNS servers.
_PREFERENCES = {"alternate_error_pages": {"enabled": False}, "net": {"network_prediction_options": 2}}
_TEXT = {"type": "string"}
_ELEMENT = {"role": {**_TEXT, "description": "link, button, textbox, ..."}, "name": _TEXT}
_ACTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "open": ("Opens a web page and returns its text, links and controls.", {"url": _TEXT}),
    "read": ("Returns another part of a long page.", {"part": {"type": "integer", "minimum": 1}}),
    "click": ("Clicks an element of the open page.", _ELEMENT),
    "type": ("Replaces the text in a field of the open page.", {**_ELEMENT, "text": _TEXT}),
}


class Browser:
    """The tools `browser_open`, `browser_read`, `browser_click` and `browser_type`.

    `hosts` holds names such as "example.org", "*.example.org" or "127.0.0.1:8000". Each episode has its own
    page and cookies. `executable` defaults to the Chromium on PATH, and else to Playwright's own.
    An action may take `timeout` seconds.
    """

    def __init__(self, hosts: Sequence[str], *, timeout: float = 20.0, executable: str | None = None) -> None:
        self.hosts = [host.strip().lower() for host in ([hosts] if isinstance(hosts, str) else hosts)]
        if not self.hosts or not all(map(_HOST.fullmatch, self.hosts)):
            raise ValueError(
                f"Found the hosts {self.hosts}, but need some such as example.org, *.example.org or "
                "127.0.0.1:8000, without a scheme or path."
            )
        self.timeout = timeout
        self._executable = executable or shutil.which("chromium") or shutil.which("chromium-browser")
        self._stack = ExitStack()

    def allows(self, url: str) -> bool:
        """Whether `url` is a web address on one of the hosts."""
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            return False
        names = (parts.hostname, f"{parts.hostname}:{parts.port or (80 if parts.scheme == 'http' else 443)}")
        return any(fnmatchcase(name, host) for name in names for host in self.hosts)

    def start(self) -> None:
        """Starts Chromium."""
        playwright, threads = (
            require("playwright.async_api", "playwright"),
            require("anyio.from_thread", "anyio"),
        )
        # Playwright's objects belong to one thread, and episodes call from many.
        self._portal = portal = self._stack.enter_context(threads.start_blocking_portal())
        driver = self._stack.enter_context(portal.wrap_async_context_manager(playwright.async_playwright()))
        # In the resolver, the list also holds for redirects, frames, sockets and Chromium's own requests,
        # which intercepting a page's requests would miss.
        rules = [f"MAP {host} {host}" if ":" in host else f"EXCLUDE {host}" for host in self.hosts]
        profile = Path(self._stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (profile / "Default").mkdir()
        (profile / "Default" / "Preferences").write_text(json.dumps(_PREFERENCES))
        launch = partial(
            driver.chromium.launch_persistent_context,
            profile,
            executable_path=self._executable,
            args=[*_FLAGS, f"--host-resolver-rules={', '.join(rules)}, MAP * ^NOTFOUND"],
            chromium_sandbox=not (hasattr(os, "geteuid") and os.geteuid() == 0),  # root cannot have it
        )
        try:
            context = portal.call(launch)
        except playwright.Error as error:
            raise RuntimeError(f"Chromium did not start (apt install chromium): {error}") from error
        self._stack.callback(portal.call, context.close)
        self._chromium = context.browser

    def open(self, stack: ExitStack) -> list[Tool]:
        """One episode's page."""
        tab = _Tab(self, self._chromium)
        stack.callback(self._portal.call, tab.close)
        tools = []
        for name, (description, properties) in _ACTIONS.items():
            schema = object_schema(properties)
            hosts = f" Allowed hosts: {', '.join(self.hosts)}." if name == "open" else ""
            function = partial(self._call, tab, getattr(tab, name))
            tools.append(Tool(f"browser_{name}", description + hosts, schema, function))
        return tools

    def close(self) -> None:
        """Stops Chromium."""
        self._stack.close()

    def _call(self, tab: "_Tab", action: Callable[..., Awaitable[str]], **arguments: Any) -> str:
        return self._portal.call(tab.attempt, partial(action, **arguments))


class _Tab:
    """A page in a context of its own, made on first use."""

    def __init__(self, browser: Browser, chromium: Any) -> None:
        self._browser, self._chromium = browser, chromium
        self._context: Any = None
        self._page: Any = None
        self._destination = ""

    async def attempt(self, action: Callable[[], Awaitable[str]]) -> str:
        import anyio
        from playwright.async_api import Error

        if self._context is None:
            self._context = await self._chromium.new_context(accept_downloads=False, service_workers="block")
            self._context.set_default_timeout(0)  # the one limit is below
            self._page = await self._context.new_page()
            self._page.on("request", self._note)
        self._destination = ""
        try:
            with anyio.fail_after(self._browser.timeout):
                return await action()
        except TimeoutError:
            await self.close()  # its script may never end
            raise ToolError(f"The page was closed after {self._browser.timeout:g} seconds.") from None
        except Error as error:
            await self.close()  # or the error page that is still loading would interrupt the next address
            self._require_allowed(self._destination)
            raise ToolError(f"{error.message.splitlines()[0]} The page was closed.") from None

    async def open(self, url: str) -> str:
        self._require_allowed(url or "An empty address")
        await self._page.goto(url)
        return await self.read()

    async def read(self, part: int = 1) -> str:
        await self._page.wait_for_load_state()
        self._require_allowed(self._destination)
        text, part = await self._page.locator(":root").aria_snapshot(), int(part)
        parts = max(1, -(-len(text) // _PART_LENGTH))
        heading = f"{self._page.url} (part {part} of {parts})" if parts > 1 else self._page.url
        return f"{heading}\n{text[(part - 1) * _PART_LENGTH : part * _PART_LENGTH]}"

    async def click(self, role: str, name: str) -> str:
        element = await self._find(role, name)
        await element.evaluate("element => element.removeAttribute('target')")  # stay in this tab
        await element.click()
        return await self.read()

    async def type(self, role: str, name: str, text: str) -> str:
        await (await self._find(role, name)).fill(text)
        return await self.read()

    async def close(self) -> None:
        context, self._context = self._context, None
        if context is not None and self._chromium.is_connected():
            await context.close()

    async def _find(self, role: str, name: str) -> Any:
        # Playwright writes the role into a selector as it stands.
        for exact in (True, False) if role.isalpha() else ():
            found = self._page.get_by_role(role, name=name, exact=exact)
            if await found.count():
                return found.first
        raise ToolError(f"The page has no {role} named {name!r}.")

    def _note(self, request: Any) -> None:
        if request.is_navigation_request() and request.frame.parent_frame is None:
            self._destination = request.url

    def _require_allowed(self, url: str) -> None:
        if url and not self._browser.allows(url):
            raise ToolError(f"{url} is not allowed. Use http or https on {', '.join(self._browser.hosts)}.")
