"""Real clients use credentials that they never see. The battery has the attacks."""

import asyncio
import base64
import hashlib
import json
import os
import secrets
import threading

import pytest

from hw_client import AsyncClient
from hw_client.run import Run
from hw_spec.errors import InputError

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("credentials")]

SECRET = f"decoy-{secrets.token_hex(12)}"
BEARER, BASIC = f"Bearer {SECRET}", "Basic " + base64.b64encode(f"git:{SECRET}".encode()).decode()
API = "https://api.site.test"
USING = {"network": "proxy-only", "credentials": ["api"]}


@pytest.fixture(scope="module")
def secret_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("secrets") / "api").touch(0o600)
    path.write_text(f"\ufeff{SECRET}\r\n")
    return path


@pytest.fixture(scope="module")
def more_manifest(secret_file):
    common = f'orgs = ["tests"]\nsecretFile = "{secret_file}"'
    return f"""
        [credentials.api]
        hosts = ["api.site.test"]
        env = "API_TOKEN"
        {common}
        [credentials.git]
        hosts = ["git.site.test"]
        format = "Basic git:${{secret}}"
        {common}
        [credentials.any]
        hosts = ["*.site.test"]
        header = "X-Api-Key"
        format = "${{secret}}"
        methods = ["GET"]
        paths = ["/who"]
        {common}
        [credentials.elsewhere]
        hosts = ["unlisted.test"]
        {common}
        [[egress.rules]]
        hosts = ["mirror.site.test"]
        methods = ["GET"]
    """


@pytest.fixture(autouse=True)
def who(world):
    world.pages["who"] = lambda request: request.answer(200, b"hello\n")


def carried(world, header="Authorization"):
    return {(request.headers["Host"], *(request.headers.get_all(header) or ())) for request in world.requests}


def uses(result):
    return [(use.name, use.host, use.requests) for use in result.credentials]


STRICT_PYTHON = """import ssl, sys, urllib.request as u
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN  # as Python 3.13 does
for url in sys.argv[1:]: u.urlopen(url, context=context)"""
NODE = "for (const url of process.argv.slice(1)) fetch(url).then(() => require('https').get(url, a => a.resume()))"
JAVA = """import java.net.*; import java.net.http.*;
class Get { public static void main(String[] urls) throws Exception { for (var url : urls) {
    URI.create(url).toURL().openStream().close();
    var request = HttpRequest.newBuilder(URI.create(url)).build();
    HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
} } }"""


@pytest.mark.parametrize(
    ("argv", "count"),
    [
        (["curl", "-fsS", "-H", "authorization: mine", "-H", "Connection: Authorization"], 1),
        (["python3", "-c", STRICT_PYTHON], 1),
        (["node", "-e", NODE], 2),
        (["java", "/workspace/input/Get.java"], 2),
    ],
    ids=["curl", "python", "node", "java"],
)
def test_a_client_works_unchanged_against_an_opened_host_and_a_tunnelled_one(world, online, argv, count):
    online.write("Get.java", JAVA)
    result = online.exec([*argv, f"{API}/who", "https://site.test/who"], **USING)
    assert result.status == "ok", result.stderr
    assert {pair for pair in carried(world) if "mine" not in pair} - {("site.test",)} == {("api.site.test", BEARER)}
    assert uses(result) == [("api", "api.site.test", count)]
    assert ({row.host for row in result.egress.allowed}, result.egress.refused) == ({"api.site.test", "site.test"}, [])


def test_pip_and_npm_install(world, registries, online):
    registries.wheel("answer", "")
    registries.npm_package(API, "answer", "")
    online.write("npmrc", "cafile=/etc/ssl/certs/ca-certificates.crt\nfetch-retries=0\n")
    npm = ["npm", "install", "--userconfig", "/workspace/input/npmrc", "--registry", API]
    for argv in (["pip", "install", "--target", "p", "-i", f"{API}/simple"], npm):
        assert (result := online.exec([*argv, "answer"], **USING)).status == "ok", result.stderr
    assert carried(world) == {("api.site.test", BEARER)}


