"""Tells the operator what is going on, on stderr."""

import sys
import time

from hw_spec.limits import MIB
from hw_spec.text import inert

_EVERY_SECONDS = 2


def say(text: str) -> None:
    print(inert(text), file=sys.stderr, flush=True)


class Step:
    """Prints its name at once, and again every few seconds with how far it has come."""

    def __init__(self, name: str) -> None:
        self._name, self._said_at = name, time.monotonic()
        say(name)

    def at(self, size_bytes: int) -> None:
        if time.monotonic() >= self._said_at + _EVERY_SECONDS:
            self._said_at = time.monotonic()
            say(f"{self._name}: {max(0, size_bytes) // MIB} MiB")
