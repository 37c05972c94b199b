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
from hw_supervisor import status
from hw_supervisor.capacity import Allowance
from hw_supervisor.endings import Ending, Refusal
from hw_supervisor.line import Line
from hw_supervisor.record import Control, Record
from hw_supervisor.store.outcomes import EXPIRED, Outcome
from hw_supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)


class Requests:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._grace_seconds = supervisor.parts.config.hangup_grace_ms / 1000
        self._downloads = Allowance("downloads", each=64, together=256)
        #: The threads that owe an answer.
        self.answering: set[int] = set()

    def serve(self, line: Line, is_worker: bool) -> None:
        """Until the line closes. An operator's line may only ask for the status."""
        me = threading.get_ident()
        with contextlib.suppress(OSError):
            while line.in_step:
                code, body = line.receive()
                if not is_worker and code != Verb.STATUS:
                    return
                self.answering.add(me)
                try:
                    self._answer(line, code, body)
                finally:
                    self.answering.discard(me)
                del body

    def _answer(self, line: Line, code: int, body: bytes) -> None:
        try:
            return self._carry_out(line, code & ~KNOWN_ONLY, body, may_start=not code & KNOWN_ONLY)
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
        return line.send(problem.status, problem.to_json())

    def _carry_out(self, line: Line, verb: int, body: bytes, may_start: bool) -> None:
        supervisor = self._supervisor
        match verb:
            case Verb.DISPATCH | Verb.FOLLOW | Verb.UPLOAD:
                self._dispatch(line, verb, body, may_start)
            case Verb.CANCEL:
                line.send(200, supervisor.registry.cancel(OperationIds.from_json(body).key, may_start).to_json())
            case Verb.DISMISS_QUEUE:
                supervisor.services.capacity.dismiss_queue()
                line.send(200, b"")
            case Verb.DOWNLOAD:
                dispatch, dispatch_hash = Dispatch.with_hash(body)
                with self._downloads.one_for(dispatch.org_id, len(body)):
                    fd = self._open_download(dispatch, dispatch_hash)
                    try:
                        line.send_file(fd)
                    finally:
                        os.close(fd)
            case Verb.HEALTH:
                health = supervisor.health()
                line.send(200 if health.ready else 503, health.to_json())
            case Verb.METRICS:
                line.send(200, supervisor.metrics.render())
            case Verb.STATUS:
                described = status.describe(supervisor.services, supervisor.health(), supervisor.registry.in_flight())
                line.send(200, json.dumps(described).encode())
            case _:
                raise Refusal(400, "The supervisor does not know this request. Run one release of both daemons.")

    def _dispatch(self, line: Line, verb: int, body: bytes, may_start: bool) -> None:
        record = Record(*Dispatch.with_hash(body), Control(self._grace_seconds), len(body))
        record.sender = line if verb == Verb.UPLOAD else None
        listener = line.send_output if verb == Verb.FOLLOW else None
        try:
            self._supervisor.registry.submit(record, line, line.send_result, listener, may_start)
        except Refusal as refusal:
            log.info("dispatch refused", extra=logs.about(record.dispatch.key, code=refusal.status))
            raise
        line.stand_back()
        self._supervisor.tidy()

    def _open_download(self, dispatch: Dispatch, dispatch_hash: str) -> int:
        """Only the file that this very dispatch's signed result describes."""
        stores, outcome = self._supervisor.parts.stores, Outcome(None, None)
        if file := stores.outcomes.open(dispatch.key):
            with file:
                outcome = Outcome.read(file)
        if outcome.dispatch_hash == dispatch_hash and outcome.result and outcome.result != EXPIRED:
            result = json.loads(outcome.result)
            if result["status"] == "ok" and (sha256 := (result["payload"] or {}).get("sha256")):
                with contextlib.suppress(Ending):
                    store = stores.open(dispatch)
                    try:
                        if (fd := store.open_file(dispatch.args["path"], sha256)) is not None:
                            return fd
                    finally:
                        stores.close(store)
                raise Refusal(409, "args.path: the file has changed since that result. Use a new opId.")
        raise Refusal(409, "opId: this worker has no ok result of this artifact_download. Dispatch it first.")
