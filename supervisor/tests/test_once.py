"""A dispatch has one outcome, however often it is sent and whatever happens in between."""

import json
import os
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import Run, WorkerError
from hw_client.stack import StackError
from hw_spec.config import SupervisorConfig
from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.hashing import canonical_digest
from hw_spec.limits import MIB
from hw_spec.service import FRAME, Interim, ResultHead, Verb
from hw_supervisor.daemon.connection import Connection
from hw_supervisor.daemon.requests import Requests
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.perform import perform
from hw_supervisor.operation.values import Request

RANDOM = {"argv": ["python3", "-c", "import os; print(os.urandom(8).hex())"]}


def restart(stack):
    with stack.processes["supervisor"] as supervisor:
        supervisor.kill()
    stack.start("supervisor")
    return stack.connect()


def test_the_same_dispatch_gets_the_first_result_and_another_gets_409(run):
    dispatch = run.prepare("exec_argv", RANDOM, runtime="toolbox")
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: run.client.dispatch(dispatch), range(12)))
    assert (results[0].status, len({result.to_json() for result in results})) == ("ok", 1)
    with pytest.raises(WorkerError, match="409"):
        run.exec(["true"], opId=dispatch.op_id)


def test_a_denial_is_kept_too_and_does_not_choose_the_specialist(stack):
    run = Run(stack.connect(), "o", specialist_id="mallory")
    denied = run.exec(["dd"])
    assert (denied.reason, denied.store_id) == ("executable_not_allowed", None)
    with pytest.raises(WorkerError, match="409"):
        run.exec(["true"], opId=denied.op_id)
    assert Run(run.client, "o", run.run_id, "alice").exec(["true"]).status == "ok"


def test_a_restart_keeps_results_bars_and_the_key_and_answers_interrupted(own_stack, hold, metrics):
    stack = own_stack()
    run = Run(client := stack.connect(), "o")
    done, late = run.prepare("exec_argv", RANDOM), run.prepare("exec_argv", RANDOM)
    first, key, cut = client.dispatch(done), client.health().receipt_key, hold(run).started()
    client.cancel(*late.key)
    client = restart(stack)
    with pytest.raises(WorkerError, match="503"):
        cut.future.result()
    assert (client.dispatch(done), client.health().receipt_key) == (first, key)
    again = client.dispatch(cut.dispatch)
    assert (again.status, again.reason, again.cleanup.complete) == ("error", "interrupted", True)
    assert client.dispatch(cut.dispatch) == again
    assert not cut.is_running()
    assert metrics(stack)["hw_operations_total", "interrupted", "error"] == 2
    said = [line for line in map(json.loads, stack.log.read_text().splitlines()) if line.get("opId") == again.op_id]
    assert [line["message"].split()[0] for line in said] == ["sweeping", "operation", "operation"]
    assert client.dispatch(late).status == "cancelled"


def test_a_cancel_that_overtakes_its_dispatch_wins(stack):
    run = Run(stack.connect(), "o", specialist_id="alice")
    dispatch = run.prepare("exec_argv", {"argv": ["touch", "ran"]})
    run.client.cancel(*dispatch.key)
    result = run.client.dispatch(dispatch)
    assert (result.status, result.limits, run.list()) == ("cancelled", None, [])


def test_a_cancel_that_races_its_dispatch_always_wins(stack):
    run = Run(stack.connect(), "o")
    with ThreadPoolExecutor(1) as pool:
        launched = set()
        for delay in range(1000):
            dispatch = run.prepare("exec_argv", {"argv": ["sleep", "60"]})
            running = pool.submit(run.client.dispatch, dispatch)
            time.sleep(delay / 5000)
            run.client.cancel(*dispatch.key)
            assert (running.result().status, running.result().cleanup.complete) == ("cancelled", True)
            launched.add(running.result().limits is not None)
            if delay >= 30 and True in launched:
                break
    assert True in launched


def test_the_oldest_results_make_room_and_still_never_run_again(own_stack):
    stack = own_stack({"resultsMaxBytes = 268_435_456": f"resultsMaxBytes = {MIB}"})
    run = Run(stack.connect(), "o")
    sent = [run.prepare("exec_argv", {"argv": ["python3", "-c", "print('x' * 250_000)"]}) for _ in range(6)]
    results = [run.client.dispatch(dispatch) for dispatch in sent]
    assert run.client.dispatch(sent[0]).reason == "result_expired"
    assert run.client.dispatch(sent[-1]) == results[-1]
    assert sum(path.stat().st_size for path in stack.root.glob("stores/o/*/ops/*")) <= MIB


def test_closing_deletes_files_and_output_and_nothing_runs_afterwards(stack, hold):
    run = Run(client := stack.connect(), "o")
    earlier = run.prepare(
        "exec_argv", {"argv": ["python3", "-c", "print('s3' + 'cret'); open('a', 'w').write('s3cret')"]}
    )
    client.dispatch(earlier)
    overlapping, closing = hold(run).started(), run.prepare("run_close", {})
    closed = client.dispatch(closing)
    assert (closed.payload, client.dispatch(closing)) == ({"fileCount": 1}, closed)
    assert overlapping.release().status == "cancelled"
    kept = [path.read_bytes() for path in (stack.root / "stores/o" / run.run_id).rglob("*") if path.is_file()]
    assert kept
    assert not any(b"s3cret" in content for content in kept)
    assert client.dispatch(earlier).reason == "result_expired"
    assert Run(client, "o", run.run_id).exec(["true"]).reason == "run_store_lost"