def test_git_clones_and_pushes_from_a_lasting_folder_with_basic_authentication(world, registries, online):
    registries.repository("private", {})
    using = USING | {"credentials": ["git"]}
    with world.client.run("tests", persistent=True) as run:
        assert run.exec(["git", "clone", "https://git.site.test/private"], **using).status == "ok"
        run.exec(["git", "commit", "--allow-empty", "-m", "second"], cwd="private")
        assert (result := run.exec(["git", "push", "origin", "HEAD:new"], cwd="private", **using)).status == "ok"
    assert (world.folder / "private/.git/refs/heads/new").exists(), result.stderr
    assert carried(world) == {("git.site.test", BASIC)}


def test_the_browser(world, online):
    result = online.browse(*({"type": "goto", "url": f"{url}/who"} for url in (API, "https://site.test")), **USING)
    assert result.status == "ok", result.message
    assert carried(world) == {("api.site.test", BEARER), ("site.test",)}


def test_the_async_client_and_the_command(world, online, command):
    async def use():
        async with AsyncClient.for_development(world.stack.url, world.stack.token) as client:
            return await client.run("tests").exec(["printenv", "API_TOKEN"], **USING)

    result = asyncio.run(use())
    assert (result.stdout, result.credentials) == ("placeholder-for-api\n", [])
    worker = {"SANDBOX_WORKER_URL": world.stack.url, "SANDBOX_WORKER_TOKEN": world.stack.token}
    options = ("--org", "tests", "--network", "proxy-only", "--credential", "api", "--json")
    done = command("hw-sandbox", "run", *options, "--", "curl", f"{API}/who", env=worker)
    assert json.loads(done.stdout)["credentials"] == [{"name": "api", "host": "api.site.test", "requests": 1}]


def test_tls_is_opened_only_for_a_credential_that_was_asked_for_or_a_rule(world, online):
    def issuers(**fields):
        urls = [f"https://{name}site.test/who" for name in ("api.", "mirror.", "")]
        result = online.exec(["curl", "-fsSv", *urls], **fields)
        return ["throwaway" in line for line in result.stderr.splitlines() if "issuer:" in line], result.credentials

    assert issuers() == ([True, False, True], None)
    assert carried(world) == {("api.site.test",), ("mirror.site.test",), ("site.test",)}
    assert issuers(**USING)[0] == [False, False, True]


def test_each_request_on_a_connection_is_checked_and_counted(world, online):
    urls = [
        "https://a.site.test/who",
        "https://a.site.test/who?x",
        "https://a.site.test/else",
        "https://b.site.test/who",
    ]
    argv = ["curl", "-s", "-H", "X-HTTP-Method-Override: DELETE", "-w", "%{stderr}%{http_code},%{num_connects} ", *urls]
    result = online.exec([*argv, "https://too.deep.site.test/who"], credentials=["any"])
    assert result.stderr == "200,1 200,0 403,0 200,1 000,1 "
    assert uses(result) == [("any", "a.site.test", 2), ("any", "b.site.test", 1)]
    assert [row.reason for row in result.egress.refused] == ["path_not_allowed", "name_too_deep"]
    assert [row.host for row in result.egress.allowed] == ["a.site.test", "b.site.test"]
    assert carried(world, "X-Api-Key") == {("a.site.test", SECRET), ("b.site.test", SECRET)}
    assert not any(request.headers["X-HTTP-Method-Override"] for request in world.requests)
    assert world.requests[0].connection is world.requests[1].connection


@pytest.mark.parametrize("way", ["https://mirror.site.test", "http://mirror.site.test", "-p http://mirror.site.test"])
def test_a_mirror_is_read_only_by_every_way_in_and_in_version_1(world, online, way):
    read = ["-s", "-w", "%{stderr}%{http_code} ", *f"{way}/who".split()]
    result = online.exec(["curl", *read, "--next", "-X", "PUT", *read], schema_version=1)
    assert (result.stderr, [request.command for request in world.requests]) == ("200 403 ", ["GET"])
    assert "method_not_allowed" in result.stdout
    assert [row.reason for row in result.egress.refused] == ["host_not_allowed"]
    assert "credentials" not in result.to_wire()


