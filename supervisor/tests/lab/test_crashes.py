"""SIGKILL at every step: on entering each function that can touch the host, and on leaving some."""

import fcntl
import os
import re
import signal
import subprocess
import sys

import pytest

from hw_client.client import WorkerError
from hw_supervisor.daemon import supervisor
from hw_supervisor.host import binaries, readiness
from hw_supervisor.runtimes.catalog import CheckedManifest
from hw_supervisor.scheduling import registry

pytestmark = pytest.mark.lab

SHARES = 6
KILLS_AT_LEAST = 200
#: These only compute, so a kill in one of them leaves what a kill at the next point leaves.
IN_MEMORY = (
    *("policy/", "locks.py", "store/index.py", "store/budget.py", "scheduling/capacity.py", "sandbox/report.py"),
    *("operation/kinds/", "operation/control.py", "operation/streamed.py", "operation/values.py"),
)
#: The program leaves a file and a process behind, and exits 0.
ARGV = ["mawk", 'BEGIN { print 1 > "ran"; close("ran"); system("sleep 600 & sleep 0.2") }']


def at_each_step(act, only=""):
    """Prepares a supervisor to call `act` with each new point that it passes once it has a dispatch.

    With `only`, the name of one function, the others cost next to nothing.
    """
    seen, prefix, perform = set(), f"{binaries.PACKAGE}/", registry.perform

    def hook(frame, event, _):
        code = frame.f_code
        if only and code.co_qualname != only:
            return
        if event in ("call", "return") and code.co_filename.startswith(prefix) and "<" not in code.co_name:
            point = f"{code.co_filename.removeprefix(prefix)}:{code.co_qualname}:{event}"
            if point not in seen and not point.startswith(IN_MEMORY):
                seen.add(point)
                act(point)

    def traced(*arguments):
        sys.setprofile(hook)
        try:
            return perform(*arguments)
        finally:
            sys.setprofile(None)

    def install():
        registry.perform = traced
        supervisor._CHORE_SECONDS = 3600  # housekeeping runs beside an operation, and is no step of it
        readiness._STALE_SECONDS = 3600

    return install


def dying_at(point):
    return at_each_step(lambda passed: passed == point and os.kill(os.getpid(), signal.SIGKILL), point.split(":")[1])


def prepare(rig):
    """Each reads the file that the first one left, so the steps of the store are passed too."""
    return rig.run("crashing").prepare("exec_argv", {"argv": ARGV})


def operate(rig):
    return rig.client.dispatch(prepare(rig))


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
    return points


def wait_for_the_launcher(slot):
    fd = os.open(slot, os.O_RDONLY)
    fcntl.flock(fd, fcntl.LOCK_EX)
    os.close(fd)


@pytest.mark.parametrize(
    "share", [pytest.param(n, marks=[pytest.mark.by_name("every_step")] * (n % 2)) for n in range(SHARES)]
)
def test_sigkill_at_every_step(rig, share, record_property, monkeypatch):
    # Copying /etc and the proxy, and searching the binds, at each of the restarts would only cost minutes.
    text = rig.prepare().manifest.read_text()
    rig.manifest.write_text(re.sub(r"copies = \[.*?\]", "", text, flags=re.DOTALL).replace('"awk"', '"mawk"'))
    checked = CheckedManifest.read(rig.configured().supervisor, ())
    monkeypatch.setattr(CheckedManifest, "read", lambda *_: checked)
    monkeypatch.setattr(binaries, "stage_package", lambda name, folder: folder.mkdir(exist_ok=True))
    points = census(rig)
    before_go = set(points[: points.index("sandbox/process.py:Sandbox.go:call") + 1])
    entries, exits = ([point for point in points if point.endswith(event)] for event in ("call", "return"))
    enough = entries + exits[:: len(exits) // max(KILLS_AT_LEAST - len(entries), 20)]
    assert len(enough) >= KILLS_AT_LEAST
    chosen, cut_short = enough[share::SHARES], None
    record_property("kills", len(chosen))
    for point in [*chosen, None]:
        rig.serve(point and dying_at(point))
        health = rig.client.health()
        assert (health.ready, health.cleanups_pending, rig.leftovers(), rig.sandbox_processes()) == (True, 0, [], [])
        if cut_short:  # it may have run, so it has an answer and does not run again
            assert rig.client.dispatch(cut_short).reason in ("interrupted", None)
        if point is None:
            break
        dispatch = prepare(rig)
        with pytest.raises(WorkerError, match="503"):
            assert not rig.client.dispatch(dispatch), point
        assert rig.stop(0) == -signal.SIGKILL, point
        cut_short = None if point in before_go else dispatch
        for slot in rig.root.glob("pool/*") if point in before_go else ():
            wait_for_the_launcher(slot)
            assert not (slot / "output/ran").exists(), point
    assert rig.run("crashing").read("ran") == b"1\n"


def test_sigkill_while_a_waiting_sandbox_is_claimed(rig, eventually):
    rig.prepare()
    for point in ("slots.py:Slot.move:call", "slots.py:Slot.move:return"):
        rig.serve(dying_at(f"resources/{point}"), pool_size=2)
        eventually(lambda: rig.waiting() == 2)
        with pytest.raises(WorkerError, match="503"):
            rig.run().exec(["touch", "ran"])
        assert rig.stop(0) == -signal.SIGKILL
        # Two slots, two cgroups and the claimed one's quotas; more if the pool had begun to refill.
        assert len(rig.leftovers()) >= 6
        rig.serve()
        assert (rig.leftovers(), rig.sandbox_processes()) == ([], [])
        rig.stop()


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
