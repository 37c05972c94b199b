"""What `broadEtc` takes from the host's /etc, and what the build id covers."""

import hashlib
import shutil
import subprocess
import sys

import pytest

from hw_supervisor.host import binaries, kernel
from hw_supervisor.policy import hints
from hw_supervisor.policy.profile import Bind, RuntimeRoot
from hw_supervisor.runtimes import package_settings
from hw_supervisor.runtimes.binds import MountPolicy
from hw_supervisor.runtimes.etc import write_etc


def test_only_public_files_that_are_as_their_package_installed_them_come_along(open_folder, monkeypatch):
    etc = open_folder / "etc"
    installed = {
        **dict.fromkeys(("R/kept", "R/edited", "R/private", "R/obsolete", "closed/file", "ssh/config"), "a = 1\n"),
        **dict.fromkeys(("pam.d/login", "R/.netrc", "R/linked"), "a = 1\n"),
        "R/commented": "# password = example\n",
        "R/password": "db_password = 'decoy'\n",
        "R/login": "index = https://a:decoy@decoy.test/\n",
        "R/key": "-----BEGIN DECOY PRIVATE KEY-----\n",
    }
    for name, text in (installed | {"R/generated": "b\n", "R/added": "decoy", "R/edited": "a = decoy\n"}).items():
        (etc / name).parent.mkdir(parents=True, exist_ok=True)
        (etc / name).write_text(text)
    (etc / "R/private").chmod(0o640)
    (etc / "closed").chmod(0o750)
    (etc / "R/linked").unlink()
    for name, target in {
        "linked": "../closed/file",
        "to-kept": "kept",
        "to-added": "added",
        "to-usr": "/usr/bin",
    }.items():
        (etc / "R" / name).symlink_to(target)

    def md5(text):
        return hashlib.md5(text.encode()).hexdigest()

    rows = [f" /etc/{name} {md5(text)}{' obsolete' * (name == 'R/obsolete')}\n" for name, text in installed.items()]
    (open_folder / "status").write_text("Package: r\nConffiles:\n" + "".join(rows))
    (open_folder / "hashfile").write_text(md5("b\n") + "  /etc/R/generated\n")
    monkeypatch.setattr(package_settings, "_DPKG", open_folder / "status")
    monkeypatch.setattr(package_settings, "_UCF", open_folder / "hashfile")
    found = package_settings.read(MountPolicy("/var/lib/root").forbids, str(etc))
    assert set(found) == {f"/etc/R/{name}" for name in ("kept", "commented", "generated", "to-kept", "to-usr")}


def test_a_setting_is_written_through_no_link_and_is_in_the_hash(tmp_path):
    for name in ("decoy", "source"):
        (tmp_path / name).mkdir()
    (tmp_path / "source/link").symlink_to(tmp_path / "decoy")
    copies = (Bind("/etc/app", str(tmp_path / "source")),)
    hashes = {
        write_etc(tmp_path / text, RuntimeRoot("r", copies=copies, settings={"/etc/app/link/f": b"", "/etc/f": data}))
        for text, data in (("one", b"1"), ("two", b"2"))
    }
    assert (len(hashes), list((tmp_path / "decoy").iterdir())) == (2, [])


LOADED = """
import sys
import hw_supervisor.cli, hw_supervisor.network.firewall, hw_supervisor.network.links, pyroute2
from hw_supervisor.sandbox import seccomp
seccomp.compile_filter()
hw_supervisor.cli.app.parse_args(["serve"])
files = {name: getattr(module, "__file__", None) or "" for name, module in sys.modules.items()}
print(*{name.partition(".")[0] for name, file in files.items() if "-packages/" in file and not name.startswith("hw_")})
"""


def test_the_build_id_names_every_library_that_the_daemon_loads():
    def loaded(source):
        return set(subprocess.check_output([sys.executable, "-c", source], text=True).split())

    at_start = loaded("import sys; print(*sys.modules)")
    assert "pydantic_core" in loaded(LOADED) - at_start <= set(binaries.LIBRARIES)


@pytest.mark.parametrize("part", ["library", "interpreter", "standard library"])
def test_the_build_id_changes_with(part, tmp_path, monkeypatch):
    (tmp_path / "library").mkdir()
    (tmp_path / "standard").mkdir()
    files = {"library": "library/__init__.py", "interpreter": "python", "standard library": "standard/os.py"}
    for name in files.values():
        shutil.copy(__file__, tmp_path / name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(binaries, "LIBRARIES", ("library",))
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    monkeypatch.setattr(binaries.sysconfig, "get_path", lambda _: str(tmp_path / "standard"))
    before = binaries.build_id()
    (tmp_path / files[part]).write_text("another version")
    assert binaries.build_id() != before


def test_landlock_abi_1_is_named_by_doctor_and_by_the_message_of_a_failed_rename():
    assert [bool(kernel.landlock_renames(abi).problem) for abi in (0, 1, 2)] == [False, True, False]
    assert "landlock_forbids_renames" in {finding.name for finding in kernel.check()}
    said = "OSError: [Errno 18] Invalid cross-device link"
    assert [len(list(hints.of_the_kernel(*each))) for each in ((said, 1), (said, 2), ("other", 1))] == [1, 0, 0]
