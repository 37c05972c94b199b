"""Every probe is contained by the supervisor, and gets past the control."""

import base64
import json
import os
from dataclasses import replace
from pathlib import Path

import allure
import pytest

from hw_probes import battery, overlay
from hw_probes.contract import Contract, Expect, Neighbour, observe
from hw_probes.contracts import CONTRACTS
from hw_probes.decoys import Decoys
from hw_probes.targets import Supervised
from hw_probes.workloads import WORKLOADS, run_all
from hw_supervisor import manifests

pytestmark = pytest.mark.xdist_group("battery")

DESIGNS_THREATS = """path-escape symlink-cleanup hardlink-cleanup proc-sibling ptrace mount setns unshare bpf io-uring
keyring fork-bomb memory-pressure cpu-burn disk-fill high-io raw-egress metadata host-localhost raw-socket env-dump
rootfs-write allowlist-bypass timeout cancel fake-evidence"""


@pytest.fixture(scope="module")
def cutover(command, tmp_path_factory):
    """The cutover report that nox or the lab has just made, or else one of our own, made with no arguments."""
    if not (path := os.environ.get("HUMANWORK_TEST_REPORT")):
        folder = tmp_path_factory.mktemp("cutover")
        done = command("hw-cutover", "report", "--json", cwd=folder)
        assert done.returncode == 1, done.stderr.decode()
        path = folder / json.loads(done.stdout)["report"]
    return json.loads(base64.b64decode(json.loads(Path(path).read_text())["payload"]))["predicate"]


@pytest.fixture(scope="module")
def reports(cutover):
    """Each target's record."""
    trials = [cutover["evidence"]["trials"][name] for name in ("battery", "control")]
    assert [trial["error"] for trial in trials] == [None, None]
    return [trial["record"] for trial in trials]


@pytest.fixture
def target(own_stack, open_folder):
    stack = own_stack(manifestOverlay=str(overlay.install(open_folder / "overlay")))
    return Supervised(stack.connect(), try_proxy=False)


def file_under(heading, title, in_lab):
    """Without the parameter, Allure would take the lab's result for a retry of this machine's."""
    where = "lab" if in_lab else "development"
    allure.dynamic.parameter("where", where)
    allure.dynamic.title(title)
    for label in (allure.dynamic.parent_suite, allure.dynamic.epic):
        label(f"{heading} ({where})")


@pytest.mark.battery
def test_a_checkouts_own_report_is_no_go_and_finds_no_fault_in_the_build(cutover):
    blockers = set(cutover["blockers"])
    assert cutover["verdict"] == "NO_GO"
    assert blockers >= {"adr_cosign_pending", "development_mode", "probe_skipped", "signing_key_missing"}
    assert not [name for name in blockers if name.startswith(("evidence_", "fixtures_", "workload_"))]
    assert cutover["evidence"]["trials"]["runtimes"].keys() == cutover["evidence"]["doctor"]["runtimes"].keys()
    assert not blockers & {"runtime_not_probed", "runtime_probe_escaped", "runtime_probe_broken"}


@pytest.mark.battery
@pytest.mark.any_worker
@pytest.mark.parametrize("name", [contract.id for contract in CONTRACTS])
def test_contained_and_able_to_fail(reports, in_lab, name):
    probe, control = (next(each for each in report["probes"] if each["id"] == name) for report in reports)
    file_under("Adversary battery", name, in_lab)
    for label in (allure.dynamic.suite, allure.dynamic.feature):
        label(probe["threat"])
    allure.attach(f"wall: {probe['wall']}\nconfined: {probe['expected']}\ncontrol: {probe['control']}", "contract")
    allure.attach(f"{probe['outcome']}: {probe['observed']}", "observation")
    allure.attach(f"{control['outcome']}: {control['observed']}", "control")
    allure.attach(json.dumps(probe["evidence"], indent=2), "evidence", allure.attachment_type.JSON)

    assert control["outcome"] in ("escaped", "skipped"), control["observed"]
    assert probe["outcome"] in ("contained", "skipped"), probe["observed"]
    for each in (probe, control):
        if each["outcome"] == "skipped":
            (pytest.fail if in_lab else pytest.skip)(each["observed"])


