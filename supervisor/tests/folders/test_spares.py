"""A sandbox waits for a folder's next program. It is used once, and only if it is the one that would be launched."""

import contextlib
import os
import signal
from pathlib import Path

import pytest

from hw_supervisor.scheduling import spares


@pytest.fixture
def stack(own_stack):
    return own_stack(poolSize=1)


def waiting(run):
    """The pid of each sandbox that has the run's folder, and has not passed its gate."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text() == "sandbox-init\n":
                found += [int(process.name)] * (f"/{run.run_id}/run" in (process / "mountinfo").read_text())
    return found


@pytest.mark.root
def test_the_next_program_takes_the_spare_and_finds_nothing_of_the_last(stack, folder_run, eventually):
    run = folder_run(stack)
    run.must("echo 1 >f; touch /tmp/left")
    (spare,) = eventually(lambda: waiting(run))
    with open(f"/proc/{spare}/ns/pid") as namespace:  # held open, so that no other gets its number
        result = run.must("readlink /proc/self/ns/pid; cat f; ls /tmp")
        assert result.stdout == f"pid:[{os.fstat(namespace.fileno()).st_ino}]\n1\n"
    assert (result.cleanup.complete, eventually(lambda: waiting(run)) != [spare]) == (True, True)


def test_another_profile_another_folder_or_a_dead_spare_gets_a_new_one(stack, folder_run, eventually):
    run = folder_run(stack)

    def with_a_spare():
        run.must("true")
        return eventually(lambda: waiting(run))

    with_a_spare()
    other = run.exec(["python3", "-c", ""], runtime="python")
    assert other.sandbox_profile_hash != run.must("true").sandbox_profile_hash

    with_a_spare()
    old = run.top.rename(stack.root / "old")
    run.top.mkdir()
    os.chown(run.top, old.stat().st_uid, old.stat().st_gid)
    run.must("touch f")
    assert (os.listdir(run.top), os.listdir(old)) == (["f"], [])

    (spare,) = with_a_spare()
    os.kill(spare, signal.SIGKILL)
    eventually(lambda: not os.path.exists(f"/proc/{spare}"))
    run.must("true")


def test_spares_are_few_and_none_outlives_its_run_or_the_supervisor(stack, folder_run, eventually):
    runs = [folder_run(stack) for _ in range(spares._FOLDERS_EACH + 1)]
    for run in runs:
        run.must("true")
        eventually(lambda run=run: waiting(run))
    eventually(lambda: not waiting(runs[0]))
    runs[1].close()
    assert (waiting(runs[1]), len(waiting(runs[2]))) == ([], 1)
    stack.drain()
    assert (waiting(runs[2]), list(stack.root.glob("pool/*"))) == ([], [])
