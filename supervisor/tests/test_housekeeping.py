"""What hangs or is left behind: readiness, cleanups, helpers, and the cleanup flags of an interrupted dispatch."""

import contextlib
import fcntl
import json
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import Run
from hw_spec.config import SupervisorConfig
from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.policy import Policy
from hw_spec.verifier import verify
from hw_supervisor.daemon import checks
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.host import kernel, readiness
from hw_supervisor.operation.values import Request, Resources
from hw_supervisor.resources import helper, workspace
from hw_supervisor.resources.helper import HelperFailed
from hw_supervisor.scheduling import cleanups

FLAGS = ("processTreeReaped", "cgroupRemoved", "workspaceTornDown", "quotaReleased")


class Caller:
    def is_gone(self):
        return False


class Stuck:
    """A lease that is not released until it is told that it may be."""

    killed = False

    def __init__(self, hangs=False):
        self.may_go, self.was_tried, self._hangs = threading.Event(), threading.Event(), hangs

    def release(self):
        self.was_tried.set()
        if not self.may_go.wait(None if self._hangs else 0):
            raise OSError("it is stuck")


def config(root, **settings):
    return SupervisorConfig(mode="development", root=str(root), pool_size=0, **settings)


def submit(supervisor, op_id="p", argv=("true",)):
    """The verified result, in wire form."""
    sent = {"schemaVersion": 2, "orgId": "o", "runId": "r", "opId": op_id, "op": "exec_argv", "args": {"argv": [*argv]}}
    results = []
    supervisor.registry.submit(Request(*Dispatch.with_hash(json.dumps(sent).encode())), Caller(), results.append)
    result = json.loads(b"".join(results[0].pieces()))
    verify(result, sent, Policy(policy_version=1, mode="development", trusted_keys=[supervisor.parts.key.public]))
    return result


def interrupt(root):
    """Leaves the outcome of the dispatch `p` as a crash would."""
    (root / "stores/o/r/ops").mkdir(parents=True, exist_ok=True)
    (root / "stores/o/r/ops/p").write_bytes(b"")


def false_flags(result):
    assert (result["reason"], bool(result["cleanupRetry"])) == (
        "interrupted",
        not all(map(result["cleanup"].get, FLAGS)),
    )
    return [flag for flag in FLAGS if not result["cleanup"][flag]]


def test_a_fault_of_our_own_after_go_is_signed_once_and_leaves_nothing(open_folder, monkeypatch):
    with Supervisor(config(open_folder)) as supervisor:
        monkeypatch.setattr("hw_supervisor.operation.perform.collect", lambda *_: 1 / 0)
        result = submit(supervisor)
        assert (result["reason"], submit(supervisor)) == ("internal_error", result)
        assert (os.listdir(open_folder / "runs"), supervisor.parts.uids.leased) == ([], 0)


def test_a_host_whose_blocker_clears_is_not_ready_before_its_first_trial(open_folder, monkeypatch):
    monkeypatch.setattr("hw_supervisor.daemon.supervisor._CHORE_SECONDS", 3600)
    monkeypatch.setattr(checks.HostChecks, "trial", lambda *_: "it does not start")
    with monkeypatch.context() as blocked:
        blocked.setattr(checks, "primitives", lambda *_: 1 / 0)
        with Supervisor(config(open_folder)) as supervisor:
            assert "sandbox_launch_failed" not in supervisor.health().blockers
            blocked.undo()
            supervisor.checks.survey()
            assert (supervisor.health().ready, "sandbox_launch_failed" in supervisor.health().blockers) == (False, True)


