"""Operations on one folder take turns, and a crash leaves the folder whole."""

import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from hw_client import TreeUnconfirmed, WorkerError
from hw_supervisor.operation.control import Control
from hw_supervisor.policy.endings import Refusal
from hw_supervisor.scheduling import turns

ADD_ONE = "n=$(cat n); sleep 0.05; echo $((n + 1)) >n"


@pytest.mark.parametrize("shared", [False, True], ids=["threads of one run", "several runs"])
def test_no_two_operations_have_a_folder_at_once(run, folder_run, shared):
    run.write("n", "0")
    callers = [folder_run(run.stack, run.run_id, shared=True) if shared else run for _ in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda caller: caller.must(ADD_ONE), callers))
    assert (run.top / "n").read_text() == "8\n"
    assert len({result.tree_hash_before for result in results} & {result.tree_hash_after for result in results}) == 7


def test_those_that_wait_hold_up_no_other_run_and_can_be_cancelled(own_stack, folder_run, hold, status, eventually):
    stack = own_stack(maxOperations=2, orgSharePercent=100, poolSize=0)
    run = folder_run(stack, "busy", shared=True)
    first = hold(run).started()
    waiting = [hold(run) for _ in range(4)]
    eventually(lambda: len(status(stack)["operations"]) == 5)
    assert folder_run(stack).exec(["true"]).status == "ok"
    assert not any(each.is_running() for each in waiting)
    for each in waiting[1:]:
        run.client.cancel(*each.dispatch.key)
        assert (each.future.result().status, each.future.result().host_uid) == ("cancelled", None)
    assert first.release().tree_hash_after == waiting[0].release().tree_hash_before


def test_closing_takes_its_turn_too(own_stack, folder_run, hold, status, eventually, changes):
    run = folder_run(stack := own_stack(poolSize=0), "busy", shared=True)
    running = hold(run).started()
    with ThreadPoolExecutor() as pool:
        closing = pool.submit(run.close)
        eventually(lambda: len(status(stack)["operations"]) == 2)
        assert changes(running.release()) == {"f": "added"}
        closing.result()
    assert not run.top.exists()


def test_after_a_crash_the_folder_is_whole_and_the_next_result_is_true(own_stack, folder_run, eventually, changes):
    run = folder_run(stack := own_stack(poolSize=0))
    before = run.must("echo 1 >kept; echo 1 >edited; ln -s kept link").tree_hash_after
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.shell, "cp -p edited /tmp; echo 2 >edited; touch -r /tmp/edited edited new; sleep 60")
        eventually((run.top / "new").exists)
        with stack.processes["supervisor"] as supervisor:
            supervisor.send_signal(signal.SIGKILL)
        with pytest.raises(WorkerError) as lost:
            running.result()
    stack.start("supervisor")
    stack.connect()

    assert run.send(lost.value.dispatch).reason == "interrupted"
    with pytest.raises(TreeUnconfirmed, match="accept_tree"):
        run.exec(["true"])
    assert run.exec(["true"], expect_tree_hash=before).reason == "tree_changed"
    assert run.accept_tree() == run.hash_on_disk() != before
    result = run.must("cat link edited; rm new")
    assert (result.stdout, changes(result)) == ("1\n2\n", {"new": "deleted"})


def test_a_folder_that_has_vanished_is_never_an_empty_one(run):
    run.exec(["true"])
    run.top.rmdir()
    assert run.exec(["true"]).reason == "run_store_lost"


def test_the_wait_for_a_turn_is_bounded_in_time_and_in_size(monkeypatch):
    def request(size_bytes=0):
        ids = SimpleNamespace(org_id="o", run_id="r")
        return SimpleNamespace(dispatch=ids, control=Control(), size_bytes=size_bytes)

    def refusal(**fields):
        with pytest.raises(Refusal) as refused, line.take(request(**fields)):
            pass
        return str(refused.value)

    monkeypatch.setattr(Control, "check_callers", lambda _: None)
    monkeypatch.setattr(turns, "_WAIT_SECONDS", 2)
    with (line := turns.FolderTurns()).take(request()), ThreadPoolExecutor() as pool:
        waiting = [pool.submit(refusal, size_bytes=1 << 30) for _ in range(2)]  # each takes its org's whole allowance
        said = sorted(each.result() for each in waiting)
    assert ("still has this run's folder" in said[0], "too many" in said[1]) == (True, True)
    with line.take(request()):
        pass
