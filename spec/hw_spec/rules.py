"""What the fields of a result must say, given the dispatch and the policy. One row is one way to be rejected."""

from collections.abc import Callable, Iterator, Mapping, Set
from functools import partial
from ipaddress import IPv4Network
from operator import attrgetter
from typing import Any, NamedTuple

from hw_spec.dispatch import Dispatch
from hw_spec.dsse import decode_base64
from hw_spec.limits import FolderLimits, IoRates, LimitOverrides, magnitude
from hw_spec.policy import Pins, Policy
from hw_spec.reasons import Reason
from hw_spec.result import BACKENDS, NEW_FIELDS
from hw_spec.text import quoted

Location = tuple[str | int, ...]

#: The endings that can come before there is a sandbox to observe.
BEFORE_LAUNCH = (
    *(reason for reason in Reason if reason.status == "denied"),
    Reason.CANCELLED,
    Reason.FOLDER_FILE_TOO_LARGE,
    Reason.FOLDER_FULL,
    Reason.FOLDER_TOO_DEEP,
    Reason.FOLDER_UNREADABLE,
    Reason.HOST_DISK_FULL,
    Reason.HOST_OUT_OF_MEMORY,
    Reason.IMAGE_CHANGED,
    Reason.INTERNAL_ERROR,
    Reason.INTERRUPTED,
    Reason.LANDLOCK_FAILED,
    Reason.LAUNCH_FAILED,
    Reason.RESULT_EXPIRED,
    Reason.RUN_STORE_FULL,
    Reason.SANDBOX_DIED,
    Reason.SECCOMP_FAILED,
)
_SEEN_AT_THE_GATE = ("sandboxProfileHash", "seccompProfileHash", "effectiveNetwork", "hostUid", "limits")
#: What a program can leave in a result, and the value when none ran.
_WITHOUT_A_PROGRAM: dict[str, object] = {
    "exitCode": None,
    "signal": None,
    "stdout": "",
    "stderr": "",
    "stdoutBase64": None,
    "stderrBase64": None,
    "payload": None,
    "outputs": [],
    "skippedOutputs": [],
}
_RELEASED = ("processTreeReaped", "cgroupRemoved", "workspaceTornDown", "quotaReleased")
_OF_A_FOLDER = ("treeHashBefore", "treeHashAfter", "changes", "changesOmitted", "folderLimits")
#: The operations that the capability-shell performs itself.
_NO_RUNTIME = (
    *("artifact_download", "artifact_list", "artifact_read", "artifact_upload", "artifact_write"),
    *("folder_move", "folder_remove", "run_close"),
)
_PROXY_POOL = IPv4Network("169.254.128.0/17")


class Unreadable(Exception):
    """A rule needs a field that has been reported already, as missing or mistyped."""


class Evidence:
    """A result with its dispatch and the policy. Reading a field that is missing or mistyped raises Unreadable."""

    def __init__(
        self, result: Mapping[str, Any], faulty: Set[Location], dispatch: Dispatch | None, policy: Policy
    ) -> None:
        # A field that the result's version lacks reads as null.
        self._result = {**dict.fromkeys(NEW_FIELDS), **result}
        self._faulty, self._dispatch, self.policy = faulty, dispatch, policy
        self.ok = result.get("status") == "ok"
        #: Whether the result claims that there was a sandbox, in which case it must have all the evidence of one.
        self.launched = (
            self.ok
            or result.get("reason") not in BEFORE_LAUNCH
            or any(result.get(name) is not None for name in _SEEN_AT_THE_GATE)
        )

    def read(self, *location: str | int) -> Any:
        """The value of a field, or None if it lies inside a null."""
        if self._faulty and any(location[:end] in self._faulty for end in range(1, len(location) + 1)):
            raise Unreadable
        value: Any = self._result
        for step in location:
            if value is None:
                break
            value = value[step]
        return value

    @property
    def dispatch(self) -> Dispatch:
        if self._dispatch is None:
            raise Unreadable
        return self._dispatch


#: Given the field's value, says what is wrong with it. Anything false means that nothing is.
Check = Callable[[Evidence, Any], object]


class Rule(NamedTuple):
    code: str
    location: Location
    check: Check


def _rule(code: str, field: str, check: Check) -> Rule:
    return Rule(code, tuple(field.split(".")), check)


def _differs(value: str, wanted: str | None, whose: str) -> object:
    return value != wanted and f"is {quoted(value)}, but {whose} is {wanted!r}"


def _id(name: str, e: Evidence, value: str) -> object:
    return _differs(value, getattr(e.dispatch, name), "the dispatch's")


def _store(e: Evidence, value: str | None) -> object:
    asked = e.dispatch.store_id
    return e.launched and asked and value is not None and _differs(value, asked, "the dispatch's")


