"""Builds and takes down one operation's proxy-only path."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from ipaddress import IPv4Network
from typing import TYPE_CHECKING

from hw_spec.egress import EgressPolicy, EgressReport, ProxyEvidence
from hw_spec.hashing import canonical_digest
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.network.leases import Lease, Leases
from hw_supervisor.network.proxy_process import ProxyProcess, close_channel
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.findings import Finding

if TYPE_CHECKING:
    from hw_supervisor.network.links import Hub

log = logging.getLogger(__name__)

PORT = 3128


def check() -> Iterator[Finding]:
    """It blocks no mode: without it, only proxy-only operations are denied."""
    missing = linux.missing_capabilities("CAP_NET_ADMIN", "CAP_SETUID", "CAP_SYS_ADMIN")
    yield Finding(
        "proxy_only_unavailable",
        (),
        "this process can link a sandbox to the egress proxy",
        f"this process lacks {', '.join(missing)}" if missing else None,
        "start the supervisor as root, or add the shipped proxy.conf to its unit",
    )


class Network:
    """What all proxy-only operations share. It starts on first need, and the proxy again if it dies."""

    def __init__(self, pool: str, launcher: Launcher, argv: Sequence[str], lease_uid: Callable[[], int | None]) -> None:
        """`argv` starts the egress proxy."""
        self.leases = Leases(pool)
        self._launcher = launcher
        self._argv = argv
        self._lease_uid = lease_uid
        self._uid: int | None = None
        self._hub: Hub | None = None
        self._proxy: ProxyProcess | None = None
        self._mutex = threading.Lock()

    def start(self) -> tuple["Hub", ProxyProcess]:
        with self._mutex:
            if self._hub is None:
                for finding in check():
                    if finding.problem:
                        raise OSError(f"{finding.problem}; {finding.fix}")
                from hw_supervisor.network.links import Hub  # pyroute2 is slow to import

                self._hub = Hub(PORT)
            if not (self._proxy and self._proxy.is_running()):
                self.stop()
                self._uid = self._uid or self._lease_uid()
                if self._uid is None:
                    raise OSError("the egress proxy cannot get a uid of its own")
                self._proxy = ProxyProcess(self._launcher, self._argv, self._uid)
            return self._hub, self._proxy

    def stop(self) -> None:
        if self._proxy:
            self._proxy.stop()
            self._proxy = None


class ProxyPath:
    def __init__(self, network: Network) -> None:
        self._network = network
        self._linked: tuple[Hub, Lease] | None = None
        self._channel: socket.socket | None = None

    def build(self, netns: int, routes: Callable[[], list[IPv4Network]], policy: EgressPolicy) -> ProxyEvidence:
        """`netns` is the sandbox's network namespace, and `routes` reads its routes from the kernel."""
        try:
            hub, proxy = self._network.start()
            lease = self._network.leases.acquire()
            self._linked = hub, lease
            link = hub.connect(netns, lease)
            with link.listener as listener:
                host_ip, port = listener.getsockname()
                self._channel = proxy.open(listener, policy.to_json())
            if routes() != [lease.block]:
                raise OSError("the sandbox has other routes than the one to its proxy")
        except Exception as error:
            log.warning("the proxy-only path failed: %r", error)
            message = f"network: the path to the egress proxy could not be built ({error}). Nothing ran."
            raise Ending(Reason.PROXY_ONLY_UNAVAILABLE, message) from None
        return ProxyEvidence(
            config_hash=canonical_digest(policy.to_wire()),
            cidr=str(lease.block),
            host_ip=host_ip,
            sandbox_ip=link.sandbox_ip,
            port=port,
        )

    def report(self) -> EgressReport | None:
        """Ends the proxy's service to this operation."""
        channel, self._channel = self._channel, None
        return close_channel(channel) if channel else None

    def release(self) -> None:
        """The /30 goes back to the pool only once its link has been seen to be gone."""
        self.report()
        if self._linked:
            hub, lease = self._linked
            hub.disconnect(lease)
            self._network.leases.release(lease)
            self._linked = None
