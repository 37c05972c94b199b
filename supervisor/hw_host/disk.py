"""Gives the sandbox root a filesystem with project quotas. Only a blank disk is ever formatted."""

import errno
import json
import os
import stat
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from hw_host import units
from hw_host.changes import Changes, Step
from hw_host.programs import run
from hw_spec.errors import refuse

FSTAB = Path("/etc/fstab")
#: So much of each end of a disk must be zeros. Partition tables, RAID, LVM, encryption and archives all begin there.
_END_BYTES = 8 << 20
#: mkfs.xfs refuses less.
_SMALLEST_BYTES = 300 << 20
# With nofail, a host without its disk still boots. The supervisor's unit requires the mount.
_OPTIONS = "prjquota,nodev,nosuid,nofail"


def steps(root: Path, disk: Path | None) -> Iterator[Step]:
    if disk and not (disk.exists() and stat.S_ISBLK(disk.stat().st_mode)):
        raise refuse("--disk", f"{disk} is not a block device; lsblk lists them")
    if os.path.ismount(root):
        _check_mounted(root, disk)
        return
    if root.exists() and any(root.iterdir()):
        raise refuse("", f"{root} holds files, which a disk that is mounted there would hide; move them away")
    listed = _findmnt(root, "--fstab", f"--tab-file={FSTAB}").get("source")
    if listed and (not disk or listed in (str(disk), f"UUID={_signature(disk).get('UUID')}")):
        yield Step(f"mount {root}, as {FSTAB} says", partial(_mount, root))
        return
    if not disk:
        raise refuse("--disk", f"name a blank disk for {root}, or mount a filesystem with project quotas there")
    # An earlier attempt that was killed leaves its line, with a UUID that no disk has.
    if listed and (not listed.startswith("UUID=") or run("blkid", "-t", listed, accepted=(0, 2))):
        raise refuse("--disk", f"{FSTAB} already gives {root} the disk {listed}; leave out --disk, or remove that line")
    _require_blank(disk)
    identity = listed.removeprefix("UUID=") if listed else str(uuid.uuid4())
    if not listed:
        yield Step(f"add {root} to {FSTAB}", partial(_list, root, identity))
    yield Step(f"format the blank disk {disk} as XFS", partial(_format, disk, identity))
    yield Step(f"mount it at {root}, with project quotas", partial(_mount, root))


def _findmnt(root: Path, *options: str) -> dict[str, str]:
    printed = run("findmnt", "--json", "--nofsroot", *options, "--mountpoint", root, accepted=(0, 1))
    return json.loads(printed)["filesystems"][-1] if printed.strip() else {}


def _check_mounted(root: Path, disk: Path | None) -> None:
    mount = _findmnt(root.resolve())
    if disk and disk.stat().st_rdev != root.stat().st_dev:
        raise refuse("--disk", f"{root} is already on {mount['source']}; leave out --disk to keep it there")
    if "prjquota" not in mount["options"].split(","):
        raise refuse("", f"{root} is mounted without project quotas; mount it with the option prjquota")


def _signature(disk: Path) -> dict[str, str]:
    """What blkid finds on the disk itself, and not in its cache."""
    printed = run("blkid", "--probe", "--output=export", disk, accepted=(0, 2, 8))
    return dict(line.split("=", 1) for line in printed.splitlines() if "=" in line)


def _open(disk: Path, flags: int) -> int:
    try:
        return os.open(disk, flags | os.O_EXCL)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        raise refuse("--disk", f"{disk} is in use, as a mount, swap, or part of a volume; name a blank disk") from None


def _ends(descriptor: int) -> tuple[int, int]:
    return 0, os.lseek(descriptor, 0, os.SEEK_END) - _END_BYTES


def _require_blank(disk: Path) -> None:
    with open(_open(disk, os.O_RDONLY), "rb") as file:
        if (size := file.seek(0, os.SEEK_END)) < _SMALLEST_BYTES:
            raise refuse("--disk", f"{disk} has {size >> 20} MiB, and needs {_SMALLEST_BYTES >> 20}; name a larger one")
        has_bytes = any(os.pread(file.fileno(), _END_BYTES, offset).strip(b"\0") for offset in _ends(file.fileno()))
    found = _signature(disk)
    if (kind := found.get("TYPE") or found.get("PTTYPE")) or has_bytes:
        what = f"{kind} data" if "TYPE" in found else f"a {kind} partition table" if kind else "data of no known kind"
        raise refuse("--disk", f"{disk} holds {what}; name a blank disk, or erase this one yourself")


def _list(root: Path, identity: str, changes: Changes) -> None:
    line = f"UUID={identity} {root} xfs {_OPTIONS} 0 2\n".encode()
    with units.reloading(changes):
        if FSTAB.exists():
            changes.edit(FSTAB, FSTAB.read_bytes().removesuffix(b"\n") + b"\n" + line)
        else:
            changes.write(FSTAB, line)


def _format(disk: Path, identity: str, changes: Changes) -> None:
    _require_blank(disk)  # again, since the way back erases it
    changes.on_undo(partial(_blank, disk))
    run("mkfs.xfs", "-q", "-m", f"uuid={identity}", disk)


def _blank(disk: Path) -> None:
    with open(_open(disk, os.O_WRONLY), "wb") as file:
        for offset in _ends(file.fileno()):
            os.pwrite(file.fileno(), bytes(_END_BYTES), offset)
        os.fsync(file.fileno())


def _mount(root: Path, changes: Changes) -> None:
    changes.make_folder(root)
    changes.on_undo(lambda: os.path.ismount(root) and run("umount", root))
    run("mount", "--fstab", FSTAB, root)
    if not os.path.ismount(root):  # with nofail, that is no error to mount
        raise refuse("--disk", f"the disk that {FSTAB} gives {root} is not there; attach it, or name a blank one")
    _check_mounted(root, None)
