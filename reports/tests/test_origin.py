"""A wheel is a report's subject only if it holds exactly what is installed."""

import tomllib
import zipfile
from importlib import import_module
from pathlib import Path

import pytest

import hw_spec
from hw_reports import origin
from hw_spec.hashing import digest

STEM = f"humanwork_sandbox-{hw_spec.__version__}"
UNIT = f"{STEM}.data/data/share/humanwork-sandbox/hw-supervisor.service"


@pytest.fixture(scope="module")
def contents():
    found = {name: path.read_bytes() if path else b"" for name, path in origin._beside_the_packages().items()}
    for name in origin._installed():
        package, _, rest = name.partition("/")
        found[name] = Path(import_module(package).__path__[0], rest).read_bytes()
    return found


def pack(folder, contents, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(folder / "a.whl", "w", compression) as wheel:
        for name, data in contents.items():
            wheel.writestr(name, data)
    return folder / "a.whl"


def test_the_installed_files_are_a_subject(contents, tmp_path):
    path = pack(tmp_path, contents)
    assert origin.wheel(path).hash == digest(path.read_bytes())
    with zipfile.ZipFile(path, "a") as wheel, pytest.warns(UserWarning, match="Duplicate"):
        wheel.writestr(UNIT, contents[UNIT])
    assert "two files of one name" in origin.wheel(path)
    assert f"such as {UNIT}" in origin.wheel(pack(tmp_path, {n: data for n, data in contents.items() if n != UNIT}))


def test_every_package_of_the_wheel_is_compared():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    packed = {Path(folder).name for folder in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    assert {name.partition("/")[0] for name in origin._installed()} == packed


@pytest.mark.parametrize(
    "name",
    ["hw_spec/more.py", "extra.pth", UNIT, f"{STEM}.data/purelib/extra.pth", f"{STEM}.dist-info/entry_points.txt"],
)
def test_one_other_file_is_another_wheel(contents, tmp_path, name):
    assert f"1 files differ, such as {name}" in origin.wheel(pack(tmp_path, contents | {name: b"# other"}))


@pytest.mark.parametrize("compression", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_damaged_archive_is_no_wheel(tmp_path, compression):
    path = pack(tmp_path, {"hw_spec/a.py": bytes(range(256))}, compression)
    data = path.read_bytes()
    for damaged in (data[:50] + b"\xff" * 20 + data[70:], b"no archive"):
        path.write_bytes(damaged)
        assert "is not a wheel" in origin.wheel(path)
