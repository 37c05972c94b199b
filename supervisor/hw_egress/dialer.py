"""Holds a destination to the policy, resolves its name once, and dials an address that was checked."""

import asyncio
import socket
import struct
from typing import Any

from hw_egress import resolver
from hw_egress.dial_line import Destination, Dialled
from hw_egress.rules import Address, ProxyRules, Refused, join_authority, parse_address, split_authority
from hw_egress.upstream_proxy import UpstreamProxy

_CONNECT_SECONDS = 10
_ADDRESSES_TRIED = 4
_RTM_NEWROUTE, _RTM_GETROUTE, _RTA_DST, _RTN_LOCAL = 24, 26, 1, 2


class Dialer:
    def __init__(self, rules: ProxyRules, upstream: dict[str, Any] | None) -> None:
        self._rules = rules
        self._upstream = UpstreamProxy(upstream) if upstream else None

    def rotate(self, password: str | None) -> None:
        if self._upstream:
            self._upstream.password = password

    async def dial(self, wanted: Destination) -> Dialled:
        """The proxy may have been taken over, so nothing that it has checked is taken as checked."""
        host, port = split_authority(join_authority(wanted.host, wanted.port), None)
        self._rules.check_host(host, port)  # before the lookup, which would itself carry data out
        if self._upstream and self._upstream.serves(host):
            if address := parse_address(host):
                self._permitted([address])
            return await self._dial_through(self._upstream, Destination(host, port, wanted.request))
        if not (addresses := await _resolve(host)):
            raise Refused("name_not_found", 502)
        return Dialled(await _connect_to_any(self._permitted(addresses), port, "connect_failed"))

    def _permitted(self, addresses: list[Address]) -> list[Address]:
        reasons = {address: self._rules.refusal_reason(address, is_own_address(address)) for address in addresses}
        if not (permitted := [address for address, reason in reasons.items() if reason is None]):
            raise Refused(str(reasons[addresses[0]]))
        return permitted

    async def _dial_through(self, proxy: UpstreamProxy, wanted: Destination) -> Dialled:
        """The operator has named that proxy, so its own address needs no check."""
        opening = proxy.opening(wanted)
        connected = await _connect_to_any(await _resolve(proxy.host), proxy.port, "upstream_failed")
        try:
            await proxy.begin(connected, opening, is_tunnel=wanted.request is None)
        except BaseException:
            connected.close()
            raise
        return Dialled(connected, has_request_line=wanted.request is not None)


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


async def _resolve(host: str) -> list[Address]:
    return [address] if (address := parse_address(host)) else await resolver.resolve(host)


async def _connect_to_any(addresses: list[Address], port: int, failure: str) -> socket.socket:
    for address in addresses[:_ADDRESSES_TRIED]:
        if connected := await _connect(address, port):
            return connected
    raise Refused(failure, 502)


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
