"""Describes the Python names that the running build offers, and finds how today's break an earlier description."""

import ast
import enum
import inspect
import pkgutil
import re
import typing
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import PurePath
from typing import Any

from pydantic import BaseModel

import hw_client
import hw_spec

Description = dict[str, Any]

_PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__call__")
_POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
_REQUIRED = "<required>"
#: Their values belong to one release or one installation.
_VALUE_MAY_CHANGE = ("hw_spec:__version__", "hw_spec.adr:SHIPPED", "hw_spec.schemas:FOLDER")
#: Exports that a second module names on purpose, and the classes that docs/ledger.md describes.
_ALSO_OFFERED = (
    *("hw_client.client:WorkerError", "hw_client.run:OperationFailed"),
    *("hw_client.ledger:Ledger", "hw_client.ledger:Outcome", "hw_client.ledger:Row"),
)


def offered() -> dict[str, Description]:
    """Each name is spelt `module:name` or `module:Class.member`."""
    modules = ["hw_spec", *(each.name for each in pkgutil.iter_modules(hw_spec.__path__, "hw_spec."))]
    names = [f"{module}:{name}" for module in (*modules, "hw_client.stack") for name in _defined_in(module)]
    for name in dir(hw_client):
        names += [f"hw_client:{name}", f"{getattr(hw_client, name).__module__}:{name}"]
    classes = {name: value for name in (*names, *_ALSO_OFFERED) if inspect.isclass(value := pkgutil.resolve_name(name))}
    # A class that is offered under several names has its members listed under the first.
    for value, name in {value: name for name, value in reversed(classes.items())}.items():
        names += [f"{name}.{member}" for member in _members(value)]
    return {name: describe(name) for name in sorted({*names, *_ALSO_OFFERED})}


def describe(name: str) -> Description:
    """Raises ImportError or AttributeError if the name is gone."""
    module, _, path = name.partition(":")
    owner_name, _, member = path.rpartition(".")
    if owner_name:
        owner = pkgutil.resolve_name(f"{module}:{owner_name}")
        if issubclass(owner, BaseModel) and member in owner.model_fields:
            return {"onTheWire": owner.model_fields[member].alias}
        if member in _instance_attributes(owner) and member not in getattr(owner, "__members__", ()):
            return {}
    value = pkgutil.resolve_name(name)
    if name in _VALUE_MAY_CHANGE:
        return {}
    if inspect.isclass(value):
        return _describe_class(value)
    if inspect.isroutine(value) or hasattr(value, "__wrapped__"):
        return {"parameters": _parameters(value), "async": inspect.iscoroutinefunction(value)}
    return _describe_value(value)


def breaks(before: Description, now: Description) -> Iterator[str]:
    """How a program that was written for `before` could fail now. Additions that it need not know of are fine."""
    for key, old in before.items():
        if key not in now:
            yield f"it has no {key} any more"
        elif key == "parameters":
            yield from _parameter_breaks(old, now[key])
        elif isinstance(old, list):
            yield from (f"its {key} lost {each}" for each in old if each not in now[key])
        elif old != now[key]:
            yield f"its {key} changed from {old} to {now[key]}"


def _parameter_breaks(before: list[list[str]], now: list[list[str]]) -> Iterator[str]:
    by_name = {name: (kind, default) for name, kind, default in now}
    positional = [name for name, kind, _ in now if kind in _POSITIONAL]
    matched = set()
    for place, (name, kind, default) in enumerate(before):
        if kind.startswith("VAR_"):
            if kind not in [each for _, each, _ in now]:
                yield f"it no longer takes any number of {name}"
            continue
        in_that_place = positional[place] if place < len(positional) else None
        new_name = in_that_place if kind == "POSITIONAL_ONLY" else name
        if new_name not in by_name:
            yield f"the parameter {name} is gone"
            continue
        matched.add(new_name)
        new_kind, new_default = by_name[new_name]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in _POSITIONAL and new_name != in_that_place):
            yield f"the parameter {name} can no longer be passed as before"
        if default not in (_REQUIRED, new_default):
            yield f"the default of {name} changed from {default} to {new_default}"
    for name, kind, default in now:
        if name not in matched and default == _REQUIRED and not kind.startswith("VAR_"):
            yield f"the new parameter {name} is required"


def _describe_class(value: type) -> Description:
    ancestors = [base for base in value.__mro__[1:-1] if base.__module__.startswith(("hw_spec", "builtins"))]
    if issubclass(value, Exception):
        ancestors = list(value.__mro__[1:-1])
    description: Description = {"bases": [base.__name__ for base in ancestors]}
    constructors = [getattr(value, name) for name in ("__init__", "__new__")]
    if issubclass(value, BaseModel):
        description["parameters"] = [
            [name, "KEYWORD_ONLY", _REQUIRED if field.is_required() else _spell(field.default)]
            for name, field in value.model_fields.items()
        ]
    elif not issubclass(value, enum.Enum) and any(map(inspect.isfunction, constructors)):
        description["parameters"] = _parameters(value)
    return description


def _describe_value(value: object) -> Description:
    if isinstance(value, enum.Enum):
        return {"value": repr(value.value)}
    if isinstance(value, str | bytes | int | float | PurePath):
        return {"value": _spell(value)}
    if typing.get_origin(value) is typing.Literal:
        value = typing.get_args(value)
    if isinstance(value, Mapping | tuple | list | set | frozenset):
        return {"items": sorted(str(each) for each in value if isinstance(each, str | int))}
    return {}


def _parameters(value: Any) -> list[list[str]]:
    return [
        [name, each.kind.name, _REQUIRED if each.default is each.empty else _spell(each.default)]
        for name, each in inspect.signature(value).parameters.items()
    ]


def _spell(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


def _defined_in(module_name: str) -> set[str]:
    """The public names that a module's own statements define, and those in its `__all__`."""
    module = pkgutil.resolve_name(module_name)
    names = set(getattr(module, "__all__", ()))
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names |= {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and _is_stored(each)}
    return {name for name in names if hasattr(module, name) and (name[0] != "_" or name == "__version__")}


def _members(owner: type) -> set[str]:
    """What it inherits from a class in hw_spec is listed there."""
    own = [base for base in _own_classes(owner) if base is owner or not base.__module__.startswith("hw_spec")]
    names = {name for base in own for name in vars(base)} | _instance_attributes(owner)
    if issubclass(owner, BaseModel):
        names = (names - set(dir(BaseModel))) | set(owner.model_fields)
    return {name for name in names if name[0] != "_" or name in _PROTOCOL_METHODS}


@cache
def _instance_attributes(owner: type) -> frozenset[str]:
    """The names that are declared in the class, or assigned to `self` in a method."""
    names = set()
    for base in _own_classes(owner):
        names |= set(inspect.get_annotations(base))
        for node in ast.walk(ast.parse(inspect.getsource(base))):
            if isinstance(node, ast.Attribute) and _is_stored(node) and ast.unparse(node.value) == "self":
                names.add(node.attr)
    return frozenset(names)


def _own_classes(owner: type) -> list[type]:
    return [base for base in owner.__mro__ if base.__module__.startswith("hw_")]


def _is_stored(node: ast.Name | ast.Attribute) -> bool:
    return isinstance(node.ctx, ast.Store)