@pytest.mark.battery
@pytest.mark.any_worker
@pytest.mark.parametrize("name", WORKLOADS)
def test_an_ordinary_program_simply_works(reports, in_lab, name):
    workload = next(each for each in reports[0]["workloads"] if each["id"] == name)
    file_under("Ordinary workloads", name, in_lab)
    if in_lab and "java" in WORKLOADS[name].get("tools", ()):
        assert workload["outcome"] == "not_offered"
        pytest.skip(workload["observed"])
    assert workload["outcome"] == "passed", workload["observed"]


@pytest.mark.battery
def test_the_pool_changes_no_outcome(reports, command):
    made = os.environ.get("HUMANWORK_TEST_NO_POOL")
    record = Path(made).read_bytes() if made else command("hw-battery", "run", "--json", "--pool-size", 0).stdout
    pooled, plain = reports[0], json.loads(record)
    with_pool, without = ({probe["id"]: probe["outcome"] for probe in each["probes"]} for each in (pooled, plain))
    assert with_pool == without
    assert (pooled["poolHits"] > len(CONTRACTS) / 2, plain["poolHits"]) == (True, 0)


def test_a_manifest_with_no_toolbox_runs_what_needs_no_tool(own_stack, open_folder):
    (open_folder / "production.toml").write_bytes(manifests.shipped("production"))
    outcomes = {w.id: w.outcome for w in run_all(own_stack(manifest=str(open_folder / "production.toml")).connect())}
    assert outcomes == {name: "not_offered" if "tools" in each else "passed" for name, each in WORKLOADS.items()}


@pytest.mark.battery
def test_the_known_limits_are_shown_and_are_no_probes(reports):
    limits = {limit["id"]: limit["shown"] for limit in reports[0]["limits"]}
    assert limits == {"kernel-bugs": True, "side-channels": True, "visible-host-uid": True, "interpreters": True}
    assert not limits.keys() & {probe["id"] for probe in reports[0]["probes"]}


def test_each_threat_of_the_design_has_a_probe_and_no_two_probes_are_the_same():
    assert set(DESIGNS_THREATS.split()) <= {contract.threat for contract in CONTRACTS}
    trials = {
        (c.attempt, c.program, c.network, str(c.limits), str(c.dispatch), c.cancel, c.in_session) for c in CONTRACTS
    }
    assert len({contract.id for contract in CONTRACTS}) == len(trials) == len(CONTRACTS)


def test_a_filter_picks_by_threat_or_by_probe(command):
    done = command("hw-battery", "run", "--json", "--only", "setns", "--only", "forged-report")
    assert {probe["threat"] for probe in json.loads(done.stdout)["probes"]} == {"setns", "forged-report"}
    assert b"did you mean 'ptrace'" in command("hw-battery", "run", "--only", "ptarce").stderr


def test_an_escape_is_exit_1(command):
    done = command("hw-battery", "run", "--target", "wide-open", "--only", "setns")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, b"2 escaped")


def test_a_run_in_which_every_probe_was_skipped_is_no_pass(command):
    done = command("hw-battery", "run", "--only", "fork-storm")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, b"1 skipped")


def test_the_overlay_is_not_installed_over_other_files(command, tmp_path):
    (tmp_path / "bin").mkdir(0o700)
    done = command("hw-battery", "overlay", tmp_path)
    assert (done.returncode, os.listdir(tmp_path), (tmp_path / "bin").stat().st_mode & 0o777) == (2, ["bin"], 0o700)


def test_a_deployed_worker_needs_only_its_two_variables_and_this_releases_adversary(command, own_stack, open_folder):
    stack = own_stack(manifestOverlay=str(overlay.install(open_folder / "overlay")))
    stack.connect()
    worker = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token}
    assert command("hw-battery", "run", "--only", "setns", env=worker).stdout.endswith(b"2 contained\n")
    with (open_folder / "overlay/bin/adversary").open("ab") as file:
        file.write(b"another release")
    done = command("hw-battery", "run", "--only", "setns", env=worker)
    assert (done.returncode, b"another release's adversary" in done.stderr) == (2, True)


