"""What an API sends: one typed operation."""

import base64
import binascii
import posixpath
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, ValidationInfo, field_validator, model_validator

from hw_spec.browser import BrowserAction
from hw_spec.errors import refuse
from hw_spec.hashing import Digest, canonical_digest
from hw_spec.limits import MIB, TIB, FolderLimitOverrides, LimitOverrides, TimeoutMs
from hw_spec.names import PATH_MAX_BYTES, Argument, EnvName, Id, Program, RelativePath, check_relative_path
from hw_spec.tree import FOLDER_PATH, TreeHash
from hw_spec.versions import SchemaVersion
from hw_spec.wire import ExtendedModel, WireModel, check_value_count, load_json

Network = Literal["off", "proxy-only"]

REQUEST_MAX_BYTES = 8 * MIB
REQUEST_MAX_VALUES = 20_000
ARTIFACT_READ_MAX_BYTES = 8 * MIB
# The kernel's limit for one argument is 128 KiB with its NUL.
_ARGUMENT_MAX_BYTES = 128 * 1024 - 1
_ARGV_MAX_BYTES = MIB
_ENV_MAX_NAMES, _ENV_VALUE_MAX_LENGTH = 64, 4096

_NO_RAW_SHELL = 'there is no raw shell; send args.argv, such as ["python3", "-c", "print(42)"]'
_NO_ENVIRONMENT = (
    "no environment is passed through; send values in argv, on stdin or as files, or have the operator add them to "
    "the runtime's env. From schemaVersion 2, args.env takes the names in the runtime's dispatchEnv"
)
_TIMEOUT = 'put it in limits, in milliseconds, as in limits={"timeoutMs": 60000}'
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
        raise ValueError(
            "name /workspace/input, /output, /logs or /tmp, or a folder below one of them. For a working folder "
            "that lasts, open the run with persistent=True"
        )
    return "/workspace/" + check_relative_path(below)


def _check_folder_cwd(path: str) -> str:
    whole = posixpath.normpath(posixpath.join(FOLDER_PATH, path))
    if not f"{whole}/".startswith(tuple(f"/workspace/{top}/" for top in ("run", "output", "logs", "tmp"))):
        raise ValueError(f"name a folder in {FOLDER_PATH}, such as 'project'")
    return "/workspace/" + check_relative_path(whole.removeprefix("/workspace/"))


def _check_path_or_top(path: str) -> str:
    return path if path == "." else check_relative_path(path)


Base64 = Annotated[str, AfterValidator(_check_base64)]
_EnvValue = Annotated[Argument, Field(max_length=_ENV_VALUE_MAX_LENGTH)]


def encode_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


class ExecArgv(ExtendedModel):
    refused_names: ClassVar[dict[str, str]] = _SHELL_AND_ENVIRONMENT | {"timeout": _TIMEOUT}
    added_fields: ClassVar[tuple[str, ...]] = ("env",)

    argv: Annotated[list[Argument], Field(min_length=1, max_length=4096), AfterValidator(_check_argv)]
    stdin_base64: Base64 = ""
    cwd: Annotated[str, AfterValidator(_check_cwd)] = "/workspace/output"
    #: Only in version 2, and only names in the runtime's `dispatchEnv`.
    env: Annotated[dict[EnvName, _EnvValue], Field(max_length=_ENV_MAX_NAMES)] | None = None

    @property
    def program(self) -> str:
        """What the allowlist is asked about."""
        return self.argv[0]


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


class OpenSession(WireModel):
    """Opens a sandbox that takes calls until it is closed. `limits.timeoutMs` is its longest life."""

    #: It ends once it has had no call for this long.
    idle_ms: TimeoutMs | None = None
    #: The interpreter of its `python` calls, named like an argv[0].
    python: Annotated[Argument, Field(min_length=1, max_length=PATH_MAX_BYTES)] = "python3"
    #: Whether each call lists the files that have changed.
    list_changes: bool = True


class FolderExecArgv(ExecArgv):
    """`cwd` may be relative to /workspace/run. An argv[0] with a slash may be relative to `cwd`."""

    cwd: Annotated[str, AfterValidator(_check_folder_cwd)] = FOLDER_PATH

    @property
    def program(self) -> str:
        name = self.argv[0]
        whole = posixpath.normpath(posixpath.join(self.cwd, name))
        return whole if "/" in name and whole.startswith(f"{FOLDER_PATH}/") else name


class FolderWrite(ArtifactWrite):
    """Without `executable`, a file that is replaced keeps its mode."""

    executable: bool | None = None


class FolderUpload(ArtifactUpload):
    """Without `executable`, a file that is replaced keeps its mode."""

    executable: bool | None = None


