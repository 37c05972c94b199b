"""Code that shares a process with a driver, and so can write on that driver's channel."""

import json

import pytest

from hw_supervisor.linux.spool import Spool
from hw_supervisor.sandbox.channel import Channel, ChannelBroken
from hw_supervisor.sandbox.streams import Capture, Keeping

CHANNEL = """import os, time
fd = next(int(n) for n in os.listdir('/proc/self/fd') if 'socket' in os.path.realpath(f'/proc/self/fd/{n}'))
"""


def test_a_cell_can_forge_its_own_answer_and_no_signed_field(session):
    claim = json.dumps({"status": "ok", "callNumber": 99, "mode": "production", "results": "none"})
    call = session.python(CHANNEL + f"os.write(fd, b'1' + {claim!r}.encode() + b'\\n'); os._exit(0)")
    assert (call.status, call.call_number, call.mode, call.results) == ("error", 2, "development", [])


@pytest.mark.parametrize("answer", [rb"0\xff\x00", rb"0[1e999]", b"0' + b'[' * 10**6 + b'"])
def test_a_malformed_answer_reads_as_none(session, answer):
    call = session.python(CHANNEL + f"os.write(fd, b'{answer.decode()}\\n'); time.sleep(50)")
    assert (call.results, call.error, call.payload) == ([], None, None)


def test_an_answer_that_never_ends_hangs_nothing(session, run):
    call = session.python(CHANNEL + "for _ in range(5000): os.write(fd, b'0'); time.sleep(0.01)", timeout_ms=500)
    assert (call.status, run.exec(["true"]).status, session.exec(["true"]).status) == ("timeout", "ok", "ok")


@pytest.mark.parametrize("fd", ["1", "2", "fd"])
def test_a_flood_costs_only_its_call(own_stack, text, fd):
    stack = own_stack({"stdioFloodBytes = 268_435_456": "stdioFloodBytes = 8_388_608"})
    with stack.connect().run("acme").session() as s:
        call = s.python(CHANNEL + f"for _ in range(5000): os.write({fd}, b'0' * 10**6)")
        assert (call.reason, len(call.to_json()) < 6 << 20, text(s.python("fd > 2"))) == ("stdio_flood", True, "True")


def test_no_program_can_stop_or_borrow_from_the_shell(session):
    code = """import os, signal
for number in (signal.SIGSTOP, signal.SIGKILL, signal.SIGCHLD):
    try: os.kill(1, number)
    except PermissionError: pass
[name for name in ('fd/0', 'fd/1', 'fd/3', 'mem') if os.access('/proc/1/' + name, os.W_OK)]"""
    assert session.python(code).results == [{"text/plain": "[]"}]


def frame(letter, body, length=None):
    return letter + (len(body) if length is None else length).to_bytes(4, "little") + body


@pytest.mark.parametrize(
    "said",
    [
        frame(b"X", b""),
        frame(b"O", b"", 1 << 31),
        frame(b"R", b" " * 2000 + b"{}"),
        frame(b"R", b'{"status": "ok"}'),
        frame(b"R", b"{}") + frame(b"R", b"{}"),
        frame(b"O", b"cut", 9),
    ],
)
def test_the_supervisor_takes_nothing_from_a_shell_that_breaks_the_format(tmp_path, said):
    (tmp_path / "said").write_bytes(said)
    captures = {b"O": Capture(-1, Keeping(Spool(tmp_path), 100))}
    with (tmp_path / "said").open("rb") as answers:
        channel = Channel(-1, answers.fileno())
        with pytest.raises(ChannelBroken):
            channel.receive(captures, 0) or channel.receive(captures, 0)
