"""How the real worker passes a result on. Each test plays the supervisor, so that it can stall or stop anywhere."""

import base64
import contextlib
import hashlib
import http.client
import json
import os
import random
import secrets
import socket
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_spec.limits import MIB
from hw_spec.service import (
    DISPATCH_HEADER,
    EVENT_STREAM,
    FRAME,
    OPS_ROUTE,
    UNPLACED_HEADER,
    UPLOAD_ROUTE,
    Interim,
    ResultHead,
)

IDS = {"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p"}
ROUTES = pytest.mark.parametrize("route", ["plain", "events", "upload"])
#: Not JSON, because the worker must not care.
BLOCK = random.Random(0).randbytes(MIB).replace(b"\n", b" ")


class Worker:
    def __init__(self, process, port, token, listener):
        self.process, self.port, self.token, self.listener = process, port, token, listener
        self.cleanup = contextlib.ExitStack()

    def call(self, route, content=b"hi"):
        """Sends a request. Of an upload's content it sends only the first two bytes."""
        caller = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.cleanup.callback(caller.close)
        headers = {"Authorization": f"Bearer {self.token}", "Accept": EVENT_STREAM if route == "events" else "*/*"}
        if route == "upload":
            args = {"path": "f", "sizeBytes": len(content), "sha256": "sha256:" + hashlib.sha256(content).hexdigest()}
            dispatch = json.dumps(IDS | {"op": "artifact_upload", "args": args}).encode()
            headers |= {DISPATCH_HEADER: base64.b64encode(dispatch), "Content-Length": len(content)}
            caller.request("POST", UPLOAD_ROUTE, content[:2], headers)
        else:
            caller.request("POST", OPS_ROUTE, json.dumps(IDS | {"op": "exec_argv", "args": {"argv": ["x"]}}), headers)
        return caller

    def accept(self):
        peer = self.cleanup.enter_context(self.listener.accept()[0])
        peer.settimeout(60)
        return peer

    def begin(self, route, size, peer=None):
        """Makes a request and answers it with the head of a result. Returns the caller's end and the supervisor's."""
        caller, peer = self.call(route), peer or self.accept()
        peer.recv(FRAME.unpack(peer.recv(FRAME.size))[1])
        if route == "upload":
            peer.sendall(FRAME.pack(Interim.CONTINUE, 0))
            assert peer.recv(2) == b"hi"
        head = ResultHead(size_bytes=size, placed=True).to_json()
        peer.sendall(FRAME.pack(Interim.RESULT, len(head)) + head)
        return caller, peer

    def peak_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


@pytest.fixture
def worker(open_folder, request):
    """Its `idleSeconds` is the fixture's parameter."""
    path, token = open_folder / "supervisor.sock", secrets.token_urlsafe()
    user = "user = '1899999999'" if os.geteuid() == 0 else ""
    config = f"configVersion = 1\nsocket = '{path}'\n[worker]\nidleSeconds = {getattr(request, 'param', 60)}\n{user}"
    (open_folder / "config.toml").write_text(config)
    with (
        socket.create_server(str(path), family=socket.AF_UNIX) as listener,
        socket.create_server(("127.0.0.1", 0)) as front,
    ):
        path.chmod(0o666)
        listener.settimeout(60)
        argv = [sys.executable, "-P", "-m", "hw_worker", "serve", "--config", open_folder / "config.toml"]
        argv += ["--listen-fd"]
        options = {"pass_fds": [front.fileno()], "env": {"SANDBOX_WORKER_TOKEN": token}, "stderr": subprocess.PIPE}
        with subprocess.Popen([*argv, str(front.fileno())], **options) as process:
            started = Worker(process, front.getsockname()[1], token, listener)
            try:
                assert b"serving" in process.stderr.readline()
                with started.cleanup:
                    yield started
            finally:
                process.kill()
            assert process.stderr.read() == b""


def framed(route, result):
    return b"event: result\ndata: %b\n\n" % result if route == "events" else result


