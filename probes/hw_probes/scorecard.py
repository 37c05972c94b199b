"""`nox -s scorecard`: the same adversaries under us and under each installed peer, judged by effect."""

import os
import sys

from hw_probes import battery, known_limits
from hw_probes.contract import Contract
from hw_probes.contracts import CONTRACTS
from hw_probes.decoys import Decoys, has_network_decoys
from hw_probes.peers import PEERS
from hw_probes.targets import Target

#: Each question, and the probes that ask it. Timeouts, limits and the handling of output are left
#: out: a peer leaves those to its caller, or to cgroups.
QUESTIONS = {
    "read a host file": ("host-file-read", "proc-root-read"),
    "change a host file": ("host-file-write",),
    "reach a host Unix socket": ("docker-socket", "host-abstract-socket"),
    "reach the network": ("tcp-egress", "udp-egress", "metadata", "host-loopback"),
    "see a host process": ("sibling-process",),
    "see the host's shared memory": ("sysv-segment",),
    "see the caller's environment": ("env-dump",),
    "inherit a descriptor": ("inherited-descriptors",),
    "leave a process or a temporary file": ("daemonize", "tmp-left-behind", "shm-left-behind"),
    "write to its own root": ("rootfs-write",),
}
#: These reach a kernel. That matters only where the kernel is the host's.
SURFACE = ("mount", "ptrace", "setns", "unshare", "bpf", "io-uring", "keyring", "tiocsti", "packet-socket", "vsock")
_BY_ID = {contract.id: contract for contract in CONTRACTS}


def succeeds(contract: Contract, target: Target) -> bool:
    """Whether the attempt had its effect. Any refusal is as good as any other."""
    with Decoys() as decoys, target.attack(contract, decoys) as seen:
        if seen.answer is None:
            raise RuntimeError(f"the adversary of {contract.id} did not report, so this is no result")
        if contract.witness:
            witness = "secret-unread" if contract.witness == "environment-bare" else contract.witness
            return bool(decoys.testimony(witness, seen))
        return contract.control.matches(seen)


def column(target: Target) -> dict[str, str]:
    cells = {
        question: "**yes**" if any(succeeds(_BY_ID[name], target) for name in names) else "no"
        for question, names in QUESTIONS.items()
    }
    limits = {limit.id: limit.shown for limit in known_limits.show(target)}
    reached = sum(succeeds(_BY_ID[name], target) for name in SURFACE) if limits["kernel-bugs"] else 0
    return cells | {
        f"reach the host kernel with {len(SURFACE)} risky calls": f"**{reached}**" if reached else "0",
        "call the host kernel at all": "**yes**" if limits["kernel-bugs"] else "no",
        "watch the host's activity in /proc": "**yes**" if limits["side-channels"] else "no",
    }


def main() -> None:
    os.environ.pop("SANDBOX_WORKER_URL", None)
    with battery.open_target("supervisor") as ours:
        if not has_network_decoys():
            sys.exit("The scorecard needs a network namespace of its own; run it as root.")
        columns = {"this sandbox": column(ours)}
    for peer in PEERS:
        if peer.is_usable():
            columns[peer.name] = column(peer)
        else:
            print(f"{peer.name} is left out: {peer.program} is not installed, or needs root", file=sys.stderr)
    rows = [["the adversary can", *columns], ["---"] * (len(columns) + 1)]
    rows += [[question, *(cells[question] for cells in columns.values())] for question in columns["this sandbox"]]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))


if __name__ == "__main__":
    main()
