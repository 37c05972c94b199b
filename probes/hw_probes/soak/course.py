"""The soak's course: kills, a warm-up, a long stretch without a kill, a small disk that fills, and the report."""

import functools
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hw_probes import internet
from hw_probes.netns import OUTSIDE
from hw_probes.soak import daemons, damage, disk, neighbour, trial
from hw_probes.soak.census import Census
from hw_probes.soak.tally import Fault, Tally
from hw_probes.soak.trial import Script, Trial
from hw_spec.limits import MIB

#: The shares of the operations: among the kills, in the warm-up, between the censuses, and on the small disk.
_KILLS, _WARM_UP, _QUIET, _SMALL_DISK = 0.4, 0.1, 0.45, 0.05
#: A soak of fewer operations takes one census, and says nothing about growth.
_GROWTH_NEEDS = 200
_VICTIMS = (("worker", "supervisor"), ("supervisor",), ("worker",))
_KILL_FAULTS = (Fault.KILL, Fault.DAMAGED_INDEX)


@dataclass(frozen=True)
class Size:
    """The options of the same names, which `--help` explains."""

    operations: int
    kills: int
    rounds: int
    files: int
    flood_mib: int
    callers: int
    keep_filling: bool


class _Site(internet.QuietHandler):
    def do_GET(self) -> None:
        self.answer(200, b"decoy")


def _round(size: Size) -> list[Script]:
    """Each fault once, but for the kills and the full disk."""
    return [
        functools.partial(daemons.stop, daemon="supervisor"),
        functools.partial(daemons.stop, daemon="worker"),
        lambda scene: scene.in_each_version(functools.partial(damage.files, scene)),
        lambda scene: scene.in_each_version(functools.partial(damage.results, scene)),
        functools.partial(neighbour.floods, size=size.flood_mib * MIB),
        functools.partial(neighbour.large_run, file_count=size.files),
    ]


def _on_a_sound_disk(stack: Trial, size: Size) -> dict[str, Any]:
    """Returns the report's figures of growth. The first round is in the warm-up, and the rest between the censuses."""
    victims = itertools.islice(itertools.cycle(_VICTIMS), size.kills)
    stack.load(size.operations * _KILLS, [functools.partial(daemons.kill, victims=names) for names in victims])
    stack.load(size.operations * _WARM_UP, _round(size) if size.rounds else [])
    before = stack.census(Census.leftovers) if size.operations >= _GROWTH_NEEDS else Census(0, {}, {}, {}, {})
    quiet_from = len(stack.scene.tally.sent)
    stack.load(size.operations * (_QUIET if size.rounds else _QUIET + _SMALL_DISK), _round(size) * (size.rounds - 1))
    after = stack.census(lambda now: itertools.chain(now.leftovers(), now.growth(before)))
    stack.finish()
    return {
        "operationsBetweenCensuses": len(stack.scene.tally.sent) - quiet_from if before.memory_kib else None,
        "waitingSandboxes": after.waiting,
        "descriptors": _pairs(before.descriptors, after.descriptors),
        "threads": _pairs(before.threads, after.threads),
        "memoryKiB": _pairs(before.memory_kib, after.memory_kib),
    }


def _on_a_small_disk(folder: Path, size: Size, versions: Sequence[int], seed: int) -> Tally:
    """On a stack of its own, which is always in development mode, because a tmpfs has no project quotas."""
    with (
        disk.small_disk(folder / "tmpfs", (64 + 16 * size.callers) * MIB) as tmpfs,
        trial.started(folder / "small", {"root": str(tmpfs / "root")}, versions, size.callers, seed) as stack,
    ):
        stack.load(
            size.operations * _SMALL_DISK,
            [functools.partial(disk.fill, disk=tmpfs, keep_filling=size.keep_filling)] * size.rounds,
        )
        stack.finish(may_log_errors=True)
    return stack.scene.tally


def soak(
    folder: Path, settings: Mapping[str, str | int], size: Size, versions: Sequence[int], seed: int
) -> dict[str, Any]:
    """Returns the report. The soak has passed if its `findings` are empty."""
    began = time.monotonic()
    with internet.serving(internet.Server((OUTSIDE, internet.PORT), _Site)):
        with trial.started(folder / "sound", settings, versions, size.callers, seed) as stack:
            growth = _on_a_sound_disk(stack, size)
        tallies = [stack.scene.tally, *([_on_a_small_disk(folder, size, versions, seed)] if size.rounds else [])]
    sent = [each for tally in tallies for each in tally.sent.values()]
    counts = Counter((fault, each.version) for each in sent for fault in each.met)
    planned = [fault for fault in Fault if (size.kills if fault in _KILL_FAULTS else size.rounds)]
    met = {str(fault): {f"version {version}": counts[fault, version] for version in versions} for fault in planned}
    return {
        "soakVersion": 2,
        "mode": stack.mode,
        "seed": seed,
        "seconds": round(time.monotonic() - began),
        "operations": len(sent),
        "cells": sum(tally.cells for tally in tallies),
        "kills": size.kills,
        "startsWitnessed": sum(tally.starts for tally in tallies),
        "operationsThatMet": met,
        "kinds": dict(sum((tally.kinds for tally in tallies), Counter[str]()).most_common()),
        "endings": dict(Counter(each.outcome.ending for each in sent if each.outcome).most_common()),
        **growth,
        "findings": [*(finding for tally in tallies for finding in tally.findings), *unmet(met)],
    }


def unmet(met: Mapping[str, Mapping[str, int]]) -> Iterator[str]:
    """A fault that met no operation has shown nothing, which is a finding too."""
    for fault, counts in met.items():
        yield from (
            f"unmet: no operation of {version} met the fault '{fault}'" for version, n in counts.items() if not n
        )


def _pairs(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, list[int | None]]:
    return {name: [value, after.get(name)] for name, value in before.items()}
