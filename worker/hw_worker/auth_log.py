"""Logs the requests that are refused with 401, at a rate that a flood of them cannot raise."""

import asyncio
import logging
from collections import Counter

log = logging.getLogger(__name__)

_WINDOW_SECONDS = 10
_LINES_MAX = 50
#: Lower than the total, so that one peer's flood does not hide another peer.
_LINES_MAX_PER_PEER = 10


class AuthFailureLog:
    """Writes a line for each of the first failures in a window of time, and one that counts the rest when it ends."""

    def __init__(self) -> None:
        self._logged: Counter[str | None] = Counter()
        self._unlogged = 0

    def record(self, peer: str | None, route: str) -> None:
        """`route` must be one of the worker's own, so that no text of the caller's reaches the log."""
        if not self._logged:
            asyncio.get_running_loop().call_later(_WINDOW_SECONDS, self.end_window)
        if self._logged[peer] < _LINES_MAX_PER_PEER and self._logged.total() < _LINES_MAX:
            self._logged[peer] += 1
            fields = {"code": 401, "peer": peer, "route": route}
            log.warning("refused a request with a missing or wrong token", extra={"fields": fields})
        else:
            self._unlogged += 1

    def end_window(self) -> None:
        if self._unlogged:
            fields = {"code": 401, "count": self._unlogged}
            log.warning("refused more requests with a missing or wrong token than are logged", extra={"fields": fields})
        self._logged.clear()
        self._unlogged = 0
