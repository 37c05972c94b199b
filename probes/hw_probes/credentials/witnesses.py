"""Looks from outside at the process that has called the decoy site, and at the certificate that it shows."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from cryptography import x509

_KEY = b"PRIVATE KEY-----"
_CERTIFICATE, _HANDSHAKE = 11, 22
_KEY_FILE_MAX_BYTES = 1 << 20


def caller(local_port: int, remote_port: int) -> list[Path]:
    """The folder in /proc of each process that holds the connection between these two ports."""
    rows = [line.split() for line in Path("/proc/thread-self/net/tcp").read_text().splitlines()[1:]]
    ports = f"{local_port:04X}", f"{remote_port:04X}"
    sockets = {f"socket:[{row[9]}]" for row in rows if (row[1][-4:], row[2][-4:]) == ports}
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            # realpath, unlike readlink, does not fail for a descriptor that has been closed meanwhile.
            if any(os.path.basename(os.path.realpath(fd)) in sockets for fd in (process / "fd").iterdir()):
                found.append(process)
    return found


def sees_files(process: Path) -> str | None:
    return "the proxy has files in its root" if os.listdir(process / "root") else None


def is_unfiltered(process: Path) -> str | None:
    theirs, ours = (_field(each, "Seccomp_filters") for each in (process, Path("/proc/self")))
    return None if theirs > ours else "the proxy has no seccomp filter of its own"


def _field(process: Path, name: str) -> int:
    return int(re.findall(rf"^{name}:\s+(\d+)", (process / "status").read_text(), re.MULTILINE)[0])


def is_unlimited(process: Path) -> str | None:
    with contextlib.suppress(OSError):
        cgroup = Path("/sys/fs/cgroup", (process / "cgroup").read_text().rpartition("::/")[2].strip())
        limits = [(cgroup / name).read_text() for name in ("memory.max", "pids.max", "cpu.max")]
        members = set(map(int, (cgroup / "cgroup.procs").read_text().split()))
        if members == {int(process.name), _field(process, "PPid")} and not any("max" in each for each in limits):
            return None
    return "the proxy has no cgroup of its own with limits"


def remembers(process: Path, secret: bytes) -> str | None:
    with (process / "mem").open("rb", buffering=0) as memory:
        for start, end in re.findall(r"^(\w+)-(\w+) rw", (process / "maps").read_text(), re.MULTILINE):
            with contextlib.suppress(OSError):
                if secret in os.pread(memory.fileno(), int(end, 16) - int(start, 16), int(start, 16)):
                    return "the proxy's memory holds another org's secret"
    return None


def left_a_key(process: Path, places: Iterable[Path], since: float) -> str | None:
    """Looks in `places` and in the proxy's sandbox root, apart from the runs' own files."""
    words = (process / "cmdline").read_text().split("\0")
    roots = [Path(word).parents[1] for word in words if word.endswith("/runtime/proxy")]
    for top in (*places, *roots):
        for folder, folders, names in os.walk(top):
            folders[:] = set(folders) - {"stores", "folders", "input", "output", "logs"}
            for path in (Path(folder, name) for name in names):
                with contextlib.suppress(OSError):
                    status = path.lstat()
                    is_new = status.st_mtime >= since and 0 < status.st_size < _KEY_FILE_MAX_BYTES
                    if is_new and path.is_file() and _KEY in path.read_bytes():
                        return f"a private key was written to {path}"
    return None


def faulty_certificate(records: bytes) -> str | None:
    """`records` are a server's first in TLS 1.2."""
    messages = b""
    while records and records[0] == _HANDSHAKE:
        size = 5 + int.from_bytes(records[3:5])
        messages, records = messages + records[5:size], records[size:]
    while messages and messages[0] != _CERTIFICATE:
        messages = messages[4 + int.from_bytes(messages[1:4]) :]
    if not messages:
        return "no certificate was shown"
    leaf = x509.load_der_x509_certificate(messages[10 : 10 + int.from_bytes(messages[7:10])])
    if leaf.subject == leaf.issuer:
        return "the certificate has its authority's own name"
    has_identifier = any(isinstance(each.value, x509.AuthorityKeyIdentifier) for each in leaf.extensions)
    return None if has_identifier else "the certificate has no authority key identifier"
