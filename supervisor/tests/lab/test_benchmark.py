"""Runs the benchmark against the lab's shipped units. Its figures are printed, and never judged."""

import subprocess
import sys

import pytest

pytestmark = [pytest.mark.lab, pytest.mark.alone]


@pytest.mark.by_name("benchmark")
def test_the_benchmark_measures_full_enforcement():
    printed = subprocess.check_output([sys.executable, "-m", "hw_probes.bench", "--deployed"], text=True)
    print(printed)
    assert "qualification" in printed