def send_blocks(peer, count):
    for _ in range(count):
        peer.sendall(BLOCK)


@ROUTES
def test_the_largest_result_arrives_unchanged_and_is_never_held_whole(worker, route):
    before = worker.peak_bytes()
    caller, peer = worker.begin(route, 117 * MIB)
    with ThreadPoolExecutor() as pool:
        pool.submit(send_blocks, peer, 117)
        response = caller.getresponse()
        is_unchanged = response.read() == framed(route, BLOCK * 117)
    assert is_unchanged
    assert response.headers["Content-Length"] == (None if route == "events" else str(117 * MIB))
    assert response.headers["Content-Type"] == (EVENT_STREAM if route == "events" else "application/json")
    assert worker.peak_bytes() - before < 16 * MIB


@ROUTES
@pytest.mark.parametrize("worker", [1], indirect=True)
def test_a_caller_who_does_not_read_is_cut_off_before_the_worker_has_taken_the_result(worker, route):
    before = worker.peak_bytes()
    caller, peer = worker.begin(route, 117 * MIB)
    with pytest.raises(ConnectionError):
        send_blocks(peer, 64)
    assert worker.peak_bytes() - before < 16 * MIB
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        caller.getresponse().read()


@ROUTES
@pytest.mark.parametrize("size", [100, MIB])
def test_a_result_that_ends_short_aborts_the_connection(worker, route, size):
    caller, peer = worker.begin(route, size)
    peer.sendall(BLOCK[: size - 1])
    peer.close()
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        caller.getresponse().read()


@pytest.mark.parametrize("worker", [1], indirect=True)
@pytest.mark.parametrize("size", [100, MIB])
def test_a_result_that_stalls_aborts_the_connection_and_its_rest_reaches_nobody(worker, size):
    caller, peer = worker.begin("plain", size)
    peer.sendall(BLOCK[: size - 1])
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        caller.getresponse().read()
    assert peer.recv(1) == b""


@pytest.mark.parametrize("worker", [1], indirect=True)
def test_an_upload_that_the_supervisor_stops_taking_is_a_503(worker):
    caller, peer = worker.call("upload", BLOCK), worker.accept()
    peer.sendall(FRAME.pack(Interim.CONTINUE, 0))
    caller.send(BLOCK[2:])
    response = caller.getresponse()
    assert (response.status, b"may be stuck" in response.read()) == (503, True)


def test_a_request_is_answered_in_the_middle_of_another_callers_transfer(worker):
    large, large_peer = worker.begin("plain", 2 * MIB)
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(lambda: large.getresponse().read())
        large_peer.sendall(BLOCK)
        small, small_peer = worker.begin("plain", 2)
        small_peer.sendall(b"{}")
        assert small.getresponse().read() == b"{}"
        large_peer.sendall(BLOCK)
        assert reading.result() == BLOCK * 2


def test_a_small_result_leaves_in_one_segment(worker):
    caller, peer = worker.begin("plain", 4096)
    peer.sendall(BLOCK[:4096])
    assert caller.getresponse().read() == BLOCK[:4096]
    info = caller.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
    assert struct.unpack_from("I", info, 152) == (1,)  # tcpi_data_segs_in


def test_one_connection_to_the_supervisor_carries_result_after_result(worker):
    peer = None
    for route, size in [("plain", 10), ("events", 10), ("plain", 1 << 16), ("plain", 70_000), ("events", 70_000)] * 2:
        caller, peer = worker.begin(route, size, peer)
        peer.sendall(BLOCK[:size])
        assert caller.getresponse().read() == framed(route, BLOCK[:size])


@ROUTES
def test_only_the_head_of_a_result_says_whether_it_is_placed(worker, route):
    caller, peer = worker.call(route), worker.accept()
    head = ResultHead(size_bytes=MIB // 8, placed=False).to_json()
    peer.sendall(FRAME.pack(Interim.RESULT, len(head)) + head + BLOCK[: MIB // 8])
    assert caller.getresponse().headers[UNPLACED_HEADER] == "1"
