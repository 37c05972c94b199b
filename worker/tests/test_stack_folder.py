"""The temporary folder of a development stack does not stay for good, and nothing else is removed with it."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from hw_client import stack_folder
from hw_client.stack import DevelopmentStack

OWNER = """
import os, sys
from hw_client.stack import DevelopmentStack
with DevelopmentStack(settings={"poolSize": 0}) as stack:
    stack.connect().run("o").write("f", "")
    print(*(process.pid for process in stack.processes.values()), flush=True)
    input()
"""


@pytest.fixture
def temporary(open_folder, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(open_folder))
    monkeypatch.setenv("TMPDIR", str(open_folder))
    return open_folder


def abandoned():
    folder = stack_folder.StackFolder()
    folder._lock.close()
    (folder.path / "file").touch()
    return folder.path


def swept(temporary):
    stack_folder.sweep()
    return os.listdir(temporary)


@pytest.mark.parametrize("ending", [signal.SIGCONT, signal.SIGKILL])
def test_a_killed_owners_folder_goes_once_its_daemons_have(temporary, eventually, ending):
    with subprocess.Popen([sys.executable, "-c", OWNER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        daemons = [os.pidfd_open(int(pid)) for pid in owner.stdout.readline().split()]
        try:
            for daemon in daemons:
                signal.pidfd_send_signal(daemon, signal.SIGSTOP)
            owner.kill()
            owner.wait()
            (name,) = swept(temporary)
            assert (temporary / name / "root").is_dir()
        finally:
            for daemon in daemons:
                signal.pidfd_send_signal(daemon, ending)
                os.close(daemon)
    eventually(lambda: swept(temporary) == [])


def test_the_next_stack_sweeps_and_spares_one_whose_owner_lives(temporary):
    unstarted, left = DevelopmentStack(), abandoned()
    DevelopmentStack().__exit__()
    assert (left.exists(), unstarted.folder.exists()) == (False, True)
    for _ in range(2):
        unstarted.__exit__()
    assert os.listdir(temporary) == []


def test_a_sweep_follows_no_link(temporary, tmp_path):
    (tmp_path / "kept").mkdir(0o500)
    (folder := abandoned()).joinpath("link").symlink_to(tmp_path)
    (folder / "inner").mkdir()
    (folder / "inner/link").symlink_to(tmp_path / "kept")
    (temporary / "hw-sandbox-link").symlink_to(elsewhere := abandoned().rename(tmp_path / "elsewhere"))
    assert swept(temporary) == ["hw-sandbox-link"]
    assert ((elsewhere / "file").exists(), (tmp_path / "kept").stat().st_mode & 0o777) == (True, 0o500)


SPOILERS = {
    "an older release's": lambda folder: (folder / "remove-when-unlocked").unlink(),
    "another name": lambda folder: folder.rename(folder.with_name("saved")),
    "writable by others": lambda folder: folder.chmod(0o733),
    "a link as its log": lambda folder: ((folder / "log").unlink(), (folder / "log").symlink_to("file")),
    "another user's": lambda folder: os.chown(folder, 65534, 65534) if os.geteuid() == 0 else pytest.skip("needs root"),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_folder_that_is_not_plainly_ours_is_left(temporary, spoiler):
    SPOILERS[spoiler](abandoned())
    (name,) = swept(temporary)
    assert (temporary / name / "file").exists()


HOSTILE_TREE = """
import os, tempfile
from hw_client import stack_folder
if os.geteuid() == 0:
    os.setgroups([]), os.setgid(65534), os.setuid(65534)
os.chdir((folder := stack_folder.StackFolder()).path)
for depth in range(1200):
    os.mkdir("deep"), os.chdir("deep")
    if depth % 400 == 1:
        os.chmod("..", 0)
os.chdir("/")
del folder
stack_folder.sweep()
"""


def test_what_a_killed_sandbox_left_is_removed_without_privilege(temporary):
    temporary.chmod(0o1777)
    subprocess.run([sys.executable, "-c", HOSTILE_TREE], check=True)
    assert os.listdir(temporary) == []


@pytest.mark.root
def test_a_folder_with_a_mount_in_it_is_left(temporary, tmp_path):
    """The mount is made in a namespace of the test's own."""
    (tmp_path / "kept").touch()
    folder = abandoned().rename(temporary / "hw-sandbox-a b")
    (folder / "mount").mkdir()
    script = 'mount --bind "$1" "$2" && "$3" -c "from hw_client import stack_folder; stack_folder.sweep()"'
    argv = ["unshare", "--mount", "sh", "-c", script, "sh", tmp_path, folder / "mount", Path(sys.executable)]
    subprocess.run(argv, check=True)
    assert (os.listdir(tmp_path), swept(temporary)) == (["kept"], [])
