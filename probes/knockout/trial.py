"""Runs the probes against a supervisor that lacks one wall."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from hw_probes import battery, decoys, netns, overlay
from hw_probes.contract import Contract
from hw_probes.contracts import CONTRACTS
from hw_probes.targets import Supervised
from hw_spec.probes import KnockoutRecord
from knockout.walls import NO_WALL, PROXY_WALLS

#: With these, the patched supervisor has failed, and the probe has noticed nothing.
_NO_SANDBOX = ("host_not_ready", "internal_error", "launch_failed", "seccomp_failed", "landlock_failed")


def lab_file(wall: str) -> str:
    return f"knockout-{wall.replace(' ', '-')}.json"


def contracts_for(wall: str) -> list[Contract]:
    """A proxy's walls and a sandbox's each get their own probes. The baseline gets all."""
    return [each for each in CONTRACTS if wall == NO_WALL or each.uses_decoy_api == (wall in PROXY_WALLS)]


def notice(wall: str, target: Supervised, contracts: Iterable[Contract]) -> KnockoutRecord:
    probes = [battery.probe(contract, target) for contract in contracts]
    for probe in probes:
        if probe.evidence["reason"] in _NO_SANDBOX if probe.evidence else probe.outcome == "broken":
            raise RuntimeError(f"without {wall}, {probe.id} did not run: {probe.observed}")
    escaped, held = ([probe.id for probe in probes if probe.outcome == kind] for kind in ("escaped", "broken"))
    return KnockoutRecord(knockout_version=1, wall=wall, escaped=escaped, held=held)


def main(wall: str) -> None:
    if os.geteuid() != 0 or not netns.isolate():
        sys.exit("A wall is taken away only as root, in a network namespace with no link to the outside.")
    os.environ[decoys.SECRET_VARIABLE] = decoys.SECRET
    with tempfile.TemporaryDirectory(prefix="hw-knockout-", dir=decoys.PARENT) as scratch:
        os.chmod(scratch, 0o755)
        decoys.PARENT = scratch

        class Weakened(netns.IsolatedStack):
            def command(self, daemon: str) -> list[str]:
                argv = super().command(daemon)
                if daemon == "supervisor":
                    at = argv.index("hw_supervisor")
                    argv[at : at + 1] = ["knockout.supervisor", wall, scratch]
                return argv

        with Weakened(settings={"manifestOverlay": str(overlay.install(Path(scratch, "overlay")))}) as stack:
            # With no network namespace of its own, a sandbox has nowhere to put a proxy-only link.
            target = Supervised(stack.connect(), try_proxy=wall != "network namespace")
            print(notice(wall, target, contracts_for(wall)).to_json().decode())


if __name__ == "__main__":
    main(sys.argv[1])
