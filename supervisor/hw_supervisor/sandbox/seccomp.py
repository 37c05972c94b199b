"""Compiles the system call policy to the two BPF programs of a sandbox.

bwrap loads the wall, which is default-deny. It hands each DENY call to a listener, and having none, answers ENOSYS.
sandbox-init then attaches the counting filter, which has the one listener. The kernel prefers an errno from any filter
to a listener, and among listeners the newest.
"""

import os
import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from hw_spec.hashing import digest
from hw_supervisor import linux
from hw_supervisor.policy.syscalls import ABSENT, ALLOW, DENIED_CALLS, DENY, POLICY, Equals, NotNull, Row

_ALL_BITS = 2**64 - 1
_NEW_LISTENER = 8
#: The verdict that hands a call to the listener. It is no errno.
_NOTIFY = -1
#: It is not counted, because only an errno holds once the counter has died.
_ONE_LISTENER = Row(
    DENY,
    "a listener of the program's own could let any counted call through",
    "seccomp",
    ((Equals(1, _NEW_LISTENER, _NEW_LISTENER),),),
)


@dataclass(frozen=True)
class Filter:
    wall: bytes
    counting: bytes
    #: Of both, in that order.
    hash: str
    #: The name of each call that is counted, by its number.
    counted: Mapping[int, str]


def sealed(program: bytes) -> int:
    """A sealed descriptor at the program's start. Reading it moves that on, so each launch needs its own."""
    fd = linux.memfd("seccomp")
    try:
        os.pwrite(fd, program, 0)
        linux.seal(fd)
    except OSError:
        os.close(fd)
        raise
    return fd


def compile_filter(machine: str | None = None) -> Filter:
    """Raises RuntimeError or OSError where libseccomp is missing or refuses the policy."""
    import pyseccomp

    table = [replace(row, verdict=_NOTIFY) if row.verdict == DENY else row for row in POLICY]
    wall = compile_table(table, machine)
    counting = compile_table([*(row for row in table if row.verdict == _NOTIFY), _ONE_LISTENER], machine, ALLOW)
    numbers = {pyseccomp.resolve_syscall(_architecture(machine), call): call for call in DENIED_CALLS}
    return Filter(wall, counting, digest(wall + counting), {n: call for n, call in numbers.items() if n >= 0})


def _architecture(machine: str | None) -> int:
    import pyseccomp

    return int({"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}[machine or platform.machine()])


def compile_table(table: Sequence[Row], machine: str | None = None, otherwise: int | None = ABSENT) -> bytes:
    import pyseccomp

    def comparison(condition: Equals | NotNull) -> pyseccomp.Arg:
        if isinstance(condition, NotNull):
            return pyseccomp.Arg(condition.argument, pyseccomp.NE, 0)
        if condition.mask == _ALL_BITS:
            return pyseccomp.Arg(condition.argument, pyseccomp.EQ, condition.value)
        return pyseccomp.Arg(condition.argument, pyseccomp.MASKED_EQ, condition.mask, condition.value)

    def action(verdict: int | None) -> int:
        return int({ALLOW: pyseccomp.ALLOW, _NOTIFY: pyseccomp.NOTIFY}.get(verdict) or pyseccomp.ERRNO(verdict))

    arch = _architecture(machine)
    rules = pyseccomp.SyscallFilter(action(otherwise))
    if arch != pyseccomp.system_arch():
        rules.add_arch(arch)
        rules.remove_arch(pyseccomp.Arch.NATIVE)
    # Another ABI numbers its calls differently, so none of these rules would mean anything there.
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)  # a binary search instead of a list
    for row in table:
        if row.verdict == otherwise:
            continue
        for call in row.calls.split():
            number = pyseccomp.resolve_syscall(arch, call)
            if number == -1:
                raise RuntimeError(f"libseccomp does not know {call}")
            # Other negative numbers are calls that this architecture lacks.
            for case in row.cases if number >= 0 else ():
                rules.add_rule(action(row.verdict), call, *map(comparison, case))
    with os.fdopen(linux.memfd("bpf"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
