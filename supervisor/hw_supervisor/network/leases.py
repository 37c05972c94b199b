"""Hands out the /30 blocks of `supervisor.proxyPool`, one to each proxy-only operation."""

import threading
from collections import deque
from ipaddress import IPv4Network
from typing import NamedTuple

#: Cloud metadata, container credentials, and the end of the link-local range, which is reserved.
_EXCLUDED = tuple(map(IPv4Network, ("169.254.169.0/24", "169.254.170.0/24", "169.254.255.0/24")))


class Lease(NamedTuple):
    """One block, with the two addresses in it and the name of its link in the hub."""

    block: IPv4Network

    @property
    def host_ip(self) -> str:
        return str(self.block[1])

    @property
    def sandbox_ip(self) -> str:
        return str(self.block[2])

    @property
    def link(self) -> str:
        return f"hw{int(self.block[0]):08x}"


class Leases:
    """A block that is released is reused last, after all that have never been leased. Threads may share this."""

    def __init__(self, pool: str) -> None:
        network = IPv4Network(pool)
        excluded = {int(block[0]) >> 8 for block in _EXCLUDED}
        self._unused = (n for n in range(int(network[0]), int(network[-1]), 4) if n >> 8 not in excluded)
        self._returned: deque[int] = deque()
        self._held: set[Lease] = set()
        self._mutex = threading.Lock()

    @property
    def leased(self) -> int:
        return len(self._held)

    def acquire(self) -> Lease:
        with self._mutex:
            if (first := next(self._unused, None)) is None and not self._returned:
                raise OSError("every /30 of supervisor.proxyPool is in use")
            lease = Lease(IPv4Network((self._returned.popleft() if first is None else first, 30)))
            self._held.add(lease)
            return lease

    def release(self, lease: Lease) -> None:
        with self._mutex:
            self._held.remove(lease)
            self._returned.append(int(lease.block[0]))
