"""What the released build stored opens whole. These tests need no git history."""

import base64
import hashlib
import json
import lzma
import os
import re
import shutil
import sqlite3
import tarfile
import time
from contextlib import closing

import pytest

from baseline import ROOT, SAMPLES, service, stored_root
from baseline.builds import TODAY
from baseline.write_state import LOOK
from hw_client import Client
from hw_reports.statement import Statement
from hw_spec import adr, cosign
from hw_spec.config import Config
from hw_spec.manifest import Manifest
from hw_spec.policy import Policy
from hw_spec.verifier import verify

RECORDED = json.loads((SAMPLES / "root.json").read_text())
SETTINGS = json.loads((SAMPLES / "settings.json").read_text())
MANIFEST = SAMPLES / "manifest-development.toml"
ADR_022 = "sha256:a3aa125ade6419a55b19a6c0dae478c588323d0af83120aa6884000b64c3ded3"


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


@pytest.fixture
def root(open_folder):
    stored_root.unpack(open_folder / "root")
    return open_folder / "root"


def test_the_files_of_a_released_root_are_whole_under_a_released_manifest(root, own_stack):
    manifest = shutil.copy(MANIFEST, root.parent)
    client = own_stack(root=root, manifest=manifest).connect()
    for run_id, recorded in RECORDED["runs"].items():
        run = client.run("acme", run_id, recorded["specialistId"])
        run.store_id = recorded["storeId"]
        seen = run.exec(["python3", "-c", LOOK])
        assert (seen.stdout, seen.input_hash) == (recorded["programSees"], recorded["inputHash"])
        assert (
            " ".join(f"{file.path}:{file.size_bytes}:{file.sha256[7:15]}" for file in run.list()) == recorded["listed"]
        )
        for file in run.list()[:8]:
            assert digest(run.read(file.path)) == file.sha256
        run.write("new", "x")
        assert run.dispatch("run_close", {}).payload == {"fileCount": recorded["listed"].count(":") // 2 + 1}
    assert seen.operation_manifest_hash == digest(MANIFEST.read_bytes())
    assert (root.parent / MANIFEST.name).read_bytes() == MANIFEST.read_bytes()


def test_a_resend_gets_the_same_bytes_and_nothing_runs_again(root, own_stack):
    stack = own_stack(root=root)
    stack.connect()
    for name, kept in RECORDED["kept"].items():
        assert service.send(stack.url, stack.token, kept["dispatch"]) == kept["result"], name
    download = RECORDED["kept"]["download"]["dispatch"].encode()
    assert service.request(stack.url, "POST", "/v1/sandbox/ops/download", download, stack.token) == (200, b"a\r\nb\n")
    answers = {
        name: service.send(stack.url, stack.token, each["dispatch"]) for name, each in RECORDED["notKept"].items()
    }
    reasons = {name: each["reason"] for name, each in RECORDED["notKept"].items()}
    assert {name: json.loads(answer)["reason"] for name, answer in answers.items()} == reasons
    assert {"cancelled", "result_expired", "run_store_lost", "interrupted"} <= set(reasons.values())


def test_a_released_store_expires_when_it_would_have(root, own_stack):
    for run_id, hours in (("small", 25), ("large", 23)):
        for path in (folder := root / "stores/acme" / run_id, *folder.rglob("*")):
            os.utime(path, (time.time() - hours * 3600,) * 2)
    client, reasons = own_stack(root=root).connect(), {}
    for run_id, recorded in RECORDED["runs"].items():
        run = client.run("acme", run_id, recorded["specialistId"])
        reasons[run_id] = run.exec(["true"], store_id=recorded["storeId"]).reason
    assert reasons == {"small": "run_store_lost", "large": None}


@pytest.mark.parametrize("name", RECORDED["kept"])
def test_a_released_result_verifies_and_keeps_its_form(name):
    dispatch, result = (json.loads(RECORDED["kept"][name][key]) for key in ("dispatch", "result"))
    assert verify(result, dispatch, Policy.load(SAMPLES / "policy.toml")).to_wire() == result


def test_a_released_ledger_is_listed_verified_and_written_to(tmp_path, todays_worker, missing_from):
    ledger = shutil.copyfile(SAMPLES / "ledger.sqlite3", tmp_path / "ledger")
    recorded = [json.loads(line) for line in (SAMPLES / "ledger-rows.jsonl").read_text().splitlines()]
    assert {row["outcome"] for row in recorded} == {"pending", "succeeded", "blocked", "failed", "cancelled"}
    with Client(todays_worker.url, todays_worker.token, todays_worker.policy, ledger=ledger) as client:
        client.run("later").exec(["true"])
    listed = TODAY.output("hw-sandbox", "ledger", "list", "--json", "--limit", 0, "--ledger", ledger)
    added, *rows = (row | {"receipt": bool(row["receipt"])} for row in map(json.loads, listed.splitlines()))
    assert (missing_from(rows, recorded), added["outcome"]) == ([], "succeeded")
    keys = [*Policy.load(SAMPLES / "policy.toml").trusted_keys, *client.policy.trusted_keys]
    (tmp_path / "policy.json").write_text(json.dumps({"policyVersion": 1, "trustedKeys": keys}))
    verified = TODAY.output("hw-sandbox", "ledger", "verify", "--ledger", ledger, "--policy", tmp_path / "policy.json")
    signed = sum(row["receipt"] for row in recorded) + 1
    assert verified.startswith(f"{signed} verified ({signed} in development mode), 0 failed, 3 without a result")


@pytest.mark.parametrize("name", SETTINGS)
def test_a_released_manifest_configuration_or_policy_means_the_same(name, missing_from):
    path = SAMPLES / name
    if name.startswith("manifest"):
        loaded = Manifest.from_toml(path.read_bytes())
        assert not loaded.needs_amendment
    else:
        loaded = (Config if name.startswith("config") else Policy).load(path)
    assert missing_from(loaded.to_wire(), SETTINGS[name]) == []


def test_a_released_cosign_file_counts_for_its_test_adr_alone(open_folder):
    adr_file, *trusted = (open_folder / name for name in ("adr.md", "adr.cosign", "allowed_signers"))
    for path in (adr_file, *trusted):
        shutil.copyfile(SAMPLES / "cosign" / path.name, path).chmod(0o644)
    status = cosign.check(cosign.Papers.read(cosign.Places(adr_file, *trusted)))
    assert (status.cause, list(status.signers)) == (None, ["signer-a", "signer-b", "signer-c"])
    assert not cosign.check(cosign.Papers.read(cosign.Places(adr.SHIPPED, *trusted))).cosigned


def test_a_released_report_opens_with_every_record(tmp_path, missing_from):
    report = tmp_path / "report.dsse.json"
    report.write_bytes(lzma.decompress((SAMPLES / "report.dsse.json.xz").read_bytes()))
    signed = json.loads(base64.b64decode(json.loads(report.read_bytes())["payload"]))
    options = ("--trusted-key", SAMPLES / "report-key.txt", "--json", "--page", tmp_path / "page.html")
    checked = TODAY.run("hw-cutover", "check", report, *options)
    assert checked.returncode == 1, checked.stderr
    # Its age, and what later releases require, may add blockers.
    assert set(signed["predicate"]["blockers"]) <= set(json.loads(checked.stdout)["blockers"])
    assert re.search(r"there is no record of [^\"]*beside-large-run", checked.stdout)
    assert "runtime_not_probed" in json.loads(checked.stdout)["blockers"]
    assert "host-file-read" in (tmp_path / "page.html").read_text()
    opened = Statement.open(report, (SAMPLES / "report-key.txt").read_text().split())
    assert missing_from(opened.to_wire(), signed) == []


def test_adr_022_is_frozen():
    """Its hash is in every released client's default policy, and in every cosign. Changes go into the amendment."""
    written = (ROOT / "docs/decisions/022-sandbox-substrate.md").read_bytes()
    assert digest(written) == Policy(policy_version=1).adr_hash == SETTINGS["policy.toml"]["adrHash"] == ADR_022


def test_the_samples_are_small_and_hold_no_private_key_or_local_path(tmp_path):
    contents = [path.read_bytes() for path in SAMPLES.rglob("*") if path.is_file()]
    assert sum(map(len, contents)) < 750_000
    with tarfile.open(stored_root.ARCHIVE) as archive:
        contents += [archive.extractfile(member).read() for member in archive if member.isfile()]
    contents.append(lzma.decompress((SAMPLES / "report.dsse.json.xz").read_bytes()))
    with closing(sqlite3.connect(shutil.copyfile(SAMPLES / "ledger.sqlite3", tmp_path / "ledger"))) as ledger:
        contents.append("\n".join(ledger.iterdump()).encode())
    for content in contents:  # it grows by the payload of each envelope
        contents += map(base64.b64decode, re.findall(rb'"payload\\?": ?\\?"([A-Za-z0-9+/=]+)', content))
        local = rb"PRIVATE KEY|\.cache/released|\.venv|/tmp/hw-|/home/\w|/root/\w"
        assert re.findall(local, content) == []
