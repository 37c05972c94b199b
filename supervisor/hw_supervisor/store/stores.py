"""Every run's store: finding it, deciding who may use it, and expiring it."""

import contextlib
import logging
import os
import secrets
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.limits import MIB
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.locks import KeyedLocks
from hw_supervisor.policy.endings import Ending, store_lost
from hw_supervisor.store import index_file
from hw_supervisor.store.budget import RunKey
from hw_supervisor.store.index import Index
from hw_supervisor.store.index_file import IndexFile
from hw_supervisor.store.outcomes import Claim, Outcomes
from hw_supervisor.store.run_store import RunStore, Shared, weigh_files

log = logging.getLogger(__name__)

#: How many small stores stay in memory while nobody uses them. They are quick to load again.
_IDLE_SMALL_MAX = 64
#: Larger ones stay for this long, as far as they fit in this much memory.
_IDLE_SECONDS, _IDLE_MAX_BYTES = 300, 512 * MIB
_FORGOTTEN_AT_ONCE = 4
#: Holds runs that are being deleted. No id begins with a dot.
_EXPIRED = ".expired"


class Stores:
    def __init__(self, folder: Path, shared: Shared) -> None:
        self._folder = folder
        self._shared = shared
        self.budget = shared.budget
        self.outbox = shared.outbox
        self.outcomes = Outcomes(folder, shared.budget, shared.turns, lambda: shared.policy().results_max_bytes)
        #: By run. Whoever makes, loads or retires a run's folder holds its lock.
        self._locks = KeyedLocks(threading.RLock)
        #: Guards the tables below, and is never held over disk work.
        self._mutex = threading.Lock()
        self._loaded: dict[RunKey, RunStore] = {}
        self._users: Counter[RunKey] = Counter()
        self._idle_since: dict[RunKey, float] = {}  # least recently used first
        for key in self._runs_on_disk():
            self._recover(key)

    @contextlib.contextmanager
    def open(self, dispatch: Dispatch, to_close: bool = False) -> Iterator[RunStore]:
        """The dispatch's store, made if this is the run's first. One with a damaged index opens only `to_close`."""
        key = RunKey(dispatch.org_id, dispatch.run_id)
        with self._locks[key]:
            self._retire_if_expired(key)
            try:
                store = self._loaded.get(key) or self._load(key)
            except index_file.FromNewerRelease:
                raise store_lost("its format is from a newer release") from None
            except index_file.Damaged:
                if not to_close:
                    raise store_lost("its index is damaged") from None
                yield self._salvage(key, dispatch)  # under the lock, since nobody else may use it
                return
            store = self._authorized(store, dispatch, to_close) or self._create(key, dispatch, to_close)
            with self._mutex:
                self._loaded[key] = store
                self._users[key] += 1
                self._idle_since.pop(key, None)
        try:
            yield store
        finally:
            with contextlib.suppress(OSError):
                os.utime(store.path)  # the TTL counts from here
            with self._mutex:
                self._users[key] -= 1
                if not self._users[key]:
                    del self._users[key]
                    self._idle_since[key] = time.monotonic()

    def has(self, key: OperationKey) -> bool:
        """Whether the run has a store here, even a damaged one."""
        return any(
            os.path.lexists(self._folder.joinpath(key.org, key.run, name)) for name in (index_file.NAME, "files")
        )

    def claim_unopened(self, key: OperationKey, dispatch_hash: str) -> Claim:
        """For a dispatch that will not run, and so must not choose its run's specialist."""
        run = RunKey(key.org, key.run)
        with self._locks[run]:
            self._retire_if_expired(run)
            claim = self.outcomes.claim(key, dispatch_hash)
            with contextlib.suppress(OSError):
                os.utime(self._path(run))
            return claim

    def unload_idle(self) -> None:
        """Frees the memory and the spare views of stores that nobody uses."""
        self.outbox.expire()
        with self._mutex:
            idle = [(self._loaded[key], since) for key, since in reversed(self._idle_since.items())]
        small_count = large_bytes = 0
        for store, since in idle:
            if store.index.is_small:
                stays = (small_count := small_count + 1) <= _IDLE_SMALL_MAX and not store.index.closed
            else:
                large_bytes += store.index.memory_bytes
                stays = large_bytes <= _IDLE_MAX_BYTES and time.monotonic() - since < _IDLE_SECONDS
            if not stays:
                self._unload(store, since)
        for store in list(self._loaded.values()):
            store.drop_spare_views()

    def save_as_version_1(self) -> None:
        """At a clean stop, so that an earlier release can open every store after a rollback."""
        for store in list(self._loaded.values()):
            with contextlib.suppress(OSError), _keeping_its_age(store.path):
                store.save_as_version_1()

    def expire(self) -> None:
        surplus = set(self.budget.surplus_closed_runs())
        for key in self._runs_on_disk():
            if key in surplus or self._has_expired(key):
                with self._locks[key]:
                    if key in surplus or self._has_expired(key):
                        self._retire(key)
        self._delete_retired()
        for key in map(RunKey._make, self._shared.folders.on_disk()):
            with self._locks[key]:
                self._remove_folder_if_orphaned(key)

    def _remove_folder_if_orphaned(self, key: RunKey) -> None:
        """Its run has expired, also under a release without lasting folders, or a crash came as it was closed."""
        try:
            store = self._loaded.get(key) or self._load(key)
            if not (key in self._users or (store and store.index.has_folder)):
                self._shared.folders.remove(key)
        except (index_file.Damaged, index_file.FromNewerRelease):
            pass
        except OSError as error:
            log.error("the lasting folder of %r could not be removed: %s", "/".join(key), error)

    def forget_oldest_closed(self) -> None:
        """The last resort on a full disk, where the records of closed runs would keep others from closing."""
        for key in self.budget.oldest_closed_runs(_FORGOTTEN_AT_ONCE):
            with self._locks[key], contextlib.suppress(OSError):
                self._retire(key)
        self._delete_retired()

    def _delete_retired(self) -> None:
        for path in list(self._folder.glob(f"{_EXPIRED}/*")):
            shutil.rmtree(path, ignore_errors=True)

    def _path(self, key: RunKey) -> Path:
        return self._folder.joinpath(*key)

    def _runs_on_disk(self) -> list[RunKey]:
        """Oldest first."""
        paths = sorted((path for path in self._folder.glob("[!.]*/*") if path.is_dir()), key=_mtime)
        return [RunKey(path.parent.name, path.name) for path in paths]

    def _recover(self, key: RunKey) -> None:
        """At the start: counts a run in the budget, and finishes what a crash cut short."""
        self.budget.add(key, self.outcomes.weigh(key))
        try:
            if not (store := self._load(key)):
                return
            self.budget.add(key, weigh_files(store.index))
            if store.index.has_folder:
                self.budget.set_folder(key, store.notes.load().weight_bytes)
            with _keeping_its_age(store.path):
                store.save_as_version_1()
                if store.index.closed:
                    self.budget.close(key)
                    shutil.rmtree(store.path / "files", ignore_errors=True)
                    # The closing's own result was written after the index, and stays.
                    self.outcomes.drop_older_than(key, (store.path / index_file.NAME).stat().st_mtime_ns)
        except (index_file.Damaged, index_file.FromNewerRelease, OSError) as error:
            log.warning("the store of %r cannot be used: %s", "/".join(key), type(error).__name__)

    def _load(self, key: RunKey) -> RunStore | None:
        path = self._path(key)
        if index := (file := IndexFile(path)).load():
            return RunStore(key, path, index, file, self._shared)
        # With no files either, a crash came as it was first written, before anyone was told its id.
        if os.path.lexists(path / "files"):
            raise index_file.Damaged
        return None

    def _create(self, key: RunKey, dispatch: Dispatch, to_close: bool) -> RunStore:
        path, index = self._path(key), Index(secrets.token_hex(16), dispatch.specialist_id)
        if dispatch.persistent and not to_close:
            self._shared.folders.create(key)
            index.has_folder = True
        linux.make_folders(str(path))
        (file := IndexFile(path)).create(index)
        self.budget.add(key, weigh_files(index))
        return RunStore(key, path, index, file, self._shared)

    def _salvage(self, key: RunKey, dispatch: Dispatch) -> RunStore:
        """An empty stand-in for a store whose index cannot be read, so that its run can be closed."""
        path, index = self._path(key), Index(dispatch.store_id or secrets.token_hex(16), dispatch.specialist_id)
        self.budget.forget(key)
        self.budget.add(key, self.outcomes.weigh(key) + weigh_files(index))
        store = RunStore(key, path, index, IndexFile(path), self._shared)
        store.is_stand_in = True
        return store

    @staticmethod
    def _authorized(store: RunStore | None, dispatch: Dispatch, to_close: bool) -> RunStore | None:
        if store and store.index.closed:
            raise store_lost("the run was closed")
        if dispatch.store_id and (store is None or store.index.store_id != dispatch.store_id):
            raise store_lost("it has expired, or it lives on another worker")
        if store and store.index.specialist_id != dispatch.specialist_id:
            message = "specialistId: this run belongs to the specialist of its first operation. Use another runId."
            raise Ending(Reason.SPECIALIST_MISMATCH, message)
        may_differ = to_close and dispatch.schema_version > 1
        if store and store.index.has_folder != bool(dispatch.persistent) and not may_differ:
            advice = "has a lasting folder, which needs schemaVersion 2 and persistent"
            advice = advice if store.index.has_folder else "began without a lasting folder; use another runId"
            raise Ending(Reason.INVALID_ARGS, f"persistent: this run {advice}.")
        return store

    def _unload(self, store: RunStore, idle_since: float) -> None:
        with self._locks[store.key]:
            if self._idle_since.get(store.key) == idle_since:
                with contextlib.suppress(OSError), _keeping_its_age(store.path):
                    store.save_as_version_1()
                self._forget(store.key)

    def _has_expired(self, key: RunKey) -> bool:
        return time.time() - _mtime(self._path(key)) > self._shared.policy().ttl_seconds

    def _retire_if_expired(self, key: RunKey) -> None:
        if self._has_expired(key):
            self._retire(key)

    def _retire(self, key: RunKey) -> None:
        """Moves a run that nobody uses out of the way. `_delete_retired` deletes it."""
        if key in self._users:
            return
        try:
            (self._folder / _EXPIRED).mkdir(exist_ok=True)
            os.rename(self._path(key), self._folder / _EXPIRED / f"{key.org}~{secrets.token_hex(8)}")
        except OSError as error:
            if not linux.is_out_of_space(error):
                raise
            shutil.rmtree(self._path(key))
        self._forget(key)
        self.budget.forget(key)
        with contextlib.suppress(OSError):
            (self._folder / key.org).rmdir()

    def _forget(self, key: RunKey) -> None:
        with self._mutex:
            self._loaded.pop(key, None)
            self._idle_since.pop(key, None)


def _mtime(path: Path) -> float:
    """A run's folder has the time of its last use. One that is not there counts as new."""
    try:
        return os.stat(path).st_mtime
    except (FileNotFoundError, NotADirectoryError):
        return time.time()


@contextlib.contextmanager
def _keeping_its_age(folder: Path) -> Iterator[None]:
    """Housekeeping in a run's folder is no use of the run, so it does not restart the TTL."""
    status = folder.stat()
    yield
    os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))
