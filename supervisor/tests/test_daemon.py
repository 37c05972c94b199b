"""The daemon's life: its socket, its root, and what happens when it stops or dies."""

import contextlib
import json
import os
import secrets
import signal
import socket
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client.client import WorkerError
from hw_client.run import Run
from hw_client.stack import StackError
from hw_spec.config import SupervisorConfig
from hw_spec.service import FRAME, Verb
from hw_supervisor import linux
from hw_supervisor.daemon.requests import Requests
from hw_supervisor.daemon.server import Acceptor
from hw_supervisor.daemon.supervisor import Supervisor

DISPATCH = {"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p", "op": "exec_argv"}


@pytest.fixture
def sleeper(eventually, processes_with):
    """Starts an operation that leaves a file and sleeps. Gives its future, its pid and its mark."""
    with ThreadPoolExecutor() as pool:

        def start(run):
            mark = f"60.{secrets.randbelow(10**9)}"
            source = f"import os; open('f', 'w').close(); os.execvp('sleep', ['sleep', '{mark}'])"
            running = pool.submit(run.exec, ["python3", "-c", source])
            return running, eventually(lambda: processes_with(mark))[0], mark

        yield start


def test_the_socket_is_the_workers_alone(stack):
    worker = os.stat(f"/proc/{stack.processes['worker'].pid}/task").st_uid
    status = stack.socket.stat()
    assert (stat.S_IMODE(status.st_mode), status.st_uid) == (0o600, worker)
    assert worker != 0


@pytest.mark.root
def test_a_peer_that_permissions_do_not_stop_is_still_refused(stack):
    with socket.socket(socket.AF_UNIX) as peer, pytest.raises(ConnectionError):  # noqa: PT012
        peer.connect(str(stack.socket))
        peer.sendall(FRAME.pack(Verb.HEALTH, 0))
        if not peer.recv(100):
            raise ConnectionResetError


def test_connections_past_the_limit_get_429_until_one_closes(open_folder, eventually):
    def ask(peer):
        peer.connect(str(open_folder / "socket"))
        with contextlib.suppress(BrokenPipeError):  # the refusal may come first
            peer.sendall(FRAME.pack(Verb.HEALTH, 0))
        return FRAME.unpack(peer.recv(FRAME.size))[0]

    def ask_once():
        with socket.socket(socket.AF_UNIX) as peer:
            return ask(peer)

    config = SupervisorConfig(mode="development", root=str(open_folder / "root"), pool_size=0)
    with Supervisor(config) as supervisor, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(open_folder / "socket"))
        listener.listen()
        Acceptor(listener, Requests(supervisor), os.geteuid(), most=1)
        with socket.socket(socket.AF_UNIX) as first:
            assert (ask(first), ask_once()) == (200, 429)
        eventually(lambda: ask_once() == 200)


def test_a_killed_supervisor_takes_its_sandboxes_along_and_the_worker_recovers(
    own_stack, sleeper, eventually, processes_with
):
    stack = own_stack()
    run = Run(client := stack.connect(), "o")
    run.write("kept", b"x")
    running, _, mark = sleeper(run)
    with stack.processes["supervisor"] as supervisor:
        supervisor.kill()
    with pytest.raises(WorkerError, match="503"):
        running.result()
    eventually(lambda: not processes_with(mark))
    assert (client.health().ready, client.health().blockers) == (False, ["supervisor_unavailable"])
    with pytest.raises(WorkerError, match="503: The supervisor cannot be reached"):
        run.exec(["true"])
    assert list(stack.root.glob("runs/o/*/*/output")) != []

    stack.start("supervisor")
    assert stack.connect().health().ready
    assert os.listdir(stack.root / "runs") == []
    assert run.read("kept") == b"x"


@pytest.mark.parametrize("generations", [1, 2, 3], ids=["shell", "bwrap", "launcher"])
def test_a_sandbox_killed_from_outside_is_never_ok(stack, sleeper, processes_with, generations):
    running, pid, mark = sleeper(Run(stack.connect(), "o"))
    for _ in range(generations):
        pid = int(linux.read_table(f"/proc/{pid}/status")["PPid"][0])
    os.kill(pid, signal.SIGKILL)
    assert (running.result().reason, running.result().cleanup.complete) == ("sandbox_died", True)
    assert processes_with(mark) == []


def test_no_kind_of_ending_leaves_a_process_folder_or_descriptor(own_stack, eventually):
    stack = own_stack(poolSize=0)
    run, pid = Run(stack.connect(), "o"), stack.processes["supervisor"].pid

    def held():
        children = [linux.read_text(f"/proc/{pid}/task/{t}/children") for t in os.listdir(f"/proc/{pid}/task")]
        return len(os.listdir(f"/proc/{pid}/fd")), "".join(children), os.listdir(stack.root / "runs")

    run.write("f", b"x")
    eventually(lambda: "operation ended" in stack.log.read_text())
    before = held()
    for _ in range(3):
        reasons = [
            run.exec(["touch", "a"]).reason,
            run.exec(["false"]).reason,
            run.exec(["dd"]).reason,
            run.exec(["sleep", "9"], limits={"timeoutMs": 10}).reason,
            run.exec(["true"], cwd="output/none").reason,
            run.exec(["true"], storeId="other").reason,
            run.exec(["mkdir", "-p", "d/" * 99]).reason,
            run.dispatch("artifact_read", {"path": "none"}).reason,
        ]
        assert len(set(reasons)) == len(reasons)
    eventually(lambda: (now := held())[0] <= before[0] and now[1:] == ("", []))


def test_a_root_that_is_in_use_or_holds_other_files_is_refused(stack, own_stack, open_folder):
    (open_folder / "runs").mkdir()
    (open_folder / "runs/thesis").write_text("precious")
    for root, message in ((stack.root, "another supervisor"), (open_folder, "holds other files")):
        with pytest.raises(StackError, match=message):
            own_stack(root=root).connect()
    assert (open_folder / "runs/thesis").read_text() == "precious"


@pytest.mark.root
def test_a_root_that_a_leased_uid_cannot_reach_is_named(own_stack, open_folder):
    (open_folder / "private").mkdir(0o700)
    result = Run(own_stack(root=open_folder / "private/root").connect(), "o").exec(["true"])
    assert f"path_unreachable: {open_folder}/private is closed to other users" in result.message


def test_run_json_is_for_smoke_and_not_for_production(command, open_folder):
    dispatch = json.dumps(DISPATCH | {"args": {"argv": ["echo", "smoke"]}}).encode()
    done = command("hw-supervisor", "--run-json", stdin=dispatch)
    assert (done.returncode, json.loads(done.stdout)["stdout"]) == (0, "smoke\n")
    assert b"schemaVersion: is required" in command("hw-supervisor", "--run-json", stdin=b'{"orgId":"a"}').stderr
    (open_folder / "config.toml").write_text("configVersion = 1")
    done = command("hw-supervisor", "--run-json", "--config", open_folder / "config.toml", stdin=dispatch)
    assert (done.returncode, done.stdout, b"production" in done.stderr) == (2, b"", True)
