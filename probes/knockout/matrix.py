"""`nox -s knockout`: a trial for each wall, and the matrix of them and of the lab's."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hw_probes import battery
from hw_probes.contract import Need
from hw_probes.contracts import CONTRACTS
from hw_spec.probes import KnockoutRecord
from knockout.trial import lab_file
from knockout.walls import LAB_WALLS, NO_WALL, WALLS

_NEEDS: dict[str, Need] = {"cgroup namespace": "cgroup", "Landlock": "landlock"}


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


def faults(records: list[KnockoutRecord]) -> list[str]:
    """Each wall must be noticed by a probe that was written for it, so that a flaky one cannot stand in."""
    rows = {record.wall: {*record.escaped, *record.held} for record in records}
    baseline = rows.pop(NO_WALL)
    found = [f"{name} fails with every wall standing" for name in baseline]
    for wall, noticed in rows.items():
        if not noticed & {contract.id for contract in CONTRACTS if contract.wall == wall}:
            found.append(f"no probe of its own notices that {wall} is gone")
    # Landlock gives these the same answer, so only its absence shows that the shell protects itself.
    shell = {contract.id for contract in CONTRACTS if contract.threat in ("forged-report", "signal-pid-1")}
    return found + [f"without Landlock, nothing stops {name}" for name in shell & rows.get("Landlock", set())]


def lab_rows(lab_results: Path) -> tuple[list[KnockoutRecord], list[str]]:
    """The rows that the lab left, and the walls for which it left none."""
    paths = {wall: lab_results / lab_file(wall) for wall in LAB_WALLS}
    rows = [KnockoutRecord.from_json(path.read_bytes()) for path in paths.values() if path.exists()]
    return rows, [wall for wall, path in paths.items() if not path.exists()]


def _untried_here() -> dict[str, str]:
    lacks = battery.host_lacks()
    return {wall: lacks[need] for wall, need in _NEEDS.items() if need in lacks}


def try_walls() -> None:
    """Prints a record a line, for each wall that this host can do without."""
    untried = _untried_here()
    with ThreadPoolExecutor(5) as pool:  # a trial mostly waits for the probes' deadlines
        for record in pool.map(_try, [wall for wall in WALLS if wall not in untried]):
            print(record.to_json().decode())


def judge(host_rows: Path, lab_results: Path, lab_ran: bool) -> int:
    """Prints what `try_walls` did and the lab's records too. The matrix goes to stderr."""
    untried = _untried_here()
    rows, missing = lab_rows(lab_results)
    records = [*map(KnockoutRecord.from_json, host_rows.read_bytes().splitlines()), *rows]
    failures = faults(records)
    if lab_ran:
        failures += [f"the lab ran, and left no row for {wall}" for wall in missing]
    else:
        untried |= dict.fromkeys(missing, "the lab's last run has no row for it")
    print("\n".join(record.to_json().decode() for record in records))
    notes = [f"{wall} was not tried, and is unproved here: {why}" for wall, why in untried.items()]
    print(
        table([record for record in records if record.wall != NO_WALL]),
        *notes,
        *failures,
        sep="\n",
        file=sys.stderr,
    )
    return int(bool(failures))


if __name__ == "__main__":
    if sys.argv[1] == "try":
        try_walls()
    else:
        sys.exit(judge(Path(sys.argv[2]), Path(sys.argv[3]), "--lab-ran" in sys.argv[4:]))
