"""Programs that fail in other sandboxes, and what the toolbox gives them."""

import os
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest

from hw_client.run import Run
from hw_supervisor import linux

CASES = tomllib.loads(Path(__file__).with_name("ordinary_programs.toml").read_text())

COUNTS = """
import os, subprocess
listed = subprocess.check_output(["lscpu", "--parse=cpu"], text=True).splitlines()
print(os.sysconf("SC_NPROCESSORS_ONLN"), sum(not line.startswith("#") for line in listed))
"""


@pytest.fixture
def toolbox(stack):
    """Never a deployed worker, whose toolbox may have no `standardPlaces`."""
    return Run(stack.connect(), "tests")


@pytest.mark.parametrize("name", CASES)
def test_it_simply_works(toolbox, name):
    case = CASES[name]
    if "needs" in case and subprocess.run(["dpkg", "--status", case["needs"]], capture_output=True).returncode:
        pytest.skip(f"this host lacks {case['needs']}")
    result = toolbox.exec(case["argv"])
    assert (result.status, result.stdout) == ("ok", case["stdout"]), result.stderr


def test_the_processors_in_sys_are_those_of_the_operations_limit_also_from_the_pool(toolbox):
    for quota in (50_000, 200_000, 110_000, 400_000, 50_000, 200_000):
        result = toolbox.exec(["python3", "-c", COUNTS], limits={"cpuMax": f"{quota} 100000"})
        count = min(-(-quota // 100_000), os.cpu_count())
        assert result.stdout == f"{count} {count}\n", result.stderr


def test_a_table_with_a_row_for_each_possible_processor_fits_the_one_that_a_program_runs_on(toolbox):
    result = toolbox.exec(["cat", "/sys/devices/system/cpu/possible"])
    assert int(result.stdout.rpartition("-")[2]) >= max(os.sched_getaffinity(0))


def test_a_runtime_gets_the_standard_places_only_if_it_asks(toolbox):
    source = "import os; print(os.path.exists('/sys'), os.path.exists('/var/tmp'))"
    printed = [toolbox.exec(["python3", "-c", source], runtime=name).stdout for name in ("toolbox", "python")]
    assert printed == ["True True\n", "False False\n"]


CONNECT = """
import errno, socket, sys
own = socket.create_server("/tmp/own", family=socket.AF_UNIX)
for path in ("/tmp/own", sys.argv[1]):
    print(errno.errorcode.get(socket.socket(socket.AF_UNIX).connect_ex(path), "connected"))
"""


@pytest.mark.skipif(linux.landlock_abi() < 9, reason="Landlock governs Unix sockets from Linux 7.1")
def test_a_socket_that_appears_in_a_bound_folder_cannot_be_reached(own_stack, open_folder):
    (bound := open_folder / "bound").mkdir()
    added = f'[runtimes.mine]\nbinds = ["/usr", "{bound}"]\nprograms = ["python3"]\n'
    run = Run(own_stack(append=added).connect(), "o")
    with socket.create_server(str(decoy := bound / "decoy"), family=socket.AF_UNIX):
        decoy.chmod(0o666)
        result = run.exec(["python3", "-c", CONNECT, str(decoy)], runtime="mine")
    assert result.stdout == "connected\nEACCES\n", result.stderr