def test_a_check_that_hangs_closes_the_host_until_it_returns(open_folder, monkeypatch, eventually):
    go_on, real = threading.Event(), checks.primitives
    with Supervisor(config(open_folder)) as supervisor:
        with monkeypatch.context() as patch:
            patch.setattr(checks, "primitives", lambda *arguments: go_on.wait() and real(*arguments))
            patch.setattr(readiness, "_STALE_SECONDS", 2)
            patch.setattr(readiness, "_REFRESH_SECONDS", 0)
            try:
                eventually(lambda: "host_check_stale" in supervisor.health().blockers)
                assert (supervisor.health().ready, submit(supervisor)["reason"]) == (False, "host_not_ready")
            finally:
                go_on.set()
        eventually(lambda: supervisor.health().ready)
        assert submit(supervisor)["status"] == "ok"


def test_a_cleanup_that_hangs_stops_no_check_and_becomes_a_blocker(open_folder, eventually):
    stuck = Stuck(hangs=True)
    with Supervisor(config(open_folder, cleanup_ttl_seconds=5)) as supervisor:
        try:
            supervisor.scheduler.retry_cleanup(None, Resources(quotas=stuck), "it is stuck")
            assert stuck.was_tried.wait(60)
            eventually(lambda: "cleanup_abandoned" in supervisor.health().blockers)
            assert not supervisor.health().ready
        finally:
            stuck.may_go.set()


@pytest.mark.parametrize(("field", "flag"), [("compute", "cgroupRemoved"), ("quotas", "quotaReleased")])
def test_each_flag_of_an_interrupted_dispatch_is_its_own_things(open_folder, eventually, field, flag):
    with Supervisor(config(open_folder)) as supervisor:
        interrupt(open_folder)
        others, own = Stuck(), Stuck()
        for key in (None, OperationKey("o", "r", "other")):
            supervisor.scheduler.retry_cleanup(key, Resources(**{field: others}), "it is stuck")
        assert false_flags(submit(supervisor)) == []
        supervisor.scheduler.retry_cleanup(OperationKey("o", "r", "p"), Resources(**{field: own}), "it is stuck")
        assert false_flags(submit(supervisor)) == [flag]
        own.may_go.set()
        eventually(lambda: false_flags(submit(supervisor)) == [])
        (open_folder / "runs/o/r/p").mkdir(parents=True)
        assert false_flags(submit(supervisor)) == ["workspaceTornDown"]


@pytest.mark.parametrize(
    ("slot", "may_be_its_own"), [("pool/0123", True), ("runs/o/r/p", True), ("runs/o/r/other", False)]
)
def test_a_slot_that_outlives_the_sweep_shows_if_it_may_be_its_own(
    open_folder, monkeypatch, eventually, slot, may_be_its_own
):
    """A slot moves out of the pool only after `go`, so one that is still there may be any operation's."""
    monkeypatch.setattr(cleanups, "_SWEEP_SECONDS", 0)
    (open_folder / "layout-version").write_text("1\n")
    (open_folder / slot).mkdir(parents=True)
    interrupt(open_folder)
    launcher = os.open(open_folder / slot, os.O_RDONLY)
    fcntl.flock(launcher, fcntl.LOCK_EX)  # as a launcher does whose sandbox has not ended
    with Supervisor(config(open_folder)) as supervisor:
        assert false_flags(submit(supervisor)) == ["processTreeReaped", "workspaceTornDown"] * may_be_its_own
        os.close(launcher)
        eventually(lambda: not supervisor.health().cleanups_pending)
        assert (false_flags(submit(supervisor)), (open_folder / slot).exists()) == ([], False)


@pytest.fixture
def slot(open_folder):
    with Supervisor(config(open_folder)) as supervisor:
        uid = supervisor.parts.uids.acquire()
        made = supervisor.parts.slots.acquire(uid)
        made.populate(open_folder, open_folder)
        made.hand_over()
        yield made
        supervisor.scheduler.cleanups.discard(Resources(uid, made))


