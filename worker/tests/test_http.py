"""The worker, over real HTTP."""

import ast
import http.client
import json
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import hw_worker
from hw_client.client import Client, WorkerError
from hw_client.run import Run
from hw_spec.errors import InputError
from hw_spec.limits import MIB
from hw_supervisor import linux
from hw_worker.tokens import Tokens

OPS = "/v1/sandbox/ops"


def dispatch(*argv, **fields):
    ids = {"schemaVersion": 1, "orgId": "o", "runId": secrets.token_hex(8), "opId": "p"}
    return ids | {"op": "exec_argv", "args": {"argv": list(argv)}} | fields


def send(stack, body, path=OPS, method="POST", **headers):
    connection = http.client.HTTPConnection(stack.url.removeprefix("http://"))
    body = json.dumps(body) if isinstance(body, dict) else body
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request(method, path, body, {"Authorization": f"Bearer {stack.token}"} | headers)
    return connection


def answer(connection):
    response = connection.getresponse()
    body = json.loads(response.read())
    connection.close()
    if response.status != 200:
        assert (response.headers["Content-Type"], body["status"]) == ("application/problem+json", response.status)
    return response.status, body


def sleeper():
    mark = f"60.{secrets.randbelow(10**9)}"
    return dispatch("sleep", mark), mark


def test_health_needs_no_token_and_is_no_go(stack):
    status, health = answer(send(stack, None, "/health", "GET", Authorization=""))
    assert (status, health["ready"], health["mode"], health["cutover"]) == (200, True, "development", "NO_GO")
    assert {"adr_cosign_pending", "development_mode"} <= set(health["blockers"])


@pytest.mark.parametrize("path", [OPS, f"{OPS}/cancel"])
@pytest.mark.parametrize("header", ["", "Bearer", "Bearer ", "Bearer {token}x", "Basic {token}", "{token}", "Bearer é"])
def test_a_wrong_token_is_401_before_the_body_is_looked_at(stack, path, header):
    assert answer(send(stack, b"not json", path, Authorization=header.format(token=stack.token)))[0] == 401


@pytest.mark.parametrize(
    ("body", "headers", "field"),
    [
        (dispatch("true", orgId="../x"), {}, "orgId"),
        (dispatch("true", limits={"outputMaxBytes": 1}), {}, "limits.outputMaxBytes"),
        (b'{"opId": "a", "opId": "b"}', {}, "opId"),
        (dispatch(op="other", args={"n": 2**60}), {}, "args"),
        (dispatch("true"), {"X_Humanwork_Run": "o/another"}, "X-Humanwork-Run"),
        (dispatch("true"), {"Content_Encoding": "gzip"}, "Content-Encoding"),
    ],
)
def test_bad_input_is_a_problem_that_names_the_field(stack, body, headers, field):
    status, problem = answer(send(stack, body, **headers))
    assert (status, problem["errors"][0]["field"]) == (400, field)


def test_a_denial_is_a_result_and_a_wrong_route_is_a_problem(stack):
    status, result = answer(send(stack, dispatch(op="launch_missiles")))
    assert (status, result["status"], result["reason"]) == (200, "denied", "unknown_operation")
    assert answer(send(stack, None, OPS, "GET"))[0] == 405
    assert answer(send(stack, None, "/v2"))[0] == 404


def test_the_size_cap_is_exact_and_needs_no_body_to_apply(stack):
    body = json.dumps(dispatch("true")).encode().ljust(8 * MIB)
    assert answer(send(stack, body))[0] == 200
    assert answer(send(stack, iter([body, b" "])))[0] == 413
    assert answer(send(stack, None, Content_Length=str(1 << 40)))[0] == 413


def test_an_id_in_use_is_409_and_the_same_dispatch_joins_the_first(stack, eventually, processes_with):
    body, mark = sleeper()
    first = send(stack, body)
    eventually(lambda: processes_with(mark))
    second = send(stack, body)
    assert answer(send(stack, body | {"args": {"argv": ["true"]}}))[0] == 409
    assert len(processes_with(mark)) == 1
    client = stack.connect()
    assert answer(send(stack, {"orgId": "another", "runId": body["runId"], "opId": "p"}, f"{OPS}/cancel"))[1]["barred"]
    assert client.cancel("o", body["runId"], "p")
    assert processes_with(mark) == []
    (_, result), (_, joined) = answer(first), answer(second)
    assert (result["status"], result["cleanup"]["processTreeReaped"]) == ("cancelled", True)
    assert result == joined
    assert not client.cancel("o", body["runId"], "p")


