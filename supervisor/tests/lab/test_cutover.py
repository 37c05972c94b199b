"""From a qualified host to GO and back, on the shipped units, with the records of the run that qualified them.

Only the test build can reach GO here. The tests themselves run the real one.
"""

import json
import os
import shutil
import subprocess
from datetime import UTC, datetime
from pathlib import Path

import pytest

from hw_probes import trial_adr
from hw_reports.statement import Statement
from hw_reports.summary import Summary
from hw_spec.hashing import digest
from hw_spec.policy import Policy
from hw_spec.verifier import violations

pytestmark = [pytest.mark.lab, pytest.mark.alone]

ETC = Path("/etc/humanwork-sandbox")
OUT = Path("/var/lib/humanwork-cutover")
QUALIFIED = Path("/lab/results/cutover")
TEST_BUILD = Path("/opt/humanwork-sandbox/test-build")
DROP_IN = Path("/run/systemd/system/hw-supervisor.service.d/test-build.conf")
PENDING = ["adr_cosign_pending"]


@pytest.fixture(scope="module")
def report_key():
    return (QUALIFIED / "trusted-key").read_text().strip()


@pytest.fixture
def production():
    """The test build in production mode. Its ADR is a copy of the one that it ships, so that a test can edit it."""
    qualification = (ETC / "config.toml").read_text()
    (copy := ETC / "adr.md").write_text(trial_adr.TEXT)
    try:
        DROP_IN.parent.mkdir(exist_ok=True)
        DROP_IN.write_text(f"[Service]\nExecStart=\nExecStart={TEST_BUILD}/bin/hw-supervisor serve\n")
        subprocess.run(["systemctl", "daemon-reload"], check=True)
        (ETC / "config.toml").write_text(qualification.replace("[supervisor]\n", f'[supervisor]\nadr = "{copy}"\n'))
        subprocess.run(["sh", "-e", "/lab/steps/go-to-production.sh"], check=True)
        yield copy
    finally:
        DROP_IN.unlink()
        subprocess.run(["systemctl", "daemon-reload"], check=True)
        (ETC / "config.toml").write_text(qualification)
        for name in ("adr.md", "adr-022.cosign", "allowed_signers"):
            (ETC / name).unlink(missing_ok=True)
        subprocess.run(["systemctl", "restart", "hw-supervisor"], check=True)


def test_the_build_qualifies_and_only_the_cosign_and_a_real_host_are_missing(report_key):
    statement = Statement.open(QUALIFIED / "report.dsse.json", [report_key])
    predicate = statement.predicate
    assert (predicate.verdict, predicate.blockers) == ("NO_GO", ["lab_run", *PENDING])
    assert predicate.evidence.doctor.blockers == predicate.evidence.running.health.blockers == PENDING
    assert predicate.evidence.trials.battery.record.pool_hits > 0
    assert "lab run" in predicate.scope
    assert "qualifies no other host" in predicate.scope
    subjects = {subject.name: f"sha256:{subject.digest['sha256']}" for subject in statement.subject}
    (wheel,) = Path("/lab/wheels").glob("humanwork_sandbox-*.whl")
    assert subjects[wheel.name] == digest(wheel.read_bytes())
    assert subjects["manifest.toml"] == digest((ETC / "manifest.toml").read_bytes())
    overlay = Path("/opt/humanwork-battery/overlay.toml").read_bytes().replace(b"-battery/", b"-qualification/")
    assert predicate.evidence.trials.battery.origin.overlay_hash == digest(overlay)


def test_the_cosign_opens_production_and_one_byte_closes_it(production, report_key, command, eventually, tmp_path):
    def call(route, body=None):
        token = f"Authorization: Bearer {os.environ['SANDBOX_WORKER_TOKEN']}"
        options = ["--header", token, "--json", json.dumps(body)] if body else []
        return json.loads(subprocess.check_output(["curl", "-sS", *options, os.environ["SANDBOX_WORKER_URL"] + route]))

    def operate(op_id):
        dispatch = {"schemaVersion": 1, "orgId": "lab", "runId": "cutover", "opId": op_id, "op": "exec_argv"}
        dispatch |= {"args": {"argv": ["python3", "-c", "print('ran')"]}, "nonce": os.urandom(16).hex()}
        return call("/v1/sandbox/ops", dispatch), dispatch

    def is_closed(op_id, blockers):
        health, (result, _) = call("/health"), operate(op_id)
        assert (health["mode"], health["ready"], health["cutover"]) == ("production", False, "NO_GO")
        assert (result["status"], result["reason"], result["stdout"]) == ("denied", "host_not_ready", "")
        assert health["blockers"] == blockers
        return result["message"]

    def cutover(*arguments):
        done = command(TEST_BUILD / "bin/hw-cutover", *arguments, "--json")
        assert done.stdout, done.stderr.decode()
        return done.returncode, json.loads(done.stdout)

    assert "adr-022.cosign is absent" in is_closed("before", PENDING)

    trial = trial_adr.cosigned(tmp_path)
    shutil.copyfile(trial["cosign_file"], ETC / "adr-022.cosign")
    shutil.copyfile(trial["allowed_signers"], ETC / "allowed_signers")
    eventually(lambda: call("/health")["cutover"] == "GO")
    status, report = cutover("report", "--out", OUT)
    assert (status, report["verdict"], report["details"]) == (0, "GO", [])
    outcomes = {name: (each["pinned"], each["outcome"]) for name, each in report["runtimes"].items()}
    assert outcomes == {name: (name == "python", "contained") for name in ("browser", "python", "toolbox")}
    (wheel,) = Path("/lab").glob("humanwork_sandbox-*-0test-*.whl")
    demands = ["--host", "lab", "--wheel-digest", digest(wheel.read_bytes())]
    for name in trial_adr.SIGNERS:
        listed = subprocess.check_output(["ssh-keygen", "-l", "-f", tmp_path / f"{name}.pub"], text=True)
        demands += ["--signer", f"{name}={listed.split()[1]}"]
    assert cutover("check", OUT / "report.dsse.json", "--trusted-key", report_key, *demands)[0] == 0
    by_the_real_build = Summary.of(Statement.open(OUT / "report.dsse.json", [report_key]), datetime.now(UTC))
    assert [blocker.name for blocker in by_the_real_build.blockers] == ["lab_run", "adr_not_shipped"]
    # Without its page, which says GO and is not signed.
    shutil.copytree(OUT, QUALIFIED.with_name("cutover-of-the-test-build"), ignore=shutil.ignore_patterns("*.html"))

    result, dispatch = operate("cosigned")
    assert (result["status"], result["stdout"], result["sandboxBackend"]) == ("ok", "ran\n", "linux-bwrap-supervisor")
    default = Policy(policy_version=1, trusted_keys=[command("hw-supervisor", "key").stdout.decode().strip()])
    assert violations(result, dispatch, default.model_copy(update={"adr_hash": report["adrHash"]})) == []
    assert [violation.field for violation in violations(result, dispatch, default)] == ["adrHash"]

    production.write_text(trial_adr.TEXT.replace("nothing.", "nothing!"))
    eventually(lambda: call("/health")["cutover"] == "NO_GO")
    assert "the ADR was edited" in is_closed("after", ["adr_not_shipped", *PENDING])
    status, report = cutover("report", "--out", OUT)
    assert (status, report["verdict"], report["blockers"]) == (1, "NO_GO", ["adr_not_shipped", *PENDING])
    assert "the ADR was edited" in report["details"][1]["causes"][0]
