import hashlib
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_spec.dispatch import Dispatch
from hw_spec.errors import InputError
from hw_spec.limits import LimitOverrides
from hw_spec.names import check_relative_path
from hw_spec.text import inert

GOOD = {"schemaVersion": 1, "orgId": "acme", "runId": "r", "opId": "o", "op": "exec_argv", "args": {"argv": ["true"]}}

BAD = [
    ({"extra": 1}, "extra", "unknown field"),
    ({"runtmie": "x"}, "runtmie", "did you mean 'runtime'"),
    ({"specialist_id": "s"}, "specialist_id", "write 'specialistId'"),
    ({"limits": {"timeout_ms": 50}}, "limits.timeout_ms", "write 'timeoutMs'"),
    ({"args": {"argv": ["x"], "stdin_base64": ""}}, "args.stdin_base64", "write 'stdinBase64'"),
    ({"limits": {"outputMaxBytes": 9}}, "limits.outputMaxBytes", "stdioMaxBytes"),
    ({"maxOutputBytes": 9}, "maxOutputBytes", "workspaceOutputMaxBytes"),
    ({"limits": {"ioMax": {"major": 8}}}, "limits.ioMax.major", "picks the disk"),
    ({"args": {"command": "ls | wc"}}, "args.command", "no raw shell"),
    ({"args": {"argv": ["x"], "env": {}}}, "args.env", "no environment"),
    ({"schemaVersion": True}, "schemaVersion", "integer"),
    ({"schemaVersion": 3}, "schemaVersion", "2"),
    ({"limits": {"timeoutMs": "1000"}}, "limits.timeoutMs", "integer"),
    ({"limits": {"timeoutMs": 1000.0}}, "limits.timeoutMs", "integer"),
    ({"limits": []}, "limits", "object"),
    ({"network": "host"}, "network", "'off'"),
    ({"args": {"argv": []}}, "args.argv", "at least 1"),
    ({"args": {"argv": "ls -l"}}, "args.argv", "list"),
    ({"args": {"argv": ["a\0b"]}}, "args.argv.0", "NUL"),
    ({"args": {"argv": ["\ud800"]}}, "args.argv.0", "unicode"),
    ({"args": {"argv": ["x", "y" * 200_000]}}, "args.argv", "stdin"),
    ({"args": {"argv": ["x"], "stdinBase64": "a b"}}, "args.stdinBase64", "base64"),
    ({"args": {"argv": ["x"], "cwd": "/etc"}}, "args.cwd", "/workspace/input"),
    ({"args": {"argv": ["x"], "cwd": "/workspace/tmp/../.."}}, "args.cwd", "'..'"),
    ({"op": "artifact_read", "args": {"path": "../x"}}, "args.path", "relative path"),
    ({"op": "artifact_read", "args": {"path": "x", "offset": -1}}, "args.offset", "0"),
    ({"op": "browser_action", "args": {"steps": [{"type": "clik"}]}}, "args.steps.0.type", "did you mean 'click'"),
    ({"op": "browser_action", "args": {"steps": [{"type": "goto", "url": "file:///"}]}}, "args.steps.0.url", "http"),
    ({"op": "browser_action", "args": {"steps": [{"type": "pdf", "path": "../x"}]}}, "args.steps.0.path", "relative"),
    ({"op": "custom", "args": {"n": 2**53}}, "args", "RFC 8785"),
    *(({"runId": bad}, "runId", "letters") for bad in ("", ".", "..", "a/b", "/", "-x", "a\n", "é", "a\0", "x" * 129)),
]


@pytest.mark.parametrize(("change", "field", "advice"), BAD, ids=[f"{i}-{case[1]}" for i, case in enumerate(BAD)])
def test_a_bad_dispatch_names_the_field_and_the_fix(change, field, advice):
    with pytest.raises(InputError) as caught:
        Dispatch.with_hash(json.dumps(GOOD | change).encode())
    assert caught.value.faults[0].field == field
    assert advice in caught.value.faults[0].message


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        (b'{"opId": "a", "opId": "b"}', "opId: this key appears twice"),
        (b'{"args": {"argv": [], "argv": []}}', "argv: this key appears twice"),
        (b'{"a": NaN}', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"9" * 100_000, "not valid JSON"),
        (b"\xff", "not UTF-8"),
        (b"[]", "should be an object"),
        (b"", "not valid JSON"),
    ],
    ids=range(8),
)
def test_json_that_parsers_disagree_on_is_refused(body, advice):
    with pytest.raises(InputError, match=advice):
        Dispatch.from_json(body)


def test_a_dispatch_of_countless_small_values_is_refused_but_commas_in_a_string_are_not_values():
    with pytest.raises(InputError, match="more than 20000 strings, commas and brackets"):
        Dispatch.with_hash(json.dumps(GOOD | {"op": "custom", "args": {"a": [0.5] * 30_000}}).encode())
    argv = ["x", ',"[\\' * 20_000, *["y"] * 4094]
    assert Dispatch.with_hash(json.dumps(GOOD | {"args": {"argv": argv}}).encode())[0].args["argv"] == argv


def test_snake_case_inside_converts_to_camel_case_outside_and_back():
    built = Dispatch(
        schema_version=1,
        org_id="acme",
        run_id="r",
        op_id="o",
        op="exec_argv",
        args={"argv": ["true"]},
        limits=LimitOverrides(workspace_output_max_bytes=4096),
    )
    assert json.loads(built.as_sent()) == GOOD | {"limits": {"workspaceOutputMaxBytes": 4096}}
    assert Dispatch.from_json(built.as_sent()) == built


@pytest.mark.parametrize("name", [f.alias for f in LimitOverrides.model_fields.values()])
def test_every_limit_has_a_minimum_and_a_maximum(name):
    rates = {"rbps": 1 << 20, "wbps": 1 << 20, "riops": 100, "wiops": 100}
    extremes = {
        "cpuMax": ["max 100000", "0 100000", "1000 1000000", "9999999999 1000", "1000 999", "50000"],
        "ioMax": [rates | {rate: value} for rate in rates for value in (0, 2**52)],
    }
    for value in extremes.get(name, (-1, 0, 2**52)):
        with pytest.raises(InputError, match=name):
            LimitOverrides.from_wire({name: value})


def test_the_dispatch_hash_is_of_the_canonical_form_before_defaults():
    canonical = b'{"args":{"argv":["true"]},"op":"exec_argv","opId":"o","orgId":"acme","runId":"r","schemaVersion":1}'
    assert (
        Dispatch.with_hash(json.dumps(GOOD, indent=3).encode())[1] == f"sha256:{hashlib.sha256(canonical).hexdigest()}"
    )


@given(st.lists(st.sampled_from(["a", ".", "..", "/", "\0", "é", "\n", " "]), max_size=8).map("".join))
def test_an_accepted_path_has_one_spelling_and_stays_below_its_folder(path):
    try:
        check_relative_path(path)
    except ValueError:
        return
    assert os.path.normpath(os.path.join("/top", path)) == f"/top/{path}"


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_inert_text_holds_nothing_that_a_terminal_obeys(text):
    assert not set(inert(f"\x1b[2J\r\x9b\u202e{text}")) & set("\x1b\r\x9b\x07\x08\u202e")
