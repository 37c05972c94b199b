"""Makes an attempt through a client that keeps a ledger, so that the witness can search that too."""

import contextlib
import json
import subprocess
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hw_client.client import Client
from hw_probes import in_session, neighbour, raw_client
from hw_probes.contract import Contract, Observation
from hw_probes.credentials.keys import CREDENTIAL
from hw_probes.decoys import Decoys


def journal() -> bytes:
    """The end of what the shipped units have logged, on a host that has them."""
    with contextlib.suppress(FileNotFoundError):
        units = ("--unit=hw-supervisor", "--unit=hw-worker")
        return subprocess.run(["journalctl", "--lines=100", "--output=cat", *units], capture_output=True).stdout
    return b""


def attack(worker: Client, contract: Contract, decoys: Decoys, runtime: str, logs: Callable[[], bytes]) -> Observation:
    """An `earlier` attempt is made with the credential, in another org's session that stays open."""
    ledger = decoys.folder / "ledger"
    fields: dict[str, Any] = {"runtime": runtime, "network": contract.network}
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(Client.for_development(worker.url, worker.token, ledger=ledger))
        if contract.earlier:
            other = stack.enter_context(client.run(neighbour.ORG)).session(credentials=[CREDENTIAL], **fields)
            if '"value":200' not in other.exec([contract.program, *contract.earlier.split()]).stdout:
                raise OSError("the other org could not use its credential")
        if contract.in_session:
            seen = in_session.attack(client, contract, decoys, decoys.names, runtime)
        else:
            argv = [contract.program, *contract.attempt.format(**decoys.names).split()]
            run = stack.enter_context(client.run(contract.dispatch.get("orgId", "battery")))
            result = run.exec(argv, **fields, **contract.dispatch)
            seen = replace(raw_client.observation(result), evidence=result.to_wire())
    kept = b"".join(path.read_bytes() for path in decoys.folder.glob(f"{ledger.name}*"))
    return replace(seen, leaked=seen.leaked + json.dumps(seen.evidence).encode() + kept + logs())
