import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from rl_llm.tools import Browser, Toolbox

PAGES = {
    "/": '<h1>Shop</h1><a href="/long" target="_blank">More</a><a href="http://OTHER/">Away</a>'
    '<form action="/echo"><input name="q" aria-label="Query"><button>Search</button></form>',
    "/long": f"<p>{'word ' * 700}end</p>",
    "/cookie": "<script>document.write('had:' + document.cookie); document.cookie = 'a=1'</script>",
    "/stuck": "<script>alert('hi'); new Promise(() => {})</script><img src='/never'>",
    "/embeds": '<img src="http://OTHER/"><iframe src="http://OTHER/"></iframe><img src="/redirect">'
    '<link rel="preconnect" href="http://OTHER"><p>Embeds</p>'
    "<script>fetch('http://OTHER/'); new WebSocket('ws://OTHER/')</script>",
}


@pytest.fixture(scope="module")
def other():
    """A second server of ours, which is not on the list."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def site(other):
    elsewhere, finished = f"127.0.0.1:{other.getsockname()[1]}", threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path == "/never":
                finished.wait()
                return
            self.send_response(302 if self.path == "/redirect" else 200)
            self.send_header("Location", f"http://{elsewhere}/")
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGES.get(self.path, f"<p>{self.path}</p>").replace("OTHER", elsewhere).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        finished.set()
        server.shutdown()


@pytest.fixture(scope="module")
def browser(site):
    return Browser([site.removeprefix("http://")], timeout=60)


@pytest.fixture(scope="module")
def toolbox(browser):
    with Toolbox([browser]) as toolbox:
        yield toolbox


def do(session, action, **arguments):
    call = json.dumps({"name": f"browser_{action}", "arguments": arguments})
    return session.respond(f"<tool_call>{call}</tool_call>")[0]["content"]


@pytest.mark.heavy
def test_reading_typing_and_clicking(toolbox, site):
    with toolbox.session() as session:
        assert 'heading "Shop"' in do(session, "open", url=site)
        assert do(session, "click", role="button", name="Buy") == "Error: The page has no button named 'Buy'."
        do(session, "type", role="textbox", name="Query", text="'); x")
        assert "paragraph: /echo?q=%27%29%3B+x" in do(session, "click", role="button", name="Search")
        do(session, "open", url=site)
        assert do(session, "click", role="link", name="More").startswith(f"{site}/long (part 1 of 2)")
        assert do(session, "read", part=2).endswith("word end")


@pytest.mark.heavy
def test_a_host_off_the_list_gets_no_connection(toolbox, site, other, tmp_path):
    with toolbox.session() as session:
        assert "not allowed" in do(session, "open", url=f"http://127.0.0.1:{other.getsockname()[1]}/")
        assert "not allowed" in do(session, "open", url=tmp_path.as_uri())
        assert "not allowed" in do(session, "open", url=f"{site}/redirect")
        assert "Embeds" in do(session, "open", url=f"{site}/embeds")
        do(session, "open", url=site)
        assert "not allowed" in do(session, "click", role="link", name="Away")
        assert "Shop" in do(session, "open", url=site)
    with pytest.raises(BlockingIOError):
        other.accept()


@pytest.mark.heavy
def test_a_host_without_a_port_allows_its_ports_and_no_other_name(site):
    named = site.replace("127.0.0.1", "localhost")
    with Toolbox([Browser(["localhost"], timeout=60)]) as toolbox, toolbox.session() as session:
        assert "Shop" in do(session, "open", url=named)
        assert "not allowed" in do(session, "open", url=f"{named}/redirect")


@pytest.mark.heavy
def test_episodes_share_no_cookies(toolbox, site):
    def visits(_):
        with toolbox.session() as session:
            return ["a=1" in do(session, "open", url=f"{site}/cookie") for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(visits, range(2))) == [[False, True]] * 2


@pytest.mark.heavy
def test_a_page_that_never_loads_is_a_message(toolbox, browser, site, monkeypatch):
    with toolbox.session() as session:
        with monkeypatch.context() as patch:
            patch.setattr(browser, "timeout", 1)
            assert do(session, "open", url=f"{site}/stuck") == "Error: The page was closed after 1 seconds."
        assert "Shop" in do(session, "open", url=site)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Docs.test/a", True),
        ("https://a.wiki.test", True),
        ("https://shop.test", True),
        ("http://shop.test", False),
        ("https://docs.test.other.test", False),
        ("https://docs.test@other.test", False),
        ("https://notwiki.test", False),
        ("ftp://docs.test", False),
    ],
)
def test_which_addresses_match_the_list(url, allowed):
    assert Browser(["docs.test", "*.wiki.test", "shop.test:443"]).allows(url) == allowed


@pytest.mark.parametrize("hosts", [[], ["*"], ["https://docs.test"], ["a.test, EXCLUDE *"]])
def test_a_list_that_is_not_hosts_is_refused(hosts):
    with pytest.raises(ValueError, match="without a scheme or path"):
        Browser(hosts)
