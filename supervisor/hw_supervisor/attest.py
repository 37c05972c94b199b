"""Step 5, second half: build the result from what was observed, and sign it."""

import codecs
import time
from typing import Any

import pydantic_core

import hw_spec
from hw_spec import receipt, versions
from hw_spec.dispatch import encode_base64
from hw_spec.dsse import SigningKey
from hw_spec.reasons import Reason
from hw_spec.result import BACKENDS, Cleanup
from hw_supervisor import linux
from hw_supervisor.admit import requested_network
from hw_supervisor.endings import Ending
from hw_supervisor.hold import Holdings
from hw_supervisor.parts import Parts
from hw_supervisor.record import Record
from hw_supervisor.streams import Capture

_REHEARSAL_KEY = SigningKey()
_NOT_YET = Cleanup.model_validate(dict.fromkeys(Cleanup.model_fields, False))


def without_running(parts: Parts, record: Record, ending: Ending, pool_is_clean: bool) -> bytes:
    """For a dispatch that has had its turn. A slot that may be its own, and outlived a sweep, shows in its cleanup."""
    gone = linux.is_gone(parts.root.runs.joinpath(*record.dispatch.key))
    gone &= pool_is_clean or ending.reason != Reason.INTERRUPTED
    flags = dict.fromkeys(("process_tree_reaped", "cgroup_removed", "workspace_torn_down", "quota_released"), gone)
    record.ending = ending
    held = Holdings(parts, str(record.dispatch.key), parts.catalog)
    held.failure = None if gone else "a slot that may be its own is still there"
    return attest(held, record, Cleanup(cgroup_killed=False, **flags))


def rehearse(held: Holdings, record: Record) -> None:
    """Builds a result and throws it away, while the program runs on another processor.

    A launch has pushed this code out of the caches, and the real result then comes a little sooner. The key is a
    throwaway one, so the host key signs nothing but outcomes.
    """
    _signed(held, record, _NOT_YET, _REHEARSAL_KEY)


def attest(held: Holdings, record: Record, cleanup: Cleanup) -> bytes:
    record.duration_ms = round((time.monotonic() - record.started) * 1000) if record.steps else 0
    return _signed(held, record, cleanup, held.parts.key)


def _signed(held: Holdings, record: Record, cleanup: Cleanup, key: SigningKey) -> bytes:
    """A `Result`'s JSON. It is built in wire form, because a model would double the cost of this step."""
    parts, dispatch, ending, bwrap, report = held.parts, record.dispatch, record.ending, record.bwrap, record.report
    loaded, mode, export = held.catalog.loaded, parts.config.mode, record.export
    retry = {"cause": _text(held.failure), "ttlSeconds": parts.config.cleanup_ttl_seconds} if held.failure else None
    result: dict[str, Any] = {
        "schemaVersion": versions.NEWEST,
        "orgId": dispatch.org_id,
        "runId": dispatch.run_id,
        "opId": dispatch.op_id,
        "mode": mode,
        "status": ending.reason.status if ending else "ok",
        "reason": ending.reason.value if ending else None,
        "message": _text(ending.message) if ending else None,
        "durationMs": record.duration_ms,
        "exitCode": report and report.exit_code,
        "signal": report and report.signal,
        **_stream("stdout", record.stdout),
        **_stream("stderr", record.stderr),
        "payload": record.payload,
        "outputs": [output.to_wire() for output in export.outputs],
        "skippedOutputs": [skipped.to_wire() for skipped in export.skipped],
        "skippedOutputCount": export.skipped_count,
        "storeId": record.store and record.store.index.store_id,
        "inputHash": record.snapshot and record.snapshot.hash,
        "usage": record.usage.to_wire(),
        "sandboxBackend": BACKENDS[mode],
        "supervisorVersion": hw_spec.__version__,
        "supervisorBuildId": parts.build_id,
        "bwrapVersion": bwrap and bwrap.version,
        "bwrapPath": bwrap and str(bwrap.binary.path),
        "bwrapHash": bwrap and bwrap.binary.hash,
        "capabilityShellHash": parts.natives["capability-shell"].hash,
        "operationManifestHash": loaded.hash,
        "manifestOverlayHash": loaded.overlay_hash,
        "sandboxProfileHash": record.profile_hash,
        "seccompProfileHash": record.seccomp_hash,
        "dispatchHash": record.dispatch_hash,
        "requestedNetwork": requested_network(dispatch, loaded.manifest),
        "effectiveNetwork": record.network,
        "proxy": record.proxy and record.proxy.to_wire(),
        "egress": record.egress and record.egress.to_wire(),
        "hostUid": record.host_uid,
        "limits": record.limits and record.limits.to_wire(),
        "unenforced": parts.unenforced if record.limits or mode == "development" else [],
        "landlock": _landlock(record),
        "cleanup": cleanup.to_wire(),
        "cleanupRetry": retry,
        "adrHash": record.adr_hash,
        "amendmentHash": None,
        "receipt": None,
    }
    result = versions.in_version(result, dispatch.schema_version)
    result["receipt"] = key.sign_to_wire(receipt.PAYLOAD_TYPE, receipt.statement(result, dispatch.nonce))
    return pydantic_core.to_json(result)


def _text(message: str) -> str:
    """A path that is not UTF-8 must not keep a result from being signed."""
    return message.encode(errors="backslashreplace").decode()


def _landlock(record: Record) -> dict[str, Any]:
    if abi := record.landlock_abi:
        return {"available": True, "enabled": True, "abi": abi, "rulesetApplied": True, "reason": None}
    absent = {"available": True, "enabled": False, "abi": None, "rulesetApplied": False, "reason": "apply_failed"}
    try:
        offered = linux.landlock_abi()
    except OSError:
        return absent
    if not offered:
        return absent | {"available": False, "reason": "kernel_unsupported"}
    failed = record.ending is not None and record.ending.reason == Reason.LANDLOCK_FAILED
    return absent | {"abi": offered, "reason": "apply_failed" if failed else "not_launched"}


def _stream(name: str, capture: Capture | None) -> dict[str, Any]:
    data, truncated = (capture.data, capture.truncated) if capture else (b"", False)
    try:
        # Where the cap cut a character in two, the text ends before it.
        text, exact = codecs.utf_8_decode(data, "strict", not truncated)[0], None
    except UnicodeDecodeError:
        text, exact = data.decode(errors="replace"), encode_base64(bytes(data))
    return {name: text, f"{name}Base64": exact, f"{name}Truncated": truncated}
