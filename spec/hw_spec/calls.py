"""The calls of a session, and what the supervisor answers to each. docs/sessions.md explains them."""

import base64
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, Strict, ValidationInfo, field_validator

from hw_spec import answers
from hw_spec.browser import BrowserAction
from hw_spec.dispatch import (
    REQUEST_MAX_VALUES,
    ArtifactDownload,
    Base64,
    ExecArgv,
    FolderExport,
    FolderMove,
    FolderRemove,
    Network,
    OperationIds,
)
from hw_spec.dsse import Envelope
from hw_spec.egress import ProxyEvidence
from hw_spec.errors import refuse
from hw_spec.hashing import Digest, canonical_digest, canonical_plain
from hw_spec.limits import MIB, TIB, AppliedLimits, FolderLimits, TimeoutMs
from hw_spec.names import PATH_MAX_BYTES, Argument, Id, RelativePath
from hw_spec.reasons import Reason, Status
from hw_spec.receipt import seal
from hw_spec.result import Landlock, Mode
from hw_spec.text import suggest
from hw_spec.tree import Change, TreeHash
from hw_spec.wire import WireModel, check_value_count, load_json

#: It differs from a result's, so neither signature can stand for the other.
CALL_PAYLOAD_TYPE = "application/vnd.humanwork.sandbox-call-receipt.v1+json"
#: The most that the interpreter or the browser may answer to one call, and that one call of a transfer brings.
ANSWER_MAX_BYTES = 4 * MIB
#: The programs that `start` has left running, or whose end has not been asked for.
PROCESSES_MAX = 32

CallNumber = Annotated[int, Field(ge=1, lt=2**53)]


class NoArgs(WireModel):
    pass


class PythonCall(WireModel):
    code: Annotated[str, Field(max_length=MIB)]


class ProgramCall(ExecArgv):
    """`cwd` is read as it would be in an `exec_argv` of the same run."""

    refused_names: ClassVar[dict[str, str]] = ExecArgv.refused_names | {"timeout": "put timeoutMs beside args"}

    cwd: Annotated[Argument, Field(max_length=PATH_MAX_BYTES)] | None = None  # type: ignore[assignment]


class ProcessCall(WireModel):
    #: The number of the call that started it.
    process: CallNumber


class InputCall(ProcessCall):
    stdin_base64: Base64 = ""
    #: Whether its stdin is closed afterwards.
    close: bool = False


class SignalCall(ProcessCall):
    signal: int = Field(ge=1, le=64)


class ListCall(WireModel):
    prefix: Annotated[Argument, Field(max_length=PATH_MAX_BYTES)] = ""


class _Content(WireModel):
    """With `more`, the rest follows in `input` calls, and a `wait` brings the outcome."""

    stdin_base64: Base64
    more: bool = False


class WriteCall(_Content):
    path: RelativePath
    #: Of the whole content. With any other, the file stays as it was.
    size_bytes: int = Field(ge=0, le=TIB)
    executable: bool | None = None


class ImportCall(_Content):
    path: RelativePath | None = None
    replace: bool = False


CALL_ARGS: dict[str, type[WireModel]] = {
    "open": NoArgs,
    "close": NoArgs,
    "python": PythonCall,
    "browse": BrowserAction,
    "exec": ProgramCall,
    "start": ProgramCall,
    "input": InputCall,
    "signal": SignalCall,
    "output": ProcessCall,
    "wait": ProcessCall,
    "read": ArtifactDownload,
    "write": WriteCall,
    "list": ListCall,
    "remove": FolderRemove,
    "move": FolderMove,
    "export": FolderExport,
    "import": ImportCall,
}


