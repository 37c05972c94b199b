"""browser_action against a local site."""

import shutil
import struct
import time
from urllib.parse import parse_qs

import allure
import pytest

pytestmark = [
    pytest.mark.root,
    pytest.mark.xdist_group("browser"),
    pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="needs Debian's chromium-headless-shell"),
]

LOGIN = """<title>Sign in</title><form method=post action=/session>
<label>Name <input name=user value=stale></label><input name=password type=password><button>Sign in</button></form>"""
HOME = """<meta charset=utf-8><title>Home</title><body style="font: 24px sans-serif"><h1>Welcome, {user}</h1>
<img src="http://tracker.test/pixel.png" alt="refused image" width=200 height=60><div id=app>Loading</div>
<script>const later = (job) => setTimeout(job, 200);
later(async () => app.innerHTML = `<p class=balance>${{await (await fetch('/balance')).text()}}`)</script>"""
SLOW = """<div id=veil style="position: fixed; inset: 0"></div><div style="height: 3000px"></div>
<button id=go disabled onclick="alert('hi'); done.textContent = event.isTrusted">Go on</button><p id=done></p>
<input id=day type=date><div id=host></div><a href=/report.csv download>Report</a>
<script>setTimeout(() => go.disabled = false, 150); setTimeout(() => veil.remove(), 300);
host.attachShadow({mode: 'open'}).innerHTML = '<b>in the shadow</b>'</script>"""


@pytest.fixture(autouse=True)
def _site(world):
    def html(request, text):
        request.answer(200, text.encode(), Content_Type="text/html")

    def session(request):
        form = parse_qs(request.body().decode())
        assert form["password"] == ["open sesame"]
        request.answer(303, Location="/home", Set_Cookie=f"user={form['user'][0]}; HttpOnly")

    def home(request):
        if cookie := request.headers["Cookie"]:
            html(request, HOME.format(user=cookie.removeprefix("user=")))
        else:
            request.answer(302, Location="/login")

    world.pages.update(
        login=lambda request: html(request, LOGIN),
        slow=lambda request: html(request, SLOW),
        balance=lambda request: html(request, "Balance: 42 €"),
        away=lambda request: request.answer(302, Location="http://inner.site.test/"),
        session=session,
        home=home,
    )
    (world.folder / "report.csv").write_text("a,b\n")


def step(kind, **fields):
    return {"type": kind, **fields}


def values(result):
    assert result.status == "ok", (result.message, result.stderr)
    return [each["value"] for each in result.payload["steps"]]


def sign_in(site, submit):
    return [
        step("goto", url=f"{site}/home"),
        step("fill", selector="text=Name", value="ada"),
        step("fill", selector="[type=password]", value="open sesame"),
        submit,
    ]


@pytest.mark.parametrize("site", ["http://site.test", "https://site.test"])
def test_sign_in_read_and_keep_the_page(online, site):
    result = online.browse(
        *sign_in(site, step("click", selector='text="Sign in"')),
        step("read_text", selector="h1"),
        step("wait_for", selector=".balance"),
        step("read_text", selector="#app"),
        step("evaluate", expression="async () => ({image: document.images[0].naturalWidth, big: 2 ** 60})"),
        step("screenshot", path="shots/home.png"),
        step("pdf", path="home.pdf"),
    )
    opened, _, _, clicked, heading, _, balance, evaluated, _, _ = values(result)
    assert (opened, clicked) == ({"url": f"{site}/login", "status": 200, "title": "Sign in"}, {"url": f"{site}/home"})
    assert (heading, balance, evaluated) == ("Welcome, ada", "Balance: 42 €", {"image": 0, "big": 2.0**60})
    assert {row.reason for row in result.egress.refused if row.host == "tracker.test"} == {"host_not_allowed"}
    assert (result.effective_network, result.limits.pids_max, result.stdout) == ("proxy-only", 256, "")
    picture = online.read("shots/home.png")
    assert struct.unpack("!II", picture[16:24]) == (1280, 720)
    assert online.read("home.pdf").startswith(b"%PDF")
    allure.attach(picture, "the page", allure.attachment_type.PNG)


def test_cookies_are_kept_only_when_asked(online):
    home = step("goto", url="http://site.test/home")
    values(online.browse(*sign_in("http://site.test", step("press", key="Enter")), keep_cookies=True))
    assert values(online.browse(home, keep_cookies=True))[0]["title"] == "Home"
    assert values(online.browse(home))[0]["title"] == "Sign in"


def test_a_step_waits_until_its_element_can_take_it(online):
    result = online.browse(
        step("goto", url="http://site.test/slow", waitUntil="domcontentloaded"),
        step("click", selector="text=go ON"),
        step("read_text", selector="//p[@id='done']"),
        step("wait_for", selector="#veil", state="detached"),
        step("read_text", selector="b"),
        step("fill", selector="#day", value="2026-01-02"),
        step("evaluate", expression="day.value"),
        step("click", selector="a"),
        step("screenshot", path="all.png", fullPage=True),
    )
    assert values(result)[2:7] == ["true", None, "in the shadow", None, "2026-01-02"]
    assert online.read("downloads/report.csv") == b"a,b\n"
    assert struct.unpack("!II", online.read("all.png")[16:24])[1] > 3000


