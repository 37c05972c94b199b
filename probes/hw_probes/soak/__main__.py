"""`python -m hw_probes.soak`"""

import ctypes
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter, validators

from hw_client.client import WorkerError
from hw_client.stack import StackError
from hw_probes import netns
from hw_probes.decoys import PARENT
from hw_probes.soak import disk
from hw_probes.soak.course import Size, soak
from hw_spec.errors import InputError, refuse
from hw_spec.text import inert

_PR_SET_CHILD_SUBREAPER = 36

app = App(name="python -m hw_probes.soak", default_parameter=Parameter(negative=()))


@app.default
def run(
    *,
    operations: Annotated[int, Parameter(validator=validators.Number(gte=1))] = 20_000,
    kills: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 24,
    rounds: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 4,
    files: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=20_000))] = 5000,
    flood_mib: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=8))] = 8,
    callers: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=256))] = 8,
    keep_filling: bool = False,
    wire_version: Literal[1, 2] | None = None,
    seed: int = 0,
    parent: Path = Path(PARENT),
    setting: list[str] | None = None,
) -> int:
    """Load a private stack, set off faults, check every result, and print a JSON report. Exit 1 if it has findings.

    Parameters
    ----------
    operations: How many to send, at least. Below 200, growth is not measured.
    kills: How often to kill the supervisor, the worker or both, during the first 40% of them.
    rounds: How often to set off each other fault: stops, damage, a hostile neighbour and a full disk.
    files: How many files the hostile neighbour's large run has.
    flood_mib: How many MiB of NUL bytes it prints on each stream.
    callers: How many are sent at once.
    keep_filling: On the full disk, take all the room that is made, as a runaway log would.
    wire_version: The only one to speak. By default it is both.
    seed: Chooses the mix.
    parent: Where to make the working folder. Qualification mode needs a place that only root can change.
    setting: KEY=VALUE for the [supervisor] table, such as mode=qualification. Repeat it for more.
    """
    settings: dict[str, str | int] = {}
    for text in setting or ():
        key, has_value, value = text.partition("=")
        if not (has_value and key.isalpha()):
            raise refuse("--setting", "write KEY=VALUE, such as poolSize=0")
        settings[key] = int(value) if value.isdecimal() else value
    if not netns.isolate():
        raise refuse("", "this host gives the soak no network namespace of its own; run it as root")
    if rounds:
        disk.enter_mount_namespace()
    # Whatever a killed daemon leaves running becomes our child, where the census finds it.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory(prefix="hw-soak-", dir=parent.resolve()) as folder:
        os.chmod(folder, 0o755)
        size = Size(operations, kills, rounds, files, flood_mib, callers, keep_filling)
        report = soak(Path(folder), settings, size, [wire_version] if wire_version else [1, 2], seed)
    print(json.dumps(report, indent=2))
    return int(bool(report["findings"]))


if __name__ == "__main__":
    try:
        sys.exit(app(exit_on_error=False))
    except CycloptsError:
        sys.exit(2)
    except (InputError, StackError, WorkerError, OSError) as error:
        print(f"soak: {inert(str(error))}", file=sys.stderr)
        sys.exit(2)
