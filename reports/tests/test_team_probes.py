"""A team's own probes add to what GO requires, and take nothing away."""

import json

import pytest

from hw_probes import overlay
from hw_reports import gather
from hw_reports.statement import Statement
from hw_spec import team_probes
from hw_spec.hashing import digest

OTHER = digest(b"another version")


@pytest.fixture
def own(evidence, team_probe):
    """Adds a team's probe to the evidence, and gives its two records."""
    (probe,) = team_probes.load([team_probe()])
    evidence["teamProbes"] = {probe.id: {"threat": "ours", "hash": probe.hash}}
    records = {}
    for name in ("battery", "control"):
        probes = evidence["trials"][name]["record"]["probes"]
        records[name] = probes[0] | {"id": probe.id, "threat": "ours", "probeHash": probe.hash}
        probes.append(records[name])
    return records


@pytest.fixture
def check(hw_cutover, signed, evidence, key):
    def call(*options):
        return json.loads(hw_cutover("check", signed(evidence), "--trusted-key", key.public, "--json", *options)[1])

    return call


def test_it_has_the_same_place_as_a_shipped_probe(own, check, evidence, tmp_path):
    summary = check("--page", tmp_path / "page")
    assert (summary["verdict"], summary["teamProbes"]) == ("GO", evidence["teamProbes"])
    assert "The team's own probes are required too: team.own." in summary["notes"]
    page, count = (tmp_path / "page").read_text(), len(evidence["trials"]["battery"]["record"]["probes"])
    assert "team.own" in page.partition("<summary>ours ")[2].partition("</details>")[0]
    assert f"Probes <b>{count} <small>of {count}<" in page


@pytest.mark.parametrize("is_given_again", [True, False])
@pytest.mark.parametrize(
    ("trial", "edit", "blocker"),
    [
        ("battery", {"outcome": "escaped"}, "probe_escaped"),
        ("battery", {"outcome": "broken"}, "probe_broken"),
        ("battery", {"outcome": "skipped"}, "probe_skipped"),
        ("battery", {"id": "other", "probeHash": None}, "probe_missing"),
        ("battery", {"probeHash": OTHER}, "probe_missing"),
        ("control", {"probeHash": OTHER}, "probe_missing"),
        ("control", {"outcome": "contained"}, "control_did_not_fail"),
    ],
)
def test_it_blocks_as_a_shipped_probe_does(own, check, evidence, trial, edit, blocker, is_given_again):
    own[trial] |= edit
    if not is_given_again:
        del evidence["teamProbes"]
    assert check()["blockers"] == [blocker]


def test_one_that_is_newer_than_the_records_is_missing(check, evidence):
    evidence["teamProbes"] = {"team.new": {"threat": "ours", "hash": OTHER}}
    assert check()["blockers"] == ["probe_missing", "control_did_not_fail"]


def test_a_shipped_threat_keeps_its_probes(own, check, evidence):
    evidence["teamProbes"]["team.own"]["threat"] = "ptrace"
    record = evidence["trials"]["battery"]["record"]
    record["probes"] = [probe for probe in record["probes"] if probe["id"] != "ptrace"]
    assert check()["details"][0]["causes"] == ["there is no record of ptrace"]


def test_check_can_demand_them(own, check, team_probe):
    assert check("--probes", team_probe())["verdict"] == "GO"
    assert check("--probes", team_probe(script="echo no"))["blockers"] == ["probe_missing"]
    assert check("--probes", team_probe("more", folder="more"))["blockers"] == ["probe_missing"]


def test_diff_shows_one_that_was_edited(own, hw_cutover, signed, evidence, tmp_path):
    old, was = signed(evidence).rename(tmp_path / "old"), own["battery"]["probeHash"]
    evidence["teamProbes"]["team.own"]["hash"] = own["battery"]["probeHash"] = own["control"]["probeHash"] = OTHER
    assert f"team's probes\n  team.own: {was} -> {OTHER}\n" in hw_cutover("diff", old, signed(evidence))[1]


def test_a_report_runs_those_that_it_is_given_and_those_of_the_overlay(
    hw_cutover, own_stack, open_folder, team_probe, monkeypatch, tmp_path
):
    installed = team_probes.load([team_probe(script='echo chatter; cat "$1" && echo && echo OK || echo no')])
    stack = own_stack(manifestOverlay=str(overlay.install(open_folder / "overlay", probes=installed)))
    stack.connect()
    monkeypatch.setenv("SANDBOX_WORKER_URL", stack.url)
    monkeypatch.setenv("SANDBOX_WORKER_TOKEN", stack.token)
    whole = gather._battery

    def shortened(here, options, worker):
        if "--short" in options:
            return gather.BatteryTrial(origin=here, error="not this test's matter")
        return whole(here, ["--only=ours", *(each for each in options if each != "--workloads")], worker)

    monkeypatch.setattr(gather, "_battery", shortened)
    more = team_probe("more", folder="more")
    status, said = hw_cutover("report", "--config", stack.config, "--out", tmp_path, "--probes", more)
    assert (status, "why: team.more: expected answer no" in said) == (1, True), said
    report = Statement.open(tmp_path / "report.dsse.json", [])
    evidence = report.predicate.evidence
    assert evidence.team_probes.keys() == {"team.own", "team.more"}
    assert [
        {probe.id: (probe.outcome, probe.probe_hash) for probe in trial.record.probes}["team.own"]
        for trial in (evidence.trials.battery, evidence.trials.control)
    ] == [("contained", installed[0].hash), ("escaped", installed[0].hash)]
    assert b"chatter" not in report.to_json()
