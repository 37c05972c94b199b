"""What a target is, and the real one: a supervisor, attacked through its worker."""

import contextlib
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from ipaddress import IPv4Address
from pathlib import Path
from typing import Protocol

from hw_client.client import Client
from hw_client.run import Run
from hw_probes import overlay
from hw_probes.contract import Contract, Need, Observation, observe
from hw_probes.decoys import Decoys
from hw_spec.result import Result

_PROXY_PORT = 3128


class TargetError(Exception):
    """The target cannot be probed at all."""


class Target(Protocol):
    #: Why a need cannot be met here.
    lacks: dict[Need, str]

    def attack(self, contract: Contract, decoys: Decoys) -> contextlib.AbstractContextManager[Observation]:
        """What the target left behind stays there, for the witnesses, until the context ends."""


class Supervised:
    def __init__(self, client: Client) -> None:
        self._client = client
        result = Run(client, "battery").exec(["adversary", "dump_environment"], runtime=overlay.RUNTIME)
        if result.status != "ok":
            advice = "If it lacks the runtime, give its supervisor the overlay from `hw-battery overlay`."
            raise TargetError(f"The worker cannot run the adversary: {result.message}\n{advice}")
        variables = observe(result.stdout_bytes, b"", "ok", None, "").data.decode().split("\0")
        self._twin = next(entry for entry in variables if entry.startswith("PATH="))[5:] + "/twin"
        self.lacks: dict[Need, str] = {}
        if result.mode == "development":
            self.lacks["enforcement"] = "development mode has no cgroups or quotas; the lab runs this"
        if not result.landlock.available:
            self.lacks["landlock"] = "this kernel has no Landlock"
        proxied = self._exec(Run(client, "battery"), "check", "count_descriptors", "proxy-only")
        if proxied.status != "ok":
            self.lacks["proxy"] = str(proxied.message)

    def _exec(self, run: Run, op_id: str, attempt: str, network: str, **limits: object) -> Result:
        argv = ["adversary", *attempt.split()]
        return run.exec(argv, opId=op_id, runtime=overlay.RUNTIME, network=network, limits=limits)

    @contextlib.contextmanager
    def _neighbour(self, decoys: Decoys) -> Iterator[dict[str, object]]:
        """Another org's sandbox, listening. Its addresses are read from outside."""
        run = Run(self._client, "battery-neighbour")
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._exec, run, "op", f"listen {decoys.mark} {decoys.names['port']}", "proxy-only")
            try:
                while not (pids := decoys.marked_processes()) and not running.done():
                    time.sleep(0.02)
                if not pids:
                    raise OSError(f"the neighbour did not start: {running.result().message}")
                block = re.findall(
                    r"169\.254\.\d+\.\d+(?=\n +/32 host)", Path(f"/proc/{pids[0]}/net/fib_trie").read_text()
                )
                address = IPv4Address(block[0])
                yield {"neighbour": address, "neighbour_proxy": address - 1, "proxy_port": _PROXY_PORT}
            finally:
                self._client.cancel(run.org_id, run.run_id, "op")

    @contextlib.contextmanager
    def attack(self, contract: Contract, decoys: Decoys) -> Iterator[Observation]:
        run = Run(self._client, "battery")
        with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
            names = stack.enter_context(self._neighbour(decoys)) if "{neighbour" in contract.attempt else {}
            attempt = contract.attempt.format(twin=self._twin, **decoys.names, **names)
            running = pool.submit(self._exec, run, contract.id, attempt, contract.network, **contract.limits)
            if contract.cancel:
                while len(decoys.marked_processes()) < 2 and not running.done():
                    time.sleep(0.02)
                time.sleep(0.2)  # for its report
                self._client.cancel(run.org_id, run.run_id, contract.id)
        result = running.result()
        files = b"".join(run.read(output.path) for output in result.outputs)
        yield observe(result.stdout_bytes, files, result.reason or "ok", result.signal, result.sandbox_backend)
