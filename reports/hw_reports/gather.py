"""Collects the evidence, by running our other commands as processes."""

import contextlib
import http.client
import json
import os
import re
import secrets
import ssl
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from hw_reports import origin, team
from hw_reports.evidence import BatteryTrial, Evidence, Fixture, FixturesTrial, Origin, Running, Trials, needs_amendment
from hw_spec import cosign, fixtures, team_probes
from hw_spec.config import Config, SupervisorConfig
from hw_spec.doctor import DoctorRecord
from hw_spec.errors import InputError, refuse
from hw_spec.probes import BatteryRecord, ProbeRecord
from hw_spec.result import Result
from hw_spec.service import HEALTH_ROUTE, OPS_ROUTE, Health, Problem
from hw_spec.text import inert
from hw_spec.verifier import EvidenceRejected, audit
from hw_spec.wire import FILE_MAX_BYTES, read_file

#: In a checkout this is a link to evidence-fixtures, and in the wheel a copy.
FIXTURES = Path(__file__).with_name("fixtures")

_URL, _TOKEN = "SANDBOX_WORKER_URL", "SANDBOX_WORKER_TOKEN"
_COMMAND_TIMEOUT_SECONDS = 3600
_HTTP_TIMEOUT_SECONDS = 60
#: More would slow a small host enough to break the probes that have a time limit.
_BATTERIES_AT_ONCE = 2
#: What a report keeps of a result from a runtime or a team's probe. Its output may hold variables and files.
_KEPT_OF_A_RESULT = (
    *("status", "reason", "mode", "supervisorBuildId", "capabilityShellHash", "seccompProfileHash", "bwrapHash"),
    *("operationManifestHash", "manifestOverlayHash", "sandboxProfileHash", "runtimeHash"),
)
_NO_BATTERY = "production refuses the battery's overlay, and there is no earlier report to take its records from"


class Collector:
    """Collects the evidence about one supervisor: the configured one, or else a private development stack."""

    def __init__(self, config_path: Path | None, probes: Sequence[str] = ()) -> None:
        self._options = ["--config", str(config_path)] if config_path else []
        self._config = Config.load(config_path) if config_path else None
        self.settings = self._config.supervisor if self._config else SupervisorConfig(mode="development")
        self._probe_folders = team_probes.folders_of(probes)
        overlay = self.settings.manifest_overlay
        if overlay and (installed := Path(overlay).with_name(team_probes.INSTALLED)).exists():
            self._probe_folders.append(installed)
        self._team_probes = team.required_by(team_probes.load(self._probe_folders))
        self._url = os.environ.get(_URL)
        if self._config and not self._url:
            worker = self._config.worker
            host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(worker.host, worker.host)
            scheme = "https" if worker.tls_certificate else "http"
            self._url = f"{scheme}://{f'[{host}]' if ':' in host else host}:{worker.port}"

    def collect(self, earlier: Trials | None, wheel: Path | None, one_off_key: bool) -> Evidence:
        _print_progress("checking the host")
        started = datetime.now(UTC).replace(microsecond=0)
        doctor = DoctorRecord.from_json(_run("hw_supervisor", "doctor", "--json", *self._options), "doctor's output")
        here = Origin(
            build=origin.build(),
            manifest_hash=doctor.hashes.operation_manifest_hash,
            overlay_hash=doctor.hashes.manifest_overlay_hash,
            host=origin.host(),
            at=started,
        )
        return Evidence(
            origin=here,
            doctor=doctor,
            trials=earlier or self._run_trials(here, list(doctor.runtimes or ())),
            wheel=origin.wheel(wheel),
            running=self._running(),
            cosign=_check_cosign(cosign.Places.of(self.settings)),
            amendment=_check_cosign(cosign.Places.of_amendment(self.settings)) if needs_amendment(doctor) else None,
            team_probes=self._team_probes or None,
            signed_with_one_off_key=one_off_key,
        )

    def _run_trials(self, here: Origin, runtimes: list[str]) -> Trials:
        if self.settings.mode == "production":
            absent = BatteryTrial(origin=here, error=_NO_BATTERY)
            inside = dict.fromkeys(runtimes, absent)
            return Trials(battery=absent, control=absent, fixtures=_fixtures(here), runtimes=inside)
        _print_progress("running the battery, its control, the workloads and the fixtures, and attacking each runtime")
        worker = self._worker_variables()
        own = [f"--probes={folder}" for folder in self._probe_folders]
        runs = [["--workloads", *own], ["--target", "wide-open", *own]]
        runs += [[f"--runtime={name}", "--short"] for name in runtimes]
        with ThreadPoolExecutor(_BATTERIES_AT_ONCE) as pool:
            trials = list(pool.map(lambda options: _battery(here, options, worker), runs))
        battery = trials[0]
        if battery.record and not self._config:
            # A private stack's overlay is made on the spot, so only its results know the hash.
            seen = (probe.evidence["manifestOverlayHash"] for probe in battery.record.probes if probe.evidence)
            here = here.model_copy(update={"overlay_hash": next(seen, None)})
        battery, control, *others = (trial.model_copy(update={"origin": here}) for trial in trials)
        inside = dict(zip(runtimes, others, strict=True))
        return Trials(battery=battery, control=control, fixtures=_fixtures(here), runtimes=inside)

    def _worker_variables(self) -> dict[str, str]:
        """The variables that aim the battery at the worker."""
        token, token_file = os.environ.get(_TOKEN, ""), self._config and self._config.worker.token_file
        if token_file and not token:
            text = read_file(Path(token_file)).decode("utf-8-sig", "replace")
            token = "".join(re.sub(r"(^|\s)#.*", " ", text).split()[:1])
        return {_URL: self._url, _TOKEN: token} if self._url else {}

    def _running(self) -> Running | str:
        if not self._url:
            return f"there is no deployed worker: this host has no configuration, and {_URL} is not set"
        # No manifest has this runtime, so nothing runs. The denial still names the build and the manifest.
        unique = f"cutover-{secrets.token_hex(8)}"
        dispatch = {"schemaVersion": 1, "orgId": "cutover", "runId": unique, "opId": unique, "runtime": unique}
        body = json.dumps(dispatch | {"op": "exec_argv", "args": {"argv": ["true"]}}).encode()
        try:
            health = Health.from_json(_request(self._url, HEALTH_ROUTE)[1])
            status, answer = _request(self._url, OPS_ROUTE, body, self._worker_variables()[_TOKEN])
            if status != 200:
                return f"{self._url} answered {status}: {Problem.from_json(answer).detail}"
            result = Result.from_json(answer)
        except (OSError, ValueError, http.client.HTTPException) as error:
            return inert(f"{self._url} does not answer as a worker does: {error}")
        return Running(
            health=health,
            supervisor_build_id=result.supervisor_build_id,
            operation_manifest_hash=result.operation_manifest_hash,
            foreign=self._why_foreign(health, result, unique),
        )

    def _why_foreign(self, health: Health, result: Result, op_id: str) -> str | None:
        """Why the answer may be another host's, or None if this host's key signed it. The URL could name any worker."""
        try:
            key = _run("hw_supervisor", "key", *self._options).decode().strip()
        except InputError as error:
            return inert(f"this host's key is unknown, so {self._url} may be another host: {error}")
        wire = result.to_wire()
        with contextlib.suppress(EvidenceRejected):
            signed = audit(wire["receipt"], [key])
            wanted = {name: wire[name] for name in ("supervisorBuildId", "operationManifestHash")} | {"opId": op_id}
            if health.receipt_key == key and all(signed.get(name) == value for name, value in wanted.items()):
                return None
        return inert(f"{self._url} does not answer with this host's key, {key}; set {_URL} to this host's own worker")


