"""What the client promises of its HTTP, whatever the worker sends and whatever its own process does."""

import asyncio
import contextlib
import gc
import gzip
import os
import socket
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import pytest

from hw_client import AsyncClient, Client, EvidenceRejected, MayHaveRunTwice, WorkerError
from hw_client.transport import Response
from hw_spec.limits import MIB
from hw_spec.service import Problem


def http_threads():
    return {thread for thread in threading.enumerate() if thread.name == "hw_client-http"}


def thread_of(client):
    return client._dispatcher.sender._transport._threads._current


def raw(first, again=b"", times=0, pause=0.0):
    """A step that answers with exactly these bytes, and then waits for the client to hang up."""

    def step(turn):
        assert turn.body
        turn.close_connection = True
        turn.wfile.write(first)
        for _ in range(times):
            turn.wfile.write(again)
            time.sleep(pause)
        turn.connection.settimeout(60)
        turn.connection.recv(1)

    return step


CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "step",
    [
        raw(b""),
        raw(b"HTTP/1.1 200 OK\r\nX: ", b"x", 6000, 0.01),
        raw(b"", b"HTTP/1.1 102 Processing\r\n\r\n", 6000, 0.01),
        raw(CHUNKED, b"1\r\n \r\n", 6000, 0.01),
        raw(CHUNKED + b"0\r\nX: ", b"x", 6000, 0.01),
        raw(CHUNKED + b"1;", b"x" * 65536, 10_000),
    ],
    ids=["silence", "head", "interim", "chunks", "trailer", "chunk-extension"],
)
def test_the_deadline_covers_every_part_of_an_answer(relay, face, monkeypatch, step):
    kind, wait = face
    monkeypatch.setattr("hw_client.exchanges.PATIENCE_SECONDS", 0)
    with pytest.raises(WorkerError, match="took too long"):
        wait(relay.client(step, kind=kind).run("o").exec(["true"], limits={"timeoutMs": 300}))


def test_the_deadline_covers_an_upload_that_nobody_reads(relay, face, monkeypatch):
    (kind, wait), done = face, threading.Event()
    monkeypatch.setattr("hw_client.exchanges.PATIENCE_SECONDS", 0)
    monkeypatch.setattr("hw_client.exchanges._SLOWEST_BYTES_PER_SECOND", 1 << 40)
    run = relay.client(lambda turn: done.wait(60), kind=kind).run("o")
    with pytest.raises(WorkerError, match="took too long"):
        wait(run.write("f", bytes(32 * MIB), limits={"timeoutMs": 300}))
    done.set()


@pytest.mark.parametrize(
    "step",
    [
        raw(b"HTTP/1.1 200 OK\r\n", b"X: x\r\n" * 10_000, 1000),
        raw(CHUNKED + b"0\r\n", b"X: x\r\n" * 10_000, 1000),
        raw(CHUNKED, b"not a size\r\n", 1, 0.1),
        raw(b"HTTP/1.1 101 Switching\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n", b"x" * 65536, 1000),
        raw(b"SSH-2.0\r\n\r\n"),
    ],
    ids=["headers", "trailers", "bad-chunk", "upgrade", "not-http"],
)
def test_endless_or_invalid_framing_is_refused_before_the_deadline(relay, monkeypatch, step):
    monkeypatch.setattr("hw_client.exchanges.PATIENCE_SECONDS", 20)
    with pytest.raises(WorkerError) as error:
        relay.client(step).run("o").exec(["true"], limits={"timeoutMs": 300})
    assert "took too long" not in str(error.value)


@pytest.fixture(params=["nobody", "the head's reader", "the body's reader"])
def somebody_late(request, monkeypatch):
    """Lets the connection end before this one looks."""

    async def start_late(response, connection, start=aiohttp.ClientResponse.start):
        started = await start(response, connection)
        await asyncio.sleep(request.param == "the head's reader")
        return started

    async def read_late(response, max_bytes, read=Response.read):
        time.sleep(request.param == "the body's reader")
        return await read(response, max_bytes)

    monkeypatch.setattr(aiohttp.ClientResponse, "start", start_late)
    monkeypatch.setattr(Response, "read", read_late)


def test_framing_that_breaks_inside_the_body_is_refused_before_the_deadline(relay, monkeypatch, somebody_late):
    def break_off(turn):
        assert turn.body
        turn.close_connection = True
        turn.wfile.write(CHUNKED + b"1\r\n{\r\n")
        time.sleep(0.2)
        turn.wfile.write(b"not a size\r\n")

    monkeypatch.setattr("hw_client.exchanges.PATIENCE_SECONDS", 20)
    with pytest.raises(WorkerError, match="invalid HTTP"):
        relay.client(break_off).run("o").exec(["true"], limits={"timeoutMs": 300})


