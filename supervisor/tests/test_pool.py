"""Sandboxes that wait at the gate."""

import contextlib
import copy
import json
import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

from hw_client import Run
from hw_spec.config import SupervisorConfig
from hw_supervisor import linux
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.perform import perform
from hw_supervisor.operation.receive import receive
from hw_supervisor.runtimes.catalog import Catalog


def waiting(stack):
    """The pids of this stack's sandboxes that have never been released."""

    def children(pid):
        with contextlib.suppress(OSError):
            lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
            return [int(word) for word in " ".join(lists).split()]
        return []

    def is_init(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text() == "sandbox-init\n"

    pids = [stack.processes["supervisor"].pid]
    for _ in ("launcher", "bwrap", "sandbox-init"):
        pids = [child for pid in pids for child in children(pid)]
    return set(filter(is_init, pids))


def takes_one(supervisor, shape=("toolbox", 1 << 30, 1)):
    """Whether a sandbox of this shape was waiting. It is thrown away."""
    catalog, bwrap = supervisor.parts.current.catalog, supervisor.parts.readiness.survey.bwrap
    if box := supervisor.scheduler.pool.take(catalog, catalog.profile(*shape), bwrap):
        supervisor.scheduler.cleanups.discard(box.resources)
    return box is not None


@pytest.fixture
def filled(metrics, eventually):
    def wait(stack, count):
        eventually(lambda: metrics(stack)["hw_pool_waiting"] == len(waiting(stack)) == count)
        return waiting(stack)

    return wait


def test_a_waiting_sandbox_is_used_once_and_gives_the_evidence_of_a_cold_one(own_stack, filled, metrics, hold):
    stack, cold = own_stack(poolSize=1), own_stack(poolSize=0)
    run = Run(stack.connect(), "o")
    (pid,) = filled(stack, 1)
    assert os.listdir(stack.root / "runs") == []
    running = hold(run).started()
    assert linux.read_table(f"/proc/{pid}/status")["Name"] == ["capability-shel"]
    assert filled(stack, 1) != {pid}
    running.release()
    assert not os.path.exists(f"/proc/{pid}")

    pooled, launched = (Run(each.connect(), "o").exec(["find", "/workspace", "/tmp"]) for each in (stack, cold))
    own = {"run_id", "op_id", "dispatch_hash", "store_id", "host_uid", "usage", "duration_ms", "receipt"}
    own |= {"finished_at", "sequence"}
    assert pooled.model_dump(exclude=own) == launched.model_dump(exclude=own)
    assert (metrics(stack)["hw_pool_claims_total", "miss"], waiting(cold)) == (0, set())


def test_it_shows_its_runs_files_and_the_next_shows_none_of_them(own_stack, filled, metrics, eventually):
    stack = own_stack(poolSize=2)
    run = Run(stack.connect(), "o")
    filled(stack, 2)
    run.exec(["python3", "-c", "import os; os.makedirs('d/empty'); open('d/f', 'w').write('x'); open('/tmp/t', 'w')"])
    filled(stack, 2)
    find = ["find", "/workspace/input", "/tmp", "-mindepth", "1", "-printf", "%P\\n"]
    assert sorted(run.exec(find).stdout.split()) == ["d", "d/empty", "d/f"]
    filled(stack, 2)
    assert Run(run.client, "other").exec(find).stdout == ""
    eventually(lambda: metrics(stack)["hw_pool_claims_total", "hit"] == 3)


def test_an_org_that_runs_something_leaves_the_last_one_to_others(open_folder, eventually):
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=2)) as supervisor:
        scheduler = supervisor.scheduler
        eventually(lambda: scheduler.pool.waiting == 2)
        scheduler.pool._shortest = lambda wanted: None  # so that it is not refilled
        scheduler.capacity.enter("busy", 0, 0, Control())

        def hits_after(org, op_id):
            fields = {"schemaVersion": 2, "orgId": org, "runId": "r", "opId": op_id, "op": "exec_argv"}
            request = receive(json.dumps(fields | {"args": {"argv": ["true"]}}).encode())
            request.control.callers.append(SimpleNamespace(is_gone=lambda: False))
            assert perform(supervisor.parts, scheduler, request).reason is None
            return scheduler.pool.takes["hit"]

        assert [hits_after("busy", "first"), hits_after("busy", "second"), hits_after("quiet", "third")] == [1, 1, 2]


def test_other_limits_get_a_sandbox_of_their_own_shape(own_stack, filled, metrics, eventually):
    stack = own_stack(poolSize=1)
    run, small = Run(stack.connect(), "o"), {"workspaceMaxBytes": 1 << 20}
    before = filled(stack, 1)
    for _ in ("seen", "used again"):
        assert run.exec(["true"], limits=small).limits.workspace_max_bytes == 1 << 20
    assert before < filled(stack, 2)
    assert run.exec(["true"], limits=small).limits.workspace_max_bytes == 1 << 20
    eventually(lambda: [metrics(stack)["hw_pool_claims_total", outcome] for outcome in ("hit", "miss")] == [1, 2])


