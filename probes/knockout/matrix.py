"""`nox -s knockout`: a trial for each wall, and the matrix of them and of the lab's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hw_probes import battery
from hw_probes.contracts import CONTRACTS
from hw_spec.probes import KnockoutRecord
from knockout.walls import WALLS


def _try(wall: str) -> KnockoutRecord:
    record = KnockoutRecord.from_json(subprocess.check_output([sys.executable, "-m", "knockout.trial", wall]))
    print(f"knockout: without {wall}, {len(record.escaped)} escaped and {len(record.held)} were held", file=sys.stderr)
    return record


def table(records: list[KnockoutRecord]) -> str:
    threat_of = {contract.id: contract.threat for contract in CONTRACTS}
    lines = ["| without | these threats get through | these are noticed, and held by a second wall |", "|---|---|---|"]
    for record in records:
        through, held = ({threat_of[name] for name in names} for names in (record.escaped, record.held))
        lines.append(f"| {record.wall} | {', '.join(sorted(through))} | {', '.join(sorted(held))} |")
    return "\n".join(lines)


def main(lab_results: Path) -> int:
    """Prints one record a line. The matrix goes to stderr."""
    walls = list(WALLS)
    if reason := battery.host_lacks().get("cgroup"):
        print(f"knockout: the cgroup namespace is not tried: {reason}", file=sys.stderr)
        walls.remove("cgroup namespace")
    with ThreadPoolExecutor(2) as pool:
        records = list(pool.map(_try, walls))
    records += [KnockoutRecord.from_json(path.read_bytes()) for path in sorted(lab_results.glob("knockout-*.json"))]
    print("\n".join(record.to_json().decode() for record in records))
    print(table(records), file=sys.stderr)
    unnoticed = [record.wall for record in records if not record.escaped and not record.held]
    for wall in unnoticed:
        print(f"knockout: no probe notices that {wall} is gone", file=sys.stderr)
    return int(bool(unnoticed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
