"""The proxy-only path: a sandbox's one link, which leads to the egress proxy and nowhere else.

    sandbox ──veth── hub ··· listener ··· egress proxy ── the host's network

The hub is a network namespace of the supervisor's own, with no other link. The host ends of the
veth pairs live there, so the host's routes, firewall and services are never involved, and a crash
leaves no link behind. Only the listening socket crosses over, as a descriptor.
"""
