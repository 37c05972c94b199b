"""Generates the JSON Schemas in `schema/` from the models: `python -m hw_spec.schemas` writes them again."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from hw_spec import openapi
from hw_spec.browser import STEPS
from hw_spec.calls import CALL_ARGS, CallRequest, CallResult
from hw_spec.dispatch import FOLDER_ARGS, HANDLER_ARGS, Dispatch, OperationIds
from hw_spec.dsse import Envelope
from hw_spec.egress import NEW_EGRESS_REASONS
from hw_spec.fixtures import Expectation
from hw_spec.names import PATH_MAX_BYTES
from hw_spec.policy import Policy
from hw_spec.reasons import NEW_REASONS
from hw_spec.result import NEW_FIELDS, Result
from hw_spec.service import CancelAnswer, Health, LiveOutput, Problem
from hw_spec.versions import EGRESS_LISTS
from hw_spec.wire import WireModel

FOLDER = Path(__file__).with_name("schema")

#: What people write may leave defaults out. What the service answers has every field.
_WRITTEN: dict[str, type[WireModel]] = {
    "dispatch": Dispatch,
    "call": CallRequest,
    "cancel": OperationIds,
    "policy": Policy,
    "fixture": Expectation,
}
_ANSWERED: dict[str, type[WireModel]] = {
    "result": Result,
    "call-result": CallResult,
    "receipt": Envelope,
    "cancel-answer": CancelAnswer,
    "health": Health,
    "live-output": LiveOutput,
    "problem": Problem,
}

_CONTROL = r"\x00-\x1f\x7f-\x9f"
_NAME = rf"(\.?[^/.{_CONTROL}]|\.\.[^/{_CONTROL}])[^/{_CONTROL}]*"
_PATH = f"{_NAME}(/{_NAME})*"
_BYTES = f"At most {PATH_MAX_BYTES} bytes of UTF-8, and 255 in each part."
#: pydantic cannot see into a validator, so this says what each one demands. A new one must get a row.
_VALIDATORS: dict[str, JsonSchemaValue] = {
    "_added_fields_fit": {},
    "_args_fit_the_call": {},
    "_args_fit_the_operation": {},
    "_check_argument": {"pattern": r"^[^\x00]*$"},
    "_check_argv": {"description": "The first names a program. At most 131,071 bytes each, and 1 MiB together."},
    "_check_base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "_check_cpu_max": {
        "pattern": "^[1-9][0-9]{3,9} ([1-9][0-9]{3,5}|1000000)$",
        "description": "QUOTA PERIOD in microseconds. The quota is from 0.01 to 1024 times the period.",
    },
    "_check_cwd": {"pattern": f"^(/workspace/)?(input|output|logs|tmp)(/{_NAME})*/?$", "description": _BYTES},
    "_check_folder_cwd": {"description": "A folder in /workspace/run. A relative one starts there."},
    "_check_id": {"pattern": r"^[A-Za-z0-9](\.?[A-Za-z0-9_-])*\.?$", "maxLength": 128},
    "_check_path_or_top": {"pattern": rf"^(\.|{_PATH})$", "maxLength": PATH_MAX_BYTES, "description": _BYTES},
    "_check_program": {"pattern": f"^({_NAME}|/|/{_PATH})$", "description": _BYTES},
    "_check_public_key": {"pattern": "^ed25519:[A-Za-z0-9+/]{42}[AEIMQUYcgkosw048]=$"},
    "_check_url": {"pattern": "^[Hh][Tt][Tt][Pp][Ss]?://"},
    "_is_a_call": {"enum": [*CALL_ARGS]},
    "_verdict_fits": {},
    "_with_defaults": {},
    "check_relative_path": {"pattern": f"^{_PATH}$", "maxLength": PATH_MAX_BYTES, "description": _BYTES},
}
_DEFS, _COMPONENTS = "#/$defs/", "#/components/schemas/"


class _Generator(GenerateJsonSchema):
    def function_after_schema(self, schema: core_schema.AfterValidatorFunctionSchema) -> JsonSchemaValue:
        # pydantic describes its own validators, which have no name.
        name = getattr(schema["function"]["function"], "__name__", None)
        return super().function_after_schema(schema) | (_VALIDATORS[name] if name else {})

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchemaValue:
        """A key that does not match its pattern is refused."""
        found = super().dict_schema(schema)
        return found | {"additionalProperties": False} if "patternProperties" in found else found

    def field_is_required(self, field: Any, total: bool) -> bool:
        return self.mode == "serialization" or super().field_is_required(field, total)

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _ref(model: type[WireModel]) -> JsonSchemaValue:
    return {"$ref": _DEFS + model.__name__}


def _definitions() -> dict[str, JsonSchemaValue]:
    written = (*_WRITTEN.values(), *HANDLER_ARGS.values(), *FOLDER_ARGS.values(), *CALL_ARGS.values(), *STEPS.values())
    models: list[tuple[type[WireModel], JsonSchemaMode]] = [(model, "validation") for model in written]
    models += [(model, "serialization") for model in _ANSWERED.values()]
    found: dict[str, JsonSchemaValue] = models_json_schema(models, schema_generator=_Generator)[1]["$defs"]

    # The models choose these by a table, after they have read `op` or `type`.
    null = {"type": "null"}
    found["Dispatch"] |= {
        "if": {"properties": {"persistent": {"const": True}}, "required": ["persistent"]},
        "then": {"oneOf": _by_operation(FOLDER_ARGS)},
        "else": {"oneOf": _by_operation(HANDLER_ARGS), "properties": {"expectTreeHash": null, "folderLimits": null}},
        "anyOf": [
            {"properties": {"schemaVersion": {"not": {"const": 1}}}},
            {"properties": {"persistent": null, "credentials": null, "args": {"properties": {"env": False}}}},
        ],
    }
    found["CallRequest"]["oneOf"] = [
        {"title": call, "properties": {"call": {"const": call}, "args": _ref(model)}}
        for call, model in CALL_ARGS.items()
    ]
    found["CallRequest"] |= {
        "if": {"properties": {"call": {"const": "open"}}},
        "then": {"properties": {"callNumber": {"const": 1}}},
        "else": {"properties": {"callNumber": {"minimum": 2}}},
    }
    found["BrowserAction"]["properties"]["steps"]["items"] = {"oneOf": [_ref(step) for step in STEPS.values()]}
    for kind, step in STEPS.items():
        found[step.__name__]["properties"]["type"] = {"const": kind}
    found["Result"] |= _by_version(found["Result"]["required"])
    return found


def _by_operation(table: Mapping[str, type[WireModel]]) -> list[JsonSchemaValue]:
    return [
        *({"title": op, "properties": {"op": {"const": op}, "args": _ref(model)}} for op, model in table.items()),
        {"title": "an operation that the operator named", "properties": {"op": {"not": {"enum": [*table]}}}},
    ]


def _by_version(fields: list[str]) -> JsonSchemaValue:
    """Version 1 forbids the new fields and reasons, and version 2 requires the new fields."""
    version_1: JsonSchemaValue = dict.fromkeys(NEW_FIELDS, False) | {"reason": {"not": {"enum": [*NEW_REASONS]}}}
    if NEW_EGRESS_REASONS:
        hosts = {"items": {"properties": {"reason": {"not": {"enum": [*NEW_EGRESS_REASONS]}}}}}
        version_1["egress"] = {"properties": dict.fromkeys(EGRESS_LISTS, hosts)}
    return {
        "required": [name for name in fields if name not in NEW_FIELDS],
        "if": {"properties": {"schemaVersion": {"const": 1}}},
        "then": {"properties": version_1},
        "else": {"required": [*NEW_FIELDS]},
    }


def _needed(value: object, definitions: dict[str, JsonSchemaValue]) -> dict[str, JsonSchemaValue]:
    """The definitions that `value` refers to, directly or not."""
    found: dict[str, JsonSchemaValue] = {}
    for name in re.findall(rf'"{re.escape(_DEFS)}([^"]+)"', json.dumps(value)):
        found |= {name: definitions[name]} | _needed(definitions[name], definitions)
    return dict(sorted(found.items()))


def _text(document: object) -> str:
    return json.dumps(document, indent=2) + "\n"


def documents() -> dict[str, str]:
    """The text of each file, by its name."""
    definitions, files = _definitions(), {}
    for name, model in (_WRITTEN | _ANSWERED).items():
        root = {"$schema": _Generator.schema_dialect, **definitions[model.__name__]}
        needed = _needed(root, definitions)
        files[f"{name}.json"] = _text(root | {"$defs": needed} if needed else root)
    api = openapi.document(_ref, sorted(files))
    api["components"]["schemas"] = _needed(api, definitions)
    return files | {"openapi.json": _text(api).replace(_DEFS, _COMPONENTS)}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    texts = documents()
    for stale in FOLDER.glob("*.json"):
        stale.unlink()
    for file_name, text in texts.items():
        (FOLDER / file_name).write_text(text)
