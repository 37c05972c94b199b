"""How a session is admitted, counted and ended."""

import json
import signal
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client import Client, InputError, OperationFailed, Policy, SessionEnded, WorkerError
from hw_spec.limits import MIB
from hw_supervisor import manifests


def ended(session):
    with pytest.raises(SessionEnded) as raised:
        session.exec(["true"])
    assert raised.value.result is session.result
    assert session.result.cleanup.complete
    return session.result


def test_closing_ends_every_process_and_keeps_the_files(run, mark, processes_with):
    run.write("given", "x")
    with run.session() as s:
        s.python(f"import subprocess; subprocess.Popen(['sleep', '{mark}'], start_new_session=True)")
        s.exec(["cp", "/workspace/input/given", "copy"])
        assert processes_with(mark)
    assert (processes_with(mark), [output.path for output in s.result.outputs], run.read("copy")) == (
        [],
        ["copy"],
        b"x",
    )
    assert (ended(s).status, s.close()) == ("ok", s.result)


def test_closing_the_run_closes_its_sessions(stack):
    with stack.connect().run("acme", persistent=True) as run:
        s = run.session()
    assert s.result.status == "ok"


def test_a_cancel_ends_it_during_a_call(run, mark, processes_with, eventually):
    with run.session() as s, ThreadPoolExecutor(1) as pool:
        s.write("kept", "x")
        sleeping = pool.submit(s.exec, ["sleep", mark])
        eventually(lambda: processes_with(mark))
        assert s.cancel().status == "cancelled"
        assert (sleeping.result().status, sleeping.result().state_lost) == ("cancelled", True)
        assert (ended(s).session.call_count, processes_with(mark), run.read("kept")) == (3, [], b"x")


def test_the_idle_limit_counts_from_the_last_call_whatever_runs(run, mark, eventually, processes_with):
    s = run.session(idle_ms=2000)
    s.start(["sleep", mark])
    assert s.exec(["sleep", "2.5"]).status == "ok"
    eventually(lambda: s.result)
    assert (ended(s).status, s.result.reason, processes_with(mark)) == ("timeout", "session_idle", [])


def test_its_life_ends_it_during_a_call(run, mark):
    s = run.session(limits={"timeoutMs": 3000})
    assert s.exec(["sleep", mark]).reason == "session_ended"
    assert (ended(s).reason, s.result.limits.timeout_ms) == ("timeout", 3000)


@pytest.mark.parametrize(
    ("limits", "code", "reason"),
    [
        ({"memoryMaxBytes": 64 * MIB}, "x = b'x' * (200 << 20)", "memory_limit"),
        ({"workspaceMaxBytes": MIB}, "open('/tmp/big', 'wb').write(bytes(3 << 19))", "workspace_limit"),
    ],
)
def test_a_call_that_passes_a_limit_is_not_ok_and_ends_the_session(client, limits, code, reason):
    with client.run("tests") as run:
        s = run.session(runtime="toolbox", limits=limits)
        assert (s.python(code).reason, ended(s).reason) == (reason, reason)


@pytest.mark.parametrize(
    ("persistent", "fields", "code", "reason"),
    [
        (False, {"limits": {"memoryMaxBytes": 64 * MIB}}, "x = b'x' * (200 << 20)", "memory_limit"),
        (
            False,
            {"limits": {"workspaceOutputMaxBytes": MIB}},
            "open('f', 'wb').write(bytes(3 << 19))",
            "workspace_output_limit",
        ),
        (True, {"folder_limits": {"maxBytes": MIB}}, "open('f', 'wb').write(bytes(3 << 19))", "folder_full"),
    ],
)
def test_a_limit_is_kept_while_the_session_is_idle(client, eventually, persistent, fields, code, reason):
    with client.run("tests", persistent=persistent) as run:
        s = run.session(runtime="toolbox", **fields)
        s.start(["python3", "-c", f"import time; time.sleep(4); {code}; time.sleep(50)"])
        assert eventually(lambda: s.result, 40).reason == reason


def test_a_client_that_vanishes_ends_its_session(stack, mark, eventually, processes_with):
    code = "import sys; from hw_client import Client; s = Client.for_development(*sys.argv[1:]).run('acme').session()"
    code += f"; s.start(['sleep', '{mark}']); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code, stack.url, stack.token], stdin=-1, stdout=-1) as owner:
        owner.stdout.readline()
        assert processes_with(mark)
        owner.kill()
    eventually(lambda: not processes_with(mark), 30)


@pytest.mark.parametrize("daemon", ["worker", "supervisor"])
def test_a_drain_ends_idle_sessions_and_lets_a_call_end_first(own_stack, mark, eventually, processes_with, daemon):
    stack = own_stack(drainSeconds=600)
    run = stack.connect().run("acme")
    idle, busy = run.session(), run.session()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(
            busy.python, f"import os, subprocess; os.mkfifo('f'); subprocess.run(['cat', 'f', '--', '{mark}'])"
        )
        (pid,) = eventually(lambda: processes_with(mark))
        stack.processes[daemon].terminate()
        assert (eventually(lambda: idle.result).status, busy.result) == ("cancelled", None)
        subprocess.run(["kill", str(pid)], check=True)
        assert waiting.result().status == "ok"
    assert "shutting down" in eventually(lambda: busy.result).message
    assert stack.processes[daemon].wait(60) == 0


