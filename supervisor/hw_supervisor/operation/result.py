"""Builds a result from what was observed, and signs it. Only a session's receipts also use the host key.

docs/evidence.md says what each field rests on. `hw_spec.result.Result` is the model of the same fields.
"""

from typing import Any

from hw_spec import denials, receipt, versions
from hw_spec.text import encodable
from hw_supervisor.locks import Lock
from hw_supervisor.operation import evidence, streamed
from hw_supervisor.operation.parts import Parts
from hw_supervisor.operation.release import Released
from hw_supervisor.operation.values import Output, SignedResult
from hw_supervisor.operation.visit import TreeEvidence
from hw_supervisor.policy.admission import requested_network
from hw_supervisor.sandbox.streams import Capture


def sign(parts: Parts, released: Released, duration_ms: int) -> SignedResult:
    """The receipt signs every other field.

    The streams, the payload, the lists of files and hosts, the files' hashes and the messages could tell a secret.
    The receipt has a seal in place of each: an HMAC of its value, keyed with the dispatch's nonce.
    """
    dispatch = released.request.dispatch
    turn = parts.turns[dispatch.org_id]
    unenforced = evidence.unenforced(parts, bool(dispatch.persistent))

    def seal(name: str, value: object, nonce: str | None) -> str:
        return receipt.seal_pieces(name, streamed.canonical(value, turn), nonce)

    sequence, finished_at = parts.sequence.take()
    newest = {
        "schemaVersion": versions.NEWEST,
        "sequence": sequence,
        "finishedAt": finished_at,
        **_outcome(parts, released, duration_ms),
        **_output(released.output, turn),
        **_tree(released.tree),
        **evidence.build(parts, released.catalog, released.clearance),
        **evidence.confinement(released.confinement),
        # Outside development, a host that cannot enforce something launches nothing, and so leaves nothing unenforced.
        "unenforced": unenforced if released.confinement or parts.config.mode == "development" else [],
        "landlock": evidence.landlock(released.confinement, released.ending),
        **_cleanup(parts, released),
    }
    result = versions.in_version(newest, dispatch.schema_version)
    result["receipt"] = parts.key.sign_to_wire(receipt.PAYLOAD_TYPE, receipt.statement(result, dispatch.nonce, seal))
    return SignedResult(*streamed.document(result, turn))


def _outcome(parts: Parts, released: Released, duration_ms: int) -> dict[str, Any]:
    dispatch, ending = released.request.dispatch, released.ending
    store = released.claimed.store if released.claimed else None
    return {
        "orgId": dispatch.org_id,
        "runId": dispatch.run_id,
        "opId": dispatch.op_id,
        "mode": parts.config.mode,
        "status": ending.reason.status if ending else "ok",
        "reason": ending.reason.value if ending else None,
        "message": encodable(ending.message) if ending else None,
        "durationMs": duration_ms,
        "dispatchHash": released.request.dispatch_hash,
        "requestedNetwork": requested_network(dispatch, released.catalog.manifest),
        "storeId": store.index.store_id if store and not store.is_stand_in else None,
        "inputHash": released.snapshot.hash if released.snapshot else None,
    }


def _output(output: Output, turn: Lock) -> dict[str, Any]:
    """The exit status, the streams and the payload come from inside the sandbox. They are reported, not vouched for."""
    return {
        "exitCode": output.exit_code,
        "signal": output.signal,
        **_stream("stdout", output.stdout, turn),
        **_stream("stderr", output.stderr, turn),
        "payload": output.payload,
        "outputs": streamed.file_list(output.exported.files),
        "skippedOutputs": [{"path": path, "reason": reason} for path, reason in output.exported.skipped],
        "skippedOutputCount": output.exported.skipped_count,
        "usage": output.usage.to_wire(),
        "egress": output.egress.to_wire() if output.egress else None,
        "credentials": None if output.credentials is None else [use.to_wire() for use in output.credentials],
        "denials": None if output.denials is None else denials.to_wire(output.denials),
        "session": output.session.to_wire() if output.session else None,
    }


def _stream(name: str, capture: Capture | None, turn: Lock) -> dict[str, Any]:
    if capture is None:
        return {name: "", f"{name}Base64": None, f"{name}Truncated": False}
    text, exact = streamed.text_and_base64(capture.spool, capture.lacks_end, turn)
    return {name: text, f"{name}Base64": exact, f"{name}Truncated": capture.truncated}


def _tree(tree: TreeEvidence | None) -> dict[str, Any]:
    """All null for a run without a lasting folder, and for an operation that ended before its folder was scanned."""
    return {
        "treeHashBefore": tree and tree.before,
        "treeHashAfter": tree and tree.after,
        "changes": [change.to_wire() for change in tree.changes] if tree and tree.changes is not None else None,
        "changesOmitted": tree and tree.changes_omitted,
        "folderLimits": tree and tree.limits and tree.limits.to_wire(),
    }


def _cleanup(parts: Parts, released: Released) -> dict[str, Any]:
    cause = released.cleanup_failure
    retry = {"cause": encodable(cause), "ttlSeconds": parts.config.cleanup_ttl_seconds} if cause else None
    return {"cleanup": released.cleanup.to_wire(), "cleanupRetry": retry}
