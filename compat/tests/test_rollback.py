"""The released build starts on a root that today's code has used, and never serves stale files."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, field

import pytest

from baseline import service
from hw_client import Client, WorkerError
from hw_client.stack import DevelopmentStack

HASH_ALL = """
import hashlib, json, pathlib
top = pathlib.Path("/workspace/input")
files = [path for path in top.rglob("*") if path.is_file()]
print(json.dumps({str(path.relative_to(top)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}))
"""
RANDOM = {"argv": ["python3", "-c", "import os; print(os.urandom(8).hex())"]}


def dispatch(run_id, op_id, op, args, version=1):
    ids = {"schemaVersion": version, "orgId": "acme", "runId": run_id, "opId": op_id}
    return json.dumps(ids | {"op": op, "args": args})


@dataclass
class Written:
    """A run, with the content that each of its files should have."""

    run_id: str
    store_id: str = None
    files: dict = field(default_factory=dict)

    def open(self, client):
        run = client.run("acme", self.run_id)
        run.store_id = self.store_id
        return run

    def fill(self, client, count):
        source = f"[open(f'f{{n}}', 'w').write(str(n)) for n in range({count})]"
        self.store_id = self.open(client).exec(["python3", "-c", source]).store_id
        self.files = {f"f{n}": str(n) for n in range(count)}
        return self

    def change(self, client, content):
        """Replaces a file, adds one, and lets a folder take a file's name."""
        for path in ("f0", f"added-{content}", "f1/inner"):
            self.open(client).write(path, content)
            self.files[path] = content
        self.files.pop("f1", None)

    def answers(self, client):
        """How a program, a list and a read each end. One that is `ok` must show the latest files."""
        run = self.open(client)
        wanted = {path: hashlib.sha256(content.encode()).hexdigest() for path, content in self.files.items()}
        program, listing = run.exec(["python3", "-c", HASH_ALL]), run.dispatch("artifact_list", {})
        read = run.dispatch("artifact_download", {"path": "f0"})
        if program.status == "ok":
            assert json.loads(program.stdout) == wanted
        if listing.status == "ok":
            assert {file["path"]: file["sha256"].removeprefix("sha256:") for file in listing.payload["files"]} == wanted
        if read.status == "ok":
            assert run.read("f0").decode() == self.files["f0"]
        return {result.reason or "ok" for result in (program, listing, read)}


@contextlib.contextmanager
def todays_stack(root, ending):
    with DevelopmentStack(root) as stack:
        yield stack
        if ending == "SIGKILL":
            stack.processes["supervisor"].kill()
        else:
            stack.drain()


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_an_upgrade_a_rollback_and_a_second_upgrade(released, open_folder, ending):
    root = open_folder / "root"
    with released.up("--root", root) as worker:
        client = Client.for_development(worker.url, worker.token)
        key = client.health().receipt_key
        runs = [Written("old-small").fill(client, 3), Written("old-large").fill(client, 250)]

    with todays_stack(root, ending) as stack:
        client = stack.connect()
        runs += [Written("new-small").fill(client, 3), Written("new-large").fill(client, 250)]
        for run in runs:
            run.change(client, "upgraded")
        sent = [dispatch(run.run_id, f"v{n}", "exec_argv", RANDOM, n) for run in runs for n in (1, 2)]
        kept = {each: service.send(stack.url, stack.token, each) for each in sent}
        closed = Written("closed").fill(client, 250)
        closed.change(client, "upgraded")
        closed.open(client).close()
        client.cancel("acme", "new-small", "barred")

    with released.up("--root", root) as worker:
        client = Client.for_development(worker.url, worker.token)
        assert client.health().receipt_key == key
        version_1 = {each: result for each, result in kept.items() if json.loads(each)["schemaVersion"] == 1}
        assert {each: service.send(worker.url, worker.token, each) for each in version_1} == version_1
        # The ids of a version 2 dispatch stay taken, so it cannot run again as version 1.
        again = dispatch("new-small", "v2", "exec_argv", RANDOM).encode()
        assert service.request(worker.url, "POST", "/v1/sandbox/ops", again, worker.token)[0] == 409
        assert client.run("acme", "new-small").exec(["true"], op_id="barred").status == "cancelled"
        assert closed.answers(client) == {"run_store_lost"}
        for run in runs:
            answers = run.answers(client)
            if answers == {"run_store_lost"} and ending == "SIGKILL" and len(run.files) > 200:
                assert client.run("acme", run.run_id).exec(["true"]).reason == "run_store_lost"
            else:
                assert answers == {"ok"}, run.run_id
                run.change(client, "rolled-back")

    with todays_stack(root, "SIGTERM") as stack:
        client = stack.connect()
        assert [run.answers(client) for run in runs] == [{"ok"}] * len(runs)
        assert {each: service.send(stack.url, stack.token, each) for each in kept} == kept


@pytest.mark.parametrize("ending", ["SIGTERM", "SIGKILL"])
def test_a_lasting_folder_is_lost_to_the_released_build_and_whole_after_it(released, open_folder, ending):
    root = open_folder / "root"
    with todays_stack(root, ending) as stack:
        first = stack.connect().run("acme", "lasting", persistent=True).write("f0", "kept")

    with released.up("--root", root) as worker:
        client = Client.for_development(worker.url, worker.token)
        assert Written("lasting").answers(client) == {"run_store_lost"}
        assert Written("other").fill(client, 3).answers(client) == {"ok"}
        with pytest.raises(WorkerError, match="schemaVersion 2"):
            client.run("acme", persistent=True).exec(["true"])

    with todays_stack(root, "SIGTERM") as stack:
        run = stack.connect().run("acme", "lasting", persistent=True)
        assert (run.read("f0"), run.tree_hash) == (b"kept", first.tree_hash_after)
