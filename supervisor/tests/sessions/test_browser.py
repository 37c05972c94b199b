"""A session's browser, against a server in the same session. The network is off, so Chromium has no route out."""

import contextlib
import os
import shutil
import signal
import struct

import pytest

from hw_guest.browser import devtools

pytestmark = [
    pytest.mark.xdist_group("session-browser"),
    pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="needs Debian's chromium-headless-shell"),
]

SITE = "http://127.0.0.1:8000/"
SERVER = """
from http.server import *
class Site(SimpleHTTPRequestHandler):
    def end_headers(self):
        if self.path == "/?login":
            self.send_header("Set-Cookie", "user=ada; HttpOnly")
        print(self.path, self.headers["Cookie"])
        super().end_headers()
server = ThreadingHTTPServer(("127.0.0.1", 8000), Site)
print("listening")
server.serve_forever()
"""
FORM = """<title>Form</title><h2>Order</h2><style>#tip { display: none } #help:hover + #tip { display: block }</style>
<b id=help>Help</b><p id=tip>A tip</p>
<label>Size <select id=size onchange="said.textContent = this.value">
<option value=s>Small<option value=l>Large</select></label>
<select id=many multiple><option>a<option>b<option>c</select><label><input type=checkbox checked>Gift</label>
<input id=file type=file hidden onchange="this.files[0].text().then((text) => said.textContent = text)">
<p id=said></p>"""


def step(kind, **fields):
    return {"type": kind, **fields}


def values(call):
    assert call.status == "ok", (call.message, call.payload, call.stderr)
    return [each["value"] for each in call.payload["steps"]]


@pytest.fixture(scope="module")
def _served(stack):
    with stack.connect().run("acme", persistent=True) as run, run.session() as s:
        s.server = s.start(["python3", "-c", SERVER])
        while "listening" not in s.server.wait(timeout_ms=100).stdout:
            pass
        yield s


@pytest.fixture
def show(_served):
    def visit(html, *steps, **options):
        _served.write("index.html", html)
        _served.browse(step("console"))
        return _served.browse(step("goto", url=SITE), *steps, **options)

    visit.session = _served
    return visit


def test_the_page_its_storage_and_its_cookies_stay(show):
    s = show.session
    values(show("<input>", step("goto", url=SITE + "?login"), step("fill", selector="input", value="typed")))
    values(s.browse(step("evaluate", expression="localStorage.a = sessionStorage.b = 'kept'")))
    assert values(s.browse(step("evaluate", expression="document.querySelector('input').value"))) == ["typed"]
    call = s.browse(
        step("goto", url=SITE + "?next"),
        step("evaluate", expression="localStorage.a + sessionStorage.b"),
        keep_cookies=True,
    )
    assert (values(call)[1], "/?next user=ada" in s.server.output().stdout) == ("keptkept", True)
    assert "ada" in s.exec(["cat", ".browser/cookies.json"]).stdout  # as the docs warn


def test_console_messages_and_page_errors_come_once(show):
    call = show("<script>console.warn('low', 3, {a: [1]}); throw new TypeError('bad')</script><img src=none.png>")
    said = [(each["level"], each["text"]) for each in call.payload["console"]]
    assert (said.count(("warning", "low 3 {a: Array(1)}")), "404" in str(said)) == (1, True)
    assert call.payload["pageErrors"][0]["text"].startswith("TypeError: bad")
    call = show.session.browse(
        step("evaluate", expression="for (let n = 0; n < 500; n++) console.log('x'.repeat(9999))")
    )
    assert (len(call.payload["console"]), call.payload["consoleOmitted"] >= 400, call.payload["pageErrors"]) == (
        100,
        True,
        [],
    )


def test_select_hover_and_upload(show):
    show.session.write("letter.txt", "Dear page")
    call = show(
        FORM,
        *(step("select", selector="text=Size", value="Large"), step("read_text", selector="#said")),
        step("select", selector="#many", value=["c", "a"]),
        *(step("hover", selector="#help"), step("wait_for", selector="#tip")),
        *(step("upload", selector="#file", paths=["letter.txt"]), step("wait_for", selector="text=Dear page")),
    )
    assert values(call)[1:4] == [["l"], "l", ["c", "a"]]


