"""The nftables rules on both sides of the link. Each applies to the calling thread's namespace."""

import socket
import struct
from typing import Any

from pyroute2.nftables.expressions import genex, verdict
from pyroute2.nftables.main import AsyncNFTables

Match = list[dict[str, Any]]

_TABLE = "humanwork"
_INET, _DROP, _ACCEPT = 1, 0, 1
_REGISTER, _EQUAL = 1, 0
_META_OIF, _META_NFPROTO, _META_L4PROTO = 5, 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_LOOPBACK_INDEX, _NFPROTO_IPV4, _RTN_LOCAL = 1, 2, 2


def _equals(value: bytes, name: str, **load: object) -> Match:
    compare = {"sreg": _REGISTER, "op": _EQUAL, "data": {"attrs": [("NFTA_DATA_VALUE", value)]}}
    return [genex(name, {"dreg": _REGISTER, **load}), genex("cmp", compare)]


def _tcp_to(port: int) -> Match:
    return [
        *_equals(bytes([_NFPROTO_IPV4]), "meta", key=_META_NFPROTO),
        *_equals(bytes([socket.IPPROTO_TCP]), "meta", key=_META_L4PROTO),
        *_equals(port.to_bytes(2), "payload", base=_TRANSPORT_HEADER, offset=2, len=2),
    ]


async def _install(chains: dict[str, list[Match]]) -> None:
    """Each chain drops whatever none of its rules accepts. The kernel acknowledges every step."""
    async with AsyncNFTables(nfgen_family=_INET) as nft:
        await nft.table("create", name=_TABLE)
        for hook, rules in chains.items():
            await nft.chain("create", table=_TABLE, name=hook, hook=hook, policy=_DROP)
            for rule in rules:
                await nft.rule("add", table=_TABLE, chain=hook, expressions=[rule, verdict(_ACCEPT)])


async def protect_sandbox(proxy_ip: str, port: int) -> None:
    """Its own loopback, and TCP to its proxy."""
    loopback = _equals(struct.pack("I", _LOOPBACK_INDEX), "meta", key=_META_OIF)
    proxy = _equals(socket.inet_aton(proxy_ip), "payload", base=_NETWORK_HEADER, offset=16, len=4)
    await _install({"output": [loopback, _tcp_to(port) + proxy]})


async def protect_hub(port: int) -> None:
    """TCP to the proxy's port, at the address of the link that it came in on. Nothing is forwarded."""
    # This is `fib daddr . iif type local`. pyroute2 takes the kernel's enum for a set of bits, so
    # the result "address type", which is 3, has to be spelled as the first two.
    address_type = {"NFT_FIB_RESULT_UNSPEC", "NFT_FIB_RESULT_OIF"}
    own_link = _equals(struct.pack("I", _RTN_LOCAL), "fib", result=address_type, flags=0b1010)
    await _install({"input": [_tcp_to(port) + own_link], "forward": []})
