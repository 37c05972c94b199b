"""The steps of an operation, in order. They all run on one thread.

    admit    Request  -> Admitted, or NeverRan
    plan     Admitted -> Planned
    hold     Planned  -> Held, or NeverRan
    execute  Held     -> Exited, or NeverRan
    collect  Exited   -> Finished
    release  Finished or NeverRan -> Released
    attest   Released -> Attested, which holds the signed result

User code runs only inside `execute`. A step that cannot go on returns `NeverRan`, with whatever it had acquired and
observed, so every path leads through `release` and `attest`.
"""

from contextlib import ExitStack

from hw_spec.reasons import Reason
from hw_supervisor.operation.admit import admit
from hw_supervisor.operation.attest import attest
from hw_supervisor.operation.collect import collect
from hw_supervisor.operation.execute import execute
from hw_supervisor.operation.failures import as_ending
from hw_supervisor.operation.hold import hold
from hw_supervisor.operation.kinds import KINDS
from hw_supervisor.operation.parts import Parts, Scheduler
from hw_supervisor.operation.plan import plan
from hw_supervisor.operation.release import Released, release
from hw_supervisor.operation.values import Attested, Finished, NeverRan, Output, Request


def perform(parts: Parts, scheduler: Scheduler, request: Request) -> Attested:
    """Returns the signed result, or raises Refusal if nothing has run and nothing has been recorded."""
    # `scope` holds what must last until the result is kept: the place among the running operations, the open store,
    # the claim and the folder's turn. None of those is part of the sandbox, which `release` gives back and checks.
    with ExitStack() as scope:
        released = release(parts, scheduler, _until_over(parts, scheduler, request, scope))
        if not _is_closing_without_room(released):
            return attest(parts, released, scope)
        if released.claimed:
            parts.stores.outcomes.withdraw(released.claimed.claim)
    # The disk filled after `admit` had looked. This time it lends the reserve. A closing runs no user code.
    with ExitStack() as scope:
        return attest(parts, release(parts, scheduler, _until_over(parts, scheduler, request, scope)), scope)


def _is_closing_without_room(released: Released) -> bool:
    entry = released.catalog.manifest.operations.get(released.request.dispatch.op)
    row = KINDS.get(entry.handler) if entry else None
    lacked_room = released.ending is not None and released.ending.reason == Reason.HOST_DISK_FULL
    return lacked_room and row is not None and row.closes_run and released.cleanup_failure is None


def _until_over(parts: Parts, scheduler: Scheduler, request: Request, scope: ExitStack) -> Finished | NeverRan:
    admitted = admit(parts, scheduler, request, scope)
    if isinstance(admitted, NeverRan):
        return admitted
    held = hold(parts, scheduler, plan(admitted), scope)
    if isinstance(held, NeverRan):
        return held
    try:
        exited = execute(parts, held)
        return exited if isinstance(exited, NeverRan) else collect(parts, exited)
    except Exception as error:  # a fault of our own. The program may have run, and its sandbox must still be released
        return Finished(held, as_ending(error, request.dispatch.key), Output())
