"""Keeps sessions from filling the host. The queue is fair only as places come free, and a session keeps its own."""

import contextlib
import threading
from collections import Counter
from collections.abc import Iterator

from hw_spec.config import SupervisorConfig
from hw_supervisor.policy.endings import Refusal


class SessionRoom:
    """All sessions together get a share of the places and of the memory, and one org's get its share of that."""

    def __init__(self, config: SupervisorConfig, memory_bytes: int | None) -> None:
        share = config.session_share_percent / 100
        self._org_share = config.org_share_percent / 100
        self._most = {"places": config.max_operations * share, "memory": (memory_bytes or float("inf")) * share}
        #: By org.
        self._held = {name: Counter[str]() for name in self._most}
        self._mutex = threading.Lock()

    @contextlib.contextmanager
    def take(self, org: str, memory_bytes: int) -> Iterator[None]:
        """Raises Refusal. The first session always fits."""
        wanted = {"places": 1, "memory": memory_bytes}
        with self._mutex:
            for name, held in self._held.items():
                most = self._most[name]
                if held and (held.total() + wanted[name] > most or held[org] >= most * self._org_share):
                    advice = "Nothing ran; close one, or send it again later."
                    raise Refusal(429, f"This worker has as many sessions open as it allows, or this org has. {advice}")
            for name, held in self._held.items():
                held[org] += wanted[name]
        try:
            yield
        finally:
            with self._mutex:
                for name, held in self._held.items():
                    held -= Counter({org: wanted[name]})