def test_it_outlasts_a_reload_of_the_same_manifest_and_no_other(own_stack, open_folder, eventually):
    stack = own_stack(append="\n")
    s = stack.connect().run("acme").session()
    stack.reload()
    eventually(lambda: "loaded the manifest" in stack.log.read_text())
    assert s.exec(["true"]).status == "ok"
    (open_folder / "manifest.toml").write_bytes(manifests.shipped("development"))
    stack.reload()
    assert "manifest" in eventually(lambda: s.result).message
    assert ended(s).operation_manifest_hash == s.opening.operation_manifest_hash


def test_after_a_crash_nothing_is_left_and_it_is_not_opened_again(own_stack, mark, eventually, processes_with):
    stack = own_stack()
    stack.connect()
    s = Client.for_development(stack.url, stack.token, retry_seconds=60).run("acme").session()
    s.start(["sleep", mark])
    stack.processes["supervisor"].send_signal(signal.SIGKILL)
    stack.processes["supervisor"].communicate()
    eventually(lambda: not processes_with(mark))
    stack.start("supervisor")
    assert ended(s).reason == "interrupted"


def test_it_counts_against_its_orgs_share_and_shows_in_status_and_metrics(own_stack, command):
    stack = own_stack(maxOperations=4, orgSharePercent=50, queueWaitMs=0)
    client = stack.connect()
    with client.run("acme").session() as s, client.run("acme").session():
        s.exec(["false"])
        for attempt in (client.run("acme").session, lambda: client.run("acme").exec(["true"])):
            with pytest.raises(WorkerError, match="429"):
                attempt()
        assert client.run("other").exec(["true"]).status == "ok"
        status = json.loads(command("hw-supervisor", "status", "--json", "--config", stack.config).stdout)
        assert (status["sessions"], [(row["op"], row["calls"]) for row in status["operations"]]) == (
            2,
            [("session", 2), ("session", 1)],
        )
        assert b"2 sessions open" in command("hw-supervisor", "status", "--config", stack.config).stdout
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(stack.url + "/metrics") as page:
            lines = page.read().decode().splitlines()
        assert {"hw_sessions_open 2.0", 'hw_calls_total{call="exec",status="error"} 1.0'} <= set(lines)
    assert client.run("acme").exec(["true"]).status == "ok"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"idle_ms": 900_001}, "args.idleMs: ask for at most 900000"),
        ({"limits": {"timeoutMs": 14_400_001}}, "limits.timeoutMs: ask for at most 14400000"),
        ({"runtime": "none"}, "unknown_runtime"),
        ({"executable_allowlist": ["gdb"]}, "allowlist_widened"),
    ],
)
def test_what_the_manifest_does_not_grant_is_denied(run, fields, said):
    with pytest.raises(OperationFailed, match=said):
        run.session(**fields)


def test_a_manifest_a_policy_and_the_wire_version_must_each_allow_it(own_stack, open_folder, stack, run):
    assert "schemaVersion 2" in run.dispatch("session", {}, schema_version=1).message
    policy = Policy(policy_version=1, mode="development", trusted_keys=stack.connect().policy.trusted_keys)
    with pytest.raises(InputError, match="allowSessions"):
        Client(stack.url, stack.token, policy).run("acme").session()
    entry = '[operations.session]\nhandler = "session"\nworkspace = "read"\nnetworks = ["off"]\n'
    (open_folder / "plain.toml").write_bytes(manifests.shipped("production") + entry.encode())
    with pytest.raises(OperationFailed, match="offers no sessions"):
        own_stack(manifest=str(open_folder / "plain.toml")).connect().run("acme").session()


def test_its_life_keeps_within_the_policys_ceiling(stack):
    policy = Policy.from_wire(stack.connect().policy.to_wire() | {"ceilings": {"timeoutMs": 60_000}})
    with Client(stack.url, stack.token, policy).run("acme") as run, run.session() as s:
        assert s.opening.limits.timeout_ms == 60_000


@pytest.mark.parametrize("room", [{"maxOperations": 4}, {"memoryCapacityBytes": 4096 * MIB}])
def test_idle_sessions_leave_room_for_other_orgs_operations(own_stack, room):
    client = own_stack(orgSharePercent=60, queueWaitMs=0, **room).connect()
    opened = [client.run(org).session() for org in "aab"]
    for org in "abc":
        with pytest.raises(WorkerError, match="as many sessions open as it allows"):
            client.run(org).session()
    assert client.run("c").exec(["true"]).status == "ok"
    opened[0].close()
    assert client.run("c").session().close().status == "ok"


def test_one_orgs_sessions_leave_room_for_anothers(own_stack):
    client = own_stack(maxOperations=8, sessionSharePercent=50, orgSharePercent=50).connect()
    with client.run("a").session(), client.run("a").session():
        with pytest.raises(WorkerError, match="as many sessions open as it allows"):
            client.run("a").session()
        assert client.run("b").session().close().status == "ok"


def test_a_host_that_gets_a_blocker_runs_no_call_but_the_closing(own_stack, eventually):
    stack = own_stack()
    client = stack.connect()
    session = client.run("acme").session()
    (stack.root / "runtime/bin/capability-shell").chmod(0o755)
    eventually(lambda: not client.health().ready)
    call = session.exec(["echo", "ran"])
    assert (call.status, call.reason, call.stdout) == ("denied", "host_not_ready", "")
    assert session.close().status == "ok"
