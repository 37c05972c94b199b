"""One stack under load: its callers, the faults that are set off among them, and the checks at its end."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from hw_client import Client
from hw_client.stack import DevelopmentStack
from hw_probes import internet, overlay
from hw_probes.credentials.keys import API, TLS_PORT
from hw_probes.netns import METADATA, OUTSIDE, IsolatedStack
from hw_probes.soak import books, census, credentials, damage
from hw_probes.soak.census import Census
from hw_probes.soak.checked_run import RUNTIME
from hw_probes.soak.load import Caller
from hw_probes.soak.programs import Need
from hw_probes.soak.scene import Scene
from hw_probes.soak.tally import Tally
from hw_probes.soak.witness import Witness
from hw_spec.policy import Policy

_SETTLE_SECONDS = 30
#: A soak that has found so much stops loading its stack.
_FINDINGS_MAX = 500

#: Sets off one fault, and checks the operations that it aims at it.
Script = Callable[[Scene], None]


def install_runtime(folder: Path) -> Path:
    """Returns the overlay. The witness's folder must be `folder`/witness."""
    path, programs = overlay.install(folder / "overlay"), str(folder / "overlay/bin")
    keys = {"binds": ["/usr", programs, str(folder / "witness")], "path": ["/usr/bin", programs]}
    keys |= {"programs": ["flock", "python3"], "helpers": ["/usr", programs]}
    lines = [f"[runtimes.{RUNTIME}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
    hosts, ports = json.dumps([OUTSIDE, METADATA, API]), [internet.PORT, TLS_PORT]
    lines += [f'egress = {{ hosts = {hosts}, ports = {ports}, allowRanges = ["{OUTSIDE}"] }}']
    lines += [credentials.table(path.parent)] if os.geteuid() == 0 else []
    path.write_text("\n".join([path.read_text(), *lines, ""]))
    return path


class Trial:
    """This process must be a subreaper, in the decoys' network namespace, with no children but the stack's."""

    def __init__(self, scene: Scene, callers: int, seed: int, cgroup_root: Path | None) -> None:
        self.scene, self._stack, self._tally, self._cgroup_root = scene, scene.stack, scene.tally, cgroup_root
        self.mode = scene.client.policy.mode
        needs: dict[Need, bool] = {"proxy": os.geteuid() == 0, "enforcement": self.mode != "development"}
        met = {need for need, is_met in needs.items() if is_met}
        self._callers = [Caller(scene, f"org-{number % 3}", met, seed * 1000 + number) for number in range(callers)]

    def load(self, operations: float, scripts: Sequence[Script] = ()) -> None:
        """Sends at least so many more operations, and runs the scripts one by one, spread among them."""
        sent, first = self._tally.sent, len(self._tally.sent)
        pending = [(first + operations * (n + 0.5) / len(scripts), script) for n, script in enumerate(scripts)]
        stopped = False

        def work(caller: Caller) -> None:
            while (len(sent) < first + operations or pending) and not stopped:
                caller.step()
            caller.close_runs()

        with ThreadPoolExecutor(len(self._callers)) as pool:
            working = [pool.submit(work, caller) for caller in self._callers]
            try:
                while wait(working, 0.02).not_done and len(self._tally.findings) < _FINDINGS_MAX:
                    self._tally.witness.look()
                    if self._stack.has_stopped():
                        raise OSError(f"a daemon has stopped. Its log ends:\n{self._stack.log.read_text()[-2000:]}")
                    if pending and len(sent) >= pending[0][0]:
                        pending[0][1](self.scene)
                        del pending[0]
            finally:
                stopped = True
        for job in working:
            job.result()

    def census(self, findings: Callable[[Census], Iterator[str]]) -> Census:
        """Every kind of operation comes first, and then a crowd, so that each census finds the bounded caches full.

        The pool refills and renews itself in the background, so this waits for two looks that agree and are clean.
        """
        with ThreadPoolExecutor(count := len(self._callers)) as pool:

            def every_kind(number: int, caller: Caller) -> None:
                # The pool keeps a shape from its second use, and one kind has a shape of its own.
                for kind in ["full tmpfs", *caller.kinds][number::count]:
                    caller.step(kind)
                caller.close_runs()

            list(pool.map(every_kind, itertools.count(), self._callers))
        self._callers[0].step("crowd")
        self._callers[0].close_runs()
        self.scene.client.close()
        deadline, last = time.monotonic() + _SETTLE_SECONDS, None
        while True:
            time.sleep(0.5)
            reap_orphans(self._stack)
            try:
                now = census.take(self._stack, os.getpid(), self._cgroup_root)
            except OSError:
                if time.monotonic() > deadline:
                    raise
                continue
            is_steady = last and (last.waiting, last.descriptors) == (now.waiting, now.descriptors)
            if (is_steady and not any(findings(now))) or time.monotonic() > deadline:
                self._tally.findings += findings(now)
                return now
            last = now

    def finish(self, may_log_errors: bool = False) -> None:
        """Stops the daemons, and checks what they left, what they logged, and the ledger."""
        stack, tally, client = self._stack, self._tally, self.scene.client
        for process in stack.processes.values():
            process.terminate()
        exits = {name: process.wait(120) for name, process in stack.processes.items()}
        tally.findings += [f"exit: the {name} exited with {code}" for name, code in exits.items() if code]
        reap_orphans(stack)
        tally.findings += census.after_the_stop(stack.root, os.getpid(), self._cgroup_root).leftovers()
        for line in stack.log.read_text(errors="replace").splitlines():
            # On a sound disk, a daemon logs an error only for a fault of its own.
            is_error = '"level": "error"' in line and not may_log_errors and damage.ORG not in line
            if is_error or not line.startswith("{"):
                tally.findings.append(f"log: {line}")
        starts = tally.witness.starts()
        tally.starts = sum(starts.values())
        assert client.ledger
        with client.ledger as ledger:
            outcomes = {op_id: sent.outcome for op_id, sent in tally.sent.items()}
            keys = client.policy.trusted_keys
            tally.findings += books.discrepancies(outcomes, ledger.rows(), starts, keys)


@contextlib.contextmanager
def started(
    folder: Path, settings: Mapping[str, str | int], versions: Sequence[int], callers: int, seed: int
) -> Iterator[Trial]:
    """Starts a stack with `settings`. Its witness, its ledger and, unless they name one, its root are in `folder`."""
    folder.mkdir()
    folder.chmod(0o755)
    cgroup_root = Path(str(settings["cgroupRoot"])) if "cgroupRoot" in settings else None
    settings = {"manifestOverlay": str(install_runtime(folder)), **settings}
    root = Path(str(settings.pop("root", folder / "root")))
    site = credentials.Site(folder / "overlay") if os.geteuid() == 0 else None
    with (
        contextlib.closing(Witness(folder / "witness")) as witness,
        site.serving() if site else contextlib.nullcontext(),
        (IsolatedStack if site else DevelopmentStack)(root, settings=settings) as stack,
    ):
        with stack.connect() as trusting:
            health = trusting.health()
        if not (health.ready and health.mode and health.receipt_key):
            raise OSError(f"the stack is not ready: {', '.join(health.blockers)}")
        policy = Policy(policy_version=1, mode=health.mode, trusted_keys=[health.receipt_key], allow_sessions=True)
        client = Client(stack.url, stack.token, policy, ledger=folder / "ledger.sqlite3", retry_seconds=180)
        yield Trial(Scene(stack, client, Tally(witness, stack.root), versions, site), callers, seed, cgroup_root)


def reap_orphans(stack: DevelopmentStack) -> None:
    """Does init's job for the children of a killed supervisor. One that still runs stays, and is counted."""
    for pid in census.descendants(os.getpid()).keys() - {process.pid for process in stack.processes.values()}:
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)
