import tomllib
from importlib.resources import files

import pytest

WORKLOADS = tomllib.loads((files("hw_probes") / "workloads.toml").read_text())


@pytest.mark.parametrize("name", WORKLOADS)
def test_an_ordinary_program_simply_works(run, name):
    result = run.exec(WORKLOADS[name]["argv"], runtime="toolbox")
    assert (result.status, result.stdout) == ("ok", WORKLOADS[name]["stdout"]), (result.message, result.stderr)
