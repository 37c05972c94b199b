"""The dispatch gate: only typed operations leave the API. Pure."""

import itertools
import json
import re
import secrets
import shlex
from collections.abc import Mapping
from typing import Any

from hw_spec.allowlist import is_in_folder, narrow
from hw_spec.dispatch import Dispatch, ExecArgv, args_model
from hw_spec.errors import refuse
from hw_spec.manifest import Manifest
from hw_spec.names import is_shell
from hw_spec.text import quoted, suggest

Request = Mapping[str, Any] | Dispatch

_COMMAND_KEYS = ("argv", "cmd", "command", "script", "shell")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?~\n]|^\s*\w+=")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*\"""")
_LINE_SHOWN_MAX = 1000
_ALLOWLIST_MAX = 256


def check(request: Request, manifest: Manifest | None = None) -> Dispatch:
    """Returns the dispatch to send: with a nonce and, given the manifest, with the allowlist that it derives.

    Raises InputError for a raw shell, an environment, or anything else that the wire or the manifest refuses.
    """
    # A model can be built or changed without validation, so it is checked like any other request.
    fields = request.model_dump(exclude_none=True) if isinstance(request, Dispatch) else dict(request)
    refuse_command_lines(fields)
    if fields.get("nonce") is None:
        fields["nonce"] = secrets.token_hex(16)
    dispatch = Dispatch.from_wire(fields)
    if manifest and (allowlist := _allowlist(dispatch, manifest)) is not None:
        return dispatch.model_copy(update={"executable_allowlist": allowlist})
    return dispatch


def refuse_command_lines(fields: dict[str, Any]) -> None:
    args = fields["args"] if isinstance(fields.get("args"), dict) else {}
    for prefix, holder in (("", fields), ("args.", args)):
        for key in _COMMAND_KEYS:
            if isinstance(line := holder.get(key), str):
                raise refuse(prefix + key, f"there is no raw shell; {_argv_form(line)}")
        for key in holder.keys() & ExecArgv.refused_names.keys():
            if not (prefix and key == "env" and fields.get("schemaVersion") != 1):
                raise refuse(prefix + key, ExecArgv.refused_names[key])
    argv = args.get("argv")
    if not (isinstance(argv, list) and argv and all(isinstance(word, str) for word in argv)):
        return
    if is_shell(argv[0]):
        lines = [line for flag, line in itertools.pairwise(argv) if re.fullmatch("-[a-z]*c", flag)]
        advice = _argv_form(lines[0] if lines else "")
        raise refuse("args.argv", f"{quoted(argv[0])} is a shell, and there is no raw shell; {advice}")
    if " " in argv[0] and not argv[0].startswith("/"):
        line = f"{argv[0]} {shlex.join(argv[1:])}"
        raise refuse("args.argv", f"there is no raw shell to split {quoted(argv[0])}; {_argv_form(line)}")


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
