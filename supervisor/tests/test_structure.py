"""What docs/architecture.md says of the supervisor's code. import-linter holds the layers."""

import ast
import json
import re
from pathlib import Path

import pytest

from hw_spec.config import SupervisorConfig
from hw_spec.dispatch import HANDLER_ARGS, Dispatch
from hw_spec.policy import Policy
from hw_spec.verifier import verify
from hw_supervisor import manifests
from hw_supervisor.daemon.supervisor import Supervisor
from hw_supervisor.host.binaries import PACKAGE
from hw_supervisor.operation import release, values
from hw_supervisor.operation.kinds import KINDS
from hw_supervisor.operation.perform import perform

ARCHITECTURE = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}


def files_with(is_wanted):
    return {name for name, source in SOURCES.items() if any(map(is_wanted, ast.walk(ast.parse(source))))}


def test_no_assert_stands_in_for_a_type():
    assert files_with(lambda node: isinstance(node, ast.Assert)) == set()


@pytest.mark.parametrize(
    ("call", "homes"),
    [
        ("Released", {"operation/release.py"}),
        ("Cleanup", {"operation/release.py"}),
        ("parts.key.sign_to_wire", {"operation/result.py", "operation/session/receipt.py"}),
    ],
)
def test_only_these_modules_may_make_it(call, homes):
    assert files_with(lambda node: isinstance(node, ast.Call) and ast.unparse(node.func) == call) == homes


def test_the_values_between_the_steps_are_frozen():
    steps = (
        values.Admitted,
        values.Planned,
        values.Held,
        values.Exited,
        values.Finished,
        values.NeverRan,
        release.Released,
    )
    assert all(step.__dataclass_params__.frozen for step in steps)


def test_only_the_tables_of_operations_and_of_calls_know_their_arguments():
    models = {model.__name__ for model in HANDLER_ARGS.values()}
    knowing = files_with(lambda node: isinstance(node, ast.alias) and node.name in models)
    assert knowing == {f"operation/kinds/{name}.py" for name in KINDS} | {"operation/session/table.py"}


def test_the_map_names_every_folder_and_counts_the_privileged_lines():
    folders = {name.partition("/")[0] for name in SOURCES if "/" in name}
    assert [folder for folder in folders if f"`{folder}/`" not in ARCHITECTURE] == []
    stated = int(re.search(r"about ([\d,]+) lines of Python", ARCHITECTURE)[1].replace(",", ""))
    assert stated == pytest.approx(sum(source.count("\n") for source in SOURCES.values()), rel=0.05)


def test_the_kind_of_operation_that_the_docs_add_works(open_folder, monkeypatch):
    section = ARCHITECTURE.partition("## Adding a kind of operation")[2]
    module, entry = (re.search(f"```{language}\n(.*?)```", section, re.DOTALL)[1] for language in ("python", "toml"))
    exec(module, added := {"__name__": __name__})
    monkeypatch.setitem(KINDS, "python_eval", added["PythonEvalKind"])
    (manifest := open_folder / "manifest.toml").write_bytes(manifests.shipped("development") + entry.encode())
    config = SupervisorConfig(mode="development", root=str(open_folder / "root"), manifest=str(manifest), pool_size=0)
    sent = {"schemaVersion": 2, "orgId": "o", "runId": "r", "opId": "p", "op": "python_eval"}
    sent["args"] = {"expression": "6 * 7"}
    with Supervisor(config) as supervisor:
        request = values.Request(*Dispatch.with_hash(json.dumps(sent).encode()))
        request.control.callers.append(type("Caller", (), {"is_gone": lambda _: False})())
        signed = perform(supervisor.parts, supervisor.scheduler, request).result
    policy = Policy(policy_version=1, mode="development", trusted_keys=[supervisor.parts.key.public])
    assert verify(json.loads(b"".join(signed.pieces())), sent, policy).stdout == "42\n"
