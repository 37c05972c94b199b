import argparse
from collections.abc import Callable
from pathlib import Path

from hw_probes.bench import (
    agents,
    costs,
    credentials,
    deployed,
    folders,
    images,
    launch,
    neighbours,
    network,
    plot,
    scale,
    sessions,
)
from hw_probes.bench.timing import report
from hw_probes.bench.verify import verify_microseconds

PARTS: dict[str, Callable[[], object]] = {
    "latency": launch.latency,
    "throughput": launch.throughput,
    "stack": launch.private_stack,
    "cancel": costs.cancel,
    "overhead": costs.overhead,
    "memory": costs.memory,
    "crowd": costs.crowd,
    "scale": scale.tenfold,
    "files": scale.large_run,
    "folders": folders.lasting,
    "images": images.against_binds,
    "calls": sessions.calls,
    "coding-agent": agents.coding,
    "data-agent": agents.data,
    "idle-sessions": sessions.idle,
    "floods": neighbours.floods,
    "large-runs": lambda: neighbours.large_runs(options.files),
    "verify": lambda: report("verifying a result", f"{verify_microseconds() / 1000:.2f} ms", "under 0.5"),
    "network": network.network,  # these two last: the process never leaves its namespace
    "credentials": credentials.opened,
}

parser = argparse.ArgumentParser("bench", description="Measures the figures in docs/performance.md.")
parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
parser.add_argument("--plot", type=Path, help="draw the latencies in this file")
parser.add_argument("--deployed", action="store_true", help="time only the worker at SANDBOX_WORKER_URL")
parser.add_argument(
    "--files", type=int, nargs=3, default=neighbours.FILE_COUNTS, metavar="N", help="the sizes for large-runs"
)
options: argparse.Namespace = parser.parse_args()
if unknown := set(options.parts) - PARTS.keys():
    parser.error(f"there is no part {min(unknown)!r}; use {', '.join(PARTS)}")
if not 1 <= options.files[0] < options.files[1] < options.files[2] <= neighbours.FILE_COUNTS[2]:
    parser.error(f"--files takes three rising numbers, from 1 to {neighbours.FILE_COUNTS[2]}")
if options.deployed:
    deployed.measure()
for name, part in () if options.deployed else PARTS.items():
    if name in (options.parts or PARTS) and isinstance(times := part(), dict) and options.plot:
        plot.draw(times, options.plot)
