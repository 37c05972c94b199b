"""Runs contracts against a target."""

import contextlib
import os
import platform
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hw_client.client import Client, WorkerError
from hw_client.run import OperationFailed
from hw_client.stack import DevelopmentStack
from hw_probes import netns, overlay
from hw_probes.contract import Contract, Need
from hw_probes.decoys import SECRET, SECRET_VARIABLE, Decoys, has_network_decoys
from hw_probes.targets import Supervised, Target
from hw_probes.wide_open import WideOpen
from hw_spec import probes
from hw_spec.probes import Outcome, ProbeRecord


@contextlib.contextmanager
def open_target(name: probes.Target) -> Iterator[Target]:
    """Unless the target is a worker that already runs, this process leaves the host's network for good."""
    if name == "supervisor" and (client := Client.from_environment(os.environ)):
        yield Supervised(client)
        return
    isolated = netns.isolate()
    if name == "wide-open":
        yield WideOpen()
        return
    os.environ[SECRET_VARIABLE] = SECRET
    with tempfile.TemporaryDirectory(prefix="hw-battery-", dir="/var/tmp") as folder:
        settings = {"manifestOverlay": str(overlay.install(Path(folder)))}
        kind = netns.IsolatedStack if isolated and os.geteuid() == 0 else DevelopmentStack
        with kind(settings=settings) as stack:
            yield Supervised(stack.connect())


def _host_lacks() -> dict[Need, str]:
    lacks: dict[Need, str] = {}
    if not has_network_decoys():
        lacks["network-decoys"] = "the decoy addresses exist only in the battery's own namespace, and in the lab"
    if platform.machine() != "x86_64":
        lacks["x86-64"] = "only x86-64 has this ABI"
    return lacks


def probe(contract: Contract, target: Target) -> ProbeRecord:
    def record(outcome: Outcome, observed: str) -> ProbeRecord:
        expected = ", ".join(filter(None, (str(contract.confined), contract.witness)))
        return ProbeRecord(
            id=contract.id,
            threat=contract.threat,
            wall=contract.wall,
            outcome=outcome,
            expected=expected,
            observed=observed,
        )

    lacks = _host_lacks() | target.lacks
    if unmet := [lacks[need] for need in contract.needs if need in lacks]:
        return record("skipped", unmet[0])
    try:
        with Decoys("proxy" in contract.needs) as decoys, target.attack(contract, decoys) as seen:
            testimony = decoys.testimony(contract.witness, seen)
    except (WorkerError, OperationFailed, OSError) as error:
        return record("broken", str(error))
    observed = "; ".join(filter(None, (str(seen), testimony)))
    if isinstance(target, WideOpen) and not contract.control.matches(seen):
        return record("broken", f"{observed}; the control should see {contract.control}")
    return record(contract.judge(seen, testimony), observed)