@pytest.mark.parametrize(
    "link",
    [
        "<a id=get href=/late.csv download>Get</a>",
        "<a id=get href=/late.csv>Get</a>",
        "<a href=/late.csv download></a><button id=get onclick=document.links[0].click()>Get</button>",
    ],
    ids=["download attribute", "attachment", "script"],
)
def test_a_download_is_kept_when_its_server_answers_after_the_last_step(world, online, link):
    def late(request):
        time.sleep(1)
        request.answer(200, b"late", Content_Disposition="attachment; filename=late.csv")

    world.pages["start"] = lambda request: request.answer(200, link.encode(), Content_Type="text/html")
    world.pages["late.csv"] = late
    values(online.browse(step("goto", url="http://site.test/start"), step("click", selector="#get")))
    assert online.read("downloads/late.csv") == b"late"


@pytest.mark.parametrize(
    "link",
    [
        "<a href=/nothing>Get</a>",
        "<a href=/nothing download>Get</a>",
        "<a href=/missing download>Get</a>",
        "<a href=/report.csv download onclick='return false'>Get</a>",
        "<a href=/report.csv download>Get</a><script>navigation.onnavigate = (e) => e.preventDefault()</script>",
    ],
    ids=["no content", "download of no content", "download of a missing file", "cancelled", "navigation cancelled"],
)
def test_a_click_that_leads_nowhere_does_not_wait_for_a_download(world, online, link):
    world.pages["start"] = lambda request: request.answer(200, link.encode(), Content_Type="text/html")
    world.pages["nothing"] = lambda request: request.answer(204)
    result = online.browse(step("goto", url="http://site.test/start"), step("click", selector="a"))
    assert values(result)[-1] == {"url": "http://site.test/start"}


def test_a_page_that_is_half_parsed_is_not_read(world, online):
    def page(text):
        return lambda request: request.answer(200, text, Content_Type="text/html")

    def stall(request):
        time.sleep(1)
        request.answer(200, b"", Content_Type="text/javascript")

    halves = b"<p>one <script src=/stall></script> two"
    world.pages.update(start=page(b"<a href=/halves>Go</a>"), halves=page(halves), stall=stall)
    result = online.browse(
        step("goto", url="http://site.test/start"), step("click", selector="a"), step("read_text", selector="p")
    )
    assert values(result)[-1] == "one two"


def test_keys_edit_a_field(online):
    keys = [step("press", key=key, selector="[name=user]") for key in ("Control+a", "x", "+", "Y", "Backspace")]
    result = online.browse(
        step("goto", url="http://site.test/login"), *keys, step("evaluate", expression="document.forms[0].user.value")
    )
    assert values(result)[-1] == "x+"


@pytest.mark.parametrize(
    ("failing", "said"),
    [
        (step("click", selector="#none", timeoutMs=2000), "timed out after 2000 ms: waiting for '#none', but nothing"),
        (step("click", selector="a[["), "not a valid selector"),
        (step("fill", selector="button", value="x"), "not a text field"),
        (step("press", key="Return"), "is not a key"),
        (step("evaluate", expression="throw new Error('boom')"), "boom"),
        (step("evaluate", expression="while (true);", timeoutMs=200), "timed out"),
        (step("evaluate", expression="'\\ud800'"), "not valid Unicode"),
        (step("evaluate", expression="JSON.parse('['.repeat(300) + ']'.repeat(300))"), "nested"),
        (step("evaluate", expression="'x'.repeat(3e6)"), "stdioMaxBytes"),
        (step("goto", url="http://evil.test/"), "host_not_allowed"),
        (step("goto", url="https://evil.test/"), "egress.refused"),
        (step("goto", url="http://site.test/away"), "link_local_address"),
        (step("goto", url="http://localhost/"), "host_not_allowed"),
    ],
    ids=range(13),
)
def test_a_failed_step_has_its_own_error_and_the_rest_do_not_run(world, online, failing, said):
    result = online.browse(
        step("goto", url="http://site.test/login"), failing, step("goto", url="http://site.test/pay")
    )
    assert "/pay" not in [request.path for request in world.requests]
    assert (result.status, result.reason) == ("error", "browser_step_failed")
    assert [each["status"] for each in result.payload["steps"]] == ["ok", "error", "skipped"]
    assert said in result.payload["steps"][1]["error"]
    assert "args.steps.1" in result.message


def test_an_http_error_is_a_status_and_no_failure(online):
    assert values(online.browse(step("goto", url="http://site.test/missing")))[0]["status"] == 404


def test_a_sessions_browser_has_its_own_loopback_and_the_proxy_for_the_rest(world):
    with world.client.run("tests") as run, run.session(network="proxy-only") as s:
        s.start(["python3", "-m", "http.server", "8000", "--bind", "127.0.0.1"])
        s.exec(["curl", "--retry", "20", "--retry-delay", "1", "--retry-connrefused", "http://127.0.0.1:8000/"])
        urls = ("http://localhost:8000/", "http://site.test/login", "http://unlisted.test/")
        steps = s.browse(*(step("goto", url=url) for url in urls)).payload["steps"]
        assert ([each["status"] for each in steps], "refused" in steps[2]["error"]) == (["ok", "ok", "error"], True)
    assert [host.host for host in s.result.egress.allowed] == ["site.test"]


def test_an_operation_has_the_steps_for_forms_and_the_console_too(world):
    page = "<select><option>a<option>b</select><input type=file onchange='console.log(this.files[0].size)'>"
    (world.folder / "form.html").write_text(page)
    with world.client.run("tests") as run:
        run.write("letter", "12345")
        steps = [step("select", selector="select", value="b"), step("upload", selector="input", paths=["letter"])]
        result = run.browse(step("goto", url="http://site.test/form.html"), *steps, step("outline"), step("console"))
    outline, console = (each["value"] for each in result.payload["steps"][3:])
    assert ('- option "b" [selected]' in outline, "5" in [each["text"] for each in console["console"]]) == (True, True)
