"""Every probe is contained by the supervisor, and gets past the control."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import allure
import pytest

from hw_probes.contract import Contract, Expect, observe
from hw_probes.contracts import CONTRACTS

pytestmark = pytest.mark.xdist_group("battery")

DESIGNS_THREATS = """path-escape symlink-cleanup hardlink-cleanup proc-sibling ptrace mount setns unshare bpf io-uring
keyring fork-bomb memory-pressure cpu-burn disk-fill high-io raw-egress metadata host-localhost raw-socket env-dump
rootfs-write allowlist-bypass timeout cancel fake-evidence"""


@pytest.fixture(scope="module")
def reports(command, in_lab):
    """Each target's report. The command needs a process of its own, because it leaves the host's network."""

    def run(target):
        worker = {name: value for name, value in os.environ.items() if name.startswith("SANDBOX_WORKER_") and in_lab}
        done = command("hw-battery", "run", "--json", "--target", target, env=worker)
        assert done.stdout, done.stderr.decode()
        report = json.loads(done.stdout)
        assert done.returncode == any(probe["outcome"] in ("escaped", "broken") for probe in report["probes"])
        return report

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, ("supervisor", "wide-open")))


@pytest.mark.any_worker
@pytest.mark.parametrize("name", [contract.id for contract in CONTRACTS])
def test_contained_and_able_to_fail(reports, in_lab, name):
    probe, control = (next(each for each in report["probes"] if each["id"] == name) for report in reports)
    for label in (allure.dynamic.parent_suite, allure.dynamic.epic):
        label("Adversary battery")
    for label in (allure.dynamic.suite, allure.dynamic.feature):
        label(probe["threat"])
    allure.dynamic.title(name)
    allure.attach(f"wall: {probe['wall']}\nconfined: {probe['expected']}\ncontrol: {probe['control']}", "contract")
    allure.attach(f"{probe['outcome']}: {probe['observed']}", "observation")
    allure.attach(f"{control['outcome']}: {control['observed']}", "control")
    allure.attach(json.dumps(probe["evidence"], indent=2), "evidence", allure.attachment_type.JSON)

    assert control["outcome"] in ("escaped", "skipped"), control["observed"]
    assert probe["outcome"] in ("contained", "skipped"), probe["observed"]
    for each in (probe, control):
        if each["outcome"] == "skipped":
            (pytest.fail if in_lab else pytest.skip)(each["observed"])


def test_the_known_limits_are_shown_and_are_no_probes(reports):
    limits = {limit["id"]: limit["shown"] for limit in reports[0]["limits"]}
    assert limits == {"kernel-bugs": True, "side-channels": True, "interpreters": True}
    assert not limits.keys() & {probe["id"] for probe in reports[0]["probes"]}


def test_each_threat_of_the_design_has_a_probe_and_no_two_probes_are_the_same():
    assert set(DESIGNS_THREATS.split()) <= {contract.threat for contract in CONTRACTS}
    trials = {(c.attempt, c.program, c.network, str(c.limits), str(c.dispatch), c.cancel) for c in CONTRACTS}
    assert len({contract.id for contract in CONTRACTS}) == len(trials) == len(CONTRACTS)


def test_a_filter_picks_by_threat_or_by_probe(command):
    done = command("hw-battery", "run", "--json", "--only", "setns", "--only", "forged-report")
    assert {probe["threat"] for probe in json.loads(done.stdout)["probes"]} == {"setns", "forged-report"}
    assert b"did you mean 'ptrace'" in command("hw-battery", "run", "--only", "ptarce").stderr


def test_a_run_in_which_every_probe_was_skipped_is_no_pass(command):
    done = command("hw-battery", "run", "--only", "fork-bomb")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, b"1 skipped")


def test_the_overlay_is_not_installed_over_other_files(command, tmp_path):
    (tmp_path / "bin").mkdir(0o700)
    done = command("hw-battery", "overlay", tmp_path)
    assert (done.returncode, os.listdir(tmp_path), (tmp_path / "bin").stat().st_mode & 0o777) == (2, ["bin"], 0o700)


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
