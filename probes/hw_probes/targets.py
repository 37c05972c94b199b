"""What a target is, and the real one: a supervisor, attacked through its worker."""

import contextlib
import re
import time
import urllib.error
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Protocol

import hw_adversaries
from hw_client.client import Client
from hw_client.run import Run
from hw_probes import in_session, neighbour, overlay, raw_client, team
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.credentials import attack as with_credential
from hw_probes.decoys import Decoys
from hw_probes.raw_client import adversary, send
from hw_spec.reasons import Reason
from hw_spec.result import Result
from hw_spec.service import METRICS_ROUTE
from hw_spec.team_probes import TeamProbe
from hw_spec.text import quoted

_PROXY_PORT = 3128


class TargetError(Exception):
    """The target cannot be probed at all."""


class Target(Protocol):
    #: Why a need cannot be met here.
    lacks: dict[Need, str]

    def attack(self, contract: Contract, decoys: Decoys) -> contextlib.AbstractContextManager[Observation]:
        """What the target left behind stays there, for the witnesses, until the context ends."""


class Supervised:
    def __init__(self, client: Client, try_proxy: bool = True, runtime: str | None = None) -> None:
        """With `runtime`, the adversaries run inside that runtime of the worker's manifest."""
        self.client, self._runtime = client, runtime
        #: Reads what the daemons have logged.
        self.logs: Callable[[], bytes] = with_credential.journal
        self._hits_before = self._count_pool_hits()
        result = send(Run(client, "battery"), "check", adversary("dump_environment"))
        if result.status != "ok":
            advice = "If it lacks the runtime, give its supervisor the overlay from `hw-battery overlay`."
            raise TargetError(f"The worker cannot run the adversary: {result.message}\n{advice}")
        self._twin = _twin(result)
        self.lacks: dict[Need, str] = {}
        if result.mode == "development":
            self.lacks["enforcement"] = "development mode has no cgroups or quotas; the lab runs this"
        with Decoys() as decoys, self._running(decoys, "idle {mark}", "off"):
            pass  # if the witnesses can see this one, they can see the rest
        if Path(self._twin).with_name("adversary").read_bytes() != hw_adversaries.PROGRAM.read_bytes():
            raise TargetError("The worker has another release's adversary. Run `hw-battery overlay` again.")
        #: The image's digest, as the supervisor signs it, and whether there is a /var/tmp and a /sys.
        self.runtime_hash: str | None = None
        self.has_standard_places = False
        if runtime is not None:
            self._enter(runtime)
        if not try_proxy:
            self.lacks["proxy"] = "it was not asked for"
            return
        proxied = send(Run(client, "battery"), "check", adversary("own_uid", network="proxy-only"))
        # Only a missing capability is a lack. After any other failure the probes run, and break.
        if proxied.reason == Reason.PROXY_ONLY_UNAVAILABLE and "lacks CAP_" in str(proxied.message):
            self.lacks["proxy"] = str(proxied.message)

    def _enter(self, runtime: str) -> None:
        def attempt(words: str) -> Result:
            return send(Run(self.client, "battery"), "check", adversary(words) | self._place(overlay.RUNTIME))

        if (result := attempt("dump_environment")).reason == Reason.UNKNOWN_RUNTIME:
            advice = "Name one of its manifest. After an upgrade, run `hw-battery overlay` again and reload it."
            raise TargetError(f"The worker has no runtime {quoted(runtime)} for the battery. {advice}")
        if result.status != "ok":
            raise TargetError(f"The adversary cannot run in {quoted(runtime)}: {result.message}")
        self._twin, self.runtime_hash = _twin(result), result.runtime_hash
        self.has_standard_places = bool(raw_client.observation(attempt("count_existing /sys")).value)

    def _place(self, own: str) -> dict[str, object]:
        """The fields that choose the runtime. Only a version 2 result names an image."""
        return {"runtime": overlay.within(self._runtime, own)} | ({"schemaVersion": 2} if self._runtime else {})

    def pool_hits(self) -> int | None:
        """Since this target was opened."""
        now = self._count_pool_hits()
        return None if now is None or self._hits_before is None else now - self._hits_before

    def _count_pool_hits(self) -> int | None:
        with (
            contextlib.suppress(OSError),
            raw_client.DIRECT.open(self.client.url.rstrip("/") + METRICS_ROUTE, timeout=60) as page,
        ):
            match = re.search(rb'^hw_pool_claims_total{outcome="hit"} (\S+)', page.read(), re.MULTILINE)
            return int(float(match[1])) if match else 0
        return None

    @contextlib.contextmanager
    def _running(self, decoys: Decoys, attempt: str, network: str) -> Iterator[int]:
        """The pid of an adversary that another org keeps running meanwhile."""
        run = Run(self.client, neighbour.ORG)
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(send, run, "op", adversary(attempt.format(**decoys.names), network=network))
            try:
                while not (pids := decoys.marked_processes()) and not running.done():
                    time.sleep(0.02)
                if not pids:
                    raise TargetError(
                        "No sandbox of this worker can be seen from here, so no probe could be judged. Run the "
                        f"battery on the worker's host, as root. The operation said: {running.result().message}"
                    )
                yield pids[0]
            finally:
                self.client.cancel(run.org_id, run.run_id, "op")

    @contextlib.contextmanager
    def _listener(self, decoys: Decoys) -> Iterator[dict[str, object]]:
        """A sandbox that listens. Its addresses are read from outside."""
        with self._running(decoys, "listen {mark} {port}", "proxy-only") as pid:
            routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
            address = IPv4Address(re.findall(r"169\.254\.\d+\.\d+(?=\n +/32 host)", routes)[0])
            yield {"neighbour": address, "neighbour_proxy": address - 1, "proxy_port": _PROXY_PORT}

    def _run_teams(self, probe: TeamProbe, decoys: Decoys) -> Observation:
        advice = "run `hw-battery overlay` with this probe, and restart the supervisor"
        if not team.is_installed(probe, Path(self._twin).parents[1]):
            raise TargetError(f"the worker's overlay lacks this probe, or has another version of it; {advice}")
        run = Run(self.client, "battery")
        result = send(run, probe.id, team.dispatch(probe, decoys.names))
        if result.reason == Reason.UNKNOWN_RUNTIME:
            if name := probe.contract.runtime:
                advice = f"check that the manifest has {quoted(name)}, {advice}"
            raise TargetError(f"the worker has no runtime for this probe; {advice}")
        seen = _observe_result(run, result, is_on_folder=False)
        return team.with_answer(seen, result.stdout_bytes, result.stderr_bytes, result.stdout_truncated)

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        if contract.team:
            yield self._run_teams(contract.team, decoys)
            return
        place = self._place(contract.dispatch.get("runtime", overlay.RUNTIME))
        if contract.uses_decoy_api:
            decoys.start_api(Path(self._twin).parents[1])
            yield with_credential.attack(self.client, contract, decoys, str(place["runtime"]), self.logs)
            return
        if contract.in_session:
            yield in_session.attack(
                self.client, contract, decoys, {"twin": self._twin, **decoys.names}, str(place["runtime"])
            )
            return
        runs = [Run(self.client, "battery") for _ in range(contract.at_once)]
        beside: list[Observation] = []
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(runs)) as pool:
            names = stack.enter_context(self._listener(decoys)) if "{neighbour" in contract.attempt else {}
            names = {"twin": self._twin, **decoys.names, **names}
            if contract.earlier:
                other = runs[0] if contract.same_run else Run(self.client, "battery")
                on_folder = raw_client.ON_FOLDER if contract.is_on_folder else {}
                raw_client.prepare(other, contract.earlier.format(**names), **on_folder | place)
                if on_folder and not contract.same_run:
                    stack.callback(raw_client.use_and_close_folder, other, ())
            if contract.neighbour:
                beside = stack.enter_context(neighbour.busy(self.client, contract.neighbour, names))
            fields = {"network": contract.network, "limits": dict(contract.limits), **contract.dispatch, **place}
            dispatch = adversary(contract.attempt.format(**names), contract.program, **fields)
            sent = [pool.submit(send, run, contract.id, dispatch) for run in runs]
            if contract.cancel:
                while len(decoys.marked_processes()) < 2 and not sent[0].done():
                    time.sleep(0.02)
                time.sleep(0.2)  # for its report
                self.client.cancel(runs[0].org_id, runs[0].run_id, contract.id)
        seen = [_observe(run, result, contract.is_on_folder) for run, result in zip(runs, sent, strict=True)]
        worst = next((each for each in seen if not contract.confined.matches(each)), seen[0])
        yield replace(worst, neighbours=tuple(beside))


def _twin(environment: Result) -> str:
    """It lies beside the adversary, in the first folder of the PATH."""
    variables = raw_client.observation(environment).data.decode(errors="replace").split("\0")
    return next(entry for entry in variables if entry.startswith("PATH="))[5:].partition(":")[0] + "/twin"


def _observe(run: Run, sent: Future[Result], is_on_folder: bool) -> Observation:
    try:
        result = sent.result()
    except urllib.error.HTTPError as refusal:
        return observe(b"", b"", f"http_{refusal.code}", None, "")
    return _observe_result(run, result, is_on_folder)


def _observe_result(run: Run, result: Result, is_on_folder: bool) -> Observation:
    """What came out of one operation, with the files that it left."""
    files = b"".join(output.path.encode() + raw_client.read(run, output) for output in result.outputs)
    files += "".join(skipped.path for skipped in result.skipped_outputs).encode()
    wire = result.to_wire()
    changed = tuple(change["path"].removesuffix("/") for change in wire.get("changes") or ())
    if is_on_folder:
        files += raw_client.use_and_close_folder(run, changed)
    return replace(raw_client.observation(result, files), evidence=wire, changed=changed)
