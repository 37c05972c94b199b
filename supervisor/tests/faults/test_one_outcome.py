"""A dispatch has one outcome, also when the supervisor is short of what it needs to run or to record it."""

import contextlib
import itertools
import os
import resource
from concurrent.futures import wait

import pytest

from hw_client.stack import DevelopmentStack


def witnessed(run, seconds=0):
    """A dispatch that leaves a file with a new name each time that it runs."""
    name = os.urandom(6).hex()
    recipe = f"all: ; @touch {name}.$$(date +%N); sleep {seconds}"
    return run.prepare("exec_argv", {"argv": ["make", "--eval", recipe]}, opId=name)


def assert_one_outcome(run, sent, eventually):
    """`sent` has each dispatch with its first answer. The supervisor is no longer short of anything."""
    changed, reasons = {}, {}
    for dispatch, first in sent:
        again = run.post(dispatch)
        reasons[dispatch["opId"]] = run.verified(dispatch, again).reason
        if run.is_final(dispatch, first) and again != first:
            changed[dispatch["opId"]] = run.verified(dispatch, first).reason, reasons[dispatch["opId"]]
    assert changed == {}
    # A trial sandbox that began during a shortage can fail after it, and close the host until the next trial.
    eventually(lambda: run.do("artifact_list").reason != "host_not_ready")
    ran = [path.partition(".")[0] for path in run.paths()]
    assert len(ran) == len(set(ran))
    assert {name for name, reason in reasons.items() if reason is None} <= set(ran)


@contextlib.contextmanager
def limited(stack, kind, soft):
    pid = stack.processes["supervisor"].pid
    before = resource.prlimit(pid, kind)
    resource.prlimit(pid, kind, (soft, before[1]))
    try:
        yield
    finally:
        resource.prlimit(pid, kind, before)


def limit_that_leaves(stack, spare):
    """The value of RLIMIT_NOFILE under which the supervisor can open `spare` more descriptors."""
    used = set(map(int, os.listdir(f"/proc/{stack.processes['supervisor'].pid}/fd")))
    return next(itertools.islice((fd for fd in itertools.count() if fd not in used), spare, None))


@pytest.fixture
def ready(eventually):
    def wait_for(stack):
        with stack.connect() as client:
            eventually(lambda: client.health().ready)

    return wait_for


class FewDescriptors(DevelopmentStack):
    def command(self, daemon):
        return ["prlimit", "--nofile=1024:1024"] * (daemon == "supervisor") + super().command(daemon)


def test_200_dispatches_at_once_under_1024_descriptors(own_stack, plain_run, in_background, ready, eventually):
    run = plain_run(stack := own_stack(kind=FewDescriptors, memoryCapacityBytes=1 << 40), 1)
    assert run.paths() == []
    dispatches = [witnessed(run, seconds=3) for _ in range(200)]
    answers = [each.result() for each in [in_background(run.post, dispatch) for dispatch in dispatches]]
    ready(stack)
    # Those that did not run now do, a few at a time.
    for start in range(0, len(dispatches), 40):
        wait([in_background(run.post, dispatch) for dispatch in dispatches[start : start + 40]])
    assert_one_outcome(run, zip(dispatches, answers, strict=True), eventually)


@pytest.mark.parametrize(("version", "pool_size"), [(1, 4), (2, 0)])
def test_descriptors_that_run_out_at_any_step(
    own_stack, plain_run, in_background, ready, eventually, version, pool_size
):
    run, sent = plain_run(stack := own_stack(poolSize=pool_size), version), []
    assert run.paths() == []
    for spare in range(32):
        ready(stack)
        with limited(stack, resource.RLIMIT_NOFILE, limit_that_leaves(stack, spare)):
            answer = in_background(run.post, dispatch := witnessed(run))
            wait([answer], timeout=2)  # it may wait for a descriptor
        sent.append((dispatch, answer.result()))
    ready(stack)
    assert_one_outcome(run, sent, eventually)
    assert any(b'"status":"ok"' not in body for _, (_, body) in sent), "no limit was felt"


@pytest.mark.parametrize("most_bytes", [0, 2000], ids=["nothing", "no-result"])
def test_a_dispatch_that_cannot_be_recorded_has_one_outcome_all_the_same(
    own_stack, plain_run, ready, eventually, version, most_bytes
):
    """RLIMIT_FSIZE makes the supervisor's writes fail on a disk that has room."""
    run = plain_run(stack := own_stack(), version)
    assert run.paths() == []
    denied = run.prepare("exec_argv", {"argv": ["dd"]})
    with limited(stack, resource.RLIMIT_FSIZE, most_bytes):
        sent = [(dispatch, run.post(dispatch)) for dispatch in (witnessed(run), denied)]
    ready(stack)
    assert_one_outcome(run, sent, eventually)
    # With no claim there is no final result. With a claim alone, the result waits in memory for the disk.
    assert [run.is_final(*each) for each in sent] == [most_bytes > 0] * 2
    for dispatch, (_, body) in sent if most_bytes else ():
        eventually(lambda: body in (run.folder / "ops" / dispatch["opId"]).read_bytes())  # noqa: B023
