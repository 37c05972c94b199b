"""Either build's client works with either build's worker, and both can share a ledger."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from baseline import ROOT, builds
from baseline.builds import SOURCE, TODAY

PROGRAM = Path(__file__).with_name("released_program.py")


@pytest.fixture(scope="module")
def released_worker(released):
    """Each of its three processes says where every module comes from."""
    with released.up(env={"PYTHONVERBOSE": "1"}) as worker:
        yield worker


@pytest.fixture
def build_named(request):
    return lambda name: TODAY if name == "today" else request.getfixturevalue("released")


@pytest.fixture
def worker_named(request):
    return lambda name: request.getfixturevalue("todays_worker" if name == "today" else "released_worker")


def packages_loaded(verbose_log):
    return {Path(path) for path in re.findall(r"# code object from '?(/[^'\n#]*?/hw_\w+)/", verbose_log)}


def test_the_released_build_imports_only_released_modules(released, released_worker):
    client = released.run("hw-sandbox", "run", "--", "true", env=released_worker.variables | {"PYTHONVERBOSE": "1"})
    assert packages_loaded(client.stderr) == {SOURCE / "spec/hw_spec", SOURCE / "worker/hw_client"}
    daemons = ("spec/hw_spec", "worker/hw_client", "worker/hw_worker", "supervisor/hw_supervisor")
    assert packages_loaded(released_worker.log.read_text()) == {SOURCE / package for package in daemons}


def test_the_cached_source_is_the_released_commit(released, tmp_path):
    """A fresh index makes git compare every file's content."""
    git = ["env", f"GIT_INDEX_FILE={tmp_path}/index", "git", "-C", ROOT, "--work-tree", SOURCE]
    subprocess.run([*git, "read-tree", builds.COMMIT], check=True)
    assert subprocess.check_output([*git, "diff", "--name-only"]) == b""


@pytest.mark.parametrize("worker_build", ["released", "today"])
@pytest.mark.parametrize("client_build", ["released", "today"])
def test_a_released_program_works(build_named, worker_named, tmp_path, client_build, worker_build):
    variables = worker_named(worker_build).variables | {"SANDBOX_LEDGER": str(tmp_path / "ledger")}
    assert build_named(client_build).output("python", PROGRAM, env=variables, cwd=tmp_path) == "done\n"


@pytest.mark.parametrize(("client_build", "worker_build"), [("released", "today"), ("today", "released")])
def test_the_command_works_and_both_verify_its_result(build_named, worker_named, tmp_path, client_build, worker_build):
    here = {"env": worker_named(worker_build).variables, "cwd": tmp_path}
    (tmp_path / "in").write_text("content")
    options = ("--json", "--input", "in", "--output-dir", "out", "--save-dispatch", "dispatch.json")
    result = build_named(client_build).output("hw-sandbox", "run", *options, "--", "cp", "../input/in", "copy", **here)
    assert ((tmp_path / "out/copy").read_text(), json.loads(result)["schemaVersion"]) == ("content", 1)
    (tmp_path / "result.json").write_text(result)
    for build in map(build_named, ("released", "today")):
        assert "accepted" in build.output("hw-sandbox", "verify", "result.json", "--dispatch", "dispatch.json", **here)


@pytest.mark.parametrize("creator", ["released", "today"])
def test_both_clients_write_list_and_verify_one_ledger(released, todays_worker, tmp_path, missing_from, creator):
    variables = todays_worker.variables | {"SANDBOX_LEDGER": str(tmp_path / "ledger")}
    first, second = (released, TODAY) if creator == "released" else (TODAY, released)
    source = "import sys, hw_client; hw_client.Client().run('acme').exec(sys.argv[1:])"
    for build, program in ((first, "true"), (second, "false"), (first, "dd")):
        build.output("python", "-c", source, program, env=variables)
    listed = []
    for build in (released, TODAY):
        lines = build.output("hw-sandbox", "ledger", "list", "--json", env=variables).splitlines()
        listed.append([json.loads(line) for line in lines])
        verified = build.output("hw-sandbox", "ledger", "verify", env=variables)
        assert verified.startswith("3 verified (3 in development mode), 0 failed, 0 without a result")
    assert [row["outcome"] for row in listed[0]] == ["blocked", "failed", "succeeded"]
    assert missing_from(listed[1], listed[0]) == []


def test_only_a_history_without_the_commit_is_a_reason_to_skip(tmp_path):
    assert not builds.is_in_history(tmp_path)
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    assert not builds.is_in_history(tmp_path)
    (tmp_path / ".git/config").write_text("[broken")
    with pytest.raises(subprocess.CalledProcessError):
        builds.is_in_history(tmp_path)


def test_ci_runs_these_tests_with_the_whole_history():
    jobs = yaml.safe_load((ROOT / ".github/workflows/ci.yml").read_text())["jobs"].values()
    (steps,) = (job["steps"] for job in jobs if any("compat" in step.get("run", "").split() for step in job["steps"]))
    assert steps[0]["with"]["fetch-depth"] == 0
