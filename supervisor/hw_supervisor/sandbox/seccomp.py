"""Compiles the system call policy to the default-deny BPF program that bwrap loads."""

import os
import platform
from collections.abc import Sequence
from dataclasses import dataclass

from hw_spec.hashing import digest
from hw_supervisor import linux
from hw_supervisor.policy.syscalls import ABSENT, ALLOW, POLICY, Equals, NotNull, Row

_ALL_BITS = 2**64 - 1


@dataclass(frozen=True)
class Filter:
    program: bytes
    hash: str

    def open(self) -> int:
        """A sealed descriptor at the program's start. bwrap reads it, so each launch needs its own."""
        fd = linux.memfd("seccomp")
        try:
            os.pwrite(fd, self.program, 0)
            linux.seal(fd)
        except OSError:
            os.close(fd)
            raise
        return fd


def compile_filter(machine: str | None = None) -> Filter:
    """Raises RuntimeError or OSError where libseccomp is missing or refuses the policy."""
    program = compile_table(POLICY, machine)
    return Filter(program, digest(program))


def compile_table(table: Sequence[Row], machine: str | None = None) -> bytes:
    import pyseccomp

    def comparison(condition: Equals | NotNull) -> pyseccomp.Arg:
        if isinstance(condition, NotNull):
            return pyseccomp.Arg(condition.argument, pyseccomp.NE, 0)
        if condition.mask == _ALL_BITS:
            return pyseccomp.Arg(condition.argument, pyseccomp.EQ, condition.value)
        return pyseccomp.Arg(condition.argument, pyseccomp.MASKED_EQ, condition.mask, condition.value)

    architectures = {"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}
    arch = architectures[machine or platform.machine()]
    rules = pyseccomp.SyscallFilter(pyseccomp.ERRNO(ABSENT))
    if arch != pyseccomp.system_arch():
        rules.add_arch(arch)
        rules.remove_arch(pyseccomp.Arch.NATIVE)
    # Another ABI numbers its calls differently, so none of these rules would mean anything there.
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
    rules.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)  # a binary search instead of a list
    for row in table:
        if row.verdict == ABSENT:
            continue
        action = pyseccomp.ALLOW if row.verdict is ALLOW else pyseccomp.ERRNO(row.verdict)
        for call in row.calls.split():
            number = pyseccomp.resolve_syscall(arch, call)
            if number == -1:
                raise RuntimeError(f"libseccomp does not know {call}")
            # Other negative numbers are calls that this architecture lacks.
            for case in row.cases if number >= 0 else ():
                rules.add_rule(action, call, *map(comparison, case))
    with os.fdopen(linux.memfd("bpf"), "w+b") as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
