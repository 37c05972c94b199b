"""The worker's streams, its patience and its TLS, over raw connections."""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import secrets
import select
import signal
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import Client, Run, WorkerError
from hw_client.stack import DevelopmentStack, StackError
from hw_spec.limits import MIB

OPS = "/v1/sandbox/ops"


def dispatch(op, args, **fields):
    return {
        "schemaVersion": 1,
        "orgId": "o",
        "runId": secrets.token_hex(8),
        "opId": "p",
        "op": op,
        "args": args,
    } | fields


def post(stack, path, body, headers=None):
    connection = http.client.HTTPConnection(stack.url.removeprefix("http://"))
    body = json.dumps(body) if isinstance(body, dict) else body
    connection.request(
        "POST", path, body, {"Authorization": f"Bearer {stack.token}", "Connection": "close", **(headers or {})}
    )
    return connection.getresponse()


def uploading(content, **args):
    described = {"path": "f", "sizeBytes": len(content), "sha256": f"sha256:{hashlib.sha256(content).hexdigest()}"}
    body = dispatch("artifact_upload", described | args)
    return body, {"X-Humanwork-Dispatch": base64.b64encode(json.dumps(body).encode()).decode()}


def connect(stack):
    return socket.create_connection(("127.0.0.1", int(stack.url.rpartition(":")[2])), timeout=60)


def head(stack, path, length, **headers):
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: worker",
        f"Authorization: Bearer {stack.token}",
        f"Content-Length: {length}",
    ]
    return "\r\n".join([*lines, *(f"{name}: {value}" for name, value in headers.items()), "", ""]).encode()


def is_cut(peer):
    try:
        return peer.recv(1) == b""
    except ConnectionError:
        return True


def test_an_upload_that_is_wrong_or_breaks_off_can_be_sent_again(stack):
    content = os.urandom(3 * MIB + 1)
    body, headers = uploading(content)
    assert b"args.sha256" in post(stack, f"{OPS}/upload", content[::-1], headers).read()
    assert b"Content-Length" in post(stack, f"{OPS}/upload", content[1:], headers).read()
    assert b"X-Humanwork-Dispatch" in post(stack, f"{OPS}/upload", b"", {"X-Humanwork-Dispatch": "!"}).read()
    assert post(stack, OPS, body).status == 400
    with connect(stack) as peer:
        peer.sendall(head(stack, f"{OPS}/upload", len(content), Expect="100-continue", **headers))
        assert peer.recv(100).startswith(b"HTTP/1.1 100")
        peer.sendall(content[:MIB])
    first = post(stack, f"{OPS}/upload", content, headers).read()
    assert json.loads(first)["outputs"][0]["sha256"] == body["args"]["sha256"]
    assert post(stack, f"{OPS}/upload", content, headers).read() == first


def test_a_cancel_ends_an_upload_that_has_stalled(stack):
    body, headers = uploading(bytes(MIB))
    with connect(stack) as peer:
        peer.sendall(head(stack, f"{OPS}/upload", MIB, Expect="100-continue", **headers))
        assert peer.recv(100).startswith(b"HTTP/1.1 100")
        assert stack.connect().cancel("o", body["runId"], "p")
        peer.sendall(bytes(MIB))
        response = http.client.HTTPResponse(peer)
        response.begin()
        assert json.loads(response.read())["status"] == "cancelled"


def test_a_cancel_is_answered_while_the_upload_still_flows(stack):
    client, content = stack.connect(), bytes(64 * MIB)

    def pour(peer):
        with contextlib.suppress(OSError):
            peer.sendall(content[1:])

    for _ in range(5):
        body, headers = uploading(content)
        with ThreadPoolExecutor(1) as thread, connect(stack) as peer:
            peer.sendall(head(stack, f"{OPS}/upload", len(content), Expect="100-continue", **headers))
            assert peer.recv(100).startswith(b"HTTP/1.1 100")
            thread.submit(pour, peer)
            assert client.cancel("o", body["runId"], "p")
            response = http.client.HTTPResponse(peer)
            response.begin()
            assert json.loads(response.read())["status"] == "cancelled"


def test_an_upload_above_the_cap_is_denied_before_its_body(stack):
    _, headers = uploading(b"", sizeBytes=1 << 39)
    response = post(stack, f"{OPS}/upload", None, headers | {"Content-Length": str(1 << 39)})
    assert json.loads(response.read())["reason"] == "limit_above_ceiling"


