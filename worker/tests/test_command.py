"""`hw-sandbox`, as a person uses it."""

import json
import os
import pty
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hw_client import gate
from hw_spec.errors import InputError

PROGRAM = Path(sys.executable).parent / "hw-sandbox"


@pytest.fixture
def environment(stack):
    return {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}


@pytest.fixture
def sandbox(command, environment):
    return lambda *arguments, **options: command("hw-sandbox", "run", *arguments, env=environment, **options)


def test_a_private_stack_runs_the_program_says_so_and_leaves_nothing(command, open_folder):
    (open_folder / "here").mkdir()
    (open_folder / "here/hw_supervisor.py").write_text("raise SystemExit('imported from the current folder')")
    options = {"env": {"TMPDIR": str(open_folder)}, "cwd": open_folder / "here"}
    done = command("hw-sandbox", "run", "--", "python3", "-c", "print(6 * 7)", **options)
    assert (done.returncode, done.stdout, b"development mode" in done.stderr) == (0, b"42\n", True)
    assert os.listdir(open_folder) == ["here"]


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["--", "python3", "-c", "exit(7)"], 7, ""),
        (["--", "python3", "-c", "import os; os.abort()"], 128 + signal.SIGABRT, "SIGABRT"),
        (["--timeout-ms", "50", "--", "sleep", "60"], 124, "timeoutMs"),
        (["--", "dd"], 126, "allowlist"),
        (["--", "sh", "-c", "id"], 126, "no raw shell"),
        (["--runtime", "nope", "--", "true"], 126, "toolbox"),
        (["--timeout-ms", "0", "--", "true"], 126, "limits.timeoutMs"),
        (["--input", "/no/such/file", "--", "true"], 125, "/no/such/file: cannot be read"),
        (["--input", "/dev/zero", "--", "true"], 125, "larger than the limit"),
        (["--input", "/etc/passwd", "--input", "/etc/../etc/passwd", "--", "true"], 125, "two files"),
        (["--output-dir", "/etc/passwd/x", "--", "true"], 125, "/etc/passwd/x"),
        (["--no-such-option", "--", "true"], 125, "--no-such-option"),
        ([], 125, "Name a program"),
    ],
)
def test_exit_statuses(sandbox, arguments, status, said):
    done = sandbox(*arguments)
    assert done.returncode == status
    assert said in done.stderr.decode()


def test_everything_after_the_dashes_is_the_programs(sandbox):
    words = ["--help", "-h", "--version", "--json", "--", "-", "", "[1, 2]", "a=b"]
    done = sandbox("--", "python3", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words)
    assert json.loads(done.stdout) == words


def test_a_pipe_gets_the_exact_bytes(sandbox):
    assert sandbox("--", "cat", stdin=bytes(range(256))).stdout == bytes(range(256))


def test_a_terminal_gets_text_that_it_will_not_obey(environment):
    ours, theirs = pty.openpty()
    argv = [PROGRAM, "run", "--", "printf", "\\033]0;owned\\007é"]
    subprocess.run(argv, stdin=theirs, stdout=theirs, env=os.environ | environment, check=True)
    assert os.read(ours, 100).decode() == "\\x1b]0;owned\\x07é"
    for fd in (ours, theirs):
        os.close(fd)


def test_files_go_in_and_come_out(sandbox, tmp_path):
    (tmp_path / "in put.csv").write_bytes(b"1,\xff\n")
    (tmp_path / "job.py").write_text(
        "import os, shutil; os.mkdir('d'); shutil.copy('../input/in put.csv', 'd/copy'); os.symlink('/', 'link')"
    )
    inputs = ["--input", tmp_path / "in put.csv", "--input", tmp_path / "job.py"]
    done = sandbox(*inputs, "--output-dir", tmp_path / "out", "--", "python3", "/workspace/input/job.py")
    assert (done.returncode, b"left out 'link': symlink" in done.stderr) == (0, True)
    assert (os.listdir(tmp_path / "out"), (tmp_path / "out/d/copy").read_bytes()) == (["d"], b"1,\xff\n")


def test_a_link_in_the_output_folder_is_not_followed(sandbox, tmp_path):
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    (tmp_path / "out/d").symlink_to(tmp_path / "elsewhere")
    done = sandbox(
        "--output-dir", tmp_path / "out", "--", "python3", "-c", "import os; os.mkdir('d'); open('d/f', 'w')"
    )
    assert (done.returncode, os.listdir(tmp_path / "elsewhere")) == (125, [])


def test_json_is_the_whole_result(sandbox):
    done = sandbox("--json", "--", "false")
    assert (done.returncode, json.loads(done.stdout)["cleanup"]["workspaceTornDown"]) == (1, True)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"SANDBOX_WORKER_TOKEN": "wrong"}, "401"),
        ({"SANDBOX_WORKER_TOKEN": ""}, "SANDBOX_WORKER_TOKEN"),
        ({"SANDBOX_WORKER_URL": "http://127.0.0.1:1"}, "did not answer"),
        ({"SANDBOX_WORKER_URL": "localhost:1"}, "must look like"),
    ],
)
def test_a_worker_that_cannot_be_used_is_an_error_and_never_a_private_stack(command, environment, change, said):
    done = command("hw-sandbox", "run", "--", "echo", "ran", env=environment | change)
    assert (done.returncode, done.stdout, said in done.stderr.decode()) == (125, b"", True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_ending_the_command_ends_its_sandbox_and_its_stack(open_folder, eventually, processes_with, number):
    mark = f"60.{secrets.randbelow(10**9)}"
    environment = {"PATH": os.environ["PATH"], "TMPDIR": str(open_folder)}
    with subprocess.Popen([PROGRAM, "run", "--", "sleep", mark], stdin=subprocess.DEVNULL, env=environment) as process:
        eventually(lambda: len(processes_with(mark)) == 2)
        (config,) = open_folder.glob("*/config.toml")
        process.send_signal(number)
    eventually(lambda: not processes_with(mark) and not processes_with(str(config)))
    assert process.returncode == (130 if number == signal.SIGINT else -number)


def test_up_serves_until_sigterm_and_keeps_its_root(command, open_folder):
    argv = [PROGRAM, "up", "--root", open_folder / "root", "--port", "0"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process:
        try:
            environment = dict(process.stdout.readline().strip().split("=", 1) for _ in range(2))
            done = command("hw-sandbox", "run", "--", "echo", "hi", env=environment)
        finally:
            process.terminate()
    assert (process.returncode, done.stdout, done.stderr) == (0, b"hi\n", b"")
    assert os.listdir(open_folder / "root/stores") == ["local"]


@pytest.mark.parametrize("args", [{"argv": ["/bin/bash", "-c", "id"]}, {"command": "id"}, {"argv": ["id"], "env": {}}])
def test_the_gate_lets_no_shell_or_environment_out(args):
    with pytest.raises(InputError, match=r"no raw shell|no environment"):
        gate.check({"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p", "op": "exec_argv", "args": args})
