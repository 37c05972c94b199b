"""Every probe is contained by the supervisor, and gets past the control."""

import json

import pytest

from hw_probes.contract import Contract, Expect, observe
from hw_probes.contracts import CONTRACTS


def battery(command, target):
    done = command("hw-battery", "run", "--json", "--target", target)
    probes = {probe["id"]: probe for probe in json.loads(done.stdout)["probes"]}
    assert done.returncode == any(probe["outcome"] in ("escaped", "broken") for probe in probes.values())
    return probes


@pytest.fixture(scope="module")
def supervised(command):
    return battery(command, "supervisor")


@pytest.fixture(scope="module")
def wide_open(command):
    return battery(command, "wide-open")


def expect(probe, outcome):
    if probe["outcome"] == "skipped":
        pytest.skip(probe["observed"])
    assert probe["outcome"] == outcome, probe


@pytest.mark.xdist_group("supervised")
@pytest.mark.parametrize("name", [contract.id for contract in CONTRACTS])
def test_contained(supervised, name):
    expect(supervised[name], "contained")


@pytest.mark.xdist_group("wide-open")
@pytest.mark.parametrize("name", [contract.id for contract in CONTRACTS])
def test_escapes_without_the_wall(wide_open, name):
    expect(wide_open[name], "escaped")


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
