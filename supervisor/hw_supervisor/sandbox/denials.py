"""Reads how often a sandbox made each refused system call. native/denials.zig counts them, from outside it."""

import os
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

#: A count for each call's number, and then whether the counter saw the sandbox end.
TABLE = struct.Struct("=511QQ")


@dataclass(frozen=True)
class Denials:
    counts: Counter[str]
    #: False while the sandbox runs, and if the counter was killed, as it is with a sandbox that is stopped.
    is_complete: bool


def read(table: int, names: Mapping[int, str]) -> Denials:
    words = memoryview(os.pread(table, TABLE.size, 0)).cast("Q")
    return Denials(Counter({name: words[number] for number, name in names.items() if words[number]}), words[-1] == 1)
