"""When to send the same bytes again. Pure, but for its jitter."""

import random
import time
from datetime import UTC
from email.utils import parsedate_to_datetime

#: A slow body, overload, a drain, and a load balancer's own answers.
STATUSES = frozenset({408, 429, 502, 503, 504})

# The first pauses are well inside the grace that a worker gives a hang-up before it cancels.
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 4.0
# Forked processes would share a seeded generator, and come back together.
_JITTER = random.SystemRandom()


class Retries:
    """A window of `seconds` that opens at the first failure, and again after an attempt that outlasted one."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._closes: float | None = None
        self._pause = _FIRST_PAUSE_SECONDS

    def pause(self, began: float, now: float, retry_after: float = 0) -> float | None:
        """Returns how long to wait after an attempt that failed, or None to give up."""
        if self._closes is None or now - began > self._seconds:
            self._closes, self._pause = now + self._seconds, _FIRST_PAUSE_SECONDS
        left = self._closes - now
        if left <= retry_after:
            return None
        pause = max(retry_after, self._pause) * _JITTER.uniform(1, 1.5)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE_SECONDS)
        return min(pause, left)


def parse_retry_after(header: str) -> float:
    """Returns the seconds that a number or a date stands for, and 0 for anything else."""
    if header.isascii() and header.isdigit():
        return float(header)
    try:
        date = parsedate_to_datetime(header)
        return max(0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0