def test_a_download_is_only_of_what_its_result_describes(stack):
    run = Run(stack.connect(), "o")
    run.write("f", b"first")
    body = dispatch("artifact_download", {"path": "f"}, runId=run.run_id)
    assert post(stack, f"{OPS}/download", body).status == 409
    assert json.loads(post(stack, OPS, body).read())["payload"]["sizeBytes"] == 5
    assert post(stack, f"{OPS}/download", body).read() == b"first"
    assert post(stack, f"{OPS}/download", body | {"args": {"path": "other"}}).status == 409
    run.write("f", b"second")
    assert b"has changed" in post(stack, f"{OPS}/download", body).read()


def test_a_listing_comes_in_pages_in_byte_order(run):
    names = ["a", "a.b", "a0/x", "b/é", "b/😀", "c"]
    run.exec(
        ["python3", "-c", f"import os; os.mkdir('a0'); os.mkdir('b'); os.mkdir('e'); [open(n, 'w') for n in {names}]"]
    )

    def page(**args):
        payload = run.dispatch("artifact_list", args).payload
        return [file["path"] for file in payload["files"]], payload["more"]

    assert page(limit=4) == (names[:4], True)
    assert page(after="b/é") == (names[4:], False)
    assert page(prefix="b/", limit=2) == (names[3:5], False)


def test_events_come_while_the_program_runs_and_from_the_start_for_a_latecomer(stack):
    source = "import sys, time; print('a\\n\\nevent: result'); time.sleep(60)"
    body, live = dispatch("exec_argv", {"argv": ["python3", "-c", source]}), {"Accept": "text/event-stream"}

    def event(response):
        name, data, blank = (response.readline() for _ in range(3))
        assert blank == b"\n"
        return name.removeprefix(b"event: ").strip(), json.loads(data.removeprefix(b"data: "))

    streams = []
    for _ in ("first", "latecomer"):
        streams.append(response := post(stack, OPS, body, live))
        printed = b""
        while printed != b"a\n\nevent: result\n":
            name, data = event(response)
            assert name == b"stdout"
            printed += base64.b64decode(data["base64"])
    assert post(stack, OPS, body | {"nonce": "other"}, live).status == 409
    stack.connect().cancel("o", body["runId"], "p")
    (name, result), *others = map(event, (*streams, post(stack, OPS, body, live)))
    assert (name, result["status"], others) == (b"result", "cancelled", [(name, result)] * 2)


def test_a_listener_that_reads_nothing_does_not_hold_up_the_sandbox(stack):
    limits = {"stdioMaxBytes": 8 * MIB}
    body = json.dumps(dispatch("exec_argv", {"argv": ["head", "-c", "8M", "/dev/urandom"]}, limits=limits)).encode()
    with connect(stack) as deaf:
        deaf.sendall(head(stack, OPS, len(body), Accept="text/event-stream") + body)
        deaf.recv(1, socket.MSG_PEEK)
        assert json.loads(post(stack, OPS, body).read())["status"] == "ok"


@pytest.fixture(scope="module")
def impatient():
    with DevelopmentStack(worker={"requestSeconds": 3, "idleSeconds": 3, "maxConnections": 8}) as stack:
        stack.connect()
        yield stack


def test_slow_and_idle_connections_are_cut_and_a_long_operation_is_not(impatient):
    _, upload = uploading(bytes(100))
    silent, slow_head, slow_body, slow_upload, idle = peers = [connect(impatient) for _ in range(5)]
    slow_head.sendall(b"POST / HTTP/1.1\r\nHost")
    slow_body.sendall(head(impatient, OPS, 100) + b"{")
    slow_upload.sendall(head(impatient, f"{OPS}/upload", 100, **upload) + b"\0")
    idle.sendall(b"HEAD /health HTTP/1.1\r\nHost: worker\r\n\r\n")
    assert b" 200 " in idle.recv(4096)
    assert json.loads(post(impatient, OPS, dispatch("exec_argv", {"argv": ["sleep", "4"]})).read())["status"] == "ok"
    assert [peer.recv(12) for peer in (slow_body, slow_upload)] == [b"HTTP/1.1 408"] * 2
    assert all(map(is_cut, (silent, slow_head, idle)))
    for peer in peers:
        peer.close()


