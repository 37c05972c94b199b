"""The shipped haproxy.cfg, unchanged, in front of three real workers."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import re
import secrets
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.client import Client
from hw_client.errors import MayHaveRunTwice
from hw_client.run import Run
from hw_spec.policy import Policy
from hw_spec.service import CANCEL_ROUTE, DOWNLOAD_ROUTE, EVENT_STREAM, OPS_ROUTE, UPLOAD_ROUTE, Problem

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("haproxy")]


@pytest.fixture
def fleet(workers, balance, eventually):
    def start(**variables):
        balancer = balance(HW_ACCEPT_MODE="development", **variables)
        eventually(lambda: list(balancer.checks().values()) == ["UP"] * 3)
        keys = [worker.connect().health().receipt_key for worker in workers]
        policy = Policy(policy_version=1, mode="development", trusted_keys=keys)
        balancer.client = Client(balancer.url, balancer.token, policy, ledger=None, retry_seconds=60)
        return balancer

    return start


def dispatch(run_id, op="exec_argv", store_id=None, **args):
    ids = {"orgId": "acme", "runId": run_id, "opId": f"op-{secrets.token_hex(4)}"}
    return {"schemaVersion": 1, **ids, "op": op, "args": args} | ({"storeId": store_id} if store_id else {})


def ids(sent):
    return {name: sent[name] for name in ("orgId", "runId", "opId")}


def runs_on(balancer, workers, each=1):
    """So many new runs for each of these workers, every one with a file that holds its name."""
    found = {worker: [] for worker in workers}
    while any(len(runs) < each for runs in found.values()):
        run = Run(balancer.client, "acme")
        run.write("name", run.run_id.encode())
        for worker in workers:
            if worker.has(run.run_id) and len(found[worker]) < each:
                found[worker].append(run)
    return found


def is_whole(run):
    return run.exec(["cat", "/workspace/input/name"]).stdout == run.run_id


def sleep_in(run):
    mark = f"50.{secrets.randbelow(10**9)}"
    return mark, dispatch(run.run_id, store_id=run.store_id, argv=["sleep", mark])


def test_every_route_of_a_run_reaches_its_worker_without_the_header(fleet, workers, eventually, processes_with):
    balancer, content = fleet(), secrets.token_bytes(300_000)
    for worker, (run,) in runs_on(balancer, workers).items():
        digest = "sha256:" + hashlib.sha256(content).hexdigest()
        upload = dispatch(run.run_id, "artifact_upload", path="big", sizeBytes=len(content), sha256=digest)
        header = base64.b64encode(json.dumps(upload).encode())
        assert balancer.send(UPLOAD_ROUTE, content, X_Humanwork_Dispatch=header).json["storeId"] == run.store_id

        download = dispatch(run.run_id, "artifact_download", path="big")
        assert balancer.send(OPS_ROUTE, download).json["payload"]["sha256"] == digest
        assert balancer.send(DOWNLOAD_ROUTE, download).data == content

        large = dispatch(run.run_id, argv=["wc", "-c"], stdinBase64=base64.b64encode(content).decode())
        assert balancer.send(OPS_ROUTE, large).json["storeId"] == run.store_id

        # The output arrives while the program runs, and the cancel finds it.
        program = "import time; print(open('/workspace/input/name').read()); time.sleep(50)"
        live = dispatch(run.run_id, argv=["python3", "-c", program])
        with contextlib.closing(balancer.open(OPS_ROUTE, live, Accept=EVENT_STREAM)) as connection:
            events = (json.loads(line[5:]) for line in connection.getresponse() if line.startswith(b"data:"))
            assert base64.b64decode(next(events)["base64"]).strip() == run.run_id.encode()
            assert balancer.send(CANCEL_ROUTE, ids(live)).json["cancelled"]
            assert list(events)[-1]["status"] == "cancelled"
        assert [other for other in workers if other.has(run.run_id)] == [worker]

    mark, sleeper = sleep_in(run)
    with contextlib.closing(balancer.open(OPS_ROUTE, sleeper)):
        eventually(lambda: processes_with(mark))
    eventually(lambda: not processes_with(mark), seconds=20)


def test_what_cannot_be_placed_is_refused_and_runs_nowhere(fleet, workers):
    balancer = fleet()
    late = json.dumps(dispatch("late", argv=["true"], stdinBase64="A" * 40_000), sort_keys=True)
    nearly = json.dumps(dispatch("nearly", argv=["true"], stdinBase64="A" * 14_000), sort_keys=True)
    assert balancer.send(OPS_ROUTE, nearly).json["status"] == "ok"
    for body in (late, "{", '{"orgId": "acme"}', ""):
        answer = balancer.send(OPS_ROUTE, body)
        assert (answer.status, Problem.from_json(answer.data).errors[0].field) == (400, "X-Humanwork-Run")
    assert not any(worker.has("late") for worker in workers)
    assert balancer.send(OPS_ROUTE, late, X_Humanwork_Run="acme/late").json["status"] == "ok"
    assert Problem.from_json(balancer.send("/metrics").data).status == 404
    assert balancer.send("/health").json["ready"]


def test_runs_stay_put_when_workers_join_and_leave_and_over_a_reload(fleet, workers, deploy, eventually):
    balancer = fleet()
    balancer.ask("set server workers/worker-3 state maint")
    # A third of these would belong to the third worker by their hash.
    runs = list(itertools.chain(*runs_on(balancer, workers[:2], each=8).values()))
    assert not any(workers[2].has(run.run_id) for run in runs)
    balancer.ask("set server workers/worker-3 state ready")
    balancer.ask("set server workers/worker-1 state drain")
    runs += runs_on(balancer, workers[2:])[workers[2]]
    assert all(map(is_whole, runs))

    # For its first five seconds HAProxy waits to be taught, and teaches nobody.
    eventually(lambda: int(re.search(r" flags=(\w+)", balancer.ask("show peers"))[1], 16) & 3 == 3)
    lines = (deploy / "haproxy.cfg").read_text().splitlines(keepends=True)
    lines[-3] = lines[-3].replace("\n", " weight 0\n")  # the way to take a worker out that outlasts a reload
    (balancer.folder / "reordered.cfg").write_text("".join([*lines[:-3], *reversed(lines[-3:])]))
    balancer.load(balancer.folder / "reordered.cfg")
    eventually(lambda: list(balancer.checks().items()) == [(f"worker-{n}", "UP") for n in (3, 2, 1)])
    assert balancer.ask("get weight workers/worker-1").strip() == "0 (initial 0)"
    assert all(map(is_whole, runs))
    before = set((workers[0].root / "stores/acme").iterdir())
    runs_on(balancer, workers[1:], each=10)
    assert set((workers[0].root / "stores/acme").iterdir()) == before


@pytest.mark.parametrize(("variables", "gid"), [({}, "65534"), ({"HW_GROUP": "daemon"}, "1")])
def test_the_balancer_leaves_roots_groups(balance, variables, gid):
    status = Path(f"/proc/{balance(**variables).process.pid}/status").read_text()
    assert [re.search(f"\n{name}:(.*)", status)[1].split() for name in ("Gid", "Groups")] == [[gid] * 4, []]


def test_a_first_dispatch_that_runs_on_a_second_worker_says_so(fleet, workers, eventually, processes_with):
    run, mark = Run(fleet().client, "acme"), f"50.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool, warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        running = pool.submit(run.exec, ["sleep", mark])
        (first,) = eventually(lambda: processes_with(mark))
        (killed,) = (worker for worker in workers if worker.has(run.run_id))
        for daemon in ("worker", "supervisor"):
            killed.processes[daemon].kill()
            killed.processes[daemon].wait()
        (second,) = eventually(lambda: set(processes_with(mark)) - {first})
        os.kill(second, signal.SIGTERM)
        result = running.result()
    assert [each.message.result for each in said if each.category is MayHaveRunTwice] == [result]


def test_a_balancer_that_started_while_a_worker_was_away_does_not_tie_its_runs_elsewhere(fleet, workers, eventually):
    balancer = fleet()
    (run,) = runs_on(balancer, workers[:1])[workers[0]]
    balancer.ask("clear table workers")
    balancer.ask("set server workers/worker-1 state maint")
    assert run.exec(["true"]).reason == "run_store_lost"
    balancer.ask("set server workers/worker-1 state ready")
    eventually(lambda: balancer.checks()["worker-1"] == "UP")
    assert is_whole(run)


def test_a_worker_that_drains_and_restarts_under_load_loses_no_operation(fleet, workers, eventually, processes_with):
    balancer, drained, stop = fleet(HW_WAIT_SECONDS="60"), workers[0], threading.Event()
    runs = runs_on(balancer, workers)

    def count_up(run):
        """Each operation adds one to what the last left, so a lost or a doubled one shows."""
        run.write("n", b"")
        done = 0
        while not stop.is_set():
            result = run.exec(["make", "--eval", "all: ; @sleep 0.1; cat /workspace/input/n >n; echo >>n"])
            assert result.status == "ok", result.message
            done += 1
        assert len(run.read("n").splitlines()) == done > 0

    def begin_runs():
        while not stop.is_set():
            assert Run(balancer.client, "acme").exec(["sleep", "0.05"]).status == "ok"

    with ThreadPoolExecutor(8) as pool:
        try:
            loads = [*(pool.submit(count_up, run) for (run,) in runs.values()), pool.submit(begin_runs)]
            mark, sleeper = sleep_in(runs[drained][0])
            sleeping = pool.submit(balancer.send, OPS_ROUTE, sleeper)
            eventually(lambda: processes_with(mark))
            drained.signal(signal.SIGTERM)
            eventually(lambda: balancer.checks()["worker-1"] == "DOWN")
            assert processes_with(mark)
            assert balancer.send(CANCEL_ROUTE, ids(sleeper)).json["cancelled"]
            assert sleeping.result().json["status"] == "cancelled"
            assert drained.wait() == [0, 0]
            refused = balancer.send(OPS_ROUTE, dispatch(runs[drained][0].run_id, argv=["true"]))
            assert (Problem.from_json(refused.data).status, refused.headers["Retry-After"]) == (503, "1")
            drained.boot()
            eventually(lambda: balancer.checks()["worker-1"] == "UP")
        finally:
            stop.set()
        for load in loads:
            load.result()


def test_a_killed_workers_runs_are_told_so_and_the_others_go_on(fleet, workers, eventually, processes_with):
    balancer, killed = fleet(HW_WAIT_SECONDS="2"), workers[0]
    runs = runs_on(balancer, workers)
    (lost,) = runs.pop(killed)
    # Without a storeId, this one would run on any worker that it was sent to.
    mark = f"50.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool:
        begun = pool.submit(balancer.send, OPS_ROUTE, dispatch(lost.run_id, argv=["sleep", mark]))
        # The client sends this one again by itself.
        resent = pool.submit(lost.exec, ["sleep", mark])
        eventually(lambda: len(processes_with(mark)) == 2)
        for daemon in ("worker", "supervisor"):
            killed.processes[daemon].kill()
            killed.processes[daemon].wait()
        assert Problem.from_json(begun.result().data).status == 502
        assert all(is_whole(run) for (run,) in runs.values())
        assert resent.result().reason == "run_store_lost"

    assert all(is_whole(run) for (run,) in runs.values())
    assert all(Run(balancer.client, "acme").exec(["true"]).status == "ok" for _ in range(8))
    assert lost.exec(["true"]).reason == "run_store_lost"
    assert not any(worker.has(lost.run_id) for worker in runs)
    assert not processes_with(mark)

    killed.boot()
    killed.connect()
    assert is_whole(lost)


@pytest.mark.parametrize("hangs_up", [False, True])
def test_the_wait_for_a_restart_begins_when_the_worker_fails(fleet, workers, eventually, processes_with, hangs_up):
    balancer, killed = fleet(HW_WAIT_SECONDS="1"), workers[0]
    (run,) = runs_on(balancer, [killed])[killed]

    def kill():
        for process in killed.processes.values():
            process.kill()
            process.wait()

    def retry():
        return balancer.send(OPS_ROUTE, dispatch(run.run_id, store_id=run.store_id, argv=["true"])).status

    # An earlier failure must leave no mark either.
    kill()
    assert retry() == 503
    killed.boot()
    killed.connect()
    eventually(lambda: balancer.checks()["worker-1"] == "UP")
    mark, sleeper = sleep_in(run)
    with contextlib.closing(balancer.open(OPS_ROUTE, sleeper)) as connection:
        eventually(lambda: processes_with(mark))
        if hangs_up:
            connection.close()
        time.sleep(2)
        kill()
        assert hangs_up or connection.getresponse().status == 502
    assert retry() == 503
    eventually(lambda: retry() == 200)


def test_a_session_stays_with_its_worker_also_while_that_is_out_of_the_rotation(fleet, workers):
    balancer = fleet()
    policy = balancer.client.policy.model_copy(update={"allow_sessions": True})
    with Client(balancer.url, balancer.token, policy, ledger=None) as client, client.run("acme") as run:
        with run.session() as s:
            s.python("x = 21")
            (home,) = (worker for worker in workers if worker.has(run.run_id))
            balancer.ask(f"set server workers/{home.name} state drain")
            assert s.python("x * 2").results == [{"text/plain": "42"}]
            assert s._calls._socket._is_usable  # its WebSocket has reached that worker too
            assert s.python("x", on_output=print).status == "ok"  # this one is posted
        assert s.result.status == "ok"
