"""Adds to the message of a program that has failed what its caller can do about it."""

from collections import Counter
from collections.abc import Iterable

from hw_spec.denials import notable
from hw_supervisor.operation.values import Held
from hw_supervisor.policy import hints
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.sandbox.streams import Capture


def with_remark(held: Held, ending: Ending) -> Ending:
    remark = held.box.compute.remark(held.planned.admitted.terms.caps.limits)
    return ending.adding(remark) if remark else ending


def with_denials(counts: Counter[str], ending: Ending) -> Ending:
    if not (calls := notable(sorted(counts))):
        return ending
    return ending.adding(f"The sandbox refused {', '.join(calls)}, which no operation may call in that way.")


def with_hints(held: Held, call: ShellCall, printed: Iterable[Capture | None], ending: Ending) -> Ending:
    said = b"\n".join(stream.last(hints.SAID_BYTES) for stream in printed if stream).decode(errors="replace")
    index, ending = held.claimed.store.index, with_remark(held, ending)
    is_input = None if held.visit else lambda path: path in index.files or path in index.folders
    argv, network = call.request.get("argv", []), held.confinement.network
    for hint in (
        *hints.hints(said, argv, network, is_input),
        *hints.of_the_kernel(said, held.confinement.landlock_abi),
    ):
        ending = ending.adding(hint)
    return ending
