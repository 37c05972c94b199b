"""`hw-supervisor runtime`, with every kind of source, and with hostile ones."""

import gzip
import hashlib
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from hw_images import budget, jail
from hw_images.jail import Jail
from hw_images.store import Store


@pytest.fixture(scope="module")
def digest(add, debian, shelf):
    return add(shelf / "first-root", debian)


def tree_of(root, digest):
    return root / "images" / digest.removeprefix("sha256:") / "rootfs"


def skopeo(*arguments):
    subprocess.run(["skopeo", "--insecure-policy", "copy", "--quiet", *map(str, arguments)], check=True)


def member(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info


def tar_of(path, *members):
    with tarfile.open(path, "w") as archive:
        archive.addfile(member("usr/bin/x", size=1), io.BytesIO(b"x"))
        for each in members:
            archive.addfile(each, io.BytesIO(b"y" * each.size))
    return path


def as_layer(archive):
    script = f"umoci init --layout oci; umoci new --image oci:a; umoci raw add-layer --image oci:a {archive}"
    subprocess.run(["sh", "-ec", script], cwd=archive.parent, check=True, capture_output=True)
    return archive.with_name("oci")


def refused(done, root, cause):
    assert (done.returncode, done.stdout, list(root.glob("images/*"))) == (2, b"", []), done.stderr.decode()
    assert cause in done.stderr.decode()


def test_the_digest_is_that_of_the_listing_in_the_manual(add, root, tmp_path):
    (tmp_path / "a").write_text("x")
    (tmp_path / "b").symlink_to("a")
    config, x = (hashlib.sha256(data).hexdigest() for data in (b'{"env":{},"imageVersion":1}', b"x"))
    rows = [("image.json", "100444", config), ("rootfs", "40555", ""), ("rootfs/a", "100444", x)]
    rows += [("rootfs/b", "120777", "a"), ("rootfs/var", "40555", ""), ("rootfs/var/tmp", "40555", "")]
    listing = "".join(f"{field}\0" for row in rows for field in row)
    assert add(root, tmp_path) == "sha256:" + hashlib.sha256(listing.encode()).hexdigest()


def test_the_same_bytes_have_one_digest_whatever_their_times_modes_and_links(add, digest, root, copy_of_debian):
    os.utime(copy_of_debian / "etc/services", (1, 1))
    (copy_of_debian / "etc/services").chmod(0o600)
    (copy_of_debian / "usr/bin/id").chmod(0o4750)
    os.link(copy_of_debian / "usr/bin/cat", copy_of_debian / "tmp/left-out")
    assert add(root, copy_of_debian) == digest
    assert (tree_of(root, digest) / "etc/services").stat().st_mtime == 1
    (copy_of_debian / "etc/services").chmod(0o700)
    assert add(root, copy_of_debian) != digest


@pytest.mark.parametrize("flags", ["-cf", "-czf"])
def test_a_tar(add, digest, debian, root, tmp_path, flags):
    subprocess.run(["tar", flags, tmp_path / "image", "-C", debian, "."], check=True)
    (tmp_path / "image").chmod(0o600)
    assert add(root, tmp_path / "image") == digest
    assert os.listdir(root / "images") == [digest.removeprefix("sha256:")]


def test_an_oci_layout_with_its_environment_in_the_digest(add, runtime, digest, oci, root):
    refused(runtime("add", "--root", root, oci), root, "more than one image")
    assert add(root, f"oci:{oci}:plain") == digest != add(root, f"oci:{oci}:env")


@pytest.mark.parametrize(
    ("kind", "options"), [("docker-archive", []), ("oci-archive", ["--dest-compress-format=zstd", "--dest-compress"])]
)
def test_a_saved_image(add, digest, oci, root, tmp_path, kind, options):
    skopeo(*options, f"oci:{oci}:plain", f"{kind}:{tmp_path}/saved.tar")
    assert add(root, tmp_path / "saved.tar") == digest


@pytest.fixture
def registry(tmp_path, eventually):
    if not (program := shutil.which("docker-registry", path="/usr/bin:/var/cache/humanwork-sandbox-tools")):
        pytest.skip("needs docker-registry")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    storage, listen = {"filesystem": {"rootdirectory": str(tmp_path / "blobs")}}, "{}:{}".format(*address)
    (tmp_path / "registry.yml").write_text(json.dumps({"version": "0.1", "storage": storage, "http": {"addr": listen}}))
    with subprocess.Popen([program, "serve", tmp_path / "registry.yml"], stderr=subprocess.DEVNULL) as server:

        def listens():
            with socket.socket() as probe:
                return probe.connect_ex(address) == 0

        eventually(listens)
        yield listen
        server.kill()


def test_a_registry(add, runtime, digest, oci, root, registry):
    refused(runtime("add", "--root", root, f"docker://{registry}/missing"), root, "manifest unknown")
    skopeo("--dest-tls-verify=false", f"oci:{oci}:plain", f"docker://{registry}/tools:1")
    assert add(root, f"{registry}/tools:1") == digest


@pytest.mark.parametrize("wrap", [lambda archive: archive, as_layer], ids=["tar", "layer"])
def test_set_id_bits_devices_and_links_that_leave_do_no_harm(add, oci, root, open_folder, tmp_path, wrap):
    (canary := open_folder / "canary").write_text("decoy")
    archive = tar_of(
        tmp_path / "hostile.tar",
        member("usr/bin/su", size=1, mode=0o6777),
        member("usr/null", tarfile.CHRTYPE, devmajor=1, devminor=3),
        member("usr/pipe", tarfile.FIFOTYPE),
        member("usr/out", tarfile.SYMTYPE, linkname=str(canary)),
        member("usr/closed", tarfile.DIRTYPE, mode=0),
        member("usr/closed/file", size=1, mode=0),
        member("etc/shadow", size=1),
    )
    tree = tree_of(root, add(root, wrap(archive)))
    modes = {str(path.relative_to(tree)): path.lstat().st_mode for path in tree.rglob("*")}
    assert set(modes.values()) == {0o40555, 0o100444, 0o100555, 0o120777}
    assert (modes["usr/bin/su"], modes["usr/out"], modes["usr/closed/file"]) == (0o100555, 0o120777, 0o100444)
    assert not {"etc/shadow", "usr/pipe"} & modes.keys()
    assert (canary.read_text(), canary.stat().st_mode & 0o200) == ("decoy", 0o200)


@pytest.mark.parametrize("way", ["dots", "symlink", "hardlink"])
def test_nothing_outside_is_written_or_read(runtime, root, open_folder, tmp_path, way):
    (canary := open_folder / "canary").write_text("decoy")
    for path in (open_folder, canary):
        path.chmod(0o777)
    members = {
        "dots": [member(f"../../../../../../../..{canary}", size=1)],
        "symlink": [member("out", tarfile.SYMTYPE, linkname=str(open_folder)), member("out/canary", size=1)],
        "hardlink": [member("usr/loot", tarfile.LNKTYPE, linkname=str(canary))],
    }
    refused(runtime("add", "--root", root, tar_of(tmp_path / "hostile.tar", *members[way])), root, "unpacking failed")
    assert canary.read_text() == "decoy"


def test_the_tools_run_without_privilege_and_can_write_only_to_their_folder(open_folder):
    said, script = [], f"id -u; grep CapEff /proc/self/status; ls {open_folder} || echo hidden; touch made"
    (jail := Jail(open_folder, 1 << 30)).run("looking", ["sh", "-c", script], on_line=said.append)
    assert said[1:] == [b"CapEff:\t" + b"0" * 16, b"hidden"]
    assert 0 != int(said[0]) == (jail.folder / "made").stat().st_uid


def test_a_tool_that_writes_past_what_its_listing_said_is_stopped(open_folder, monkeypatch):
    free = iter(range(1 << 40, 0, -(1 << 30)))
    monkeypatch.setattr(budget, "free_bytes", lambda _: next(free))
    with pytest.raises(ValueError, match="more than 1 MiB"):
        jail.Jail(open_folder, 1 << 20).run("unpacking", ["sleep", "60"])


def test_a_bomb_is_refused_by_its_headers(runtime, oci, root, tmp_path):
    header = member("usr/zeros", size=1 << 40).tobuf()
    (tmp_path / "bomb.tgz").write_bytes(gzip.compress(header + bytes(1 << 20)))
    refused(runtime("add", "--root", root, tmp_path / "bomb.tgz"), root, "more than 8192 MiB")
    layered = as_layer(tar_of(tmp_path / "layer.tar", member("usr/big", size=3 << 20)))
    refused(done := runtime("add", "--root", root, "--max-mib", 2, layered), root, "raise --max-mib")
    assert b"unpacking" not in done.stderr


def test_a_sparse_file_counts_at_its_full_length(runtime, root, tmp_path):
    with (tmp_path / "sparse").open("w") as file:
        file.truncate(1 << 40)
    refused(runtime("add", "--root", root, tmp_path), root, "more than 8192 MiB")


@pytest.mark.root
def test_a_full_disk_is_refused_and_keeps_its_room(debian, root):
    root.mkdir()
    adding = f"{Path(sys.executable).with_name('hw-supervisor')} runtime add --root {root} {debian}"
    script = f"mount -t tmpfs -o size=2m tmpfs {root}; {adding}; echo $?; ls -A {root}/images"
    done = subprocess.run(["unshare", "--mount", "sh", "-c", script], capture_output=True, text=True)
    assert (done.stdout, "is too full" in done.stderr) == ("2\n", True), done.stderr


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: None, "there is no such file or image"),
        (lambda path: path.mkdir(), "it holds no files"),
        (lambda path: path.write_text("not a tar" * 100), "does not look like a tar archive"),
        (lambda path: tar_of(path, member("var", tarfile.SYMTYPE, linkname="/")), "its /var is not a folder"),
        (lambda path: tar_of(path, member("\x1b[0m", size=1)), "printable names"),
        (lambda path: tar_of(path, *(member(f"f{n}") for n in range(64))), "may have 64 entries"),
        (lambda path: tar_of(path, member("d/" * 120 + "f")), "nested more than 100 deep"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(runtime, root, tmp_path, prepare, cause):
    prepare(tmp_path / "source")
    refused(runtime("add", "--root", root, tmp_path / "source"), root, cause)


def test_an_image_for_another_machine_is_refused(runtime, oci, root, tmp_path):
    layout = as_layer(tar_of(tmp_path / "layer.tar"))
    subprocess.run(["umoci", "config", "--image", f"{layout}:a", "--architecture", "s390x"], check=True)
    refused(runtime("add", "--root", root, layout), root, "linux/s390x")


def test_a_folder_that_is_no_sandbox_root_or_that_holds_it_is_refused(runtime, debian, root, tmp_path):
    (tmp_path / "notes").touch()
    refused(runtime("add", "--root", tmp_path, debian), tmp_path, "holds other files")
    refused(runtime("add", "--root", root, root.parent), root, "holds the sandbox root")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_what_a_stopped_command_leaves_goes_at_once_or_with_the_next(add, debian, root, eventually, number):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        source = "docker://{}:{}/image".format(*silent.getsockname())
        argv = [Path(sys.executable).with_name("hw-supervisor"), "runtime", "add", "--root", root, source]
        with subprocess.Popen(argv, stderr=subprocess.DEVNULL) as adding, silent.accept()[0]:
            add(root, debian)
            assert list(root.glob("images/.draft-*"))  # a draft in use is left alone
            adding.send_signal(number)
    assert bool(list(root.glob("images/.draft-*"))) == (number == signal.SIGKILL)
    add(root, debian)
    assert not list(root.glob("images/.draft-*"))


def test_verify_notices_each_change_and_adding_again_repairs_it(add, runtime, root, tmp_path):
    digest = add(root, tar_of(tmp_path / "small.tar"))
    tree = tree_of(root, digest)
    changes = [
        "chmod u+w usr/bin/x; printf y >usr/bin/x; chmod u-w usr/bin/x",
        "chmod u+s usr/bin/x",
        "chmod u+w usr; mkfifo usr/new; chmod u-w usr",
        "chmod u+w usr/bin; rm -f usr/bin/x; chmod u-w usr/bin",
        "rm -f ../image.json",
        *(["chown 4321 usr/bin/x"] if os.geteuid() == 0 else []),
    ]
    saved = shutil.copytree(tree.parent, tmp_path / "saved")
    for change in changes:
        subprocess.run(["sh", "-ec", f"chmod -R u+w {tree}; rm -r {tree.parent}; cp -a {saved} {tree.parent}"])
        assert Store(root).is_intact(digest)
        subprocess.run(["sh", "-ec", change], cwd=tree, check=True)
        assert not Store(root).is_intact(digest), change
    done = runtime("verify", "--root", root)
    assert (done.returncode, done.stdout.split()[:2]) == (1, [digest.encode(), b"CHANGED:"])
    add(root, tmp_path / "small.tar")
    assert runtime("verify", "--root", root, digest[:15]).returncode == 0


def test_list_and_remove(add, runtime, root, tmp_path):
    digest = add(root, source := tar_of(tmp_path / "small\x1b[0m.tar"))
    (row,) = json.loads(runtime("list", "--root", root, "--json").stdout)
    assert (row["digest"], row["inUse"], row["source"], row["sizeBytes"]) == (digest, False, str(source), 1)
    assert b"\x1b" not in runtime("list", "--root", root).stdout
    assert [runtime("remove", "--root", root, each).returncode for each in ("sha256:", "..", digest)] == [2, 2, 0]
    assert os.listdir(root / "images") == []