def test_a_helper_is_ended_at_its_deadline_and_when_it_falls_silent(slot, monkeypatch, processes_with):
    sleep = ["/usr/bin/sleep", f"600.{os.getpid()}"]
    with pytest.raises(HelperFailed, match="passed its deadline"), slot.workspace.helper.run(sleep, seconds=1) as out:
        out.read()
    monkeypatch.setattr(helper, "HELPER_SECONDS", 0.2)
    with pytest.raises(HelperFailed, match="silent"), slot.workspace.helper.run(sleep, seconds=600) as out:
        out.read()
    assert processes_with(sleep[1]) == []


@pytest.mark.parametrize(
    ("name", "size", "reason"), [("f", 1 << 30, "workspace_output_limit"), ("{1..50}", 0, "workspace_too_many_files")]
)
def test_an_export_is_counted_again_although_the_helper_lets_it_pass(open_folder, monkeypatch, name, size, reason):
    def lenient(self, action, tree, caps):
        return [str(self.program), action, tree, str(1 << 40), "1000", "64"]

    monkeypatch.setattr(workspace.Workspace, "_argv", lenient)
    monkeypatch.setattr(workspace.Workspace, "measure", lambda *_: 0)
    with Supervisor(config(open_folder)) as supervisor:
        catalog = supervisor.parts.current.catalog
        few = catalog.manifest.workspace.model_copy(update={"max_entries": 10})
        catalog.manifest = catalog.manifest.model_copy(update={"workspace": few})
        result = submit(supervisor, argv=["make", "SHELL=/bin/bash", "--eval", f"all: ; truncate -s {size} {name}"])
    assert (result["reason"], result["exitCode"], result["outputs"]) == (reason, 0, [])


def test_a_launcher_that_is_stopped_cannot_make_a_late_program_ok(own_stack, eventually, stopped, processes_with):
    """It wakes to find the program ended, and cannot tell when. The supervisor is stopped too, and cannot either."""
    stack = own_stack()
    mark = f"2.{os.getpid():07}"
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stops:
        running = pool.submit(Run(stack.connect(), "o").exec, ["sleep", mark], limits={"timeoutMs": 1900})
        (launcher,) = eventually(lambda: processes_with(mark))
        for _ in ("shell", "bwrap", "launcher"):
            with open(f"/proc/{launcher}/stat") as file:
                launcher = int(file.read().rpartition(")")[2].split()[1])
        for pid in (stack.processes["supervisor"].pid, launcher):
            stops.enter_context(stopped(pid))
        eventually(lambda: not processes_with(mark))
    assert (running.result().status, running.result().exit_code) == ("timeout", None)


def test_development_signs_the_process_limit_that_the_kernel_shows(own_stack):
    stack = own_stack(poolSize=0)
    run = Run(stack.connect(), "o")
    show = ["python3", "-c", "import resource; print(resource.getrlimit(resource.RLIMIT_NPROC)[1])"]
    result = run.exec(show, limits={"pidsMax": 1000})
    assert (result.stdout, result.limits.pids_max) == ("999\n", 1000)
    if os.geteuid() == 0:  # an ordinary user may have that many processes already
        resource.prlimit(stack.processes["supervisor"].pid, resource.RLIMIT_NPROC, (500, 500))
        result = run.exec(show, limits={"pidsMax": 1000})
        assert (result.stdout, result.limits.pids_max) == ("500\n", 501)


@pytest.mark.parametrize(
    ("pattern", "hard_limit", "is_reachable"),
    [("core", 0, False), ("|/bin/handler", -1, False), ("|/bin/handler", 0, True), ("@/run/handler", -1, True)],
)
def test_a_core_handler_that_a_limit_of_1_does_not_stop_is_a_blocker(
    tmp_path, monkeypatch, pattern, hard_limit, is_reachable
):
    (tmp_path / "kernel").mkdir()
    (tmp_path / "kernel/core_pattern").write_text(pattern + "\n")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (0, hard_limit))
    assert [f.name for f in kernel.check(tmp_path) if f.problem] == ["core_handler_reachable"] * is_reachable
