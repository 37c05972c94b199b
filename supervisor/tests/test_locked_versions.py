"""The package and the wheel's instructions install the versions that the tests ran on."""

import re
import tomllib
from pathlib import Path

import pytest

import hw_spec

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not (ROOT / "requirements.lock").exists(), reason="needs the checkout")


def locked(path):
    entries = re.split(r"\n(?=\w)", (ROOT / path).read_text())
    return {entry.split()[0]: set(re.findall(r"sha256:\w+", entry)) for entry in entries}


def test_the_shipped_requirements_are_the_locked_ones():
    shipped, tested = locked("supervisor/deploy/requirements.txt"), locked("requirements.lock")
    assert shipped == {pin: tested.get(pin) for pin in shipped}
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {re.match(r"[\w-]+", each)[0] for each in wanted} <= {pin.partition("==")[0] for pin in shipped}


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("debian/changelog", "humanwork-sandbox ({})"),
        ("docs/deploy.md", "RELEASE=/opt/humanwork-sandbox/{}\n"),
        ("supervisor/deploy/kubernetes/daemonset.yaml", "humanwork-sandbox:{}\n"),
        ("worker/typescript/package.json", '"version": "{}"'),
    ],
)
def test_everything_has_this_releases_version(path, text):
    assert text.format(hw_spec.__version__) in (ROOT / path).read_text()
