"""Drain, reload, and what an operator sees."""

import json
import os
import signal

import pytest

from hw_client import Run, WorkerError
from hw_spec.config import SupervisorConfig
from hw_supervisor import manifests
from hw_supervisor.daemon.supervisor import Supervisor

DAEMONS = pytest.mark.parametrize("daemon", ["supervisor", "worker"])


@DAEMONS
def test_sigterm_lets_running_operations_finish_and_starts_no_more(own_stack, hold, eventually, daemon):
    stack = own_stack(drainSeconds=600)
    run = Run(client := stack.connect(), "o")
    earlier = run.prepare("exec_argv", {"argv": ["true"]})
    first, running = client.dispatch(earlier), hold(run).started()
    stack.processes[daemon].terminate()
    eventually(lambda: "draining" in client.health().blockers)
    assert not client.health().ready
    with pytest.raises(WorkerError, match=r"503.*nothing ran"):
        run.exec(["true"])
    assert client.dispatch(earlier) == first
    assert running.release().status == "ok"
    assert stack.processes[daemon].wait() == 0
    assert os.listdir(stack.root / "runs") == []


@DAEMONS
@pytest.mark.parametrize(("seconds", "number"), [(0, signal.SIGTERM), (600, signal.SIGINT)], ids=["deadline", "sigint"])
def test_the_rest_are_cancelled_with_evidence(own_stack, hold, daemon, seconds, number):
    stack = own_stack(drainSeconds=seconds)
    running = hold(Run(stack.connect(), "o")).started()
    stack.processes[daemon].send_signal(number)
    result = running.future.result()
    assert (result.status, result.cleanup.complete, [o.path for o in result.outputs]) == ("cancelled", True, ["f"])
    assert stack.processes[daemon].wait() == 0
    if daemon == "supervisor":
        assert (stack.socket.exists(), os.listdir(stack.root / "pool")) == (False, [])


@DAEMONS
def test_a_drain_sends_the_queue_away(own_stack, hold, metrics, eventually, daemon):
    stack = own_stack(maxOperations=1, queueWaitMs=60_000)
    run = Run(stack.connect(), "o")
    running, waiting = hold(run).started(), hold(run)
    eventually(lambda: metrics(stack)["hw_queue_length"])
    stack.processes[daemon].terminate()
    with pytest.raises(WorkerError, match="503"):
        waiting.future.result()
    assert running.release().status == "ok"


def test_sighup_loads_a_good_manifest_and_refuses_a_bad_one(own_stack, open_folder, hold, metrics, eventually):
    stack = own_stack(append="\n")
    run, manifest = Run(stack.connect(), "o"), open_folder / "manifest.toml"
    running, old = hold(run).started(), run.exec(["true"]).operation_manifest_hash
    shipped = manifests.shipped("development").decode()

    def offer(text, outcome):
        before = metrics(stack)["hw_reloads_total", outcome]
        manifest.write_text(text)
        stack.reload()
        eventually(lambda: metrics(stack)["hw_reloads_total", outcome] > before)
        return run.exec(["printenv", "NEW"])

    bad = ["[", shipped.replace("timeoutMs", "timeout", 1), shipped.replace('["/usr"]', '["/root"]')]
    if os.geteuid() == 0:  # a leased uid cannot reach this, which would be a blocker
        (open_folder / "private").mkdir(0o700)
        (open_folder / "private/bin").mkdir()
        bad.append(shipped.replace('["/usr"]', f'["/usr", "{open_folder}/private/bin"]', 1))
    for text in bad:
        assert offer(text, "refused").operation_manifest_hash == old
    assert "did you mean 'timeoutMs'" in stack.log.read_text()
    result = offer(shipped + 'NEW = "yes"\n', "loaded")
    assert (result.stdout, result.operation_manifest_hash != old) == ("yes\n", True)
    assert len(list(stack.root.glob("runtime/manifest-*"))) == 2
    assert running.release().operation_manifest_hash == old
    eventually(lambda: len(list(stack.root.glob("runtime/manifest-*"))) == 1)


def test_a_manifest_that_does_not_launch_is_refused_also_just_after_a_failed_launch(open_folder, caplog):
    (manifest := open_folder / "manifest.toml").write_bytes(shipped := manifests.shipped("development"))
    config = SupervisorConfig(mode="development", root=str(open_folder / "root"), manifest=str(manifest))
    with Supervisor(config) as supervisor:
        old = supervisor.parts.current.catalog
        # The sandbox's /etc is read-only, and has no such file for bwrap to mount on.
        (bound := open_folder / "bound").mkdir()
        (bound / "link").symlink_to("/etc/profile")
        manifest.write_bytes(shipped.replace(b'["/usr"]', f'["/usr", "{bound}", "{bound}/link"]'.encode()))
        supervisor.parts.readiness.needs_trial = True
        supervisor.reload()
        assert (supervisor.parts.current.catalog is old, "does not start" in caplog.text) == (True, True)


def test_status_lists_what_runs_and_what_it_holds(own_stack, hold, status, command, metrics, eventually):
    stack = own_stack(maxOperations=1, queueWaitMs=60_000)
    run = Run(stack.connect(), "o")
    running, waiting = hold(run).started(), hold(run)
    eventually(lambda: metrics(stack)["hw_queue_length"])
    first, second = status(stack)["operations"]
    assert (first["opId"], first["state"], second["state"]) == (running.dispatch.op_id, "running", "waiting")
    assert os.path.exists(f"{first['slot']}/output")
    assert first["slot"] == str(stack.root.joinpath("runs", *running.dispatch.key))
    assert os.readlink(f"/proc/{first['pid']}/cwd") if os.geteuid() == 0 else first["uid"] is None
    assert waiting.dispatch.op_id in command("hw-supervisor", "status", "--config", stack.config).stdout.decode()


def test_status_without_a_supervisor_says_so(command, tmp_path):
    (tmp_path / "config.toml").write_text(f"configVersion = 1\nsocket = '{tmp_path}/s'")
    done = command("hw-supervisor", "status", "--config", tmp_path / "config.toml")
    assert (done.returncode, b"is the supervisor running" in done.stderr) == (2, True)


def test_metrics_count_and_logs_name_operations_and_no_secret(own_stack, metrics, eventually):
    stack = own_stack()
    run = Run(stack.connect(), "acme")
    run.write("name-s3cret", b"s3cret")
    results = [run.exec(["cat", "-", "s3cret"], stdin=b"s3cret"), run.exec(["s3cret"]), run.exec(["true"])]
    eventually(lambda: stack.log.read_text().count("operation ended") == 4)
    seen = metrics(stack)
    counted = {key[1:]: value for key, value in seen.items() if key[0] == "hw_operations_total" and value}
    assert counted == {("", "ok"): 2, ("exit_nonzero", "error"): 1, ("executable_not_allowed", "denied"): 1}
    assert (seen["hw_step_seconds_count", "bind"], seen["hw_blocker", "adr_cosign_pending"]) == (3, 1)
    lines = {line.get("opId"): line for line in map(json.loads, stack.log.read_text().splitlines())}
    for result in results:
        line = lines[result.op_id]
        assert (line["orgId"], line["runId"], line["status"]) == ("acme", run.run_id, result.status)
    assert "s3cret" not in stack.log.read_text()
    assert stack.token not in stack.log.read_text()
