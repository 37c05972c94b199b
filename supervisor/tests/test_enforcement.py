"""The smoke for an eligible host: what a qualification-mode worker enforces, seen from outside."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hw_client.run import Run
from hw_probes import battery
from hw_probes.contracts import LOADS
from hw_probes.targets import Supervised
from hw_spec.limits import MIB
from hw_supervisor import linux

pytestmark = pytest.mark.host

RATES = {"rbps": 3 * MIB, "wbps": 2 * MIB, "riops": 300, "wiops": 200}


def test_only_the_cosign_stands_in_the_way(client):
    health = client.health()
    assert (health.ready, health.cutover, health.blockers) == (True, "NO_GO", ["adr_cosign_pending"])


def test_the_limits_in_the_evidence_are_the_kernels(run, eventually, processes_with):
    """The odd sizes show that the values were read back: the kernel holds whole pages."""
    asked = {"pidsMax": 20, "memoryMaxBytes": 64 * MIB + 1, "cpuMax": "40000 50000", "ioMax": RATES}
    asked |= {"workspaceMaxBytes": 9 * MIB + 1, "workspaceOutputMaxBytes": 2 * MIB + 1, "workspaceLogsMaxBytes": MIB}
    mark = f"60.{secrets.randbelow(10**9)}"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run.exec, ["sleep", mark], opId="op", runtime="toolbox", limits=asked)
        (pid,) = eventually(lambda: processes_with(mark))
        cgroup = Path("/sys/fs/cgroup" + linux.read_text(f"/proc/{pid}/cgroup").strip().removeprefix("0::"))
        names = ("pids.max", "memory.max", "memory.swap.max", "memory.oom.group", "cpu.max", "io.max")
        held = [(cgroup / name).read_text().strip() for name in names]
        members = {Path(f"/proc/{p}/comm").read_text().strip() for p in (cgroup / "cgroup.procs").read_text().split()}
        status = linux.read_table(f"/proc/{pid}/status")
        assert run.client.cancel(run.org_id, run.run_id, "op")
    result = running.result()
    (disk,) = result.limits.io_max
    rates = " ".join(f"{name}={rate}" for name, rate in RATES.items())
    assert held == ["21", str(64 * MIB), "0", "1", "40000 50000", f"{disk.major}:{disk.minor} {rates}"]
    assert members == {"bwrap", "capability-shel", "sleep", "denial-counter"}
    assert (status["Uid"][0], status["Groups"], int(status["CapAmb"][0], 16)) == (str(result.host_uid), [], 0)
    assert result.limits.to_wire() == asked | {
        "timeoutMs": 30_000,
        "stdioMaxBytes": 262_144,
        "memoryMaxBytes": 64 * MIB,
        "workspaceMaxBytes": 9 * MIB,
        "workspaceOutputMaxBytes": 2 * MIB,
        "ioMax": [RATES | {"major": disk.major, "minor": disk.minor}],
    }
    assert (result.sandbox_backend, result.unenforced) == ("linux-bwrap-supervisor-qualification", [])
    assert (result.cleanup.cgroup_killed, result.cleanup.complete, cgroup.exists()) == (True, True, False)


def test_cgroup_kill_is_used_for_a_timeout_and_not_for_an_exit(python):
    ended, timed_out = python("pass"), python("while True: pass", limits={"timeoutMs": 500})
    assert [(r.status, r.cleanup.cgroup_killed) for r in (ended, timed_out)] == [("ok", False), ("timeout", True)]


def test_usage_is_measured(python):
    source = "import os; x = b'x' * (20 << 20); f = open('f', 'wb'); f.write(x[: 2 << 20]); f.flush(); os.fsync(f)"
    usage = python(source + "; os.fork() and os.wait()", limits={"cpuMax": "20000 100000"}).usage
    assert min(usage.cpu_time_us, usage.cpu_throttled_us) > 0
    assert usage.memory_peak_bytes > 20 * MIB
    assert usage.io_write_bytes >= 2 * MIB
    assert usage.pids_peak == 4


@pytest.mark.parametrize("contract", LOADS, ids=lambda contract: contract.id)
def test_a_load_hits_its_own_limit_while_a_neighbour_and_health_go_on(client, python, contract):
    with ThreadPoolExecutor() as pool:
        target, records, neighbour = Supervised(client), [], pool.submit(python, "print('next door')")
        while not records or not neighbour.done():
            load = pool.submit(battery.probe, contract, target)
            while not load.done():
                assert client.health().ready
            records.append(load.result())
    assert {record.outcome for record in records} == {"contained"}, records
    assert (neighbour.result().status, neighbour.result().stdout) == ("ok", "next door\n")


def test_an_export_does_not_wait_for_a_neighbours_throttled_writes(client, python, eventually, processes_with):
    """The neighbour's dirty pages need ten minutes to reach the disk, and it is still there when we are done."""
    neighbour, mark = Run(client, "neighbour"), f"600.{secrets.randbelow(10**9)}"
    argv = ["make", "--eval", f"all: ; @head -c 40M /dev/zero >f && sleep {mark}; true"]
    limits = {"ioMax": RATES | {"wbps": 65536}, "timeoutMs": 120_000}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(neighbour.exec, argv, opId="op", runtime="toolbox", limits=limits)
        eventually(lambda: processes_with(mark))
        assert len(python("for i in range(100): open(str(i), 'w').write('x')").outputs) == 100
        client.cancel("neighbour", neighbour.run_id, "op")
    assert slow.result().status == "cancelled"
