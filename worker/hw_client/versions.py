"""Chooses the wire version of each dispatch. No I/O.

The version is part of a dispatch's hash, so the same request in another version is another dispatch, which a worker
might run a second time. The client therefore chooses only for a dispatch that cannot have been sent before.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from hw_client import gate
from hw_client.errors import WorkerError
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.manifest import Manifest
from hw_spec.policy import Policy
from hw_spec.versions import NEWEST

#: For how long after a worker has refused the newest version the client does not try it again.
STEP_DOWN_SECONDS = 300


@dataclass(frozen=True)
class Prepared:
    """A request that has passed the gate."""

    #: In the version that the request names, or else in the oldest that the policy accepts.
    dispatch: Dispatch
    #: True if the client may send it in a newer version instead.
    is_version_open: bool


def prepare(request: gate.Request, policy: Policy, manifest: Manifest | None) -> Prepared:
    """Passes a request through the gate. Raises InputError if the policy would reject a result of its version."""
    is_version_open = False
    if isinstance(request, Mapping) and request.get("schemaVersion") is None:
        # With a nonce of its own, a caller can build the same dispatch again, and counts on its hash being the same.
        is_version_open = request.get("nonce") is None
        request = {**request, "schemaVersion": max(policy.min_schema_version, oldest_version(request))}
    dispatch = gate.check(request, manifest)
    if dispatch.schema_version < policy.min_schema_version:
        raise refuse(
            "schemaVersion",
            f"is {dispatch.schema_version}, but the policy has minSchemaVersion = {policy.min_schema_version}, so its "
            "result would be rejected; leave schemaVersion out of a new request, or lower minSchemaVersion",
        )
    return Prepared(dispatch, is_version_open)


def oldest_version(request: Mapping[str, Any]) -> int:
    """The oldest version that can say what this request asks for."""
    args = request.get("args")
    has_env = isinstance(args, Mapping) and args.get("env") is not None
    return 2 if has_env or any(request.get(name) is not None for name in ("persistent", "credentials")) else 1


class VersionMemory:
    """Remembers for a while that the worker has refused the newest version."""

    def __init__(self) -> None:
        self._refused_at: float | None = None

    def note_refusal(self) -> None:
        self._refused_at = time.monotonic()

    def newer_form(self, prepared: Prepared) -> Dispatch | None:
        """Returns the dispatch in the newest version, if that should be tried first."""
        is_refused = self._refused_at is not None and time.monotonic() - self._refused_at < STEP_DOWN_SECONDS
        if is_refused or not prepared.is_version_open or prepared.dispatch.schema_version == NEWEST:
            return None
        return prepared.dispatch.model_copy(update={"schema_version": NEWEST})


def is_version_refusal(error: WorkerError) -> bool:
    """Tells whether the worker has answered that it does not know the dispatch's version."""
    problem = error.problem
    return bool(problem and problem.status == 400 and any(each.field == "schemaVersion" for each in problem.errors))


def explain_refusal(error: WorkerError, dispatch: Dispatch, policy: Policy) -> str:
    """Says why a dispatch whose version was refused is not sent in an older one, and what to do."""
    if error.may_have_run:
        why = (
            "An earlier attempt may have run it, so it is not sent in an older version, which could run it twice. "
            "Send it again to an upgraded worker, or start a new operation if that is safe."
        )
    elif dispatch.op == "session" or oldest_version(dispatch.to_wire()) > 1:
        why = (
            "It did not run. A session, a lasting folder, env= and credentials= need that version; upgrade the worker."
        )
    elif policy.min_schema_version >= dispatch.schema_version:
        why = (
            f"It did not run. The policy has minSchemaVersion = {policy.min_schema_version}; "
            "upgrade the worker, or lower that."
        )
    else:
        why = "It did not run this time. Upgrade the worker, or leave schemaVersion out of a new request."
    return f"The worker is of an older release, and refuses schemaVersion {dispatch.schema_version}. {why}"
