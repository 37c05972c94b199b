"""A running supervisor: its parts, its operations, and the housekeeping between them."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Self

from hw_spec import logs
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError
from hw_spec.service import Health
from hw_supervisor.daemon.checks import HostChecks
from hw_supervisor.daemon.metrics import Metrics
from hw_supervisor.daemon.wiring import wire
from hw_supervisor.operation.values import Attested, Request
from hw_supervisor.policy.findings import blocking
from hw_supervisor.runtimes.catalog import Catalog, CheckedManifest
from hw_supervisor.scheduling.calls import Calls
from hw_supervisor.scheduling.registry import Registry
from hw_supervisor.scheduling.scheduler import HostScheduler

log = logging.getLogger(__name__)

_CHORE_SECONDS = 1
_EXPIRE_SECONDS = 60
#: How long a stop waits for a chore that is under way. What it leaves is swept at the next start.
_LAST_CHORE_SECONDS = 5


class Supervisor:
    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> None:
        """`secrets` are further host paths that no runtime may bind."""
        self._secrets = secrets
        self.parts = parts = wire(config, secrets)
        self.scheduler = HostScheduler(parts)
        self.checks = HostChecks(parts, self.scheduler.cleanups)
        self.metrics = Metrics(parts, self.scheduler, self.health, self.count_sessions)
        self.registry = Registry(parts, self.scheduler, self._observe)
        self.calls = Calls(self.registry, config.hangup_grace_ms / 1000, self.metrics.observe_call)
        self._closing = threading.Event()
        self._reload_wanted = threading.Event()
        self._logged_blockers: list[str] = []
        self._expired_at = 0.0
        # A thread each, so that a chore that hangs delays no other, and above all not the checks of the host.
        chores = (self._survey, self.checks.try_if_needed, self.scheduler.cleanups.retry, self._tidy, self._expire)
        self._threads = [threading.Thread(target=self._repeat, args=(chore,), daemon=True) for chore in chores]
        self._threads.append(threading.Thread(target=self._reload_when_wanted, daemon=True))

    def __enter__(self) -> Self:
        self.scheduler.cleanups.sweep()
        self._survey()
        self.scheduler.pool.start()
        self.scheduler.spares.start()
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.begin_drain()
        self.registry.close()
        self._closing.set()
        self._reload_wanted.set()
        deadline = time.monotonic() + _LAST_CHORE_SECONDS
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        with self.parts.reserve.lend_if_full():
            self.parts.stores.outcomes.write_unwritten()
            self.parts.stores.save_as_version_1()
        self.parts.slots.removed.close()
        self.parts.network.stop()
        self.parts.root.close()

    def begin_drain(self) -> None:
        self.registry.closed = True
        self.scheduler.capacity.close()
        self.scheduler.dismiss_waiting()
        self.registry.wind_up_sessions()
        self.scheduler.pool.close()
        self.scheduler.spares.close()

    def health(self) -> Health:
        parts, is_draining = self.parts, self.registry.closed
        findings, mode = parts.readiness.findings(parts.current.catalog.loaded), parts.config.mode
        blockers = [finding.name for finding in blocking(findings, "production")]
        blockers += ["development_mode"] * (mode == "development") + ["draining"] * is_draining
        return Health(
            ready=not blocking(findings, mode) and not is_draining,
            mode=mode,
            cutover="NO_GO" if blockers else "GO",
            blockers=blockers,
            cleanups_pending=self.scheduler.cleanups.pending,
            receipt_key=parts.key.public,
        )

    def count_sessions(self) -> int:
        return sum(request.control.session is not None for request in self.registry.in_flight())

    def reload_soon(self) -> None:
        """Returns at once. Any number of calls during one reload lead to one more."""
        self._reload_wanted.set()

    def reload(self) -> None:
        """A manifest that cannot be used changes nothing."""
        try:
            checked = CheckedManifest.read(self.parts.config, self._secrets)
            self.checks.vet(checked)
            catalog = Catalog(checked, self.parts.root.runtime)
            # On a host that can launch, a default runtime that cannot is the manifest's fault.
            if self.checks.can_launch() and (failure := self.checks.trial(catalog)):
                raise OSError(f"its default runtime does not start: {failure}")
        except (InputError, OSError) as error:
            log.error("the new manifest is refused, and the old one stays: %s", error)
            self.metrics.reloads.labels("refused").inc()
        else:
            self.parts.current.catalog = catalog
            self.parts.network.rotate(checked.proxy_files)
            log.info("loaded the manifest %s", checked.loaded.hash)
            self.metrics.reloads.labels("loaded").inc()
            self.scheduler.pool.refill()

    def _observe(self, request: Request, attested: Attested) -> None:
        self.metrics.observe(request, attested)
        status = attested.reason.status if attested.reason else "ok"
        fields = {"op": request.dispatch.op, "status": status, "reason": attested.reason}
        fields |= {"denials": ",".join(sorted(attested.denials))} if attested.denials else {}
        log.info("operation ended", extra=logs.about(request.dispatch.key, **fields, durationMs=attested.duration_ms))

    def _repeat(self, chore: Callable[[], None]) -> None:
        while not self._closing.wait(_CHORE_SECONDS):
            _logging_failure(chore)

    def _reload_when_wanted(self) -> None:
        while self._reload_wanted.wait():
            self._reload_wanted.clear()
            if self._closing.is_set():
                return
            if not self.registry.closed:
                _logging_failure(self.reload)

    def _survey(self) -> None:
        self.checks.survey()
        blockers = [str(finding) for finding in self.parts.readiness.blockers(self.parts.current.catalog.loaded)]
        for blocker in blockers:
            if blocker not in self._logged_blockers:
                log.warning("%s", blocker)
        self._logged_blockers = blockers

    def _tidy(self) -> None:
        self.parts.reserve.refill_if_short()
        self.parts.stores.outcomes.write_unwritten()
        self.parts.stores.unload_idle()

    def _expire(self) -> None:
        ttl_seconds = self.parts.current.catalog.manifest.store.ttl_seconds
        if time.monotonic() >= self._expired_at + min(_EXPIRE_SECONDS, ttl_seconds):
            self._expired_at = time.monotonic()
            self.parts.stores.expire()
            self.parts.disk.release_unused_stores()


def _logging_failure(chore: Callable[[], None]) -> None:
    try:
        chore()
    except Exception:
        log.exception("housekeeping failed")