@pytest.mark.parametrize(
    ("bad", "said"),
    [
        (step("select", selector="#size", value="Huge", timeoutMs=300), 'no option "Huge"'),
        (step("select", selector="#help", value="a"), "not a <select>"),
        (step("upload", selector="#file", paths=["none"]), "no file 'none'"),
        (step("upload", selector="#file", paths=["index.html"] * 2), "only one file"),
        (step("click", selector="b", frame="#help"), "not a frame"),
        (step("goto", url="http://site.test/"), "net::ERR_"),
    ],
)
def test_a_step_that_fails_says_why_and_skips_the_rest(show, bad, said):
    call = show(FORM, bad, step("outline"))
    assert (call.reason, call.state_lost) == ("browser_step_failed", False)
    assert (said in call.payload["steps"][1]["error"], call.payload["steps"][2]["status"]) == (True, "skipped")


def test_the_outline_names_each_control_once(show):
    lines = [line.strip() for line in values(show(FORM, step("outline")))[1].splitlines()]
    assert {'- heading "Order" [level=2]', '- combobox "Size" [value="Small"]', '- checkbox "Gift" [checked]'} <= set(
        lines
    )
    assert ("".join(lines).count("Order"), "A tip" in "".join(lines)) == (1, False)


def test_steps_reach_into_frames_also_nested_and_of_another_site(show):
    s, spacer = show.session, "<div style='height: 900px'></div>"
    s.write("outer.html", f"{spacer}<iframe id=inner style='margin: 40px; border: 9px solid' src=inner.html></iframe>")
    s.write(
        "inner.html",
        "<input><button onclick=\"this.textContent = 'Sent ' + document.querySelector('input').value\">Send</button>",
    )
    path = ["iframe", "#inner"]
    call = show(
        f"{spacer}<iframe width=500 height=300 src=http://localhost:8000/outer.html></iframe>",
        *(step("fill", selector="input", value="it", frame=path), step("click", selector="text=Send", frame=path)),
        *(step("read_text", selector="button", frame=path), step("outline", frame=path)),
        *(step("evaluate", expression="location.host", frame="iframe"), step("evaluate", expression="location.host")),
    )
    _, _, _, label, outline, *hosts = values(call)
    assert (label, '- button "Sent it"' in outline, hosts) == ("Sent it", True, ["localhost:8000", "127.0.0.1:8000"])


@pytest.mark.parametrize("expression", ["while (true);", "new Promise(() => {})"])
def test_a_timeout_keeps_the_page(show, expression):
    values(show("<script>kept = 5</script>"))
    call = show.session.browse(step("evaluate", expression=expression, timeoutMs=60_000), timeout_ms=500)
    assert (call.status, call.state_lost) == ("timeout", False)
    assert values(show.session.browse(step("evaluate", expression="kept"))) == [5]


def test_a_viewport_holds_until_another_is_given(show):
    values(show("", viewport={"width": 300, "height": 200}))
    values(show.session.browse(step("screenshot", path="shot.png")))
    assert struct.unpack(">II", show.session.read("shot.png")[16:24]) == (300, 200)
    values(show("", viewport={"width": 1280, "height": 720}))


def test_a_browser_that_is_found_dead_by_a_write_is_gone_too(monkeypatch, tmp_path):
    monkeypatch.setenv("HW_BROWSER", "/bin/true")
    monkeypatch.setattr(devtools, "_LOG", str(tmp_path / "log"))
    browser = devtools.Browser()
    with pytest.raises(devtools.BrowserGone):
        browser.send("Page.enable", padding="x" * (1 << 20))  # more than the pipe holds


def test_a_browser_that_dies_says_that_its_state_is_gone(run, mark, processes_with):
    with run.session() as s:
        values(s.browse(step("evaluate", expression="kept = 5")))
        s.start(["sleep", mark])
        own = os.readlink(f"/proc/{processes_with(mark)[0]}/ns/pid")
        for pid in processes_with("--remote-debugging-pipe"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/pid") == own:
                    os.kill(pid, signal.SIGKILL)
        call = s.browse(step("evaluate", expression="kept"))
        assert (call.reason, call.state_lost) == ("state_lost", True)
        assert values(s.browse(step("evaluate", expression="typeof kept"))) == ["undefined"]
