"""`pack PATH` writes a tar to stdout. `merge` and `replace` take `PATH BYTES ENTRIES`, and read one from stdin."""

import os
import sys

from . import NoRoom, NotAFolder, Refused, TooMany, Unreadable, shown
from .pack import pack
from .unpack import Room, Staging

#: operation/kinds/folder/archives.py gives each its reason.
_STATUSES = {Refused: 3, NoRoom: 4, NotAFolder: 5, Unreadable: 6, TooMany: 7}


def main(action: str, path: str, *room: str) -> None:
    if action == "pack":
        if os.path.commonpath([os.path.realpath(path), os.getcwd()]) != os.getcwd():
            raise NotAFolder(f"{shown(path)} leads out of the run's folder.")
        pack(path, sys.stdout.buffer)
        return
    with Staging(".", Room(*map(int, room))) as staging:
        staging.fill(sys.stdin.buffer, path)
        if action == "replace":
            staging.remove_the_rest()
        staging.merge()


try:
    main(*sys.argv[1:])
except Refused as refusal:
    print(refusal, file=sys.stderr)
    sys.exit(_STATUSES[type(refusal)])
