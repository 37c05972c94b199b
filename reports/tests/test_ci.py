"""The parts of CI that guard something themselves."""

import contextlib
import runpy
import shlex
import stat
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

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
