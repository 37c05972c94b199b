"""A running supervisor: its parts, its operations, and the housekeeping between them."""

import asyncio
import contextlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from hw_spec.config import SupervisorConfig
from hw_spec.result import Result
from hw_spec.service import Health
from hw_supervisor import operation
from hw_supervisor.hold import Holdings
from hw_supervisor.host.readiness import Readiness
from hw_supervisor.janitor import Janitor
from hw_supervisor.parts import Parts
from hw_supervisor.record import Record
from hw_supervisor.registry import Registry

log = logging.getLogger(__name__)

_CHECK_SECONDS = 1
_EXPIRE_SECONDS = 60


class Supervisor:
    def __init__(self, config: SupervisorConfig, secrets: tuple[str, ...] = ()) -> None:
        self.parts = Parts(config, secrets)
        self.readiness = Readiness(self.parts)
        self.registry = Registry(self._perform, config.max_operations, config.hangup_grace_ms / 1000)
        self._janitor = Janitor(self.parts)
        self._closing = asyncio.Event()
        self._reported: list[str] = []

    async def __aenter__(self) -> Self:
        # A thread for each operation, made on demand: a slow export must not hold up a launch.
        threads = ThreadPoolExecutor(self.parts.config.max_operations + 2)
        asyncio.get_running_loop().set_default_executor(threads)
        await asyncio.to_thread(self._janitor.sweep)
        await self._check_host()
        self._housekeeping = asyncio.create_task(self._keep_house())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._closing.set()
        await self.registry.close()
        await self._housekeeping
        self.parts.network.stop()
        self.parts.root.close()

    def health(self) -> Health:
        return self.readiness.health(self._janitor.pending)

    async def _perform(self, record: Record) -> Result:
        held = Holdings(self.parts, str(record.dispatch.key))
        result = await operation.perform(held, record, self.readiness)
        if held.failure:
            self._janitor.adopt(held)
        if result.reason in operation.HOST_FAILURES:
            self.readiness.needs_trial = True
        log.info("%s %s: %s in %d ms", held.name, record.dispatch.op, result.reason or "ok", result.duration_ms)
        return result

    async def _check_host(self) -> None:
        readiness = self.readiness
        await asyncio.to_thread(readiness.look, len(self._janitor.abandoned))
        if readiness.needs_trial and readiness.may_try():
            held = Holdings(self.parts, "the trial sandbox")
            readiness.tried(await operation.try_launch(held, readiness))
            if held.failure:
                self._janitor.adopt(held)
        blockers = [str(finding) for finding in readiness.blockers()]
        for blocker in blockers:
            if blocker not in self._reported:
                log.warning("%s", blocker)
        self._reported = blockers

    async def _keep_house(self) -> None:
        next_expiry = 0.0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _CHECK_SECONDS)
                return
            try:
                await asyncio.to_thread(self._janitor.retry)
                await self._check_host()
                if time.monotonic() >= next_expiry:
                    next_expiry = time.monotonic() + min(_EXPIRE_SECONDS, self.parts.manifest.store.ttl_seconds)
                    await asyncio.to_thread(self._janitor.expire)
            except Exception:
                log.exception("housekeeping failed")
