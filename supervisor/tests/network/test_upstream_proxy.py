"""The way out through another proxy, which is a real tinyproxy."""

import socket
import subprocess

import pytest

from hw_client.run import Run
from hw_probes import internet, netns

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("upstream")]

PASSWORD = "decoy-password"
#: It resolves names at the decoy, as the stack does.
TINYPROXY = 'mount --bind "$0/resolv.conf" /etc/resolv.conf && exec tinyproxy -d -c "$0/tinyproxy.conf"'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    (folder / "resolv.conf").write_text(netns.RESOLVER_FILES["resolv.conf"])
    (folder / "tinyproxy.conf").write_text(f"Port 3129\nBasicAuth worker {PASSWORD}\nConnectPort 443\n")
    for name, text in (("password", f"{PASSWORD}\n"), ("secret", "decoy-secret")):
        (folder / name).touch(0o600)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def more_manifest(files):
    return f"""
        [egress.upstream]
        url = "http://local.corporate.test:3129"
        user = "worker"
        passwordFile = "{files}/password"
        directHosts = ["direct.site.test"]
        [credentials.api]
        hosts = ["api.site.test"]
        orgs = ["tests"]
        secretFile = "{files}/secret"
    """


@pytest.fixture
def upstream(world, files, eventually):
    """It listens on this namespace's loopback, which no sandbox may ask for."""
    world.pages["who"] = lambda request: request.answer(200, b"hello\n")
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", TINYPROXY, files], stdout=subprocess.PIPE) as process:
        try:
            with socket.socket() as trial:
                eventually(lambda: trial.connect_ex(("127.0.0.1", 3129)) == 0)
            yield process
        finally:
            process.kill()


class Echoing(internet.QuietHandler):
    """It refuses with 407, where tinyproxy says 401, and quotes the password."""

    def do_GET(self):
        self.answer(407, PASSWORD.encode())

    do_CONNECT = do_GET


def curl(run, *arguments, **fields):
    result = run.exec(["curl", "-sS", *arguments], **{"network": "proxy-only"} | fields)
    assert PASSWORD not in result.to_json().decode()
    return result.stdout.count("hello"), [row.reason for row in result.egress.refused]


def test_plain_requests_tunnels_and_opened_connections_all_leave_through_it(world, online, upstream):
    urls = [f"{url}/who" for url in ("http://site.test", "https://www.site.test", "https://api.site.test")]
    assert curl(online, *urls, "http://direct.site.test/who", credentials=["api"]) == (4, [])
    assert [request.headers["Authorization"] for request in world.requests] == [None, None, "Bearer decoy-secret", None]
    assert not any(request.headers["Proxy-Authorization"] for request in world.requests)
    upstream.kill()
    said = upstream.stdout.read().decode()
    assert [text in said for text in (f"GET {urls[0]} ", "CONNECT www.site.test:443", "CONNECT api.site.test:443")] == [
        True
    ] * 3
    assert "direct.site.test" not in said


@pytest.mark.usefixtures("upstream")
def test_hosts_ports_and_literal_addresses_are_still_checked_here(world, online):
    urls = ("http://evil.test", "http://site.test:22", f"http://{netns.METADATA}", "https://site.test:81")
    assert curl(online, *urls) == (
        0,
        ["host_not_allowed", "port_not_allowed", "link_local_address", "upstream_refused"],
    )
    assert curl(online, "-X", "TRACE", "http://site.test/who") == (0, ["method_not_allowed"])
    assert world.requests == []


def test_a_wrong_password_and_a_proxy_that_is_down_are_named_and_nothing_goes_around(
    world, files, upstream, eventually
):
    run, urls = Run(world.client, "tests"), ("http://site.test/who", "https://site.test/who")
    world.requests.clear()
    (files / "password").write_text("wrong")
    world.stack.reload()
    eventually(lambda: "loaded the manifest" in world.stack.log.read_text())
    assert curl(run, urls[1]) == (0, ["upstream_auth_failed"])
    upstream.kill()
    upstream.wait()
    with internet.serving(internet.Server(("127.0.0.1", 3129), Echoing)):
        assert curl(run, *urls) == (0, ["upstream_auth_failed"] * 2)
    assert curl(run, *urls) == (0, ["upstream_failed"] * 2)
    assert world.requests == []
