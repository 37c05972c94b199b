"""SIGKILL at every step: on entering each function that an operation goes through, and on leaving every third."""

import asyncio
import fcntl
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hw_client.client import WorkerError
from hw_supervisor import binaries, supervisor
from hw_supervisor.registry import Registry

pytestmark = pytest.mark.lab

SHARES = 4
KILLS_AT_LEAST = 200
#: The program leaves a file and a process behind, and exits 0.
ARGV = ["mawk", 'BEGIN { print 1 > "ran"; close("ran"); system("sleep 600 & sleep 0.2") }']


def at_each_step(act):
    """Prepares a supervisor to call `act` with each new point that it passes once it has a dispatch."""
    seen, prefix, start = set(), f"{binaries.PACKAGE}/", Registry._start

    def hook(frame, event, _):
        code = frame.f_code
        if event in ("call", "return") and code.co_filename.startswith(prefix) and "<" not in code.co_name:
            point = f"{code.co_filename.removeprefix(prefix)}:{code.co_qualname}:{event}"
            if point not in seen:
                seen.add(point)
                act(point)

    def traced(*arguments):
        threading.setprofile(hook)
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor())  # new threads get the hook
        sys.setprofile(hook)
        return start(*arguments)

    def install():
        Registry._start = traced
        supervisor._CHECK_SECONDS = 3600  # housekeeping runs beside an operation, and is no step of it

    return install


def operate(rig):
    """Each run reads the file that the first one left, so the steps of the store are passed too."""
    return rig.run("crashing").exec(ARGV)


def census(rig):
    path = rig.place / "points"
    rig.serve()
    assert operate(rig).status == "ok"
    rig.stop()
    with path.open("w", buffering=1) as file:
        rig.serve(at_each_step(lambda point: print(point, file=file)))
    assert operate(rig).status == "ok"
    points = path.read_text().split()
    rig.stop()
    return points[: points.index("attest.py:attest:return") + 1]


def wait_for_the_launcher(slot):
    fd = os.open(slot, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.close(fd)


@pytest.mark.parametrize("share", range(SHARES))
def test_sigkill_at_every_step(rig, share, record_property):
    # Copying /etc at each of the restarts would only cost minutes.
    text = rig.prepare().manifest.read_text()
    rig.manifest.write_text(re.sub(r"copies = \[.*?\]", "", text, flags=re.DOTALL).replace('"awk"', '"mawk"'))
    points = census(rig)
    before_go = set(points[: points.index("sandbox.py:Sandbox.go:call") + 1])
    entries, exits = ([point for point in points if point.endswith(event)] for event in ("call", "return"))
    assert len(entries + exits[::3]) >= KILLS_AT_LEAST
    chosen = (entries + exits[::3])[share::SHARES]
    record_property("kills", len(chosen))
    for point in [*chosen, None]:
        rig.serve(at_each_step(lambda passed, point=point: passed == point and os.kill(os.getpid(), signal.SIGKILL)))
        health = rig.client.health()
        assert (health.ready, health.cleanups_pending, rig.leftovers(), rig.sandbox_processes()) == (True, 0, [], [])
        if point is None:
            break
        with pytest.raises(WorkerError, match="503"):
            assert not operate(rig), point
        assert rig.stop(0) == -signal.SIGKILL, point
        for slot in rig.root.glob("runs/*/*/*") if point in before_go else ():
            wait_for_the_launcher(slot)
            assert not (slot / "output/ran").exists(), point
    assert rig.run("crashing").read("ran") == b"1\n"


def test_the_sweep_kills_what_is_still_in_a_cgroup(rig, sleeper):
    rig.prepare().serve()
    _, finish = sleeper()
    (cgroup,) = rig.cgroup.glob("op-*")
    with subprocess.Popen(["sleep", "120"]) as straggler:
        (cgroup / "cgroup.procs").write_text(str(straggler.pid))
        rig.stop(signal.SIGKILL)
        with pytest.raises(WorkerError, match="503"):
            finish()
        assert len(rig.leftovers()) == 4
        rig.serve()
        assert (straggler.poll(), rig.leftovers()) == (-signal.SIGKILL, [])
