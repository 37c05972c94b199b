"""Runs each scenario on both clients, and holds the rows that one hands over to those that the other stores."""

import contextlib
from datetime import datetime
from pathlib import Path

import pytest
from pydantic.alias_generators import to_snake

from hw_client import Ledger
from hw_client.ledger.rows import Row

from .clients import PythonClient, TypeScriptClient
from .relay import KEY
from .scenarios import SCENARIOS
from .steps import Scene, client

#: These differ from one run to the next. Only whether they are null is compared.
UNREPEATABLE = {
    *("runId", "opId", "dispatchHash", "callHash", "callNumber", "receipt", "sandboxProfileHash"),
    *("dispatchedAt", "sentAt", "settledAt", "finishedAt", "sequence", "durationMs"),
}
#: A transfer takes as many of these as its timing demands, and a running program prints when it likes.
UNEVEN_CALLS = {"read", "list", "export", "import", "input", "wait", "start", "signal", "output"}


def comparable(row):
    row = {name: value is None if name in UNREPEATABLE else value for name, value in row.items() if name != "id"}
    if row.get("op") in ("folder_import", "folder_export"):  # two tars of one folder may differ in length
        row["payloadMetadata"] = {part: sorted(shape or ()) for part, shape in row["payloadMetadata"].items()}
    if row["outcome"] == "cancelled":
        row["stdoutBytes"] = row["stderrBytes"] = None
    return row


def as_stored(row):
    columns = {to_snake(name): value for name, value in row.items()}
    columns |= {name: datetime.fromisoformat(columns[name]) for name in ("dispatched_at", "settled_at")}
    return Row(**{name: columns.get(name) for name in Row.__dataclass_fields__})


@pytest.mark.parametrize("name", SCENARIOS)
def test_both_clients_pass(name, stack, relay, node, policy, tmp_path):
    if "browser" in name and not Path("/usr/lib/chromium/chromium-headless-shell").exists():
        pytest.skip("needs chromium-headless-shell")
    keys = [*policy["trustedKeys"], KEY.public]
    settings = {"url": relay.url, "token": stack.token, "policy": policy | {"trustedKeys": keys}, "retrySeconds": 0}

    def play(language, make):
        (tmp_path / language).mkdir()
        relay.bodies.clear()
        with contextlib.chdir(tmp_path / language):
            scene = Scene(make(), relay, settings, stack.connect())
            for step in (client(), *SCENARIOS[name]):
                step(scene)
        assert not any(relay.scripts.values())
        return [row for row in scene.client.rows() if row.get("call") not in UNEVEN_CALLS]

    with Ledger(tmp_path / "ledger") as ledger, PythonClient(ledger) as python:
        stored = play("python", lambda: python)
    handed = play("typescript", lambda: TypeScriptClient(node))
    for ours, theirs in zip(handed, stored, strict=True):
        assert comparable(ours) == comparable(theirs)
    assert [fault for row in handed if "op" in row for fault in as_stored(row).faults(keys)] == []
