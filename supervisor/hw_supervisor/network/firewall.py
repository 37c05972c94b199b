"""The nftables rules on both sides of the link. Each function acts on the calling thread's network namespace."""

import socket
import struct
from typing import Any

from pyroute2.netlink.nfnetlink.nftsocket import nft_rule_msg
from pyroute2.nftables.expressions import genex, verdict
from pyroute2.nftables.main import AsyncNFTables

#: The nftables expressions that a packet must all pass for a rule to accept it.
Match = list[dict[str, Any]]
#: The rules of each chain, under the name of its hook. A chain drops whatever none of its rules accepts.
Chains = dict[str, list[Match]]

_TABLE = "humanwork"
_EVERY_FAMILY, _INET = 0, 1
_DROP, _ACCEPT = 0, 1
_HOOKS = {"input": 1, "forward": 2, "output": 3}
_PRIORITY = 0
_REGISTER, _EQUAL = 1, 0
_META_OIF, _META_NFPROTO, _META_L4PROTO = 5, 15, 16
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_LOOPBACK_INDEX, _NFPROTO_IPV4, _RTN_LOCAL = 1, 2, 2


async def protect_sandbox(proxy_ip: str, port: int) -> None:
    """Lets the sandbox send only to its own loopback, and TCP to its proxy."""
    await _install(_sandbox_chains(proxy_ip, port))


async def protect_hub(port: int) -> None:
    """Lets in only TCP to the proxy's port, at the address of the link that it came in on. Nothing is forwarded."""
    await _install(_hub_chains(port))


async def verify_sandbox(proxy_ip: str, port: int) -> None:
    """Raises OSError unless the kernel holds exactly what `protect_sandbox` installs."""
    if part := await _find_difference(_sandbox_chains(proxy_ip, port)):
        raise OSError(f"the nftables {part} in the sandbox are not those that the supervisor installed")


async def verify_hub(port: int) -> None:
    """Raises OSError unless the kernel holds exactly what `protect_hub` installs."""
    if part := await _find_difference(_hub_chains(port)):
        raise OSError(f"the nftables {part} in the hub have been changed; find out by whom, and restart the supervisor")


def _sandbox_chains(proxy_ip: str, port: int) -> Chains:
    loopback = _equals(struct.pack("I", _LOOPBACK_INDEX), "meta", key=_META_OIF)
    proxy = _equals(socket.inet_aton(proxy_ip), "payload", base=_NETWORK_HEADER, offset=16, len=4)
    return {"output": [loopback, _tcp_to(port) + proxy]}


def _hub_chains(port: int) -> Chains:
    # This is `fib daddr . iif type local`. pyroute2 takes the kernel's enum for a set of bits, so
    # the result "address type", which is 3, has to be spelled as the first two.
    address_type = {"NFT_FIB_RESULT_UNSPEC", "NFT_FIB_RESULT_OIF"}
    own_link = _equals(struct.pack("I", _RTN_LOCAL), "fib", result=address_type, flags=0b1010)
    return {"input": [_tcp_to(port) + own_link], "forward": []}


def _equals(value: bytes, name: str, **load: object) -> Match:
    """Loads a property of the packet with the expression `name`, and compares it with `value`."""
    compare = {"sreg": _REGISTER, "op": _EQUAL, "data": {"attrs": [("NFTA_DATA_VALUE", value)]}}
    return [genex(name, {"dreg": _REGISTER, **load}), genex("cmp", compare)]


def _tcp_to(port: int) -> Match:
    return [
        *_equals(bytes([_NFPROTO_IPV4]), "meta", key=_META_NFPROTO),
        *_equals(bytes([socket.IPPROTO_TCP]), "meta", key=_META_L4PROTO),
        *_equals(port.to_bytes(2), "payload", base=_TRANSPORT_HEADER, offset=2, len=2),
    ]


async def _install(chains: Chains) -> None:
    async with AsyncNFTables(nfgen_family=_INET) as nft:
        await nft.table("create", name=_TABLE)
        for hook, rules in chains.items():
            await nft.chain("create", table=_TABLE, name=hook, hook=hook, priority=_PRIORITY, policy=_DROP)
            for rule in rules:
                await nft.rule("add", table=_TABLE, chain=hook, expressions=[rule, verdict(_ACCEPT)])


async def _find_difference(meant: Chains) -> str | None:
    """Reads the namespace's whole ruleset from the kernel, and names the first part that is not as meant."""
    async with AsyncNFTables(nfgen_family=_EVERY_FAMILY) as nft:
        tables = [_describe_table(table) async for table in await nft.get_tables()]
        chains = [_describe_chain(chain) async for chain in await nft.get_chains()]
        rules = [_describe_rule(rule) async for rule in await nft.get_rules()]
    if tables != [(_INET, _TABLE, 0)]:  # one of the flags would switch the table off
        return "tables"
    if chains != [(hook, "filter", _HOOKS[hook], _PRIORITY, _DROP) for hook in meant]:
        return "chains"
    if rules != [_describe_rule(_rule_message(hook, match)) for hook in meant for match in meant[hook]]:
        return "rules"
    return None


def _describe_table(table: Any) -> tuple[object, ...]:
    return table["nfgen_family"], table.get_attr("NFTA_TABLE_NAME"), table.get_attr("NFTA_TABLE_FLAGS")


def _describe_chain(chain: Any) -> tuple[object, ...]:
    return (
        chain.get_attr("NFTA_CHAIN_NAME"),
        chain.get_attr("NFTA_CHAIN_TYPE"),
        chain.get_nested("NFTA_CHAIN_HOOK", "NFTA_HOOK_HOOKNUM"),
        chain.get_nested("NFTA_CHAIN_HOOK", "NFTA_HOOK_PRIORITY"),
        chain.get_attr("NFTA_CHAIN_POLICY"),
    )


def _describe_rule(rule: Any) -> tuple[object, ...]:
    return rule.get_attr("NFTA_RULE_CHAIN"), list(map(_raw_values, rule.get_attr("NFTA_RULE_EXPRESSIONS", [])))


def _raw_values(attribute: Any) -> object:
    """The numbers and bytes in a netlink attribute. pyroute2's names for them lose some, such as the flags of `fib`."""
    return {child.name: _raw_values(child.nla) for child in attribute.get("attrs", [])} or attribute["value"]


def _rule_message(hook: str, match: Match) -> Any:
    """The rule that accepts `match`, encoded and decoded again, so that it has the form of one from the kernel."""
    sent = nft_rule_msg()
    sent["attrs"] = [("NFTA_RULE_CHAIN", hook), ("NFTA_RULE_EXPRESSIONS", [*match, *verdict(_ACCEPT)])]
    sent.encode()
    received = nft_rule_msg(sent.data)
    received.decode()
    return received
