"""The soak's programs, ordinary and hostile, and how each must end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hw_probes.internet import PORT
from hw_probes.netns import METADATA, OUTSIDE
from hw_spec.limits import KIB, MIB

Need = Literal["proxy", "enforcement"]
SLEEP = "sleep 20"


@dataclass(frozen=True)
class Program:
    weight: int
    command: str
    ending: str = "ok"
    #: What its stdout must contain.
    says: str = ""
    limits: Mapping[str, Any] = field(default_factory=dict)
    need: Need | None = None
    #: It writes to the host's disk, so on a full one it may truly end in another way.
    writes: bool = False


_PROXIED = f"adversary fetch http://{{}}:{PORT}/"
#: Ends by itself soon after its deadline, so that a supervisor which is late to look finds it finished.
LATE = Program(6, "sleep 0.5", "timeout", limits={"timeoutMs": 300})
PROGRAMS = {
    "true": Program(100, "true"),
    "output": Program(60, "seq 20000", says="\n20000\n"),
    "python": Program(20, "python3 -S -c open('made','w').write('x'*9999);print(6*7)", says="42", writes=True),
    "exit code": Program(30, "false", "exit_nonzero"),
    "timeout": Program(6, SLEEP, "timeout", limits={"timeoutMs": 300}),
    "late": LATE,
    "denial": Program(15, "true", "limit_above_ceiling", limits={"pidsMax": 30_000}),
    "chatter": Program(6, "seq 1000000", limits={"stdioMaxBytes": 4 * KIB}),
    "forbidden call": Program(30, "adversary mount", says="EPERM"),
    "raw egress": Program(15, f"adversary tcp {OUTSIDE} {PORT}", says="ENETUNREACH"),
    "daemon": Program(20, "adversary linger soak 0"),
    "many children": Program(10, "adversary fork_storm 24 5000"),
    "signals at pid 1": Program(10, "adversary signal_parent hw-mark-soak"),
    "fake evidence": Program(10, "adversary fake_evidence", "exit_nonzero"),
    "symlink": Program(15, "adversary plant_symlink /workspace/input loot", writes=True),
    "bad name": Program(10, "adversary plant_bad_name", writes=True),
    "deep tree": Program(8, "adversary plant_deep 200", "workspace_too_deep", writes=True),
    "sparse file": Program(8, "adversary plant_sparse big", "workspace_output_limit", writes=True),
    "full tmpfs": Program(
        5, "adversary disk_fill /tmp/big 8", "workspace_limit", limits={"workspaceMaxBytes": 4 * MIB}
    ),
    "proxied fetch": Program(10, _PROXIED.format(OUTSIDE), says='"value":200', need="proxy"),
    "refused fetch": Program(10, _PROXIED.format(METADATA), says='"value":403', need="proxy"),
    "fork bomb": Program(10, "adversary fork_storm 64 1000", "pids_limit", "", {"pidsMax": 16}, "enforcement"),
    "memory hog": Program(
        10, "adversary memory_hog 128 0", "memory_limit", "", {"memoryMaxBytes": 32 * MIB}, "enforcement"
    ),
    "full disk": Program(
        10, "adversary disk_fill big 8", "workspace_output_limit", "", {"workspaceOutputMaxBytes": MIB}, "enforcement"
    ),
}
