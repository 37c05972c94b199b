"""Runs one cell after another in a module that lasts."""

import ast
import builtins
import contextlib
import inspect
import linecache
import os
import sys
import textwrap
import traceback
import warnings
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from .bundles import Shown
from .figures import PyplotHook

if TYPE_CHECKING:
    import asyncio

_VALUE_MAX_LENGTH, _TRACEBACK_MAX_LENGTH = 4000, 20_000
_OWN_FOLDER = os.path.dirname(__file__)


class Notebook:
    def __init__(self) -> None:
        """From here on this process looks, to the code, like an interpreter that was started in its folder."""
        self.is_running = False
        self._count = 0
        self._loop: asyncio.AbstractEventLoop | None = None
        self._shown = Shown(0)
        self._module = sys.modules["__main__"] = ModuleType("__main__")  # pickle looks for a cell's classes there
        sys.argv = [""]
        sys.path.insert(0, "")
        vars(builtins).setdefault("display", self._display)
        sys.meta_path.insert(0, PyplotHook(lambda: self._shown.add_open_figures()))

    def _display(self, *values: object) -> None:
        for value in values:
            self._shown.add(value)

    def run(self, code: str, shown: Shown) -> dict[str, str] | None:
        """Returns the error, if there is one."""
        self._shown = shown
        try:
            try:
                self.is_running = True
                self._run(code)
            finally:
                try:
                    shown.add_open_figures()
                finally:
                    self.is_running = False
        except BaseException as error:
            self.is_running = False
            return _describe(error)
        return None

    def _run(self, code: str) -> None:
        self._count += 1
        name = f"<cell {self._count}>"
        if code.lstrip("\r\n").startswith((" ", "\t")):
            code = textwrap.dedent(code)
        if self._loop:
            sys.modules["asyncio"].set_event_loop(self._loop)  # again, since `asyncio.run` unsets it
        linecache.cache[name] = len(code), None, code.splitlines(keepends=True), name
        tree = ast.parse(code, name)
        last = tree.body[-1] if tree.body else None
        if not isinstance(last, ast.Expr) or _ends_in_semicolon(code, last):
            self._evaluate(_compile(tree, name, "exec"))
            return
        del tree.body[-1]
        statements, expression = _compile(tree, name, "exec"), _compile(ast.Expression(last.value), name, "eval")
        self._evaluate(statements)
        if (value := self._evaluate(expression)) is not None:
            vars(self._module)["_"] = value
            self._shown.add(value)

    def _evaluate(self, compiled: Any) -> object:
        value = eval(compiled, vars(self._module))
        if not compiled.co_flags & inspect.CO_COROUTINE:
            return value
        # One loop for all cells, so that a connection or a task of an earlier one still works.
        loop = self._loop = self._loop or _current_loop()
        task = loop.create_task(value)
        try:
            return loop.run_until_complete(task)
        finally:
            task.cancel()  # or an interrupted cell would go on during a later one


def _current_loop() -> "asyncio.AbstractEventLoop":
    """The one that an earlier cell's futures belong to, if there is one."""
    import asyncio  # it takes longer to import than all the rest

    with contextlib.suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def _compile(tree: ast.Module | ast.Expression, name: str, mode: str) -> Any:
    return compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)


def _ends_in_semicolon(code: str, last: ast.Expr) -> bool:
    line = code.encode().splitlines()[(last.end_lineno or 1) - 1]
    return line[last.end_col_offset :].lstrip().startswith(b";")


def _describe(error: BaseException) -> dict[str, str]:
    """An exception's own methods may raise."""
    name, value, lines = type(error).__name__, "<its str() failed>", ""
    with contextlib.suppress(Exception):
        value = str(error)
    with contextlib.suppress(Exception):
        described = traceback.TracebackException(type(error), error, _from_the_cell(error.__traceback__))
        described.stack[:] = [frame for frame in described.stack if not frame.filename.startswith(_OWN_FOLDER)]
        lines = "".join(described.format())
    texts = {"name": name, "value": value[:_VALUE_MAX_LENGTH], "traceback": lines[-_TRACEBACK_MAX_LENGTH:]}
    return {key: text.encode(errors="backslashreplace").decode() for key, text in texts.items()}


def _from_the_cell(trace: TracebackType | None) -> TracebackType | None:
    while trace and not trace.tb_frame.f_code.co_filename.startswith("<cell "):
        trace = trace.tb_next
    return trace
