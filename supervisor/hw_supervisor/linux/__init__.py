"""Thin wrappers of the system calls that Python's `os` module lacks, or lacks in builds such as conda's."""

import ctypes
import errno
import fcntl
import os
import select
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long

# Calls from 424 up have the same number on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
QUOTACTL_FD = 443
_LANDLOCK_CREATE_RULESET = 444
_SYNC_FILE_RANGE_WRITE = 2
_MFD_CLOEXEC_AND_SEALABLE = 0b11
_F_ADD_SEALS, _EVERY_SEAL = 1033, 0b1111
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_CLONE_NEWNET = 0x40000000
#: Every event but IN_ACCESS, IN_CLOSE_NOWRITE and IN_OPEN.
_IN_EVERY_CHANGE = 0xFCE

CAPABILITIES = {"CAP_CHOWN": 0, "CAP_SETGID": 6, "CAP_SETUID": 7, "CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}

BLOCK_BYTES = 4096
_FULL_BELOW_BYTES, _FULL_BELOW_INODES = 4 << 20, 128
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def _checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(number: int, *args: int | ctypes.Array[ctypes.c_char]) -> int:
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args)]
    return _checked(_libc.syscall(*words))


def memfd(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC_AND_SEALABLE))


def eventfd() -> int:
    return _checked(_libc.eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK))


def inotify() -> int:
    return _checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))


def watch_folder(notices: int, path: bytes) -> None:
    """Makes that `inotify` descriptor readable once the folder, or an entry of it, is changed in any way."""
    _checked(_libc.inotify_add_watch(notices, path, _IN_EVERY_CHANGE))


def share_one_heap() -> None:
    """glibc gives threads heaps of their own, each of which keeps its peak. Under the GIL, one is no slower."""
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)
        # Setting it keeps it from rising, so a large buffer goes back to the kernel when it is freed.
        _libc.mallopt(_M_MMAP_THRESHOLD, 256 << 10)


def make_folders(path: str) -> bool:
    """Makes the folder and its parents, also if an empty parent is removed meanwhile. False if it was there."""
    try:
        os.mkdir(path)
    except FileExistsError:
        return False
    except FileNotFoundError:
        make_folders(os.path.dirname(path))
        return make_folders(path)
    return True


def flush(path: Path | str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


def readable(fd: int, seconds: float | None, events: int = select.POLLIN) -> bool:
    watch = select.poll()
    watch.register(fd, events)
    return bool(watch.poll(None if seconds is None else seconds * 1000))


def disk_is_full(folder: Path) -> bool:
    """For a folder within a project quota, the kernel answers for that quota and not for the disk."""
    disk = os.statvfs(folder)
    return disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES or (
        disk.f_files > 0 and disk.f_favail < _FULL_BELOW_INODES
    )


def is_out_of_space(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def seal(fd: int) -> None:
    """No process can change this memfd any more."""
    fcntl.fcntl(fd, _F_ADD_SEALS, _EVERY_SEAL)


def pidfd(pid: int) -> int:
    return syscall(_PIDFD_OPEN, pid, 0)


def send_signal(pidfd: int, number: int) -> None:
    syscall(_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def start_writeback(fd: int) -> None:
    """Sends a file's pages to the disk without waiting, so that a later fsync has little left to do."""
    _libc.sync_file_range(fd, ctypes.c_int64(0), ctypes.c_int64(0), _SYNC_FILE_RANGE_WRITE)


def unshare_network() -> None:
    """Like `enter_network`, this moves the calling thread alone."""
    _checked(_libc.unshare(_CLONE_NEWNET))


def enter_network(namespace: int) -> None:
    _checked(_libc.setns(namespace, _CLONE_NEWNET))


def landlock_abi() -> int:
    """0 where the kernel has no Landlock."""
    try:
        return syscall(_LANDLOCK_CREATE_RULESET, 0, 0, 1)
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP):
            return 0
        raise


def read_text(path: str, dir_fd: int | None = None) -> str:
    """A small file in /proc or /sys."""
    fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
    try:
        return os.read(fd, 65536).decode(errors="replace")
    finally:
        os.close(fd)


def write_text(path: str, text: str, dir_fd: int | None = None) -> None:
    fd = os.open(path, os.O_WRONLY, dir_fd=dir_fd)
    try:
        os.write(fd, text.encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    finally:
        os.close(fd)


def read_table(path: str, dir_fd: int | None = None) -> dict[str, list[str]]:
    """A file of `name value...` lines, such as /proc/self/status or cpu.stat."""
    rows = (line.split() for line in read_text(path, dir_fd).splitlines())
    return {row[0].removesuffix(":"): row[1:] for row in rows if row}


def missing_capabilities(*names: str) -> list[str]:
    effective = int(read_table("/proc/self/status")["CapEff"][0], 16)
    return [name for name in names if not effective >> CAPABILITIES[name] & 1]


def is_privileged() -> bool:
    return os.geteuid() == 0 or not missing_capabilities("CAP_SETUID")


def is_gone(path: Path | str) -> bool:
    """Unlike `not exists()`, true only if the kernel says that there is no such file."""
    try:
        os.lstat(path)
    except OSError as error:
        return error.errno == errno.ENOENT
    return False


def leased_group(folder: Path) -> int | None:
    """A folder of ours that a leased uid may pass through has that uid as its group."""
    group = folder.lstat().st_gid
    return None if group == os.getegid() or not is_privileged() else group
