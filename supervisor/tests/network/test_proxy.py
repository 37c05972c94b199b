"""The path and the proxy, from inside a sandbox."""

import base64
import json
import os
import secrets
import signal
import socket
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Network, ip_address

import pytest

from hw_client.client import WorkerError
from hw_client.run import Run
from hw_egress.dialer import is_own_address
from hw_probes import internet, netns
from hw_spec.egress import EgressPolicy
from hw_spec.hashing import canonical_digest
from hw_supervisor import linux

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("proxy")]

CONNECT = "import os, socket; host, port = os.environ['http_proxy'][7:].split(':')\n"
CONNECT += "connect = lambda: socket.create_connection((host, port))\n"
#: Sends each message on a connection of its own, and prints all that comes back.
EXCHANGE = f"""{CONNECT}
import base64, json, sys
for message in json.load(sys.stdin):
    with connect() as s:
        s.sendall(base64.b64decode(message))
        answer = b''
        try:
            while data := s.recv(65536): answer += data
        except ConnectionError: pass
        print(base64.b64encode(answer[:1000]).decode())
"""


def exchange(run, *messages):
    stdin = json.dumps([base64.b64encode(message).decode() for message in messages]).encode()
    result = run.exec(["python3", "-c", EXCHANGE], stdin=stdin, network="proxy-only")
    assert result.status == "ok", result.stderr
    return [base64.b64decode(line) for line in result.stdout.splitlines()], result


def get(authority, path="/", extra=""):
    return f"GET http://{authority}{path} HTTP/1.1\r\nHost: ignored\r\n{extra}\r\n".encode()


def refusals(result):
    return {(row.host, row.reason) for row in result.egress.refused}


@pytest.fixture
def waiting(eventually, processes_with):
    """Starts a proxy-only operation that sleeps. Gives its pid, and a function that cancels it."""
    with ThreadPoolExecutor() as pool:

        def start(client):
            run, mark = Run(client, "o"), f"60.{secrets.randbelow(10**9)}"
            running = pool.submit(run.exec, ["sleep", mark], opId="op", network="proxy-only")
            (pid,) = eventually(lambda: processes_with(mark))

            def finish(cancel=True):
                if cancel:
                    client.cancel("o", run.run_id, "op")
                return running.result()

            return pid, finish

        yield start


def inside(namespace, script):
    return subprocess.run(["nsenter", f"--net={namespace}", "sh", "-ec", script], capture_output=True, text=True)


def hub_of(stack):
    """Of the namespaces that an idle supervisor holds, the one with rules. The others are of waiting sandboxes."""
    folder = f"/proc/{stack.processes['supervisor'].pid}/fd"
    links = {f"{folder}/{fd}": os.path.realpath(f"{folder}/{fd}") for fd in sorted(os.listdir(folder), key=int)}
    return next(path for path, target in links.items() if "net:[" in target and inside(path, "nft list ruleset").stdout)


def proxies_of(stack, processes_with):
    """Each operation's proxy, with its dialer, which is its parent. Only those two have a root of their own."""
    named = processes_with(str(stack.root / "runtime/proxy"))
    confined = [pid for pid in named if not os.path.exists(f"/proc/{pid}/root/usr")]
    parents = {pid: int(linux.read_table(f"/proc/{pid}/status")["PPid"][0]) for pid in confined}
    return {pid: parent for pid, parent in parents.items() if parent in confined}


def test_the_evidence_is_what_the_kernel_shows_and_nothing_is_left(world, waiting):
    stack = world.start()
    client, links = stack.connect(), inside("/proc/thread-self/ns/net", "ip -br link; nft list ruleset").stdout
    Run(client, "o").exec(["true"], network="proxy-only")
    hub = hub_of(stack)
    pid, finish = waiting(client)
    seen = inside(f"/proc/{pid}/ns/net", "ip -br address show eth0; ip route; nft list ruleset").stdout
    in_hub = inside(hub, "ip -br address; nft list ruleset").stdout
    assert inside("/proc/thread-self/ns/net", "ip -br link; nft list ruleset").stdout == links
    result = finish()
    proxy = result.proxy
    assert (result.requested_network, result.effective_network) == ("proxy-only", "proxy-only")
    assert [proxy.host_ip, proxy.sandbox_ip] == list(map(str, IPv4Network(proxy.cidr).hosts()))
    assert seen.splitlines()[0].split()[2:] == [f"{proxy.sandbox_ip}/30"]
    assert "default" not in seen
    assert f"tcp dport {proxy.port} ip daddr {proxy.host_ip} accept" in seen
    assert f"{proxy.host_ip}/30" in in_hub
    assert (seen.count("policy drop"), in_hub.count("policy drop")) == (1, 2)
    assert proxy.config_hash == canonical_digest(EgressPolicy.from_toml(world.egress.encode()).to_wire())
    assert "hw" not in inside(hub, "ip -br link").stdout


