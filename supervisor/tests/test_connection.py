"""The worker reuses its connections, so no part of one answer may be taken for the next."""

import socket

import pytest

from hw_spec.service import Interim, Verb
from hw_supervisor.daemon.connection import Connection
from hw_supervisor.operation.values import SignedResult


@pytest.fixture
def ends():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        yield Connection(ours), Connection(theirs)


@pytest.mark.parametrize("last", [200, 503, Interim.CONTENT, Interim.RESULT])
def test_a_request_gets_one_answer_and_the_next_request_gets_its_own(ends, last):
    supervisor, worker = ends
    supervisor.send_output("stdout", b"live")
    supervisor.send(last, b"first")
    with pytest.raises(ConnectionAbortedError):
        supervisor.send(503, b"second")
    worker.send(Verb.HEALTH, b"")
    supervisor.receive()
    supervisor.send(200, b"next")
    assert [worker.receive() for _ in range(3)] == [(Interim.STDOUT, b"live"), (last, b"first"), (200, b"next")]


def test_a_result_that_is_shorter_than_its_head_says_ends_the_connection(ends):
    supervisor, _ = ends
    with pytest.raises(ConnectionAbortedError):
        supervisor.send_result(SignedResult(100, lambda: iter([b"{}"])))
