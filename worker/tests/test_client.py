"""The client: what it believes, when it sends again, and its connections."""

import asyncio
import contextlib
import datetime
import email.utils
import ipaddress
import json
import os
import secrets
import socket
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

import hw_client
from hw_client import AsyncClient, Client, EvidenceRejected, IdsTaken, InputError, Ledger, Policy, WorkerError
from hw_client.retry import Retries, parse_retry_after
from hw_client.waiting import Blocking

RANDOM = ["python3", "-c", "import os; print(os.urandom(8).hex())"]


def codes(rejection):
    return {violation.code for violation in rejection.value.violations}


def test_the_package_exports_lazily():
    source = "import sys, hw_client.stack; print({'pydantic', 'sqlalchemy', 'asyncio', 'aiohttp'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", source]) == b"set()\n"
    assert [getattr(hw_client, name).__name__ for name in hw_client.__all__] == hw_client.__all__


def test_the_default_policy_is_production(stack, stack_policy):
    policy = Policy(policy_version=1, trusted_keys=stack_policy.trusted_keys)
    with pytest.raises(EvidenceRejected, match="production") as rejection:
        Client(stack.url, stack.token, policy, ledger=None).run("o").exec(["echo", "the output"])
    assert "the output" not in repr(vars(rejection.value))


def test_a_client_that_trusts_no_key_sends_nothing(relay):
    environment = {"SANDBOX_WORKER_URL": relay.url, "SANDBOX_WORKER_TOKEN": relay.token}
    for client in (Client(relay.url, relay.token), Client.from_environment(environment)):
        with pytest.raises(InputError, match="hw-supervisor key"):
            client.run("o").exec(["true"])
    assert relay.peers == []
    assert (client.health().ready, client.policy.mode) == (True, "production")


def test_the_environment_names_the_worker_the_policy_and_the_ledger(stack, stack_policy, tmp_path, monkeypatch):
    (tmp_path / "policy").write_bytes(stack_policy.to_json())
    environment = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
    environment |= {"SANDBOX_POLICY": str(tmp_path / "policy"), "SANDBOX_LEDGER": str(tmp_path / "ledger")}
    clients = [Client.from_environment(environment)]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert [client.run("o").exec(["true"]).status for client in (*clients, Client())] == ["ok", "ok"]
    assert len(list(Ledger(tmp_path / "ledger").rows())) == 2
    monkeypatch.delenv("SANDBOX_WORKER_URL")
    assert Client.from_environment(os.environ) is None
    with pytest.raises(InputError, match="hw-sandbox up"):
        Client()


@pytest.mark.parametrize(
    "url", ["localhost:1", "http://user:hunter2@localhost", "http://localhost/?hunter2", "http://a..b"]
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InputError, match="must look like") as refusal:
        Client(url, "token")
    assert "hunter2" not in str(refusal.value)


def test_a_worker_can_neither_alter_nor_replay_a_result(relay, face):
    def remember(turn):
        answer = turn.ask()
        relay.script.append(lambda later: later.answer(*answer))
        turn.answer(*answer)

    kind, wait = face
    run = relay.client(relay.forge(status="ok", reason=None, message=None, exitCode=0), remember, kind=kind).run("o")
    with pytest.raises(EvidenceRejected) as altered:
        wait(run.exec(["false"]))
    assert run.store_id is None
    wait(run.write("first", ""))
    with pytest.raises(EvidenceRejected) as replayed:
        wait(run.write("first", ""))
    assert (codes(altered), "dispatch_mismatch" in codes(replayed)) == ({"receipt_mismatch"}, True)


def test_the_same_bytes_are_sent_again_and_the_operation_runs_once(relay, face):
    def remember_and_lose(turn):
        first.append(json.loads(turn.ask()[1])["stdout"])
        turn.begin(200, "application/json", Content_Length=1000)
        turn.wfile.write(b"{")
        turn.close_connection = True

    (kind, wait), first = face, []
    script = [relay.refuse(429), remember_and_lose, relay.lose_the_answer, lambda turn: turn.answer(502, b"<html>")]
    result = wait(relay.client(*script, kind=kind, retry_seconds=30).run("o").exec(RANDOM))
    assert (len(relay.bodies), len(set(relay.bodies)), [result.stdout]) == (5, 1, first)


@pytest.fixture
def pauses(monkeypatch):
    async def sleep(self, seconds):
        asked.append(seconds)

    asked = []
    monkeypatch.setattr(Blocking, "sleep", sleep)
    return asked