def test_the_host_side_drops_everything_else_even_without_the_sandboxs_own_rules(world, waiting):
    """Without the hub's rules, each of these would be answered, if only by a reset."""
    (pid, finish), (other, finish_other) = waiting(world.client), waiting(world.client)
    mine, theirs = (
        ip_address(inside(f"/proc/{each}/ns/net", "ip route").stdout.split("/")[0]) + 1 for each in (pid, other)
    )
    attempt = "import socket, sys; s = socket.socket(); s.settimeout(0.5); s.connect((sys.argv[1], int(sys.argv[2])))"
    assert inside(f"/proc/{pid}/ns/net", f"nft flush ruleset; ip route add default via {mine}").returncode == 0
    said = {
        target: inside(f"/proc/{pid}/ns/net", f'python3 -c "{attempt}" {target}').stderr.strip().split("\n")[-1]
        for target in (f"{mine} 3128", f"{mine} 80", f"{theirs} 3128", f"{theirs + 1} 80")
    }
    finish(), finish_other()
    assert list(said.values()) == ["", *["TimeoutError: timed out"] * 3]


def test_an_exhausted_pool_is_a_denial_and_a_lease_comes_back_after_teardown(world, waiting):
    client = world.start(proxyPool="169.254.200.4/30").connect()
    _, finish = waiting(client)
    denied = Run(client, "o").exec(["echo", "ran"], network="proxy-only")
    assert (denied.status, denied.reason, denied.stdout) == ("denied", "proxy_only_unavailable", "")
    assert (denied.requested_network, denied.effective_network, denied.proxy) == ("proxy-only", None, None)
    assert denied.cleanup.complete
    assert finish().proxy.cidr == Run(client, "o").exec(["true"], network="proxy-only").proxy.cidr == "169.254.200.4/30"


def test_a_link_that_cannot_be_made_is_a_denial(world):
    stack = world.start(proxyPool="169.254.200.4/30")
    run = Run(stack.connect(), "o")
    assert run.exec(["true"], network="proxy-only").status == "ok"
    assert inside(hub_of(stack), "ip link add hwa9fec804 type veth").returncode == 0
    denied = run.exec(["echo", "ran"], network="proxy-only")
    assert (denied.reason, denied.effective_network, denied.stdout) == ("proxy_only_unavailable", None, "")
    assert run.exec(["true"], network="proxy-only").status == "ok"


def test_a_hub_whose_rules_have_changed_is_a_denial(world):
    stack = world.start()
    run = Run(stack.connect(), "o")
    assert run.exec(["true"], network="proxy-only").status == "ok"
    assert inside(hub := hub_of(stack), "nft add rule inet humanwork forward accept").returncode == 0
    denied = run.exec(["echo", "ran"], network="proxy-only")
    assert (denied.status, denied.reason, denied.stdout) == ("denied", "proxy_only_unavailable", "")
    assert (denied.effective_network, denied.proxy, denied.cleanup.complete) == (None, None, True)
    assert "rules in the hub have been changed" in denied.message
    assert "hw" not in inside(hub, "ip -br link").stdout
    assert inside(hub, "nft flush chain inet humanwork forward").returncode == 0
    assert run.exec(["true"], network="proxy-only").status == "ok"


@pytest.mark.parametrize("victim", ["proxy", "dialer"])
def test_the_death_of_an_unprivileged_proxy_fails_its_own_operation_and_no_other(
    world, waiting, processes_with, victim
):
    stack, client = world.stack, world.client
    pid, finish = waiting(client)
    ((proxy, dialer),) = proxies_of(stack, processes_with).items()
    assert (os.listdir(f"/proc/{proxy}/root"), os.listdir(f"/proc/{dialer}/root")) == ([], ["etc"])
    other = world.client.run("other").session(network="proxy-only")
    assert other.exec(["curl", "-fsS", "https://site.test"]).status == "ok"
    target = proxy if victim == "proxy" else dialer
    status, sandbox = (linux.read_table(f"/proc/{each}/status") for each in (target, pid))
    assert int(status["Uid"][0]) >= 1_900_000_000
    assert status["Uid"] != sandbox["Uid"]
    assert (status["Groups"], int(status["CapPrm"][0], 16), status["NoNewPrivs"]) == ([], 0, ["1"])
    os.kill(target, signal.SIGKILL)
    assert other.exec(["curl", "-fsS", "https://site.test"]).status == "ok"
    assert other.close().egress.allowed[0].connections == 2
    os.kill(pid, signal.SIGTERM)
    assert (finish(cancel=False).reason, finish(cancel=False).egress) == ("proxy_died", None)
    assert proxies_of(stack, processes_with) == {}


