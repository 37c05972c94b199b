"""A store's `index.json`.

Version 1 is one JSON object with all the files. Version 2 is that object followed by a line for each later change, so
that a write to a large run need not write the whole list again. A release that knows only version 1 cannot parse such
a file, and so calls the store lost: it never shows the files as they were before the changes.

Version 3 is the object alone, for a run whose files are in a lasting folder. Such a release calls that store lost too.
"""

import json
import os
import re
import shutil
from pathlib import Path
from typing import Any

from hw_spec.names import check_relative_path
from hw_supervisor import linux
from hw_supervisor.store.blobs import DAMAGE
from hw_supervisor.store.index import EMPTY_FOLDER, FEW_ENTRIES, Change, Index, Stored

NAME = "index.json"
_WHOLE, _APPENDED, _WITH_FOLDER = 1, 2, 3
_ID = re.compile("[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
_DIGEST = re.compile("sha256:[0-9a-f]{64}")


class Damaged(Exception):
    pass


class FromNewerRelease(Exception):
    pass


class IndexFile:
    def __init__(self, run_folder: Path) -> None:
        self._path = run_folder / NAME
        self._whole_bytes = 0
        #: How long the file should be. None if its end is unknown, so that nothing may be appended.
        self._size: int | None = None

    @property
    def is_version_1(self) -> bool:
        return self._size == self._whole_bytes

    def load(self) -> Index | None:
        """None if it is missing or empty. Raises Damaged or FromNewerRelease."""
        try:
            if not (text := self._path.read_bytes().decode()):
                return None
            whole, end = json.JSONDecoder().raw_decode(text)
            has_folder = whole["storeVersion"] == _WITH_FOLDER
            _require_version(whole, _WITH_FOLDER if has_folder else _WHOLE)
            index = _empty_index(whole)
            index.has_folder = has_folder
            index.apply({path: _stored(path, entry) for path, entry in whole["files"].items()})
            # A last line with no end was cut short by a crash, before any result listed it.
            *lines, torn = text[end:].split("\n")
            for line in map(json.loads, filter(str.strip, lines)):
                _require_version(line, _APPENDED)
                index.apply({path: None if new is None else _stored(path, new) for path, new in line["files"].items()})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise Damaged from None
        except OSError as error:
            raise Damaged if error.errno in DAMAGE else error from None
        self._whole_bytes, self._size = end, None if torn else len(text)
        return index

    def create(self, index: Index) -> None:
        """An empty store is not flushed: one that a power cut loses is `run_store_lost`."""
        if index.has_folder:
            self.rewrite(index)
            return
        try:
            self._whole_bytes = self._size = self._path.write_bytes(_whole(index))
        except OSError:
            self._path.unlink(missing_ok=True)
            raise

    def record(self, index: Index, change: Change) -> None:
        """Puts a change that `index` already has on the disk. Writing all of a large index is left until it is due."""
        size, self._size = self._size, None
        is_due = size is None or size > self._whole_bytes * 3 // 2 or len(index.files) <= FEW_ENTRIES
        if size is None or is_due or linux.is_gone(self._path) or self._path.stat().st_size != size:
            self.rewrite(index)
            return
        line = f"\n{json.dumps({'storeVersion': _APPENDED, 'files': change})}\n".encode()
        fd = os.open(self._path, os.O_WRONLY | os.O_APPEND)
        try:
            linux.write_all(fd, line)
            os.fsync(fd)
        except OSError:
            os.ftruncate(fd, size)
            raise
        finally:
            os.close(fd)
        self._size = size + len(line)

    def rewrite(self, index: Index) -> None:
        """Writes the object alone, durably and in one step."""
        draft, folder = self._path.with_suffix(".draft"), os.open(self._path.parent, linux.FOLDER)
        try:
            with draft.open("wb") as file:
                size = file.write(_whole(index))
                file.flush()
                os.fsync(file.fileno())
            if self._path.is_dir():  # damage, which must not keep the run from closing
                shutil.rmtree(self._path)
            draft.replace(self._path)
            os.fsync(folder)
        except OSError:
            draft.unlink(missing_ok=True)
            raise
        finally:
            os.close(folder)
        self._whole_bytes = self._size = size


def _whole(index: Index) -> bytes:
    version = _WITH_FOLDER if index.has_folder else _WHOLE
    ids = {"storeVersion": version, "storeId": index.store_id, "specialistId": index.specialist_id}
    return json.dumps(ids | {"files": index.files, "closed": index.closed}).encode()


def _require_version(value: dict[str, Any], version: int) -> None:
    if type(value["storeVersion"]) is int and value["storeVersion"] > version:
        raise FromNewerRelease
    if value["storeVersion"] != version:
        raise Damaged


def _empty_index(whole: dict[str, Any]) -> Index:
    store_id, specialist_id, closed = whole["storeId"], whole["specialistId"], whole.get("closed", False)
    if not (_ID.fullmatch(store_id) and (specialist_id is None or _ID.fullmatch(specialist_id))):
        raise Damaged
    if not isinstance(closed, bool):
        raise Damaged
    return Index(store_id, specialist_id, closed)


def _stored(path: str, entry: list[Any]) -> Stored:
    """The supervisor links and deletes by these names, so they are checked although it wrote them."""
    file = Stored(*entry)
    check_relative_path(path.removesuffix("/"))
    if path.endswith("/"):
        is_sound = file == EMPTY_FOLDER
    else:
        is_sound = bool(_ID.fullmatch(file.blob) and _DIGEST.fullmatch(file.sha256)) and file.size >= 0
    if not is_sound or type(file.size) is not int or type(file.executable) is not bool:
        raise Damaged
    return file
