"""Who could change a path, on real files."""

import os
import tempfile
from pathlib import Path

import pytest

from hw_spec.ownership import opening

NOBODY = 65534


@pytest.fixture
def closed():
    """A folder that only root can change, as can every folder above it."""
    with tempfile.TemporaryDirectory(prefix="hw-ownership-", dir="/var/lib") as folder:
        (Path(folder) / "folder").mkdir(0o755)
        (Path(folder) / "folder/file").touch(0o644)
        yield Path(folder)


def test_the_systems_own_files_are_roots():
    assert [opening(Path(path)) for path in ("/", "/usr/bin/env", "/usr/../etc/passwd", "/usr/absent/too")] == [
        None
    ] * 4


@pytest.mark.root
@pytest.mark.parametrize("name", ["", "folder", "folder/file"])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda path: path.chmod(0o775), "can be changed by its group"),
        (lambda path: path.chmod(0o757), "can be changed by every user"),
        (lambda path: os.chown(path, NOBODY, 0), f"belongs to the user {NOBODY}"),
    ],
)
def test_each_part_of_the_way_counts(closed, name, change, said):
    assert opening(closed / "folder/file") is None
    change(closed / name)
    assert opening(closed / "folder/file") == opening(closed / "folder/file", allow_sticky=True)
    fix = "use a trusted copy that only root can change" if name == "folder/file" else "keep it outside that folder"
    assert opening(closed / "folder/file") == f"{closed / name} {said} ({fix})"


@pytest.mark.root
def test_another_owner_counts_only_if_the_caller_trusts_it(closed):
    os.chown(closed / "folder", NOBODY, 0)
    assert opening(closed / "folder/file", trusted_uid=NOBODY) is None
    assert "belongs to" in opening(closed / "folder/file", trusted_uid=NOBODY - 1)


@pytest.mark.root
def test_a_missing_path_is_judged_by_who_could_create_it(closed):
    (closed / "dangling").symlink_to("folder/absent/below")
    missing = [closed / name for name in ("folder/absent", "folder/absent/below", "folder/file/below", "dangling")]
    assert [opening(path) for path in missing] == [None] * 4
    (closed / "folder").chmod(0o777)
    assert all("folder can be changed" in opening(path) for path in missing)


@pytest.mark.root
def test_a_sticky_folder_protects_only_what_exists_and_only_if_the_caller_allows_it(closed):
    sticky = closed / "folder"
    sticky.chmod(0o1777)
    assert opening(sticky / "file") == f"{sticky} can be changed by every user (keep it outside that folder)"
    assert opening(sticky / "file", allow_sticky=True) is None
    (sticky / "dangling").symlink_to("absent")
    for name in ("", "absent", "absent/../file", "dangling"):
        assert opening(sticky / name) == opening(sticky / name, allow_sticky=True) == opening(sticky / "file")
    os.chown(sticky, NOBODY, 0)
    assert "can be changed" in opening(sticky / "file", trusted_uid=NOBODY, allow_sticky=True)


@pytest.mark.root
def test_links_are_followed_as_the_kernel_follows_them(closed, monkeypatch):
    (closed / "folder/inner").mkdir(0o755)
    (closed / "inner").symlink_to(closed / "folder/inner")
    (closed / "file").touch(0o644)
    monkeypatch.chdir(closed)
    assert opening(Path("inner/../file")) is None
    (closed / "folder/file").chmod(0o666)
    assert opening(Path("inner/../file")).startswith(f"{closed}/folder/file can be changed")
    (closed / "folder").chmod(0o777)
    assert opening(closed / "inner").startswith(f"{closed}/folder can be changed")


@pytest.mark.root
def test_a_path_that_cannot_be_examined_does_not_pass(closed):
    (closed / "loop").symlink_to("loop")
    assert "cannot be examined: Too many levels" in opening(closed / "loop")
    assert "cannot be examined: File name too long" in opening(closed / ("x" * 300))
