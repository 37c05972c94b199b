"""Generates a /sys that lists an operation's processors, and nothing of the host's devices."""

import math
import os
import tempfile
from pathlib import Path

from hw_spec.limits import Limits, cpu_share

_ON_THE_HOST = os.cpu_count() or 1
#: Programs size tables by this list and index them by the processor that they run on, which may be any of the host's.
_POSSIBLE = max(os.sysconf("SC_NPROCESSORS_CONF"), max(os.sched_getaffinity(0)) + 1)


def count(limits: Limits) -> int:
    return min(math.ceil(cpu_share(limits.cpu_max)), _ON_THE_HOST)


def write_sys(folder: Path, processors: int) -> None:
    """The folder appears whole. Each processor is a core of its own, in one package."""
    draft = Path(tempfile.mkdtemp(dir=folder.parent))
    files = {"online": _first(processors), "present": _first(processors), "possible": _first(_POSSIBLE)}
    files["kernel_max"] = str(max(_POSSIBLE - 1, 8191))
    for number in range(processors):
        topology = {"core_id": str(number), "physical_package_id": "0"}
        for name in ("core_cpus", "thread_siblings"):
            topology |= {name: _mask(1 << number), f"{name}_list": str(number)}
        for name in ("core_siblings", "package_cpus"):
            topology |= {name: _mask((1 << processors) - 1), f"{name}_list": _first(processors)}
        files |= {f"cpu{number}/topology/{name}": text for name, text in topology.items()}
    for name, text in files.items():
        (path := draft / "devices/system/cpu" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    draft.chmod(0o755)
    draft.rename(folder)


def _first(processors: int) -> str:
    return "0" if processors == 1 else f"0-{processors - 1}"


def _mask(bits: int) -> str:
    """As the kernel prints one: in words of 32 bits, with commas between them."""
    return ",".join(f"{bits >> shift & 0xFFFFFFFF:08x}" for shift in reversed(range(0, bits.bit_length(), 32)))
