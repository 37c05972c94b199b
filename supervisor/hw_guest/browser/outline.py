"""Turns Chromium's accessibility tree into an indented outline: a line for each node that tells something."""

import json

from .devtools import Message

_UNTOLD = ("none", "generic", "InlineTextBox", "LineBreak", "ListMarker", "LabelText", "MenuListPopup")
_ROLES = {"RootWebArea": "document", "StaticText": "text", "Iframe": "iframe"}
_STATES = ("level", "checked", "pressed", "selected", "expanded", "disabled", "required", "invalid", "url")
_DEPTH_MAX = 40


def outline(nodes: list[Message]) -> str:
    by_id, lines = {node["nodeId"]: node for node in nodes}, []
    pending = [(node, 0, "") for node in nodes if "parentId" not in node]
    while pending:
        node, depth, said = pending.pop()
        role, name = _value(node, "role"), _value(node, "name").strip()
        # Text that only repeats the name or the value above it, as in a link or a field, is left out.
        is_repeated = role == "StaticText" and name in said
        if not (node["ignored"] or is_repeated or role == "InlineTextBox" or (role in _UNTOLD and not name)):
            lines.append("  " * min(depth, _DEPTH_MAX) + _line(node, _ROLES.get(role, role), name))
            depth, said = depth + 1, "" if role == "RootWebArea" else f"{name}\n{_value(node, 'value')}"
        children = [by_id[each] for each in node.get("childIds", []) if each in by_id]
        pending += [(child, depth, said) for child in reversed(children) if _value(child, "role") != "ListMarker"]
    return "\n".join(lines).encode(errors="replace").decode()


def _line(node: Message, role: str, name: str) -> str:
    states = {each["name"]: each["value"].get("value") for each in node.get("properties", [])}
    words = [role, *([json.dumps(name, ensure_ascii=False)] if name else [])]
    for state in _STATES:
        if (value := states.get(state)) not in (None, False, "false") and (state, role) != ("level", "listitem"):
            words.append(f"[{state}]" if value is True or value == "true" else f"[{state}={value}]")
    if value := _value(node, "value"):
        words.append(f"[value={json.dumps(value, ensure_ascii=False)}]")
    return "- " + " ".join(words)


def _value(node: Message, name: str) -> str:
    return str(node.get(name, {}).get("value", ""))
