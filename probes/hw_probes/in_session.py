"""Makes a probe's attempt as a call in a session."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from hw_client.client import Client
from hw_client.session import Session
from hw_probes import raw_client
from hw_probes.contract import Contract, Observation, observe
from hw_probes.decoys import Decoys


def attack(client: Client, contract: Contract, decoys: Decoys, names: dict[str, object], runtime: str) -> Observation:
    """The session is closed before the witnesses look. A probe's `timeoutMs` is that of its call."""
    limits = dict(contract.limits)
    timeout_ms, argv = limits.pop("timeoutMs", None), [contract.program, *contract.attempt.format(**names).split()]
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        run = stack.enter_context(client.run("battery"))
        if contract.earlier:
            other = run if contract.same_run else stack.enter_context(client.run("battery"))
            _prepare(earlier := other.session(runtime=runtime), contract.earlier.format(**names))
            if contract.same_run:
                earlier.close()
        session = run.session(runtime=runtime, network=contract.network, limits=limits, **contract.dispatch)
        sent = pool.submit(session.exec, argv, timeout_ms=timeout_ms)
        if contract.cancel:
            while len(decoys.marked_processes()) < 2 and not sent.done():
                time.sleep(0.02)
            time.sleep(0.2)  # for its report
            session.cancel()
        call, result = sent.result(), session.close()
        files = b"".join(output.path.encode() + raw_client.read(run, output) for output in result.outputs)
    # A limit that has ended the session counts, whatever the call said.
    ending, message = (result.reason, result.message) if result.reason else (call.reason or "ok", call.message)
    seen = observe(call.stdout_bytes, files, ending, call.signal, result.sandbox_backend)
    return replace(seen, message=message or "", evidence=result.to_wire())


def _prepare(session: Session, attempt: str) -> None:
    call = session.exec(["adversary", *attempt.split()])
    if (seen := observe(call.stdout_bytes, b"", call.reason or "ok", call.signal, "")).answer != "OK":
        raise OSError(f"the earlier attempt failed: {seen}")
