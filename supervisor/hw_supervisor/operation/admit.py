"""Step 1: decide whether the dispatch may run, and wait for its turn. Nothing is recorded or launched here."""

import hashlib
from contextlib import ExitStack
from typing import Any

from hw_spec.dispatch import Dispatch
from hw_spec.errors import InputError
from hw_spec.manifest import Manifest
from hw_spec.reasons import Reason
from hw_spec.service import UPLOAD_ROUTE
from hw_supervisor import linux
from hw_supervisor.linux.spool import Spool
from hw_supervisor.operation.failures import as_ending
from hw_supervisor.operation.kinds import FOLDER_KINDS, KINDS
from hw_supervisor.operation.kinds.base import Content, Kind
from hw_supervisor.operation.parts import Parts, Scheduler
from hw_supervisor.operation.values import Admitted, NeverRan, Request, Sender, Upload
from hw_supervisor.policy import admission
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending, Refusal, disk_full, stores_full
from hw_supervisor.policy.folder import FolderUse
from hw_supervisor.policy.terms_cache import TermsCache
from hw_supervisor.store.budget import RunKey


def admit(parts: Parts, scheduler: Scheduler, request: Request, scope: ExitStack) -> Admitted | NeverRan:
    """Raises Refusal if the request came by the wrong route, got no place, or its upload broke off."""
    catalog, control, clearance = parts.current.catalog, request.control, None
    try:
        clearance = parts.readiness.require(catalog.loaded)
        kind, terms = judge(request.dispatch, catalog.manifest, catalog.granted)
        content = kind.expected_upload()
        if bool(content) != bool(request.sender):
            raise Refusal(400, f"op: an upload goes to {UPLOAD_ROUTE} with its content, and no other operation does.")
        if not (kind.closes_run and parts.stores.has(request.dispatch.key)):
            _require_room(parts, request, kind, terms)
        control.report_progress("admit")

        if request.dispatch.persistent or kind.closes_run:
            scope.enter_context(scheduler.turn(request, is_session=kind.takes_calls))
        if kind.takes_calls:
            scope.enter_context(scheduler.room_for_session(request, terms.caps.limits.memory_max_bytes))
        scope.enter_context(scheduler.place(request, terms.caps.limits.memory_max_bytes))
        control.report_progress("queue")
        if kind.closes_run and linux.disk_is_full(parts.root.path):
            if parts.reserve.is_low:
                parts.stores.forget_oldest_closed()
            scope.enter_context(parts.reserve.lend())
        upload = _receive(parts, request, request.sender, content, scope) if content and request.sender else None
        control.raise_if_stopped()
        clearance = parts.readiness.require(catalog.loaded)  # again, since the wait may have been long
    except Refusal:
        raise
    except Exception as error:
        return NeverRan(request, catalog, as_ending(error, request.dispatch.key), clearance)
    return Admitted(request, catalog, clearance, kind, terms, upload)


def judge(dispatch: Dispatch, manifest: Manifest, cache: TermsCache | None = None) -> tuple[Kind[Any], Terms]:
    """Finds the dispatch's row in the table of operations, and what the manifest grants it. Raises the denial."""
    handler = admission.handler_of(dispatch.op, manifest, KINDS.keys() | FOLDER_KINDS.keys())
    if (row := (FOLDER_KINDS if dispatch.persistent else KINDS).get(handler)) is None:
        advice = "does not work on" if dispatch.persistent else "needs persistent=True, since it works only on"
        raise Ending(Reason.INVALID_ARGS, f"op: {dispatch.op} {advice} a lasting folder.")
    try:
        kind = row(row.model.from_wire(dispatch.args, "args"))
    except InputError as error:
        raise Ending(Reason.INVALID_ARGS, str(error)) from None
    terms = (cache or admission).terms(dispatch, manifest, kind.program(), kind.takes_calls)
    admission.require_folder(kind.folder_use, terms)
    admission.require_env(kind.env(), dispatch, terms)
    kind.check(terms)
    return kind, terms


def _require_room(parts: Parts, request: Request, kind: Kind[Any], terms: Terms) -> None:
    """When the stores are at their cap, an existing run can still be read for a while, and a folder tidied."""
    stores, key = parts.stores, request.dispatch.key
    if linux.disk_is_full(parts.root.path):
        raise disk_full()
    if stores.budget.room(key.org) > 0:
        return
    folder_bytes = stores.budget.folder_bytes(RunKey(key.org, key.run))
    if kind.folder_use is FolderUse.TIDIES and folder_bytes and not stores.budget.is_overdrawn(key.org, folder_bytes):
        return
    if terms.writes_store or not stores.has(key) or stores.budget.is_overdrawn(key.org):
        raise stores_full()


def _receive(parts: Parts, request: Request, sender: Sender, content: Content, scope: ExitStack) -> Upload:
    """An upload is received whole before anything runs, so that one which breaks off can simply be sent again."""
    control, budget, uploads = request.control, parts.stores.budget, RunKey(request.dispatch.org_id, "")
    if content.size_bytes > budget.room(uploads.org):
        raise stores_full()
    spool, total, counted = Spool(parts.root.stores), hashlib.sha256(), 0
    uncount = scope.enter_context(ExitStack())
    uncount.callback(lambda: budget.add(uploads, -counted))
    control.wake_with(sender.stop_reading)
    try:
        control.raise_if_stopped()
        for piece in sender.content(content.size_bytes):
            control.raise_if_stopped()
            budget.take(uploads, len(piece))  # as it comes, so that a promise to send costs others nothing
            counted += len(piece)
            with parts.turns[uploads.org]:
                total.update(piece)
                spool.append(piece)
    except Refusal:
        control.raise_if_stopped()  # a cancel is what broke it off
        raise
    finally:
        control.wake_with(None)
    if f"sha256:{total.hexdigest()}" != content.sha256:
        raise Refusal(400, "args.sha256: the content has another hash, so nothing was written. Hash what you send.")
    return Upload(spool, uncount.close)
