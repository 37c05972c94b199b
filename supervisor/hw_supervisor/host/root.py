"""The sandbox root: the one folder that the supervisor writes to.

layout-version   marks the folder as ours, and is locked while a supervisor uses it
runtime/         the native programs and each runtime's /etc, made anew at every start
signing-key.pem  the host key, unless the configuration names another
sequence         the end of the numbers that results have been given
reserve/         room that is kept free, so that a run can be closed on a full disk
pool/            one slot for each sandbox that waits for an operation
runs/            one slot for each operation in flight
folders/         the lasting folders
stores/          the files and the results that runs keep
images/          what `hw-supervisor runtime add` has put there. The daemon only reads it
"""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from hw_spec.errors import refuse

_MARKER = "layout-version"
_VERSION = b"1\n"


def _require_ours_or_empty(path: Path, field: str) -> None:
    names = set(os.listdir(path)) - {"lost+found", "aquota.project"}
    if names and _MARKER not in names:
        raise refuse(field, f"{path} holds other files; choose an empty or a new folder")


def prepare_for_images(path: Path) -> None:
    """Marks a new root, so that a supervisor takes it although it holds images. One may be running there."""
    path.mkdir(parents=True, exist_ok=True)
    _require_ours_or_empty(path, "--root")
    with contextlib.suppress(FileExistsError), open(path / _MARKER, "xb") as marker:
        os.fchmod(marker.fileno(), 0o600)
        os.fchown(marker.fileno(), path.stat().st_uid, -1)
        marker.write(_VERSION)
        path.chmod(0o711)


class Root:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.runtime = self.path / "runtime"
        self.runs = self.path / "runs"
        self.pool = self.path / "pool"
        self.reserve = self.path / "reserve"
        self.sequence = self.path / "sequence"
        self.stores = self.path / "stores"
        self.folders = self.path / "folders"
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = self._claim()
            # A leased uid may pass through to its own slot, and list nothing on the way.
            self.path.chmod(0o711)
            shutil.rmtree(self.runtime, ignore_errors=True)
            self.runtime.mkdir(0o711)
            self.runs.mkdir(0o711, exist_ok=True)
            self.pool.mkdir(0o711, exist_ok=True)
            self.stores.mkdir(0o700, exist_ok=True)
        except OSError as error:
            message = f"cannot use {error.filename or path}: {error.strerror}; choose a folder that is yours"
            raise refuse("supervisor.root", message) from None

    def _claim(self) -> int:
        """Start-up deletes what it finds in runs/, so the folder must be ours and ours alone."""
        _require_ours_or_empty(self.path, "supervisor.root")
        if self.path.stat().st_uid != os.geteuid():
            raise refuse("supervisor.root", f"{self.path} belongs to another user; choose a new folder of your own")
        fd = os.open(self.path / _MARKER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            message = f"another supervisor is using {self.path}; stop it, or choose another folder"
            raise refuse("supervisor.root", message) from None
        if not (version := os.read(fd, 64)):
            os.write(fd, _VERSION)
        elif version != _VERSION:
            os.close(fd)
            raise refuse("supervisor.root", f"a newer release wrote {self.path}; upgrade, or choose another")
        return fd

    def close(self) -> None:
        os.close(self._lock)
