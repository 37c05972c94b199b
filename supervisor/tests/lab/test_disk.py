"""Which disks `hw-host prepare` takes. `nox -s lab_upgrade` tries the whole command."""

import os
import subprocess
from pathlib import Path

import pytest

from hw_host import disk
from hw_host.changes import Step, perform
from hw_spec.errors import InputError

pytestmark = pytest.mark.lab

MIB = 1 << 20


def sh(script):
    return subprocess.check_output(["sh", "-ec", script], text=True).strip()


@pytest.fixture
def device(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "FSTAB", tmp_path / "fstab")
    disk.FSTAB.write_text("# with no line break at its end")
    path = Path(sh(f"truncate -s 320M {tmp_path}/disk; losetup --find --show {tmp_path}/disk"))
    yield path
    sh(f"umount -q {path} || true; losetup --detach {path}")


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("mkfs.ext4 -q {0}", "holds ext4 data"),
        ("mkswap -q {0}", "holds swap data"),
        (r"printf '\125\252' | dd of={0} bs=1 seek=510 status=none", "holds a dos partition table"),
        ("tar -cf {0} -C /etc passwd", "holds data of no known kind"),
        ("echo x | dd of={0} bs=1M seek=319 status=none", "holds data of no known kind"),
        ("mkfs.ext4 -q {0}; mkdir {1}/elsewhere; mount {0} {1}/elsewhere", "is in use"),
        ("truncate -s 100M {1}/disk; losetup --set-capacity {0}", "needs 300"),
        ("mkdir {1}/root; touch {1}/root/a-run", "would hide"),
        ("echo '\n/dev/vdz {1}/root xfs defaults' >>{1}/fstab", "already gives"),
    ],
)
def test_a_disk_that_is_not_free_and_blank_is_refused(device, tmp_path, script, cause):
    sh(script.format(device, tmp_path))
    with pytest.raises(InputError, match=cause):
        list(disk.steps(tmp_path / "root", device))


def test_a_file_is_no_disk(device, tmp_path):
    with pytest.raises(InputError, match="not a block device"):
        list(disk.steps(tmp_path / "root", tmp_path / "disk"))


def test_a_disk_that_gets_data_after_the_plan_is_not_erased(device, tmp_path):
    steps = list(disk.steps(tmp_path / "root", device))
    sh(f"mkswap -q {device}")
    with pytest.raises(InputError, match="holds swap data"):
        perform(steps)
    assert "swap" in sh(f"blkid --probe {device}")


def test_a_failure_leaves_the_disk_blank_and_a_success_leaves_nothing_to_do(device, tmp_path):
    root, before = tmp_path / "root", disk.FSTAB.read_bytes()
    with pytest.raises(ZeroDivisionError):
        perform([*disk.steps(root, device), Step("fail", lambda _: 1 / 0)])
    assert (disk.FSTAB.read_bytes(), root.exists()) == (before, False)

    perform(list(disk.steps(root, device)))
    assert (os.path.ismount(root), list(disk.steps(root, device)), list(disk.steps(root, None))) == (True, [], [])
    with pytest.raises(InputError, match=f"is already on {device}"):
        list(disk.steps(root, Path("/dev/vda")))
    sh(f"touch {root}/a-run; umount {root}")
    perform(list(disk.steps(root, device)))
    assert os.listdir(root) == ["a-run"]
