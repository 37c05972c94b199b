"""The judgement in `hw-node smoke`: a Kubernetes node serves only if the whole battery held there.

`hw-battery run` excuses a probe that the host cannot run. Here a skip is a failure, unless the processor or
the kernel lacks the thing that the probe attacks.
"""

import os
import sys
import time

from hw_client.client import Client, WorkerError
from hw_probes import battery
from hw_probes.contract import Need
from hw_probes.contracts import CONTRACTS
from hw_probes.targets import Supervised, TargetError
from hw_spec.errors import InputError
from hw_spec.service import Health
from hw_spec.text import inert

_START_SECONDS = 90
_NOTHING_TO_ATTACK: frozenset[Need] = frozenset({"x86-64", "i386"})


def _health(client: Client) -> Health:
    deadline = time.monotonic() + _START_SECONDS
    while True:
        try:
            if (health := client.health()).mode or time.monotonic() > deadline:
                return health
        except WorkerError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.2)


def objections(client: Client) -> list[str]:
    health = _health(client)
    if not health.ready or health.mode != "qualification":
        return [f"the worker is not ready in qualification mode: {', '.join(health.blockers)}"]
    target = Supervised(client)
    absent = _NOTHING_TO_ATTACK & battery.host_lacks().keys()
    found = []
    for contract in CONTRACTS:
        if not absent.intersection(contract.needs):
            record = battery.probe(contract, target)
            print(inert(line := f"{record.outcome:9}  {record.id:24}  {record.observed}"), flush=True)
            found += [line] if record.outcome != "contained" else []
    return found


def main() -> int:
    try:
        found = objections(
            Client.for_development(os.environ.get("SANDBOX_WORKER_URL", ""), os.environ.get("SANDBOX_WORKER_TOKEN", ""))
        )
    except (InputError, TargetError, WorkerError) as error:
        found = [str(error)]
    for objection in found:
        print(inert(f"hw-node: {objection}"), file=sys.stderr)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
