"""`exec` and `start` in a session."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import CallFailed, InputError
from hw_spec.calls import PROCESSES_MAX
from hw_spec.limits import KIB


def test_exec_has_the_outcomes_of_an_operation(session):
    call = session.exec(["cat"], stdin=(content := bytes(range(256)) * 800))
    assert (call.status, call.exit_code, call.stdout_bytes, call.running) == ("ok", 0, content, False)
    assert (session.exec(["false"]).reason, session.exec(["false"]).exit_code) == ("exit_nonzero", 1)
    assert session.exec(["python3", "-c", "import os; os.kill(os.getpid(), 15)"]).signal == signal.SIGTERM
    assert session.exec(["pwd"], cwd="/workspace/tmp").stdout == "/workspace/tmp\n"
    assert session.exec(["pwd"], cwd="/workspace/tmp/none").reason == "cwd_not_found"
    assert session.exec(["pwd"], cwd="/etc").reason == "invalid_args"
    assert session.exec(["printenv", "CI"], env={"CI": "1"}).stdout == "1\n"
    assert session.exec(["true"], env={"LD_PRELOAD": "x"}).reason == "env_not_allowed"
    assert session.exec(["true"], timeout_ms=900_001).reason == "limit_above_ceiling"
    assert "proxy-only" in session.exec(["curl", "-sS", "http://site.test/"]).message


def test_every_way_to_launch_obeys_the_allowlist(run, tmp_path):
    with run.session(executable_allowlist=["true"]) as s:
        assert s.exec(["true"]).status == "ok"
        calls = [s.exec(["ls"]), s.exec(["./a.out"]), s.python("1"), s.browse({"type": "outline"})]
        for attempt in (lambda: s.start(["ls"]), lambda: s.export(tmp_path / "a.tar")):
            with pytest.raises(CallFailed) as failure:
                attempt()
            calls.append(failure.value.result)
        assert {(call.status, call.reason) for call in calls} == {("denied", "executable_not_allowed")}
        with pytest.raises(InputError, match="no raw shell"):
            s.exec(["sh", "-c", "ls"])


def test_a_timeout_ends_the_program_and_its_group_and_not_the_session(session, mark, processes_with, eventually):
    call = session.exec(["make", "--eval", f"all: ; @echo begun; sleep {mark} & sleep {mark}"], timeout_ms=1500)
    assert (call.status, call.stdout, call.exit_code, call.signal) == ("timeout", "begun\n", None, None)
    eventually(lambda: not processes_with(mark))
    assert session.exec(["true"]).status == "ok"


def test_a_late_program_is_never_ok_though_the_supervisor_was_stopped(own_stack, stopped, eventually, processes_with):
    stack = own_stack()
    with stack.connect().run("acme").session() as s, ThreadPoolExecutor(1) as pool:
        late = pool.submit(s.exec, ["sleep", "3.0123"], timeout_ms=2500)
        eventually(lambda: processes_with("3.0123") or late.done())
        with stopped(stack.processes["supervisor"].pid):
            eventually(lambda: not processes_with("3.0123"))
        assert late.result().status == "timeout"


def test_a_started_program_takes_input_and_gives_output_since_last_asked(session, eventually):
    cat = session.start(["cat"])
    for line in ("one\n", "two\n"):
        cat.write(line)
        assert eventually(lambda: cat.output().stdout) == line
    quiet = cat.output()
    assert (quiet.status, quiet.stdout, quiet.running) == ("ok", "", True)
    cat.write("last", close=True)
    end = cat.wait()
    assert (end.status, end.stdout, end.exit_code, end.running) == ("ok", "last", 0, False)
    assert (cat.wait().exit_code, cat.output().stdout) == (0, "")
    with pytest.raises(CallFailed, match="stdin_closed"):
        cat.write("more")


def test_wait_leaves_it_running_and_a_signal_ends_it(session, mark, processes_with):
    sleeper = session.start(["sleep", mark])
    call = sleeper.wait(timeout_ms=50)
    assert (call.status, call.running, len(processes_with(mark))) == ("timeout", True, 1)
    denied = sleeper.wait(timeout_ms=900_001)
    assert (denied.status, denied.running) == ("denied", True)
    with pytest.raises(CallFailed, match="timeout") as failure:
        sleeper.write(b"x" * 200 * KIB, timeout_ms=50)
    assert 0 < failure.value.result.stdin_bytes < 200 * KIB
    sleeper.signal(signal.SIGINT)
    assert (sleeper.wait().signal, sleeper.output().reason) == (signal.SIGINT, "signaled")


def test_a_program_that_cannot_start_says_so(session):
    with pytest.raises(CallFailed, match="cwd_not_found"):
        session.start(["true"], cwd="/workspace/tmp/none")


def test_unasked_output_is_bounded_and_never_blocks_the_program(session, eventually):
    loud = session.start(["python3", "-c", "print('x' * 20_000_000, 'end'); open('done', 'w')"])
    eventually(session.list)
    call = loud.wait()
    assert (len(call.stdout), call.stdout[-4:], call.stdout_truncated, call.status) == (256 * KIB, "end\n", True, "ok")


def test_started_programs_are_limited_until_they_are_waited_for(session):
    started = [session.start(["true"]) for _ in range(PROCESSES_MAX)]
    with pytest.raises(CallFailed, match="limit_above_ceiling"):
        session.start(["true"])
    started[3].wait()
    assert session.start(["echo", "new"]).wait().stdout == "new\n"
    assert (started[3].output().reason, started[4].wait().status) == ("invalid_args", "ok")


def test_a_server_is_reached_only_from_its_own_session(run, session):
    with socket.create_server(
        ("127.0.0.1", 0)
    ) as ours:  # were the loopback shared, the server could not have this port
        port = str(ours.getsockname()[1])
        session.write("index.html", "served")
        session.start(["python3", "-m", "http.server", port, "--bind", "127.0.0.1"])
        url = f"http://127.0.0.1:{port}/"
        assert (
            session.exec(["curl", "-s", "--retry", "20", "--retry-delay", "1", "--retry-connrefused", url]).stdout
            == "served"
        )
        with run.session() as other:
            assert other.exec(["curl", "-s", url]).exit_code == 7