def _adr(e: Evidence, value: str | None) -> object:
    if e.policy.mode != "production":
        return value is not None and "must be null outside production"
    if value is None:
        return e.launched and "is null: no cosign of ADR-022 stood behind this operation"
    return _differs(value, e.policy.adr_hash, "the policy's")


def _amendment(e: Evidence, value: str | None) -> object:
    if e.policy.mode != "production":
        return value is not None and "must be null outside production"
    return value is not None and _differs(value, e.policy.amendment_hash, "the policy's")


def _version(e: Evidence, version: int) -> object:
    least = e.policy.min_schema_version
    return version < least and f"is {version}, but the policy's minSchemaVersion is {least}"


def _pin(name: str, e: Evidence, value: str | None) -> object:
    pinned = getattr(e.policy.pins, name)
    return pinned and value and value not in pinned and f"{value} is not among the policy's pins"


def _in_an_image(e: Evidence, image: str | None) -> object:
    """The other hashes are null only if there was no sandbox. This one is also null in a runtime that is not pinned."""
    is_unpinned = image is None and e.policy.pins.runtime_hash and e.launched and e.dispatch.op not in _NO_RUNTIME
    return is_unpinned and "is null, as for a runtime that binds host folders, but the policy pins images"


def _status(e: Evidence, status: str) -> object:
    reason = e.read("reason")
    wanted = Reason(reason).status if reason else "ok"
    return status != wanted and f"is {status!r}, but the reason {reason or 'null'} belongs to {wanted!r}"


def _message(e: Evidence, message: str | None) -> object:
    if e.read("status") == "ok":
        return message is not None and "must be null when the status is 'ok'"
    return not message and "must say what went wrong"


def _exit_code(e: Evidence, code: int | None) -> object:
    if e.read("status") == "ok":
        # A handler that launches no program answers with a payload instead.
        answered = e.read("payload") is not None and e.dispatch.op not in ("exec_argv", "browser_action")
        return code != 0 and not (code is None and answered) and "must be 0 when the status is 'ok'"
    if e.read("reason") == Reason.EXIT_NONZERO:
        return not 1 <= (code or 0) <= 255 and "must be from 1 to 255 when the reason is exit_nonzero"
    return e.read("status") == "denied" and code is not None and "must be null in a denial"


def _signal(e: Evidence, signal: int | None) -> object:
    if signal is None:
        return e.read("reason") == Reason.SIGNALED and "is null, but the reason is signaled"
    ended_otherwise = e.read("status") in ("ok", "denied") or e.read("exitCode") is not None
    return ended_otherwise and "must be null in a success, in a denial, and beside an exitCode"


def _observed(e: Evidence, value: object) -> object:
    return e.launched and value in (None, "") and "is empty, but a sandbox that ran must have been observed"


def _empty_without_sandbox(empty: object, e: Evidence, value: object) -> object:
    return not e.launched and value != empty and "must be empty, because there is no evidence of a sandbox"


def _in_version_2(e: Evidence, value: object) -> object:
    return value is None and e.read("schemaVersion") == e.dispatch.schema_version == 2 and "is null in version 2"


def _counted(e: Evidence, denials: object) -> object:
    return e.ok and _in_version_2(e, denials) and "is null, so nothing says what this success was refused"


def _denied_without_sandbox(e: Evidence, denials: object) -> object:
    return denials and _empty_without_sandbox([], e, denials)


def _io_limited(e: Evidence, devices: list[Any] | None) -> object:
    return devices == [] and "ioMax" not in e.read("unenforced") and "names no disk, so no IO was limited"


def _within(bounds: Callable[[Evidence], Any], whose: str, name: str, e: Evidence, applied: Any) -> object:
    bound = getattr(bounds(e), name, None)
    if bound is None or applied is None:
        return None
    if isinstance(bound, IoRates):
        disks = range(len(applied))
        looser = [
            rate for rate, most in bound if max((e.read("limits", "ioMax", n, rate) for n in disks), default=0) > most
        ]
        return looser and f"has a higher {', '.join(looser)} than {whose}"
    return magnitude(applied) > magnitude(bound) and f"is {applied}, but {whose} is {bound}"


def _stream(name: str, e: Evidence, text: str) -> object:
    exact, most = e.read(f"{name}Base64"), e.read("limits", "stdioMaxBytes")
    try:
        size = len(text.encode() if exact is None else decode_base64(exact))
    except ValueError:
        return f"is not Unicode text, or {name}Base64 is not base64"
    return most and size > most and f"has {size} bytes, but stdioMaxBytes is {most}"


def _requested_network(e: Evidence, network: str) -> object:
    return e.dispatch.network and _differs(network, e.dispatch.network, "the dispatch's")


