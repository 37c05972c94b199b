"""Evaluates the generated BPF, for both architectures, against the policy table."""

import contextlib
import errno
import importlib.util
import os
import re
import struct
from pathlib import Path

import pyseccomp
import pytest

from hw_supervisor.seccomp import compile_filter
from hw_supervisor.syscall_policy import ALLOW, POLICY

ARCHITECTURES = {"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}
JUMPS = {0x15: int.__eq__, 0x25: int.__gt__, 0x35: int.__ge__, 0x45: int.__and__}


def evaluate(program, arch, number, args=(0,) * 6):
    data = struct.pack("<II7Q", number, arch, 0, *args)
    at = register = 0
    while True:
        code, if_true, if_false, k = struct.unpack_from("<HBBI", program, at * 8)
        at += 1
        if code == 0x06:
            return k
        if code == 0x20:
            (register,) = struct.unpack_from("<I", data, k)
        elif code == 0x54:
            register &= k
        elif code == 0x05:
            at += k
        else:
            at += if_true if JUMPS[code](register, k) else if_false


def action(verdict):
    return pyseccomp.ALLOW if verdict == ALLOW else pyseccomp.ERRNO(verdict)


@pytest.fixture(params=ARCHITECTURES, scope="module")
def compiled(request):
    return compile_filter(request.param).program, ARCHITECTURES[request.param]


def test_each_row_gets_its_verdict(compiled):
    program, arch = compiled
    checked = 0
    for row in POLICY:
        for call in row.calls.split():
            number = pyseccomp.resolve_syscall(arch, call)
            for case in row.cases if number >= 0 else ():
                args = [0] * 6
                for condition in case:
                    args[condition.argument] = condition.value
                assert evaluate(program, arch, number, args) == action(row.verdict), (call, case)
                checked += 1
    assert checked > 300


def test_every_call_has_a_decision_and_a_reason(compiled):
    """The names come from libseccomp, and from Zig's tables, which are newer, where those are installed."""
    _, arch = compiled
    known = set()
    for number in range(1024):
        with contextlib.suppress(ValueError):
            known.add(pyseccomp.resolve_syscall(arch, number).decode())
    if zig := importlib.util.find_spec("ziglang"):
        tables = (Path(zig.origin).parent / "lib/std/os/linux/syscalls.zig").read_text()
        table = tables.split(f"pub const {'X64' if arch == pyseccomp.Arch.X86_64 else 'Arm64'} = ")[1].split("};")[0]
        known |= {{"fstatat64": "newfstatat", "sysctl": "_sysctl"}.get(n, n) for n in re.findall(r"(\w+) = ", table)}
    assert len(known) > 290
    assert known - {call for row in POLICY if row.reason for call in row.calls.split()} == set()


def test_a_call_that_no_row_names_is_refused(compiled):
    program, arch = compiled
    named = {pyseccomp.resolve_syscall(arch, call) for row in POLICY for call in row.calls.split()}
    assert {evaluate(program, arch, number) for number in set(range(1024)) - named} == {action(errno.ENOSYS)}


def test_a_foreign_architecture_is_killed(compiled):
    program, arch = compiled
    for foreign in {pyseccomp.Arch.X86, pyseccomp.Arch.ARM, *ARCHITECTURES.values()} - {arch}:
        assert evaluate(program, foreign, 0) == pyseccomp.KILL_PROCESS


def test_no_call_has_both_an_unconditional_row_and_another():
    """libseccomp would let the unconditional one win."""
    calls = [(call, row) for row in POLICY for call in row.calls.split()]
    for call in (call for call, row in calls if row.cases == ((),)):
        assert [name for name, _ in calls].count(call) == 1, call


def test_each_launch_gets_the_hashed_bytes_sealed_and_rewound():
    compiled = compile_filter()
    assert compiled == compile_filter()
    for _ in range(2):
        with open(compiled.open(), "r+b", buffering=0) as file:
            assert file.read() == compiled.program
            with pytest.raises(PermissionError):
                os.pwrite(file.fileno(), b"x", 0)
