"""Every test here uses the package as a customer has it: packed by npm, and installed in an empty project."""

import json
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from .clients import NodeProcess
from .relay import Relay

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    subprocess.run(["npm", "pack", "--silent", "--pack-destination", folder], cwd=HERE.parent, check=True)
    (folder / "package.json").write_text(json.dumps({"private": True, "type": "module"}))
    options = ["--prefer-offline", "--no-audit", "--no-fund", "--ignore-scripts"]
    subprocess.run(["npm", "install", *options, *folder.glob("*.tgz")], cwd=folder, check=True)
    for script in HERE.glob("*.mjs"):
        shutil.copy(script, folder)
    return folder


@pytest.fixture(scope="session")
def node(project):
    argv, pipe = ["node", project / "driver.mjs"], subprocess.PIPE
    with subprocess.Popen(argv, stdin=pipe, stdout=pipe, encoding="utf-8") as process:
        yield NodeProcess(process)
        process.kill()


@pytest.fixture(scope="session")
def policy(stack):
    key = stack.connect().health().receipt_key
    return {"policyVersion": 1, "mode": "development", "trustedKeys": [key], "allowSessions": True}


@pytest.fixture
def relay(stack):
    with Relay(stack) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
