"""The soak's course: kills, a warm-up, a long stretch without a kill, and the checks."""

import contextlib
import itertools
import json
import os
import random
import socket
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from hw_client.client import Client
from hw_client.stack import DevelopmentStack
from hw_probes import internet, overlay
from hw_probes.netns import METADATA, OUTSIDE
from hw_probes.soak import books, census
from hw_probes.soak.census import Census
from hw_probes.soak.load import RUNTIME, Caller, Tally
from hw_probes.soak.programs import Need
from hw_probes.soak.witness import Witness
from hw_spec.policy import Policy

#: The share of the operations that is done at the end of the kills, and at the end of the warm-up.
_KILLS_END, _WARM_UP_ENDS = 0.4, 0.5
#: A soak of fewer operations takes one census, and says nothing about growth.
_GROWTH_NEEDS = 200
_VICTIMS = (("supervisor",), ("worker",), ("worker", "supervisor"))
_SETTLE_SECONDS = 30


class _Site(internet.QuietHandler):
    def do_GET(self) -> None:
        self.answer(200, b"decoy")


def install_runtime(folder: Path) -> Path:
    """Returns the overlay. The witness's folder must be `folder`/witness."""
    path, programs = overlay.install(folder / "overlay"), str(folder / "overlay/bin")
    keys = {"binds": ["/usr", programs, str(folder / "witness")], "path": ["/usr/bin", programs]}
    keys |= {"programs": ["flock"], "helpers": ["/usr", programs]}
    lines = [f"[runtimes.{RUNTIME}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    lines += [
        f'egress = {{ hosts = ["{OUTSIDE}", "{METADATA}"], ports = [{internet.PORT}], allowRanges = ["{OUTSIDE}"] }}'
    ]
    path.write_text("\n".join([path.read_text(), *lines, ""]))
    return path


class Trial:
    """This process must be a subreaper, in the decoys' network namespace, with no children but the stack's."""

    def __init__(self, stack: DevelopmentStack, tally: Tally, ledger: Path, callers: int, seed: int) -> None:
        self._stack, self._tally = stack, tally
        self.health = health = stack.connect().health()
        if not (health.ready and health.mode and health.receipt_key):
            raise OSError(f"the stack is not ready: {', '.join(health.blockers)}")
        policy = Policy(policy_version=1, mode=health.mode, trusted_keys=[health.receipt_key])
        self.client = Client(stack.url, stack.token, policy, ledger=ledger, retry_seconds=180)
        needs: dict[Need, bool] = {"proxy": os.geteuid() == 0, "enforcement": health.mode != "development"}
        met = {need for need, is_met in needs.items() if is_met}
        self._callers = [Caller(self.client, f"org-{n % 3}", tally, met, seed * 1000 + n) for n in range(callers)]
        self._chance = random.Random(seed)
        self.kills: Counter[str] = Counter()

    def load(self, until: float, kills: int = 0) -> None:
        """Until so many operations have been sent in all, and the kills are spread among them."""
        sent, first = self._tally.sent, len(self._tally.sent)
        marks = [first + (until - first) * (n + 0.5) / kills for n in range(kills)]
        stopped = False

        def work(caller: Caller) -> None:
            while (len(sent) < until or marks) and not stopped and not self._tally.faults:
                caller.step()
            caller.close_run()

        with ThreadPoolExecutor(len(self._callers)) as pool:
            working = [pool.submit(work, caller) for caller in self._callers]
            try:
                victims = itertools.cycle(_VICTIMS if kills > 1 else _VICTIMS[-1:])
                while wait(working, 0.02).not_done:
                    if marks and len(sent) >= marks[0]:
                        time.sleep(self._chance.uniform(0, 0.05))
                        self._kill(next(victims))
                        del marks[0]
                    elif self._stack.has_stopped():
                        raise OSError("a daemon stopped by itself")
            finally:
                stopped = True
        for job in working:
            job.result()

    def _kill(self, victims: tuple[str, ...]) -> None:
        stack = self._stack
        self._tally.era += 1
        for name in victims:
            with stack.processes[name] as process:
                process.kill()
            self.kills[name] += 1
        for name in victims:
            if name == "worker":
                with socket.create_server(("127.0.0.1", urlsplit(stack.url).port), backlog=1024) as listener:
                    stack.start(name, listener.fileno())
            else:
                stack.start(name)
        stack.connect().close()
        self._tally.era += 1

    def census(self, cgroup_root: Path | None, faults: Callable[[Census], Iterator[str]]) -> Census:
        """Every kind of operation comes first, and then a crowd, so that each census finds the bounded caches full.

        The pool refills and renews itself in the background, so this waits for two looks that agree and are clean.
        """
        with ThreadPoolExecutor(count := len(self._callers)) as pool:

            def every_kind(number: int, caller: Caller) -> None:
                # The pool keeps a shape from its second use, and one kind has a shape of its own.
                for kind in ["full tmpfs", *caller.kinds][number::count]:
                    caller.step(kind)
                caller.close_run()

            list(pool.map(every_kind, itertools.count(), self._callers))
        self._callers[0].step("crowd")
        self._callers[0].close_run()
        self.client.close()
        deadline, last = time.monotonic() + _SETTLE_SECONDS, None
        while True:
            time.sleep(0.5)
            reap_orphans(self._stack)
            try:
                now = census.take(self._stack, os.getpid(), cgroup_root)
            except OSError:
                if time.monotonic() > deadline:
                    raise
                continue
            is_steady = last and (last.waiting, last.descriptors) == (now.waiting, now.descriptors)
            if (is_steady and not any(faults(now))) or time.monotonic() > deadline:
                self._tally.faults += faults(now)
                return now
            last = now