def test_a_fork_server_that_has_died_comes_back(world, online, processes_with, eventually):
    exchange(online, get("site.test"))
    named = str(world.stack.root / "runtime/proxy")
    (server,) = (pid for pid in processes_with(named) if linux.read_table(f"/proc/{pid}/status")["NSpid"][-1] == "1")
    os.kill(server, signal.SIGKILL)
    eventually(lambda: not processes_with(named))
    assert exchange(online, get("site.test"))[0][0].startswith(b"HTTP/1.1 200")


def test_a_proxy_that_does_not_end_by_itself_is_gone_before_the_result(world, waiting, processes_with):
    _, finish = waiting(world.client)
    ((proxy, dialer),) = proxies_of(world.stack, processes_with).items()
    os.kill(dialer, signal.SIGSTOP)
    assert finish().cleanup_retry is None
    assert not {proxy, dialer} & set(processes_with(str(world.stack.root / "runtime/proxy")))


def test_a_killed_supervisor_leaves_no_proxy_and_no_link(world, waiting, eventually, processes_with):
    stack = world.start()
    client = stack.connect()
    Run(client, "o").exec(["true"], network="proxy-only")
    with open(hub_of(stack)) as hub:
        _, finish = waiting(client)
        with stack.processes["supervisor"] as supervisor:
            supervisor.kill()
        with pytest.raises(WorkerError, match="503"):
            finish(cancel=False)
        eventually(lambda: not processes_with(str(stack.root / "runtime/proxy")))
        eventually(lambda: "hw" not in inside(f"/proc/{os.getpid()}/fd/{hub.fileno()}", "ip -br link").stdout)


def test_it_says_what_it_allowed_and_refused_and_looks_up_nothing_unlisted(world, online):
    (world.folder / "blob").write_bytes(b"x" * 50_000)
    cases = {
        "secret.evil.test": "host_not_allowed",
        "site.test:22": "port_not_allowed",
        "inner.site.test": "link_local_address",
        "local.site.test": "loopback_address",
        "0x7f.1": "loopback_address",
        "none.site.test": "name_not_found",
        "site.test:81": "connect_failed",
        "site.test@evil.test": "bad_host",
    }
    answers, result = exchange(online, get("SITE.test.", "/blob"), get("both.site.test"), *map(get, cases))
    assert [answer[9:12] for answer in answers[:2]] == [b"200", b"200"]
    for answer, reason in zip(answers[2:], cases.values(), strict=True):
        assert f"X-Humanwork-Refused: {reason}".encode() in answer
    assert [row.reason for row in result.egress.refused] == list(cases.values())
    site = result.egress.allowed[0]
    assert (site.host, site.port, site.connections) == ("site.test", 80, 1)
    assert 0 < site.bytes_sent < 200 < 50_000 < site.bytes_received < 50_500
    assert result.egress.bytes_received == sum(row.bytes_received for row in result.egress.allowed)
    assert len(world.requests) == 2
    assert not [name for name in world.lookups if "evil" in name]
    assert world.lookups.count("both.site.test") == 1


def test_the_kernel_tells_which_addresses_are_the_hosts_own(world):
    """A route lookup sends nothing."""
    addresses = (netns.OUTSIDE, netns.OUTSIDE6, "192.0.2.11", "2001:db8::11")
    assert [is_own_address(ip_address(address)) for address in addresses] == [True, True, False, False]


