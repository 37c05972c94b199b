"""The program that parses the browser adapter's output, run as it is staged: with nothing but rfc8785 beside it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import rfc8785

import hw_helpers
from hw_helpers import browser_report
from hw_spec import text
from hw_spec.browser import StepOutcome
from hw_spec.hashing import canonical
from hw_spec.text import inert

OK = b'{"status": "ok", "value": 1}\n'


@pytest.fixture(scope="module")
def parse(tmp_path_factory):
    """Returns the first line, parsed, and the bytes after it."""
    folder = tmp_path_factory.mktemp("staged")
    for package in (hw_helpers, rfc8785):
        shutil.copytree(Path(package.__file__).parent, folder / package.__name__)
    (folder / "__main__.py").write_text("from hw_helpers.browser_report import main\n\nmain()\n")

    def run(printed, types=("goto", "evaluate", "pdf"), truncated=False, **more):
        request = json.dumps({"types": types, "truncated": truncated, **more})
        done = subprocess.run([sys.executable, "-I", "-S", "-B", folder, request], input=printed, capture_output=True)
        assert (done.returncode, done.stderr) == (0, b"")
        head, _, rest = done.stdout.partition(b"\n")
        assert len(head) < 8192
        return json.loads(head), rest

    return run


def line(**fields):
    return json.dumps(fields).encode() + b"\n"


def nested(depth):
    return b'{"status": "ok", "value": %b}' % (b"[" * depth + b"]" * depth)


def test_each_step_gets_its_value_in_canonical_form_and_further_lines_are_ignored(parse):
    value = {"\uff21": [1.5, 1e21, None], "\U0001f600": "€\0\n"}
    head, payload = parse(OK + line(status="ok", value=value) + b'\xef\xbb\xbf{"status": "ok"}\r\n' + b"junk\n")
    rows = [("goto", 1), ("evaluate", value), ("pdf", None)]
    assert head == {"failure": None}
    assert payload == canonical({"steps": [{"type": t, "status": "ok", "value": v, "error": None} for t, v in rows]})


@pytest.mark.parametrize(
    ("second", "truncated", "status", "said"),
    [
        (line(status="error", error="boom") + OK, False, "error", "boom"),
        (line(status="skipped") + OK, False, "skipped", ""),
        (b"", False, "error", "the browser stopped before this step ended; see stderr"),
        (OK.strip(), False, "error", "the browser stopped before this step ended; see stderr"),
        (OK.strip(), True, "error", "the steps' results passed stdioMaxBytes; read less, or raise that limit"),
    ],
)
def test_the_first_step_that_fails_is_the_ending_and_the_rest_are_skipped(parse, second, truncated, status, said):
    head, payload = parse(OK + second, truncated=truncated)
    steps = json.loads(payload)["steps"]
    assert head == {"failure": f"args.steps.1 (evaluate) failed: {said}"}
    assert [(step["status"], step["error"]) for step in steps] == [
        ("ok", None),
        (status, said or None),
        ("skipped", None),
    ]


MALFORMED = [
    *(b"", b"junk", b"null", b"[]", b'"ok"', b"{}", b"\xff", OK.strip() * 2, '{"status": "ok"}'.encode("utf-16")),
    *(b'{"status": %b}' % status for status in (b'"fine"', b"null", b'["ok"]', b'"error", "status": "ok"')),
    *(b'{"status": "ok", "%b": "pdf"}' % key for key in (b"type", b"self", b"\\ud800")),
    *(b'{"status": "ok", "value": %b}' % value for value in (b"NaN", b"-Infinity", b"1e999", b"%d" % 2**53)),
    *(b'{"status": "ok", "value": %b}' % value for value in (b"9" * 5000, b'"\\ud800"', b'{"\\ud800": 1}')),
    b'{"status": "ok", "value": {"a": 1, "a": 2}}',
    *(b'{"status": "ok", "error": %b}' % error for error in (b"1", b"[]", b'"\\ud800"', b'"%b"' % (b"x" * 2001))),
    *map(nested, (65, 600, 100_000)),
]


@pytest.mark.parametrize("hostile", MALFORMED, ids=range(len(MALFORMED)))
def test_a_malformed_line_fails_its_step_and_nothing_of_it_is_kept(parse, hostile):
    head, payload = parse(OK + hostile + b"\n" + OK)
    said = "the browser's answer was malformed, so what it did afterwards is unknown"
    first, second, third = json.loads(payload)["steps"]
    assert head == {"failure": f"args.steps.1 (evaluate) failed: {said}"}
    assert second == {"type": "evaluate", "status": "error", "value": None, "error": said}
    assert (first["status"], third["status"]) == ("ok", "skipped")


def test_what_is_just_within_the_limits_is_kept_and_fits_the_specs_model(parse):
    error = "\U0001f600" * 2000
    head, payload = parse(nested(64) + b"\n" + line(status="ok", value=2**53 - 1) + line(status="error", error=error))
    steps = [
        StepOutcome.from_wire({k: v for k, v in row.items() if k != "type"}) for row in json.loads(payload)["steps"]
    ]
    assert [step.status for step in steps] == ["ok", "ok", "error"]
    assert head == {"failure": f"args.steps.2 (pdf) failed: {error}"}


def test_the_message_escapes_what_the_spec_escapes(parse):
    error = "".join(map(chr, [*range(0x100), *range(0x2000, 0x2100)]))
    head, payload = parse(line(status="error", error=error))
    assert head["failure"] == f"args.steps.0 (goto) failed: {inert(error)}"
    assert json.loads(payload)["steps"][0]["error"] == error
    assert browser_report._CONTROL.pattern == text._ACTIVE.pattern


def test_a_message_of_too_many_escapes_is_cut_and_the_payload_is_not(parse):
    head, payload = parse(line(status="error", error="\u202e" * 2000))
    assert head["failure"].startswith("args.steps.0 (goto) failed: \\u202e\\u202e")
    assert head["failure"].endswith("...")
    assert json.loads(payload)["steps"][0]["error"] == "\u202e" * 2000


def test_a_client_that_reads_the_wire_form_arrives_at_the_canonical_one(parse):
    head, rest = parse(line(status="ok", value=[2.0**60, "\n"]), types=["evaluate"], wireForm=True)
    sealed, wire = rest[: head["canonicalBytes"]], rest[head["canonicalBytes"] :]
    assert canonical(json.loads(wire)) == sealed
    assert b"\n" not in wire
    with pytest.raises(ValueError, match="safe integer"):
        canonical(json.loads(sealed))
