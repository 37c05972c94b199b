"""Keeps another org busy on a worker while a probe runs."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

from hw_client.client import Client
from hw_client.run import Run
from hw_probes import raw_client
from hw_probes.contract import Neighbour, Observation

ORG = "battery-neighbour"
#: Bounds the load, however long the probe takes.
_MAX_ROUNDS = 20


@contextlib.contextmanager
def busy(client: Client, neighbour: Neighbour, names: Mapping[str, object]) -> Iterator[list[Observation]]:
    """Repeats the neighbour's attempt until the context ends. The list then shows how each of them ended."""
    run, stop = Run(client, ORG), threading.Event()
    fields = raw_client.adversary(neighbour.attempt.format(**names), limits=dict(neighbour.limits))
    seen: list[Observation] = []

    def attempt(op_id: str) -> None:
        seen.append(raw_client.observation(raw_client.send(run, op_id, fields)))

    def repeat(thread: int) -> None:
        for number in range(_MAX_ROUNDS):
            attempt(f"op-{thread}-{number}")
            if stop.is_set():
                return

    with contextlib.ExitStack() as stack:
        # Closing the run gives the worker back the disk that its files and kept results took.
        stack.callback(raw_client.send, run, "close", {"op": "run_close", "args": {}})
        if neighbour.earlier:
            raw_client.prepare(run, neighbour.earlier.format(**names))
        if neighbour.unread_resends:
            attempt("resent")
        for _ in range(neighbour.unread_resends):
            stack.enter_context(raw_client.request(run, "resent", fields))
        pool = stack.enter_context(ThreadPoolExecutor(neighbour.at_once))
        threads = [pool.submit(repeat, thread) for thread in range(neighbour.at_once)]
        stack.callback(stop.set)
        yield seen
    for thread in threads:
        thread.result()