@pytest.mark.parametrize("framing", ["length", "chunks", "end of connection"])
def test_a_whole_answer_is_kept_when_its_connection_ends_at_once(relay, somebody_late, framing):
    def answer_and_close(turn):
        status, data, *_ = turn.ask()
        if framing == "chunks":
            pieces = [data[at : at + 4096] for at in range(0, len(data), 4096)]
            turn.wfile.write(CHUNKED + b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in [*pieces, b""]))
        else:
            turn.begin(status, "application/json", **{"Content_Length": len(data)} if framing == "length" else {})
            turn.wfile.write(data)
        turn.close_connection = True

    result = relay.client(answer_and_close).run("o").exec(["head", "-c", "200000", "/dev/zero"])
    assert result.stdout == "\0" * 200_000


def test_a_worker_that_talks_on_an_idle_connection_loses_it(relay):
    def answer_and_go_on(turn):
        turn.forward()
        assert is_idle.wait(60)
        turn.connection.settimeout(20)
        try:
            for _ in range(1000):
                turn.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 60000\r\n\r\n" + bytes(60000))
        except ConnectionError:
            is_cut.set()

    is_idle, is_cut = threading.Event(), threading.Event()
    run = relay.client(answer_and_go_on).run("o")
    run.exec(["true"])
    is_idle.set()
    assert is_cut.wait(20)
    assert run.exec(["true"]).status == "ok"


@pytest.mark.parametrize("closes", [False, True])
def test_an_answer_is_taken_while_the_upload_is_unfinished_and_the_connection_is_dropped(relay, face, closes):
    def refuse_unread(turn):
        problem = Problem.of(413, "Too large.").to_json()
        turn.begin(413, "application/problem+json", Content_Length=len(problem))
        turn.wfile.write(problem)
        turn.close_connection = True
        if not closes:
            assert is_answered.wait(60)
            received.append(len(turn.rfile.read()))

    (kind, wait), is_answered, received = face, threading.Event(), []
    run = relay.client(refuse_unread, kind=kind).run("o")
    with pytest.raises(WorkerError, match="Too large"):
        wait(run.write("f", bytes(64 * MIB)))
    is_answered.set()
    assert wait(run.exec(["true"])).status == "ok"
    assert (len(set(relay.peers)), sum(received) < 64 * MIB) == (2, True)


def test_an_answer_is_read_even_if_a_write_fails_first(relay):
    def refuse_unread_and_reset(turn):
        problem = Problem.of(413, "Too large.").to_json()
        thread.loop.call_soon_threadsafe(write_once_closed)
        assert is_held.wait(60)
        turn.begin(413, "application/problem+json", Content_Length=len(problem))
        turn.wfile.write(problem)
        turn.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        turn.rfile.close()
        turn.connection.close()
        turn.close_connection = True
        is_closed.set()

    def write_once_closed():
        """Holds the client's loop, so that it writes before it has seen the answer."""
        is_held.set()
        is_closed.wait(60)
        (protocol,) = thread.session.connector._acquired
        protocol.transport.write(b"more of the body")

    is_held, is_closed = threading.Event(), threading.Event()
    client = relay.client(refuse_unread_and_reset)
    client.health()
    thread = thread_of(client)
    with pytest.raises(WorkerError, match="Too large"):
        client.run("o").exec(["true"])


def test_nothing_is_decompressed_and_no_cookie_is_kept(relay):
    def compress(turn):
        turn.answer(200, gzip.compress(turn.ask()[1]), Content_Encoding="gzip", Set_Cookie="a=b")

    def look(turn):
        seen.extend(name.lower() for name in turn.headers)
        turn.forward()

    relay.url, seen = relay.url.replace("127.0.0.1", "localhost"), []  # no library keeps cookies for an address
    run = relay.client(compress, look).run("o")
    with pytest.raises(EvidenceRejected, match="cannot be read"):
        run.exec(["true"])
    run.exec(["true"])
    assert sorted(seen) == ["authorization", "content-length", "content-type", "host", "x-humanwork-run"]


def test_proxy_variables_are_ignored(relay, stack, stack_policy, monkeypatch):
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        for spelling in (name, name.upper()):
            monkeypatch.setenv(spelling, "" if name == "no_proxy" else relay.url)
    assert Client(stack.url, stack.token, stack_policy, ledger=None).run("o").exec(["true"]).status == "ok"
    assert relay.peers == []


