"""Walls this process in, before it reads a hostile byte. The supervisor reads the outcome back from /proc."""

import ctypes
import os
import signal
from collections.abc import Mapping
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_RDONLY, _MS_NOSUID_NODEV_NOEXEC, _MS_REMOUNT, _MNT_DETACH = 1, 0b1110, 32, 2
_PR_SET_PDEATHSIG, _PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 1, 4, 22, 2
_CAPABILITY_VERSION_3 = 0x20080522
_BPF_INSTRUCTION_BYTES = 8


class _Program(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def silence_standard_streams() -> None:
    """Each becomes a pipe that has no other end."""
    reading, writing = os.pipe()
    for fd in (0, 1, 2):
        os.dup2(reading, fd)
    os.close(reading)
    os.close(writing)


def memory_file() -> int:
    """Builds such as conda's lack `os.memfd_create`."""
    return _call("memfd_create", b"memory", 0)


def enter(files: Mapping[str, bytes], seccomp_filter: bytes) -> None:
    """Afterwards the file system has only `files`, in /etc, and the process dies with its parent."""
    uid, gid = os.getuid(), os.getgid()
    _call("unshare", _CLONE_NEWUSER | _CLONE_NEWNS)
    for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
        Path("/proc/self", name).write_text(text)
    _replace_root(files)
    _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)())
    _call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    program = _Program(len(seccomp_filter) // _BPF_INSTRUCTION_BYTES, seccomp_filter)
    _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(program), 0, 0)


def _replace_root(files: Mapping[str, bytes]) -> None:
    place = b"/proc"  # any folder will do, since only this process sees the mount
    _call("mount", b"empty", place, b"tmpfs", _MS_NOSUID_NODEV_NOEXEC, b"mode=0755")
    os.chdir(place)
    for name, content in files.items():
        os.makedirs("etc", exist_ok=True)
        Path("etc", name).write_bytes(content)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _MNT_DETACH)
    os.chdir("/")
    _call("mount", None, b"/", None, _MS_REMOUNT | _MS_RDONLY | _MS_NOSUID_NODEV_NOEXEC, None)


def _call(name: str, *arguments: object) -> int:
    words = [ctypes.c_ulong(each) if isinstance(each, int) else each for each in arguments]
    if (result := int(getattr(_libc, name)(*words))) < 0:
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")
    return result