class CallRequest(OperationIds):
    """One call. Its ids are those of the dispatch that opened the session."""

    schema_version: Annotated[int, Field(ge=2, le=2)]
    specialist_id: Id | None = None
    #: The first call is number 1, and is `open`.
    call_number: CallNumber
    #: The hash of the last call's receipt, or for the first call the session's `dispatchHash`.
    previous: Digest
    call: str
    args: dict[str, Any]
    timeout_ms: TimeoutMs | None = None
    nonce: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] | None = None

    @field_validator("call")
    @classmethod
    def _is_a_call(cls, call: str, info: ValidationInfo) -> str:
        if call not in CALL_ARGS:
            raise ValueError(f"is not a kind of call; {suggest(call, CALL_ARGS)}")
        if (call == "open") != (info.data.get("call_number") == 1):
            raise ValueError("the first call of a session is 'open', and no other is")
        return call

    @field_validator("args")
    @classmethod
    def _args_fit_the_call(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if model := CALL_ARGS.get(info.data.get("call", "")):
            model.from_wire(args)
        return args

    @classmethod
    def with_hash(cls, data: bytes) -> tuple[Self, str]:
        """The call and its `callHash`: of what was sent, before any default."""
        check_value_count(data, REQUEST_MAX_VALUES)
        return cls.hashed(load_json(data))

    @classmethod
    def hashed(cls, sent: object) -> tuple[Self, str]:
        call = cls.from_wire(sent)
        try:
            return call, canonical_digest(sent)
        except (ValueError, RecursionError):
            raise refuse("args", "has no RFC 8785 form; send valid Unicode and integers below 2^53") from None


class Opening(WireModel):
    """How a session's sandbox is confined, as it was read at the gate. The fields mean what they do in a result."""

    #: Random, so that two sandboxes that were opened by one dispatch have different chains.
    instance: str
    idle_ms: int
    store_id: str | None
    input_hash: Digest | None
    tree_hash_before: TreeHash | None
    folder_limits: FolderLimits | None
    sandbox_backend: str
    supervisor_version: str
    supervisor_build_id: Digest
    bwrap_version: str
    bwrap_path: str
    bwrap_hash: Digest
    capability_shell_hash: Digest
    operation_manifest_hash: Digest
    manifest_overlay_hash: Digest | None
    sandbox_profile_hash: Digest
    seccomp_profile_hash: Digest
    requested_network: Network
    effective_network: Network
    proxy: ProxyEvidence | None
    host_uid: int
    limits: AppliedLimits
    unenforced: list[str]
    landlock: Landlock
    adr_hash: Digest | None
    amendment_hash: Digest | None
    runtime_hash: Digest | None


Part = Literal["stdout", "stderr", "answer", "changes"]


class CallOutput(WireModel):
    """The bytes that came out of the sandbox during one call. The supervisor has not looked into them."""

    stdout_base64: Base64
    stderr_base64: Base64
    #: The JSON from the interpreter or the browser.
    answer_base64: Base64
    #: The files that have changed since the last call, in the form that docs/protocol.md gives.
    changes_base64: Base64

    def decoded(self, part: Part) -> bytes:
        return base64.b64decode(getattr(self, f"{part}_base64"))


class CallResult(OperationIds):
    """It is not an operation's result: the sandbox is still there, and nothing has been cleaned up."""

    schema_version: Annotated[int, Field(ge=2, le=2)]
    mode: Mode
    dispatch_hash: Digest
    call_number: int
    previous: Digest
    call: str
    call_hash: Digest
    status: Status
    reason: Annotated[Reason, Strict(False)] | None
    message: str | None
    duration_ms: int
    timeout_ms: int

    # From inside the sandbox: reported, and not evidence.
    exit_code: int | None
    signal: int | None
    #: Whether the program that the call was about had not yet ended.
    running: bool
    #: Whether the interpreter's variables, or the browser's page, are gone.
    state_lost: bool
    #: How much of the call's `stdinBase64` was taken.
    stdin_bytes: int
    stdout_truncated: bool
    stderr_truncated: bool
    output: CallOutput

    #: Only for the first call. Every later one is tied to it by `previous`.
    opening: Opening | None
    receipt: Envelope

    @property
    def stdout_bytes(self) -> bytes:
        return self.output.decoded("stdout")

    @property
    def stderr_bytes(self) -> bytes:
        return self.output.decoded("stderr")

    @property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def payload(self) -> dict[str, Any] | None:
        """The answer of the interpreter or the browser. That of `browse` has `steps`, `console` and `pageErrors`."""
        return answers.read_object(self.output.decoded("answer"))

    @property
    def results(self) -> list[dict[str, Any]]:
        """What a `python` call shows, as Jupyter MIME bundles."""
        return answers.read_cell(self.output.decoded("answer")).results

    @property
    def error(self) -> answers.CellError | None:
        return answers.read_cell(self.output.decoded("answer")).error

    @property
    def changes(self) -> list[Change] | None:
        """Advice, and not evidence: the first files that have changed since the last call. None if not known."""
        found = answers.read_changes(self.output.decoded("changes"))
        return found.listed if found else None

    @property
    def changes_omitted(self) -> int | None:
        found = answers.read_changes(self.output.decoded("changes"))
        return found.omitted if found else None


def call_statement(
    result: Mapping[str, Any], nonce: str | None, seal: Callable[[str, Any, str | None], str] = seal
) -> bytes:
    """The payload of the receipt of `result`, which is in wire form. Its digest is the next call's `previous`.

    As in `receipt.statement`, whatever could tell a secret is replaced by a seal, and a null stays null.
    """

    def sealed(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
        return {**fields, **{name: seal(name, fields[name], nonce) for name in names if fields[name] is not None}}

    signed = sealed(result, "message", "output")
    signed.pop("receipt", None)
    if opening := signed["opening"]:
        signed["opening"] = sealed(opening, "inputHash", "treeHashBefore")
    return canonical_plain(signed)
