"""The steps of an operation, in order. They all run on one thread.

    Request ─admit─▶ Admitted ─plan─▶ Planned ─hold─▶ Held ─run─▶ Exited ─collect─▶ Finished
               │                               │            │                          │
               └───────────────────────────────┴────────────┴─▶ Ended ─────release─────┴─▶ Released ─attest─▶ Attested

User code runs only inside `run`. A step that cannot go on returns `Ended`, with whatever it had acquired and observed,
so every path leads through `release` and `attest`.
"""

from contextlib import ExitStack

from hw_supervisor.operation.admit import admit
from hw_supervisor.operation.attest import attest
from hw_supervisor.operation.collect import collect
from hw_supervisor.operation.hold import hold
from hw_supervisor.operation.parts import Parts, Scheduler
from hw_supervisor.operation.plan import plan
from hw_supervisor.operation.release import release
from hw_supervisor.operation.run import run
from hw_supervisor.operation.values import Attested, Ended, Finished, Request


def perform(parts: Parts, scheduler: Scheduler, request: Request) -> Attested:
    """Returns the signed result, or raises Refusal if nothing has run and nothing has been recorded."""
    # `scope` holds what must last until the result is kept: the place among the running operations, the open store
    # and the claim. None of those is part of the sandbox, which `release` gives back and checks.
    with ExitStack() as scope:
        over = _until_over(parts, scheduler, request, scope)
        return attest(parts, release(parts, scheduler, over), scope)


def _until_over(parts: Parts, scheduler: Scheduler, request: Request, scope: ExitStack) -> Finished | Ended:
    admitted = admit(parts, scheduler, request, scope)
    if isinstance(admitted, Ended):
        return admitted
    held = hold(parts, scheduler, plan(admitted), scope)
    if isinstance(held, Ended):
        return held
    exited = run(parts, held)
    if isinstance(exited, Ended):
        return exited
    return collect(parts, exited)
