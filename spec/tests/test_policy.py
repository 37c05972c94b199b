"""The policy file, as people write it."""

import json
import re
from pathlib import Path

import pytest

from hw_spec.adr import shipped_adr_hash
from hw_spec.dsse import SigningKey
from hw_spec.errors import InputError
from hw_spec.policy import Pins, Policy

KEY = SigningKey().public
HASH = "sha256:" + "0" * 64
TOML = f'policyVersion = 1\ntrustedKeys = [\n  "{KEY}",\n]\n\n[pins]\nbwrapHash = ["{HASH}"]\n'
JSON = "\n" + json.dumps({"policyVersion": 1, "trustedKeys": [KEY], "pins": {"bwrapHash": [HASH]}}, indent=2)


@pytest.fixture
def load(tmp_path):
    def written(text):
        (tmp_path / "policy").write_bytes(text.encode())
        return Policy.load(tmp_path / "policy")

    return written


@pytest.mark.parametrize("text", [TOML, JSON], ids=["toml", "json"])
@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["lf", "crlf"])
def test_a_policy_reads_the_same_from_any_editor(load, text, mark, line_end):
    expected = Policy(policy_version=1, trusted_keys=[KEY], pins=Pins(bwrap_hash=[HASH]))
    assert load(mark + text.replace("\n", line_end)) == expected


@pytest.mark.parametrize("mark", ["", "\ufeff"], ids=["plain", "bom"])
@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("allowSessions = true", True),
        ("#v2 allowSessions = true", True),
        ("#v2 allowSessions = false", False),
        ("# allowSessions = true", False),
        ("#allowSessions = true", False),
        ("# #v2 allowSessions = true", False),
        ("#v2 has sessions", False),
    ],
)
def test_only_one_comment_allows_sessions(load, mark, line, is_allowed):
    assert load(f"{mark}{line}\r\npolicyVersion = 1\r\n").allow_sessions is is_allowed


def test_the_default_is_production_under_the_shipped_adr(load):
    policy = load("policyVersion = 1")
    assert (policy.mode, policy.adr_hash, policy.trusted_keys) == ("production", shipped_adr_hash(), [])


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("trustedKey = []", "trustedKey: unknown field; did you mean 'trustedKeys'?"),
        ("trusted_keys = []", "trusted_keys: names are camelCase; write 'trustedKeys'"),
        ("[pins]\nbwrapHashes = []", "pins.bwrapHashes: unknown field; did you mean 'bwrapHash'?"),
        ("[ceilings]\ntimeoutMS = 5", "ceilings.timeoutMS: unknown field; did you mean 'timeoutMs'?"),
        ("[ceilings]\nmaxOutputBytes = 5", "ceilings.maxOutputBytes: this legacy name is ambiguous"),
        (f'bwrapHash = "{HASH}"', "bwrapHash: put it in the table pins"),
        ("[pins]\nbwrapHash = []", "pins.bwrapHash: List should have at least 1 item"),
        ('mode = "prod"', "mode: should be 'development', 'qualification' or 'production'"),
        ('trustedKeys = ["ssh-ed25519 AAAA"]', "trustedKeys.0: a public key is 'ed25519:' and"),
        ("mode = production", "not valid TOML"),
    ],
)
def test_a_mistake_is_reported_with_its_file_its_key_and_the_fix(load, tmp_path, text, said):
    with pytest.raises(InputError, match=re.escape(f"{tmp_path / 'policy'}: {said}")):
        load(f"policyVersion = 1\n{text}\n")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "policyVersion: is required"),
        ('{"mode": "production", "mode": "development"}', "mode: this key appears twice"),
    ],
)
def test_an_empty_or_ambiguous_policy_is_refused(load, text, said):
    with pytest.raises(InputError, match=said):
        load(text)


def test_a_broken_json_file_is_not_taken_for_toml(tmp_path):
    (tmp_path / "policy.json").write_text("// ours\n{}")
    with pytest.raises(InputError, match="not valid JSON"):
        Policy.load(tmp_path / "policy.json")


def test_the_manuals_policy_loads_and_sets_every_key(load):
    manual = (Path(__file__).parents[2] / "docs/evidence.md").read_text()
    text = re.search("```toml\n(.*?)```", manual, re.DOTALL)[1]
    policy = load(text.replace("ed25519:...", KEY).replace("sha256:...", HASH))
    assert policy.model_fields_set == Policy.model_fields.keys()
