"""More work than the host has room for."""

import contextlib
import glob
import io
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from http.client import HTTPConnection

import pytest

from hw_client import Run, WorkerError
from hw_spec.limits import GIB, MIB
from hw_spec.service import DOWNLOAD_ROUTE, OPS_ROUTE


@pytest.fixture
def queued(metrics, eventually):
    return lambda stack, count: eventually(lambda: metrics(stack)["hw_queue_length"] == count)


def test_a_full_host_queues_and_a_full_queue_is_429(own_stack, hold, queued, metrics):
    stack = own_stack(maxOperations=1, maxQueued=1, queueWaitMs=60_000)
    run = Run(stack.connect(), "o")
    first, second = hold(run).started(), hold(run)
    queued(stack, 1)
    refused = run.prepare("exec_argv", {"argv": ["true"]})
    with pytest.raises(WorkerError, match=r"429.*the queue is full"):
        run.client.dispatch(refused)
    assert not second.is_running()
    assert first.release().status == second.release().status == "ok"
    assert run.client.dispatch(refused).status == "ok"
    assert metrics(stack)["hw_refusals_total", "429"] == 1


def test_a_429_says_when_to_come_back(own_stack, hold):
    stack = own_stack(maxOperations=1, maxQueued=0)
    hold(run := Run(stack.connect(), "o")).started()
    with contextlib.closing(HTTPConnection(stack.url.removeprefix("http://"))) as connection:
        body = run.prepare("exec_argv", {"argv": ["true"]}).as_sent()
        connection.request("POST", OPS_ROUTE, body, {"Authorization": f"Bearer {stack.token}"})
        with connection.getresponse() as answer:
            assert (answer.status, answer.headers["Retry-After"]) == (429, "1")


def test_the_wait_is_bounded_and_a_refusal_leaves_nothing(own_stack, hold):
    stack = own_stack(maxOperations=1, queueWaitMs=100)
    hold(Run(stack.connect(), "o")).started()
    with pytest.raises(WorkerError, match=r"429.*in time"):
        Run(stack.connect(), "late").exec(["true"])
    assert not (stack.root / "stores/late").exists()


def test_one_orgs_flood_takes_neither_every_place_nor_the_queue(own_stack, hold, queued):
    stack = own_stack(maxOperations=3, maxQueued=3, queueWaitMs=60_000)
    flooder, polite, third = (Run(stack.connect(), org) for org in ("flooder", "polite", "third"))
    running = [hold(flooder).started() for _ in range(2)]
    waiting = []
    for count in (1, 2, 3):
        waiting.append(hold(flooder))
        queued(stack, count)
    hold(polite).started()
    newcomer = hold(third)
    with pytest.raises(WorkerError, match="429"):
        waiting[-1].future.result()
    running[0].release()
    newcomer.started()
    assert not any(held.is_running() for held in waiting)
    newcomer.release()
    waiting[0].started()


def test_memory_is_promised_once_and_a_large_operation_is_not_overtaken(own_stack, hold, queued, metrics):
    stack = own_stack(memoryCapacityBytes=GIB, queueWaitMs=60_000)
    a, b, c = (Run(stack.connect(), org) for org in "abc")
    first = hold(a, limits={"memoryMaxBytes": 512 * MIB}).started()
    large = hold(b, limits={"memoryMaxBytes": GIB})
    queued(stack, 1)
    small = hold(c, limits={"memoryMaxBytes": 64 * MIB})
    queued(stack, 2)
    assert metrics(stack)["hw_memory_promised_bytes"] == 512 * MIB
    assert a.exec(["true"], limits={"memoryMaxBytes": 2 * GIB}).reason == "limit_above_ceiling"
    first.release()
    large.started()
    assert not small.is_running()
    assert large.release().status == small.release().status == "ok"
    assert metrics(stack)["hw_memory_promised_bytes"] == 0


def test_a_blocker_that_arose_during_the_wait_stops_the_operation(own_stack, hold, queued, eventually):
    stack = own_stack(maxOperations=1, queueWaitMs=60_000)
    run = Run(stack.connect(), "o")
    first, second = hold(run).started(), hold(run)
    queued(stack, 1)
    (stack.root / "runtime/bin/capability-shell").chmod(0o755)
    eventually(lambda: not run.client.health().ready)
    first.release()
    assert second.future.result().reason == "host_not_ready"


def test_downloads_that_nobody_reads_cannot_use_up_the_connections(stack, tmp_path):
    run = Run(stack.connect(), "hoarder")
    run.exec(["python3", "-c", f"open('f', 'wb').write(bytes({32 * MIB}))"])
    dispatch = run.prepare("artifact_download", {"path": "f"})
    assert run.client.dispatch(dispatch).status == "ok"
    body = dispatch.as_sent()
    with contextlib.ExitStack() as stalled:

        def begin():
            connection = stalled.enter_context(contextlib.closing(HTTPConnection(stack.url.removeprefix("http://"))))
            connection.request("POST", DOWNLOAD_ROUTE, body, {"Authorization": f"Bearer {stack.token}"})
            return stalled.enter_context(connection.getresponse()).status

        assert [begin() for _ in range(65)] == [200] * 64 + [429]
        other = Run(run.client, "other")
        other.write("f", b"x")
        assert other.download("f", tmp_path / "f").status == "ok"