def test_an_address_of_the_hosts_own_is_refused_though_no_range_forbids_it(world):
    """3ffe::/16 is in the global range, but is assigned to nobody. Here it is on this namespace's loopback."""
    own, requests = "3ffe::10", []

    class Decoy(internet.QuietHandler):
        def do_GET(self):
            requests.append(self.path)
            self.answer(200, b"")

    class Server6(internet.Server):
        address_family = socket.AF_INET6

    def fetch(more=""):
        client = world.start(egress=f'hosts = ["{own}"]\nports = [81]\n{more}').connect()
        (answer,), result = exchange(Run(client, "o"), get(f"[{own}]:81"))
        return answer[9:12], refusals(result), len(requests)

    subprocess.run(["ip", "address", "add", f"{own}/128", "dev", "lo", "nodad"], check=True)
    with internet.serving(Server6((own, 81), Decoy)):
        assert fetch() == (b"403", {(own, "own_address")}, 0)
        assert fetch(f'allowRanges = ["{own}/128"]\n') == (b"200", set(), 1)


def test_the_report_is_bounded(online):
    _, result = exchange(online, *(get(f"h{i}.evil.test") for i in range(130)), get("site.test"))
    assert (len(result.egress.refused), result.egress.unlisted_connections, len(result.egress.allowed)) == (100, 30, 1)


def test_an_empty_list_allows_nothing(world):
    _, result = exchange(Run(world.start(egress="").connect(), "o"), get("site.test"))
    assert refusals(result) == {("site.test", "host_not_allowed")}


def test_a_request_reaches_the_host_that_was_checked_and_none_hides_inside_it(world, online):
    world.pages["echo"] = lambda request: request.answer(200, request.body())
    head = "POST http://site.test/echo HTTP/1.1\r\nHost: evil.test\r\nProxy-Authorization: x\r\n"
    answers, _ = exchange(
        online,
        f"{head}Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\n\r\n".encode() + get("evil.test", "/second"),
        f"{head}Transfer-Encoding: chunked\r\nContent-Length: 4\r\n\r\n0\r\n\r\n".encode(),
        b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n",
        b"GET ftp://site.test/ HTTP/1.1\r\nHost: site.test\r\n\r\n",
        b"\x00\xff\r\n\r\n",
    )
    assert answers[0].endswith(b"\r\n\r\nhi")
    assert [answer[9:12] for answer in answers[1:]] == [b"400"] * 4
    assert [(r.headers["Host"], r.headers["Proxy-Authorization"]) for r in world.requests] == [("site.test", None)]


def test_a_hello_for_another_host_is_refused_before_a_byte_goes_out(online):
    sent = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="www.site.test").do_handshake()
    connect, hello = b"CONNECT site.test:443 HTTP/1.1\r\nHost: site.test\r\n\r\n", sent.read()
    _, result = exchange(online, connect + hello, connect + b"\x15\x03\x01\x00\x02\x01\x5a" + hello)
    assert refusals(result) == {("site.test", "sni_mismatch"), ("site.test", "bad_client_hello")}
    assert (result.egress.allowed, result.egress.bytes_sent) == ([], 0)


def test_a_name_is_looked_up_as_it_is_written_and_in_no_search_domain(world, online):
    _, result = exchange(online, get("none.site.test"), get("site.test"))
    assert refusals(result) == {("none.site.test", "name_not_found")}
    assert set(world.lookups) == {"none.site.test", "site.test"}


def test_https_in_absolute_form_goes_to_a_verified_server(world, online):
    (world.folder / "hello").write_text("hello")
    urls = ("site.test/hello", "no.certificate.site.test/hello")
    answers, result = exchange(online, *(f"GET https://{url} HTTP/1.1\r\nHost: x\r\n\r\n".encode() for url in urls))
    assert (answers[0][-5:], refusals(result)) == (b"hello", {("no.certificate.site.test", "bad_certificate")})
    assert [(r.headers["Host"], r.server.server_address[1]) for r in world.requests] == [("site.test", 443)]


def test_a_websocket_over_plain_http(online, websocket_echo):
    upgrade = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Key: AAAA\r\n"
    (answer,), _ = exchange(online, get("site.test", "/ws", upgrade) + b"\x81\x84\0\0\0\0ping")
    assert (answer[9:12], answer.partition(b"\r\n\r\n")[2]) == (b"101", b"\x81\x04None\x81\x04ping")
    assert online.exec([*websocket_echo, "ws://site.test/ws"]).stdout == "None\nping\n"


def test_headers_for_one_hop_go_no_further_in_either_direction(world, online):
    world.pages["hop"] = lambda request: request.answer(
        200, request.body(), Connection="x-Back", X_Back="1", X_Kept="1"
    )
    named = "Connection: X-Hop, content-length\r\nConnection: upgrade\r\nUpgrade: h2c\r\nx-hop: 1\r\nX-Kept: 1\r\n"
    (answer,), _ = exchange(online, get("site.test", "/hop", f"{named}Content-Length: 2\r\n") + b"hi")
    assert dict(world.requests[0].headers) == {
        "Host": "site.test", "X-Kept": "1", "Content-Length": "2", "Via": "1.1 humanwork", "Connection": "close",
    }  # fmt: skip
    assert [text in answer for text in (b"X-Back", b"X-Kept", b"Via: 1.1 humanwork", b"\nhi")] == [False, *[True] * 3]


