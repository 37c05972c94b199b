"""The system calls that a sandbox was refused, as a result lists them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import Field

from hw_spec.wire import WireModel

#: More than the filter can refuse. Each call has one entry, so no flood of one can push another out.
DENIALS_MAX = 128
#: Ordinary programs try these, and do without. They come last in a result, and raise no alert.
ROUTINE = frozenset({"io_uring_setup"})


class Denial(WireModel):
    syscall: Annotated[str, Field(pattern=r"^[a-z0-9_]{1,32}$")]
    count: Annotated[int, Field(ge=1)]


def notable(calls: Iterable[str]) -> list[str]:
    return [call for call in calls if call not in ROUTINE]


def to_wire(counts: Mapping[str, int]) -> list[dict[str, Any]]:
    calls = sorted(counts, key=lambda call: (call in ROUTINE, call))
    return [{"syscall": call, "count": counts[call]} for call in calls]
