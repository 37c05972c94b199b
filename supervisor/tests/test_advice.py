"""What an agent is told when its program fails in a way that the sandbox explains, or prints too much."""

import pytest

from hw_client import InputError

GAP = "\n[...]\n"
CONNECT = "import urllib.request; urllib.request.urlopen('http://site.test/')"


@pytest.mark.parametrize(
    "argv", [["cat", "src/a.py"], ["python3", "src/a.py"], ["python3", "-c", "open('./src/a.py')"], ["ls", "src"]]
)
def test_a_relative_file_that_is_in_the_input(stack, argv):
    run = stack.connect().run("o")
    assert "/workspace/input" not in run.exec(argv).message
    run.write("src/a.py", "")
    message = run.exec(argv).message
    assert ("'/workspace/input/src" in message, "persistent=True" in message) == (True, True)


def test_a_write_to_a_read_only_folder(stack):
    plain, lasting = stack.connect().run("o"), stack.connect().run("o", persistent=True)
    assert "write to /workspace/output" in plain.exec(["touch", "f"], cwd="input").message
    assert "write to /workspace/run" in lasting.exec(["touch", "/usr/f"]).message


@pytest.mark.parametrize("argv", [["python3", "-c", CONNECT], ["curl", "-sS", "http://site.test/"]])
def test_the_network_is_off(stack, argv):
    assert "network='proxy-only'" in stack.connect().run("o").exec(argv).message


def test_other_failures_and_successes_get_no_advice(stack):
    run = stack.connect().run("o")
    assert run.exec(["echo", "Read-only file system"]).message is None
    assert not any(word in run.exec(["false"]).message for word in ("/workspace", "network"))


def test_timeout_is_refused_with_the_way_to_say_it(stack):
    with pytest.raises(InputError, match=r'limits=\{"timeoutMs": 60000\}'):
        stack.connect().run("o").exec(["true"], timeout=60)


@pytest.mark.parametrize("filler", ["x", "é", "😀"])
@pytest.mark.parametrize("cap", [1000, 1001, 1002, 1003, 300_000])
def test_cut_output_keeps_its_start_and_its_end(stack, filler, cap):
    source = f"import sys\nfor s in sys.stdout, sys.stderr: s.write('first' + '{filler}' * 400_000 + 'the error')"
    result = stack.connect().run("o").exec(["python3", "-c", source], limits={"stdioMaxBytes": cap})
    start, end = result.stdout.split(GAP)
    assert (start.rstrip(filler), end.lstrip(filler), result.stderr) == ("first", "the error", result.stdout)
    assert (result.stdout_truncated, result.stdout_base64) == (True, None)
    assert cap - 4 < len(result.stdout_bytes) <= cap


def test_output_that_just_fits_is_whole_and_version_1_keeps_only_the_start(stack):
    run, limits = stack.connect().run("o"), {"stdioMaxBytes": 292}
    whole = run.exec(["seq", "100"], limits=limits)
    assert (whole.stdout.split(), whole.stdout_truncated) == ([str(n) for n in range(1, 101)], False)
    assert run.exec(["seq", "200"], limits=limits, schema_version=1).stdout == whole.stdout


def test_the_end_is_kept_after_a_timeout_and_comes_live_too(stack):
    pieces, source = [], "import time; print('x' * 5000, 'stuck here'); time.sleep(60)"
    limits = {"stdioMaxBytes": 1000, "timeoutMs": 3000}
    result = stack.connect().run("o").exec(["python3", "-c", source], limits=limits, on_output=pieces.append)
    assert (result.status, result.stdout.endswith("stuck here\n")) == ("timeout", True)
    assert b"".join(piece.data for piece in pieces) == result.stdout_bytes
