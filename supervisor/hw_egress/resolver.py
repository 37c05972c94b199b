"""Looks names up, exactly as they are written: in the host's /etc/hosts, and then at its name servers."""

import asyncio
import contextlib
import ctypes
import socket
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address
from pathlib import Path

from hw_egress.rules import Address, unmapped

_LOOKUPS_AT_ONCE = 8
_threads = ThreadPoolExecutor(_LOOKUPS_AT_ONCE)


def load_libraries() -> None:
    """Before 2.34, glibc loads these at the first lookup, when there is no file left to load."""
    for name in ("libnss_files.so.2", "libnss_dns.so.2"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)


def files() -> dict[str, bytes]:
    """The dialer's /etc."""
    found = {"nsswitch.conf": b"hosts: files dns\n", "host.conf": b"multi on\n", "resolv.conf": b""}
    for name in ("hosts", "resolv.conf", "gai.conf"):
        with contextlib.suppress(FileNotFoundError):
            found[name] = Path("/etc", name).read_bytes()
    # The last such line counts. A search domain would turn an allowed name into one that nobody has allowed.
    found["resolv.conf"] += b"\nsearch .\n"
    return found


async def resolve(name: str) -> list[Address]:
    return await asyncio.get_running_loop().run_in_executor(_threads, _look_up, name)


def _look_up(name: str) -> list[Address]:
    try:
        answers = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(unmapped(ip_address(answer[4][0])) for answer in answers))
