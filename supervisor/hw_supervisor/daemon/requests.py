"""Answers the requests on one connection. The worker has checked each already, but it is not trusted."""

import contextlib
import json
import logging
import os
import threading

from hw_spec import logs
from hw_spec.dispatch import Dispatch, OperationIds
from hw_spec.errors import InputError
from hw_spec.service import KNOWN_ONLY, Problem, Verb
from hw_supervisor.daemon import status
from hw_supervisor.daemon.connection import Connection
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.operation.receive import receive
from hw_supervisor.policy.endings import Ending, Refusal
from hw_supervisor.scheduling.capacity import Allowance
from hw_supervisor.store.outcomes import SMALL_BYTES

log = logging.getLogger(__name__)


class Requests:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._grace_seconds = supervisor.parts.config.hangup_grace_ms / 1000
        self._downloads = Allowance("downloads", each=64, together=256)
        #: The threads that owe an answer.
        self.answering: set[int] = set()

    def serve(self, connection: Connection, is_worker: bool) -> None:
        """Until the connection closes. An operator's connection may only ask for the status."""
        me = threading.get_ident()
        with contextlib.suppress(OSError):
            while connection.is_usable:
                code, body = connection.receive()
                if not is_worker and code != Verb.STATUS:
                    return
                self.answering.add(me)
                try:
                    self._answer(connection, code, body)
                finally:
                    self.answering.discard(me)
                del body

    def _answer(self, connection: Connection, code: int, body: bytes) -> None:
        try:
            return self._carry_out(connection, code & ~KNOWN_ONLY, body, may_start=not code & KNOWN_ONLY)
        except InputError as error:
            problem = Problem.of_input(error)
        except Refusal as refusal:
            problem = Problem.of(refusal.status, str(refusal))
        except (ConnectionError, BlockingIOError):
            raise
        except Exception:
            log.exception("a request failed")
            problem = Problem.of(503, "The supervisor failed; its log has the details. Send the request again.")
        self._supervisor.metrics.refusals.labels(problem.status).inc()
        return connection.send(problem.status, problem.to_json())

    def _carry_out(self, connection: Connection, verb: int, body: bytes, may_start: bool) -> None:
        supervisor = self._supervisor
        match verb:
            case Verb.DISPATCH | Verb.FOLLOW | Verb.UPLOAD:
                self._dispatch(connection, verb, body, may_start)
            case Verb.CALL | Verb.FOLLOW_CALL | Verb.CANCEL_CALL:
                listener = connection.send_output if verb == Verb.FOLLOW_CALL else None
                supervisor.calls.submit(body, connection, connection.send_result, listener, verb == Verb.CANCEL_CALL)
            case Verb.CANCEL:
                connection.send(200, supervisor.registry.cancel(OperationIds.from_json(body).key, may_start).to_json())
            case Verb.DISMISS_QUEUE:
                supervisor.scheduler.dismiss_waiting()
                supervisor.registry.wind_up_sessions()
                connection.send(200, b"")
            case Verb.DOWNLOAD:
                dispatch, dispatch_hash = Dispatch.with_hash(body)
                with self._downloads.one_for(dispatch.org_id, len(body)):
                    fd = self._open_download(dispatch, dispatch_hash)
                    try:
                        connection.send_file(fd)
                    finally:
                        os.close(fd)
                    supervisor.parts.stores.outbox.note_sent(dispatch.key)
            case Verb.HEALTH:
                health = supervisor.health()
                connection.send(200 if health.ready else 503, health.to_json())
            case Verb.METRICS:
                connection.send(200, supervisor.metrics.render())
            case Verb.STATUS:
                connection.send(200, json.dumps(status.describe(supervisor)).encode())
            case _:
                raise Refusal(400, "The supervisor does not know this request. Run one release of both daemons.")

    def _dispatch(self, connection: Connection, verb: int, body: bytes, may_start: bool) -> None:
        sender = connection if verb == Verb.UPLOAD else None
        listener = connection.send_output if verb == Verb.FOLLOW else None
        request = receive(body, self._grace_seconds, sender)
        try:
            self._supervisor.registry.submit(request, connection, connection.send_result, listener, may_start)
        except Refusal as refusal:
            log.info("dispatch refused", extra=logs.about(request.dispatch.key, code=refusal.status))
            raise
        self._supervisor.scheduler.pool.refill()

    def _open_download(self, dispatch: Dispatch, dispatch_hash: str) -> int:
        """Only the file that this very dispatch's signed result describes. Such a result is always a small one."""
        stores = self._supervisor.parts.stores
        outcome = stores.outcomes.find(dispatch.key)
        is_its_own = outcome and outcome.dispatch_hash == dispatch_hash and outcome.size_bytes <= SMALL_BYTES
        if outcome and is_its_own and outcome.state() == "kept":
            result = json.loads(b"".join(outcome.pieces()))
            if result["status"] == "ok" and (sha256 := (result["payload"] or {}).get("sha256")):
                if dispatch.persistent:
                    if (parcel := stores.outbox.find(dispatch.key)) and parcel.sha256 == sha256:
                        return parcel.open()
                    raise Refusal(409, "opId: that result's content is no longer kept. Use a new opId.")
                with contextlib.suppress(Ending), stores.open(dispatch) as store:
                    if (fd := store.open_file(dispatch.args["path"], sha256)) is not None:
                        return fd
                raise Refusal(409, "args.path: the file has changed since that result. Use a new opId.")
        raise Refusal(409, "opId: this worker has no ok result of this artifact_download. Dispatch it first.")
