"""schemathesis holds a real worker to the OpenAPI document that it serves."""

import json
import re
import secrets
import urllib.request

import pytest
from hypothesis import HealthCheck, Phase, given, settings

from hw_client.call_socket import CallSocket
from hw_client.stack import DevelopmentStack
from hw_spec import schemas
from hw_spec.dispatch import encode_base64
from hw_spec.hashing import digest
from hw_spec.policy import Policy
from hw_spec.service import (
    CALL_SOCKET_ROUTE,
    CALLS_ROUTE,
    CANCEL_CALL_ROUTE,
    DISPATCH_HEADER,
    DOWNLOAD_ROUTE,
    EVENT_STREAM,
    OPENAPI_ROUTE,
    OPS_ROUTE,
    RUN_HEADER,
    SCHEMAS_ROUTE,
    UPLOAD_ROUTE,
)
from hw_spec.verifier import verify
from hw_supervisor import manifests

pytestmark = pytest.mark.xdist_group("openapi")

DOCUMENT = json.loads((schemas.FOLDER / "openapi.json").read_text())
ROUTES = [(path, method) for path, methods in DOCUMENT["paths"].items() for method in methods]
#: The fields with a rule that JSON Schema cannot state. Anything else that the schema allows must be taken.
BEYOND_THE_SCHEMA = {"args.argv", "args.cwd", "limits.cpuMax", "Upgrade"}
#: Nothing generated names a file to download or an open session, or opens a WebSocket. Other tests do.
WITHOUT_SUCCESS = {DOWNLOAD_ROUTE: 409, CALLS_ROUTE: 409, CANCEL_CALL_ROUTE: 409, CALL_SOCKET_ROUTE: 400}


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """A stack whose manifest has no network and no browser, whatever a generated dispatch asks for."""
    text = manifests.shipped("development").decode().replace('"off", "proxy-only"', '"off"')
    text = re.sub(r"\[operations.browser_action\].*?\n\n", "", text, flags=re.DOTALL)
    text, count = re.subn(r"maxIdleMs = \S+", "maxIdleMs = 100", text)  # nobody closes a generated session
    assert ('"proxy-only"' in text, count) == (False, 1)
    manifest = tmp_path_factory.mktemp("openapi") / "manifest.toml"
    manifest.write_text(text)
    with DevelopmentStack(settings={"manifest": str(manifest)}) as stack:
        key = stack.connect().health().receipt_key
        demands = {"mode": "development", "trusted_keys": [key], "networks": ["off"], "allow_sessions": True}
        yield stack, Policy(policy_version=1, **demands)


def dispatch(op, **args):
    return {"schemaVersion": 1, "orgId": "a", "runId": "b", "opId": secrets.token_hex(8), "op": op, "args": args}


def upload_header(content):
    sent = dispatch("artifact_upload", path="file", sizeBytes=len(content), sha256=digest(content))
    return {DISPATCH_HEADER: encode_base64(json.dumps(sent).encode())}


def make_consistent(case):
    """What the document says in words: the headers fit the body, and integers are written without a fraction."""
    case.headers.pop(RUN_HEADER, None)
    if case.path == UPLOAD_ROUTE:
        case.body = getattr(case.body, "data", b"")
        case.headers.update(upload_header(case.body))
    elif isinstance(case.body, dict):
        case.body = json.loads(json.dumps(case.body), parse_float=lambda text: int(float(text)))


def test_the_worker_serves_each_file_as_it_is(offline):
    for path in schemas.FOLDER.iterdir():
        route = OPENAPI_ROUTE if path.name == "openapi.json" else SCHEMAS_ROUTE + path.name
        with urllib.request.urlopen(offline[0].url + route) as answer:
            assert answer.read() == path.read_bytes()


def test_the_document_is_valid_openapi():
    pytest.importorskip("schemathesis").openapi.from_dict(DOCUMENT).validate()


@pytest.mark.parametrize(
    ("path", "method", "mode"),
    [(*route, "positive") for route in ROUTES] + [(*route, "negative") for route in ROUTES if route[1] == "post"],
)
def test_every_answer_is_one_that_the_document_describes(offline, path, method, mode):
    schemathesis = pytest.importorskip("schemathesis")
    stack, policy = offline
    operation = schemathesis.openapi.from_dict(DOCUMENT)[path][method]
    schemathesis.checks.load_all_checks()
    answered = []

    @settings(max_examples=80 if path == OPS_ROUTE else 10, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(operation.as_strategy(schemathesis.GenerationMode(mode)))
    def ask(case):
        if mode == "positive":
            make_consistent(case)
        if isinstance(case.body, dict) and case.body.get("network") == "proxy-only":
            case.body["network"] = "off"
        response = case.call_and_validate(
            stack.url,
            headers={"Authorization": f"Bearer {stack.token}"},
            excluded_checks=[schemathesis.checks.positive_data_acceptance],
            allow_redirects=False,
            timeout=60,
        )
        answered.append(response.status_code)
        if mode == "positive" and response.status_code == 400 and "has no RFC 8785 form" not in response.text:
            assert {error["field"] for error in response.json()["errors"]} <= BEYOND_THE_SCHEMA, response.text
        if path == OPS_ROUTE and response.status_code == 200:
            assert verify(response.json(), case.body, policy).reason != "internal_error"

    ask()
    assert (400 if mode == "negative" else WITHOUT_SUCCESS.get(path, 200)) in answered


def test_a_download_and_live_output_are_as_described(offline):
    api, stack = pytest.importorskip("schemathesis").openapi.from_dict(DOCUMENT), offline[0]

    def post(path, body, **headers):
        case = api[path]["post"].Case(body=body, headers=headers)
        return case.call_and_validate(stack.url, headers={"Authorization": f"Bearer {stack.token}"})

    post(UPLOAD_ROUTE, b"42", **upload_header(b"42"))
    post(OPS_ROUTE, download := dispatch("artifact_download", path="file"))
    assert post(DOWNLOAD_ROUTE, download).content == b"42"
    assert "event: result" in post(OPS_ROUTE, dispatch("exec_argv", argv=["echo"]), Accept=EVENT_STREAM).text


def test_the_answer_to_a_call_is_as_described(stack, monkeypatch):
    api = pytest.importorskip("schemathesis").openapi.from_dict(DOCUMENT)
    sent, ask = [], CallSocket.ask
    monkeypatch.setattr(CallSocket, "ask", lambda self, call, seconds: sent.append(call) or ask(self, call, seconds))
    with stack.connect().run("described").session() as session:
        receipt = session.python("6 * 7").receipt.to_wire()
        for path in (CALLS_ROUTE, CANCEL_CALL_ROUTE):
            case = api[path]["post"].Case(body=json.loads(sent[-1]))
            answer = case.call_and_validate(stack.url, headers={"Authorization": f"Bearer {stack.token}"})
            assert answer.json()["receipt"] == receipt
