"""The hub namespace and the veth pairs. Everything here blocks, and none of it runs on the event loop."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pyroute2 import AsyncIPRoute

from hw_supervisor import linux
from hw_supervisor.network import firewall
from hw_supervisor.network.leases import Lease

T = TypeVar("T")

_SANDBOX_LINK = "eth0"


def _on_its_own_thread(job: Coroutine[None, None, T]) -> T:
    """A network namespace belongs to a thread. This one ends with the job, so it need not find its way back."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, job).result()


def _no_ipv6_on_new_links() -> None:
    with contextlib.suppress(FileNotFoundError):
        linux.write_text("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1")


def _exists(link: str) -> bool:
    try:
        return bool(socket.if_nametoindex(link))
    except OSError:
        return False


async def _bring_up(route: AsyncIPRoute, link: str, address: str) -> None:
    index = socket.if_nametoindex(link)
    await route.addr("add", index=index, address=address, prefixlen=30)
    await route.link("set", index=index, state="up")


class Hub:
    def __init__(self, port: int) -> None:
        self._port = port
        self._namespace = _on_its_own_thread(self._create())

    async def _create(self) -> int:
        linux.unshare_network()
        linux.write_text("/proc/sys/net/ipv4/ip_forward", "0")  # a new namespace copies the host's
        _no_ipv6_on_new_links()
        await firewall.protect_hub(self._port)
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def connect(self, sandbox: int, lease: Lease) -> socket.socket:
        """Links the namespace `sandbox` to the hub, and returns the listener for its proxy."""
        return _on_its_own_thread(self._connect(sandbox, lease))

    async def _connect(self, sandbox: int, lease: Lease) -> socket.socket:
        linux.enter_network(sandbox)
        _no_ipv6_on_new_links()
        await firewall.protect_sandbox(lease.host_ip, self._port)
        async with AsyncIPRoute(groups=0) as route:
            peer = {"ifname": lease.link, "net_ns_fd": self._namespace}
            await route.link("add", ifname=_SANDBOX_LINK, kind="veth", peer=peer)
            await _bring_up(route, _SANDBOX_LINK, lease.sandbox_ip)
        linux.enter_network(self._namespace)
        async with AsyncIPRoute(groups=0) as route:
            await _bring_up(route, lease.link, lease.host_ip)
        listener = socket.create_server((lease.host_ip, self._port), backlog=128)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, lease.link.encode())
        return listener

    def disconnect(self, lease: Lease) -> None:
        """Deleting one end deletes both, with their addresses and routes. Raises unless it is gone."""
        _on_its_own_thread(self._disconnect(lease))

    async def _disconnect(self, lease: Lease) -> None:
        linux.enter_network(self._namespace)
        if _exists(lease.link):
            async with AsyncIPRoute(groups=0) as route:
                with contextlib.suppress(Exception):  # the check below decides
                    await route.link("del", index=socket.if_nametoindex(lease.link))
        if lease.link in (name for _, name in socket.if_nameindex()):
            raise OSError(f"the link {lease.link} is still there")
