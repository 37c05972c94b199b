"""What the server does on its own machine with whatever a sandbox sends. None of it needs the SDK."""

import importlib.metadata
import io
import os
import struct
import tarfile

import pytest

from hw_client import InputError
from hw_client.mcp_server import images
from hw_client.mcp_server.local_folders import LocalFolders


def archive(*members):
    """Each member is a path, and a file's bytes, a link's target, None for a folder, or a hard link's in a list."""
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for path, what in members:
            member = tarfile.TarInfo(path)
            if isinstance(what, bytes):
                member.size = len(what)
            elif what is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            elif isinstance(what, str):
                member.type, member.linkname = tarfile.SYMTYPE, what
            else:
                member.type, member.linkname = tarfile.LNKTYPE, what[0]
            tar.addfile(member, io.BytesIO(what) if isinstance(what, bytes) else None)
    data.seek(0)
    return data


@pytest.fixture
def project(tmp_path):
    for name in ("project/.git", "outside"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "project/.git/config").write_text("mine")
    (tmp_path / "project/exit").symlink_to("../outside")
    yield tmp_path / "project"
    assert os.listdir(tmp_path / "outside") == []


def started(source, destination):
    (local := LocalFolders(source, destination)).pack(io.BytesIO())
    return local


@pytest.mark.parametrize("path", ["../outside/f", "d/../../outside/f", "{}/outside/f"])
def test_a_path_that_leaves_the_folder_is_refused(project, path):
    with pytest.raises(InputError, match="must stay below"):
        started(project, project).save(archive((path.format(project.parent), b"x")), [])


def test_nothing_is_written_through_a_link_and_the_rest_is_saved(project):
    assert started(project, project).save(archive(("exit/f", b"x"), ("g", b"y")), []).conflicts == ["exit/f"]
    assert (project / "g").read_bytes() == b"y"


def test_only_links_that_stay_inside_are_saved(project):
    links = {"abs": "/etc/passwd", "up": "../outside", "d/up": "../../outside", "chain": "self/../outside"}
    safe = {"self": ".", "d/in": "../f"}
    saved = started(project, project).save(archive(("d", None), *links.items(), *safe.items()), [])
    assert saved.withheld == sorted(links)
    assert {path for path in links | safe if (project / path).is_symlink()} == set(safe)


@pytest.mark.parametrize("path", [".git/config", ".git/hooks/pre-commit", "sub/.git", ".git/modules/a\nb/config"])
def test_what_git_would_obey_is_not_saved(project, path):
    saved = started(project, project).save(archive((path, b"theirs"), (".git/HEAD", b"ref")), [])
    assert saved.withheld == [path]
    assert sorted(os.listdir(project / ".git")) == ["HEAD", "config"]
    assert ((project / ".git/config").read_text(), (project / "sub").exists()) == ("mine", False)


def test_nor_is_it_saved_as_a_hard_link(project):
    started(project, project).save(archive(("f", b"theirs"), (".git/config", ["f"])), [".git/config"])
    assert (project / "f").stat().st_nlink == 1


def test_another_folder_gets_only_the_changes_and_keeps_its_own_files(tmp_path):
    for folder, files in {"in": ("same", "edited", "removed"), "out": ("own",)}.items():
        (tmp_path / folder).mkdir()
        for name in files:
            (tmp_path / folder / name).write_text("old")
            (tmp_path / folder / name).chmod(0o644)
    local = started(tmp_path / "in", tmp_path / "out")
    assert local.save(archive(("same", b"old"), ("edited", b"1"), ("own", b"1"), ("new", b"1"))).conflicts == ["own"]
    assert local.save(archive(("edited", b"2")), ["edited", "new"]).conflicts == []
    assert {path.name: path.read_text() for path in (tmp_path / "out").iterdir()} == {"edited": "2", "own": "old"}
    assert len(os.listdir(tmp_path / "in")) == 3


def png(width, filler=b""):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", width, 1) + filler + b"IEND\xaeB`\x82"


def jpeg(width):
    return b"\xff\xd8\xff\xe0\0\x02\xff\xc0\0\x08\x08" + struct.pack(">HH", 1, width) + b"\0\xff\xd9"


def test_only_a_whole_image_of_a_usable_size_is_shown():
    assert [images.checked(data).mime_type for data in (png(8000), jpeg(8000))] == ["image/png", "image/jpeg"]
    refused = [b"", b"<svg/>", png(0), png(8001), jpeg(8001), png(1)[:-1], jpeg(1)[:-1], png(1, bytes(1 << 20))]
    assert [images.checked(data) for data in refused] == [None] * len(refused)


def test_without_the_extra_the_command_says_how_to_get_it(command, tmp_path):
    """Where the SDK is installed, an old one's record takes its place."""
    if any(importlib.metadata.distributions(name="mcp")):
        (tmp_path / "mcp-1.9.0.dist-info").mkdir()
        (tmp_path / "mcp-1.9.0.dist-info/METADATA").write_text("Name: mcp\nVersion: 1.9.0\n")
    done = command("hw-sandbox", "mcp", env={"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, b"humanwork-sandbox[mcp]" in done.stderr) == (125, True)
