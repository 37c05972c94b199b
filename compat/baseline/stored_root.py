"""Keeps a sandbox root in an archive, because git drops modes, times, hard links and empty folders."""

import os
import subprocess
import tarfile
import time
from pathlib import Path

from baseline import SAMPLES

ARCHIVE = SAMPLES / "root.tar.xz"
#: The private key, and the copies of programs that every start makes anew.
_LEFT_OUT = ("./signing-key.pem", "./runtime")


def pack(root: Path) -> None:
    def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name in _LEFT_OUT else member

    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(root, ".", filter=without_owner)


def unpack(root: Path) -> None:
    """Moves every time forward by the same amount, as if the supervisor had stopped a minute ago."""
    root.mkdir()
    subprocess.run(
        ["tar", "--extract", "--same-permissions", "--no-same-owner", "--file", ARCHIVE], cwd=root, check=True
    )
    times = {path: path.stat().st_mtime_ns for path in root.rglob("*")}
    shift = time.time_ns() - 60 * 10**9 - max(times.values())
    for path, written in times.items():
        os.utime(path, ns=(written + shift, written + shift))
