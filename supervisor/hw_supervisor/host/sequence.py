"""Numbers the results that the host key signs. A number never repeats or falls, whatever ended the last supervisor.

A file in the root records the end of a block of numbers before the first of them is used. The clock is a second floor,
for a key that has moved to a new root: a supervisor begins no lower than the microseconds since 1970.
"""

import os
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from hw_spec.errors import InputError, refuse
from hw_spec.wire import WireModel
from hw_supervisor import linux

_BLOCK = 1_000_000


class _Reserved(WireModel):
    sequence_version: Literal[1]
    #: Every number that has been used is lower.
    end: int


class Sequence:
    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._next = self._end = max(self._stored(), time.time_ns() // 1000)
        self._reserve()

    def take(self) -> tuple[int, str]:
        """The next number, and the time in RFC 3339 form. Raises OSError if the disk does not take the next block."""
        with self._lock:
            if self._next == self._end:
                self._reserve()
            self._next += 1
            return self._next - 1, datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")

    def _stored(self) -> int:
        try:
            # A file that is still empty has lent no number.
            return _Reserved.from_json(text).end if (text := self._path.read_bytes()) else 0
        except FileNotFoundError:
            return 0
        except InputError:
            fix = "check that the clock is right, and delete that file"
            raise refuse("supervisor.root", f"{self._path} is damaged, or a newer release wrote it; {fix}") from None

    def _reserve(self) -> None:
        """It writes in place, within one sector, so a full disk does not stop it and a power cut cannot tear it."""
        end = self._end + _BLOCK
        with open(os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb", buffering=0) as file:
            file.write(_Reserved(sequence_version=1, end=end).to_json())
            os.fsync(file.fileno())
        linux.flush(self._path.parent)
        self._end = end
