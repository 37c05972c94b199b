"""The manual names only what exists, and leaves out nothing that a user can meet."""

import re
from pathlib import Path
from typing import get_args

import hw_supervisor
from hw_probes.contracts import CONTRACTS
from hw_spec.config import Config, SupervisorConfig, WorkerConfig
from hw_spec.egress import EgressRefusal
from hw_spec.reasons import Reason
from hw_spec.result import Result

ROOT = Path(__file__).parents[2]


def named(page):
    return set(re.findall(r"`([^`\s]+)`", (ROOT / "docs" / page).read_text()))


def test_the_guarantees_name_every_probe_and_no_other():
    rows = [line.split("|") for line in (ROOT / "docs/guarantees.md").read_text().splitlines()]
    cited = {name for row in rows if len(row) == 5 for name in re.findall(r"`([^`]+)`", row[3])}
    assert cited == {contract.id for contract in CONTRACTS}


def test_every_test_that_the_manual_names_exists():
    source = "".join(path.read_text() for path in ROOT.glob("*/tests/**/test_*.py"))
    cited = {name for page in ("testing.md", "guarantees.md") for name in named(page) if name.startswith("test_")}
    assert cited
    assert {name for name in cited if f"def {name}(" not in source} == set()


def test_every_reason_field_and_refusal_is_explained():
    assert set(Reason) - named("protocol.md") == set()
    assert set(get_args(EgressRefusal)) - named("network.md") == set()
    fields = {field.alias for field in Result.model_fields.values()}
    assert fields - named("protocol.md") <= {"schemaVersion", "orgId", "runId", "opId"}


def test_every_blocker_is_explained():
    source = "".join(path.read_text() for path in Path(hw_supervisor.__file__).parent.rglob("*.py"))
    blockers = set(re.findall(r'(?:Finding|passes)\(\s*"(\w+)"', source))
    assert len(blockers) > 20
    assert blockers - named("blockers.md") == set()


def test_the_shipped_configuration_shows_every_key():
    text = (ROOT / "supervisor/deploy/config.toml").read_text()
    uncommented = re.sub(r"^#(?=\w)", "", text, flags=re.MULTILINE).replace("sha256:...", "sha256:" + "0" * 64)
    config = Config.from_toml(uncommented.encode())
    assert config.supervisor.model_fields_set == SupervisorConfig.model_fields.keys()
    assert config.worker.model_fields_set == WorkerConfig.model_fields.keys()
