"""Builds the guest's disk: a cached Debian system, with this build installed into it."""

import fcntl
import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from hw_probes.lab import foreign
from hw_probes.lab.systems import System

SUITE = "bookworm"
_UNWANTED = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*")
_IN_A_CHROOT = """
mount --rbind /dev "$0/dev"
exec chroot "$0" env -i PATH=/usr/sbin:/usr/bin LANG=C.UTF-8 sh -eu /lab/before-boot.sh
"""


@dataclass(frozen=True)
class Image:
    kernel: Path
    initrd: Path
    disk: Path


def base_system(system: System, cache: Path) -> Path:
    """A tar file, built once for each list of packages. Delete the cache for newer versions."""
    key = hashlib.sha256(repr((SUITE, system.packages, _UNWANTED)).encode()).hexdigest()[:16]
    archive = cache / system.name / f"{key}.tar"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with archive.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            _bootstrap(system, archive)
    return archive


def _bootstrap(system: System, archive: Path) -> None:
    print(f"lab: building the guest {system.name}, which takes a few minutes the first time", flush=True)
    draft = archive.with_suffix(".draft.tar")
    options = ["--quiet", "--mode=unshare", "--variant=apt", f"--include={','.join(system.packages)}"]
    options += [f"--architectures={system.processor.architecture}", "--skip=check/qemu"]
    options += ["--dpkgopt=force-unsafe-io", *(f"--dpkgopt=path-exclude={path}" for path in _UNWANTED)]
    foreign.run(["mmdebstrap", *options, SUITE, str(draft)], system.processor.machine)
    for stale in set(archive.parent.glob("*.tar")) - {draft}:
        stale.unlink()
    draft.rename(archive)


def assemble(system: System, base: Path, payload: Path, work: Path) -> Image:
    """Copies `payload` to /lab, and runs its before-boot.sh in a chroot: emulation would take minutes."""
    tree = work / "tree"
    tree.mkdir()
    subprocess.run(["tar", "-xf", str(base), "--numeric-owner", "-C", str(tree)], check=True)
    shutil.copytree(payload, tree / "lab", symlinks=True)
    foreign.run(["unshare", "--net", "--mount", "sh", "-ec", _IN_A_CHROOT, str(tree)], system.processor.machine)
    image = Image(work / "vmlinuz", work / "initrd.img", work / "root.img")
    shutil.copy(next(tree.glob("boot/vmlinuz-*")), image.kernel)
    shutil.copy(next(tree.glob("boot/initrd.img-*")), image.initrd)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", str(tree), str(image.disk), "8G"], check=True)
    shutil.rmtree(tree)
    return image
