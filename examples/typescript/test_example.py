"""The example on Node. `nox -s typescript` builds it, and then runs these."""

import contextlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from hw_probes.fixtures.cases import GONE
from hw_probes.fixtures.derive import edited, paths, signed
from hw_spec.dsse import SigningKey
from hw_spec.policy import Policy
from hw_spec.reasons import Reason
from hw_spec.text import inert
from hw_spec.verifier import violations

HERE = Path(__file__).parent
FIXTURES = HERE.parents[1] / "evidence-fixtures"
KEY = SigningKey()


def node(script, *arguments, **environment):
    argv = ["node", HERE / "dist" / script, *arguments]
    return subprocess.run(argv, capture_output=True, text=True, env=os.environ | environment)


def assert_all_end_as_expected(folder):
    count = len(list(folder.glob("*/expected.json"))) - len(list(folder.glob("*/calls.json")))
    done = node("fixtures.js", folder)
    assert (done.stdout, done.returncode) == (f"{count} of {count} cases ended as expected\n", 0), done.stderr


def test_it_gives_every_fixture_the_expected_violations():
    assert_all_end_as_expected(FIXTURES)


def test_a_fixture_that_ends_otherwise_fails_it(tmp_path):
    shutil.copy(FIXTURES / "accept-success/expected.json", shutil.copytree(FIXTURES / "uid-root", tmp_path / "case"))
    done = node("fixtures.js", tmp_path)
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "case: expected [], but found [host_uid_root hostUid]")


def variations(result):
    for path in paths(result):
        if not path.startswith(("receipt", "usage.")):
            yield from ({path: value} for value in (GONE, None, 0, False, ""))
    for reason in Reason:
        yield {"status": reason.status, "reason": reason.value, "message": "."}
    yield from ({"schemaVersion": version} for version in (1, 2, 3))
    yield from ({"amendmentHash": value} for value in (None, "sha256:" + "0" * 64))
    yield {
        "payload": {"\U0001f600": 1e21, "\ufb33": [0.1, -0.0, 1e-7], "10": "\u2028\x7f\x1f", "9": {}, "__proto__": 1}
    }


@pytest.mark.parametrize(
    "name",
    [
        "accept-proxy",
        "accept-denied",
        "accept-cleanup-retried",
        "accept-v2-amended",
        "accept-v2-denied",
        "accept-v2-folder",
    ],
)
def test_it_agrees_with_the_python_verifier_on_whatever_a_supervisor_might_sign(tmp_path, name):
    good, dispatch, policy = (
        json.loads((FIXTURES / name / f"{stem}.json").read_bytes()) for stem in ("result", "dispatch", "policy")
    )
    policy["trustedKeys"].append(KEY.public)
    for number, edits in enumerate(variations(good)):
        result = edited(good, edits)
        if not any(
            violation.code.startswith("field_") for violation in violations(result, dispatch, Policy.from_wire(policy))
        ):
            result = signed(result, dispatch["nonce"], KEY)
        found = sorted({f"{v.code} {v.field}" for v in violations(result, dispatch, Policy.from_wire(policy))})
        (case := tmp_path / f"{number}-{next(iter(edits))}").mkdir()
        files = {"result": result, "dispatch": dispatch, "policy": policy, "expected": {"violations": found}}
        for stem, value in files.items():
            (case / f"{stem}.json").write_text(json.dumps(value))
    assert_all_end_as_expected(tmp_path)


@pytest.fixture
def run_under(stack, tmp_path):
    def run(edits, *argv, token=stack.token):
        policy = {"policyVersion": 1, "mode": "development", "trustedKeys": [stack.connect().health().receipt_key]}
        policy["minSchemaVersion"] = 2
        (tmp_path / "policy.json").write_text(json.dumps(edited(policy, edits)), encoding="utf-8-sig")
        return node("run.js", tmp_path / "policy.json", *argv, SANDBOX_WORKER_URL=stack.url, SANDBOX_WORKER_TOKEN=token)

    return run


@pytest.mark.parametrize(
    ("argv", "status", "stdout"),
    [(["echo", "Grüße 😀"], "ok", "Grüße 😀\n"), (["false"], "error", ""), (["sh"], "denied", "")],
)
def test_it_dispatches_to_a_live_worker_and_verifies_the_answer(run_under, argv, status, stdout):
    done = run_under({}, *argv)
    printed = json.loads(done.stdout)
    assert (printed["status"], printed["stdout"], done.returncode) == (status, stdout, int(status != "ok"))


@pytest.mark.parametrize(
    ("edits", "said"),
    [
        ({"mode": GONE}, "mode_mismatch"),
        ({"trustedKeys": [KEY.public]}, "receipt_untrusted"),
        ({"pin": {}}, 'the policy is not valid: field_unknown "pin"'),
    ],
)
def test_it_prints_no_output_that_the_policy_does_not_accept(run_under, edits, said):
    done = run_under(edits, "echo", "42")
    assert (done.returncode, done.stdout) == (2, "")
    assert said in done.stderr


def test_it_reports_a_refusal(run_under):
    assert "the worker answered 401" in run_under({}, "true", token="wrong").stderr


def test_it_prints_neither_a_bad_token_nor_what_a_terminal_would_obey(run_under):
    done = run_under({}, "true", token="s3cret\nmore")
    assert (done.returncode, "s3cret" in done.stderr, "line break" in done.stderr) == (2, False, True)
    printed = run_under({}, "echo", "\x9b\u202e").stdout
    assert (inert(printed), json.loads(printed)["stdout"]) == (printed, "\x9b\u202e\n")


BOUNDED = """
const bounds = { answerMaxBytes: 1 << 20, deadlineMs: Number(process.argv[2]) };
require("./dist/client").dispatch(process.argv[1], "token", { policyVersion: 1 }, {}, bounds)
  .catch((error) => console.log(error.violations?.length, error.message));
"""


@pytest.mark.parametrize(
    ("status", "body", "ends", "said"),
    [
        (200, b" " * (2 << 20), False, "longer than 1048576 bytes"),
        (200, b" ", False, "aborted"),
        (500, "\x9b\u202e".encode() + b"x" * 100_000, False, "answered 500"),
        (200, b"\x1b[2J", True, "not JSON"),
        (200, '{"\x9b": 1,'.encode() + (FIXTURES / "accept-success/result.json").read_bytes()[1:], True, "\\u009b"),
        (200, b'{"outputs": [' + b"{}," * 40_000 + b"{}]}", True, "100 the evidence was rejected"),
    ],
    ids=["long", "stalled", "problem", "escape", "key", "bulk"],
)
def test_what_a_hostile_worker_can_make_it_hold_or_say_is_bounded(status, body, ends, said):
    class Hostile(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Content-Length", str(len(body) + (not ends)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body)
                self.rfile.read(not ends)

    with HTTPServer(("127.0.0.1", 0), Hostile) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        deadline_ms = "500" if said == "aborted" else "20000"
        argv = ["node", "-e", BOUNDED, f"http://127.0.0.1:{server.server_port}", deadline_ms]
        printed = subprocess.check_output(argv, cwd=HERE, text=True, timeout=30)
    assert said in printed
    assert (inert(printed), len(printed) < 3000) == (printed, True)
