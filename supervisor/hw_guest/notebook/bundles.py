"""Turns a value into a Jupyter MIME bundle, by the methods that IPython would call."""

import base64
import contextlib
import io
import json
import sys
from collections.abc import Callable
from typing import Any

Bundle = dict[str, Any]

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
    "application/json": "_repr_json_",
}
_TEXT_MAX_LENGTH = 100_000


class Shown:
    """The results of one cell. A form that does not fit is left out and counted, and the plain text is tried first."""

    def __init__(self, max_bytes: int) -> None:
        self.bundles: list[Bundle] = []
        self.omitted = 0
        self._room = max_bytes
        self._figures: list[object] = []

    def add(self, value: object) -> None:
        kept: Bundle = {}
        for kind, form in bundle(value).items():
            with contextlib.suppress(TypeError, ValueError):  # not JSON
                if (size := len(encoded := json.dumps({kind: form}, allow_nan=False))) <= self._room:
                    kept |= json.loads(encoded)  # a copy, since the cell may go on to change it
                    self._room -= size
                    continue
            self.omitted += 1
        self.bundles += [kept] if kept else []
        self._figures += [value] if _is_figure(value) else []

    def add_open_figures(self) -> None:
        """Shows each figure once, and closes it."""
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            figures = [pyplot.figure(number) for number in pyplot.get_fignums()]
            pyplot.close("all")
            for figure in figures:
                if figure not in self._figures:
                    self.add(figure)


def bundle(value: object) -> Bundle:
    text = repr(value)
    forms = {"text/plain": text if len(text) <= _TEXT_MAX_LENGTH else text[:_TEXT_MAX_LENGTH] + "..."}
    if _is_figure(value):
        value.savefig(png := io.BytesIO(), format="png", bbox_inches="tight")  # type: ignore[attr-defined]
        return forms | {"image/png": _as_json(png.getvalue())}
    offered = {kind: _ask(value, name) for kind, name in _METHODS.items()}
    if isinstance(whole := _ask(value, "_repr_mimebundle_", include=None, exclude=None), dict):
        offered |= whole
    return forms | {str(kind): _as_json(form) for kind, form in offered.items() if form is not None}


def _ask(value: object, name: str, **options: object) -> object:
    """The method is looked up on the type, so a class and a mock offer nothing. One that fails offers nothing too."""
    method: Callable[..., object] | None = getattr(type(value), name, None)
    with contextlib.suppress(Exception):
        answer = method(value, **options) if method else None
        return answer[0] if isinstance(answer, tuple) else answer  # with its metadata
    return None


def _as_json(form: object) -> Any:
    return base64.b64encode(form).decode() if isinstance(form, bytes) else form


def _is_figure(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ()))