def test_a_closing_that_a_crash_cut_short_is_finished_at_the_next_start(own_stack):
    stack = own_stack()
    run = Run(stack.connect(), "o")
    run.exec(["python3", "-c", "print('s3' + 'cret'); open('a', 'w').write('s3cret')"])
    folder = stack.root / "stores/o" / run.run_id
    index = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps(index | {"files": {}, "closed": True}))  # a closing's first step

    def kept():
        return [path.parent.name for path in folder.rglob("*") if path.is_file() and b"s3cret" in path.read_bytes()]

    assert {"blobs", "ops"} <= set(kept())
    restart(stack)
    assert kept() == []


def test_version_1_outcomes_open_and_damaged_ones_never_run(own_stack, open_folder):
    """These are the bytes that the first release writes. Every later release must read them."""
    ops = open_folder / "root/stores/o/r/ops"
    ops.mkdir(parents=True)
    (open_folder / "root/layout-version").write_text("1\n")
    run = Run(client := own_stack(root=open_folder / "root").connect(), "o", "r")
    for number, (content, reason) in enumerate(
        [
            ("1 HASH\n", "interrupted"),
            ('1 HASH\n{"status":"o', "interrupted"),
            ("1 HASH\nexpired\n", "result_expired"),
            ("1 barred\n", "cancelled"),
            ("", "interrupted"),
            ("2 HASH\n{}\n", "interrupted"),
        ]
    ):
        dispatch = run.prepare("exec_argv", RANDOM, opId=str(number))
        sent = canonical_digest(dispatch.model_dump(exclude_none=True))
        (ops / str(number)).write_text(content.replace("HASH", sent))
        assert client.dispatch(dispatch).reason == reason


def test_the_host_key_is_the_supervisors_alone(stack, command, own_stack, open_folder):
    key = stack.root / "signing-key.pem"
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    if os.geteuid() == 0:
        assert key.stat().st_uid != os.stat(f"/proc/{stack.processes['worker'].pid}/task").st_uid
    printed = command("hw-supervisor", "key", "--config", stack.config).stdout.decode().strip()
    assert printed == stack.connect().health().receipt_key
    copy = open_folder / "key.pem"
    copy.write_bytes(key.read_bytes())
    copy.chmod(0o640)
    with pytest.raises(StackError, match="other users may read this key"):
        own_stack(signingKey=str(copy)).connect()
    copy.chmod(0o600)
    assert own_stack(signingKey=str(copy)).connect().health().receipt_key == printed
    if os.geteuid() == 0:
        os.chown(copy, 65534, -1)
        with pytest.raises(StackError, match="belongs to another user"):
            own_stack(signingKey=str(copy)).connect()


@pytest.fixture
def supervisor(open_folder):
    with Supervisor(SupervisorConfig(mode="development", root=str(open_folder), pool_size=0)) as started:
        yield started


def request(*argv):
    ids = {"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p"}
    return json.dumps(ids | {"op": "exec_argv", "args": {"argv": argv}}).encode()


@pytest.fixture
def flushed(monkeypatch):
    """The names of what has been sent to the disk, in order."""
    names, fsync = [], os.fsync

    def noting(fd):
        names.append(os.path.basename(os.readlink(f"/proc/self/fd/{fd}")))
        fsync(fd)

    monkeypatch.setattr(os, "fsync", noting)
    return names


def test_a_claim_is_on_the_disk_before_the_files_of_its_operation_are(supervisor, flushed):
    sent = Request(*Dispatch.with_hash(request("touch", "f")), Control(grace_seconds=600))
    assert perform(supervisor.parts, supervisor.scheduler, sent).reason is None
    assert {"p", "ops", "r", "o"} <= set(flushed[: flushed.index("index.draft")])


def test_a_bar_is_on_the_disk_before_it_is_promised_and_a_draining_worker_leaves_none(supervisor, flushed):
    key = OperationKey("o", "r", "p")
    assert not supervisor.registry.cancel(key, may_bar=False).barred
    assert supervisor.parts.stores.outcomes.find(key) is None
    assert supervisor.registry.cancel(key, may_bar=True).barred
    assert {"p", "ops", "r", "o"} <= set(flushed)


def test_a_fault_after_the_answer_closes_the_line_and_sends_no_second_one(supervisor, monkeypatch):
    monkeypatch.setattr(supervisor.scheduler.pool, "refill", lambda: 1 / 0)
    worker, peer = socket.socketpair()
    with worker, worker.makefile("rb") as answers:
        worker.sendall(FRAME.pack(Verb.DISPATCH, len(body := request("true"))) + body)
        worker.shutdown(socket.SHUT_WR)
        with peer:
            Requests(supervisor).serve(Connection(peer), is_worker=True)
        code, length = FRAME.unpack(answers.read(FRAME.size))
        head = ResultHead.from_json(answers.read(length))
        assert (code, len(answers.read())) == (Interim.RESULT, head.size_bytes)
