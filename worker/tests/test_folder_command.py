"""`hw-sandbox run` with folders, as a person uses it."""

import contextlib
import io
import os
import pty
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hw_client import folder_sync, folders


@pytest.fixture
def sandbox(command, stack):
    environment = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
    return lambda *arguments, **options: command("hw-sandbox", "run", *arguments, env=environment, **options)


def shell(folder, script):
    folder.mkdir(exist_ok=True)
    return subprocess.check_output(["sh", "-ec", script], cwd=folder, text=True)


def make(script):
    return "--", "make", "--eval", f"all: ; @{script}"


def test_input_takes_a_folder(sandbox, tmp_path):
    shell(tmp_path / "data", "mkdir sub; echo 1 >a; echo 2 >sub/b; ln -s /etc/passwd link")
    done = sandbox("--input", ".", "--", "find", "/workspace/input", "-type", "f", cwd=tmp_path / "data")
    assert sorted(done.stdout.split()) == [b"/workspace/input/data/a", b"/workspace/input/data/sub/b"]
    assert b"left out 'link'" in done.stderr


def test_a_program_runs_on_a_local_folder_and_its_changes_come_back_even_if_it_fails(sandbox, tmp_path):
    shell(tmp_path, "mkdir gone was-folder; touch gone/f was-folder/f was-file kept; echo 1 >edited; ln -s kept link")
    kept = (tmp_path / "kept").stat()
    script = "rm -r gone was-folder was-file link; mkdir was-file empty; touch was-file/f was-folder; echo 2 >edited"
    done = sandbox("--folder", tmp_path, *make(f"{script}; chmod 700 edited; ln -s edited link; exit 1"))
    assert (done.returncode, b"brought back" in done.stderr) == (2, True)
    assert shell(tmp_path, "find . -mindepth 1 -printf '%P:%y ' | tr ' ' '\n' | LC_ALL=C sort").split() == [
        *("edited:f", "empty:d", "kept:f", "link:l", "was-file/f:f", "was-file:d", "was-folder:f")
    ]
    assert shell(tmp_path, "cat link; stat -c %a edited") == "2\n700\n"
    assert (tmp_path / "kept").stat().st_ctime_ns == kept.st_ctime_ns


def test_make_is_incremental_across_commands(sandbox, tmp_path):
    shell(tmp_path, "echo 'a.out: a.c ; cc a.c' >Makefile; echo 'int main(void) { return 7; }' >a.c")
    assert sandbox("--folder", tmp_path, "--", "make").stdout == b"cc a.c\n"
    assert b"up to date" in sandbox("--folder", tmp_path, "--", "make").stdout
    assert sandbox("--folder", tmp_path, "--", "./a.out").returncode == 7


def test_a_link_that_comes_back_is_never_written_through(sandbox, tmp_path):
    shell(tmp_path, "mkdir outside project; ln -s ../outside project/d")
    assert sandbox("--folder", tmp_path / "project", *make("rm d; mkdir d; touch d/f")).returncode == 0
    assert (os.listdir(tmp_path / "outside"), os.listdir(tmp_path / "project/d")) == ([], ["f"])


def test_what_git_would_run_is_pointed_out(sandbox, tmp_path):
    shell(tmp_path, "git init -q")
    assert b"git here" not in sandbox("--folder", tmp_path, *make("touch f; git add f")).stderr
    assert b"'.git/hooks/pre-commit'" in sandbox("--folder", tmp_path, *make("touch .git/hooks/pre-commit")).stderr


@pytest.mark.parametrize(
    "script", ["rm -r .git/hooks; mkdir h; ln -s ../h .git/hooks", "mv .git g; ln -s g .git", "touch .git/commondir"]
)
def test_and_so_is_a_link_that_git_would_follow(sandbox, tmp_path, script):
    shell(tmp_path, "git init -q")
    assert b"git here" in sandbox("--folder", tmp_path, *make(script)).stderr


def test_work_beside_something_unreadable_still_comes_back(sandbox, tmp_path):
    done = sandbox("--folder", tmp_path, *make("mkdir d; echo 1 >d/work; chmod 0 d/work d"))
    assert (b"giving it back" in done.stderr, (tmp_path / "d/work").read_text()) == (True, "1\n")


def test_work_that_cannot_come_back_stays_in_its_run(sandbox, stack, tmp_path):
    done = sandbox("--folder", tmp_path, *make("echo 1 >work; truncate -s 1T huge"))
    assert (done.returncode, os.listdir(tmp_path)) == (125, [])
    with stack.connect().run("local", re.search(r"local/(\S+)", done.stderr.decode())[1], persistent=True) as run:
        assert run.read("work") == b"1\n"


def test_what_was_changed_here_meanwhile_is_left_alone(tmp_path, monkeypatch):
    def packed(folder):
        folders.write_archive(folder, archive := io.BytesIO(), folders.USUAL_LIMITS)
        return archive

    shell(tmp_path, "mkdir here outside; cd here; mkdir d e g ro; touch both removed d/f e/f; cp -a . ../there")
    sent = folders.entries_of(packed(tmp_path / "here"))
    shell(tmp_path / "there", "echo theirs | tee both new d/f ro/f; rm -r removed e g; touch g")
    shell(tmp_path / "here", "echo mine | tee both removed e/mine g/mine; rm -r d; ln -s ../outside d")
    monkeypatch.setattr(os, "access", lambda path, *_, **__: Path(path).name != "ro")  # root may write anywhere
    synced = folder_sync.bring_back(tmp_path / "here", sent, packed(tmp_path / "there"))
    assert (synced.changed, synced.conflicts) == (["e/f", "new"], ["both", "d/f", "e", "g", "removed", "ro/f"])
    assert shell(tmp_path, "cd here; cat both removed e/mine new; ls ../outside") == "mine\n" * 3 + "theirs\n"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [(["--folder", "/no/such"], b"not a folder"), (["--folder", ".", "--input", "/etc/passwd"], b"leave out --input")],
)
def test_bad_options(sandbox, arguments, said):
    done = sandbox(*arguments, "--", "true")
    assert (done.returncode, said in done.stderr) == (125, True)


def test_a_long_transfer_shows_a_bar_on_a_terminal(relay, tmp_path):
    relay.script.append(lambda turn: (time.sleep(2), relay.forward(turn)))
    (tmp_path / "f").write_bytes(bytes(1 << 20))
    ours, theirs = pty.openpty()
    argv = [Path(sys.executable).parent / "hw-sandbox", "run", "--folder", tmp_path, "--", "true"]
    environment = {"SANDBOX_WORKER_URL": relay.url, "SANDBOX_WORKER_TOKEN": relay.token, "TERM": "xterm"}
    shown = b""
    with subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with open(ours, "rb", 0) as terminal, contextlib.suppress(OSError):
            while True:
                shown += terminal.read(4096)
    assert process.returncode == 0
    assert re.search(rb"Sending.*/1\.0 MiB", shown), shown
