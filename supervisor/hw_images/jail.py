"""Runs skopeo, umoci, tar and pip without privilege, where they can write only to a scratch folder."""

import contextlib
import os
import select
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hw_images import budget
from hw_images.progress import Step
from hw_spec.errors import refuse
from hw_spec.text import inert

#: Under root the tools get this uid, which no account and no sandbox has.
_UID = 1_899_999_998
#: The scratch folder, as the tools see it.
INSIDE = "/scratch"
_PATH = "/usr/local/bin:/usr/bin:/bin"
_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_FOR_THE_NETWORK = ("/etc", "/run/systemd/resolve")
_PASSED_ON = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "PIP_", "REQUESTS_CA_BUNDLE", "SSL_CERT_")
_POLL_SECONDS = 0.1
#: A source is on the disk beside what it unpacks to, and skopeo may keep it twice.
_COPIES = 3
_LINE_MAX_BYTES = 1 << 16


class Jail:
    def __init__(self, scratch: Path, max_bytes: int) -> None:
        """`scratch` is a new folder that other users can pass through."""
        self._scratch, self.folder, self.max_bytes = scratch, scratch / "jail", max_bytes
        self.folder.mkdir(0o700)
        self.give(self.folder)

    def give(self, path: Path) -> None:
        """Makes the tools the owner of something of ours in `folder`, and of all that is in it."""
        if os.geteuid() == 0:
            for each in (path, *path.rglob("*")):
                os.chown(each, _UID, _UID, follow_symlinks=False)

    def run(
        self, name: str, argv: Sequence[str], online: bool = False, on_line: Callable[[bytes], None] | None = None
    ) -> None:
        """Raises InputError if the tool fails, or writes more than the disk or the limit allows."""
        if not shutil.which(argv[0], path=_PATH) and not argv[0].startswith(INSIDE):
            raise refuse("", f"this needs {argv[0]}; install it, as with apt-get install {os.path.basename(argv[0])}")
        step, free_before, pending = Step(name), budget.free_bytes(self._scratch), b""
        with (
            tempfile.TemporaryFile(dir=self._scratch) as errors,
            self._start(argv, online, errors.fileno()) as (tool, out),
        ):
            while True:
                if select.select([out], [], [], _POLL_SECONDS)[0]:
                    if not (piece := os.read(out, 1 << 16)):
                        break
                    *lines, pending = (pending + piece).split(b"\n")
                    pending = pending[:_LINE_MAX_BYTES]
                    for line in lines if on_line else ():
                        on_line(line)  # type: ignore[misc]
                budget.require_room(self._scratch)
                # Only a backstop, since others write to the disk too: the listing and the last copy count exactly.
                step.at(written := free_before - budget.free_bytes(self._scratch))
                budget.Budget(self.max_bytes).take(written // _COPIES - (1 << 28))
            if tool.wait() != 0:
                budget.require_room(self._scratch)
                said = os.pread(errors.fileno(), 1000, max(0, os.fstat(errors.fileno()).st_size - 1000))
                cause = inert(" ".join(said.decode(errors="replace").split())) or f"exit status {tool.returncode}"
                raise refuse("", f"{name} failed: {cause}")

    @contextlib.contextmanager
    def _start(self, argv: Sequence[str], online: bool, errors: int) -> Iterator[tuple[subprocess.Popen[bytes], int]]:
        options = ["--unshare-all", "--unshare-user", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        for path in (*_SYSTEM, *(_FOR_THE_NETWORK if online else ())):
            options += ["--ro-bind-try", path, path]
        options += ["--share-net"] * online + ["--proc", "/proc", "--dev", "/dev"]
        for place in (INSIDE, "/tmp", "/var/tmp"):
            options += ["--bind", str(self.folder), place]
        options += ["--remount-ro", "/dev", "--remount-ro", "/", "--chdir", INSIDE]
        as_user: Mapping[str, Any] = {"user": _UID, "group": _UID, "extra_groups": []} if os.geteuid() == 0 else {}
        passed = {name: value for name, value in os.environ.items() if online and name.upper().startswith(_PASSED_ON)}
        with subprocess.Popen(
            [shutil.which("bwrap") or "/usr/bin/bwrap", *options, "--", *argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=passed | {"PATH": _PATH, "HOME": INSIDE, "XDG_RUNTIME_DIR": INSIDE, "LC_ALL": "C"},
            cwd="/",
            **as_user,
        ) as tool:
            out = tool.stdout.fileno() if tool.stdout else -1
            try:
                yield tool, out
            finally:
                tool.kill()
                while os.read(out, 1 << 16):  # until the last process in the jail has gone
                    pass
