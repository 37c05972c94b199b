"""What a sandbox costs beyond its launch: cancelling it, running in it, and keeping it waiting."""

import os
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hw_client.stack import DevelopmentStack
from hw_probes import sleepers
from hw_probes.bench.caller import Caller, daemons_mib, memory_mib
from hw_probes.bench.timing import p99, report, take_turns
from hw_probes.soak.census import descendants

#: Each times itself, so that no launch counts. The second does nothing but make the cheapest calls that read and write.
_PROGRAMS = {
    # Not a loop in Python, whose speed moves by a sixth with how full its allocator's pools happen to be.
    "a CPU-bound program": ("import hashlib; hashlib.pbkdf2_hmac('sha256', b'', b'', 500_000)", "1.02x"),
    "a syscall-bound program": (
        "z, n = os.open('/dev/zero', 0), os.open('/dev/null', 1)\nfor _ in range(400_000): os.write(n, os.read(z, 1))",
        "1.15x",
    ),
    "a program that opens and stats files": (
        "for _ in range(60_000): os.close(os.open('/usr/bin/env', 0)); os.stat('/usr/bin/env')",
        "",
    ),
}


def cancel() -> None:
    """A cancel is answered once the kernel has said that no process is left."""
    times = []
    with DevelopmentStack() as stack, ThreadPoolExecutor(1) as thread:
        caller = Caller.of(stack)
        for _ in range(100):
            dispatch = caller.dispatch(args={"argv": ["sleep", "60"]})
            running = thread.submit(caller.client.dispatch, dispatch)
            time.sleep(0.08)
            start = time.perf_counter()
            caller.client.cancel("bench", dispatch["runId"], dispatch["opId"])
            times.append((time.perf_counter() - start) * 1000)
            if not (running.result().host_uid and running.result().cleanup.complete):
                raise RuntimeError("the cancel did not meet a running sandbox")
    report("cancel to no process left", f"p50 {statistics.median(times):.1f} ms, p99 {p99(times):.1f} ms", "20 ms")


def overhead() -> None:
    with DevelopmentStack() as stack:
        caller = Caller.of(stack)
        for name, (body, target) in _PROGRAMS.items():
            # It starts once the pool has been refilled.
            source = (
                f"import os, time\ntime.sleep(0.1); t = time.perf_counter()\n{body}\nprint(time.perf_counter() - t)"
            )
            argv = ("/usr/bin/python3", "-c", source)

            def inside(argv: tuple[str, ...] = argv) -> float:
                caller(*argv)
                return float(caller.last["stdout"])

            def outside(argv: tuple[str, ...] = argv) -> float:
                return float(subprocess.check_output(argv, env={}))

            times = take_turns(31, {"inside": inside, "outside": outside})
            ratio = statistics.median(a / b for a, b in zip(times["inside"], times["outside"], strict=True))
            report(name, f"{ratio:.3f}x its time outside", target)


def _kernel_mib() -> float:
    rows = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(rows[name].split()[0]) for name in ("Slab", "KernelStack", "PageTables", "Percpu")) / 1024


def _settled(stack: DevelopmentStack, count: int) -> None:
    caller = Caller.of(stack)
    while caller.metrics()["hw_pool_waiting"] < count:
        time.sleep(0.1)
    time.sleep(1.5)


def memory() -> None:
    with DevelopmentStack() as stack:
        Caller.of(stack)()
        _settled(stack, 1)
        report("both idle daemons, resident", f"{daemons_mib(stack):.0f} MiB", "130 MiB")
    if os.geteuid() != 0:
        report("each waiting sandbox", "needs root")
        return
    count, before = 64, _kernel_mib()
    with DevelopmentStack(settings={"poolSize": count}) as stack:
        _settled(stack, count)
        kernel, pids = (_kernel_mib() - before) / count, descendants(stack.processes["supervisor"].pid)
        own, resident = (sum(memory_mib(pid, kind) for pid in pids) / count for kind in ("Pss", "Rss"))
    figure = f"{own:.2f} MiB proportional ({resident:.2f} resident) and {kernel:.2f} in the kernel"
    report("each waiting sandbox", figure, "3 MiB")


def crowd() -> None:
    with DevelopmentStack() as stack:
        seen = sleepers.measure(stack, hold_seconds=5)
    report("sleeping operations at once", f"{seen.at_once}, started in {seen.start_seconds:.1f} s", "256")
    for when, times in (("start", seen.health_ms_starting), ("run", seen.health_ms_running)):
        figure = f"p50 {statistics.median(times):.1f} ms, slowest {max(times):.1f} ms of {len(times)}"
        report(f"/health while they {when}", figure, "50 ms")
