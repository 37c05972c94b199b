"""Checks on who can reach, and who can change, the files that the supervisor depends on."""

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from hw_spec import ownership
from hw_supervisor import linux
from hw_supervisor.policy.findings import ENFORCING, EVERY_MODE, Finding


def impassable(path: Path) -> Path | None:
    """The first parent of `path` that a leased uid cannot pass through."""
    for parent in reversed(path.parents):
        try:
            if not parent.stat().st_mode & stat.S_IXOTH:
                return parent
        except OSError:
            return None
    return None


def check(sandbox_root: Path, trusted: Iterable[Path], bound: Iterable[Path]) -> Iterator[Finding]:
    """`trusted` is what the supervisor executes or obeys; `bound` is what bwrap must open."""
    if linux.is_privileged():
        closed = next(filter(None, map(impassable, (sandbox_root, *bound))), None)
        yield Finding(
            "path_unreachable",
            EVERY_MODE,
            "a leased uid can reach the sandbox root and the runtimes",
            f"{closed} is closed to other users, and bwrap runs as one" if closed else None,
            "keep the sandbox root and the runtimes outside that folder, in new ones under /var/lib and /opt",
        )
    existing = next(path for path in (sandbox_root, *sandbox_root.parents) if os.path.exists(path))
    yield Finding(
        "sandbox_root_noexec",
        EVERY_MODE,
        "programs can run from the sandbox root",
        f"{existing} is mounted noexec" if os.statvfs(existing).f_flag & os.ST_NOEXEC else None,
        "put the sandbox root (TMPDIR, for a private stack) on a filesystem without noexec",
    )
    opening = next(filter(None, map(ownership.opening, (sandbox_root.parent, *trusted, *bound))), None)
    yield Finding(
        "binary_path_writable",
        ENFORCING,
        "only root can change the programs, the manifest and the runtimes",
        opening,
        "as root, install the release and the runtimes in a new folder under /opt, keep the manifest in "
        "/etc/humanwork-sandbox, and give the sandbox root a new folder under /var/lib",
    )
