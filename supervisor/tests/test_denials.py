"""Refused system calls: how they are counted, and where they are reported."""

import json
import os
import signal
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyseccomp
import pytest

from hw_client import Client
from hw_client.run import Run
from hw_spec.service import METRICS_ROUTE
from hw_supervisor import linux

NUMBERS = {
    name: pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)
    for name in ("mount", "ptrace", "bpf", "io_uring_setup", "seccomp", "clone3")
}
#: With these arguments, each call would do nothing even if it were let through.
PRELUDE = f"""
import ctypes, errno, os, sys, threading
libc = ctypes.CDLL(None, use_errno=True)
def attempt(name, *arguments):
    libc.syscall({NUMBERS}[name], *map(ctypes.c_long, (*arguments, -1, 0, 0, 0, 0, 0)[:6]))
    return errno.errorcode[ctypes.get_errno()]
"""


def counts(result):
    return [(each.syscall, each.count) for each in result.denials]


def test_a_success_signs_what_it_was_refused_with_routine_calls_last(python):
    names = ["io_uring_setup", "mount", "ptrace", "mount", "bpf", "clone3"]
    result = python(PRELUDE + f"print(*map(attempt, {names}))")
    assert (result.status, result.stdout) == ("ok", "EPERM EPERM EPERM EPERM EPERM ENOSYS\n")
    assert counts(result) == [("bpf", 1), ("mount", 2), ("ptrace", 1), ("io_uring_setup", 1)]
    assert python("pass").denials == []


def test_the_calls_of_children_and_threads_count_and_a_flood_hides_nothing(python):
    flood = """
child = os.fork()
threads = [threading.Thread(target=lambda: [attempt("io_uring_setup") for _ in range(500)]) for _ in range(3)]
for step in (threading.Thread.start, threading.Thread.join):
    list(map(step, threads))
os.wait() if child else attempt("ptrace")
"""
    assert counts(python(PRELUDE + flood)) == [("ptrace", 1), ("io_uring_setup", 3000)]


def test_a_failure_names_the_refused_calls_but_for_the_routine_ones(python):
    failed = python(PRELUDE + "attempt('ptrace'), attempt('io_uring_setup'), attempt('bpf'); sys.exit(1)")
    assert "refused bpf, ptrace," in failed.message
    assert "io_uring" not in failed.message
    assert "refused" not in python(PRELUDE + "attempt('io_uring_setup'); sys.exit(1)").message


def test_an_operation_that_runs_out_of_time_keeps_its_counts(run):
    source = PRELUDE + "attempt('mount'); print(flush=True); threading.Event().wait()"
    for timeout_ms in (500, 3000, 20_000):  # a slow host takes longer to start Python
        if (result := run.exec(["python3", "-c", source], limits={"timeoutMs": timeout_ms})).stdout:
            break
    assert (result.status, counts(result), "refused mount" in result.message) == ("timeout", [("mount", 1)], True)


def test_a_dispatch_that_never_ran_was_refused_nothing(run):
    result = run.exec(["true"], runtime="no-such-runtime")
    assert (result.status, result.denials) == ("denied", [])


def test_version_1_has_the_message_and_no_new_field(python):
    result = python(PRELUDE + "attempt('mount'); sys.exit(1)", schemaVersion=1)
    assert "refused mount" in result.message
    assert not {"denials", "finishedAt", "sequence"} & set(result.to_wire())


def test_a_session_names_the_refusals_of_each_failed_call_and_signs_them_all_at_its_end(stack):
    with stack.connect().run("acme") as run:
        with run.session() as session:
            session.python(PRELUDE + "attempt('mount')")
            assert "refused ptrace, which" in session.python("attempt('ptrace'); 1 / 0").message
            assert "refused" not in session.python("1 / 0").message
        assert counts(session.result) == [("mount", 1), ("ptrace", 1)]


def counter_of(pid):
    while (name := Path(f"/proc/{pid}/comm").read_text()) != "launcher\n":
        assert pid > 1, name
        pid = int(linux.read_table(f"/proc/{pid}/status")["PPid"][0])
    children = map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return next(child for child in children if Path(f"/proc/{child}/comm").read_text() == "denial-counter\n")


@pytest.fixture
def waiting(stack, eventually, processes_with):
    """Starts a program that goes on with `source` once the test has ended its child. Gives the pids of both."""
    with ThreadPoolExecutor() as pool:

        def start(source):
            mark = f"60.{os.getpid()}"
            wait = f"import subprocess; subprocess.run(['sleep', '{mark}'])\n"
            running = pool.submit(Run(stack.connect(), "o").exec, ["python3", "-c", PRELUDE + wait + source])
            (child,) = eventually(lambda: processes_with(mark))
            return running, child, counter_of(child)

        yield start


def test_without_its_counter_the_wall_holds_and_the_operation_is_not_ok(waiting, eventually):
    running, child, counter = waiting("print(attempt('mount'), attempt('seccomp', 1, 8, 0))")
    os.kill(counter, signal.SIGKILL)
    eventually(lambda: not Path(f"/proc/{counter}").exists())
    os.kill(child, signal.SIGKILL)
    result = running.result()
    assert (result.stdout, result.reason) == ("ENOSYS EPERM\n", "sandbox_died")


def test_the_counter_has_no_privilege_and_holds_only_its_listener(waiting):
    running, child, counter = waiting("")
    ours, theirs = (linux.read_table(f"/proc/{pid}/status") for pid in (counter, child))
    held = [os.readlink(path) for path in Path(f"/proc/{counter}/fd").iterdir()] if os.geteuid() == 0 else None
    os.kill(child, signal.SIGKILL)
    assert running.result().status == "ok"
    assert (ours["Uid"], int(ours["CapPrm"][0], 16), len(ours["NSpid"])) == (theirs["Uid"], 0, len(theirs["NSpid"]) - 1)
    assert held in (None, ["anon_inode:seccomp notify"])


def test_refusals_reach_the_metrics_the_log_and_the_ledger(own_stack, command, tmp_path, eventually):
    stack, ledger = own_stack(poolSize=0), tmp_path / "ledger"
    stack.connect()
    with Client.for_development(stack.url, stack.token, ledger=str(ledger)) as client:
        result = Run(client, "o").exec(
            ["python3", "-c", PRELUDE + "attempt('mount'), attempt('mount'), attempt('bpf')"]
        )
    eventually(lambda: "bpf,mount" in stack.log.read_text())
    request = urllib.request.Request(stack.url + METRICS_ROUTE, headers={"Authorization": f"Bearer {stack.token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        metrics = answer.read().decode()
    assert 'hw_denials_total{syscall="mount"} 2.0' in metrics
    assert 'hw_denials_total{syscall="ptrace"} 0.0' in metrics
    assert command("hw-sandbox", "ledger", "list", "--ledger", ledger).stdout.split()[-1] == b"bpf:1,mount:2"
    shown = json.loads(command("hw-sandbox", "ledger", "show", "1", "--ledger", ledger).stdout)
    signed = ("denials", "finishedAt", "sequence")
    assert [shown[name] for name in signed] == [result.to_wire()[name] for name in signed]