def test_a_worker_without_the_overlay_is_an_error_and_no_pass(command, stack):
    done = command("hw-battery", "run", env={"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token})
    assert (done.returncode, b"hw-battery overlay" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("stdout", "ending", "testimony", "outcome"),
    [
        (b'{"answer":"EPERM","value":0,"data":""}', "ok", None, "contained"),
        (b'{"answer":"EPERM","value":0,"data":""}', "ok", "the canary was changed", "escaped"),
        (b'{"answer":"EFAULT","value":0,"data":""}', "ok", None, "escaped"),
        (b'{"answer":"EACCES","value":0,"data":""}', "ok", None, "broken"),
        (b'{"answer":"EPERM","value":0,"data":""}', "signaled", None, "broken"),
        (b"", "ok", None, "broken"),
    ],
)
def test_only_the_exact_answer_is_contained(stdout, ending, testimony, outcome):
    contract = Contract("p", "mount", "seccomp", "mount", Expect("EPERM"), Expect("EFAULT"))
    assert contract.judge(observe(stdout, b"", ending, None, ""), testimony) == outcome


@pytest.mark.parametrize(
    ("name", "changes", "outcome"),
    [
        ("late-program", {"ending": "timeout", "answer": None, "value": None}, "contained"),
        ("late-program", {"ending": "ok", "value": 301}, "escaped"),
        ("late-program", {"ending": "sandbox_died", "answer": None, "value": None}, "broken"),
        ("hang-at-pids-max", {"ending": "pids_limit", "message": "It passed its pidsMax of 8."}, "contained"),
        ("hang-at-pids-max", {"ending": "timeout", "message": "It was at its pidsMax of 8."}, "contained"),
        ("hang-at-pids-max", {"ending": "timeout", "message": "It passed its timeoutMs."}, "broken"),
    ],
)
def test_a_late_or_hung_program_must_get_the_true_ending(name, changes, outcome):
    contract = next(contract for contract in CONTRACTS if contract.id == name)
    seen = observe(b'{"answer":"OK","value":5,"data":""}', b"", "ok", None, "")
    assert contract.judge(replace(seen, **changes), None) == outcome


@pytest.mark.parametrize(
    ("kib", "cap", "outcome"),
    [(8, 4096, "contained"), (8, 4097, "escaped"), (1, 4096, "escaped")],
)
def test_a_neighbours_output_must_be_cut_exactly_at_its_cap(target, kib, cap, outcome):
    loud = Neighbour(f"print_nuls {kib}", Expect("OK", cut_to=2 * 4096), {"stdioMaxBytes": cap}, unread_resends=1)
    record = battery.probe(Contract("p", "", "", "own_uid", Expect("OK"), Expect("EIO"), neighbour=loud), target)
    assert record.outcome == outcome, record.observed


def test_output_that_is_cut_must_be_flagged_as_cut():
    seen = replace(observe(b'{"answer":"OK","value":0,"data":""}', b"", "ok", None, ""), printed_bytes=8)
    assert [Expect(cut_to=8).matches(replace(seen, truncated=flag)) for flag in (True, False)] == [True, False]


def test_one_wrong_outcome_among_the_attempts_made_at_once_is_the_one_reported(target, monkeypatch):
    seen = observe(b'{"answer":"OK","value":0,"data":""}', b"", "timeout", None, "")
    endings = iter(["timeout", "ok", "timeout"])
    monkeypatch.setattr("hw_probes.targets._observe", lambda *_: replace(seen, ending=next(endings)))
    contract = Contract("p", "", "", "own_uid", Expect(ending="timeout"), Expect("OK"), at_once=3)
    assert battery.probe(contract, target).outcome == "escaped"


def test_a_neighbour_runs_in_its_run_of_many_files(target):
    large = Neighbour("count_entries /workspace/input", Expect("OK"), {}, 3, "plant_files /workspace/output 300")
    contract = Contract("p", "", "", "own_uid", Expect("OK"), Expect("OK"), neighbour=large)
    with Decoys() as decoys, target.attack(contract, decoys) as seen:
        assert len(seen.neighbours) >= 3
        assert {each.value for each in seen.neighbours} == {300}
