"""The strict model that all messages and files share: camelCase outside, snake_case inside."""

import itertools
import json
import re
import tomllib
import types
import typing
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, ValidationError, model_serializer
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from hw_spec.errors import Fault, InputError, refuse
from hw_spec.text import inert, quoted, suggest

# Not Literal[1], which `true` and `1.0` would satisfy.
Version1 = Annotated[int, Field(ge=1, le=1)]

FILE_MAX_BYTES = 1 << 20
_FAULTS_SHOWN = 10
#: A whole JSON string, or else a comma or an opening bracket. It never backtracks, so its time is linear.
_STRING_OR_MARK = re.compile(rb'"[^"\\]*+(?:\\.?[^"\\]*+)*+"?|[,\[{]', re.DOTALL)


class WireModel(BaseModel):
    """Build one in Python with snake_case arguments; read outside data only through `from_*`."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        extra="forbid",
        strict=True,
        frozen=True,
        defer_build=True,
    )

    #: Names that people try and that are refused on purpose, with what to do instead.
    refused_names: ClassVar[dict[str, str]] = {}

    @classmethod
    def from_wire(cls, value: object, source: str | None = None) -> Self:
        try:
            return cls.model_validate(value, by_alias=True, by_name=False)
        except ValidationError as error:
            # A misspelt key also makes its right spelling missing; the misspelling is listed first.
            details = sorted(error.errors(include_url=False), key=lambda d: d["type"] != "extra_forbidden")
            faults = [fault for detail in details[:_FAULTS_SHOWN] for fault in _explain(cls, detail)]
            raise InputError(*faults, source=source) from None

    @classmethod
    def from_json(cls, data: bytes, source: str | None = None) -> Self:
        return cls.from_wire(load_json(data, source), source)

    @classmethod
    def from_toml(cls, data: bytes, source: str | None = None) -> Self:
        try:
            value = tomllib.loads(_decode(data, source))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise refuse("", f"not valid TOML: {inert(str(error))}", source) from None
        return cls.from_wire(value, source)

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> bytes:
        return self.__pydantic_serializer__.to_json(self)


class ExtendedModel(WireModel):
    """A file's model that has gained keys since its release. A released build refuses keys that it does not know."""

    #: The Python names of the added fields. Each is written only if it was set, and not to its fixed default.
    added_fields: ClassVar[tuple[str, ...]] = ()

    # With a return type, pydantic would publish that type as the model's JSON Schema.
    @model_serializer(mode="wrap")
    def _without_unused_additions(self, dump: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        fields = dump(self)
        for name in self.added_fields:
            if name not in self.model_fields_set or getattr(self, name) == type(self).model_fields[name].default:
                fields.pop(name, None)
                fields.pop(to_camel(name), None)
        return fields


def read_file(path: Path, max_bytes: int = FILE_MAX_BYTES) -> bytes:
    """The bytes of a small file. Raises InputError, with the path, if it cannot be read or is too large."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise refuse("", f"cannot be read: {error.strerror}", str(path)) from None
    if len(data) > max_bytes:
        raise refuse("", f"is larger than the limit of {max_bytes} bytes", str(path))
    return data


def check_value_count(data: bytes, limit: int, source: str | None = None) -> None:
    """Refuses, before it is parsed, JSON with so many small values that handling it would stall a daemon."""
    if len(data) > limit and next(itertools.islice(_STRING_OR_MARK.finditer(data), limit, None), None):
        raise refuse("", f"has more than {limit} strings, commas and brackets; send bulk data as a file", source)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        repeated = next(key for key, count in Counter(key for key, _ in pairs).items() if count > 1)
        raise refuse(_field(repeated), "this key appears twice; send it once")
    return found


def _not_a_number(word: str) -> None:
    raise ValueError(f"{word} is not a JSON number")


_STRICT_JSON = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=_not_a_number)


def load_json(data: bytes, source: str | None = None) -> Any:
    """Parses JSON, refusing what two parsers could read differently."""
    text = _decode(data, source)
    try:
        return _STRICT_JSON.decode(text)
    except InputError as error:
        raise InputError(*error.faults, source=source) from None
    except (ValueError, RecursionError) as error:
        raise refuse("", f"not valid JSON: {error}", source) from None


def _decode(data: bytes, source: str | None) -> str:
    try:
        return data.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise refuse("", f"byte {error.start} is not UTF-8; encode the text as UTF-8", source) from None


def _field(*parts: str | int) -> str:
    return ".".join(inert(str(part)[:80]).replace("\n", "\\n") for part in parts if part not in ("", "[key]"))


def _explain(root: type[WireModel], detail: ErrorDetails) -> Iterator[Fault]:
    location = detail["loc"]
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        yield from (Fault(_field(*location, *f.field.split(".")), f.message) for f in cause.faults)
    elif cause is not None:
        yield Fault(_field(*location), str(cause))
    elif detail["type"] == "extra_forbidden":
        yield Fault(_field(*location), _unknown(_model_at(root, location[:-1]), str(location[-1])))
    elif detail["type"] == "missing":
        yield Fault(_field(*location), "is required; add it")
    elif detail["type"] == "model_type":
        yield Fault(_field(*location), "should be an object of named fields")
    else:
        yield Fault(_field(*location), detail["msg"].removeprefix("Input "))


def _unknown(model: type[WireModel] | None, name: str) -> str:
    if model is None:
        return "unknown field; remove it"
    names = [field.alias or key for key, field in model.model_fields.items()]
    if name in model.refused_names:
        return model.refused_names[name]
    if to_camel(name[:80]) in names:
        return f"names are camelCase; write {quoted(to_camel(name))}"
    return f"unknown field; {suggest(name, names)}"


def _model_at(kind: Any, location: tuple[str | int, ...]) -> type[WireModel] | None:
    """The model that validates the object at `location` within a `kind`, if that can be told."""
    origin, members = typing.get_origin(kind), [each for each in typing.get_args(kind) if each is not types.NoneType]
    if origin in (list, dict):
        return _model_at(members[-1], location[1:])
    if origin in (typing.Union, types.UnionType) and len(members) > 1:
        # Here the location has a tag, which names the member that was tried.
        tagged = (each for each in members if (getattr(each, "__name__", None),) == location[:1])
        return _model_at(next(tagged, None), location[1:])
    if members:
        return _model_at(members[0], location)
    if not (isinstance(kind, type) and issubclass(kind, WireModel)):
        return None
    if not location:
        return kind
    return _model_at(
        next((f.annotation for f in kind.model_fields.values() if f.alias == location[0]), None), location[1:]
    )