def test_a_websocket_gets_the_credential_and_needs_its_own_method(world, online, websocket_echo):
    result = online.exec([*websocket_echo, "wss://api.site.test/ws"], **USING)
    assert (result.stdout, carried(world)) == (f"Bearer {'*' * len(SECRET)}\nping\n", {("api.site.test", BEARER)})
    refused = online.exec([*websocket_echo, "wss://mirror.site.test/ws"]).egress.refused
    assert [row.reason for row in refused] == ["method_not_allowed"]


def test_events_arrive_as_they_are_sent_and_large_bodies_arrive_whole(world, online):
    seen, data = threading.Event(), os.urandom(4 << 20)

    def events(request):
        request.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: first\n\n")
        request.wfile.write(b"data: %r\n\n" % seen.wait(30))
        request.close_connection = True

    world.pages |= {"events": events, "seen": lambda request: (seen.set(), request.answer(200))}
    world.pages["back"] = lambda request: request.answer(200, request.body())
    source = f"""import hashlib, sys; from urllib.request import urlopen
stream = urlopen('{API}/events'); first = stream.readline(); urlopen('{API}/seen'); print(first + stream.read())
print(hashlib.sha256(urlopen('{API}/back', sys.stdin.buffer.read()).read()).hexdigest())"""
    result = online.exec(["python3", "-c", source], stdin=data, **USING)
    assert result.stdout.splitlines() == [r"b'data: first\n\ndata: True\n\n'", hashlib.sha256(data).hexdigest()]


def test_a_client_that_distrusts_the_proxy_is_named(online):
    result = online.exec(["curl", "--cacert", "/etc/ssl/certs/ca-certificates.crt", "--capath", "/", API], **USING)
    assert ([row.reason for row in result.egress.refused], result.credentials) == (["tls_failed"], [])


@pytest.mark.parametrize(
    ("org", "fields", "said"),
    [
        ("other", USING, "the org 'other' has no credential 'api'; only the operator"),
        ("tests", USING | {"credentials": ["apo"]}, "did you mean 'api'"),
        ("tests", USING | {"network": "off"}, "pass network='proxy-only'"),
        ("tests", USING | {"credentials": ["elsewhere"]}, "must add 'unlisted.test'"),
    ],
)
def test_a_denial_names_the_fix(world, org, fields, said):
    result = Run(world.client, org).exec(["true"], **fields)
    assert (result.status, result.reason, result.credentials) == ("denied", "credential_not_allowed", None)
    assert said in result.message


def test_version_1_cannot_ask(online):
    with pytest.raises(InputError, match="credentials: needs schemaVersion 2"):
        online.exec(["true"], schema_version=1, **USING)


def test_a_reload_rotates_the_secret_also_in_an_open_session_unless_others_can_read_it(
    world, online, secret_file, eventually
):
    def reload(secret, mode, outcome):
        before = world.stack.log.read_text().count(outcome)
        secret_file.write_text(secret)
        secret_file.chmod(mode)
        world.stack.reload()
        eventually(lambda: world.stack.log.read_text().count(outcome) > before)

    def sent(target, **fields):
        assert target.exec(["curl", "-fsS", f"{API}/who"], **fields).status == "ok"
        return world.requests[-1].headers["Authorization"]

    with online.session(**USING) as session:
        reload("decoy-exposed", 0o640, "with mode 600")
        assert sent(session) == sent(online, **USING) == BEARER
        reload("decoy-rotated", 0o600, "loaded the manifest")
        assert sent(session) == sent(online, **USING) == "Bearer decoy-rotated"
        reload(SECRET, 0o600, "loaded the manifest")
    assert uses(session.result) == [("api", "api.site.test", 2)]
    assert "decoy-" not in world.stack.log.read_text()