def test_a_url_may_have_a_path(relay):
    def look(turn):
        paths.append(turn.path)
        turn.begin(404, "text/plain")

    relay.url, paths = relay.url + "/sand%20box/", []
    relay.RequestHandlerClass = type("Looking", (relay.RequestHandlerClass,), {"do_GET": look})
    with pytest.raises(WorkerError, match="answered 404"):
        relay.client().health()
    assert paths == ["/sand%20box/health"]


def test_a_forked_child_does_not_hide_its_parents_hang_up(stack_policy):
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = Client(f"http://127.0.0.1:{server.getsockname()[1]}", "token", stack_policy, ledger=None)
        with ThreadPoolExecutor(1) as pool:
            asking = pool.submit(client.health)
            peer, _ = server.accept()
            peer.recv(4096)
            peer.sendall(b"HTTP/1.1 404 No\r\nContent-Length: 0\r\n\r\n")
            assert isinstance(asking.exception(), WorkerError)
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            os.close(writing)
            os.read(reading, 1)
            os._exit(0)
        try:
            client.close()
            peer.settimeout(20)
            assert peer.recv(1) == b""
        finally:
            for fd in (reading, writing):
                os.close(fd)
            os.waitpid(child, 0)
            peer.close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_child_that_drops_the_client_leaves_its_parents_connection_working(relay):
    clients = [relay.client()]
    clients[0].health()
    connector = thread_of(clients[0]).session.connector
    if (child := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            connector.__del__()  # whether Python frees what the parent's thread held depends on its version
            clients.pop().close()
            gc.collect()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert (clients[0].health().ready, len(set(relay.peers))) == (True, 1)


def test_the_thread_ends_with_its_client_but_not_under_a_call(relay, eventually):
    def wait_for_close(turn):
        has_arrived.set()
        assert is_closed.wait(60)
        turn.forward()

    before, has_arrived, is_closed = http_threads(), threading.Event(), threading.Event()
    client = relay.client(wait_for_close)
    assert http_threads() <= before
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(client.run("o").exec, ["true"])
        assert has_arrived.wait(60)
        client.close()
        is_closed.set()
        assert running.result().status == "ok"
    eventually(lambda: http_threads() <= before)
    client.health()
    client.close()
    assert http_threads() <= before
    relay.client().health()
    gc.collect()
    eventually(lambda: http_threads() <= before)


def test_calls_do_not_wait_for_a_place_in_the_pool(relay):
    def meet(turn):
        everyone.wait(60)
        relay.refuse(400)(turn)

    async def main():
        run = relay.client(*[meet] * everyone.parties, kind=AsyncClient).run("o")
        return await asyncio.gather(*(run.exec(["true"]) for _ in range(everyone.parties)), return_exceptions=True)

    everyone = threading.Barrier(110)
    relay.socket.listen(200)
    assert {str(error) for error in asyncio.run(main())} == {"The worker answered 400: Not now."}


LATE_CALLS = """
import atexit, sys, threading
from hw_client import Client

def call(word):
    print(Client.for_development(*sys.argv[1:]).run("o").exec(["echo", word]).stdout, end="")

class Late:
    def __del__(self):
        try:
            self.client.health()
        except Exception:
            self.client.close()

late = Late()
late.client = Client.for_development(*sys.argv[1:])
late.client.health()
atexit.register(lambda: print(late.client.health().ready))
threading.Thread(target=lambda: (threading.main_thread().join(), call("after main"))).start()
"""


def test_the_client_works_until_the_program_ends_and_leaves_in_silence(stack):
    argv = [sys.executable, "-c", LATE_CALLS, stack.url.replace("127.0.0.1", "localhost"), stack.token]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "after main\nTrue\n", "")


@pytest.mark.parametrize(
    ("is_fleet", "status", "is_first", "op", "warns"),
    [
        (True, 503, True, "exec_argv", True),
        (False, 502, True, "exec_argv", True),
        (False, 503, True, "exec_argv", False),
        (True, 429, True, "exec_argv", False),
        (True, 502, False, "exec_argv", False),
        (True, 502, True, "artifact_list", False),
        (True, 502, True, "named_by_an_operator", True),
    ],
)
def test_a_program_that_another_worker_may_have_run_too_is_warned_of(
    relay, stack_policy, recwarn, is_fleet, status, is_first, op, warns
):
    relay.policy = relay.policy if is_fleet else stack_policy
    run = relay.client(retry_seconds=30).run("o")
    if not is_first:
        run.write("a", b"")
    relay.script.append(relay.refuse(status))
    result = run.dispatch(op, {} if op == "artifact_list" else {"argv": ["true"]})
    assert [each.message.result for each in recwarn if each.category is MayHaveRunTwice] == [result] * warns