def test_a_new_manifest_or_bwrap_throws_them_away(own_stack, open_folder, filled, eventually):
    bwrap = shutil.copy(shutil.which("bwrap"), open_folder)
    stack = own_stack(append="\n", poolSize=2, bwrapPath=bwrap)
    stack.connect()

    def replace_bwrap():
        os.rename(shutil.copy(bwrap, f"{bwrap}.new"), bwrap)

    for change in (stack.reload, replace_bwrap):
        before = filled(stack, 2)
        change()
        eventually(lambda: not before & waiting(stack), seconds=30)  # noqa: B023
    filled(stack, 2)
    assert Run(stack.connect(), "o").exec(["true"]).status == "ok"
    eventually(lambda: len(os.listdir(stack.root / "pool")) == 2)


def test_one_of_the_old_manifest_is_not_claimed_before_it_is_thrown_away(open_folder, eventually):
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=1)) as supervisor:
        pool, parts = supervisor.scheduler.pool, supervisor.parts
        eventually(lambda: pool.waiting)
        catalog, bwrap = parts.current.catalog, parts.readiness.survey.bwrap
        assert pool.take(Catalog(catalog.checked, parts.root.runtime), catalog.default_profile, bwrap) is None
        assert pool.take(catalog, catalog.default_profile, copy.copy(bwrap)) is None
        assert takes_one(supervisor)


def test_one_that_died_while_it_waited_is_not_used(own_stack, filled, eventually):
    stack = own_stack(poolSize=2)
    run = Run(stack.connect(), "o")
    for pid in (dead := filled(stack, 2)):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in dead))
    assert run.exec(["echo", "ran"]).stdout == "ran\n"


def test_they_end_with_a_killed_supervisor_and_their_slots_are_swept(own_stack, filled, eventually):
    stack = own_stack(poolSize=2)
    stack.connect()
    pids, slots = filled(stack, 2), set(os.listdir(stack.root / "pool"))
    with stack.processes["supervisor"] as supervisor:
        supervisor.kill()
    eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in pids))
    stack.start("supervisor")
    stack.connect()
    assert not slots & set(os.listdir(stack.root / "pool"))


def test_cycling_through_kinds_does_not_push_out_those_in_use(open_folder, eventually, monkeypatch):
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=1)) as supervisor:
        pool = supervisor.scheduler.pool
        kinds = [("python", size << 20) for size in range(1, 8)]

        def has_one(kind):
            return takes_one(supervisor, kind)

        monkeypatch.setattr("hw_supervisor.scheduling.pool._SHAPE_BUSY_SECONDS", 600)
        assert not any(map(has_one, kinds * 2))
        eventually(lambda: pool.waiting == 6)
        assert list(map(has_one, kinds)) == [True] * 5 + [False] * 2
        monkeypatch.setattr("hw_supervisor.scheduling.pool._SHAPE_BUSY_SECONDS", 0)
        eventually(lambda: has_one(kinds[-1]))


def test_an_old_one_is_replaced(open_folder, eventually, monkeypatch):
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=1)) as supervisor:
        eventually(lambda: supervisor.scheduler.pool.waiting)
        (first,) = (open_folder / "pool").iterdir()
        monkeypatch.setattr("hw_supervisor.scheduling.pool.AGE_MAX_SECONDS", 0.5)
        eventually(lambda: not first.exists(), seconds=30)


def test_a_runtime_that_does_not_start_costs_the_others_nothing(own_stack, open_folder, filled, eventually):
    (gone := open_folder / "gone").mkdir()
    stack = own_stack(append=f'[runtimes.broken]\nbinds = ["/usr", "{gone}"]\nprograms = ["true"]\n', poolSize=2)
    run = Run(stack.connect(), "o")
    before = filled(stack, 2)
    gone.rmdir()
    assert [run.exec(["true"], runtime="broken").reason for _ in range(2)] == ["launch_failed"] * 2
    eventually(lambda: "for the pool did not start" in stack.log.read_text())
    assert filled(stack, 2) == before


def test_it_is_refilled_while_failed_launches_keep_asking_for_a_trial(open_folder, eventually, monkeypatch):
    monkeypatch.setattr("hw_supervisor.daemon.supervisor._CHORE_SECONDS", 3600)
    monkeypatch.setattr("hw_supervisor.host.readiness._STALE_SECONDS", 3600)
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=1)) as supervisor:
        pool, readiness = supervisor.scheduler.pool, supervisor.parts.readiness
        eventually(lambda: pool.waiting)
        readiness.needs_trial = True
        assert takes_one(supervisor)
        eventually(lambda: pool.waiting)
