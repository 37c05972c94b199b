"""Runs the ordinary programs of workloads.toml, as far as the worker offers their tools."""

import tomllib
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from hw_client.client import Client, WorkerError
from hw_client.run import Run
from hw_probes.targets import TargetError
from hw_spec.probes import WorkloadRecord
from hw_spec.reasons import Reason
from hw_spec.verifier import EvidenceRejected

WORKLOADS: dict[str, dict[str, Any]] = tomllib.loads((files("hw_probes") / "workloads.toml").read_text())

_ORG = "workloads"
_WHICH = "import shutil, sys; print(*filter(shutil.which, sys.argv[1:]))"


def run_all(client: Client) -> Iterator[WorkloadRecord]:
    """In the toolbox. A manifest without one offers no tools, and the rest run in its default runtime."""
    wanted = sorted({tool for workload in WORKLOADS.values() for tool in workload.get("tools", ())})
    looked = Run(client, _ORG).exec(["python3", "-c", _WHICH, *wanted], runtime="toolbox")
    if looked.status != "ok" and looked.reason != Reason.UNKNOWN_RUNTIME:
        raise TargetError(f"The worker's toolbox cannot run Python: {looked.message}")
    fields = {"runtime": "toolbox"} if looked.status == "ok" else {}
    for name, workload in WORKLOADS.items():
        if lacking := sorted(set(workload.get("tools", ())) - set(looked.stdout.split())):
            why = f"the toolbox has no {' or '.join(lacking)}" if fields else "the manifest has no toolbox"
            yield WorkloadRecord(id=name, outcome="not_offered", observed=why, evidence=None)
        else:
            yield _run(client, name, fields)


def _run(client: Client, name: str, fields: dict[str, Any]) -> WorkloadRecord:
    try:
        result = Run(client, _ORG).exec(WORKLOADS[name]["argv"], **fields)
    except (WorkerError, EvidenceRejected) as error:
        return WorkloadRecord(id=name, outcome="failed", observed=str(error), evidence=None)
    passed = (result.status, result.stdout) == ("ok", WORKLOADS[name]["stdout"])
    observed = f"{result.reason or 'ok'}, stdout {result.stdout[:200]!r}"
    observed += "" if passed else f", stderr {result.stderr[-500:]!r}"
    return WorkloadRecord(
        id=name, outcome="passed" if passed else "failed", observed=observed, evidence=result.to_wire()
    )
