"""Resolves a name once, and dials an address that was checked."""

import asyncio
import socket
import struct
from ipaddress import ip_address

from hw_egress.rules import Address, ProxyRules, Refused, parse_address, unmapped

_CONNECT_SECONDS = 10
_ADDRESSES_TRIED = 4
_RTM_NEWROUTE, _RTM_GETROUTE, _RTA_DST, _RTN_LOCAL = 24, 26, 1, 2


def _family(address: Address) -> socket.AddressFamily:
    return socket.AF_INET if address.version == 4 else socket.AF_INET6


def is_own_address(address: Address) -> bool:
    """Asks the kernel whether it would deliver to itself. No packet is sent, and no list goes stale."""
    packed = address.packed
    route = struct.pack("BB10xHH", _family(address), len(packed) * 8, 4 + len(packed), _RTA_DST) + packed
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(route), _RTM_GETROUTE, 1) + route)
        kind, route_type = struct.unpack_from("4xH17xB", kernel.recv(4096))
    return bool(kind == _RTM_NEWROUTE and route_type == _RTN_LOCAL)


async def _resolve(host: str, lookups: asyncio.Semaphore) -> list[Address]:
    if address := parse_address(host):
        return [address]
    # A lookup cannot be cancelled, so it keeps its place in this operation's share until it ends.
    await lookups.acquire()
    lookup = asyncio.create_task(asyncio.to_thread(_look_up, host))
    lookup.add_done_callback(lambda _: lookups.release())
    return await asyncio.shield(lookup)


def _look_up(host: str) -> list[Address]:
    try:
        answers = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(unmapped(ip_address(answer[4][0])) for answer in answers))


async def dial(rules: ProxyRules, host: str, port: int, lookups: asyncio.Semaphore) -> socket.socket:
    rules.check_host(host, port)  # before the lookup, which would itself carry data out
    addresses = await _resolve(host, lookups)
    if not addresses:
        raise Refused("name_not_found", 502)
    reasons = {address: rules.refusal_reason(address, is_own_address(address)) for address in addresses}
    permitted = [address for address, reason in reasons.items() if reason is None]
    if not permitted:
        raise Refused(str(reasons[addresses[0]]))
    for address in permitted[:_ADDRESSES_TRIED]:
        if upstream := await _connect(address, port):
            return upstream
    raise Refused("connect_failed", 502)


async def _connect(address: Address, port: int) -> socket.socket | None:
    upstream = None
    try:
        upstream = socket.socket(_family(address), socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(_CONNECT_SECONDS):
            await asyncio.get_running_loop().sock_connect(upstream, (str(address), port))
        connected, upstream = upstream, None
        return connected
    except OSError:
        return None
    finally:
        if upstream:
            upstream.close()
