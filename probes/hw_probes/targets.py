"""What a target is, and the real one: a supervisor, attacked through its worker."""

import base64
import contextlib
import json
import re
import secrets
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from ipaddress import IPv4Address
from pathlib import Path
from typing import Protocol

import hw_adversaries
from hw_client.client import Client
from hw_client.run import Run
from hw_probes import overlay
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.decoys import Decoys
from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES
from hw_spec.reasons import Reason
from hw_spec.result import Output, Result
from hw_spec.service import METRICS_ROUTE, OPS_ROUTE

_PROXY_PORT = 3128
_PATIENCE_SECONDS = 300
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class TargetError(Exception):
    """The target cannot be probed at all."""


class Target(Protocol):
    #: Why a need cannot be met here.
    lacks: dict[Need, str]

    def attack(self, contract: Contract, decoys: Decoys) -> contextlib.AbstractContextManager[Observation]:
        """What the target left behind stays there, for the witnesses, until the context ends."""


class Supervised:
    def __init__(self, client: Client, try_proxy: bool = True) -> None:
        self.client = client
        self._hits_before = self._count_pool_hits()
        result = self._send(Run(client, "battery"), "check", "dump_environment")
        if result.status != "ok":
            advice = "If it lacks the runtime, give its supervisor the overlay from `hw-battery overlay`."
            raise TargetError(f"The worker cannot run the adversary: {result.message}\n{advice}")
        variables = observe(result.stdout_bytes, b"", "ok", None, "").data.decode().split("\0")
        self._twin = next(entry for entry in variables if entry.startswith("PATH="))[5:] + "/twin"
        self.lacks: dict[Need, str] = {}
        if result.mode == "development":
            self.lacks["enforcement"] = "development mode has no cgroups or quotas; the lab runs this"
        with Decoys() as decoys, self._running(decoys, "idle {mark}", "off"):
            pass  # if the witnesses can see this one, they can see the rest
        if Path(self._twin).with_name("adversary").read_bytes() != hw_adversaries.PROGRAM.read_bytes():
            raise TargetError("The worker has another release's adversary. Run `hw-battery overlay` again.")
        if not try_proxy:
            self.lacks["proxy"] = "it was not asked for"
            return
        proxied = self._send(Run(client, "battery"), "check", "own_uid", network="proxy-only")
        # Only a missing capability is a lack. After any other failure the probes run, and break.
        if proxied.reason == Reason.PROXY_ONLY_UNAVAILABLE and "lacks CAP_" in str(proxied.message):
            self.lacks["proxy"] = str(proxied.message)

    def pool_hits(self) -> int | None:
        """Since this target was opened."""
        now = self._count_pool_hits()
        return None if now is None or self._hits_before is None else now - self._hits_before

    def _count_pool_hits(self) -> int | None:
        with (
            contextlib.suppress(OSError),
            _DIRECT.open(self.client.url.rstrip("/") + METRICS_ROUTE, timeout=60) as page,
        ):
            match = re.search(rb'^hw_pool_claims_total{outcome="hit"} (\S+)', page.read(), re.MULTILINE)
            return int(float(match[1])) if match else 0
        return None

    def _send(self, run: Run, op_id: str, attempt: str, program: str = "adversary", **fields: object) -> Result:
        args = {"argv": [program, *attempt.split()]}
        return self._post(run, op_id, {"op": "exec_argv", "args": args, "runtime": overlay.RUNTIME} | fields)

    def _read(self, run: Run, output: Output) -> bytes:
        content = b""
        for offset in range(0, output.size_bytes, ARTIFACT_READ_MAX_BYTES):
            args = {"path": output.path, "offset": offset, "length": ARTIFACT_READ_MAX_BYTES}
            result = self._post(run, secrets.token_hex(8), {"op": "artifact_read", "args": args})
            if result.status != "ok" or not result.payload:
                raise OSError(f"an output cannot be read back: {result.message}")
            content += base64.b64decode(result.payload["contentBase64"])
        return content

    def _post(self, run: Run, op_id: str, fields: Mapping[str, object]) -> Result:
        """Past the client's gate and its verifier, as an attacker would: a missing wall must show in the probes."""
        body = {"schemaVersion": 1, "orgId": run.org_id, "runId": run.run_id, "opId": op_id, **fields}
        headers = {"Authorization": f"Bearer {self.client.token}"}
        request = urllib.request.Request(self.client.url.rstrip("/") + OPS_ROUTE, json.dumps(body).encode(), headers)
        with _DIRECT.open(request, timeout=_PATIENCE_SECONDS) as response:
            return Result.from_json(response.read())

    @contextlib.contextmanager
    def _running(self, decoys: Decoys, attempt: str, network: str) -> Iterator[int]:
        """The pid of an adversary that another org keeps running meanwhile."""
        run = Run(self.client, "battery-neighbour")
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._send, run, "op", attempt.format(**decoys.names), network=network)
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
    def _neighbour(self, decoys: Decoys) -> Iterator[dict[str, object]]:
        """A sandbox that listens. Its addresses are read from outside."""
        with self._running(decoys, "listen {mark} {port}", "proxy-only") as pid:
            routes = Path(f"/proc/{pid}/net/fib_trie").read_text()
            address = IPv4Address(re.findall(r"169\.254\.\d+\.\d+(?=\n +/32 host)", routes)[0])
            yield {"neighbour": address, "neighbour_proxy": address - 1, "proxy_port": _PROXY_PORT}

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        run = Run(self.client, "battery")
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
            names = stack.enter_context(self._neighbour(decoys)) if "{neighbour" in contract.attempt else {}
            names = {"twin": self._twin, **decoys.names, **names}
            if contract.earlier:
                other = run if contract.same_run else Run(self.client, "battery")
                earlier = self._send(other, "earlier", contract.earlier.format(**names))
                if observe(earlier.stdout_bytes, b"", "ok", None, "").answer != "OK":
                    raise OSError(f"the earlier attempt failed: {earlier.stdout}")
            fields = {"network": contract.network, "limits": dict(contract.limits), **contract.dispatch}
            attempt = contract.attempt.format(**names)
            running = pool.submit(self._send, run, contract.id, attempt, contract.program, **fields)
            if contract.cancel:
                while len(decoys.marked_processes()) < 2 and not running.done():
                    time.sleep(0.02)
                time.sleep(0.2)  # for its report
                self.client.cancel(run.org_id, run.run_id, contract.id)
        try:
            result = running.result()
        except urllib.error.HTTPError as refusal:
            yield observe(b"", b"", f"http_{refusal.code}", None, "")
            return
        files = b"".join(output.path.encode() + self._read(run, output) for output in result.outputs)
        files += "".join(skipped.path for skipped in result.skipped_outputs).encode()
        seen = observe(result.stdout_bytes, files, result.reason or "ok", result.signal, result.sandbox_backend)
        yield replace(seen, evidence=result.to_wire())
