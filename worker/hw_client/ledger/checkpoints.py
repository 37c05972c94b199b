"""A checkpoint: the end of the chain at one moment, to be kept where the ledger's writers cannot change it."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from hw_client.ledger.events import RowKey, State, exact_stamp
from hw_spec.errors import refuse
from hw_spec.hashing import Digest
from hw_spec.wire import Version1, WireModel, load_json, read_file

#: How much earlier than its commit a row's time can be: by a wait for a lock, and a clock that is behind.
_LATENESS = timedelta(minutes=10)


def _check_time(text: str) -> str:
    try:
        if (moment := datetime.fromisoformat(text)).tzinfo == UTC and moment.year >= 1970:
            return text
    except ValueError:
        pass
    raise ValueError("should be a time in UTC, as `hw-sandbox ledger checkpoint` wrote it")


class Checkpoint(WireModel):
    checkpoint_version: Version1
    taken_at: Annotated[str, AfterValidator(_check_time)]
    #: The number of the last event, and its hash.
    sequence: int = Field(ge=0)
    hash: Digest
    #: No row or call that is written later has an id up to these.
    last_row_id: int
    last_call_id: int
    #: How many rows were outside the chain, and stayed there.
    uncovered_rows: int = Field(ge=0)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        source = os.fspath(path)
        if not (data := read_file(Path(path))).strip():
            raise refuse("", "is empty; save what `hw-sandbox ledger checkpoint` prints, if it succeeds", source)
        if data[:2] in (b"\xff\xfe", b"\xfe\xff"):  # as Windows PowerShell's `>` saves it
            data = data.decode("utf-16", errors="replace").encode()
        value = load_json(data, source)
        version = value.get("checkpointVersion") if isinstance(value, dict) else None
        if version is None:
            raise refuse("", "is not a checkpoint; name a file that `hw-sandbox ledger checkpoint` printed", source)
        if isinstance(version, int) and version > 1:
            raise refuse("checkpointVersion", "is later than this release knows; upgrade humanwork-sandbox", source)
        return cls.from_wire(value, source)

    def should_cover(self, key: RowKey, state: State) -> bool:
        """Tells whether a row with this id and time must have been in the chain when this checkpoint was taken."""
        last_id = self.last_call_id if key.type == "call" else self.last_row_id
        earliest = exact_stamp(datetime.fromisoformat(self.taken_at) - _LATENESS)
        return not self.uncovered_rows and (key.id <= last_id or state.added_at < earliest)
