"""What the table of scenarios cannot hold: the types, the manual, the fixtures, and what only this client has."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
TSC = ROOT / "worker/typescript/node_modules/.bin/tsc"
#: `nox -s typescript` names the maintained versions.
NODES = ["node", *filter(None, os.environ.get("HUMANWORK_TEST_NODES", "").split(os.pathsep))]
MISUSES = """import { Client, type Result } from "@humanwork/sandbox";
const run = new Client().run("acme");
const result: Result = await run.exec(["true"], { limits: { timeoutMs: 1000 }, network: "off" });
// @ts-expect-error
await run.exec("ls -l");
// @ts-expect-error
await run.exec(["true"], { network: "on" });
// @ts-expect-error
result.status === "fine";
"""

on_each_node = pytest.mark.parametrize("program", NODES, ids=lambda path: Path(path).parent.parent.name or "on-PATH")


@pytest.fixture(scope="module")
def run_node(project, stack, policy):
    (project / "policy.json").write_text("\ufeff" + json.dumps(policy))
    variables = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token, "SANDBOX_POLICY": "policy.json"}

    def run(*argv):
        environment = {"PATH": os.environ["PATH"]} | variables
        done = subprocess.run(argv, cwd=project, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def compiled(project, run_node):
    """Strictly, and with the package's own declarations checked too."""
    (source,) = re.findall("```ts\n(.*?)```", (ROOT / "docs/typescript.md").read_text(), re.DOTALL)
    (project / "manual.ts").write_text(source)
    (project / "misuses.ts").write_text(MISUSES)
    run_node(TSC, "--strict", "--target", "es2022", "--module", "nodenext", "manual.ts", "misuses.ts")
    return "manual.js"


@on_each_node
def test_the_manuals_program(program, run_node, compiled):
    done = run_node(program, compiled)
    assert done.stdout == 'ok "a\\nb\\n"\n42\n'
    assert {line.split()[-1] for line in done.stderr.splitlines()} == {"pending", "succeeded"}


@on_each_node
def test_every_fixture_ends_as_expected(program, run_node):
    cases = list((ROOT / "evidence-fixtures").glob("*/expected.json"))
    found = json.loads(run_node(program, "fixtures.mjs", ROOT / "evidence-fixtures").stdout)
    assert found == {case.parent.name: json.loads(case.read_bytes())["violations"] for case in cases}


@on_each_node
def test_the_hook_the_streams_and_the_settings(program, run_node):
    assert "# fail 0" in run_node(program, "--test", "--test-reporter=tap", "own.test.mjs").stdout