def test_retry_after_is_honoured_with_jitter_within_the_window(relay, pauses):
    script = [relay.refuse(429, Retry_After=7), relay.refuse(503, Retry_After=7)]
    script += [lambda turn, status=status: turn.answer(status, b"<html>", "text/html") for status in (503, 504)]
    run = relay.client(*script, retry_seconds=60).run("o")
    assert run.exec(["true"]).status == "ok"
    assert (7 < min(pauses[:2]) < max(pauses[:2]) <= 10.5, max(pauses[2:]) < 1) == (True, True)
    for step in (relay.refuse(429, Retry_After=61), relay.refuse(401), relay.refuse(400), relay.refuse(500)):
        relay.script.append(step)
        with pytest.raises(WorkerError, match="Not now") as error:
            run.exec(["true"])
        assert run.send(error.value.dispatch).status == "ok"
    assert len(pauses) == 4


def test_a_refusal_that_comes_slowly_does_not_lengthen_the_retries(relay):
    def slow(turn):
        time.sleep(0.3)
        relay.refuse(429)(turn)

    with pytest.raises(WorkerError, match="Not now"):
        relay.client(*[slow] * 3, retry_seconds=0.2).run("o").exec(["true"])
    assert relay.script


def test_a_real_overload_is_waited_out(own_stack, eventually, processes_with, caplog):
    stack, mark = own_stack(maxOperations=1, maxQueued=0), f"60.{secrets.randbelow(10**9)}"
    stack.connect()
    client = Client.for_development(stack.url, stack.token, retry_seconds=60)
    caplog.set_level("INFO", "hw_client")
    with ThreadPoolExecutor() as pool:
        pool.submit(client.run("o", "r").exec, ["sleep", mark], op_id="p")
        eventually(lambda: processes_with(mark))
        waiting = pool.submit(client.run("o").exec, ["true"])
        eventually(lambda: "after status 429" in caplog.text)
        client.cancel("o", "r", "p")
        assert waiting.result().status == "ok"


@given(st.floats(0, 100), st.floats(0, 200))
def test_retries_end_with_their_window(seconds, retry_after):
    retries, now = Retries(seconds), 0.0
    while (pause := retries.pause(now, now, retry_after)) is not None:
        assert pause >= retry_after
        now += pause
    assert seconds - retry_after - 1e-6 <= now <= seconds + 1e-6
    assert (retries.pause(now, now + 101) is None) == (now + 101 + seconds == now + 101), "a long attempt opens another"


def test_retry_after_may_be_a_date_or_nonsense():
    assert 90 < parse_retry_after(email.utils.formatdate(time.time() + 100, usegmt=True)) <= 100
    assert [parse_retry_after(text) for text in ("", "-1", "nan", "²", "Mon, 99 Jan 99999 00:00:00 GMT")] == [0] * 5


def test_after_a_crash_the_stored_dispatch_gets_the_first_result_and_a_new_one_does_not_run(relay):
    request = {"schemaVersion": 1, "orgId": "o", "runId": secrets.token_hex(8), "opId": "p", "op": "exec_argv"}
    request["args"] = {"argv": RANDOM}
    stored = relay.client().prepare(request).as_sent()
    first = relay.client().dispatch(json.loads(stored))
    assert relay.client().dispatch(json.loads(stored)) == first
    with pytest.raises(IdsTaken, match="did not run"):
        relay.client().dispatch(request)


