"""The shipped alert rules: promtool accepts them, each fires and stays quiet when it should, and each can be fed."""

import json
import re
import subprocess
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from hw_client.run import Run
from hw_spec.denials import ROUTINE
from hw_spec.reasons import Reason
from hw_spec.service import METRICS_ROUTE

OK, DIED = 'hw_operations_total{status="ok"}', 'hw_operations_total{status="error",reason="sandbox_died"}'
EXITED = 'hw_operations_total{status="error",reason="exit_nonzero"}'
LOST = 'hw_operations_total{status="denied",reason="run_store_lost"}'
DAMAGED = 'hw_operations_total{status="denied",reason="run_store_damaged"}'
BLOCKER, FULL = 'hw_blocker{name="bwrap_missing"}', 'hw_blocker{name="disk_full"}'


def queue(quick):
    buckets = {"1.0": quick, "5.0": 100, "+Inf": 100}
    return {f'hw_step_seconds_bucket{{step="queue",le="{edge}"}}': f"0+{n}x90" for edge, n in buckets.items()}


#: Ninety minutes of series, a value a minute: those that raise the alert at their end, and near misses that do not.
CASES = {
    "SandboxWorkerDown": [{"up": "1x80 0x9"}, {"up": "1x88 0x1"}],
    "SandboxNoWorkerReady": [{"hw_ready": "1x80 0x9"}, {"hw_ready": "0x80 1x9"}],
    "SandboxBlocked": [{BLOCKER: "1x90", "hw_ready": "0x90"}, {BLOCKER: "1x90", "hw_ready": "1x90"}],
    "SandboxDiskFull": [
        {FULL: "stale " * 84 + "1 stale 1 stale stale stale stale"},
        {FULL: "1x70 stale"},
        {BLOCKER: "1x90"},
    ],
    "SandboxNotGo": [{"hw_cutover_go": "0x90", "hw_ready": "1x90"}, {"hw_cutover_go": "1x90", "hw_ready": "1x90"}],
    "SandboxCleanupStuck": [{"hw_cleanups_pending": "0x80 1x9"}, {"hw_cleanups_pending": "0x87 1x2"}],
    "SandboxCleanupsFailing": [
        {"hw_cleanup_failures_total": "0x60 4x29"},
        {"hw_cleanup_failures_total": "9x60 10x29"},
    ],
    "SandboxHostFailures": [
        {OK: "0+100x90", DIED: "0+2x90"},
        {OK: "0+1000x90", DIED: "0+2x90"},
        {OK: "0+1x90", EXITED: "0+100x90"},
    ],
    "SandboxRunsLost": [{LOST: "0x80 30x9"}, {LOST: "30x80 33x9"}],
    "SandboxStoreDamaged": [{DAMAGED: "0x85 1x4"}, {DAMAGED: "1x90"}, {LOST: "0x85 1x4"}],
    "SandboxCallsRefused": [
        {'hw_denials_total{syscall="mount"}': "0x85 1x4"},
        {'hw_denials_total{syscall="mount"}': "1x90"},
        {f'hw_denials_total{{syscall="{call}"}}': "0+9x90" for call in ROUTINE},
    ],
    "SandboxOverloaded": [
        {'hw_refusals_total{code="429"}': "0+60x90"},
        {'hw_refusals_total{code="429"}': "0x87 900x2"},
        {'hw_refusals_total{code="409"}': "0+60x90"},
    ],
    "SandboxQueueSlow": [queue(quick=80), queue(quick=95)],
    "SandboxStoresFilling": [
        {"hw_stores_bytes": "90x90", "hw_stores_capacity_bytes": "100x90"},
        {"hw_stores_bytes": "80x90", "hw_stores_capacity_bytes": "100x90"},
    ],
    "SandboxReloadRefused": [
        {'hw_reloads_total{outcome="refused"}': "0x85 1x4"},
        {'hw_reloads_total{outcome="loaded"}': "0x85 1x4"},
    ],
    "SandboxSupervisorRestarting": [
        {"process_start_time_seconds": "1x80 2 3 4x7"},
        {"process_start_time_seconds": "1x80 2x9"},
    ],
}


def scraped(series):
    name, _, labels = series.removesuffix("}").partition("{")
    return f'{name}{{job="hw-worker",instance="a:8787",{labels}}}'


def test_promtool_accepts_the_rules_and_each_fires_only_when_it_should(tool, deploy, tmp_path):
    rules = deploy / "alerts.yml"
    assert re.findall(r"alert: (\w+)", rules.read_text()) == list(CASES)
    groups = [
        {
            "name": f"{alert} {number}",
            "interval": "1m",
            "input_series": [{"series": scraped(series), "values": values} for series, values in case.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})',
                    "eval_time": "90m",
                    "exp_samples": [] if number else [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for alert, cases in CASES.items()
        for number, case in enumerate(cases)
    ]
    (tmp_path / "cases.yml").write_text(json.dumps({"rule_files": [str(rules)], "tests": groups}))
    for arguments in (["check", "rules", "--lint-fatal", rules], ["test", "rules", tmp_path / "cases.yml"]):
        done = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_every_series_that_the_rules_and_the_manual_name_is_served(tool, deploy, stack):
    """Before anything has gone wrong: increase() cannot see a counter that first appears at 1."""
    yaml = pytest.importorskip("yaml")
    assert Run(stack.connect(), "alerts").exec(["true"]).status == "ok"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(stack.url + METRICS_ROUTE) as response:
        text = response.read().decode()
    lint = subprocess.run([tool("promtool"), "check", "metrics"], input=text, capture_output=True, text=True)
    assert lint.returncode == 0, lint.stdout + lint.stderr
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    served = {sample.name for sample in samples}

    (group,) = yaml.safe_load((deploy / "alerts.yml").read_text())["groups"]
    expressions = " ".join(rule["expr"] for rule in group["rules"])
    selectors = re.findall(r"\b((?:hw|process)_\w+)(?:\{([^}]*)\})?", expressions)
    assert len(selectors) >= len(CASES)
    manual = set(re.findall(r"`(\w+)[`{]", (deploy.parents[1] / "docs/operations.md").read_text()))
    # A blocker has a series only while it stands, so its name is looked up in the manual.
    closed_lists = {("hw_operations_total", "reason"): set(Reason), ("hw_blocker", "name"): manual}
    for name, matchers in selectors:
        assert name in served
        for label, values in re.findall(r'(?!job)\b(\w+)=~?"([^"]*)"', matchers):
            known = {sample.labels.get(label) for sample in samples if sample.name == name}
            assert set(values.split("|")) <= closed_lists.get((name, label), known), name

    families = set(re.findall(r"^# TYPE (hw_\w+)(?<!_created) ", text, re.MULTILINE))
    assert {name for name in manual if name.startswith("hw_")} == families
    assert {name for name in manual if name.startswith("Sandbox")} == set(CASES)
