"""Finds the faults in long lists, and in objects with many unknown keys, one at a time.

pydantic collects every fault before it reports any, so a hostile answer could make it use a great deal of memory.
"""

import functools
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from hw_spec.rules import Location
from hw_spec.wire import WireModel

#: Up to this many items in a list, or unknown keys in an object, are cheap enough for ordinary validation.
_MAX_LEFT_TO_PYDANTIC = 8


def bulk_faults(model: type[WireModel], value: object, location: Location = ()) -> Iterator[ErrorDetails]:
    """Yields faults as it finds them. If it yields none, validating `value` can find only a small number."""
    if not isinstance(value, dict):
        return
    names, nested = _layout(model)
    if len(value) > len(names) + _MAX_LEFT_TO_PYDANTIC:
        for name in value:
            if name not in names:
                yield {"type": "extra_forbidden", "loc": (*location, name), "msg": "", "input": None}
    for name, kind, is_list in nested:
        if not (inner := value.get(name)):
            continue
        if not is_list:
            yield from bulk_faults(kind, inner, (*location, name))
        elif isinstance(inner, list):
            yield from _item_faults(kind, inner, (*location, name))


def _item_faults(kind: Any, items: list[object], location: Location) -> Iterator[ErrorDetails]:
    is_model = _is_model(kind)
    for index, item in enumerate(items):
        is_valid = True
        for fault in bulk_faults(kind, item, (*location, index)) if is_model else ():
            is_valid = False
            yield fault
        if is_valid and len(items) > _MAX_LEFT_TO_PYDANTIC:
            try:
                _adapter(kind).validate_python(item, strict=True, by_alias=True, by_name=False)
            except ValidationError as error:
                for fault in error.errors(include_url=False, include_input=False):
                    yield {**fault, "loc": (*location, index, *fault["loc"])}


@functools.cache
def _layout(model: type[WireModel]) -> tuple[frozenset[str], list[tuple[str, Any, bool]]]:
    """The wire names of the model's fields, and a `(name, inner type, is a list)` for each list or model among them."""
    nested = []
    for field in model.model_fields.values():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        if lists := [kind for kind in kinds if typing.get_origin(kind) is list]:
            nested.append((str(field.alias), typing.get_args(lists[0])[0], True))
        else:
            nested += [(str(field.alias), kind, False) for kind in kinds if _is_model(kind)]
    return frozenset(str(field.alias) for field in model.model_fields.values()), nested


def _is_model(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, WireModel)


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
