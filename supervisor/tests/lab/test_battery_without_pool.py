"""The shipped units were qualified with their pool. This is the same battery with none."""

import pytest

from hw_probes import battery, overlay
from hw_probes.contracts import CONTRACTS
from hw_probes.targets import Supervised

pytestmark = [pytest.mark.lab, pytest.mark.xdist_group("battery")]


@pytest.mark.by_name("no_pool")
def test_every_probe_is_contained_with_no_pool(rig):
    added = overlay.install(rig.prepare().place / "overlay")
    target = Supervised(rig.serve(manifest_overlay=str(added), pool_size=0))
    probes = [battery.probe(contract, target) for contract in CONTRACTS]
    assert {probe.id: probe.observed for probe in probes if probe.outcome != "contained"} == {}
