"""The dispatch gate: only typed operations leave the API. Pure."""

import contextlib
import itertools
import json
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from hw_spec.allowlist import is_in_folder, narrow
from hw_spec.dispatch import Dispatch, ExecArgv, args_model
from hw_spec.errors import Fault, InputError, refuse
from hw_spec.manifest import Manifest
from hw_spec.names import is_shell
from hw_spec.text import quoted, suggest

Request = Mapping[str, Any] | Dispatch

_COMMAND_KEYS = ("argv", "cmd", "command", "script", "shell")
_REASONS = dict.fromkeys(_COMMAND_KEYS, "gate_raw_shell") | dict.fromkeys(
    ("env", "environment", "envPassthrough"), "gate_environment"
)
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*\w+=")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")
_LINE_SHOWN_MAX = 1000
_ALLOWLIST_MAX = 256


class Refusal(InputError):
    """A request that the gate has refused. `reason` is that of its row in the ledger."""

    def __init__(self, *faults: Fault, source: str | None = None, reason: str = "gate_invalid") -> None:
        super().__init__(*faults, source=source)
        self.reason = reason
        #: What was refused, until it has been recorded.
        self.request: Mapping[str, Any] | None = None


@contextlib.contextmanager
def refusing(request: Request, reason: str = "gate_invalid") -> Iterator[None]:
    """Makes an InputError in the block a Refusal of this request. One that is a Refusal already keeps its reason."""
    try:
        yield
    except InputError as error:
        refusal = error if isinstance(error, Refusal) else Refusal(*error.faults, source=error.source, reason=reason)
        refusal.request = _fields(request)
        raise refusal from None


def check(request: Request, manifest: Manifest | None = None) -> Dispatch:
    """Returns the dispatch to send: with a nonce and, given the manifest, with the allowlist that it derives.

    Raises InputError for a raw shell, an environment, or anything else that the wire or the manifest refuses.
    """
    # A model can be built or changed without validation, so it is checked like any other request.
    fields = _fields(request)
    refuse_command_lines(fields)
    if fields.get("nonce") is None:
        fields["nonce"] = secrets.token_hex(16)
    dispatch = Dispatch.from_wire(fields)
    if manifest:
        with refusing(request, "gate_not_in_manifest"):
            allowlist = _allowlist(dispatch, manifest)
        if allowlist is not None:
            return dispatch.model_copy(update={"executable_allowlist": allowlist})
    return dispatch


def _fields(request: Request) -> dict[str, Any]:
    return request.model_dump(exclude_none=True) if isinstance(request, Dispatch) else dict(request)


def refuse_command_lines(fields: dict[str, Any]) -> None:
    args = fields["args"] if isinstance(fields.get("args"), dict) else {}
    for prefix, holder in (("", fields), ("args.", args)):
        for key in _COMMAND_KEYS:
            if isinstance(line := holder.get(key), str):
                raise _raw_shell(prefix + key, f"there is no raw shell; {_argv_form(line)}")
        for key in holder.keys() & ExecArgv.refused_names.keys():
            if not (prefix and key == "env" and fields.get("schemaVersion") != 1):
                reason = _REASONS.get(key, "gate_invalid")
                raise Refusal(Fault(prefix + key, ExecArgv.refused_names[key]), reason=reason)
    argv = args.get("argv")
    if not (isinstance(argv, list) and argv and all(isinstance(word, str) for word in argv)):
        return
    if is_shell(argv[0]):
        lines = [line for flag, line in itertools.pairwise(argv) if re.fullmatch("-[a-z]*c", flag)]
        advice = _argv_form(lines[0] if lines else "")
        raise _raw_shell("args.argv", f"{quoted(argv[0])} is a shell, and there is no raw shell; {advice}")
    if " " in argv[0] and not argv[0].startswith("/"):
        line = f"{argv[0]} {shlex.join(argv[1:])}"
        raise _raw_shell("args.argv", f"there is no raw shell to split {quoted(argv[0])}; {_argv_form(line)}")


def _raw_shell(field: str, message: str) -> Refusal:
    return Refusal(Fault(field, message), reason="gate_raw_shell")


def _argv_form(line: str) -> str:
    """Returns advice on what to send in place of a command line."""
    if len(line) <= _LINE_SHOWN_MAX and _SHELL_SYNTAX.search(_QUOTED.sub("", line)):
        return (
            "pipes, redirections, variables and wildcards need one, so send each program as an operation of its own, "
            'or a script, as in ["python3", "-c", "print(42)"]'
        )
    try:
        words = shlex.split(line) if len(line) <= _LINE_SHOWN_MAX else []
    except ValueError:
        words = []
    if words and not is_shell(words[0]):
        return f"send args.argv as {json.dumps(words)}"
    return 'name the program itself in args.argv, as in ["python3", "-c", "print(42)"]'


def _allowlist(dispatch: Dispatch, manifest: Manifest) -> list[str] | None:
    """Returns the `executableAllowlist` to attach, or None for an operation that names no program."""
    entry = manifest.operations.get(dispatch.op)
    if entry is None:
        advice = suggest(dispatch.op, manifest.operations)
        raise refuse("op", f"the manifest has no entry for {quoted(dispatch.op)}; {advice}")
    name = dispatch.runtime or entry.runtime or manifest.default_runtime
    if name not in manifest.runtimes:
        raise refuse("runtime", f"the manifest has no {quoted(name)}; {suggest(name, manifest.runtimes)}")
    model = args_model(entry.handler, dispatch.persistent)
    if not (model and issubclass(model, ExecArgv)):
        return None
    program = model.from_wire(dispatch.args, "args").program
    allowlist = narrow(manifest.runtimes[name], dispatch.executable_allowlist, dispatch.persistent)
    allowlist.require(program)
    programs = allowlist.programs
    if allowlist.has_whole_folder and is_in_folder(program):
        programs = [*programs, program]
    # A list too long for the wire is narrowed to the one name that this operation launches.
    return programs if len(programs) <= _ALLOWLIST_MAX else [program]