def reap_orphans(stack: DevelopmentStack) -> None:
    """Does init's job for the children of a killed supervisor. One that still runs stays, and is counted."""
    for pid in census.descendants(os.getpid()).keys() - {process.pid for process in stack.processes.values()}:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


def soak(
    folder: Path, settings: Mapping[str, str | int], operations: int, kills: int, callers: int, seed: int
) -> dict[str, Any]:
    """Returns the report. It has passed if `faults` is empty."""
    began, witness = time.monotonic(), Witness(folder / "witness")
    tally = Tally(witness)
    cgroup_root = Path(str(settings["cgroupRoot"])) if "cgroupRoot" in settings else None
    settings = {"manifestOverlay": str(install_runtime(folder)), **settings}
    root = Path(str(settings.pop("root", folder / "root")))
    with (
        contextlib.closing(witness),
        internet.serving(internet.Server((OUTSIDE, internet.PORT), _Site)),
        DevelopmentStack(root, settings=settings) as stack,
    ):
        trial = Trial(stack, tally, folder / "ledger.sqlite3", callers, seed)
        trial.load(operations * _KILLS_END, kills)
        before = Census(0, {}, {}, {}, {})
        if operations >= _GROWTH_NEEDS:
            trial.load(operations * _WARM_UP_ENDS)
            before, quiet_from = trial.census(cgroup_root, Census.leftovers), len(tally.sent)
        trial.load(operations)
        after = trial.census(cgroup_root, lambda now: itertools.chain(now.leftovers(), now.growth(before)))
        for process in stack.processes.values():
            process.terminate()
        exits = {name: process.wait(120) for name, process in stack.processes.items()}
        tally.faults += [f"exit: the {name} exited with {code}" for name, code in exits.items() if code]
        reap_orphans(stack)
        tally.faults += census.after_the_stop(stack.root, os.getpid(), cgroup_root).leftovers()
        # A daemon logs an error only for a fault of its own.
        lines = stack.log.read_text(errors="replace").splitlines()
        tally.faults += [f"log: {line}" for line in lines if '"level": "error"' in line or not line.startswith("{")]
        assert trial.client.ledger
        with trial.client.ledger as ledger:
            keys = trial.client.policy.trusted_keys
            tally.faults += books.discrepancies(tally.sent, ledger.rows(), witness.look().starts, keys)
            endings = Counter(row.reason or row.status for row in ledger.rows())
    return {
        "soakVersion": 1,
        "mode": trial.health.mode,
        "seed": seed,
        "seconds": round(time.monotonic() - began),
        "operations": len(tally.sent),
        "operationsBetweenCensuses": len(tally.sent) - quiet_from if before.memory_kib else None,
        "startsWitnessed": witness.starts.total(),
        "kills": dict(trial.kills),
        "kinds": dict(tally.kinds.most_common()),
        "endings": dict(endings.most_common()),
        "waitingSandboxes": after.waiting,
        "descriptors": _pairs(before.descriptors, after.descriptors),
        "threads": _pairs(before.threads, after.threads),
        "memoryKiB": _pairs(before.memory_kib, after.memory_kib),
        "faults": tally.faults,
    }


def _pairs(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, list[int | None]]:
    return {name: [value, after.get(name)] for name, value in before.items()}
