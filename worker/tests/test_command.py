"""`hw-sandbox`, as a person uses it."""

import contextlib
import json
import os
import pty
import secrets
import signal
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client import Client
from hw_supervisor import manifests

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


def test_the_help_explains_the_options(command):
    assert b"A runtime from the manifest." in command("hw-sandbox", "run", "--help", env={"COLUMNS": "200"}).stdout


def test_everything_after_the_dashes_is_the_programs(sandbox):
    words = ["--help", "-h", "--version", "--json", "--", "-", "", "[1, 2]", "a=b"]
    done = sandbox("--", "python3", "-c", "import json, sys; print(json.dumps(sys.argv[1:]))", *words)
    assert json.loads(done.stdout) == words


def test_a_pipe_gets_the_exact_bytes(sandbox):
    assert sandbox("--", "cat", stdin=bytes(range(256))).stdout == bytes(range(256))


def test_a_terminal_gets_live_text_that_it_will_not_obey(environment):
    ours, theirs = pty.openpty()
    source = "import time; print('\\033]0;owned\\007é', end='', flush=True); time.sleep(60)"
    argv = [PROGRAM, "run", "--", "python3", "-c", source]
    with subprocess.Popen(argv, stdin=theirs, stdout=theirs, env=environment) as process:
        shown = os.read(ours, 100).decode()
        process.terminate()
    assert (shown, process.returncode) == ("\\x1b]0;owned\\x07é", 130)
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
    argv = ["env", "--default-signal=INT", PROGRAM, "run", "--", "sleep", mark]  # a background job ignores it
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, env=environment) as process:
        eventually(lambda: len(processes_with(mark)) == 2)
        (config,) = open_folder.glob("*/config.toml")
        process.send_signal(number)
    eventually(lambda: not processes_with(mark) and not processes_with(str(config)))
    assert process.returncode == (130 if number == signal.SIGINT else -number)


def test_up_prints_a_policy_reloads_on_sighup_and_drains_on_sigterm(command, open_folder, eventually, processes_with):
    manifest, mark = open_folder / "manifest.toml", secrets.token_hex(8)
    manifest.write_bytes(manifests.shipped("development"))
    argv = [PROGRAM, "up", "--root", open_folder / "root", "--port", "0", "--manifest", manifest, "--pool-size", "1"]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as process, ThreadPoolExecutor() as pool:
        try:
            environment = dict(process.stdout.readline().strip().split("=", 1) for _ in range(3))
            assert list(environment) == ["SANDBOX_WORKER_URL", "SANDBOX_WORKER_TOKEN", "SANDBOX_POLICY"]
            done = command("hw-sandbox", "run", "--", "echo", "hi", env=environment)
            run = Client.from_environment(environment, retry_seconds=0).run("o")
            assert run.exec(["dd", "--version"]).status == "denied"
            assert run.session().close().status == "ok"
            manifest.write_text(manifest.read_text().replace('"true",', '"true", "dd",'))
            process.send_signal(signal.SIGHUP)
            eventually(lambda: run.exec(["dd", "--version"]).status == "ok")
            running = pool.submit(run.exec, ["python3", "-c", "import time; time.sleep(3)", mark])
            eventually(lambda: processes_with(mark))
        finally:
            process.terminate()
    assert (process.returncode, done.stdout, done.stderr, running.result().status) == (0, b"hi\n", b"", "ok")
    assert "o" in os.listdir(open_folder / "root/stores")


def test_without_a_policy_it_says_whom_it_trusts_and_with_one_it_shows_nothing_rejected(
    sandbox, stack_policy, tmp_path
):
    (line,) = sandbox("--", "true").stderr.decode().splitlines()
    assert "trusts the mode (development) and the key that the worker names" in line
    (tmp_path / "policy").write_bytes(stack_policy.model_copy(update={"mode": "production"}).to_json())
    done = sandbox("--policy", tmp_path / "policy", "--", "echo", "ran")
    assert (done.returncode, done.stdout, b"unsandboxed" in done.stderr) == (125, b"", True)


def test_a_policy_is_never_dropped_for_a_private_stack(command):
    done = command("hw-sandbox", "run", "--", "echo", "ran", env={"SANDBOX_POLICY": "policy.toml"})
    assert (done.returncode, done.stdout, b"private stack's new key" in done.stderr) == (125, b"", True)


def test_verify_accepts_rejects_or_cannot_read(sandbox, command, stack_policy, tmp_path):
    result = sandbox("--json", "--save-dispatch", tmp_path / "dispatch", "--", "false").stdout
    assert (tmp_path / "dispatch").stat().st_mode & 0o077 == 0
    for name, content in {
        "result": b"\xef\xbb\xbf" + result.replace(b"\n", b"\r\n"),
        "forged": result.replace(b'"stdout": ""', b'"stdout": "x", "\\u001b[2J": 1'),
        "cut": result[:-9],
        "policy": stack_policy.to_json(),
        "misspelt": b"policyVersion = 1\ntrustedKey = []",
    }.items():
        (tmp_path / name).write_bytes(content)
    for arguments, status, said in (
        ("result --dispatch dispatch --policy policy", 0, "ended error (exit_nonzero) in development mode"),
        ("result --dispatch dispatch", 1, "receipt_untrusted"),
        ("forged --dispatch dispatch --policy policy", 1, "receipt_mismatch: stdout"),
        ("cut --dispatch dispatch --policy policy", 2, "cut: not valid JSON"),
        ("result --dispatch dispatch --policy misspelt", 2, "misspelt: trustedKey: unknown field; did you mean"),
        ("result", 2, "--dispatch"),
    ):
        done = command("hw-sandbox", "verify", *arguments.split(), cwd=tmp_path)
        printed = (done.stdout + done.stderr).decode()
        assert (done.returncode, said in printed, "\x1b" in printed) == (status, True, False), printed


@pytest.mark.timeout(600)
def test_the_ledger_lists_shows_and_verifies_what_run_recorded(sandbox, command, stack_policy, tmp_path):
    def ledger(*arguments):
        done = command("hw-sandbox", "ledger", *arguments, env={"SANDBOX_LEDGER": "db"}, cwd=tmp_path)
        return done.returncode, (done.stdout + done.stderr).decode()

    (tmp_path / "policy").write_bytes(stack_policy.to_json())
    status, said = ledger("list")
    assert (status, "There is no ledger" in said, os.listdir(tmp_path)) == (2, True, ["policy"])
    sandbox("--ledger", tmp_path / "db", "--", "false")
    _, closed, failed = (line.split() for line in ledger("list")[1].splitlines())
    assert (closed[3:5], failed[3:]) == (
        ["run_close", "succeeded"],
        ["exec_argv", "failed", "exit_nonzero", "complete", "-"],
    )
    assert json.loads(ledger("show", failed[2])[1]) == json.loads(ledger("list", "--outcome", "failed", "--json")[1])
    assert ledger("verify", "--policy", "policy") == (
        0,
        "2 verified (2 in development mode), 0 failed, 0 without a result\n",
    )
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as database, database:
        database.execute(
            "UPDATE sandbox_ledger SET outcome = 'succeeded', op_id = ?, limits = '{' WHERE id = 1", ["\x1b\n"]
        )
    status, said = ledger("verify", "--policy", "policy")
    assert (status, "/\\x1b\\n: limits differs from the receipt's; outcome differs" in said) == (1, True), said
    assert [ledger(*words)[0] for words in (["show", "3"], ["verify"], ["list", "--ledger", "policy"])] == [2, 2, 2]
