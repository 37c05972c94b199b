"""Lasting folders, on real daemons. What a folder holds is read from the host's disk, and not through the product."""

import hashlib
import os
import secrets
import stat
from pathlib import Path

import pytest

from hw_client.run import Run
from hw_client.stack import DevelopmentStack


class FolderRun(Run):
    def __init__(self, stack, run_id=None, org="acme", **options):
        super().__init__(stack.connect(), org, run_id, persistent=True, **options)
        self.stack = stack
        self.top = stack.root / "folders" / org / self.run_id / "run"

    def shell(self, script, **fields):
        return self.exec(["make", "--eval", f"all: ; @{script.replace('$', '$$')}"], **fields)

    def python(self, source, **fields):
        return self.exec(["python3", "-c", source], **fields)

    def must(self, script, **fields):
        result = self.shell(script, **fields)
        assert result.status == "ok", (result.message, result.stderr)
        return result

    def hash_on_disk(self):
        """By the words of docs/folders.md, with none of the product's code."""
        lines = []
        for path in self.top.rglob("*"):
            mode, name = path.lstat().st_mode, os.fsencode(path.relative_to(self.top))
            kind = {stat.S_IFREG: "f", stat.S_IFDIR: "d", stat.S_IFLNK: "l", stat.S_IFIFO: "p"}.get(stat.S_IFMT(mode))
            content = path.read_bytes() if kind == "f" else os.fsencode(os.readlink(path)) if kind == "l" else b""
            head = f"{kind} {mode & 0o777:03o} {hashlib.sha256(content).hexdigest()} "
            lines += [(name + b"/" * (kind == "d"), head.encode())] if kind else []
        return "sha256:" + hashlib.sha256(b"".join(head + name + b"\0" for name, head in sorted(lines))).hexdigest()


@pytest.fixture(scope="session")
def folder_run():
    return FolderRun


@pytest.fixture(scope="session")
def folder_stack():
    with DevelopmentStack() as started:
        yield started


@pytest.fixture
def run(folder_stack):
    with FolderRun(folder_stack) as opened:
        yield opened


@pytest.fixture
def first_uid():
    """Of a range that no other stack uses."""
    return 1_800_000_000 + 100 * secrets.randbelow(900_000)


@pytest.fixture(scope="session")
def changes():
    return lambda result: {change.path: change.kind for change in result.changes}


@pytest.fixture(scope="session")
def page():
    return (Path(__file__).parents[3] / "docs/folders.md").read_text()
