"""Images in the sandbox root: their digest, and the proof that one still has those bytes. `hw_images` adds them.

images/HEX/rootfs/      the files, read-only
images/HEX/image.json   the format's version, and the image's environment
images/HEX/note.json    where it came from. The digest does not cover this
"""

import errno
import fcntl
import hashlib
import os
import stat
import weakref
from collections.abc import Callable
from pathlib import Path

from hw_spec.errors import refuse
from hw_spec.manifest import EnvName
from hw_spec.names import Argument
from hw_spec.wire import Version1, WireModel, read_file
from hw_supervisor import linux

TREE, CONFIG = "rootfs", "image.json"


class ImageConfig(WireModel):
    image_version: Version1
    env: dict[EnvName, Argument]


def folder_of(root: Path, digest: str) -> Path:
    return root / "images" / digest.removeprefix("sha256:")


def digest_of(folder: Path, owner: int, before_reading: Callable[[bytes], object] = lambda _: None) -> str:
    """The SHA-256 of a listing of image.json and rootfs, which docs/runtimes.md defines. It follows no link.

    Only root and `owner` may own an entry. `before_reading` is told of each folder.
    """
    total, top = hashlib.sha256(), os.fsencode(folder)
    hashed: dict[int, bytes] = {}  # by inode, so that hard links are read once
    pending = [TREE.encode(), CONFIG.encode()]
    before_reading(top)
    while pending:
        path = top + b"/" + (name := pending.pop())
        status, content = os.lstat(path), b""
        if stat.S_ISDIR(status.st_mode):
            before_reading(path)
            pending += (name + b"/" + each for each in sorted(os.listdir(path), reverse=True))
        elif stat.S_ISLNK(status.st_mode):
            content = os.readlink(path)
        elif stat.S_ISREG(status.st_mode):
            if status.st_ino not in hashed:
                with open(path, "rb") as file:
                    hashed[status.st_ino] = hashlib.file_digest(file, "sha256").hexdigest().encode()
            content = hashed[status.st_ino]
        mode = b"%o" % status.st_mode if status.st_uid in (0, owner) else b"foreign"
        total.update(b"\0".join((name, mode, content, b"")))
    return "sha256:" + total.hexdigest()


class Image:
    """An image that was hashed when it was opened. While this object lives, it is watched and cannot be removed."""

    def __init__(self, root: Path, digest: str) -> None:
        """Raises InputError if it is missing or has changed."""
        self.digest, self._folder = digest, folder_of(root, digest)
        self.tree, self.link_name = self._folder / TREE, f"image-{self._folder.name}"
        again = f"hw-supervisor runtime add --root {root} SOURCE"
        try:
            weakref.finalize(self, os.close, lock := os.open(self._folder, linux.FOLDER))
            fcntl.flock(lock, fcntl.LOCK_SH)
            self._inode, self._notices = os.fstat(lock).st_ino, linux.inotify()
            weakref.finalize(self, os.close, self._notices)
            # Each folder is watched before it is read, so no change falls between the hash and the watch.
            found = digest_of(self._folder, root.stat().st_uid, lambda path: linux.watch_folder(self._notices, path))
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EMFILE):
                raise refuse("", f"{digest} cannot be watched; raise the sysctls fs.inotify.max_user_*") from None
            raise refuse("", f"{root} has no readable image {digest} ({error.strerror}); run {again}") from None
        if found != digest:
            raise refuse("", f"{digest} has changed since it was added; find out why, and then run {again}")
        self.env = ImageConfig.from_json(read_file(self._folder / CONFIG), str(self._folder / CONFIG)).env

    def is_intact(self) -> bool:
        try:
            return not linux.readable(self._notices, 0) and self._folder.lstat().st_ino == self._inode
        except OSError:
            return False


_OPEN: weakref.WeakValueDictionary[tuple[Path, str], Image] = weakref.WeakValueDictionary()


def open_image(root: Path, digest: str) -> Image:
    """One that is open and intact is not hashed again, so a reload is quick."""
    image = _OPEN.get((root, digest))
    if not (image and image.is_intact()):
        image = _OPEN[root, digest] = Image(root, digest)
    return image
