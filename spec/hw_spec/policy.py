"""What an API demands of a result before it believes it."""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field

from hw_spec.adr import shipped_adr_hash, shipped_amendment_hash
from hw_spec.dispatch import Network
from hw_spec.dsse import PublicKey
from hw_spec.hashing import Digest
from hw_spec.limits import LimitOverrides
from hw_spec.result import Mode
from hw_spec.versions import SchemaVersion
from hw_spec.wire import ExtendedModel, Version1, read_file

_Pinned = Annotated[list[Digest], Field(min_length=1)] | None
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"
#: A released build refuses a file that has `allowSessions`, and takes this spelling of it for a comment.
_HIDDEN_FROM_VERSION_1 = re.compile(rb"^#v2 (?=allowSessions = )", re.MULTILINE)


class Pins(ExtendedModel):
    """The values that each of these fields of a result may have. A field that is left out may have any."""

    added_fields: ClassVar[tuple[str, ...]] = ("runtime_hash",)

    supervisor_build_id: _Pinned = None
    bwrap_hash: _Pinned = None
    capability_shell_hash: _Pinned = None
    operation_manifest_hash: _Pinned = None
    sandbox_profile_hash: _Pinned = None
    seccomp_profile_hash: _Pinned = None
    #: With this, a program must have run in one of these images.
    runtime_hash: _Pinned = None


class Policy(ExtendedModel):
    """Results of one mode, signed by one of these keys. With no key it accepts nothing."""

    refused_names: ClassVar[dict[str, str]] = {
        field.alias or name: "put it in the table pins, as a list" for name, field in Pins.model_fields.items()
    }
    added_fields: ClassVar[tuple[str, ...]] = ("amendment_hash", "min_schema_version", "allow_sessions")

    policy_version: Version1
    mode: Mode = "production"
    trusted_keys: list[PublicKey] = Field(default_factory=list, max_length=4096)
    #: The ADR-022 that must have opened production. The other modes have none.
    adr_hash: Digest = Field(default_factory=shipped_adr_hash)
    #: The only amendment that a production result may name.
    amendment_hash: Digest = Field(default_factory=shipped_amendment_hash)
    min_schema_version: SchemaVersion = 1
    pins: Pins = Field(default_factory=Pins)
    ceilings: LimitOverrides = Field(default_factory=LimitOverrides)
    networks: Annotated[list[Network], Field(min_length=1)] | None = None
    require_landlock: bool = False
    #: A call receipt comes before any cleanup, so sessions are accepted only by choice.
    allow_sessions: bool = False

    @classmethod
    def load(cls, path: Path) -> Self:
        """Reads JSON if the name or an opening brace says so, and else TOML."""
        data = read_file(path).removeprefix(_BYTE_ORDER_MARK)
        if path.suffix == ".json" or data.lstrip().startswith(b"{"):
            return cls.from_json(data, str(path))
        return cls.from_toml(_HIDDEN_FROM_VERSION_1.sub(b"", data), str(path))