def test_copies_of_one_dispatch_cannot_use_up_the_connections(stack, hold):
    run = Run(stack.connect(), "copier")
    running = hold(run).started()
    with ThreadPoolExecutor(129) as pool:
        copies = [pool.submit(run.client.dispatch, running.dispatch) for _ in range(129)]
        with pytest.raises(WorkerError, match=r"429.*copies"):
            next(as_completed(copies)).result()
        assert Run(run.client, "other").exec(["true"]).status == "ok"
        result = running.release()
    assert [copy.result() for copy in copies if not copy.exception()] == [result] * 128


def test_a_queued_operation_can_be_cancelled(own_stack, hold, queued):
    stack = own_stack(maxOperations=1, queueWaitMs=60_000)
    run = Run(stack.connect(), "o")
    first, second = hold(run).started(), hold(run)
    queued(stack, 1)
    assert run.client.cancel(*second.dispatch.key)
    first.release()
    assert (second.future.result().status, second.future.result().limits) == ("cancelled", None)
    assert run.client.dispatch(second.dispatch) == second.future.result()


def test_a_large_dispatch_takes_more_of_the_queue(own_stack, hold):
    run = Run(own_stack(maxOperations=1, maxQueued=3, queueWaitMs=60_000).connect(), "o")
    hold(run).started()
    with pytest.raises(WorkerError, match="the queue is full"):
        run.exec(["true"], stdin=bytes(MIB))


def on_disk(stack):
    return sum(path.lstat().st_blocks * 512 for path in stack.root.glob("stores/*/**/*"))


def test_all_stores_together_have_a_cap_and_closing_frees_it(own_stack, metrics):
    stack = own_stack(storesMaxBytes=2 * MIB)
    one, other = Run(stack.connect(), "a"), Run(stack.connect(), "b")
    fill = ["python3", "-c", "open('f', 'wb').write(bytes(1_200_000))"]
    assert one.exec(fill).status == "ok"
    assert (other.exec(fill).reason, other.list()) == ("host_disk_full", [])
    counted = metrics(stack)["hw_stores_bytes"]
    assert counted == pytest.approx(on_disk(stack), rel=0.1)
    with stack.processes["supervisor"] as supervisor:
        supervisor.terminate()
    stack.start("supervisor")
    stack.connect()
    assert metrics(stack)["hw_stores_bytes"] == counted
    assert other.exec(fill).reason == "host_disk_full"
    assert len(one.read("f")) == 1_200_000
    one.close()
    assert other.exec(fill).status == "ok"
    assert metrics(stack)["hw_stores_bytes"] == pytest.approx(on_disk(stack), rel=0.1)


def test_folders_count_and_one_org_cannot_fill_the_stores(own_stack):
    client = own_stack(storesMaxBytes=4 * MIB, orgSharePercent=50).connect()
    folders = ["python3", "-c", "import os; [os.mkdir(str(n)) for n in range(400)]"]
    assert [Run(client, org).exec(folders).reason for org in "aab"] == [None, "host_disk_full", None]


def test_cancels_and_reads_overdraw_the_stores_only_so_far_and_a_cancel_still_holds(own_stack, hold, queued):
    stack = own_stack(storesMaxBytes=MIB, maxOperations=1, queueWaitMs=60_000)
    run = Run(client := stack.connect(), "o")
    running, waiting = hold(run).started(), hold(run)
    queued(stack, 1)
    with pytest.raises(WorkerError, match="no room to record a cancel"):  # noqa: PT012
        for number in range(200):
            client.cancel("o", f"never-{number}", "p")
    assert client.cancel(*waiting.dispatch.key)
    running.release()
    assert client.dispatch(waiting.dispatch).status == "cancelled"
    assert run.dispatch("artifact_list", {}).reason == "host_disk_full"
    assert run.dispatch("run_close", {}).status == "ok"


def test_an_upload_is_counted_once(own_stack):
    run = Run(own_stack(storesMaxBytes=2 * MIB).connect(), "o")
    assert run.upload("f", io.BytesIO(bytes(1_200_000))).status == "ok"


def test_an_expired_run_gives_its_bytes_back(own_stack, metrics, eventually):
    stack = own_stack({"ttlSeconds = 86_400": "ttlSeconds = 1"})
    Run(stack.connect(), "o").write("f", b"x")
    stack.connect().cancel("o", "never-sent", "p")
    eventually(lambda: time.sleep(0.1) or metrics(stack)["hw_stores_bytes"] == 0)
    # The bytes are given back when the run is moved aside, and it is deleted next.
    eventually(lambda: not glob.glob("stores/*/*", root_dir=stack.root, include_hidden=True))
