"""What a closed run leaves behind, and how the supervisor takes its signals."""

import os
import signal
import time

import pytest

from hw_spec.hashing import digest
from hw_supervisor import manifests


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_a_closings_result_outlasts_restarts_and_earlier_output_does_not(own_stack, plain_run, down, number):
    stack, closings = own_stack(), []
    for count in range(6):
        run = plain_run(stack, 1 + count % 2)
        run.send(earlier := run.program("print('s3' + 'cret'); open('f', 'w').write('s3' + 'cret')"))
        closing = run.prepare("run_close", {})
        closings.append((run, earlier, closing, run.post(closing)))
    for tick in (None, time.time_ns()):
        with down(stack, number):
            # A file system whose clock is coarse gives all of a closing's writes the same time.
            for path in stack.root.glob("stores/**/*") if tick else ():
                os.utime(path, ns=(tick, tick))
        for run, earlier, closing, answer in closings:
            assert (run.verified(closing, answer).status, run.send(closing).reason) == ("ok", None)
            assert (run.post(closing), run.send(earlier).reason) == (answer, "result_expired")
    assert not any(b"s3cret" in path.read_bytes() for path in stack.root.glob("stores/**/*") if path.is_file())


def test_closed_runs_do_not_use_the_budget(own_stack, plain_run, down, metrics, version):
    stack = own_stack(storesMaxBytes=1 << 20)
    for _ in range(50):
        run = plain_run(stack, version)
        run.write("f", bytes(100_000))
        assert run.do("run_close").status == "ok"
    assert metrics(stack)["hw_stores_bytes"] == 0
    with down(stack):
        pass
    assert metrics(stack)["hw_stores_bytes"] == 0
    assert run.python("pass", storeId=None).reason == "run_store_lost"
    plain_run(stack, version).write("f", bytes(600_000))


def test_late_dispatches_to_a_closed_run_do_not_use_the_budget(own_stack, plain_run, metrics):
    run = plain_run(stack := own_stack(), 2)
    run.write("f", b"content")
    assert run.do("run_close").status == "ok"
    with stack.connect() as client:
        client.cancel("acme", run.run_id, "never-sent")
    assert run.do("exec_argv", argv=["dd"]).status == "denied"
    assert metrics(stack)["hw_stores_bytes"] == 0


def hang_up_often(supervisor):
    """The pauses keep the kernel from merging the signals, and are much shorter than a reload."""
    for _ in range(200):
        supervisor.send_signal(signal.SIGHUP)
        time.sleep(0.001)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_stop_does_not_wait_behind_reloads(own_stack, eventually, stopped, number):
    (stack := own_stack()).connect().close()
    supervisor = stack.processes["supervisor"]

    def reloads():
        return stack.log.read_text().count("loaded the manifest")

    supervisor.send_signal(signal.SIGHUP)
    eventually(reloads)
    hang_up_often(supervisor)
    with stopped(supervisor.pid):  # so that no reload ends between the count and the signal
        before = reloads()
        supervisor.send_signal(number)
    assert supervisor.wait(120) == 0
    assert reloads() - before <= 2


def test_the_last_of_many_reloads_is_not_lost(own_stack, plain_run, open_folder, eventually):
    run = plain_run(stack := own_stack(append="# first\n"), 2)
    hang_up_often(stack.processes["supervisor"])
    (open_folder / "draft").write_bytes(last := manifests.shipped("development") + b"# last\n")
    (open_folder / "draft").replace(open_folder / "manifest.toml")
    stack.processes["supervisor"].send_signal(signal.SIGHUP)
    eventually(lambda: run.do("artifact_list").operation_manifest_hash == digest(last))
