"""Builds the guest's disk: a cached Debian system, with this build installed into it."""

import fcntl
import hashlib
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

SUITE = "bookworm"
PACKAGES = (
    # The system.
    *("systemd-sysv", "udev", "dbus", "linux-image-cloud-amd64", "kmod", "e2fsprogs", "iproute2", "procps"),
    # What docs/deploy.md asks apt for. The guest has no network, so they must be there already.
    *("bubblewrap", "ca-certificates", "curl", "libseccomp2", "openssh-client", "python3-venv", "xfsprogs"),
    # What the ordinary workloads run, but for Java: emulated, it would not start within the default timeout.
    *("gcc", "libc6-dev", "git", "make", "nodejs", "netbase"),
)
_UNWANTED = ("/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*")


@dataclass(frozen=True)
class Image:
    kernel: Path
    initrd: Path
    disk: Path


def base_system(cache: Path) -> Path:
    """A tar file, built once for each list of packages. Delete the cache for newer versions."""
    key = hashlib.sha256(repr((SUITE, PACKAGES, _UNWANTED)).encode()).hexdigest()[:16]
    archive = cache / f"{SUITE}-{key}.tar"
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            _bootstrap(archive)
    return archive


def _bootstrap(archive: Path) -> None:
    print("lab: building the Debian guest, which takes a few minutes the first time", flush=True)
    draft = archive.with_suffix(".draft.tar")
    options = ["--quiet", "--variant=apt", "--architectures=amd64", f"--include={','.join(PACKAGES)}"]
    options += ["--dpkgopt=force-unsafe-io", *(f"--dpkgopt=path-exclude={path}" for path in _UNWANTED)]
    subprocess.run(["mmdebstrap", *options, SUITE, str(draft)], check=True)
    for stale in set(archive.parent.glob(f"{SUITE}-*.tar")) - {draft}:
        stale.unlink()
    draft.rename(archive)


def assemble(base: Path, payload: Path, work: Path) -> Image:
    """Copies `payload` to /lab, and runs its install.sh in a chroot: emulation would take minutes."""
    tree = work / "tree"
    tree.mkdir()
    subprocess.run(["tar", "-xf", str(base), "--numeric-owner", "-C", str(tree)], check=True)
    shutil.copytree(payload, tree / "lab")
    environment = ["env", "-i", "PATH=/usr/sbin:/usr/bin", "LANG=C.UTF-8"]
    subprocess.run(["unshare", "--net", "chroot", str(tree), *environment, "sh", "-eu", "/lab/install.sh"], check=True)
    image = Image(work / "vmlinuz", work / "initrd.img", work / "root.img")
    shutil.copy(next(tree.glob("boot/vmlinuz-*")), image.kernel)
    shutil.copy(next(tree.glob("boot/initrd.img-*")), image.initrd)
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-d", str(tree), str(image.disk), "6G"], check=True)
    shutil.rmtree(tree)
    return image
