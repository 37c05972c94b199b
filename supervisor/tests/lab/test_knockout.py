"""The knock-out matrix's rows for the walls that exist only in the lab."""

from pathlib import Path

import pytest

from hw_probes import overlay
from hw_probes.contracts import LOADS
from hw_probes.targets import Supervised
from knockout.trial import lab_file, notice
from knockout.walls import LAB_WALLS

pytestmark = pytest.mark.lab


@pytest.mark.parametrize("wall", LAB_WALLS)
def test_the_loads_of_a_wall_notice_that_it_is_gone_and_no_other_does(rig, wall):
    added = overlay.install(rig.prepare().place / "overlay")
    client = rig.serve(lambda: LAB_WALLS[wall](rig.place), manifest_overlay=str(added))
    record = notice(wall, Supervised(client, try_proxy=False), LOADS)
    Path("/lab/results", lab_file(wall)).write_bytes(record.to_json())
    assert {*record.escaped, *record.held} == {contract.id for contract in LOADS if contract.wall == wall}
    assert record.escaped
