"""The files in the host's /etc that are exactly as a Debian package installed them, and so hold no secret of the host.

dpkg and ucf each keep the MD5 of the settings that they installed. A file that has been edited since is left out.
"""

import contextlib
import hashlib
import os
import re
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

_DPKG, _UCF = Path("/var/lib/dpkg/status"), Path("/var/lib/ucf/hashfile")
_FILE_MAX_BYTES = 1 << 20
#: These configure the host and its services. No program in a sandbox needs them.
_OF_THE_HOST = re.compile(
    r"/etc/(alternatives|apparmor|apt|cloud|cron|dbus-1|default|dhcp|dpkg|grub|init|kernel|logcheck|logrotate|modprobe"
    r"|network|pam|polkit|security|selinux|skel|ssl|sudo|sysctl|systemd|udev|update-motd|X11)"
)
#: A package's script may have written an answer of the administrator's, and a private package may ship one.
_SECRET = re.compile(
    rb"PRIVATE KEY-----|^[^#;\n]*?(://[^/\s:@]+:[^/\s@]+@"
    rb"|(pass(word|wd)?|secret|token|api.?key)[\"']?[ \t]*=[ \t\"']*\w)",
    re.IGNORECASE | re.MULTILINE,
)


def read(is_forbidden: Callable[[str], bool], etc: str = "/etc") -> dict[str, bytes | str]:
    """By path, the bytes of each such file, and the target of each link beside them that leads to one or into /usr."""
    files: dict[str, bytes | str] = {}
    for path, md5 in _installed():
        if not _OF_THE_HOST.match(path) and not is_forbidden(path):
            content = _public(etc + path.removeprefix("/etc"))
            is_as_installed = content is not None and hashlib.md5(content, usedforsecurity=False).hexdigest() == md5
            if content is not None and is_as_installed and not _SECRET.search(content):
                files[path] = content
    for top in {path.split("/")[2] for path in files if path.count("/") > 2}:
        for folder, folders, names in os.walk(f"{etc}/{top}"):
            for link in filter(os.path.islink, (f"{folder}/{name}" for name in folders + names)):
                real = os.path.realpath(link)
                if real.startswith("/usr/") or "/etc" + real.removeprefix(etc) in files:
                    files["/etc" + link.removeprefix(etc)] = os.readlink(link)
    return files


def _installed() -> Iterator[tuple[str, str]]:
    """Nothing on a host without dpkg."""
    with contextlib.suppress(FileNotFoundError):
        yield from re.findall(r"\n (/etc/\S+) ([0-9a-f]{32})(?=\n)", os.fsdecode(_DPKG.read_bytes()))
        listed = re.findall(r"^([0-9a-f]{32}) +(/etc/\S+)$", os.fsdecode(_UCF.read_bytes()), re.MULTILINE)
        yield from ((path, md5) for md5, path in listed)


def _public(path: str) -> bytes | None:
    """None unless it is a small file that every user may read, with no link on the way."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        is_open = status.st_mode & stat.S_IROTH and all(each.stat().st_mode & 1 for each in Path(path).parents)
        if stat.S_ISREG(status.st_mode) and status.st_size <= _FILE_MAX_BYTES and is_open:
            return Path(path).read_bytes() if os.path.realpath(path) == path else None
    return None
