"""Makes `plt.show()` show the open figures as a cell's results, and loads nothing until the code imports pyplot."""

import importlib
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

_BACKEND = "hw_notebook_backend"


class PyplotHook:
    """A finder for `sys.meta_path` that finds nothing. MPLBACKEND would reach children, which lack our backend."""

    def __init__(self, show: Callable[[], None]) -> None:
        self._show = show

    def find_spec(self, name: str, *_: object) -> None:
        if name == "matplotlib.pyplot":
            backend = sys.modules[_BACKEND] = ModuleType(_BACKEND)
            canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg
            vars(backend).update(FigureCanvas=canvas, show=lambda *_, **__: self._show())
            sys.modules["matplotlib"].use(f"module://{_BACKEND}")
            # For a figure's own `show`. It is shown when the cell ends.
            warnings.filterwarnings("ignore", "(FigureCanvasAgg is non-interactive|Matplotlib is currently using)")
