"""The two clients behind one face: each takes a call by its TypeScript names, and gives its outcome as JSON."""

import base64
import contextlib
import dataclasses
import io
import json
import os

from pydantic.alias_generators import to_camel, to_snake

from hw_client import CallResult, Client, Policy
from hw_spec.wire import WireModel


@dataclasses.dataclass(frozen=True)
class Special:
    """An argument that each client has in its own form: a `stream`, or a callback to `show` or to `abort` at output."""

    special: str
    value: bytes = b""


def _encoded(value):
    value = Special("bytes", value) if isinstance(value, bytes) else value
    return {"special": value.special, "value": base64.b64encode(value.value).decode()}


class NodeProcess:
    def __init__(self, process):
        self._process = process

    def call(self, target, method, args=(), options=None, name=None):
        call = {"target": target, "method": method, "args": args, "options": options or {}, "name": name}
        print(json.dumps(call, default=_encoded), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class TypeScriptClient:
    def __init__(self, node):
        self._node, self._rows = node, {}
        node.call("process", "chdir", [os.getcwd()])

    def call(self, *arguments):
        outcome = self._node.call(*arguments)
        for row in outcome.pop("rows"):
            self._store(row)
        return outcome

    def _store(self, row):
        """Keeps one row for each hash, as the Python client's ledger does when a dispatch is sent again."""
        key = row.get("callHash", row["dispatchHash"])
        earlier = self._rows.get(key)
        assert earlier or row["outcome"] == "pending" or key.startswith("refused:"), "it was sent with no row"
        if earlier and row["kind"] == "operation":
            is_again = row["outcome"] == "pending" and earlier["outcome"] != "blocked"
            row["mayHaveRunBefore"] |= earlier["mayHaveRunBefore"] or is_again
        self._rows[key] = row

    def rows(self):
        return sorted(self._rows.values(), key=lambda row: row.pop("kind") == "call")


class Interrupted(Exception):
    """What a Python caller raises where a TypeScript caller aborts."""


class PythonClient(contextlib.ExitStack):
    def __init__(self, ledger):
        super().__init__()
        self._objects, self._ledger = {}, ledger

    def call(self, target, method, args, options, name):
        self._shown = []
        args = [self._native(each) for each in args]
        options = {to_snake(key).replace("sha_256", "sha256"): self._native(each) for key, each in options.items()}
        try:
            outcome = {"value": _described(self._perform(target, method, args, options, name))}
        except Exception as error:
            names = ("violations", "faults", "problem", "may_have_run", "dispatch", "result")
            value = {to_camel(each): _described(getattr(error, each, None)) for each in names} | {"message": str(error)}
            outcome = {"error": type(error).__name__.replace("Refusal", "InputError"), "value": value}
        return outcome | {"shown": [[piece.stream, base64.b64encode(piece.data).decode()] for piece in self._shown]}

    def rows(self):
        return [row.to_wire() for row in (*self._ledger.rows(), *self._ledger.calls())]

    def _perform(self, target, method, args, options, name):
        if target == "Client":
            policy = Policy.from_wire(options.pop("policy"))
            self._objects[name] = self.enter_context(Client(policy=policy, ledger=self._ledger, **options))
            return None
        member = getattr(self._objects[target], to_snake(method))
        value = member(*(args[0] if method == "browse" else args), **options) if callable(member) else member
        if method not in ("run", "session", "start"):
            return value
        self._objects[name] = value
        return None

    def _native(self, value):
        if not isinstance(value, Special):
            return value
        return {"stream": io.BytesIO(value.value), "show": self._shown.append, "abort": _interrupt}[value.special]


def _interrupt(_):
    raise Interrupted


def _described(value):
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, list | tuple) and not hasattr(value, "_asdict"):
        return [_described(each) for each in value]
    if isinstance(value, CallResult):
        names = ("stdout", "stderr", "results", "error", "payload", "changes", "changes_omitted")
        return value.to_wire() | {to_camel(name): _described(getattr(value, name)) for name in names}
    if isinstance(value, WireModel):
        return json.loads(value.as_sent()) if hasattr(value, "as_sent") else value.to_wire()
    if dataclasses.is_dataclass(value):
        return dataclasses.asdict(value)
    return value._asdict() if hasattr(value, "_asdict") else value