def test_silent_connections_cannot_lock_a_caller_out(own_stack):
    stack = own_stack(kind=lambda root, settings: DevelopmentStack(worker={"maxConnections": 4, "requestSeconds": 600}))
    run = Run(stack.connect(), "o")
    peers = [connect(stack) for _ in range(20)]
    assert is_cut(peers[0])
    assert Run(stack.connect(), "o", run.run_id).exec(["true"]).status == "ok"
    for peer in peers:
        peer.close()


def test_a_request_that_is_not_http_is_not_quoted_in_the_log(stack):
    with connect(stack) as peer:
        peer.sendall(f"GET /health HTTP/1.1\r\nAuthorization : Bearer {stack.token}\r\n\r\n".encode())
        assert b" 400 " in peer.recv(100)
    assert stack.token not in stack.log.read_text()


def make_certificate(folder):
    subject = ["-subj", "/CN=worker", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", folder / "key.pem", "-out", folder / "certificate.pem"]
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", *subject, *files], check=True, capture_output=True
    )
    (folder / "key.pem").chmod(0o644)
    return ssl.PEM_cert_to_DER_cert((folder / "certificate.pem").read_text())


def test_tls_and_tokens_are_reloaded_and_bad_ones_refused(stack, open_folder, eventually):
    old, new, first = secrets.token_urlsafe(), secrets.token_urlsafe(), make_certificate(open_folder)
    (open_folder / "tokens").write_text(old)
    keys = {"tokenFile": "tokens", "tlsKey": "key.pem", "tlsCertificate": "certificate.pem"}
    settings = "".join(f"\n{key} = '{open_folder}/{name}'" for key, name in keys.items())
    (open_folder / "config.toml").write_text(stack.config.read_text() + settings)
    argv, log = (
        [sys.executable, "-P", "-m", "hw_worker", "serve", "--config", open_folder / "config.toml"],
        open_folder / "log",
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, log.open("w") as sink:
        address, fd = listener.getsockname(), listener.fileno()

        def works(token):
            client = Client.for_development(
                f"https://127.0.0.1:{address[1]}", token, ca_file=open_folder / "certificate.pem"
            )
            return Run(client, "o").exec(["true"]).status == "ok"

        def reload(expected):
            worker.send_signal(signal.SIGHUP)
            eventually(lambda: expected in log.read_text())
            return ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate(address))

        with subprocess.Popen([*argv, "--listen-fd", str(fd)], pass_fds=[fd], stderr=sink) as worker:
            try:
                assert works(old)
                (open_folder / "tokens").write_text("short")
                assert (reload("the reload is refused"), works(old)) == (first, True)
                (open_folder / "tokens").write_text(new)
                second = make_certificate(open_folder)
                assert (reload("reloaded"), works(new)) == (second, True)
                with pytest.raises(WorkerError, match="401"):
                    works(old)
            finally:
                worker.terminate()
    assert (worker.returncode, "in the clear" in log.read_text()) == (0, False)


@pytest.fixture
def over_tls(stack, open_folder):
    """A second worker for the shared supervisor."""
    make_certificate(open_folder)
    settings = (
        f"\ntlsKey = '{open_folder}/key.pem'\ntlsCertificate = '{open_folder}/certificate.pem'\nmaxConnections = 8"
    )
    (open_folder / "config.toml").write_text(stack.config.read_text() + settings)
    argv = [sys.executable, "-P", "-m", "hw_worker", "serve", "--config", open_folder / "config.toml", "--listen-fd"]
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, environment = listener.fileno(), {"SANDBOX_WORKER_TOKEN": stack.token}
        with subprocess.Popen([*argv, str(fd)], pass_fds=[fd], env=environment) as worker:
            worker.url, worker.ca_file = (
                f"https://127.0.0.1:{listener.getsockname()[1]}",
                open_folder / "certificate.pem",
            )
            try:
                yield worker
            finally:
                worker.terminate()


def test_connections_that_never_shake_hands_are_bounded_and_lock_nobody_out(stack, over_tls):
    client = Client.for_development(over_tls.url, stack.token, ca_file=over_tls.ca_file)
    client.health()
    peers = [connect(over_tls) for _ in range(20)]
    with Client.for_development(over_tls.url, stack.token, ca_file=over_tls.ca_file) as newcomer:
        assert Run(newcomer, "o").exec(["true"]).status == "ok"
    assert len(select.select(peers, [], [], 0)[0]) >= 16  # cut, without waiting for requestSeconds
    for each in (client, *peers):
        each.close()


