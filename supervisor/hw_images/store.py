"""Puts images into a sandbox root, whole or not at all, and takes them out again."""

import contextlib
import fcntl
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path

from hw_images.copying import LEFT_OUT, Copy
from hw_images.jail import Jail
from hw_images.progress import Step, say
from hw_images.sources import Unpacked
from hw_spec.errors import InputError, refuse
from hw_spec.hashing import canonical
from hw_spec.text import encodable, quoted
from hw_spec.wire import Version1, WireModel, read_file
from hw_supervisor import linux
from hw_supervisor.host import root as roots
from hw_supervisor.host.paths import impassable
from hw_supervisor.runtimes.images import CONFIG, TREE, ImageConfig, digest_of, folder_of

_NOTE, _DRAFT = "note.json", ".draft-"
#: Each is a mount or a link in every launch.
_TOP_ENTRIES_MAX = 64


class Note(WireModel):
    note_version: Version1
    source: str
    added_at: str
    size_bytes: int
    entries: int


class Store:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._folder = self.root / "images"

    def digests(self) -> list[str]:
        if not self.root.is_dir():
            raise refuse("--root", f"{self.root} is not a folder; name the sandbox root")
        names = os.listdir(self._folder) if self._folder.exists() else []
        return sorted(f"sha256:{name}" for name in names if re.fullmatch("[0-9a-f]{64}", name))

    def find(self, start: str) -> str:
        """The one image whose digest begins so."""
        begins = "sha256:" + start.removeprefix("sha256:")
        found = [digest for digest in self.digests() if digest.startswith(begins) and begins != "sha256:"]
        if len(found) != 1:
            raise refuse("", f"{len(found) or 'no'} images have the digest {quoted(start)}; see `runtime list`")
        return found[0]

    def note(self, digest: str) -> Note | None:
        with contextlib.suppress(InputError):
            return Note.from_json(read_file(folder_of(self.root, digest) / _NOTE))
        return None

    def is_intact(self, digest: str) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return digest_of(folder_of(self.root, digest), self.root.stat().st_uid) == digest
        return False

    def is_in_use(self, digest: str) -> bool:
        with _locked(folder_of(self.root, digest)) as is_ours:
            return not is_ours

    def add(self, source: str, unpack: Callable[[Jail], Unpacked], max_bytes: int) -> str:
        """Returns the digest. An image that is there already stays, unless it has changed."""
        os.umask(0o022)
        with self._draft(self._prepared()) as draft, self._draft(self._open_place()) as scratch:
            unpacked = unpack(Jail(scratch, max_bytes))
            if self.root.is_relative_to(unpacked.folder):
                raise refuse("", f"{unpacked.folder} holds the sandbox root; name a folder that has only the image")
            _write(image := draft / "image", source, unpacked, max_bytes)
            Step("hashing")
            digest = digest_of(image, os.geteuid())
            if not self.is_intact(digest):
                with contextlib.suppress(FileNotFoundError):
                    folder_of(self.root, digest).rename(draft / "changed")
                try:
                    image.rename(folder_of(self.root, digest))
                except OSError:
                    if not self.is_intact(digest):  # another command may have added the same just now
                        raise
        return digest

    def remove(self, digest: str) -> None:
        with self._draft(self._folder) as draft, _locked(folder := folder_of(self.root, digest)) as is_ours:
            if not is_ours:
                advice = "take it out of the manifest, reload the supervisor, and wait for its operations to end"
                raise refuse("", f"{digest} is in use; {advice}")
            folder.rename(draft / "removed")

    def _prepared(self) -> Path:
        roots.prepare_for_images(self.root)
        self._folder.mkdir(0o755, exist_ok=True)
        return self._folder

    def _open_place(self) -> Path:
        """Where the tools' uid can reach. That is the images' own disk, for any root that sandboxes can use."""
        if os.geteuid() == 0 and (closed := impassable(self._folder / "x")):
            say(f"no sandbox can use this root while {closed} is closed to other users")
            return Path("/var/tmp")
        return self._folder

    @contextlib.contextmanager
    def _draft(self, parent: Path) -> Iterator[Path]:
        """A folder that is removed afterwards, or by the next command if this one is killed."""
        guard = os.open(parent, linux.FOLDER)
        with contextlib.ExitStack() as stack:
            try:
                fcntl.flock(guard, fcntl.LOCK_EX)  # so that no draft is taken for stale before it is locked
                for stale in self._folder.glob(f"{_DRAFT}*"):
                    with contextlib.suppress(FileNotFoundError), _locked(stale) as is_ours:
                        if is_ours:
                            _delete(stale)
                draft = Path(tempfile.mkdtemp(prefix=_DRAFT, dir=parent))
                stack.enter_context(_locked(draft))
                stack.callback(_delete, draft)
            finally:
                os.close(guard)
            draft.chmod(0o711)
            yield draft


def _write(image: Path, source: str, unpacked: Unpacked, max_bytes: int) -> None:
    copy = Copy("copying", tree := image / TREE, max_bytes, LEFT_OUT)
    copy.tree(unpacked.folder)
    for remark, count in sorted((+copy.remarks).items()):
        say(remark + (f" ({count} times)" if count > 1 else ""))
    if not copy.budget.size_bytes:
        raise refuse("", "it holds no files; name a root file system, whose top has folders such as usr")
    for name in ("etc", "var"):  # a sandbox mounts things there, which must not go through a link
        if (tree / name).is_symlink() or (tree / name).is_file():
            raise refuse("", f"its /{name} is not a folder; make it one")
    (tree / "var/tmp").mkdir(parents=True)
    tops = list(tree.iterdir())
    texts = [each.name + (os.readlink(each) if each.is_symlink() else "") for each in tops]
    if len(tops) > _TOP_ENTRIES_MAX or not all(map(str.isprintable, texts)):
        advice = "is it a root file system? Move the rest into a folder such as /opt"
        raise refuse("", f"its top may have {_TOP_ENTRIES_MAX} entries, with printable names; {advice}")
    if not {"bin", "usr"} & {each.name for each in tops}:
        say("it has no /bin and no /usr, so its runtime needs a `path`")
    for folder, _, _ in os.walk(tree):
        os.chmod(folder, 0o555)

    env = {name: value for name, value in sorted(unpacked.env.items()) if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)}
    config = ImageConfig.from_wire({"imageVersion": 1, "env": env}, "the image's configuration")
    facts = {"size_bytes": copy.budget.size_bytes, "entries": copy.budget.entries}
    now = datetime.now(UTC).isoformat(timespec="seconds")
    note = Note(note_version=1, source=encodable(source), added_at=now, **facts)
    for name, content in ((CONFIG, canonical(config.to_wire())), (_NOTE, note.to_json())):
        (image / name).write_bytes(content)
        (image / name).chmod(0o444)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """False if a supervisor, or another command, holds it."""
    fd = os.open(folder, linux.FOLDER)
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True
    finally:
        os.close(fd)


def _delete(folder: Path) -> None:
    """By coreutils, which follow no link and go to any depth. A Ctrl-C does not reach them."""
    opening = [] if os.geteuid() == 0 else [["chmod", "-R", "u+rwX"]]
    for argv in (*opening, ["rm", "-rf", "--one-file-system"]):
        subprocess.run([*argv, "--", folder], start_new_session=True)