class FolderRemove(WireModel):
    """Removes a file, a link, or a folder with all that is in it. The path `.` empties the lasting folder."""

    path: Annotated[str, AfterValidator(_check_path_or_top)]


class FolderMove(WireModel):
    """Gives `path` the name `to`. A file or an empty folder of that name is replaced."""

    path: RelativePath
    to: RelativePath


class FolderExport(WireModel):
    """Makes a tar of what is in `path`, or in the whole folder. It is fetched like an `artifact_download`."""

    path: RelativePath | None = None


class FolderImport(WireModel):
    """Unpacks a tar, which is the body of a request to the upload route, into `path` or at the top."""

    path: RelativePath | None = None
    size_bytes: int = Field(ge=0, le=TIB)
    sha256: Digest
    #: Whether everything else in the lasting folder is removed.
    replace: bool = False


ArtifactArgs = ArtifactWrite | ArtifactRead | ArtifactUpload | ArtifactDownload
Args = ExecArgv | BrowserAction | ArtifactArgs | ArtifactList | RunClose | OpenSession

#: Every handler of a run without a lasting folder, with its arguments.
HANDLER_ARGS: dict[str, type[Args]] = {
    "artifact_download": ArtifactDownload,
    "artifact_list": ArtifactList,
    "artifact_read": ArtifactRead,
    "artifact_upload": ArtifactUpload,
    "artifact_write": ArtifactWrite,
    "browser_action": BrowserAction,
    "exec_argv": ExecArgv,
    "run_close": RunClose,
    "session": OpenSession,
}
#: The same for a run with one.
FOLDER_ARGS: dict[str, type[WireModel]] = {
    **HANDLER_ARGS,
    "artifact_upload": FolderUpload,
    "artifact_write": FolderWrite,
    "exec_argv": FolderExecArgv,
    "folder_export": FolderExport,
    "folder_import": FolderImport,
    "folder_move": FolderMove,
    "folder_remove": FolderRemove,
}


def args_model(handler: str, persistent: bool | None) -> type[WireModel] | None:
    return FOLDER_ARGS.get(handler) if persistent else HANDLER_ARGS.get(handler)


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


class Dispatch(OperationIds, ExtendedModel):
    refused_names: ClassVar[dict[str, str]] = (
        _SHELL_AND_ENVIRONMENT
        | dict.fromkeys(("timeoutMs", "stdioMaxBytes"), "put it in limits")
        | dict.fromkeys(("timeout", "timeoutSeconds"), _TIMEOUT)
        | LimitOverrides.refused_names
    )
    added_fields: ClassVar[tuple[str, ...]] = ("persistent", "expect_tree_hash", "folder_limits", "credentials")

    schema_version: SchemaVersion
    op: Id
    #: Whether the run has a folder that lasts. Its first operation decides, and every other must say the same.
    persistent: bool | None = None
    args: dict[str, Any]
    runtime: Id | None = None
    network: Network | None = None
    limits: LimitOverrides | None = None
    specialist_id: Id | None = None
    executable_allowlist: Annotated[list[Program], Field(max_length=256)] | None = None
    nonce: Annotated[str, Field(pattern=r"^[!-~]{1,256}$")] | None = None
    store_id: Id | None = None
    #: On any other tree, the operation is denied as `tree_changed`.
    expect_tree_hash: TreeHash | None = None
    folder_limits: FolderLimitOverrides | None = None
    #: Names from the manifest's `credentials`. The proxy adds each to the requests for its hosts.
    credentials: Annotated[list[Id], Field(max_length=16)] | None = None

    @field_validator("args")
    @classmethod
    def _args_fit_the_operation(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        # The arguments of an operation that an operator named are checked on admission.
        model = args_model(info.data.get("op", ""), info.data.get("persistent"))
        is_version_1 = info.data.get("schema_version") == 1
        if model and not (is_version_1 and model is OpenSession):  # in version 1, that name is the operator's too
            if "env" in args and issubclass(model, ExecArgv) and is_version_1:
                raise refuse("env", _NO_ENVIRONMENT)
            model.from_wire(args)
        return args

    @model_validator(mode="after")
    def _added_fields_fit(self) -> Self:
        for name in ("persistent", "credentials"):
            if getattr(self, name) is not None and self.schema_version == 1:
                raise refuse(name, "needs schemaVersion 2; send that, or leave schemaVersion to the client")
        for name, value in (("expectTreeHash", self.expect_tree_hash), ("folderLimits", self.folder_limits)):
            if value is not None and not self.persistent:
                raise refuse(name, "is for a run with a lasting folder; add persistent, or leave it out")
        return self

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
