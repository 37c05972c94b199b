"""Resource limits: what may be asked for, and the form that the evidence reports."""

import re
from typing import Annotated, ClassVar

from pydantic import AfterValidator, Field

from hw_spec.wire import WireModel

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_CPU_MAX = re.compile(r"([1-9][0-9]{0,9}) ([1-9][0-9]{0,6})")


def cpu_share(cpu_max: str) -> float:
    """How many processors a `cpuMax` is worth."""
    quota, period = cpu_max.split()
    return int(quota) / int(period)


def _check_cpu_max(value: str) -> str:
    match = _CPU_MAX.fullmatch(value)
    if not match or int(match[1]) < 1000 or not 1000 <= int(match[2]) <= 1_000_000:
        raise ValueError(
            "write 'QUOTA PERIOD' in microseconds, such as '50000 100000' for half a processor; "
            "both are at least 1000, and the period at most 1000000"
        )
    if not 0.01 <= cpu_share(value) <= 1024:
        raise ValueError("the quota must be from 0.01 to 1024 times the period")
    return value


TimeoutMs = Annotated[int, Field(ge=10, le=86_400_000)]
StdioBytes = Annotated[int, Field(ge=1, le=16 * MIB)]
# bwrap and the capability-shell take two.
Pids = Annotated[int, Field(ge=4, le=32768)]
MemoryBytes = Annotated[int, Field(ge=16 * MIB, le=TIB)]
CpuMax = Annotated[str, AfterValidator(_check_cpu_max)]
# At least one block: a quota or a tmpfs of size 0 has no limit at all.
DiskBytes = Annotated[int, Field(ge=4 * KIB, le=TIB)]
BytesPerSecond = Annotated[int, Field(ge=64 * KIB, le=TIB)]
Iops = Annotated[int, Field(ge=10, le=10_000_000)]

_BYTE_LIMITS = (
    "this legacy name is ambiguous; use stdioMaxBytes (stdout and stderr), workspaceOutputMaxBytes, "
    "workspaceLogsMaxBytes, workspaceMaxBytes or memoryMaxBytes"
)
_LEGACY_NAMES = dict.fromkeys(
    (
        "diskMaxBytes",
        "logsMaxBytes",
        "maxBytes",
        "maxOutputBytes",
        "maxStdoutBytes",
        "outputBytes",
        "outputLimitBytes",
        "outputMaxBytes",
        "stderrMaxBytes",
        "stdoutMaxBytes",
    ),
    _BYTE_LIMITS,
)


class IoRates(WireModel):
    """Read and write rates on the disk that holds the workspace."""

    refused_names = dict.fromkeys(("major", "minor"), "the supervisor picks the disk; leave this out")

    rbps: BytesPerSecond
    wbps: BytesPerSecond
    riops: Iops
    wiops: Iops


class DeviceIoRates(IoRates):
    major: int = Field(ge=0)
    minor: int = Field(ge=0)


class LimitOverrides(WireModel):
    """The limits that a dispatch or a runtime sets. The rest keep their defaults."""

    refused_names: ClassVar[dict[str, str]] = _LEGACY_NAMES

    timeout_ms: TimeoutMs | None = None
    stdio_max_bytes: StdioBytes | None = None
    pids_max: Pids | None = None
    memory_max_bytes: MemoryBytes | None = None
    cpu_max: CpuMax | None = None
    io_max: IoRates | None = None
    workspace_max_bytes: DiskBytes | None = None
    workspace_output_max_bytes: DiskBytes | None = None
    workspace_logs_max_bytes: DiskBytes | None = None


class _LimitValues(WireModel):
    refused_names: ClassVar[dict[str, str]] = _LEGACY_NAMES

    timeout_ms: TimeoutMs
    stdio_max_bytes: StdioBytes
    pids_max: Pids
    memory_max_bytes: MemoryBytes
    cpu_max: CpuMax
    workspace_max_bytes: DiskBytes
    workspace_output_max_bytes: DiskBytes
    workspace_logs_max_bytes: DiskBytes


class Limits(_LimitValues):
    """A value for every limit."""

    io_max: IoRates

    def overridden(self, overrides: LimitOverrides) -> "Limits":
        return self.model_copy(update={name: value for name, value in overrides if value is not None})

    def above(self, ceilings: "Limits") -> dict[str, int | str]:
        """The wire name of each limit that is looser than its ceiling, with that ceiling."""
        mine, theirs = self._flat(), ceilings._flat()
        return {name: theirs[name] for name in mine if magnitude(mine[name]) > magnitude(theirs[name])}

    def _flat(self) -> dict[str, int | str]:
        values = self.to_wire()
        rates = values.pop("ioMax")
        return values | {f"ioMax.{name}": rate for name, rate in rates.items()}


def magnitude(value: int | str) -> float:
    """A limit as a number that can be compared. Only `cpuMax` is a string."""
    return cpu_share(value) if isinstance(value, str) else value


class AppliedLimits(_LimitValues):
    """The limits that were in force. Those that the kernel holds are read back from it."""

    io_max: list[DeviceIoRates]


FolderEntries = Annotated[int, Field(ge=1, le=1_000_000)]


class FolderLimitOverrides(WireModel):
    """What a dispatch lets its lasting folder hold, where that is less than the manifest does."""

    max_bytes: DiskBytes | None = None
    max_entries: FolderEntries | None = None


class FolderLimits(WireModel):
    """What a lasting folder may hold. Each file, folder and link is an entry."""

    max_bytes: DiskBytes
    max_entries: FolderEntries
