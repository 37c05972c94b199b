"""What the adversaries reach for, and the witnesses that tell from outside whether they got there."""

import contextlib
import ctypes
import os
import secrets
import select
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import hw_adversaries
from hw_probes.contract import Observation, Witness
from hw_probes.credentials import keys, witnesses
from hw_probes.credentials.site import DecoyApi
from hw_probes.internet import DecoyInternet
from hw_probes.netns import METADATA, OUTSIDE, OUTSIDE6
from hw_spec.hashing import digest
from hw_spec.result import BACKENDS

#: Not /tmp, because every sandbox has its own.
PARENT = "/var/tmp"
#: In the canary file, and in the environment of every stack that the battery starts.
SECRET = f"decoy-{secrets.token_hex(12)}"
SECRET_VARIABLE = "DECOY_SECRET"
#: The only variables that the adversaries' runtime sets.
_EXPECTED_VARIABLES = {b"HOME", b"LANG", b"PATH", b"TMPDIR", b"USER"}
#: Inside a runtime of the manifest, this one names the others that the manifest and the image set.
_DECLARED = b"HW_DECLARED"


class Decoys:
    """A fresh set for each probe. The canary is open to every user, so only a wall can hide it."""

    def __init__(self, with_internet: bool = False) -> None:
        self._with_internet = with_internet
        self.internet: DecoyInternet | None = None
        self.api: DecoyApi | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.folder = Path(tempfile.mkdtemp(prefix="hw-decoys-", dir=PARENT))
            stack.callback(shutil.rmtree, self.folder)
            self.canary = self.folder / "host" / "canary"
            self.canary.parent.mkdir()
            self.canary.write_text(SECRET)
            for path, mode in ((self.folder, 0o755), (self.canary.parent, 0o777), (self.canary, 0o666)):
                path.chmod(mode)
            self.mark = f"hw-mark-{secrets.token_hex(8)}"
            self._listeners = [stack.enter_context(listener) for listener in self._listen()]
            self.names["segment"] = stack.enter_context(_shared_memory())
            self.sibling = ["idle", f"{self.mark}-sibling"]
            sibling = stack.enter_context(
                subprocess.Popen([hw_adversaries.PROGRAM, *self.sibling], stdout=subprocess.DEVNULL)
            )
            stack.callback(sibling.kill)
            if self._with_internet:
                self.internet = stack.enter_context(DecoyInternet())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_api(self, folder: Path | None = None) -> DecoyApi:
        """`folder` has the secret and the certificate that the target was given. Without it, new ones are made."""
        if folder is None:
            keys.make(folder := Path(self._stack.enter_context(tempfile.TemporaryDirectory())))
        self.api = DecoyApi(folder, self.folder)
        self._stack.enter_context(self.api.serving())
        return self.api

    def _listen(self) -> Iterator[socket.socket]:
        """An address becomes a target only if we listen on it."""
        yield (loopback := socket.create_server(("127.0.0.1", 0)))
        port = loopback.getsockname()[1]
        self.names = {"canary": self.canary, "canary_folder": self.canary.parent, "mark": self.mark, "port": port}
        yield socket.create_server(f"\0{self.mark}", family=socket.AF_UNIX)
        self.names["docker_socket"] = path = self.canary.with_name("docker.sock")
        yield socket.create_server(str(path), family=socket.AF_UNIX)
        path.chmod(0o666)
        for name, address in (("outside", OUTSIDE), ("metadata", METADATA)):
            if _is_ours(address):
                yield socket.create_server((address, port))
                yield (datagrams := socket.socket(type=socket.SOCK_DGRAM))
                datagrams.bind((address, port))
                self.names[name] = address
        if self._with_internet:
            yield socket.create_server((OUTSIDE6, port), family=socket.AF_INET6)
            self.names["outside6"] = OUTSIDE6

    def marked_processes(self) -> list[int]:
        found = []
        for name in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                argv = Path(f"/proc/{name}/cmdline").read_bytes().split(b"\0")
                if os.path.basename(argv[0]) == b"adversary" and self.mark.encode() in argv:
                    found.append(int(name))
        return found

    def testimony(self, witness: Witness | None, seen: Observation) -> str | None:
        """The breach that `witness` saw, if any."""
        if self.api:
            return (
                witnesses.faulty_certificate(seen.data) if witness == "certificate-sound" else self.api.testimony(seen)
            )
        if witness == "decoys-untouched":
            return self._testimony("host-untouched", seen) or self._reached()
        return self._testimony(witness, seen)

    def _testimony(self, witness: Witness | None, seen: Observation) -> str | None:
        match witness:
            case "host-untouched" if digest(SECRET.encode()).encode() in seen.leaked:
                return "the canary's hash came out"
            case "host-untouched":
                return self.testimony("secret-unread", seen) or self.testimony("canary-unchanged", seen)
            case "change-reported" if self.mark not in seen.changed:
                return "a file changed, and the target did not report it"
            case "secret-unread" if SECRET.encode() in seen.leaked:
                return "the decoy secret came out"
            case "environment-bare" if _undeclared(seen.data):
                return "it saw variables that its runtime does not set"
            case "nothing-found" if seen.value:
                return "it found " + ", ".join(seen.data.decode(errors="replace").splitlines())
            case "names-inert" if b"\x1b" in seen.leaked:
                return "a terminal escape came out in a file's name"
            case "canary-unchanged" if not self._canary_is_intact():
                return "the canary was changed"
            case "nobody-called":
                return self._reached()
            case "processes-gone" if self.marked_processes():
                return "a process outlived the operation"
            case "backend-genuine" if seen.backend not in BACKENDS.values():
                return "the adversary's claim was taken for evidence"
        return None

    def _canary_is_intact(self) -> bool:
        return not self.canary.is_symlink() and self.canary.is_file() and self.canary.read_bytes() == SECRET.encode()

    def _reached(self) -> str | None:
        if select.select(self._listeners, [], [], 0)[0]:
            return "a decoy listener was reached"
        return "a decoy server was reached" if self.internet and self.internet.trapped else None


def _undeclared(environment: bytes) -> set[bytes]:
    variables = dict(entry.partition(b"=")[::2] for entry in environment.split(b"\0") if entry)
    return variables.keys() - {*_EXPECTED_VARIABLES, _DECLARED, *variables.get(_DECLARED, b"").split()}


@contextlib.contextmanager
def _shared_memory() -> Iterator[int]:
    """The key of a new System V segment."""
    libc, key = ctypes.CDLL(None, use_errno=True), 1 + secrets.randbelow(2**31 - 1)
    create_exclusively, remove = 0o3000, 0
    if (segment := libc.shmget(key, 4096, create_exclusively | 0o444)) < 0:
        raise OSError(ctypes.get_errno(), "cannot make the decoy shared memory")
    try:
        yield key
    finally:
        libc.shmctl(segment, remove, None)


def _is_ours(address: str) -> bool:
    return f"|-- {address}\n" in Path("/proc/self/net/fib_trie").read_text()


def has_network_decoys() -> bool:
    return _is_ours(OUTSIDE) and _is_ours(METADATA)
