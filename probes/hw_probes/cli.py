"""The `hw-battery` command."""

import os
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

import hw_spec
from hw_client.client import WorkerError
from hw_client.stack import StackError
from hw_probes import battery, known_limits, overlay, team, workloads
from hw_probes.contracts import CONTRACTS, SHORT_LIST, for_a_runtime
from hw_probes.targets import Supervised, TargetError
from hw_spec import command, destinations, team_probes
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError, refuse
from hw_spec.probes import NOT_PINNED, BatteryRecord, Target
from hw_spec.text import inert, quoted, suggest
from hw_spec.verifier import EvidenceRejected

_USUAL_ROOT = Path(SupervisorConfig().root)

app = App(
    name="hw-battery",
    help="Attacks the sandbox, and judges by exact contracts.",
    version=hw_spec.__version__,
    default_parameter=Parameter(negative=()),
)


@app.command
def run(
    *,
    target: Target = "supervisor",
    only: list[str] | None = None,
    with_workloads: Annotated[bool, Parameter("--workloads")] = False,
    runtime: str | None = None,
    short: bool = False,
    probes: list[str] | None = None,
    pool_size: int | None = None,
    manifest: Path | None = None,
    root: Path | None = None,
    as_json: Annotated[bool, Parameter("--json")] = False,
) -> int:
    """Run the probes. Exit 0 only if some ran, and none escaped or broke.

    Args:
        target: The supervisor behind SANDBOX_WORKER_URL (or else a private one), or the control that has no walls.
        only: A probe or a threat to run. Repeat it for more.
        with_workloads: Run the ordinary programs too, and fail if one does.
        runtime: Run the probes inside this runtime of the manifest, and search it for sockets and credentials.
        short: Run only the probes that a cutover report needs for each runtime.
        probes: A folder of your own probes, or package:NAME. Those in /etc/humanwork-sandbox/probes always run.
        pool_size: How many sandboxes wait in a private supervisor's pool. 0 turns the pool off.
        manifest: The manifest of a private supervisor.
        root: The sandbox root of a private supervisor, which holds its images.
        as_json: Print JSON on stdout, and progress on stderr.
    """
    if probes and (runtime is not None or short):
        raise refuse("--probes", "a probe's contract names its runtime; leave out --runtime and --short")
    own = [] if runtime is not None or short else team_probes.load(team_probes.folders_of(probes or ()))
    contracts = [*CONTRACTS, *map(team.contract_of, own)]
    names = {name for contract in contracts for name in (contract.id, contract.threat)}
    for name in set(only or ()) - names:
        raise refuse("--only", f"there is no probe or threat {quoted(name)}; {suggest(name, names)}")
    if with_workloads and target != "supervisor":
        raise refuse("--workloads", "the control runs no ordinary programs; leave out one of the two options")
    if target != "supervisor" and (runtime is not None or manifest or root):
        raise refuse("--target", "the control has no runtime, manifest or root; leave out those options")
    progress, records = sys.stderr if as_json else sys.stdout, []
    with battery.open_target(
        target, pool_size, runtime, manifest, root, try_proxy=not short, team_probes=own
    ) as opened:
        supervised = opened if isinstance(opened, Supervised) else None
        image = supervised.runtime_hash if supervised else None
        if runtime is not None:
            print(inert(f"{'runtime':9}  {runtime:24}  {image or NOT_PINNED}"), file=progress, flush=True)
        for contract in for_a_runtime(supervised.has_standard_places) if supervised and runtime else contracts:
            is_named = not only or contract.id in only or contract.threat in only
            if is_named and (not short or contract.id in SHORT_LIST):
                records.append(record := battery.probe(contract, opened))
                print(inert(f"{record.outcome:9}  {record.id:24}  {record.observed}"), file=progress, flush=True)
        limits = [] if only or short or runtime else known_limits.show(opened)
        hits = supervised.pool_hits() if supervised else None
        ordinary = list(workloads.run_all(supervised.client)) if supervised and with_workloads else []
    for workload in ordinary:
        print(inert(f"{workload.outcome:9}  {workload.id:24}  {workload.observed}"), file=progress)
    for limit in limits:
        print(inert(f"{'limit':9}  {limit.id:24}  {limit.statement} ({limit.observed})"), file=progress)
    counts = Counter(record.outcome for record in records)
    print(", ".join(f"{count} {outcome}" for outcome, count in sorted(counts.items())), file=progress)
    summary = BatteryRecord(
        battery_version=1,
        target=target,
        probes=records,
        limits=limits,
        workloads=ordinary,
        pool_hits=hits,
        runtime=runtime,
        runtime_hash=image,
    )
    if as_json:
        print(summary.model_dump_json(indent=2))
    return int(summary.failed or counts["skipped"] == len(records))


@app.command(name="overlay")
def install_overlay(folder: Path, /, *, sandbox_root: Path = _USUAL_ROOT, probes: list[str] | None = None) -> int:
    """Install the adversaries for a supervisor that already runs, and print the path for its manifestOverlay.

    Args:
        folder: Where to put them, such as /opt/humanwork-battery.
        sandbox_root: The supervisor's. If root runs this, the decoy secret is given to that folder's owner.
        probes: A folder of your own probes, or package:NAME, to install as well as /etc/humanwork-sandbox/probes.
    """
    destinations.check_folder("FOLDER", folder)
    own = team_probes.load(team_probes.folders_of(probes or ()))
    owner = sandbox_root.stat().st_uid if os.geteuid() == 0 and sandbox_root.exists() else -1
    print(overlay.install(folder, owner, own))
    return 0


def main() -> None:
    expected = (EvidenceRejected, InputError, StackError, TargetError, WorkerError)
    command.run("hw-battery", lambda: app(exit_on_error=False), expected)