def _check_cosign(places: cosign.Places) -> cosign.CosignStatus:
    return cosign.check(cosign.Papers.read(places))


def _request(url: str, route: str, body: bytes | None = None, token: str = "") -> tuple[int, bytes]:
    """The status and the body of one HTTP request. It uses no proxy, and follows no redirect."""
    parts = urlsplit(url)
    connection = http.client.HTTPConnection(parts.netloc, timeout=_HTTP_TIMEOUT_SECONDS)
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=os.environ.get("SANDBOX_WORKER_CA_FILE") or None)
        connection = http.client.HTTPSConnection(parts.netloc, timeout=_HTTP_TIMEOUT_SECONDS, context=context)
    if not token.isprintable():
        raise ValueError(f"{_TOKEN} has a control character")  # the error of http.client would quote the token
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"} if body else {}
    with contextlib.closing(connection):
        connection.request("POST" if body else "GET", parts.path.rstrip("/") + route, body, headers)
        response = connection.getresponse()
        return response.status, response.read(FILE_MAX_BYTES)


def _battery(here: Origin, options: list[str], worker: dict[str, str]) -> BatteryTrial:
    try:
        printed = _run("hw_probes", "run", "--json", *options, variables=worker)
        record = BatteryRecord.from_json(printed, "the battery's output")
    except InputError as error:
        return BatteryTrial(origin=here, error=str(error))
    probes = [_without_output(probe) if record.runtime or probe.probe_hash else probe for probe in record.probes]
    return BatteryTrial(origin=here, record=record.model_copy(update={"probes": probes}))


def _without_output(probe: ProbeRecord) -> ProbeRecord:
    kept = probe.evidence and {name: probe.evidence.get(name) for name in _KEPT_OF_A_RESULT}
    return probe.model_copy(update={"evidence": kept})


def _fixtures(here: Origin) -> FixturesTrial:
    try:
        judged = fixtures.judge_all(FIXTURES)
    except InputError as error:
        return FixturesTrial(origin=here, error=str(error))
    cases = [Fixture(name=each.name, expected=list(each.expected), observed=list(each.observed)) for each in judged]
    return FixturesTrial(origin=here, record=cases)


def _run(package: str, *arguments: str, variables: dict[str, str] | None = None) -> bytes:
    """What the command printed. Exit 1 is an answer too. -P keeps the current folder off the import path."""
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", package, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | (variables or {}),
            timeout=_COMMAND_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise refuse("", f"{package} did not finish in {_COMMAND_TIMEOUT_SECONDS} seconds") from None
    if done.returncode not in (0, 1) or not done.stdout:
        said = done.stderr.decode(errors="replace").strip().splitlines()[-3:]
        raise refuse("", " ".join(said) or f"{package} ended with the status {done.returncode}")
    return done.stdout


def _print_progress(text: str) -> None:
    print(f"hw-cutover: {text}", file=sys.stderr, flush=True)
