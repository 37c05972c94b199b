"""Snapshots and forks, and archives that must be refused."""

import gzip
import io
import os
import subprocess
import tarfile

import pytest

from hw_client import OperationFailed
from hw_spec.dispatch import OperationKey
from hw_spec.limits import GIB
from hw_supervisor.store import outbox
from hw_supervisor.store.budget import Budget

TREE = f"mkdir -p d/empty ro; echo 1 >d/f; echo 2 >ro/{'n' * 200}; chmod 555 ro; ln -s d/f l; touch -d @5.25 é"


def member(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type = kind
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf(tarfile.PAX_FORMAT)


def archive(*members):
    """A harmless file comes first, so that an archive which is taken in part would show."""
    return member("first") + b"".join(members) + bytes(1024)


def link(name, target):
    return member(name, tarfile.SYMTYPE, linkname=target)


HOSTILE = {
    "climbs": (archive(member("../out")), "climbs"),
    "climbs later": (archive(member("a/../../out")), "climbs"),
    "absolute": (archive(member("/workspace/output/out")), "absolute"),
    "through a link": (archive(link("l", "/tmp"), member("l/out")), "passes through"),
    "through a link that stays inside": (archive(link("l", "."), member("l/out")), "passes through"),
    "over a link": (archive(link("l", "/tmp/out"), member("l")), "twice"),
    "a folder over a link": (archive(link("l", "/tmp"), member("l", tarfile.DIRTYPE)), "passes through"),
    "a hard link out": (archive(member("h", tarfile.LNKTYPE, linkname="/etc/passwd")), "absolute"),
    "a hard link to a link": (archive(link("l", "/etc/passwd"), member("h", tarfile.LNKTYPE, linkname="l")), "hard"),
    "a character device": (archive(member("null", tarfile.CHRTYPE, devmajor=1, devminor=3)), "device"),
    "a block device": (archive(member("disk", tarfile.BLKTYPE)), "device"),
    "sparse": (archive(member("s", pax_headers={"GNU.sparse.size": str(GIB), "GNU.sparse.map": "0,0"})), "sparse"),
    "too deep": (archive(member("d/" * 129 + "f")), "levels"),
    "huge headers": (archive(member("f", pax_headers={"comment": "x" * 70_000})), "headers"),
    "cut in a file": (member("f", size=9000) + bytes(2000), "ends in the middle"),
    "cut between files": (member("first"), "end is missing"),
    "damaged": (member("first") + b"x" * 512 + bytes(1024), "damaged"),
    "compressed": (gzip.compress(archive(member("f", size=1 << 20) + bytes(1 << 20))), "decompress"),
    "empty": (b"", "not a plain tar"),
}


def test_a_fork_on_another_worker_has_the_same_hash_and_times(run, folder_run, own_stack, tmp_path):
    run.must(TREE)
    run.export(snapshot := tmp_path / "snapshot.tar")
    fork = folder_run(own_stack(poolSize=0))
    fork.must("mkdir -p stale/ro; touch stale/ro/f d; chmod 555 stale/ro")
    assert fork.restore(snapshot).tree_hash_after == run.tree_hash == fork.hash_on_disk()
    times = ["find", ".", "-mindepth", "1", "-printf", "%p %T@\n"]
    assert sorted(fork.exec(times).stdout.splitlines()) == sorted(run.exec(times).stdout.splitlines())
    fork.write("d/f", "forked")
    assert run.read("d/f") == b"1\n"


@pytest.mark.parametrize("style", ["gnu", "posix"])
def test_gnu_tar_reads_a_snapshot_and_writes_one(run, folder_run, tmp_path, style):
    run.must(TREE)
    run.export(tmp_path / "ours.tar")
    script = f"mkdir x; tar -xpf ours.tar -C x; tar --format={style} -cf theirs.tar -C x .; chmod -R u+w x"
    assert subprocess.run(["sh", "-ec", script], cwd=tmp_path, capture_output=True, check=True).stderr == b""
    with folder_run(run.stack) as fork:
        assert fork.restore(tmp_path / "theirs.tar").tree_hash_after == run.tree_hash


def test_hard_links_are_restored_and_no_special_mode_bit_is(run):
    run.restore(io.BytesIO(archive(member("s", mode=0o6755), member("h", tarfile.LNKTYPE, linkname="s"))))
    assert run.exec(["find", "h", "-printf", "%m %n"]).stdout == "755 2"


@pytest.mark.parametrize("name", HOSTILE)
def test_a_hostile_archive_is_refused_and_changes_nothing(run, name):
    data, said = HOSTILE[name]
    before = run.write("kept", "1").tree_hash_after
    with pytest.raises(OperationFailed, match=said) as failure:
        run.restore(io.BytesIO(data))
    assert (failure.value.result.reason, failure.value.result.changes) == ("archive_refused", [])
    assert (run.hash_on_disk(), os.listdir(run.top)) == (before, ["kept"])


@pytest.mark.parametrize(
    "bomb",
    [
        member("f", size=1 << 50),
        member("f", size=1 << 19) + bytes(1 << 19) + b"".join(
            member(str(n), tarfile.LNKTYPE, linkname="f") for n in range(9)
        ),
        b"".join(member(str(n)) for n in range(60)),
    ],
    ids=["length", "hard links", "entries"],
)  # fmt: skip
def test_a_bomb_is_refused_at_its_header(run, bomb):
    before = run.write("kept", "1").tree_hash_after
    with pytest.raises(OperationFailed, match=r"folder_full.*The archive needs more"):
        run.restore(io.BytesIO(archive(bomb)), folder_limits={"maxBytes": 4 << 20, "maxEntries": 50})
    assert run.hash_on_disk() == before


def test_an_upload_never_passes_through_a_link_that_the_folder_has(run, tmp_path):
    run.must("mkdir real; ln -s real l; ln -s /workspace/output out")
    (tmp_path / "l").mkdir()
    for name in ("a", "l/f"):
        (tmp_path / name).touch()
    for path in (".", "l", "out/below"):
        with pytest.raises(OperationFailed, match=r"archive_refused.*is a link"):
            run.upload_folder(path, tmp_path)
    assert sorted(path.name for path in run.top.rglob("*")) == ["l", "out", "real"]


def test_a_download_never_passes_through_a_local_link(run, tmp_path):
    run.write("d/f", "from the sandbox")
    for name in ("elsewhere", "back"):
        (tmp_path / name).mkdir()
    (tmp_path / "back/d").symlink_to("../elsewhere")
    with pytest.raises(ValueError, match="is a link"):
        run.download_folder(".", tmp_path / "back")
    assert (os.listdir(tmp_path / "elsewhere"), os.listdir(tmp_path / "back")) == ([], ["d"])


def test_a_file_that_its_owner_may_not_read_is_hashed_and_named_by_an_export(run, tmp_path):
    assert run.must("echo 1 >shut; chmod 0 shut").tree_hash_after.startswith("sha256:")
    with pytest.raises(OperationFailed, match=r"folder_unreadable.*'shut'"):
        run.export(tmp_path / "tar")
    assert os.listdir(tmp_path) == []


def test_a_default_acl_does_not_spoil_a_restore(run):
    acl = "struct.pack('<I' + 'HHi' * 3, 2, 1, 0, -1, 4, 0, -1, 32, 0, -1)"  # nothing for owner, group and others
    if run.python(f"import os, struct; os.setxattr('.', 'system.posix_acl_default', {acl})").status != "ok":
        pytest.skip("this file system has no ACLs")
    run.restore(io.BytesIO(archive(member("d/f"))))
    assert [file.path for file in run.list()] == ["d/f", "first"]


def test_a_download_onto_a_local_file_names_it(run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="cannot be made a folder"):
        run.download_folder(".", tmp_path / "file")


def test_downloads_that_nobody_fetches_are_bounded_counted_and_dropped(tmp_path, monkeypatch):
    budget = Budget(tmp_path, 4 << 20, 100)
    box = outbox.Outbox(tmp_path, budget)

    def keep(org, name, size=1):
        with box.filling(key := OperationKey(org, "run", str(name))) as parcel:
            parcel.append(bytes(size))
            parcel.append(b"")
            box.keep(key, parcel)
        return key

    modest, first, *_ = keep("modest", 0), *(keep("greedy", number) for number in range(128))
    assert (bool(box.find(modest)), box.find(first), budget.used_bytes) == (True, None, 128)
    with pytest.raises(OSError, match="No space"):
        keep("greedy", "large", 6 << 20)
    monkeypatch.setattr(outbox, "_KEPT_SECONDS", 0)
    box.expire()
    assert (box.find(modest), budget.used_bytes) == (None, 0)
