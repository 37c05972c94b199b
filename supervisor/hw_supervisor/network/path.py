"""Builds and takes down one operation's proxy-only path."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from ipaddress import IPv4Network
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from hw_spec.credentials import CredentialUse
from hw_spec.egress import EgressReport, ProxyEvidence
from hw_spec.hashing import canonical_digest
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.linux.launcher import Launcher
from hw_supervisor.manifests.secrets import ProxyFiles
from hw_supervisor.network import authority
from hw_supervisor.network.fork_server import ForkServer
from hw_supervisor.network.leases import Lease, Leases
from hw_supervisor.network.order import DIALER, PROXY, ProxyOrder
from hw_supervisor.network.proxy import Proxy, ProxyCgroup
from hw_supervisor.policy import proxy_syscalls
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.findings import Finding
from hw_supervisor.policy.proxy_settings import ProxySettings
from hw_supervisor.policy.syscalls import Row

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


@dataclass(frozen=True)
class ProxyParts:
    """What it takes to start an operation's proxy."""

    launcher: Launcher
    #: It starts the fork server.
    argv: Sequence[str]
    lease_uid: Callable[[], int | None]
    #: Takes the uid of the operation.
    make_cgroup: Callable[[int], ProxyCgroup]
    #: Compiles a table of system calls.
    compile_filter: Callable[[Sequence[Row]], bytes]


class Network:
    """What all proxy-only operations share. It starts on first need, and the fork server again if it dies."""

    def __init__(self, pool: str, parts: ProxyParts) -> None:
        self.leases = Leases(pool)
        self.parts = parts
        self._uid: int | None = None
        self._hub: Hub | None = None
        self._server: ForkServer | None = None
        self._mutex = threading.Lock()
        self._newest = ProxyFiles()
        self._serving: dict[Proxy, ProxyOrder] = {}
        self._secrets_mutex = threading.Lock()

    @cached_property
    def filters(self) -> dict[str, str]:
        tables = {DIALER: proxy_syscalls.DIALER, PROXY: proxy_syscalls.PROXY}
        return {role: self.parts.compile_filter(table).hex() for role, table in tables.items()}

    def start(self, bwrap: Path) -> tuple["Hub", ForkServer]:
        with self._mutex:
            if self._hub is None:
                for finding in check():
                    if finding.problem:
                        raise OSError(f"{finding.problem}; {finding.fix}")
                from hw_supervisor.network.links import Hub  # pyroute2 is slow to import

                self._hub = Hub(PORT)
            if not (self._server and self._server.is_running()):
                self.stop()
                self._uid = self._uid or self.parts.lease_uid()
                if self._uid is None:
                    raise OSError("the egress proxy cannot get a uid of its own")
                self._server = ForkServer(self.parts.launcher, bwrap, self.parts.argv, self._uid)
            return self._hub, self._server

    def stop(self) -> None:
        if self._server:
            self._server.stop()
            self._server = None

    def give_secrets(self, proxy: Proxy, order: ProxyOrder) -> None:
        """Now, and after each reload until `forget`."""
        if order.credentials or order.policy.upstream:
            with self._secrets_mutex:
                self._send_newest(proxy, order)

    def forget(self, proxy: Proxy) -> None:
        with self._secrets_mutex:
            self._serving.pop(proxy, None)

    def rotate(self, newest: ProxyFiles) -> None:
        """Hands the secrets of a manifest that has just been loaded to the operations that are running."""
        with self._secrets_mutex:
            self._newest = newest
            for proxy, order in self._serving.items():
                self._send_newest(proxy, order)

    def _send_newest(self, proxy: Proxy, order: ProxyOrder) -> None:
        order = self._serving[proxy] = order.rotated(self._newest)
        proxy.send_secrets(order.secrets())


class SandboxAtGate(Protocol):
    @property
    def uid(self) -> int: ...

    @property
    def netns(self) -> int: ...

    def routes(self) -> list[IPv4Network]:
        """As the kernel shows them now."""


class ProxyPath:
    def __init__(self, network: Network, order: ProxyOrder) -> None:
        self._network = network
        self._order = order
        self._linked: tuple[Hub, Lease] | None = None
        self._proxy: Proxy | None = None

    def build(self, sandbox: SandboxAtGate, bwrap: Path) -> ProxySettings:
        network, order = self._network, self._order
        try:
            hub, server = network.start(bwrap)
            lease = network.leases.acquire()
            self._linked = hub, lease
            trust, leaf = authority.issue(hosts, order.life_ms) if (hosts := order.opened_hosts) else (None, None)
            proxy = self._proxy = Proxy(network.parts.make_cgroup(sandbox.uid))
            proxy.start(
                server, {role: plan | {"filter": network.filters[role]} for role, plan in order.plans(leaf).items()}
            )
            link = hub.connect(sandbox.netns, lease)
            with link.listener as listener:
                host_ip, port = listener.getsockname()
                proxy.serve(listener, server.uid)
            network.give_secrets(proxy, order)
            if sandbox.routes() != [lease.block]:
                raise OSError("the sandbox has other routes than the one to its proxy")
        except Exception as error:
            log.warning("the proxy-only path failed: %r", error)
            message = f"network: the path to the egress proxy could not be built ({error}). Nothing ran."
            raise Ending(Reason.PROXY_ONLY_UNAVAILABLE, message) from None
        evidence = ProxyEvidence(
            config_hash=canonical_digest(order.policy.to_wire()),
            cidr=str(lease.block),
            host_ip=host_ip,
            sandbox_ip=link.sandbox_ip,
            port=port,
        )
        return ProxySettings(evidence, trust, order.placeholders)

    def report(self) -> tuple[EgressReport | None, list[CredentialUse] | None]:
        """Ends the proxy's service. Both are None if it gave no report, or named a credential that it never had."""
        if self._proxy is None:
            return None, None
        self._network.forget(self._proxy)
        report, granted = self._proxy.report(), self._order.credentials
        if report is None or any(use.name not in granted for use in report.credentials):
            return None, None
        return report.egress, report.credentials if granted else None

    def release(self) -> None:
        """The /30 goes back to the pool only once its link has been seen to be gone."""
        if self._proxy:
            self._network.forget(self._proxy)
            self._proxy.stop()  # they end while the link is deleted
        if self._linked:
            hub, lease = self._linked
            hub.disconnect(lease)
            self._network.leases.release(lease)
            self._linked = None
        if self._proxy:
            self._proxy.release()
            self._proxy = None