def endless(status, kind, part):
    def step(turn):
        assert turn.body
        turn.begin(status, kind)
        for _ in range(1000):
            turn.wfile.write(part * (65536 // len(part)))

    return step


@pytest.mark.parametrize(
    ("step", "error", "said"),
    [
        (endless(200, "application/json", b" "), WorkerError, "longer than the limit"),
        (endless(200, "text/event-stream", b"x"), WorkerError, "longer than the limit"),
        (endless(200, "text/event-stream", b"data: xxxxxxxxx\n"), WorkerError, "longer than the limit"),
        (endless(200, "text/event-stream", b": still alive\n\n"), WorkerError, "longer than the limit"),
        (
            endless(200, "text/event-stream", b'event: stdout\ndata: {"base64":"AAAA"}\n\n'),
            EvidenceRejected,
            "stdioMax",
        ),
        (endless(200, "text/event-stream", b"event: stderr\ndata: 1\n\n"), EvidenceRejected, "not base64"),
        (endless(400, "application/json", b" "), WorkerError, "not as a worker does"),
        (lambda turn: turn.answer(200, X="x" * 10**6), WorkerError, "did not answer"),
        (lambda turn: turn.answer(307, Location="/health"), WorkerError, "answered 307"),
        (lambda turn: turn.answer(200, b"[" + b"[]," * 100_000 + b"0]"), EvidenceRejected, "more than 16384"),
        (lambda turn: turn.answer(200, b"[" * 10_000), EvidenceRejected, "not valid JSON"),
        (lambda turn: turn.answer(200, b'{"status": "ok"}'), EvidenceRejected, "field_missing"),
    ],
)
def test_what_a_hostile_worker_can_make_the_client_read_is_bounded(relay, step, error, said):
    run = relay.client(step, answer_max_bytes=1 << 20).run("o")
    with pytest.raises(error, match=said):
        run.exec(["true"], on_output=lambda piece: None, limits={"stdioMaxBytes": 100})


def test_a_worker_that_drips_cannot_hold_the_caller(relay, face, monkeypatch):
    def drip(turn):
        assert turn.body
        turn.begin(200, "application/json")
        for _ in range(6000):
            turn.wfile.write(b" ")
            time.sleep(0.01)

    kind, wait = face
    monkeypatch.setattr("hw_client.exchanges.PATIENCE_SECONDS", 0)
    with pytest.raises(WorkerError, match="took too long"):
        wait(relay.client(drip, kind=kind).run("o").exec(["true"], limits={"timeoutMs": 300}))


def test_a_connection_is_kept_but_never_shared_with_a_child_or_used_once_closed(relay):
    def answer_and_close(turn):
        turn.forward()
        turn.close_connection = True

    run = relay.client().run("o")
    run.exec(["true"])
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            os._exit(run.exec(["true"]).exit_code)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    relay.script += [answer_and_close, relay.forward, relay.lose_the_answer]
    assert [run.exec(["true"]).status for _ in range(3)] == ["ok"] * 3
    assert [relay.peers.index(peer) for peer in relay.peers] == [0, 1, 0, 3, 3, 5]


def test_threads_share_a_client_and_each_gets_its_own_answer(relay, tmp_path):
    with relay.client(ledger=tmp_path / "ledger") as client, ThreadPoolExecutor(4) as pool:
        said = pool.map(lambda number: client.run("o").exec(["echo", str(number)]).stdout, range(24))
        assert list(map(int, said)) == list(range(24))
        assert len(list(client.ledger.rows(outcome="succeeded"))) == 24
    assert len(set(relay.peers)) <= 4


def test_tasks_run_at_once_and_cancelling_one_ends_its_operation(stack, stack_policy, tmp_path, processes_with):
    async def main():
        async with AsyncClient(stack.url, stack.token, stack_policy, ledger=tmp_path / "ledger") as client:
            sleeper = asyncio.create_task(client.run("o").exec(["sleep", mark]))
            while not processes_with(mark):
                await asyncio.sleep(0.01)
            others = await asyncio.gather(*(client.run("o").exec(["echo", word]) for word in "abc"))
            sleeper.cancel()
            with pytest.raises(asyncio.CancelledError):
                await sleeper
            assert processes_with(mark) == []
            assert stack.connect().run("o").exec(["true"]).status == "ok", "the sync client works inside a loop"
            return [result.stdout for result in others], [row.outcome for row in client.ledger.rows()]

    mark = f"60.{secrets.randbelow(10**9)}"
    assert asyncio.run(main()) == (["a\n", "b\n", "c\n"], ["cancelled", "succeeded", "succeeded", "succeeded"])


def test_a_port_that_nobody_serves_is_tried_for_the_window(face, stack_policy):
    kind, wait = face
    with socket.socket() as held, pytest.raises(WorkerError, match="Connection refused"):  # noqa: PT012
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        wait(kind(url, "token", stack_policy, ledger=None, retry_seconds=0.1).run("o").exec(["true"]))


@pytest.fixture
def certificate(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=worker"), datetime.timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    pem = serialization.Encoding.PEM
    (tmp_path / "ca.pem").write_bytes(
        builder.add_extension(address, False).sign(key, hashes.SHA256()).public_bytes(pem)
    )
    (tmp_path / "key.pem").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return tmp_path / "ca.pem"


def test_a_tls_worker_is_trusted_only_by_its_ca_and_its_name(relay, face, certificate, pauses):
    kind, wait = face
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, certificate.with_name("key.pem"))
    relay.socket = context.wrap_socket(relay.socket, server_side=True)
    relay.url = relay.url.replace("http:", "https:")
    run, content = relay.client(kind=kind, ca_file=certificate).run("o"), os.urandom(5 << 20)
    wait(run.write("f", content))
    assert (wait(run.read("f")) == content, len(set(relay.peers))) == (True, 1)
    untrusting = relay.client(kind=kind, retry_seconds=60)
    relay.url = relay.url.replace("127.0.0.1", "localhost")
    for client in (untrusting, relay.client(kind=kind, ca_file=certificate)):
        with pytest.raises(WorkerError, match="certificate is not trusted"):
            wait(client.run("o").exec(["true"]))
    assert pauses == []
    with pytest.raises(InputError, match=r"key\.pem: cannot be read as CA certificates"):
        relay.client(ca_file=certificate.with_name("key.pem"))
