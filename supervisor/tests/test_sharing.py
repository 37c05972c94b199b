"""The bounds on what one org's load can hold back, or take from itself."""

import os

from hw_supervisor.resources.cgroups import Cgroup
from hw_supervisor.resources.slots import RemovedFolders


def test_only_a_few_removed_folders_wait_to_be_closed(tmp_path):
    removed, fds = RemovedFolders(), [os.open(tmp_path, os.O_RDONLY) for _ in range(20)]

    def still_open():
        return [fd for fd in fds if os.path.realpath(f"/proc/self/fd/{fd}") == str(tmp_path)]

    for fd in fds:
        removed.add(fd)
    assert still_open() == fds[-16:]
    removed.close()
    assert still_open() == []


def test_a_cpu_weight_has_a_floor(tmp_path):
    (tmp_path / "cpu.weight").touch()
    cgroup = Cgroup(tmp_path, None)
    cgroup.share(among=300)
    os.close(cgroup.cgroup)
    assert (tmp_path / "cpu.weight").read_text() == "10"