def test_an_interim_answer_and_chunks_go_only_to_a_client_that_knows_them(world, online):
    sent = b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
    world.pages["early"] = lambda request: request.wfile.write(sent + b"2\r\nhi\r\n0\r\nSum: 1\r\n\r\n")
    (new, old), _ = exchange(online, get("site.test", "/early"), b"GET http://site.test/early HTTP/1.0\r\n\r\n")
    assert (new[9:12], new.endswith(b"hi\r\n0\r\nSum: 1\r\n\r\n"), b"\r\nDate: " in new) == (b"103", True, True)
    assert (old[9:12], old.partition(b"\r\n\r\n")[2]) == (b"200", b"hi")


def test_the_other_duties_that_rfc_9110_and_9112_give_a_proxy(world, online):
    world.pages["any"] = lambda request: request.answer(200)
    statuses = {
        b"\r\nGET http://site.test:/any HTTP/1.1\nHost: x\n\n": b"200",
        b"OPTIONS http://site.test/any HTTP/1.1\r\nHost: x\r\nMax-Forwards: 3\r\n\r\n": b"200",
        b"OPTIONS http://site.test/any HTTP/1.1\r\nHost: x\r\nMax-Forwards: 0\r\n\r\n": b"200",
        b"POST http://site.test/any HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n": b"400",
        b"POST http://site.test/any HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: gzip\r\n\r\n": b"501",
        b"GET http://site.test/any HTTP/1.1\r\nHost : x\r\n\r\n": b"400",
        b"POST http://site.test/any HTTP/1.1\r\nHost: x\r\nContent-Length: %s\r\n\r\n" % (b"9" * 5000): b"400",
        b"GET http://site.test/any HTTP/2.0\r\nHost: x\r\n\r\n": b"505",
        b"POST http://evil.test/ HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n" + bytes(3_000_000): b"403",
        b"HEAD http://evil.test/ HTTP/1.1\r\nHost: x\r\n\r\n": b"403",
    }
    answers, _ = exchange(online, *statuses)
    assert [answer[9:12] for answer in answers] == list(statuses.values())
    assert answers[-1].endswith(b"\r\n\r\n")
    assert [request.headers["Max-Forwards"] for request in world.requests] == [None, "2"]


def test_the_caps(world):
    (world.folder / "large").write_bytes(b"x" * 2_000_000)
    caps = "maxConnections = 3\nmaxHeaderBytes = 2048\nmaxBytes = 1_000_000\nidleSeconds = 1\n"
    run = Run(world.start(egress=world.egress + caps).connect(), "o")

    answers, _ = exchange(run, get("site.test", extra=f"X: {'x' * 2048}\r\n"), b"GET http://site.test/ HT")
    assert [answer[9:12] for answer in answers] == [b"431", b"408"]
    answers, result = exchange(run, b"CONNECT site.test:80 HTTP/1.1\r\nHost: x\r\n\r\n")
    assert answers == [b"HTTP/1.1 200 Connection established\r\n\r\n"]
    assert (refusals(result), result.egress.allowed[0].host) == ({("site.test", "idle_timeout")}, "site.test")

    answers, result = exchange(run, get("site.test", "/large"), get("www.site.test"))
    assert refusals(result) == {("site.test", "byte_limit"), ("www.site.test", "byte_limit")}
    assert 0 < result.egress.bytes_sent + result.egress.bytes_received <= 1_000_000

    source = f"{CONNECT}held = [connect() for _ in range(4)]; print(held[3].recv(12).decode())"
    result = run.exec(["python3", "-c", source], network="proxy-only")
    assert (result.stdout, refusals(result)) == ("HTTP/1.1 429\n", {("", "too_many_connections")})


def test_the_sandboxs_own_loopback_still_works(online):
    source = "import socket\nfor a in ('127.0.0.1', '::1'):\n"
    source += (
        " s = socket.create_server((a, 0), family=10 if ':' in a else 2); socket.create_connection(s.getsockname()[:2])"
    )
    assert online.exec(["python3", "-c", source]).status == "ok"