def test_a_hang_up_cancels_after_its_grace_unless_the_dispatch_comes_back(stack, eventually, processes_with):
    (left, left_mark), (back, back_mark) = sleeper(), sleeper()
    connections = [send(stack, back), send(stack, left)]
    eventually(lambda: processes_with(left_mark) and processes_with(back_mark))
    survivor = processes_with(back_mark)
    for connection in connections:
        connection.close()
    again = send(stack, back)
    eventually(lambda: not processes_with(left_mark))
    assert processes_with(back_mark) == survivor
    assert stack.connect().cancel("o", back["runId"], "p")
    assert "asked" in answer(again)[1]["message"]


def test_two_tokens_are_valid_at_once(stack, open_folder, eventually):
    old, new = secrets.token_urlsafe(), secrets.token_urlsafe()
    (open_folder / "tokens").write_bytes(f"\ufeff{new}\r\n\r\n{old}\r\n".encode())
    config = stack.config.read_text() + "\n"
    (open_folder / "config.toml").write_text(f"{config}tokenFile = '{open_folder}/tokens'")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        argv = [sys.executable, "-P", "-m", "hw_worker", "serve", "--config", open_folder / "config.toml"]
        with subprocess.Popen([*argv, "--listen-fd", str(listener.fileno())], pass_fds=[listener.fileno()]) as worker:
            try:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert [Run(Client.for_development(url, token), "o").exec(["true"]).status for token in (old, new)] == [
                    "ok",
                    "ok",
                ]
                with pytest.raises(WorkerError, match="401"):
                    Run(Client.for_development(url, stack.token), "o").exec(["true"])
            finally:
                worker.terminate()
    assert worker.returncode == 0


@pytest.mark.parametrize("environment", [{}, {"SANDBOX_WORKER_TOKEN": ""}, {"SANDBOX_WORKER_TOKEN": "short"}])
def test_there_is_no_start_without_a_good_token(command, stack, environment):
    done = command("hw-worker", "serve", "--config", stack.config, env=environment, timeout=60)
    assert (done.returncode, b"SANDBOX_WORKER_TOKEN" in done.stderr) == (2, True)


def test_a_third_token_is_refused(tmp_path):
    (tmp_path / "tokens").write_text("".join(f"{secrets.token_urlsafe()}\n" for _ in range(3)))
    with pytest.raises(InputError, match="found 3"):
        Tokens(str(tmp_path / "tokens"), {})


@pytest.mark.root
def test_the_worker_never_serves_as_root(stack, command, tmp_path):
    status = linux.read_table(f"/proc/{stack.processes['worker'].pid}/status")
    assert "0" not in status["Uid"] + status["Gid"] + status["Groups"]
    assert int(status["CapPrm"][0], 16) == 0
    for user in ("", "user = 'root'", "user = '0'"):
        (tmp_path / "config.toml").write_text(f"configVersion = 1\n[worker]\nport = 1\n{user}")
        token = {"SANDBOX_WORKER_TOKEN": stack.token}
        done = command("hw-worker", "serve", "--config", tmp_path / "config.toml", env=token, timeout=60)
        assert (done.returncode, b"never serves as root" in done.stderr) == (2, True)


def test_the_worker_names_no_way_to_start_a_process():
    """import-linter covers the modules; these live in `os` and `asyncio`, which it needs."""
    trees = [ast.parse(path.read_text()) for path in Path(hw_worker.__file__).parent.glob("*.py")]
    names = {getattr(node, key, "") or "" for tree in trees for node in ast.walk(tree) for key in ("attr", "name")}
    starters = ("exec", "fork", "spawn", "posix_spawn", "system", "popen", "create_subprocess", "subprocess")
    assert [name for name in names if name.startswith(starters)] == []
    assert "setresuid" in names
