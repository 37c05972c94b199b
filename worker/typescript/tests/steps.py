"""What the table of scenarios is written in. A step is a function of the scene, and asserts what must come of it."""

import base64
import functools
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any


@dataclass
class Scene:
    """One scenario on one client, in a working folder of its own."""

    client: Any
    relay: Any
    #: What `Client` is given, unless a step says otherwise.
    settings: dict
    #: Another holder of the token, which goes straight to the worker.
    intruder: Any
    #: The outcome of each named step, and of the last one that failed as `error`.
    values: dict = field(default_factory=dict)


@dataclass(frozen=True)
class Ref:
    """A part of an earlier outcome, such as `error.dispatch`."""

    path: str

    def of(self, values):
        return functools.reduce(
            lambda at, step: at[int(step) if step.isdigit() else step], self.path.split("."), values
        )


class Has(str):
    """Any text that contains this one."""


def _require(found, wanted, values, place):
    wanted = wanted.of(values) if isinstance(wanted, Ref) else wanted
    if isinstance(wanted, dict) and isinstance(found, dict):
        for name, each in wanted.items():
            _require(found[name], each, values, f"{place}.{name}")
    elif isinstance(wanted, list) and isinstance(found, list) and len(found) == len(wanted):
        for index, each in enumerate(wanted):
            _require(found[index], each, values, f"{place}.{index}")
    elif isinstance(wanted, bytes):
        assert base64.b64decode(found["base64"]) == wanted, place
    else:
        assert wanted in found if isinstance(wanted, Has) else found == wanted, f"{place} is {found!r}, not {wanted!r}"


@dataclass(frozen=True)
class Call:
    """A method or a property of an object. Of an object in `wanted`, only the named fields are looked at."""

    path: str
    args: tuple
    options: dict
    name: str | None = None
    wanted: Any = ...
    error: str | None = None
    shown: bytes | None = None

    def named(self, name):
        return replace(self, name=name)

    def gives(self, value=..., **fields):
        return replace(self, wanted=fields or value)

    def raises(self, error, **fields):
        return replace(self, error=error, wanted=fields)

    def rejects(self, *violations):
        listed = [dict(zip(("code", "field"), each.partition(" ")[::2], strict=True)) for each in violations]
        return self.raises("EvidenceRejected", violations=listed)

    def refuses(self, field, advice=""):
        return self.raises("InputError", faults=[{"field": field}], message=Has(advice))

    def shows(self, stdout):
        return replace(self, shown=stdout)

    def __call__(self, scene):
        def resolved(value):
            return value.of(scene.values) if isinstance(value, Ref) else value

        target, _, method = self.path.partition(".")
        options = {name: resolved(each) for name, each in self.options.items()}
        if target == "Client":
            options = scene.settings | options | {"policy": scene.settings["policy"] | options.get("policy", {})}
        outcome = scene.client.call(target, method, [*map(resolved, self.args)], options, self.name)
        assert outcome.get("error") == self.error, f"{self.path}: {str(outcome)[:2000]}"
        if self.wanted is not ...:
            _require(outcome["value"], self.wanted, scene.values, self.path)
        if self.shown is not None:
            pieces = [base64.b64decode(data) for stream, data in outcome["shown"] if stream == "stdout"]
            assert "".join(piece.decode() for piece in pieces).encode() == self.shown, pieces
        scene.values["error" if self.error else self.name] = outcome["value"]


def call(path, *args, **options):
    return Call(path, args, options)


def client(**options):
    """Makes `client` anew, with a plain `run` and a `folder`, which is a run with a lasting folder."""

    def step(scene):
        call("Client", **options).named("client")(scene)
        call("client.run", "acme").named("run")(scene)
        call("client.run", "acme", persistent=True).named("folder")(scene)

    return step


def script(route, *answers):
    """How the relay answers the next requests on a route."""
    return lambda scene: scene.relay.scripts[route].extend(answers)


def sent(route, count, distinct=None):
    """How many requests the route has had so far, and how many different ones."""

    def step(scene):
        bodies = scene.relay.bodies[route]
        assert (len(bodies), len(set(bodies))) == (count, count if distinct is None else distinct)

    return step


def intrude(run, path, content):
    """As a compromised worker can: it writes to the run with a dispatch of its own."""

    def step(scene):
        call(f"{run}.runId").named("runId")(scene)
        scene.intruder.run("acme", scene.values["runId"], persistent=run == "folder").write(path, content)

    return step


def local(files):
    """Makes local files. A Path is the target of a link, and a name that ends in `*` is of an executable."""

    def step(_):
        for name, content in files.items():
            (path := Path(name.removesuffix("*"))).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, Path):
                path.symlink_to(content)
            else:
                path.write_bytes(content)
                path.chmod(0o755 if name.endswith("*") else 0o644)

    return step


def holds(folder, files):
    """The local folder has these files, written as for `local`, and no others."""

    def step(_):
        found = {}
        for path in Path(folder).rglob("*"):
            if path.is_symlink():
                found[str(path.relative_to(folder))] = path.readlink()
            elif path.is_file():
                found[str(path.relative_to(folder)) + "*" * (path.stat().st_mode & 1)] = path.read_bytes()
        assert found == files

    return step