def _effective_network(e: Evidence, network: str | None) -> object:
    return network and _differs(network, e.read("requestedNetwork"), "requestedNetwork")


def _allowed_network(e: Evidence, network: str | None) -> object:
    allowed = e.policy.networks
    return allowed and network and network not in allowed and f"is {network!r}, which the policy's networks lack"


def _proxy(e: Evidence, proxy: object) -> object:
    if e.read("effectiveNetwork") != "proxy-only":
        return proxy is not None and "must be null unless effectiveNetwork is 'proxy-only'"
    if proxy is None:
        return "is null, but effectiveNetwork is 'proxy-only'"
    cidr, host, sandbox, port = (e.read("proxy", name) for name in ("cidr", "hostIp", "sandboxIp", "port"))
    try:
        block = IPv4Network(cidr)
        leased = cidr == f"{block[0]}/30" and block.subnet_of(_PROXY_POOL)
    except ValueError:
        leased = False
    sound = leased and (host, sandbox) == (str(block[1]), str(block[2])) and 1 <= port <= 65535
    return not sound and f"must name a /30 of {_PROXY_POOL}, its two addresses in order, and a port"


def _egress(e: Evidence, egress: object) -> object:
    if e.read("effectiveNetwork") != "proxy-only":
        return egress is not None and "must be null unless effectiveNetwork is 'proxy-only'"
    return e.ok and egress is None and "is null, so the proxy gave no account of this success"


def _credentials(e: Evidence, uses: list[Any] | None) -> object:
    asked = e.dispatch.credentials or []
    if not asked or e.read("egress") is None:
        return uses is not None and "must be null unless the dispatch asked for some, and the proxy gave its account"
    if uses is None:
        return "is null, so nothing says where the dispatch's credentials went"
    names = {e.read("credentials", n, "name") for n in range(len(uses))}
    return not names <= set(asked) and "names one that the dispatch did not ask for"


def _landlock(e: Evidence, _: object) -> object:
    names = ("available", "enabled", "rulesetApplied", "abi", "reason")
    available, enabled, applied, abi, reason = (e.read("landlock", name) for name in names)
    if not e.launched:
        return (enabled or applied or not reason) and "says that it was applied, but there was no sandbox"
    if (available, enabled, applied, abi, reason) == (False, False, False, None, "kernel_unsupported"):
        return e.policy.require_landlock and "is not in this host's kernel, and the policy requires it"
    sound = available and enabled and applied and (abi or 0) >= 1 and reason is None
    return not sound and "must be applied, or else absent from the kernel with the reason kernel_unsupported"


def _released(e: Evidence, released: bool) -> object:
    if e.ok:
        return not released and "must be true when the status is 'ok'"
    return not released and e.read("cleanupRetry") is None and "is false, and no cleanupRetry is under way"


def _retry(e: Evidence, retry: object) -> object:
    if e.ok:
        return retry is not None and "must be null when the status is 'ok'"
    return retry is None and e.read("reason") == Reason.CLEANUP_FAILED and "is null, but the cleanup failed"


def _unenforced(e: Evidence, names: list[str]) -> object:
    return names and e.policy.mode != "development" and f"must be empty in {e.policy.mode}"


def _overlay(e: Evidence, overlay: str | None) -> object:
    return overlay and e.policy.mode == "production" and "must be null in production"


def _only_on_a_folder(e: Evidence, value: object) -> object:
    return value is not None and not e.dispatch.persistent and "must be null, because the dispatch is not persistent"


def _skipped(e: Evidence, skipped: list[Any]) -> object:
    reasons = (e.read("skippedOutputs", n, "reason") for n in range(len(skipped)))
    return not e.dispatch.persistent and "not_lasting" in reasons and "has not_lasting, but the run has no such folder"


def _works_on_folder(e: Evidence) -> bool:
    """The closing of a run looks at none of its files. It alone answers with a `fileCount`."""
    return bool(e.dispatch.persistent) and e.launched and "fileCount" not in (e.read("payload") or {})


def _tree_before(e: Evidence, tree: str | None) -> object:
    if tree is None:
        return e.ok and _works_on_folder(e) and "is null, so nothing says what this success ran on"
    expected = e.dispatch.expect_tree_hash
    return e.launched and expected and _differs(tree, expected, "the dispatch's expectTreeHash")


def _tree_after(e: Evidence, tree: str | None) -> object:
    return tree is None and e.ok and _works_on_folder(e) and "is null, so nothing says what this success left"


def _changes(e: Evidence, changes: list[Any] | None) -> object:
    is_same = e.read("treeHashBefore") == e.read("treeHashAfter")
    return changes is not None and is_same == bool(changes) and "must be empty if and only if the tree is the same"


