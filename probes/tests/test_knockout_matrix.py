"""The matrix's own verdict, with the trials that take minutes left out."""

import pytest

from hw_probes.contracts import LOADS
from hw_spec.probes import KnockoutRecord
from knockout import matrix
from knockout.trial import lab_file
from knockout.walls import LAB_WALLS, NO_WALL


def row(wall):
    return KnockoutRecord(knockout_version=1, wall=wall, escaped=[c.id for c in LOADS if c.wall == wall], held=[])


@pytest.mark.parametrize(("lab_ran", "rows", "status"), [(True, 5, 0), (True, 4, 1), (False, 4, 0)])
def test_a_lab_that_ran_must_leave_every_row(tmp_path, lab_ran, rows, status):
    (tmp_path / "host").write_bytes(row(NO_WALL).to_json())
    for wall in list(LAB_WALLS)[:rows]:
        (tmp_path / lab_file(wall)).write_bytes(row(wall).to_json())
    assert matrix.judge(tmp_path / "host", tmp_path, lab_ran) == status
