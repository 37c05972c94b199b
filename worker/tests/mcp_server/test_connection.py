"""A connection from its start to its end: which worker, which folders, what goes wrong, and what is left."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from hw_client import AsyncClient, Ledger
from hw_client.mcp_server.connection import Connection
from hw_client.mcp_server.local_folders import LocalFolders
from hw_client.mcp_server.workspace import Workspace
from hw_spec.dsse import SigningKey


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_with_nothing_configured_it_has_a_private_stack_and_leaves_nothing(
    connect, open_folder, tmp_path, eventually, processes_with
):
    (project := tmp_path / "project").mkdir()
    (project / "kept").write_text("1")
    (project / "edited").write_text("old")
    options, environment = ["--folder", project, "--output-dir", tmp_path / "out"], {"TMPDIR": str(open_folder)}
    with connect(*options, env=environment | {"XDG_STATE_HOME": str(open_folder)}, mode="legacy") as agent:
        agent.ok("edit_file", path="edited", old_text="old", new_text="new")
        assert tree(tmp_path / "out") == {"edited": "new"}
        agent.ok("run_program", argv=["sleep", "600.25"], background=True)
        (config,) = open_folder.glob("*/config.toml")
        assert (len(processes_with(str(config))) >= 2, len(processes_with("600.25"))) == (True, 1)
    eventually(lambda: not processes_with(str(project)))
    assert (processes_with(str(config)), processes_with("600.25"), os.listdir(open_folder)) == ([], [], [])
    assert (tree(project), tree(tmp_path / "out")) == ({"kept": "1", "edited": "old"}, {"edited": "new"})


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_server_that_is_killed_in_a_call_saves_its_work_and_closes_its_run(
    connect, variables, stack, tmp_path, eventually, processes_with, ending
):
    environment = variables(stack)
    code = "import os; os.mkdir('venv'); open('venv/f', 'w').write('work'); os.execvp('sleep', ['sleep', '600.%d'])"
    with connect("--output-dir", tmp_path, env=environment) as agent:
        agent.begin("run_program", argv=["python3", "-c", code % ending], timeout_seconds=600)
        eventually(lambda: processes_with(f"600.{ending}"))
        stats = {pid: Path(f"/proc/{pid}/stat").read_text().split() for pid in processes_with(str(tmp_path))}
        (started,) = (pid for pid, stat in stats.items() if int(stat[3]) == os.getpid())
        os.killpg(started, ending)
        eventually(lambda: not processes_with(str(tmp_path)))
    assert (tree(tmp_path), processes_with(f"600.{ending}")) == ({"venv/f": "work"}, [])
    with Ledger(Path(environment["XDG_STATE_HOME"], "humanwork-sandbox/ledger.sqlite3")) as ledger:
        outcomes = {row.op: row.outcome for row in ledger.rows()}
    assert [outcomes[op] for op in ("session", "folder_export", "run_close")] == ["succeeded"] * 3


def test_a_worker_whose_key_the_policy_lacks_runs_no_code(connect, variables, stack):
    with connect(env=variables(stack, trusted_keys=[SigningKey().public])) as agent:
        answer = agent.error("run_python", code="print(6 * 7)")
    assert "no more will run" in answer
    assert "\n42\n" not in answer


@pytest.mark.parametrize(
    ("arguments", "environment", "said"),
    [
        (["--folder", "/no/such"], {}, b"--folder: /no/such is not a folder"),
        (["--output-dir", "/etc/passwd"], {}, b"--output-dir: /etc/passwd is a file"),
        (["--policy", "p"], {}, b"No policy can trust"),
        ([], {"SANDBOX_WORKER_URL": "http://127.0.0.1:9"}, b"set SANDBOX_POLICY"),
        (["--policy", "/no/such"], {"SANDBOX_WORKER_URL": "http://127.0.0.1:9"}, b"/no/such"),
    ],
)
@pytest.mark.usefixtures("connect")
def test_bad_settings_are_refused_at_the_start(command, arguments, environment, said):
    done = command("hw-sandbox", "mcp", *arguments, env=environment)
    assert (done.returncode, done.stdout, said in done.stderr) == (125, b"", True), done.stderr


@pytest.fixture
def direct(tmp_path):
    """A connection without the protocol around it, which changes `tmp_path` in place."""
    with asyncio.Runner() as runner, contextlib.ExitStack() as ends:

        class Direct:
            def __init__(self, stack):
                self.client = AsyncClient(stack.url, stack.token, stack.connect().policy, ledger=None, retry_seconds=0)
                self.workspace = Workspace(self.client, "tests", {}, LocalFolders(tmp_path, tmp_path))
                self.connection = Connection(self.workspace)
                ends.callback(lambda: self.is_closed or self.close())
                self.is_closed = False

            def __call__(self, tool, **arguments):
                return runner.run(self.connection.call(tool, arguments, None)).as_text()

            def close(self):
                self.is_closed = True
                return runner.run(self.connection.close())

        yield Direct


def test_changes_reach_the_folder_after_each_call(direct, stack, tmp_path):
    subprocess.run("mkdir -p gone/__pycache__ d; touch gone/f gone/__pycache__/c d/f", shell=True, cwd=tmp_path)
    call = direct(stack)
    code = "import os, shutil; shutil.rmtree('gone'); shutil.rmtree('d'); open('d', 'w').write('1'); os.link('d', 'e')"
    assert "Not saved" not in call("run_python", code=code)
    assert (sorted(os.listdir(tmp_path)), tree(tmp_path)) == (["d", "e"], {"d": "1", "e": "1"})
    call("run_python", code="open('large', 'w').write('x' * 300_000)")
    assert (tmp_path / "large").stat().st_size == 300_000
    call("run_python", code="for n in range(300): open(f'n{n}', 'w').close()")
    assert len(os.listdir(tmp_path)) == 303
    call("write_file", path="venv/unlisted", content="2")
    call("write_file", path="venv/unlisted", content="3")
    assert (tmp_path / "venv/unlisted").read_text() == "3"
    assert call.close()


def test_what_the_user_has_changed_stays_and_the_models_version_is_kept(direct, stack, tmp_path, capsys):
    call = direct(stack)
    call("write_file", path="both", content="first")
    (tmp_path / "both").write_text("the user's")
    assert call("write_file", path="both", content="the model's").endswith("read-only there: both")
    assert (call.close(), tree(tmp_path)) == (False, {"both": "the user's"})
    kept = Path(capsys.readouterr().err.split("version is in ")[1].strip())
    assert subprocess.check_output(["tar", "-xOf", kept, "both"]) == b"the model's"
    kept.unlink()
    kept.parent.rmdir()


def test_a_session_that_has_ended_is_followed_by_a_new_one(direct, stack):
    call = direct(stack)
    call("run_python", code="x = 1; open('f', 'w').write('kept')")
    stack.connect().cancel(*call.workspace._session.dispatch.key)
    call.workspace.is_in_doubt = True  # as after a call in which it ended
    answer = call("run_python", code="print(open('f').read()); x")
    assert all(words in answer for words in ("\nkept\n", "NameError", "new session, since the last one ended"))


def test_it_goes_on_after_a_crash_and_after_the_loss_of_its_run(direct, own_stack, tmp_path):
    call = direct(stack := own_stack())
    call("write_file", path="f", content="kept")
    stack.processes["supervisor"].kill()
    stack.processes["supervisor"].wait()
    stack.processes["supervisor"].stdin.close()
    assert "Next: " in call("read_file", path="f")
    stack.start("supervisor")
    stack.connect().close()
    answer = call("read_file", path="f")
    assert all(words in answer for words in ("\nkept\n", "new session", "was interrupted")), answer

    stack.connect().cancel(*call.workspace._session.dispatch.key)
    stack.connect().run("tests", call.workspace.run.run_id, persistent=True).close()
    call.workspace.is_in_doubt = True
    assert "has lost the folder" in call("read_file", path="f")
    assert "\nkept\n" in call("read_file", path="f")


def test_after_rejected_evidence_nothing_runs_and_nothing_is_saved(direct, stack, tmp_path):
    call = direct(stack)
    call("run_program", argv=["mkdir", "-p", "venv/unlisted"])  # no call lists this, so it would be saved at the end
    policy = call.client.policy
    call.client._dispatcher.policy = policy.model_copy(update={"trusted_keys": [SigningKey().public]})
    stack.connect().cancel(*call.workspace._session.dispatch.key)
    assert "no more will run" in call("list_files")
    call.client._dispatcher.policy = policy
    assert "no more will run" in call("list_files")
    call.workspace._session = None  # it would raise the rejection again, and so hide whether the connection remembers
    assert (call.close(), os.listdir(tmp_path / "venv")) == (False, [])


@pytest.mark.usefixtures("connect")
def test_the_setting_in_the_manual_names_the_command():
    page = (Path(__file__).parents[3] / "docs/mcp.md").read_text()
    (server,) = json.loads(page.split("```json\n")[1].split("```")[0])["mcpServers"].values()
    usage = subprocess.check_output([Path(sys.executable).parent / server["command"], *server["args"], "--help"])
    assert b"Model Context Protocol" in usage
