"""Evaluates the generated BPF, for both architectures, against the policy table."""

import contextlib
import errno
import importlib.util
import os
import re
import resource
import struct
from pathlib import Path

import pyseccomp
import pytest

from hw_supervisor.policy.syscalls import ALLOW, DENY, IGNORE, POLICY, NotNull
from hw_supervisor.sandbox.seccomp import compile_filter, sealed

ARCHITECTURES = {"x86_64": pyseccomp.Arch.X86_64, "aarch64": pyseccomp.Arch.AARCH64}
JUMPS = {0x15: int.__eq__, 0x25: int.__gt__, 0x35: int.__ge__, 0x45: int.__and__}


def run_bpf(program, arch, number, args=(0,) * 6):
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


def evaluate(filters, *call):
    """As the kernel does: the lowest action wins, taken as a signed number, and of equals the newest filter's."""
    verdicts = [run_bpf(program, *call) for program in (filters.counting, filters.wall)]
    return min(verdicts, key=lambda verdict: verdict >> 16 ^ 0x8000)


def action(verdict):
    return {ALLOW: pyseccomp.ALLOW, DENY: pyseccomp.NOTIFY}.get(verdict) or pyseccomp.ERRNO(verdict)


@pytest.fixture(params=ARCHITECTURES, scope="module")
def compiled(request):
    return compile_filter(request.param), ARCHITECTURES[request.param]


def test_each_row_gets_its_verdict(compiled):
    program, arch = compiled
    checked = 0
    for row in POLICY:
        for call in row.calls.split():
            number = pyseccomp.resolve_syscall(arch, call)
            for case in row.cases if number >= 0 else ():
                args = [0] * 6
                for condition in case:
                    args[condition.argument] = 1 if isinstance(condition, NotNull) else condition.value
                assert evaluate(program, arch, number, args) == action(row.verdict), (call, case)
                assert run_bpf(program.wall, arch, number, args) == action(row.verdict), (call, case)
                is_counted = run_bpf(program.counting, arch, number, args) == pyseccomp.NOTIFY
                assert is_counted == (row.verdict == DENY), (call, case)
                assert not is_counted or (program.counted[number], number < 511) == (call, True)
                checked += 1
    assert checked > 300


def test_a_listener_of_the_programs_own_gets_an_errno_whatever_else_it_asks_for(compiled):
    program, arch = compiled
    number = pyseccomp.resolve_syscall(arch, "seccomp")
    for flags in (*range(64), 8 | 1 << 32, 1 << 35):
        wanted = pyseccomp.ERRNO(errno.EPERM) if flags & 8 else pyseccomp.ALLOW
        assert evaluate(program, arch, number, (1, flags, 0, 0, 0, 0)) == wanted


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
    known |= {"uprobe", "listns", "rseq_slice_yield", "fchroot"}  # up to Linux 7.3
    assert len(known) > 290
    assert known - {call for row in POLICY if row.reason for call in row.calls.split()} == set()


def test_a_call_that_no_row_names_is_refused(compiled):
    program, arch = compiled
    named = {pyseccomp.resolve_syscall(arch, call) for row in POLICY for call in row.calls.split()}
    assert {evaluate(program, arch, number) for number in set(range(1024)) - named} == {action(errno.ENOSYS)}


@pytest.mark.parametrize("high_bits", [0, 1 << 32, 0xFFFFFFFF << 32])
def test_the_core_limit_can_be_read_and_every_other_limit_set(compiled, high_bits):
    program, arch = compiled

    def verdict(call, *args):
        return evaluate(program, arch, pyseccomp.resolve_syscall(arch, call), (*args, *[0] * (6 - len(args))))

    for number in range(16):
        limit, setting = number | high_bits, action(IGNORE if number == resource.RLIMIT_CORE else ALLOW)
        assert verdict("getrlimit", limit, 8) == verdict("prlimit64", 0, limit, 0, 8) == action(ALLOW)
        # The filter compares a pointer one half at a time, and either half may be 0.
        for pointer in (1 << bit for bit in range(64)):
            assert verdict("setrlimit", limit, pointer) == setting
            assert verdict("prlimit64", 0, limit, pointer) == verdict("prlimit64", 0, limit, pointer, 8) == setting
        for pid in (2, 3, 4, 5, 1000, 1 << 21, (1 << 22) - 1):
            assert verdict("prlimit64", pid, limit, 0, 8) == action(ALLOW)
            assert verdict("prlimit64", pid, limit, 8) == verdict("prlimit64", pid, limit, 1 << 40) == setting
        for shell in (1, *(1 | 1 << bit for bit in range(32, 64)), 1 | 0xFFFFFFFF << 32):
            assert verdict("prlimit64", shell, limit, 8) == verdict("prlimit64", shell, limit) == action(errno.ENOSYS)


def test_the_requests_of_every_other_driver_get_enotty_and_reach_no_driver(compiled):
    program, arch = compiled
    number = pyseccomp.resolve_syscall(arch, "ioctl")
    for driver in range(256):
        verdict = evaluate(program, arch, number, (0, 0xC00400FE | driver << 8, 0, 0, 0, 0))
        assert verdict == action(errno.ENOSYS if driver in (*b"TXf", 0x89, 0x94) else errno.ENOTTY), hex(driver)


def test_no_row_allows_a_call_by_an_inequality():
    allowed = [condition for row in POLICY if row.verdict is ALLOW for case in row.cases for condition in case]
    assert not [condition for condition in allowed if isinstance(condition, NotNull)]


def test_a_program_built_with_address_sanitizer_runs_and_finds_its_fault(run):
    """The sanitizer sets the core limit to 0 as it starts, and aborts if that call fails."""
    run.write("m.c", b"#include <stdlib.h>\nint main(int n, char **v) { char *p = malloc(1); return p[n]; }")
    recipe = "all: ; @gcc -fsanitize=address /workspace/input/m.c -o /tmp/m && /tmp/m"
    result = run.exec(["make", "--eval", recipe], runtime="toolbox")
    assert "AddressSanitizer: heap-buffer-overflow" in result.stderr, result.stderr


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
        with open(sealed(compiled.wall), "r+b", buffering=0) as file:
            assert file.read() == compiled.wall
            with pytest.raises(PermissionError):
                os.pwrite(file.fileno(), b"x", 0)
