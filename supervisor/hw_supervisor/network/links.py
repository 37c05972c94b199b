"""The hub namespace and the veth pairs. Everything here blocks, and none of it runs on the event loop."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from pyroute2 import AsyncIPRoute

from hw_supervisor import linux
from hw_supervisor.network import firewall
from hw_supervisor.network.leases import Lease

T = TypeVar("T")

_SANDBOX_LINK = "eth0"


def _on_its_own_thread(job: Coroutine[None, None, T]) -> T:
    """Runs the job on a thread that ends with it, so the job may enter any network namespace and stay there."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, job).result()


def _disable_ipv6_on_new_links() -> None:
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


async def _read_sandbox_ip(route: AsyncIPRoute, lease: Lease) -> str:
    """The address that the kernel shows on the sandbox's link. Raises OSError unless it has the leased one alone."""
    addresses = await route.get_addr(index=socket.if_nametoindex(_SANDBOX_LINK))
    found = [(each.get("local"), each.get("address"), each["prefixlen"]) async for each in addresses]
    # The second address is the peer's on a point-to-point link, and otherwise the same as the first.
    if found != [(lease.sandbox_ip, lease.sandbox_ip, 30)]:
        raise OSError(f"the sandbox's link does not have {lease.sandbox_ip}/30 as its only address")
    return str(found[0][0])


@dataclass(frozen=True)
class Connected:
    """A sandbox's link to the hub, after its address and the rules on both sides have been read back."""

    #: Where the sandbox's connections to its proxy arrive. The caller closes it.
    listener: socket.socket
    sandbox_ip: str


class Hub:
    """The network namespace that holds the host's end of every sandbox's link."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._namespace = _on_its_own_thread(self._create())

    async def _create(self) -> int:
        linux.unshare_network()
        linux.write_text("/proc/sys/net/ipv4/ip_forward", "0")  # a new namespace copies the host's
        _disable_ipv6_on_new_links()
        await firewall.protect_hub(self._port)
        return os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def connect(self, sandbox: int, lease: Lease) -> Connected:
        """Links the namespace `sandbox` to the hub. Call `disconnect` afterwards, also if this raises."""
        return _on_its_own_thread(self._connect(sandbox, lease))

    async def _connect(self, sandbox: int, lease: Lease) -> Connected:
        linux.enter_network(sandbox)
        _disable_ipv6_on_new_links()
        await firewall.protect_sandbox(lease.host_ip, self._port)
        async with AsyncIPRoute(groups=0) as route:
            peer = {"ifname": lease.link, "net_ns_fd": self._namespace}
            await route.link("add", ifname=_SANDBOX_LINK, kind="veth", peer=peer)
            await _bring_up(route, _SANDBOX_LINK, lease.sandbox_ip)
            sandbox_ip = await _read_sandbox_ip(route, lease)
        await firewall.verify_sandbox(lease.host_ip, self._port)
        linux.enter_network(self._namespace)
        await firewall.verify_hub(self._port)
        async with AsyncIPRoute(groups=0) as route:
            await _bring_up(route, lease.link, lease.host_ip)
        listener = socket.create_server((lease.host_ip, self._port), backlog=128)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, lease.link.encode())
        return Connected(listener, sandbox_ip)

    def disconnect(self, lease: Lease) -> None:
        """Deletes both ends of the link, with their addresses and routes. Raises OSError unless it is then gone."""
        _on_its_own_thread(self._disconnect(lease))

    async def _disconnect(self, lease: Lease) -> None:
        linux.enter_network(self._namespace)
        if _exists(lease.link):
            async with AsyncIPRoute(groups=0) as route:
                with contextlib.suppress(Exception):  # the check below decides
                    await route.link("del", index=socket.if_nametoindex(lease.link))
        if lease.link in (name for _, name in socket.if_nameindex()):
            raise OSError(f"the link {lease.link} is still there")
