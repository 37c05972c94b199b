"""Made-up evidence for a GO, which each test then spoils. The lab shows that real evidence gets one."""

import sys
from datetime import UTC, datetime

import pytest

from hw_probes.contracts import CONTRACTS, SHORT_LIST
from hw_probes.workloads import WORKLOADS
from hw_reports import cli
from hw_reports.evidence import Evidence
from hw_reports.required import required
from hw_reports.statement import Statement
from hw_spec.adr import shipped_adr_hash, shipped_amendment_hash
from hw_spec.dsse import SigningKey
from hw_spec.hashing import digest


def hashed(word):
    return digest(word.encode())


def origin(now):
    host = {"id": hashed("host"), "name": "worker-1", "kernel": "6.1.0", "machine": "x86_64", "lab": False}
    hashes = {"build": hashed("build"), "manifestHash": hashed("manifest"), "overlayHash": hashed("overlay")}
    return hashes | {"host": host, "at": now}


def hashes():
    return {
        "supervisorBuildId": hashed("supervisor"),
        "operationManifestHash": hashed("manifest"),
        "manifestOverlayHash": hashed("overlay"),
        "seccompProfileHash": hashed("seccomp"),
        "bwrapHash": hashed("bwrap"),
    }


def battery(target, outcome):
    def result():
        return hashes() | {"mode": "qualification", "capabilityShellHash": hashed("shell")}

    texts = {"expected": "answer EPERM", "observed": "answer EPERM", "control": "answer OK"}
    probes = [
        {"id": c.id, "threat": c.threat, "wall": c.wall, "outcome": outcome, "evidence": result(), **texts}
        for c in CONTRACTS
    ]
    workloads = [{"id": name, "outcome": "passed", "observed": "ok", "evidence": result()} for name in WORKLOADS]
    record = {"batteryVersion": 1, "target": target, "limits": [], "poolHits": None}
    return record | {"probes": probes, "workloads": workloads}


def inside(runtime, image):
    record = battery("supervisor", "contained") | {"runtime": runtime, "runtimeHash": image, "workloads": []}
    record["probes"] = [probe for name in SHORT_LIST for probe in record["probes"] if probe["id"] == name]
    for probe in record["probes"]:
        probe["evidence"]["runtimeHash"] = image
    return record


@pytest.fixture
def origins():
    """Gives the origin of each record in the evidence."""

    def find(evidence):
        *trials, runtimes = evidence["trials"].values()
        return [record["origin"] for record in (evidence, *trials, *runtimes.values())]

    return find


@pytest.fixture
def evidence():
    """In wire form."""
    now = datetime.now(UTC).isoformat()
    check = {"modes": ["qualification", "production"], "requirement": "it is there", "problem": None, "fix": None}
    fixtures = [
        {"name": "good", "expected": [], "observed": []},
        {"name": "bad", "expected": ["unsigned"], "observed": ["unsigned"]},
    ]
    ready = {"ready": True, "mode": "qualification", "cutover": "GO"}
    images = {"slim": hashed("image"), "toolbox": None}
    return {
        "origin": origin(now),
        "wheel": {"name": "humanwork_sandbox.whl", "hash": hashed("wheel")},
        "doctor": {
            **ready,
            "doctorVersion": 1,
            "blockers": [],
            "modes": {},
            "checks": [check | {"name": name, "ok": True} for name in required().primitives],
            "hashes": hashes() | {"nativePrograms": {"capability-shell": hashed("shell")}},
            "runtimes": images,
        },
        "running": {
            "health": ready | {"blockers": []},
            "foreign": None,
            "supervisorBuildId": hashed("supervisor"),
            "operationManifestHash": hashed("manifest"),
        },
        "cosign": {"adrHash": shipped_adr_hash(), "signers": {"signer-a": "1", "signer-b": "2"}, "problems": []},
        "trials": {
            "battery": {"origin": origin(now), "record": battery("supervisor", "contained")},
            "control": {"origin": origin(now), "record": battery("wide-open", "escaped")},
            "fixtures": {"origin": origin(now), "record": fixtures},
            "runtimes": {name: {"origin": origin(now), "record": inside(name, images[name])} for name in images},
        },
        "signedWithOneOffKey": False,
    }


@pytest.fixture
def key():
    return SigningKey()


@pytest.fixture
def signed(key, tmp_path):
    """Writes a report on the evidence, and returns its path."""

    def sign(evidence):
        path = tmp_path / "report.dsse.json"
        path.write_bytes(Statement.of(Evidence.from_wire(evidence), key.public).sign(key))
        return path

    return sign


@pytest.fixture
def amendment(evidence):
    """The record of a whole cosign of the shipped amendment."""
    return evidence["cosign"] | {"adrHash": shipped_amendment_hash()}


@pytest.fixture
def hw_cutover(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, which saves a second each time. Gives its exit status and all it printed."""
    app = cli.app
    for default in ("DEFAULT_CONFIG", "DEFAULT_KEY"):
        monkeypatch.setattr(cli, default, tmp_path / "absent")

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hw-cutover", *map(str, arguments)])
        monkeypatch.setattr(cli, "app", lambda **options: app(sys.argv[1:], **options))
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, "".join(capsys.readouterr())

    return call
