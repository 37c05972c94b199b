"""The driver of a session's Python, outside any sandbox."""

import base64
import importlib.util
import json
import signal
import socket
import subprocess
import sys

import pytest


class Driver:
    def __init__(self, folder):
        ours, theirs = socket.socketpair()
        self.channel, self.output = ours.makefile("rwb"), folder / "output"
        code = f"import os; os.dup2({theirs.fileno()}, 3); import hw_guest.notebook.__main__"
        with ours, theirs, self.output.open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            argv = [sys.executable, "-P", "-c", code]
            self.process = subprocess.Popen(argv, pass_fds=[theirs.fileno()], cwd=folder, **streams)

    def send(self, code, most=1 << 20):
        self.channel.write(json.dumps({"code": code, "resultsMaxBytes": most}).encode() + b"\n")
        self.channel.flush()

    def answer(self):
        line = self.channel.readline()
        answer = json.loads(line[1:])
        assert line[:1] == (b"1" if answer["error"] else b"0")
        return answer

    def __call__(self, code, **options):
        self.send(code, **options)
        return self.answer()

    def texts(self, code):
        answer = self(code)
        assert answer["error"] is None, answer["error"]["traceback"]
        return [result["text/plain"] for result in answer["results"]]


@pytest.fixture
def cell(tmp_path):
    driver = Driver(tmp_path)
    yield driver
    driver.channel.close()
    assert driver.process.wait(60) == 0


def test_variables_last_and_the_last_expression_is_the_result(cell):
    assert cell("import math; x = 21") == {"results": [], "resultsOmitted": 0, "error": None}
    assert cell("x * 2")["results"] == [{"text/plain": "42"}]
    for code, texts in {
        "_ + 1": ["43"],
        "'é'; x;  # quiet": [],
        "None": [],
        "": [],
        "display(1, 2); 3": list("123"),
    }.items():
        assert cell.texts(code) == texts, code


def test_a_cells_class_pickles_and_a_module_of_the_folder_imports(cell, tmp_path):
    (tmp_path / "mine.py").write_text("VALUE = 7")
    assert cell.texts("import pickle, mine\nclass A: pass\ntype(pickle.loads(pickle.dumps(A()))) is A, mine.VALUE") == [
        "(True, 7)"
    ]


def test_await_works_at_the_top_on_one_loop(cell):
    assert (
        cell.texts(
            "import asyncio\nasync def later(): return 5\ntask = await asyncio.sleep(0, asyncio.ensure_future(later()))"
        )
        == []
    )
    assert cell.texts("await task") == cell.texts("asyncio.run(later())") == ["5"]


@pytest.mark.parametrize(
    ("code", "name", "shown"),
    [
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError", "return 1 / 0"),
        ("1 +", "SyntaxError", "1 +"),
        ("input()", "EOFError", "input()"),
        ("raise SystemExit(3)", "SystemExit", "SystemExit: 3"),
        ("import asyncio\nawait asyncio.sleep(0)\n{}['k']", "KeyError", "{}['k']"),
        ("class A:\n    def __repr__(self): raise OSError('no')\nA()", "OSError", "OSError: no"),
    ],
)
def test_an_error_has_its_name_and_only_the_codes_own_frames(cell, code, name, shown):
    error = cell(f"kept = 1\n{code}")["error"]
    assert (error["name"], shown in error["traceback"], "hw_guest" in error["traceback"]) == (name, True, False)
    assert cell.texts("1") == ["1"]


def test_the_output_of_children_and_of_c_is_there_before_the_answer(cell):
    cell("import ctypes, os; print('a', end=''); ctypes.CDLL(None).printf(b'b'); os.system('printf c')")
    assert sorted(cell.output.read_text()) == list("abc")


@pytest.mark.parametrize("waiting", ["time.sleep(60)", "await asyncio.sleep(60)", "while True: pass"])
def test_an_interrupt_ends_the_cell_and_keeps_the_state(cell, eventually, waiting):
    cell.send(f"import asyncio, time; x = 1; print('waiting', flush=True)\n{waiting}\nx = 2")
    eventually(cell.output.read_text)
    cell.process.send_signal(signal.SIGINT)
    assert cell.answer()["error"]["name"] == "KeyboardInterrupt"
    cell.process.send_signal(signal.SIGINT)  # too late for any cell
    eventually(lambda: "\nShdPnd:\t0000000000000000" in open(f"/proc/{cell.process.pid}/status").read())  # noqa: SIM115
    assert cell.texts("await asyncio.sleep(0.01); x") == ["1"]


def test_a_forked_child_does_not_answer(cell):
    assert cell.texts("import os; pid = os.fork(); pid and os.waitpid(pid, 0)[1]") == ["0"]
    assert cell.texts("'next'") == ["'next'"]


def test_results_that_do_not_fit_are_counted(cell):
    source = "class A:\n    def _repr_html_(self): return 'x' * 999\n    def _repr_json_(self): return {1, 2}\n"
    answer = cell(f"{source}    def __repr__(self): return 'A'\nA()", most=100)
    assert (answer["results"], answer["resultsOmitted"]) == ([{"text/plain": "A"}], 2)
    assert cell("A")["results"] == [{"text/plain": "<class '__main__.A'>"}]


@pytest.mark.skipif(not importlib.util.find_spec("matplotlib"), reason="needs pandas and matplotlib")
def test_a_table_comes_as_html_and_a_figure_as_one_png(cell):
    (table,) = cell("import pandas; frame = pandas.DataFrame({'a': [1, 2]}); frame")["results"]
    assert ("<table" in table["text/html"], table["text/plain"].split()) == (True, ["a", "0", "1", "1", "2"])
    for code in ("import matplotlib.pyplot as plt; frame.plot(); plt.show()", "frame.plot().figure"):
        (figure,) = cell(code)["results"]
        assert base64.b64decode(figure["image/png"]).startswith(b"\x89PNG")
    assert len(cell("for n in range(3): plt.plot([0, n]); plt.show(); plt.close()")["results"]) == 3
    assert len(cell("figure = plt.figure(); figure.show()")["results"]) == 1
    assert (cell.texts("1"), "Warning" in cell.output.read_text()) == (["1"], False)


def test_a_future_of_one_cell_can_be_awaited_in_the_next(cell):
    cell("import asyncio; first = asyncio.ensure_future(asyncio.sleep(0, 1))")
    assert cell.texts("await first") == ["1"]
    cell("asyncio.run(asyncio.sleep(0))")
    cell("second = asyncio.ensure_future(asyncio.sleep(0, 2))")
    assert cell.texts("await second") == ["2"]


def test_an_exception_that_cannot_be_described_keeps_the_state(cell):
    error = cell("class Odd(Exception): __getattr__ = lambda self, name: {}[name]\nraise Odd('\\udc80')")["error"]
    assert (error["name"], error["value"], cell.texts("Odd.__name__")) == ("Odd", "\\udc80", ["'Odd'"])


def test_a_cell_may_be_indented_as_a_whole(cell):
    assert cell.texts("\n    x = 1\n    x + 1\n") == ["2"]