def _session_allowed(e: Evidence, session: object) -> object:
    return session is not None and not e.policy.allow_sessions and "is set, but the policy lacks allowSessions = true"


def _session(e: Evidence, session: object) -> object:
    if session is None:
        is_session = e.dispatch.op == "session" and e.dispatch.schema_version > 1
        return e.ok and is_session and "is null, so nothing says which calls this success covers"
    hashes = [e.read("session", name) for name in ("lastCallHash", "lastReceiptHash")]
    count = e.read("session", "callCount")
    is_sound = e.launched and (all(hashes) if count > 0 else count == 0 and not any(hashes) and not e.ok)
    return not is_sound and "must name the last call of a sandbox that took any, and a success has taken some"


def _limit_rules(code: str, bounds: str, whose: str) -> Iterator[Rule]:
    for name, field in LimitOverrides.model_fields.items():
        yield _rule(code, f"limits.{field.alias}", partial(_within, attrgetter(bounds), whose, name))


RULES = (
    _rule("version_too_old", "schemaVersion", _version),
    _rule("mode_mismatch", "mode", lambda e, mode: _differs(mode, e.policy.mode, "the policy's")),
    _rule(
        "backend_mismatch", "sandboxBackend", lambda e, name: _differs(name, BACKENDS[e.policy.mode], "the policy's")
    ),
    _rule("adr_mismatch", "adrHash", _adr),
    _rule("amendment_mismatch", "amendmentHash", _amendment),
    _rule("not_enforced", "unenforced", _unenforced),
    _rule("manifest_overlay", "manifestOverlayHash", _overlay),
    *(_rule("hash_not_pinned", str(field.alias), partial(_pin, name)) for name, field in Pins.model_fields.items()),
    _rule("hash_not_pinned", "runtimeHash", _in_an_image),
    *(_rule("id_mismatch", f"{kind}Id", partial(_id, f"{kind}_id")) for kind in ("org", "run", "op")),
    _rule("id_mismatch", "storeId", _store),
    _rule("outcome_inconsistent", "status", _status),
    _rule("outcome_inconsistent", "message", _message),
    _rule("outcome_inconsistent", "exitCode", _exit_code),
    _rule("outcome_inconsistent", "signal", _signal),
    *(_rule("evidence_missing", name, _observed) for name in _SEEN_AT_THE_GATE),
    *(_rule("evidence_missing", name, _observed) for name in ("bwrapVersion", "bwrapPath", "bwrapHash")),
    _rule("evidence_missing", "supervisorVersion", _observed),
    _rule("evidence_missing", "limits.ioMax", _io_limited),
    *(_rule("evidence_missing", name, _in_version_2) for name in ("finishedAt", "sequence")),
    _rule("evidence_missing", "denials", _counted),
    _rule("output_without_sandbox", "denials", _denied_without_sandbox),
    *(
        _rule("output_without_sandbox", name, partial(_empty_without_sandbox, empty))
        for name, empty in _WITHOUT_A_PROGRAM.items()
    ),
    *(_rule("output_invalid", name, partial(_stream, name)) for name in ("stdout", "stderr")),
    _rule("host_uid_root", "hostUid", lambda _, uid: uid is not None and uid < 1 and "must be an unprivileged uid"),
    *_limit_rules("limit_looser", "dispatch.limits", "the dispatch's"),
    *_limit_rules("limit_above_policy", "policy.ceilings", "the policy's ceiling"),
    *(_rule("tree_inconsistent", name, _only_on_a_folder) for name in _OF_A_FOLDER),
    _rule("tree_inconsistent", "skippedOutputs", _skipped),
    _rule("tree_mismatch", "treeHashBefore", _tree_before),
    _rule("tree_inconsistent", "treeHashAfter", _tree_after),
    _rule("tree_inconsistent", "changes", _changes),
    *(
        _rule(
            "limit_looser",
            f"folderLimits.{field.alias}",
            partial(_within, attrgetter("dispatch.folder_limits"), "the dispatch's", name),
        )
        for name, field in FolderLimits.model_fields.items()
    ),
    _rule("session_not_allowed", "session", _session_allowed),
    _rule("session_inconsistent", "session", _session),
    _rule("network_mismatch", "requestedNetwork", _requested_network),
    _rule("network_mismatch", "effectiveNetwork", _effective_network),
    _rule("network_not_allowed", "effectiveNetwork", _allowed_network),
    _rule("proxy_inconsistent", "proxy", _proxy),
    _rule("proxy_inconsistent", "egress", _egress),
    _rule("proxy_inconsistent", "credentials", _credentials),
    _rule("landlock_not_applied", "landlock", _landlock),
    *(_rule("cleanup_incomplete", f"cleanup.{name}", _released) for name in _RELEASED),
    _rule("cleanup_incomplete", "cleanupRetry", _retry),
)