def test_a_drain_over_tls_sends_the_whole_of_a_large_answer(stack, over_tls):
    body = dispatch("exec_argv", {"argv": ["seq", "2000000"]}, limits={"stdioMaxBytes": 8 * MIB})
    context = ssl.create_default_context(cafile=over_tls.ca_file)
    connection = http.client.HTTPSConnection(over_tls.url.removeprefix("https://"), context=context)
    with contextlib.closing(connection):
        connection.request("POST", OPS, json.dumps(body), {"Authorization": f"Bearer {stack.token}"})
        answer = connection.getresponse()
        over_tls.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            over_tls.wait(1)
        assert len(json.loads(answer.read())["stdout"]) == 8 * MIB
    assert over_tls.wait() == 0


@pytest.mark.parametrize("route", ["plain", "events", "upload"])
@pytest.mark.parametrize(
    ("fields", "reason", "mark"),
    [
        ({"storeId": "elsewhere"}, "run_store_lost", "1"),
        ({"limits": {"timeoutMs": 3_600_000}}, "limit_above_ceiling", None),
        ({}, None, None),
    ],
)
def test_only_a_result_that_is_judged_afresh_is_marked_for_the_balancer(stack, route, fields, reason, mark):
    if route == "upload":
        header = base64.b64encode(json.dumps(uploading(b"hi")[0] | fields).encode())
        request = f"{OPS}/upload", b"hi", {"X-Humanwork-Dispatch": header}
    else:
        headers = {"Accept": "text/event-stream"} if route == "events" else {}
        request = OPS, dispatch("exec_argv", {"argv": ["true"]}, **fields), headers
    for _ in ("first", "again"):
        with post(stack, *request) as answer:
            assert (answer.status, answer.headers["X-Humanwork-Unplaced"]) == (200, mark)
            assert json.loads(answer.read().removeprefix(b"event: result\ndata: "))["reason"] == reason


def test_what_should_be_prompt_does_not_hang_on_a_stopped_supervisor(stopped):
    download = dispatch("artifact_download", {"path": "f"})
    ids = {name: download[name] for name in ("orgId", "runId", "opId")}

    def ask(method, path, body):
        connection = http.client.HTTPConnection(stack.url.removeprefix("http://"), timeout=60)
        with contextlib.closing(connection):
            connection.request(method, path, body and json.dumps(body), {"Authorization": f"Bearer {stack.token}"})
            answer = connection.getresponse()
            return answer.status, answer.read()

    requests = [("GET", "/health", None), ("GET", "/metrics", None)]
    requests += [("POST", f"{OPS}/cancel", ids), ("POST", f"{OPS}/download", download)]
    with DevelopmentStack(worker={"idleSeconds": 3}) as stack, ThreadPoolExecutor(4) as pool:
        stack.connect()
        with stopped(stack.processes["supervisor"].pid):
            health, *others = pool.map(lambda request: ask(*request), requests)
        assert (health[0], json.loads(health[1])["blockers"]) == (503, ["supervisor_unavailable"])
        assert [(status, b"may be stuck" in body) for status, body in others] == [(503, True)] * 3
        # The late answers reach nobody.
        assert b"hw_ready 1" in ask("GET", "/metrics", None)[1]
        assert json.loads(ask("GET", "/health", None)[1])["ready"]


def test_half_of_tls_or_a_wrong_file_stops_the_start(open_folder):
    (open_folder / "junk").write_text("junk")
    junk = str(open_folder / "junk")
    for worker, said in (({"tlsKey": junk}, "needs both"), ({"tlsKey": junk, "tlsCertificate": junk}, "not a pair")):
        with pytest.raises(StackError, match=said), DevelopmentStack(worker=worker) as stack:
            stack.connect()


@pytest.mark.root
def test_plain_http_beyond_loopback_is_warned_about(stack, open_folder, eventually):
    """In a network namespace with no link."""
    (open_folder / "config.toml").write_text(f"{stack.config.read_text()}\nhost = '0.0.0.0'")
    argv = ["unshare", "--net", sys.executable, "-m", "hw_worker", "serve", "--config", open_folder / "config.toml"]
    with subprocess.Popen(argv, env={"SANDBOX_WORKER_TOKEN": stack.token}, stderr=subprocess.PIPE) as worker:
        line = json.loads(worker.stderr.readline())
        worker.terminate()
    assert (line["level"], "tokens travel in the clear" in line["message"]) == ("warning", True)
