import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_spec.credentials import Credential
from hw_spec.dispatch import FOLDER_ARGS, HANDLER_ARGS, Dispatch
from hw_spec.manifest import LoadedManifest
from hw_supervisor import manifests
from hw_supervisor.operation.admit import judge
from hw_supervisor.operation.kinds import FOLDER_KINDS, KINDS
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.terms_cache import TermsCache

EXTRA = b"""
[operations.typo]
handler = "exec_argw"
workspace = "read"
networks = ["off"]

[operations.run_tests]
handler = "exec_argv"
workspace = "read"
networks = ["off"]
"""
MANIFEST = LoadedManifest.parse(manifests.shipped("development") + EXTRA, "").manifest
PROGRAMS = MANIFEST.runtimes["toolbox"].programs


def admitted(**fields):
    base = {"schemaVersion": 1, "orgId": "a", "runId": "r", "opId": "o", "op": "exec_argv", "args": {"argv": ["true"]}}
    return judge(Dispatch.from_wire(base | fields), MANIFEST)[1]


@pytest.mark.parametrize(
    ("fields", "reason", "advice"),
    [
        ({"op": "exec_arg"}, "unknown_operation", "did you mean 'exec_argv'"),
        ({"op": "typo"}, "handler_missing", "exec_argw"),
        ({"op": "run_tests", "args": {"shell": "ls"}}, "invalid_args", "no raw shell"),
        ({"runtime": "pyhton"}, "unknown_runtime", "did you mean 'python'"),
        ({"op": "run_tests", "network": "proxy-only"}, "network_not_allowed", "use one of: off"),
        ({"limits": {"pidsMax": 1025}}, "limit_above_ceiling", "limits.pidsMax: ask for at most 1024"),
        ({"limits": {"cpuMax": "5000 1000"}}, "limit_above_ceiling", "limits.cpuMax"),
        ({"executableAllowlist": ["true", "dd"]}, "allowlist_widened", "'dd'"),
        ({"executableAllowlist": ["/tmp/true"]}, "allowlist_widened", "/tmp/true"),
        ({"executableAllowlist": []}, "executable_not_allowed", "none"),
        ({"executableAllowlist": ["git"]}, "executable_not_allowed", "git"),
        ({"runtime": "python"}, "executable_not_allowed", "python3"),
        ({"args": {"argv": ["sh", "-c", "id"]}}, "executable_not_allowed", "no raw shell"),
        ({"args": {"argv": ["/workspace/output/true"]}}, "executable_not_allowed", "allowlist"),
        ({"args": {"argv": ["/usr/bin/../bin/true"]}}, "executable_not_allowed", "allowlist"),
        ({"args": {"argv": ["./true"]}}, "executable_not_allowed", "allowlist"),
    ],
)
def test_denials(fields, reason, advice):
    with pytest.raises(Ending, match=advice) as caught:
        admitted(**fields)
    assert (caught.value.reason, caught.value.reason.status) == (reason, "denied")


@pytest.mark.parametrize(
    ("mode", "models", "kinds"), [("development", FOLDER_ARGS, FOLDER_KINDS), ("production", HANDLER_ARGS, KINDS)]
)
def test_every_shipped_operation_has_a_handler(mode, models, kinds):
    operations = LoadedManifest.parse(manifests.shipped(mode), "").manifest.operations
    opted_into = {"session"} if mode == "production" else set()
    assert {entry.handler for entry in operations.values()} == models.keys() - opted_into
    assert {name: row.model for name, row in kinds.items()} == models


def test_an_artifact_operation_may_execute_nothing():
    policy = admitted(op="artifact_read", args={"path": "x"})
    assert (policy.runtime, policy.allowlist, policy.network, policy.writes_store) == (None, set(), "off", False)


def test_a_small_workspace_shrinks_its_parts():
    limits = admitted(limits={"workspaceMaxBytes": 8192}).caps.limits
    assert limits.workspace_output_max_bytes == limits.workspace_logs_max_bytes == 8192


@given(st.lists(st.sampled_from(PROGRAMS), max_size=5))
def test_a_dispatch_gets_exactly_the_part_of_the_allowlist_that_it_names(names):
    narrowed = admitted(executableAllowlist=["/usr/bin/true", *names]).allowlist
    assert set(narrowed) <= set(admitted().allowlist)
    assert {path.rpartition("/")[2] for path in narrowed} == {"true", *names}


def test_terms_that_are_kept_are_those_that_would_be_worked_out():
    """Each dispatch differs from the first in one field, and comes after it."""
    secret = Credential(hosts=["a.example"], orgs=["o"], secret_file="/secret")
    egress = MANIFEST.egress.model_copy(update={"hosts": ["a.example"]})
    manifest = MANIFEST.model_copy(update={"credentials": {"key": secret}, "egress": egress})
    first = {"schemaVersion": 2, "orgId": "o", "runId": "r", "opId": "p", "op": "exec_argv", "network": "proxy-only"}
    first |= {"args": {"argv": ["true"]}, "credentials": ["key"], "persistent": True}
    session = {"op": "session", "args": {}}
    others = [
        *({"orgId": "another"}, {"credentials": None}, {"network": "off"}, {"runtime": "python"}),
        *({"args": {"argv": ["unlisted"]}}, {"executableAllowlist": ["true"]}, {"limits": {"pidsMax": 9}}),
        *({"persistent": None}, {"folderLimits": {"maxEntries": 9}}, {"op": "artifact_list", "args": {}}),
        *(session, session | {"args": {"idleMs": 86_400_000}}),
    ]

    def outcome(fields, cache):
        try:
            return judge(Dispatch.from_wire(first | fields), manifest, cache)[1]
        except Ending as denial:
            return denial.reason

    granted = outcome({}, cache := TermsCache())
    assert outcome({"runId": "next", "opId": "next", "nonce": "new"}, cache) is granted
    for fields in others:
        assert granted != outcome(fields, cache) == outcome(fields, None), fields


def test_neither_large_dispatches_nor_many_are_kept():
    cache, ids = TermsCache(), {"schemaVersion": 2, "orgId": "o", "runId": "r", "opId": "p", "op": "exec_argv"}

    def terms(**fields):
        return judge(Dispatch.from_wire(ids | {"args": {"argv": ["true"]}} | fields), MANIFEST, cache)[1]

    large = {"executableAllowlist": ["/usr/bin/true"] * 256}
    assert terms(**large) is not terms(**large)
    first = terms()
    for number in range(64):
        terms(orgId=f"org-{number}")
    assert terms() is not first
