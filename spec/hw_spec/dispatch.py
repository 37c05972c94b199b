"""What an API sends: one typed operation."""

import base64
import binascii
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator

from hw_spec.browser import BrowserAction
from hw_spec.errors import refuse
from hw_spec.hashing import Digest, canonical_digest
from hw_spec.limits import MIB, TIB, LimitOverrides
from hw_spec.names import PATH_MAX_BYTES, Argument, Id, Program, RelativePath, check_relative_path
from hw_spec.versions import SchemaVersion
from hw_spec.wire import WireModel, check_value_count, load_json

Network = Literal["off", "proxy-only"]

REQUEST_MAX_BYTES = 8 * MIB
REQUEST_MAX_VALUES = 20_000
ARTIFACT_READ_MAX_BYTES = 8 * MIB
# The kernel's limit for one argument is 128 KiB with its NUL.
_ARGUMENT_MAX_BYTES = 128 * 1024 - 1
_ARGV_MAX_BYTES = MIB

_NO_RAW_SHELL = 'there is no raw shell; send args.argv, such as ["python3", "-c", "print(42)"]'
_NO_ENVIRONMENT = (
    "no environment is passed through; send values in argv, on stdin or as files, "
    "or have the operator add them to the runtime's env"
)
_SHELL_AND_ENVIRONMENT = dict.fromkeys(("cmd", "command", "script", "shell"), _NO_RAW_SHELL) | dict.fromkeys(
    ("env", "environment", "envPassthrough"), _NO_ENVIRONMENT
)


def _check_base64(text: str) -> str:
    try:
        binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raise ValueError("use standard base64 with padding and no line breaks") from None
    return text


def _check_argv(argv: list[str]) -> list[str]:
    sizes = [len(argument.encode()) for argument in argv]
    if max(sizes) > _ARGUMENT_MAX_BYTES or sum(sizes) > _ARGV_MAX_BYTES:
        raise ValueError(
            f"an argument may have {_ARGUMENT_MAX_BYTES} bytes, and all together {_ARGV_MAX_BYTES}; "
            "send larger data on stdin or as a file"
        )
    if not argv[0]:
        raise ValueError("the first item must name a program")
    return argv


def _check_cwd(path: str) -> str:
    below = path.removeprefix("/workspace/").removesuffix("/")
    if below.partition("/")[0] not in ("input", "output", "logs", "tmp"):
        raise ValueError("name /workspace/input, /output, /logs or /tmp, or a folder below one of them")
    return "/workspace/" + check_relative_path(below)


Base64 = Annotated[str, AfterValidator(_check_base64)]


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class ExecArgv(WireModel):
    refused_names: ClassVar[dict[str, str]] = _SHELL_AND_ENVIRONMENT

    argv: Annotated[list[Argument], Field(min_length=1, max_length=4096), AfterValidator(_check_argv)]
    stdin_base64: Base64 = ""
    cwd: Annotated[str, AfterValidator(_check_cwd)] = "/workspace/output"


class ArtifactWrite(WireModel):
    path: RelativePath
    content_base64: Base64


class ArtifactRead(WireModel):
    path: RelativePath
    offset: int = Field(default=0, ge=0, le=TIB)
    length: Annotated[int, Field(ge=0, le=ARTIFACT_READ_MAX_BYTES)] | None = None


class ArtifactUpload(WireModel):
    """The content is the body of a request to the upload route."""

    path: RelativePath
    size_bytes: int = Field(ge=0, le=TIB)
    sha256: Digest


class ArtifactDownload(WireModel):
    """The result gives the size and the hash; the same dispatch then gets the content from the download route."""

    path: RelativePath


class ArtifactList(WireModel):
    """The files whose paths begin with `prefix` and sort after `after`, by their UTF-8 bytes."""

    prefix: Annotated[Argument, Field(max_length=PATH_MAX_BYTES)] = ""
    after: RelativePath | None = None
    limit: int = Field(default=1000, ge=1, le=5000)


class RunClose(WireModel):
    """Deletes the run's files and kept results."""


ArtifactArgs = ArtifactWrite | ArtifactRead | ArtifactUpload | ArtifactDownload
Args = ExecArgv | BrowserAction | ArtifactArgs | ArtifactList | RunClose

#: Every handler that exists, with its arguments.
HANDLER_ARGS: dict[str, type[Args]] = {
    "artifact_download": ArtifactDownload,
    "artifact_list": ArtifactList,
    "artifact_read": ArtifactRead,
    "artifact_upload": ArtifactUpload,
    "artifact_write": ArtifactWrite,
    "browser_action": BrowserAction,
    "exec_argv": ExecArgv,
    "run_close": RunClose,
}


class OperationKey(NamedTuple):
    org: str
    run: str
    op: str

    def __str__(self) -> str:
        return "/".join(self)


class OperationIds(WireModel):
    """Names one operation. It is also the body of a cancel request."""

    org_id: Id
    run_id: Id
    op_id: Id

    @property
    def key(self) -> OperationKey:
        return OperationKey(self.org_id, self.run_id, self.op_id)


class Dispatch(OperationIds):
    refused_names: ClassVar[dict[str, str]] = (
        _SHELL_AND_ENVIRONMENT
        | dict.fromkeys(("timeoutMs", "stdioMaxBytes"), "put it in limits")
        | LimitOverrides.refused_names
    )

    schema_version: SchemaVersion
    op: Id
    args: dict[str, Any]
    runtime: Id | None = None
    network: Network | None = None
    limits: LimitOverrides | None = None
    specialist_id: Id | None = None
    executable_allowlist: Annotated[list[Program], Field(max_length=256)] | None = None
    nonce: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] | None = None
    store_id: Id | None = None

    @field_validator("args")
    @classmethod
    def _args_fit_the_operation(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # The arguments of an operation that an operator named are checked on admission.
        if model := HANDLER_ARGS.get(info.data.get("op", "")):
            model.from_wire(args)
        return args

    @classmethod
    def with_hash(cls, data: bytes, source: str | None = None) -> tuple[Self, str]:
        """The dispatch and its `dispatchHash`: of what was sent, before any default."""
        check_value_count(data, REQUEST_MAX_VALUES, source)
        value = load_json(data, source)
        dispatch = cls.from_wire(value, source)
        try:
            return dispatch, canonical_digest(value)
        except (ValueError, RecursionError):
            message = "has no RFC 8785 form; send shallow values, valid Unicode and integers below 2^53"
            raise refuse("args", message, source) from None

    def as_sent(self) -> bytes:
        """The JSON to send: only the fields that were given a value."""
        return self.model_dump_json(exclude_none=True).encode()
