"""The shape of a request or of its answer: sizes, counts and switches, under names from this file alone. Pure."""

from collections.abc import Iterable, Mapping
from typing import Any

from hw_spec.calls import CallRequest, CallResult
from hw_spec.dispatch import Dispatch, ExecArgv
from hw_spec.errors import Fault
from hw_spec.result import Result

Metadata = dict[str, bool | int | list[str]]

#: Each field that is measured, and the name of its measure.
_COUNTED = {name: f"{name}Count" for name in ("argv", "env", "steps", "files")}
_TEXT = {"code": "codeBytes"}
_BASE64 = {"stdinBase64": "stdinBytes", "contentBase64": "contentBytes"}
#: These are kept as they are, if they are numbers or switches.
_KEPT = (
    *("sizeBytes", "offset", "length", "limit", "fileCount", "idleMs", "process", "signal"),
    *("eof", "more", "replace", "executable", "keepCookies", "close"),
)
_ARGS = (*_COUNTED, *_TEXT, *_BASE64, *_KEPT, *ExecArgv.refused_names, "cwd", "path", "to", "sha256")
#: The fields that a refusal may name. Any other name is the sender's own text.
_FIELDS = frozenset(
    (*(field.alias for field in Dispatch.model_fields.values()), *Dispatch.refused_names),
) | {f"args.{name}" for name in _ARGS}


def of_request(request: Dispatch | CallRequest) -> Metadata:
    return _measure(request.args)


def of_result(result: Result) -> Metadata:
    outputs = {
        "outputBytes": sum(each.size_bytes for each in result.outputs),
        "skippedOutputCount": result.skipped_output_count,
    }
    return _measure(result.payload) | _truncation(result) | outputs


def of_call_result(result: CallResult) -> Metadata:
    return _truncation(result) | {"answerBytes": _decoded_size(result.output.answer_base64)}


def of_refusal(args: object, faults: Iterable[Fault]) -> Metadata:
    """`args` can be anything, since it has not passed the gate."""
    paths = (fault.field.split(".") for fault in faults)
    known = {next((name for name in (".".join(path[:2]), path[0]) if name in _FIELDS), "") for path in paths}
    return _measure(args) | {"refusedFields": sorted(known - {""})}


def _truncation(result: Result | CallResult) -> Metadata:
    return {"stdoutTruncated": result.stdout_truncated, "stderrTruncated": result.stderr_truncated}


def _measure(fields: Any) -> Metadata:
    found: Metadata = {}
    for name, value in fields.items() if isinstance(fields, Mapping) else ():
        if name in _COUNTED and isinstance(value, list | dict):
            found[_COUNTED[name]] = len(value)
        elif name in _TEXT and isinstance(value, str):
            found[_TEXT[name]] = len(value.encode(errors="replace"))
        elif name in _BASE64 and isinstance(value, str):
            found[_BASE64[name]] = _decoded_size(value)
        elif name in _KEPT and type(value) in (int, bool) and 0 <= value < 2**53:
            found[name] = value
    return found


def _decoded_size(text: str) -> int:
    return (len(text) - text[-2:].count("=")) * 3 // 4
