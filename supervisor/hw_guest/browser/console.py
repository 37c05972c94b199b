"""Keeps what a page has logged, and the errors that it has not caught, until they are asked for."""

import json

from .devtools import Message

_KEPT, _TEXT_MAX_LENGTH = 100, 500


class Console:
    def __init__(self) -> None:
        self._kept: dict[str, list[Message]] = {"console": [], "pageErrors": []}
        self._omitted = 0

    def notice(self, method: str, event: Message) -> None:
        match method:
            case "Runtime.consoleAPICalled":
                frames = event.get("stackTrace", {}).get("callFrames") or [{}]
                self._keep("console", event["type"], " ".join(map(_shown, event["args"])), frames[0])
            case "Log.entryAdded":  # the browser's own, such as a resource that did not load
                self._keep("console", event["entry"]["level"], event["entry"]["text"], event["entry"])
            case "Runtime.exceptionThrown":
                details = event["exceptionDetails"]
                self._keep("pageErrors", "error", _shown(details.get("exception", {})) or details["text"], details)

    def take(self) -> Message:
        """The first of each kind are kept, since later ones often only follow from them."""
        taken = {**self._kept, "consoleOmitted": self._omitted}
        self._kept, self._omitted = {name: [] for name in self._kept}, 0
        return taken

    def _keep(self, name: str, level: str, text: str, place: Message) -> None:
        if len(self._kept[name]) == _KEPT:
            self._omitted += 1
            return
        line = place["lineNumber"] + 1 if "lineNumber" in place else None
        self._kept[name].append({"level": level, "text": _cut(text), "url": _cut(place.get("url", "")), "line": line})


def _shown(value: Message) -> str:
    """Much as a console shows it."""
    if "value" in value:
        return value["value"] if isinstance(value["value"], str) else json.dumps(value["value"])
    if "preview" in value and value.get("subtype") in (None, "array"):
        fields, is_array = value["preview"]["properties"], value.get("subtype") == "array"
        inside = ", ".join(("" if is_array else f"{each['name']}: ") + each.get("value", "") for each in fields)
        return f"[{inside}]" if is_array else f"{{{inside}}}"
    return str(value.get("description", value.get("type", "")))


def _cut(text: str) -> str:
    return text[:_TEXT_MAX_LENGTH].encode(errors="replace").decode()
