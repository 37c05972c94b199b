"""Every run's store: finding it, deciding who may use it, and expiring it."""

import contextlib
import os
import secrets
import shutil
import threading
import time
from pathlib import Path

from hw_spec.dispatch import Dispatch
from hw_spec.manifest import StorePolicy
from hw_spec.reasons import Reason
from hw_supervisor.endings import Ending
from hw_supervisor.resources import Disk
from hw_supervisor.store.index import Index
from hw_supervisor.store.run_store import INDEX, RunStore

#: How many stores stay in memory while nobody uses them, and how much memory they may take.
_IDLE_MAX, _IDLE_MAX_BYTES = 64, 64 << 20
#: No id begins with a dot.
_EXPIRED = ".expired"


class Stores:
    def __init__(self, folder: Path, policy: StorePolicy, disk: Disk) -> None:
        self._folder = folder
        self._policy = policy
        self._disk = disk
        self._loaded: dict[Path, RunStore] = {}  # least recently used first
        self._mutex = threading.Lock()

    def open(self, dispatch: Dispatch) -> RunStore:
        path = self._folder / dispatch.org_id / dispatch.run_id
        with self._mutex:
            self._retire_if_expired(path)
            store = self._loaded.get(path) or self._load(path)
            if dispatch.store_id and (store is None or store.index.store_id != dispatch.store_id):
                raise _lost("it has expired, or it lives on another worker")
            store = store or self._create(path, dispatch.specialist_id)
            if store.index.specialist_id != dispatch.specialist_id:
                raise Ending(
                    Reason.SPECIALIST_MISMATCH,
                    "specialistId: this run belongs to the specialist of its first operation. Use another runId.",
                )
            store.users += 1
            self._loaded[path] = store
            return store

    def close(self, store: RunStore) -> None:
        with self._mutex:
            store.users -= 1
            with contextlib.suppress(OSError):
                os.utime(store.path)  # the TTL counts from here
            self._loaded[store.path] = self._loaded.pop(store.path)
            weight = 0
            for count, idle in enumerate([other for other in reversed(self._loaded.values()) if not other.users]):
                weight += idle.index.weight
                if count >= _IDLE_MAX or weight > _IDLE_MAX_BYTES:
                    del self._loaded[idle.path]

    def _load(self, path: Path) -> RunStore | None:
        try:
            return RunStore(path, Index.load(path / INDEX), self._policy, self._disk)
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise _lost(str(error)) from None

    def _create(self, path: Path, specialist_id: str | None) -> RunStore:
        index = Index(secrets.token_hex(16), specialist_id)
        path.mkdir(parents=True, exist_ok=True)
        index.save(path / INDEX, durably=False)  # an empty store that a power cut loses is `run_store_lost`
        return RunStore(path, index, self._policy, self._disk)

    def _retire_if_expired(self, path: Path) -> None:
        store = self._loaded.get(path)
        with contextlib.suppress(FileNotFoundError):
            if not (store and store.users) and time.time() - path.stat().st_mtime > self._policy.ttl_seconds:
                (self._folder / _EXPIRED).mkdir(exist_ok=True)
                path.rename(self._folder / _EXPIRED / secrets.token_hex(8))
                self._loaded.pop(path, None)
                with contextlib.suppress(OSError):
                    path.parent.rmdir()

    def expire(self) -> None:
        for path in list(self._folder.glob("[!.]*/*")):
            with self._mutex:
                self._retire_if_expired(path)
        for path in list(self._folder.glob(f"{_EXPIRED}/*")):
            shutil.rmtree(path)


def _lost(cause: str) -> Ending:
    return Ending(
        Reason.RUN_STORE_LOST,
        f"storeId: this run's files are not here: {cause}. Start a new run, and write its inputs again.",
    )
