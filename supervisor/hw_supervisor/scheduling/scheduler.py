"""Joins the queue, the folders' turns, the pool and the cleanup retries into the `Scheduler` that an operation uses."""

import contextlib
from collections.abc import Iterator

from hw_spec.dispatch import OperationKey
from hw_supervisor.host.bwrap import Bwrap
from hw_supervisor.operation.parts import Parts, SpareOrder
from hw_supervisor.operation.values import AtGate, Request, Resources
from hw_supervisor.policy.profile import Profile
from hw_supervisor.runtimes.catalog import Catalog
from hw_supervisor.scheduling.capacity import Capacity
from hw_supervisor.scheduling.cleanups import Cleanups
from hw_supervisor.scheduling.pool import Pool
from hw_supervisor.scheduling.session_room import SessionRoom
from hw_supervisor.scheduling.spares import Spares
from hw_supervisor.scheduling.turns import FolderTurns


class HostScheduler:
    def __init__(self, parts: Parts) -> None:
        self.capacity = Capacity(parts.config)
        self.cleanups = Cleanups(parts)
        self.pool = Pool(parts, self.cleanups)
        self.spares = Spares(parts, self.cleanups)
        self._turns = FolderTurns()
        self._session_room = SessionRoom(parts.config, self.capacity.memory_bytes)

    def dismiss_waiting(self) -> None:
        self.capacity.dismiss_queue()
        self._turns.dismiss()

    def turn(self, request: Request, is_session: bool) -> contextlib.AbstractContextManager[None]:
        return self._turns.take(request, is_session)

    def is_clean(self, key: OperationKey) -> bool:
        return not self.cleanups.may_be_of_run(key)

    @contextlib.contextmanager
    def place(self, request: Request, memory_bytes: int) -> Iterator[None]:
        self.capacity.enter(request.dispatch.org_id, memory_bytes, request.size_bytes, request.control)
        try:
            yield
        finally:
            self.capacity.leave(request.dispatch.org_id, memory_bytes)

    def running_for(self, org: str) -> int:
        return self.capacity.running_for(org)

    def room_for_session(self, request: Request, memory_bytes: int) -> contextlib.AbstractContextManager[None]:
        return self._session_room.take(request.dispatch.org_id, memory_bytes)

    def take_from_pool(self, catalog: Catalog, profile: Profile, bwrap: Bwrap, leaves_last: bool) -> AtGate | None:
        return self.pool.take(catalog, profile, bwrap, leaves_last)

    def order_spare(self, key: OperationKey, order: SpareOrder) -> None:
        self.spares.order(key, order)

    def take_spare(self, key: OperationKey, wanted: SpareOrder | None) -> AtGate | None:
        return self.spares.take(key, wanted)

    def retry_cleanup(self, key: OperationKey | None, left: Resources, failure: str) -> None:
        self.cleanups.retry_later(key, left, failure)
