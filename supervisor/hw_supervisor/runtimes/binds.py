"""Which host paths a runtime may bind, judged by where they really lead and by what they hold."""

import glob
import os
import pwd
from collections.abc import Iterator
from pathlib import PurePosixPath

from hw_spec.errors import refuse
from hw_spec.manifest import Runtime
from hw_supervisor.policy.profile import Bind

#: What the dynamic loader and TLS clients need. Every runtime gets those that the host has. The
#: ones that an update of the host changes are bound, so that a sandbox sees the change at once.
ALWAYS_BOUND = ("/etc/ld.so.cache", "/etc/pki", "/etc/ssl/certs")
ALWAYS_COPIED = ("/etc/ca-certificates", "/etc/ld.so.conf", "/etc/ld.so.conf.d")

#: Neither these, nor anything in them, nor any folder that holds them.
_FORBIDDEN_TREES = {
    "/home": "the host's homes",
    "/root": "a home",
    "/run": "the host's sockets",
    "/var/run": "the host's sockets",
    "/var/lib/docker": "Docker's state",
    "/var/lib/cloud": "cloud credentials",
    "/var/lib/kubelet": "cluster credentials",
    "/proc": "the host's processes",
    "/sys": "the host's kernel settings",
    "/dev": "the host's devices",
    "/etc/gshadow": "the host's secrets",
    "/etc/humanwork-sandbox": "the service's own secrets",
    "/etc/kubernetes": "cluster credentials",
    "/etc/shadow": "the host's secrets",
    "/etc/ssh": "the host's keys",
    "/etc/ssl/private": "the host's keys",
}

#: Forbidden wherever they are found.
_FORBIDDEN_NAMES = {
    ".ssh": "SSH keys",
    ".gnupg": "private keys",
    ".aws": "cloud credentials",
    ".azure": "cloud credentials",
    ".boto": "cloud credentials",
    ".kube": "cluster credentials",
    "application_default_credentials.json": "cloud credentials",
    "credentials.db": "cloud credentials",
    ".docker": "Docker's credentials",
    "docker.sock": "the Docker socket",
    ".git": "a repository",
    ".git-credentials": "credentials",
    ".netrc": "credentials",
    ".pgpass": "credentials",
    ".pypirc": "credentials",
    **{f"id_{kind}": "an SSH key" for kind in ("dsa", "ecdsa", "ecdsa_sk", "ed25519", "ed25519_sk", "rsa")},
}
#: Only as files: a folder named .env is a virtualenv.
_FORBIDDEN_FILES = dict.fromkeys((".env", ".env.local", ".env.production", ".envrc"), "an application's secrets")

#: The sandbox makes these itself, so no bind may cover them.
_RESERVED = ("/workspace", "/runtime", "/etc/passwd", "/etc/group", "/etc/nsswitch.conf", "/etc/hosts")

#: /usr has too many files to read at every start, and belongs to the package manager.
_USR_SCAN_DEPTH = 1


class MountPolicy:
    def __init__(self, sandbox_root: str, secrets: tuple[str, ...] = ()) -> None:
        trees = _FORBIDDEN_TREES | {sandbox_root: "the sandbox root, with other runs' files"}
        trees |= dict.fromkeys(secrets, "the service's own secrets") | dict.fromkeys(_homes(), "a home")
        self._trees = trees | {os.path.realpath(path): what for path, what in trees.items()}
        self._clean: set[str] = set()

    def binds(self, name: str, runtime: Runtime, source: str) -> tuple[Bind, ...]:
        """The runtime's binds on this host, parents first. Raises InputError for a forbidden one."""
        optional = _present(*runtime.optional_binds, *ALWAYS_BOUND)
        checked = self._check(runtime.binds, f"runtimes.{name}.binds", source)
        return tuple(sorted(checked | self._check(optional, f"runtimes.{name}.optionalBinds", source)))

    def copies(self, name: str, runtime: Runtime, source: str) -> tuple[Bind, ...]:
        return tuple(sorted(self._check(_present(*runtime.copies, *ALWAYS_COPIED), f"runtimes.{name}.copies", source)))

    def forbids(self, path: str) -> bool:
        """Judges by the path alone."""
        parts = path.split("/")
        is_named = any(part in _FORBIDDEN_NAMES for part in parts) or parts[-1] in _FORBIDDEN_FILES
        return is_named or any(_overlap(path, tree) for tree in self._trees)

    def _check(self, paths: list[str], key: str, source: str) -> set[Bind]:
        for path in paths:
            if objection := self.objection(path):
                raise refuse(key, objection, source)
        return {Bind(path, os.path.realpath(path)) for path in paths}

    def objection(self, path: str) -> str | None:
        if path in self._clean:
            return None
        real = os.path.realpath(path)
        for found, what in self._exposed(path, real):
            return f"binding {path!r} would expose {what} ({found!r}); copy what is needed to a folder of its own"
        if path == "/tmp" or any(_overlap(path, reserved) for reserved in _RESERVED):
            return f"{path!r} is a place that the sandbox makes itself; use another folder, such as one in /opt"
        if not os.path.exists(real):
            return f"{path!r} does not exist; create it, or list it in optionalBinds"
        self._clean.add(path)
        return None

    def _exposed(self, path: str, real: str) -> Iterator[tuple[str, str]]:
        for spelling in (path, real):
            yield from ((tree, what) for tree, what in self._trees.items() if _overlap(spelling, tree))
            parts = PurePosixPath(spelling).parts
            yield from ((spelling, _FORBIDDEN_NAMES[part]) for part in parts if part in _FORBIDDEN_NAMES)
        if os.path.isdir(real):
            yield from _search(real, _USR_SCAN_DEPTH if real == "/usr" else None)
        elif os.path.exists(real) and not os.path.isfile(real):
            yield real, "a socket, pipe or device"
        else:
            yield from ((real, _FORBIDDEN_FILES[name]) for name in _FORBIDDEN_FILES.keys() & {os.path.basename(real)})


def _present(*patterns: str) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(pattern) if os.path.exists(path)]


def _search(top: str, depth: int | None) -> Iterator[tuple[str, str]]:
    """A read-only bind does not stop `connect`, so any socket in it is a way out."""
    pending = [(top, 0)]
    while pending:
        folder, level = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        for entry in entries:
            if entry.name in _FORBIDDEN_NAMES:
                yield entry.path, _FORBIDDEN_NAMES[entry.name]
            elif entry.is_dir(follow_symlinks=False):
                if level != depth:
                    pending.append((entry.path, level + 1))
            elif entry.name in _FORBIDDEN_FILES:
                yield entry.path, _FORBIDDEN_FILES[entry.name]
            elif not entry.is_symlink() and not entry.is_file():
                yield entry.path, "a socket, pipe or device"


def _homes() -> set[str]:
    """System accounts have homes such as /bin and /, which are nobody's."""
    people = (user for user in pwd.getpwall() if user.pw_uid == 0 or 1000 <= user.pw_uid < 60000)
    return {user.pw_dir for user in people if user.pw_dir.startswith("/") and user.pw_dir != "/"}


def _overlap(one: str, other: str) -> bool:
    """Whether either of two normalised absolute paths is, or holds, the other."""
    first, second = one.rstrip("/") + "/", other.rstrip("/") + "/"
    return first.startswith(second) or second.startswith(first)
