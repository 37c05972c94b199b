"""Fixtures that every package's tests share. They all drive real daemons."""

import contextlib
import gc
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import settings

import warm_start
from hw_client.client import Client, WorkerError
from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_supervisor import manifests

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")

#: The lab sets this on the kernel's command line, so no variable can aim a crash test at a real host.
IN_LAB = "humanwork.lab" in Path("/proc/cmdline").read_text().split()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every command anew; see probes/warm_start.py")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported and collected lives to the end, so Python need not search it for garbage again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "client" in item.fixturenames:
            item.add_marker("any_worker")
    if IN_LAB:
        # Some tests restart the deployed daemons. So all that use those share a process, and the restarts come last.
        items.sort(key=lambda item: bool(item.get_closest_marker("alone")))
        for item in items:
            if any(map(item.get_closest_marker, ("any_worker", "host", "alone"))):
                item.add_marker(pytest.mark.xdist_group("deployed"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("root") and os.geteuid() != 0:
        pytest.skip("needs root")
    if item.get_closest_marker("lab") and not IN_LAB:
        pytest.skip("runs only in the lab: nox -s lab")
    scenario = item.get_closest_marker("scenario")
    if scenario and not (IN_LAB and os.environ.get("HUMANWORK_LAB_SCENARIO") == scenario.args[0]):
        pytest.skip(f"runs only in the lab: nox -s lab_{scenario.args[0]}")
    if (slow := item.get_closest_marker("by_name")) and slow.args[0] not in item.config.option.keyword:
        pytest.skip(f"runs only by name: nox -s lab -- -k {slow.args[0]}")
    if item.get_closest_marker("host") and not _is_eligible():
        why = "NO_GO: SANDBOX_WORKER_URL names no ready worker in qualification mode"
        pytest.fail(why) if IN_LAB else pytest.skip(why)


def _named_worker():
    url = os.environ.get("SANDBOX_WORKER_URL")
    return url and Client.for_development(url, os.environ.get("SANDBOX_WORKER_TOKEN", ""))


def _is_eligible():
    with contextlib.suppress(WorkerError):
        client = _named_worker()
        return client and (health := client.health()).ready and health.mode == "qualification"


@pytest.fixture(scope="session", autouse=True)
def _no_real_ledger(tmp_path_factory):
    """A client that is given no ledger keeps one here, and not in the home or the ledger of whoever runs the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.delenv("SANDBOX_LEDGER", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _servers(request):
    servers = warm_start.Servers()
    with contextlib.nullcontext() if request.config.option.cold else servers.installed():
        yield servers


@pytest.fixture(autouse=True)
def _cold_if_marked(request, _servers):
    _servers.is_on = not request.node.get_closest_marker("cold")
    yield
    _servers.is_on = True


@pytest.fixture(scope="session")
def in_lab():
    return IN_LAB


@pytest.fixture(scope="session")
def stack():
    with DevelopmentStack() as started:
        started.connect()
        yield started


@pytest.fixture(scope="session")
def client(request):
    """The worker that the environment names, as in the lab, or else the shared development stack."""
    return _named_worker() or request.getfixturevalue("stack").connect()


class ToolboxRun(Run):
    """A deployed worker's default runtime is not the toolbox."""

    def exec(self, *arguments, **fields):
        return super().exec(*arguments, **{"runtime": "toolbox"} | fields)


@pytest.fixture
def run(client):
    return ToolboxRun(client, "tests")


@pytest.fixture
def python(run):
    """Runs Python source in the test's run."""
    return lambda source, **fields: run.exec(["python3", "-c", source], **fields)


@pytest.fixture
def open_folder():
    """Unlike tmp_path, a folder that a leased uid can reach."""
    folder = Path(tempfile.mkdtemp(prefix="hw-test-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def own_stack(open_folder):
    """Starts a stack for this test alone. `edits` are replacements in the development manifest."""
    with contextlib.ExitStack() as stacks:

        def start(edits=None, append="", root=None, kind=DevelopmentStack, **settings):
            if edits or append:
                text = manifests.shipped("development").decode()
                for old, new in (edits or {}).items():
                    assert old in text
                    text = text.replace(old, new)
                (open_folder / "manifest.toml").write_text(text + append)
                settings["manifest"] = str(open_folder / "manifest.toml")
            return stacks.enter_context(kind(root, settings=settings))

        yield start


@pytest.fixture
def team_probe(tmp_path):
    """Writes a team's probe, by default one that reads the canary, and returns its folder. `keys` go in its TOML."""

    def write(name="own", script='cat "$1" && echo && echo OK || echo no', folder="our-probes", **keys):
        (place := tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (place / f"{name}.sh").write_text(f"#!/bin/sh\n{script}\n")
        usual = {"probeVersion": 1, "threat": "ours", "wall": "mount namespace", "program": f"{name}.sh"}
        keys = usual | {"args": ["{canary}"], "confined": "no", "control": "OK"} | keys
        (place / f"{name}.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))
        return place

    return write


@pytest.fixture(scope="session")
def eventually():
    def wait(condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.02)
        return value

    return wait


@pytest.fixture(scope="session")
def stopped(eventually):
    """Keeps a process stopped. `kill` returns before its threads have stopped, and one of them could still answer."""

    def has_stopped(pid):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has just ended
            return all("\nState:\tT" in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))

    @contextlib.contextmanager
    def stop(pid):
        os.kill(pid, signal.SIGSTOP)
        try:
            eventually(lambda: has_stopped(pid))
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    return stop


@pytest.fixture(scope="session")
def processes_with():
    """The pids of the processes that have this exact argument."""

    def find(argument):
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                if argument.encode() in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
        return found

    return find


@pytest.fixture(scope="session")
def command():
    """Runs one of our installed commands, away from any worker that the environment names."""

    def call(name, *arguments, stdin=b"", env=None, **options):
        clean = {key: value for key, value in os.environ.items() if not key.startswith(("SANDBOX_", "HUMANWORK_"))}
        argv = [Path(sys.executable).parent / name, *map(str, arguments)]
        done = subprocess.run(argv, input=stdin, capture_output=True, env=clean | (env or {}), **options)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        return done

    return call
