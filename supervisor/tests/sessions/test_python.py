"""`python` calls through the whole stack. test_notebook.py has the cells' own rules."""

import pytest

from hw_spec.limits import MIB


def test_variables_last_and_the_result_names_the_last_call(run):
    with run.session() as s:
        assert s.python("import math; x = 21").results == []
        call = s.python("x * 2")
        assert (call.status, call.results, call.error, s.result) == ("ok", [{"text/plain": "42"}], None, None)
    assert (s.result.status, s.result.cleanup.complete, s.result.session.call_count) == ("ok", True, 4)
    for name in ("sandbox_profile_hash", "seccomp_profile_hash", "operation_manifest_hash", "host_uid", "limits"):
        assert getattr(s.opening, name) == getattr(s.result, name)


def test_an_exception_is_an_error_that_keeps_the_state(session, text):
    call = session.python("x = 1\nprint('before')\n{}['key']")
    assert (call.status, call.reason, call.stdout, call.state_lost) == ("error", "python_error", "before\n", False)
    assert (call.error.name, call.error.value, "{}['key']" in call.error.traceback) == ("KeyError", "'key'", True)
    assert text(session.python("x")) == "1"


def test_output_of_children_and_of_c_is_caught_and_input_does_not_hang(session):
    code = "import ctypes, subprocess; subprocess.run(['ls', '/none']); ctypes.CDLL(None).printf(b'from C'); input()"
    call = session.python(code)
    assert (call.stdout, "/none" in call.stderr, call.error.name) == ("from C", True, "EOFError")


def test_output_can_be_followed_while_the_cell_runs(session):
    seen = []

    def listen(piece):
        seen.append(piece.data)
        raise KeyboardInterrupt  # which can come only while the cell is still asleep

    with pytest.raises(KeyboardInterrupt):
        session.python("import time; x = 5; print('early', end=''); time.sleep(600); x = 6", on_output=listen)
    assert seen == [b"early"]
    call = session.python("print(x, end='')", on_output=lambda piece: seen.append(piece.data))
    assert (call.stdout, seen) == ("5", [b"early", b"5"])


@pytest.mark.parametrize(
    "code",
    [
        "while True: pass",
        "import asyncio; await asyncio.sleep(600)",
        "import subprocess; subprocess.run(['sleep', '600'])",
        "import time\ntry: time.sleep(600)\nexcept KeyboardInterrupt: pass",
    ],
)
def test_a_timeout_interrupts_the_cell_and_keeps_the_state(session, text, code):
    session.python("import asyncio, subprocess; x = 7")
    call = session.python(code, timeout_ms=300)
    assert (call.status, call.reason, call.state_lost) == ("timeout", "timeout", False)
    assert "keeps its variables" in call.message
    assert text(session.python("x")) == "7"


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass", "timeout"),
        ("import os, signal; os.kill(os.getpid(), signal.SIGSTOP)", "timeout"),
        ("import os; os._exit(0)", "state_lost"),
        ("import ctypes; ctypes.string_at(0)", "state_lost"),
    ],
)
def test_an_interpreter_that_ends_says_that_the_state_is_gone(session, code, reason):
    session.python("x = 7")
    call = session.python(code, timeout_ms=1500)
    assert (call.reason, call.state_lost, "variables are gone" in call.message) == (reason, True, True)
    assert session.python("x").error.name == "NameError"


def test_code_does_not_run_unawares_in_a_new_interpreter(session, eventually, text):
    pid = text(session.python("import os, threading; os.getpid()"))
    session.python("import time\ndef end():\n  while not os.path.exists('go'): time.sleep(0.01)\n  os._exit(1)")
    session.python("threading.Thread(target=end).start()")
    session.write("go", "")
    eventually(lambda: session.exec(["ls", f"/proc/{pid}"]).status != "ok")
    call = session.python("open('ran', 'w')")
    assert (call.reason, "did not run" in call.message) == ("state_lost", True)
    assert [file.path for file in session.list()] == ["go"]


def test_a_file_in_the_folder_does_not_replace_a_module_of_the_driver(folder_run, text):
    folder_run.write("ast.py", "raise SystemExit")
    folder_run.write("mine.py", "answer = 42")
    with folder_run.session() as s:
        assert text(s.python("import mine; mine.answer")) == "42"


def test_a_virtualenv_of_the_folder_can_run_the_cells(folder_run, text):
    assert folder_run.exec(["python3", "-m", "venv", "--without-pip", "venv"]).status == "ok"
    with folder_run.session(python="venv/bin/python") as s:
        assert text(s.python("import sys; sys.prefix")) == "'/workspace/run/venv'"
    with folder_run.session(python="venv/bin/none") as s:
        call = s.python("1")
        assert (call.reason, call.state_lost) == ("executable_not_found", False)


def test_it_works_in_the_smallest_runtime_and_in_32_mib(run, text):
    with run.session(runtime="python", limits={"memoryMaxBytes": 32 * MIB}) as s:
        assert text(s.python("1 + 1")) == "2"


def test_long_output_keeps_its_start_and_its_end(run):
    with run.session(limits={"stdioMaxBytes": 1000}) as s:
        call = s.python("print('start', 'x' * 10**6, 'end')")
        assert (call.stdout[:5], call.stdout[-4:], len(call.stdout), call.stdout_truncated) == (
            "start",
            "end\n",
            1000,
            True,
        )
        assert not s.python("print(1)").stdout_truncated


def test_a_large_cell_and_a_large_result(session):
    call = session.python(f"class A: _repr_html_ = lambda _: '{'é' * 400_000}'\nA()")
    assert call.results[0]["text/html"] == "é" * 400_000
    call = session.python("class B: _repr_html_ = lambda _: 'x' * 5_000_000\nB()")
    assert (list(call.results[0]), call.payload["resultsOmitted"]) == (["text/plain"], 1)
