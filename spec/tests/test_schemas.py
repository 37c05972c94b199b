"""The published schemas say what the models do."""

import json
from pathlib import Path

import pytest

from hw_spec import schemas
from hw_spec.dispatch import Dispatch
from hw_spec.errors import InputError

FIXTURES = Path(__file__).parents[2] / "evidence-fixtures"


def validator(name):
    return pytest.importorskip("jsonschema").Draft202012Validator(json.loads((schemas.FOLDER / name).read_text()))


def test_the_schemas_have_not_drifted_from_the_models():
    published = {path.name: path.read_text() for path in schemas.FOLDER.iterdir()}
    assert published == schemas.documents(), "run: python -m hw_spec.schemas"


def test_each_is_a_valid_schema():
    for name in schemas.documents().keys() - {"openapi.json"}:
        checker = validator(name)
        checker.check_schema(checker.schema)


def test_the_schemas_agree_with_the_fixtures():
    files = {"dispatch": "dispatch", "policy": "policy", "expected": "fixture", "result": "result"}
    validators = {stem: validator(f"{name}.json") for stem, name in files.items()}
    for case in FIXTURES.glob("*/expected.json"):
        malformed = any(violation.startswith("field_") for violation in json.loads(case.read_bytes())["violations"])
        # A schema cannot see the dispatch, so it does not know that these are of the other version.
        malformed &= case.parent.name not in ("v2-downgraded", "v2-upgraded")
        for stem, checker in validators.items():
            valid = checker.is_valid(json.loads(case.with_stem(stem).read_bytes()))
            assert valid == (stem != "result" or not malformed), case.with_stem(stem)


@pytest.mark.parametrize(
    ("op", "args", "valid"),
    [
        ("exec_argv", {"argv": ["true"], "cwd": "/workspace/tmp/a/", "stdinBase64": "NDI="}, True),
        ("exec_argv", {"argv": ["true"], "cwd": "/etc"}, False),
        ("exec_argv", {"argv": ["true"], "stdinBase64": "NDI"}, False),
        ("exec_argv", {"argv": ["a\0"]}, False),
        ("exec_argv", {"command": "true"}, False),
        ("artifact_read", {"path": ".hidden/.../é"}, True),
        ("artifact_read", {"path": "a/../b"}, False),
        ("artifact_read", {"path": "/a"}, False),
        ("artifact_write", {"path": "a"}, False),
        ("browser_action", {"steps": [{"type": "read_text"}, {"type": "pdf", "path": "a.pdf"}]}, True),
        ("browser_action", {"steps": [{"type": "goto", "url": "file:///"}]}, False),
        ("browser_action", {"steps": [{"type": "click"}]}, False),
        ("run_close", {}, True),
        ("named_by_the_operator", {"anything": 1}, True),
        ("two..dots", {}, False),
    ],
)
def test_the_dispatch_schema_knows_each_operations_arguments(op, args, valid):
    dispatch = {"schemaVersion": 1, "orgId": "a", "runId": "b", "opId": "c", "op": op, "args": args}
    try:
        accepted = bool(Dispatch.from_wire(dispatch))
    except InputError:
        accepted = False
    assert (validator("dispatch.json").is_valid(dispatch), accepted) == (valid, valid)
