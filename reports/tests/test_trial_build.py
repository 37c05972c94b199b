"""The test build reaches GO in the lab, and its report is NO_GO to the real one."""

import json
import os
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path

import trial_build
from hw_probes import trial_adr
from hw_reports import origin
from hw_spec.hashing import digest

SIGN = """
import sys
from hw_reports.evidence import Evidence
from hw_reports.statement import Statement
from hw_spec.dsse import SigningKey
key = SigningKey()
open("report", "wb").write(Statement.of(Evidence.from_json(sys.stdin.buffer.read()), key.public).sign(key))
open("key", "w").write(key.public)
from hw_reports.cli import app
app(["check", "report", "--trusted-key", "key"])
"""


def test_the_test_builds_go_is_no_go_to_the_real_build(hw_cutover, evidence, origins, tmp_path):
    with zipfile.ZipFile(real := tmp_path / "a-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("a-1.dist-info/RECORD", "")
        for package, _, rest in (name.partition("/") for name in origin._installed()):
            if package in ("hw_spec", "hw_reports", "hw_supervisor") and not rest.startswith(("bin/", "fixtures/")):
                wheel.write(Path(import_module(package).__path__[0], rest), f"{package}/{rest}")
    with zipfile.ZipFile(trial_build.make(real, tmp_path)) as wheel:
        wheel.extractall(tmp_path / "installed")
    evidence["cosign"]["adrHash"] = digest(trial_adr.TEXT.encode())
    for each in origins(evidence):
        each["host"]["lab"] = True
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "installed")}
    argv, sent = [sys.executable, "-c", SIGN], json.dumps(evidence)
    done = subprocess.run(argv, input=sent, env=variables, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:3]) == (0, "GO:"), done.stderr
    status, printed = hw_cutover("check", tmp_path / "report", "--trusted-key", tmp_path / "key", "--json")
    assert (status, json.loads(printed)["blockers"]) == (1, ["lab_run", "adr_not_shipped"])
