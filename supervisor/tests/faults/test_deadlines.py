"""`timeoutMs` is kept, and the ending is timed, however late the supervisor is."""

import os
import secrets
import signal
import threading
import time

import pytest

TIMEOUT_SECONDS = 3
LIMITS = {"timeoutMs": TIMEOUT_SECONDS * 1000}


@pytest.fixture
def held_up(stopped):
    return lambda stack: stopped(stack.processes["supervisor"].pid)


@pytest.mark.parametrize(("version", "pool_size", "code"), [(1, 4, 0), (2, 0, 0), (2, 4, 3)])
def test_a_program_that_ends_late_is_a_timeout_and_does_nothing_late(
    own_stack, plain_run, paused_program, held_up, version, pool_size, code
):
    run = plain_run(stack := own_stack(poolSize=pool_size), version)
    source = f"import time; print('early'); time.sleep({TIMEOUT_SECONDS + 2}); "
    source += f"print('late'); open('late', 'w'); exit({code})"
    dispatch, answer, pid = paused_program(run, source, limits=LIMITS)
    with held_up(stack):
        os.kill(pid, signal.SIGUSR1)
        time.sleep(TIMEOUT_SECONDS + 3)
    result = run.verified(dispatch, answer.result())
    assert (result.status, result.exit_code, result.stdout, run.paths()) == ("timeout", None, "early\n", [])
    assert result.cleanup.complete


def test_a_program_and_its_children_die_while_the_supervisor_is_still_stopped(
    module_stack, plain_run, paused_program, held_up, eventually, processes_with
):
    run, mark = plain_run(module_stack, 2), f"60.{secrets.randbelow(10**9)}"
    source = f"""
import subprocess, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "{mark}"], start_new_session=True)
time.sleep(60)"""
    dispatch, answer, pid = paused_program(run, source, limits=LIMITS)
    with held_up(module_stack):
        os.kill(pid, signal.SIGUSR1)
        eventually(lambda: processes_with(mark), 10)
        eventually(lambda: not processes_with(mark) and not os.path.exists(f"/proc/{pid}"), 15)
    assert run.verified(dispatch, answer.result()).status == "timeout"


@pytest.mark.parametrize(("version", "code", "reason"), [(1, 0, None), (2, 0, None), (2, 3, "exit_nonzero")])
def test_a_program_that_ends_in_time_is_not_blamed_for_a_late_supervisor(
    module_stack, plain_run, paused_program, held_up, version, code, reason
):
    run = plain_run(module_stack, version)
    dispatch, answer, pid = paused_program(run, f"print('done'); open('made', 'w'); exit({code})", limits=LIMITS)
    with held_up(module_stack):
        os.kill(pid, signal.SIGUSR1)
        time.sleep(TIMEOUT_SECONDS + 0.5)
    result = run.verified(dispatch, answer.result())
    assert (result.reason, result.exit_code, result.stdout, run.paths()) == (reason, code, "done\n", ["made"])


def test_no_late_program_is_ok_beside_neighbours_that_print_a_lot(own_stack, plain_run, in_background):
    stack, is_over = own_stack(), threading.Event()
    run, neighbour = plain_run(stack, 1), plain_run(stack, 1)

    def print_a_lot():
        source = "import os; [os.write(fd, bytes(4 << 20)) for fd in (1, 2)]"
        for _ in range(20):
            if not is_over.is_set():
                neighbour.post(neighbour.program(source, limits={"stdioMaxBytes": 4 << 20}))

    def sleep_too_long():
        argv, limits = ["sleep", "0.55"], {"timeoutMs": 500}
        return {run.send(run.prepare("exec_argv", {"argv": argv}, limits=limits)).status for _ in range(5)}

    printing = [in_background(print_a_lot) for _ in range(3)]
    try:
        statuses = [each.result() for each in [in_background(sleep_too_long) for _ in range(4)]]
    finally:
        is_over.set()
        for each in printing:
            each.result()
    assert statuses == [{"timeout"}] * 4


@pytest.mark.parametrize(
    ("version", "start", "count", "is_named"),
    [
        (1, "os.fork() or time.sleep(60)", 30, True),
        (2, "os.fork() or time.sleep(60)", 30, True),
        (2, "threading.Thread(target=time.sleep, args=[60]).start()", 30, True),
        (2, "os.fork() or os._exit(0)", 30, True),
        (2, "os.fork() or time.sleep(60)", 2, False),
    ],
    ids=["processes-v1", "processes-v2", "threads", "zombies", "below-the-limit"],
)
def test_a_hang_at_the_process_limit_names_that_limit(module_stack, plain_run, version, start, count, is_named):
    source = f"""
import os, threading, time
try:
    for _ in range({count}): {start}
except (OSError, RuntimeError):
    print("refused")
time.sleep(60)"""
    result = plain_run(module_stack, version).python(source, limits=LIMITS | {"pidsMax": 10})
    assert (result.status, result.stdout) == ("timeout", "refused\n" * is_named)
    assert ("pidsMax" in result.message) == is_named, result.message
