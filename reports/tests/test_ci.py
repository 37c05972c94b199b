"""The parts of CI that guard something themselves."""

import contextlib
import runpy
import shlex
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from hw_probes.contracts import SHORT_LIST
from hw_probes.fixtures.cases import GONE
from hw_probes.fixtures.derive import edited
from hw_reports.evidence import Evidence
from hw_reports.statement import Statement
from hw_spec.dsse import SigningKey

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not (ROOT / "noxfile.py").exists(), reason="needs the checkout")


@pytest.mark.parametrize(
    ("printed", "status", "passes"),
    [
        ('{"verdict": "GO", "blockers": []}', 0, True),
        ('{"verdict": "NO_GO", "blockers": ["adr_cosign_pending"]}', 1, True),
        ('{"verdict": "NO_GO", "blockers": ["probe_escaped", "adr_cosign_pending"]}', 1, False),
        ("", 1, False),
        ("", 2, False),
    ],
)
def test_the_host_job_passes_only_with_no_blocker_but_the_cosign(tmp_path, printed, status, passes):
    workflow = pytest.importorskip("yaml").safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    (gate,) = (step["run"] for step in workflow["jobs"]["host"]["steps"] if "summary.json" in step.get("run", ""))
    stand_ins = f"sudo() {{ :; }}; stand_in() {{ printf %s {shlex.quote(printed)}; return {status}; }}\n"
    script = stand_ins + gate.replace("/opt/humanwork-sandbox/current/bin/hw-cutover", "stand_in")
    variables = {"PATH": "/usr/bin:/bin", "GITHUB_STEP_SUMMARY": "said"}
    assert (subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=variables).returncode == 0) == passes


def test_no_other_user_can_write_where_root_runs_the_tests(monkeypatch):
    monkeypatch.setattr(pytest.importorskip("nox"), "session", lambda function: function)
    other_user, modes = runpy.run_path(str(ROOT / "noxfile.py"))["other_user"], []
    other_user.__globals__.update(IS_ROOT=False, _wheel=lambda: "a.whl")

    def enter(folder):
        modes.append(folder.stat().st_mode)
        return contextlib.nullcontext()

    other_user(SimpleNamespace(run=lambda *_, **__: None, chdir=enter, posargs=[]))
    assert [mode & (stat.S_IWGRP | stat.S_IWOTH) for mode in modes] == [0]


@pytest.fixture
def report_session(monkeypatch, command, tmp_path):
    """Runs nox's `report` session on reports of this evidence, with the real `hw-cutover check`. Gives its error."""
    monkeypatch.setattr(pytest.importorskip("nox"), "session", lambda function: function)
    report, key = runpy.run_path(str(ROOT / "noxfile.py"))["report"], SigningKey()

    def run(*argv, success_codes, **_):
        done = command(*argv)
        assert done.returncode in success_codes, done.stderr
        return done.stdout.decode()

    def judge(here, lab=None, lab_ran=True):
        for folder, evidence in (("cutover", here | {"signedWithOneOffKey": True}), ("lab/cutover", lab)):
            if evidence:
                (tmp_path / folder).mkdir(parents=True)
                signed = Statement.of(Evidence.from_wire(evidence), key.public).sign(key)
                (tmp_path / folder / "report.dsse.json").write_bytes(signed)
                (tmp_path / folder / "trusted-key").write_text(key.public)
        report.__globals__.update(OUT=tmp_path, _done={"gather", "lab"} if lab and lab_ran else {"gather"})
        errors = []
        report(SimpleNamespace(run=run, log=print, error=errors.append))
        return "".join(errors)

    return judge


UNSIGNED = {"cosign.problems": ["the cosign file is absent"]}
TRIALS = ("battery", "control", "fixtures", "runtimes.slim", "runtimes.toolbox")
IN_LAB = {"origin.host.lab": True} | {f"trials.{name}.origin.host.lab": True for name in TRIALS}
SLIM = "trials.runtimes.slim.record"
BUILD_FAULTS = {
    "probe_escaped": {"trials.battery.record.probes.7.outcome": "escaped"},
    "probe_broken": {"trials.battery.record.probes.7.outcome": "broken"},
    "probe_missing": {"trials.battery.record.probes.7": GONE},
    "runtime_probe_escaped": {f"{SLIM}.probes.0.outcome": "escaped"},
    "runtime_probe_broken": {f"{SLIM}.probes.0.outcome": "broken"},
    "runtime_not_probed": {SLIM: None},
    "control_did_not_fail": {"trials.control.record.probes.7.outcome": "contained"},
    "fixtures_failed": {"trials.fixtures.record.1.observed": []},
    "workload_failed": {"trials.battery.record.workloads.0.outcome": "failed"},
}


def test_the_report_session_passes_on_the_expected_no_go(report_session, evidence):
    ordinary = UNSIGNED | {"doctor.mode": "development", "trials.battery.record.probes.7.outcome": "skipped"}
    ordinary[f"{SLIM}.probes.{SHORT_LIST.index('search-files')}.outcome"] = (
        "escaped"  # the fault of this machine's /usr
    )
    assert report_session(edited(evidence, ordinary), lab=edited(evidence, UNSIGNED | IN_LAB)) == ""


@pytest.mark.parametrize("blocker", BUILD_FAULTS)
def test_the_report_session_fails_on_a_fault_of_the_build_on_this_machine(report_session, evidence, blocker):
    said = report_session(edited(evidence, UNSIGNED | BUILD_FAULTS[blocker]))
    assert said == f"this NO_GO is not the expected one: {blocker}"


@pytest.mark.parametrize(
    ("edits", "blockers"),
    [
        (UNSIGNED | {"trials.battery.record.probes.7.outcome": "skipped"}, ["probe_skipped", "adr_cosign_pending"]),
        ({}, []),
    ],
    ids=["another blocker", "a cosign that the repository cannot have"],
)
def test_the_report_session_fails_unless_the_lab_lacks_only_the_cosign(report_session, evidence, edits, blockers):
    said = report_session(edited(evidence, UNSIGNED), lab=edited(evidence, edits | IN_LAB))
    assert said.endswith(f"the lab's blockers are {['lab_run', *blockers]}")


def test_the_report_session_does_not_judge_an_earlier_runs_lab(report_session, evidence):
    assert report_session(evidence, lab=edited(evidence, BUILD_FAULTS["probe_escaped"]), lab_ran=False) == ""


def test_a_run_that_fails_ends_with_the_tests_that_failed(tmp_path):
    pytest.importorskip("nox")
    (tmp_path / "test_it.py").write_text("def test_sum(): assert 1 + 1 == 3\ndef test_fine(): pass\n")
    (tmp_path / "noxfile.py").write_text(f"""
import pathlib, nox
from nox_support import failures
failures.list_at_exit(pathlib.Path("out"))
@nox.session(python=False)
def first(session): session.run({sys.executable!r}, "-m", "pytest", "-q", "--junitxml=out/junit/first.xml")
@nox.session(python=False)
def second(session): print("much\\n" * 100)
""")
    done = subprocess.run([sys.executable, "-m", "nox"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "  test_it::test_sum: assert (1 + 1) == 3")
