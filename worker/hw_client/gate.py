"""The dispatch gate: only typed operations leave the API."""

from collections.abc import Mapping
from typing import Any

from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.names import is_shell
from hw_spec.text import quoted


def check(request: Mapping[str, Any] | Dispatch) -> Dispatch:
    """Raises InputError for a raw shell, an environment, or anything else that the wire refuses."""
    dispatch = request if isinstance(request, Dispatch) else Dispatch.from_wire(dict(request))
    if dispatch.op == "exec_argv" and is_shell(program := dispatch.args["argv"][0]):
        advice = 'name the program itself, as in ["python3", "-c", "print(42)"]'
        raise refuse("args.argv", f"{quoted(program)} is a shell, and there is no raw shell; {advice}")
    return dispatch
