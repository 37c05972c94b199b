"""Every run's store: finding it, deciding who may use it, and expiring it."""

import contextlib
import os
import secrets
import shutil
import threading
import time
from pathlib import Path

from hw_spec.dispatch import Dispatch, OperationKey
from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.endings import Ending
from hw_supervisor.resources import Disk
from hw_supervisor.store import outcomes
from hw_supervisor.store.budget import Budget, blocks
from hw_supervisor.store.index import Index
from hw_supervisor.store.outcomes import EXPIRED, Claim
from hw_supervisor.store.run_store import INDEX, Rules, RunStore

#: How many stores stay in memory while nobody uses them, and how much memory all but the latest may take.
_IDLE_MAX, _IDLE_MAX_BYTES = 64, 64 << 20
#: Holds `<org>~<anything>`. No id begins with a dot, or has a tilde.
_EXPIRED = ".expired"


class Stores:
    def __init__(self, folder: Path, policy: StorePolicy, disk: Disk, budget: Budget) -> None:
        self._folder = folder
        self.budget = budget
        self.rules = Rules(policy, disk, budget)
        self.outcomes = outcomes.Outcomes(folder, budget)
        self._loaded: dict[tuple[str, str], RunStore] = {}  # least recently used first
        self._mutex = threading.Lock()
        # Whoever makes, reads or retires a run's folder holds its org's, so a large index holds up few others.
        self._org_locks = [threading.Lock() for _ in range(256)]
        for path in folder.glob("*/*"):
            index = _index_of(path)
            budget.add(_org_of(path), _weigh(path, index))
            if index and index.closed:  # a crash may have come before all of it was deleted
                shutil.rmtree(path / "files", ignore_errors=True)
                with contextlib.suppress(OSError):
                    self.outcomes.drop_until(_org_of(path), path, (path / INDEX).stat().st_mtime_ns)

    def _lock_of(self, org: str) -> threading.Lock:
        return self._org_locks[hash(org) % len(self._org_locks)]

    def open(self, dispatch: Dispatch) -> RunStore:
        """Give it back with `close`."""
        name = org, run = dispatch.org_id, dispatch.run_id
        with self._lock_of(org):
            self._retire_if_expired(org, run)
            store = self._loaded.get(name) or self._load(f"{self._folder}/{org}/{run}")
            if store and store.index.closed:
                raise _lost("the run was closed")
            if dispatch.store_id and (store is None or store.index.store_id != dispatch.store_id):
                raise _lost("it has expired, or it lives on another worker")
            store = store or self._create(org, run, dispatch.specialist_id)
            if store.index.specialist_id != dispatch.specialist_id:
                raise Ending(
                    Reason.SPECIALIST_MISMATCH,
                    "specialistId: this run belongs to the specialist of its first operation. Use another runId.",
                )
            with self._mutex:
                store.users += 1
                self._loaded[name] = store
            return store

    def close(self, store: RunStore) -> None:
        with contextlib.suppress(OSError):
            os.utime(store.path)  # the TTL counts from here
        with self._mutex:
            store.users -= 1
            self._loaded[store.name] = self._loaded.pop(store.name)

    def forget_idle(self) -> None:
        with self._mutex:
            weight = 0
            for count, idle in enumerate([store for store in reversed(self._loaded.values()) if not store.users]):
                weight += idle.index.weight if count else 0
                if count >= _IDLE_MAX or weight > _IDLE_MAX_BYTES:
                    del self._loaded[idle.name]

    def has(self, key: OperationKey) -> bool:
        return (self._folder / key.org / key.run / INDEX).exists()

    def claim_unopened(self, key: OperationKey, dispatch_hash: str) -> Claim:
        """For a dispatch that will not run, and so must not choose its run's specialist."""
        with self._lock_of(key.org):
            self._retire_if_expired(key.org, key.run)
            claim = self.outcomes.claim(key, dispatch_hash)
            with contextlib.suppress(OSError):
                os.utime(os.path.dirname(claim.folder))
            return claim

    def keep(self, claim: Claim, result: bytes, store: RunStore | None, closes: bool) -> None:
        """A run that has been closed keeps no output."""
        was_closed = bool(store and store.index.closed)
        self.outcomes.keep(claim, EXPIRED if was_closed and not closes else result)
        with contextlib.suppress(OSError):
            if store and store.index.closed and not was_closed:
                self.outcomes.drop_all(claim)
            self.outcomes.count(claim, len(result), self.rules.policy.results_max_bytes)

    def _load(self, path: str) -> RunStore | None:
        try:
            # It is empty if a crash came as it was first written, before anyone was told its id.
            if os.stat(f"{path}/{INDEX}").st_size:
                return RunStore(Path(path), Index.load(Path(path, INDEX)), self.rules)
        except FileNotFoundError:
            pass
        except ValueError as error:
            raise _lost(str(error)) from None
        return None

    def _create(self, org: str, run: str, specialist_id: str | None) -> RunStore:
        """Nothing is flushed: an empty store that a power cut loses is `run_store_lost`."""
        index, path = Index(secrets.token_hex(16), specialist_id), f"{self._folder}/{org}/{run}"
        linux.make_folders(path)
        fd = os.open(f"{path}/{INDEX}", os.O_WRONLY | os.O_CREAT, 0o644)
        try:
            os.write(fd, index.to_json())
        finally:
            os.close(fd)
        self.budget.add(org, index.overhead_bytes)
        return RunStore(Path(path), index, self.rules)

    def _retire_if_expired(self, org: str, run: str) -> None:
        path, store = f"{self._folder}/{org}/{run}", self._loaded.get((org, run))
        try:
            if (store and store.users) or time.time() - os.stat(path).st_mtime <= self.rules.policy.ttl_seconds:
                return
        except FileNotFoundError:
            return
        (self._folder / _EXPIRED).mkdir(exist_ok=True)
        os.rename(path, self._folder / _EXPIRED / f"{org}~{secrets.token_hex(8)}")
        with self._mutex:
            self._loaded.pop((org, run), None)
        with contextlib.suppress(OSError):
            (self._folder / org).rmdir()

    def expire(self) -> None:
        for path in list(self._folder.glob("[!.]*/*")):
            with self._lock_of(path.parent.name):
                self._retire_if_expired(path.parent.name, path.name)
        for path in list(self._folder.glob(f"{_EXPIRED}/*")):
            size = _weigh(path, _index_of(path))
            shutil.rmtree(path)
            self.budget.add(_org_of(path), -size)


def _org_of(run: Path) -> str:
    return run.name.partition("~")[0] if run.parent.name == _EXPIRED else run.parent.name


def _index_of(run: Path) -> Index | None:
    with contextlib.suppress(OSError, ValueError):
        return Index.load(run / INDEX)
    return None


def _weigh(run: Path, index: Index | None) -> int:
    """What the budget has counted for this run."""
    size = outcomes.weigh(run)
    if index:
        size += index.overhead_bytes + sum(blocks(file.size) for file in index.files.values())
    return size


def _lost(cause: str) -> Ending:
    return Ending(
        Reason.RUN_STORE_LOST,
        f"storeId: this run's files are not here: {cause}. Start a new run, and write its inputs again.",
    )
