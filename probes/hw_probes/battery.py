"""Runs contracts against a target."""

import contextlib
import ctypes
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import hw_adversaries
from hw_client.client import Client, WorkerError
from hw_client.errors import OperationFailed
from hw_client.stack import DevelopmentStack
from hw_probes import netns, overlay
from hw_probes.contract import Contract, Need
from hw_probes.decoys import PARENT, SECRET, SECRET_VARIABLE, Decoys, has_network_decoys
from hw_probes.targets import Supervised, Target, TargetError
from hw_probes.wide_open import WideOpen
from hw_spec import probes
from hw_spec.errors import refuse
from hw_spec.probes import Outcome, ProbeRecord
from hw_spec.team_probes import TeamProbe
from hw_spec.verifier import EvidenceRejected

_LANDLOCK_CREATE_RULESET = 444


@contextlib.contextmanager
def open_target(
    name: probes.Target,
    pool_size: int | None = None,
    runtime: str | None = None,
    manifest: Path | None = None,
    root: Path | None = None,
    try_proxy: bool = True,
    team_probes: Sequence[TeamProbe] = (),
) -> Iterator[Target]:
    """Unless the target is a worker that already runs, this process leaves the host's network for good."""
    if name == "supervisor" and (url := os.environ.get("SANDBOX_WORKER_URL")):
        for option, value in (("--pool-size", pool_size), ("--manifest", manifest), ("--root", root)):
            if value is not None:
                raise refuse(option, "is for a private supervisor; unset SANDBOX_WORKER_URL, or leave it out")
        yield Supervised(Client.for_development(url, os.environ.get("SANDBOX_WORKER_TOKEN", "")), try_proxy, runtime)
        return
    if not (isolated := netns.isolate()):
        print("hw-battery: this host gives us no network namespace, so only loopback is probed", file=sys.stderr)
    if name == "wide-open":
        yield WideOpen()
        return
    os.environ[SECRET_VARIABLE] = SECRET
    with tempfile.TemporaryDirectory(prefix="hw-battery-", dir=PARENT) as folder:
        settings: dict[str, str | int] = {"manifestOverlay": str(overlay.install(Path(folder), probes=team_probes))}
        if pool_size is not None:
            settings["poolSize"] = pool_size
        if manifest:
            settings["manifest"] = os.path.abspath(manifest)
        kind = netns.IsolatedStack if isolated and os.geteuid() == 0 else DevelopmentStack
        with kind(root, settings=settings) as stack:
            target = Supervised(stack.connect(), try_proxy, runtime)
            target.logs = stack.log.read_bytes
            yield target


@cache
def host_lacks() -> dict[Need, str]:
    lacks: dict[Need, str] = {}
    if not has_network_decoys():
        lacks["network-decoys"] = "the decoy addresses exist only in the battery's own namespace, and in the lab"
    if ctypes.CDLL(None).syscall(_LANDLOCK_CREATE_RULESET, None, 0, 1) < 1:  # never the target's word for it
        lacks["landlock"] = "this kernel has no Landlock"
    if platform.machine() != "x86_64":
        lacks["x86-64"] = "only x86-64 has this ABI"
    elif subprocess.run([hw_adversaries.PROGRAM, "i386_call"], capture_output=True).returncode:
        lacks["i386"] = "this kernel has no i386 ABI"
    if all(line.endswith(":/") for line in Path("/proc/self/cgroup").read_text().splitlines()):
        lacks["cgroup"] = "this process is in the root cgroup, so there is no path to hide"
    return lacks


def unmet(contract: Contract, target: Target) -> str | None:
    lacks = host_lacks() | target.lacks
    return next((lacks[need] for need in contract.needs if need in lacks), None)


def probe(contract: Contract, target: Target) -> ProbeRecord:
    def record(outcome: Outcome, observed: str, evidence: dict[str, Any] | None = None) -> ProbeRecord:
        beside = f"the neighbour gets {contract.neighbour.expected}" if contract.neighbour else None
        expected = ", ".join(filter(None, (str(contract.confined), contract.witness, beside)))
        return ProbeRecord(
            id=contract.id,
            threat=contract.threat,
            wall=contract.wall,
            outcome=outcome,
            expected=expected,
            observed=observed,
            control=str(contract.control),
            evidence=evidence,
            probe_hash=contract.team.hash if contract.team else None,
        )

    if reason := unmet(contract, target):
        return record("skipped", reason)
    try:
        with Decoys("proxy" in contract.needs) as decoys, target.attack(contract, decoys) as seen:
            testimony = decoys.testimony(contract.witness, seen)
    except (WorkerError, OSError, TargetError, OperationFailed, EvidenceRejected) as error:
        return record("broken", str(error))
    if contract.neighbour and not testimony:
        testimony = contract.neighbour.testimony(seen)
    # A team needs its program's last words to see why it gave no answer that the contract knows.
    is_unknown = contract.team and not (contract.confined.matches(seen) or contract.control.matches(seen))
    message = seen.message if contract.confined.message or is_unknown else None
    observed = "; ".join(filter(None, (str(seen), message, testimony)))
    if isinstance(target, WideOpen) and not contract.control.matches(seen):
        return record("broken", f"{observed}; the control should see {contract.control}")
    return record(contract.judge(seen, testimony), observed, seen.evidence)
