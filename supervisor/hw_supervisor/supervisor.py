"""A running supervisor: its parts, its operations, and the housekeeping between them."""

import logging
import threading
import time
from typing import Self

from hw_spec import logs
from hw_spec.config import SupervisorConfig
from hw_spec.errors import InputError
from hw_spec.service import Health
from hw_supervisor import attest, operation
from hw_supervisor.capacity import Capacity
from hw_supervisor.endings import Ending
from hw_supervisor.hold import Holdings
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.janitor import Janitor
from hw_supervisor.metrics import Metrics
from hw_supervisor.parts import Parts
from hw_supervisor.pool import Pool
from hw_supervisor.record import Record
from hw_supervisor.registry import Registry

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_EXPIRE_SECONDS = 60


class Supervisor:
    """Each operation runs from start to end on the thread that brought its dispatch."""

    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> None:
        self.parts = parts = Parts(config, secrets)
        self.readiness = Readiness(parts)
        self._janitor = Janitor(parts)
        pool = Pool(parts, self.readiness, self._adopt)
        self.services = operation.Services(parts, self.readiness, Capacity(config), pool, self._adopt)
        self.registry = Registry(parts.stores, self)
        self.metrics = Metrics(self.services, self)
        self._closing = threading.Event()
        self._reported: list[str] = []
        self._checking = threading.Lock()
        self._chores = [threading.Thread(target=chore, daemon=True) for chore in (self._watch_host, self._expire)]

    def __enter__(self) -> Self:
        self._janitor.sweep()
        self._check_host()
        self.services.pool.start()
        for chore in self._chores:
            chore.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.begin_drain()
        self.registry.close()
        self._closing.set()
        self._chores[0].join()  # expiry can be cut short at any point
        self.parts.slots.drop_husks()
        self.parts.network.stop()
        self.parts.root.close()

    def begin_drain(self) -> None:
        self.registry.closed = True
        self.services.capacity.close()
        self.services.pool.close()

    def health(self) -> Health:
        return self.readiness.health(self._janitor.pending, self.registry.closed)

    def reload(self) -> None:
        """A manifest that cannot be used changes nothing."""
        try:
            catalog = self.parts.read_catalog()
            with self._checking:
                self.readiness.vet(catalog)
                catalog.stage(self.parts.root.runtime)
                # On a host that can launch, a default runtime that cannot is the manifest's fault.
                trial = Holdings(self.parts, "the trial sandbox", catalog, self.readiness.bwrap)
                if self.readiness.can_launch() and (failure := self._trial(trial)):
                    raise OSError(f"its default runtime does not start: {failure}")
                self.parts.use(catalog)
        except (InputError, OSError) as error:
            log.error("the new manifest is refused, and the old one stays: %s", error)
            self.metrics.reloads.labels("refused").inc()
        else:
            log.info("loaded the manifest %s", catalog.loaded.hash)
            self.metrics.reloads.labels("loaded").inc()
            self.services.pool.refill()

    def _trial(self, held: Holdings) -> str | None:
        failure = operation.try_launch(held)
        if held.failure:
            self._adopt(held)
        return failure

    def _adopt(self, held: Holdings) -> None:
        self.metrics.cleanup_failures.inc()
        self._janitor.adopt(held)

    def perform(self, record: Record) -> bytes:
        return operation.Operation(self.services, record).perform()

    def decline(self, record: Record, ending: Ending) -> bytes:
        result = attest.without_running(self.parts, record, ending, self._janitor.pool_is_clean)
        self.account_for(record)
        return result

    def tidy(self) -> None:
        """After each answer, and every second."""
        self.services.pool.refill()
        self.parts.slots.drop_husks()
        self.parts.stores.forget_idle()

    def account_for(self, record: Record) -> None:
        self.metrics.observe(record)
        reason = record.ending and record.ending.reason
        fields = {"op": record.dispatch.op, "status": reason.status if reason else "ok", "reason": reason}
        log.info("operation ended", extra=logs.about(record.dispatch.key, **fields, durationMs=record.duration_ms))

    def _check_host(self) -> None:
        readiness = self.readiness
        with self._checking:
            readiness.look(len(self._janitor.abandoned))
            if readiness.needs_trial and readiness.may_try():
                trial = Holdings(self.parts, "the trial sandbox", self.parts.catalog, readiness.bwrap)
                readiness.tried(self._trial(trial))
        blockers = [str(finding) for finding in readiness.blockers()]
        for blocker in blockers:
            if blocker not in self._reported:
                log.warning("%s", blocker)
        self._reported = blockers

    def _watch_host(self) -> None:
        while not self._closing.wait(_CHECK_SECONDS):
            for chore in (self._check_host, self._janitor.retry, self.tidy):
                try:
                    chore()
                except Exception:
                    log.exception("housekeeping failed")

    def _expire(self) -> None:
        """On a thread of its own: removing many runs must not delay noticing that the cosign is gone."""
        due = 0.0
        while not self._closing.wait(_CHECK_SECONDS):
            if time.monotonic() >= due + min(_EXPIRE_SECONDS, self.parts.catalog.manifest.store.ttl_seconds):
                due = time.monotonic()
                try:
                    self._janitor.expire()
                except Exception:
                    log.exception("expired runs could not be removed")
