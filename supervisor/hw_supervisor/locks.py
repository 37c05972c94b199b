"""Locks that belong to one org, run or operation, so that waiting for one never means waiting for a stranger."""

import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager

Lock = AbstractContextManager[object]


class KeyedLocks:
    """One lock for each key. A lock exists only while somebody refers to it."""

    def __init__(self, make: Callable[[], Lock] = threading.Lock) -> None:
        self._make = make
        self._locks: weakref.WeakValueDictionary[Hashable, Lock] = weakref.WeakValueDictionary()
        self._mutex = threading.Lock()

    def __getitem__(self, key: Hashable) -> Lock:
        with self._mutex:
            if (lock := self._locks.get(key)) is None:
                lock = self._locks[key] = self._make()
            return lock
