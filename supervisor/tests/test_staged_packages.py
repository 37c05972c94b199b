"""The packages that the supervisor copies and runs elsewhere, and never imports."""

import ast
import shutil
import subprocess
import sys

import pytest

from hw_supervisor.host import binaries

#: Each package, and the libraries that are copied beside it.
STAGED = {"hw_egress": {"h11"}, "hw_guest": set(), "hw_helpers": {"rfc8785"}}


@pytest.mark.parametrize("package", STAGED)
def test_it_imports_only_what_is_staged_with_it(package):
    trees = [ast.parse(path.read_text()) for path in binaries.package_folder(package).rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {package} == STAGED[package]


@pytest.mark.parametrize("file", ["hw_egress/rules.py", "hw_guest/browser/element.js", "hw_helpers/browser_report.py"])
def test_the_build_id_covers_it_and_none_of_it_is_run(tmp_path, file):
    package = file.partition("/")[0]
    shutil.copytree(binaries.package_folder(package), tmp_path / package)

    def build_id():
        script = f"import {binaries.__name__} as binaries; print(binaries.build_id())"
        return subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).strip()

    assert build_id() == binaries.build_id()
    (tmp_path / file).write_text("changed")
    changed = build_id()
    (tmp_path / package / "__init__.py").write_text("raise SystemExit('it was imported')")
    assert len({binaries.build_id(), changed, build_id()}) == 3
