"""Turns a key's name, such as `Enter` or `Control+a`, into DevTools key events."""

from typing import Any

from .devtools import StepError

_MODIFIERS = {"Alt": 1, "Control": 2, "Meta": 4, "Shift": 8}
_CODES = {
    "Backspace": 8,
    "Tab": 9,
    "Enter": 13,
    "Escape": 27,
    "Space": 32,
    "PageUp": 33,
    "PageDown": 34,
    "End": 35,
    "Home": 36,
    "ArrowLeft": 37,
    "ArrowUp": 38,
    "ArrowRight": 39,
    "ArrowDown": 40,
    "Insert": 45,
    "Delete": 46,
    **{f"F{number}": 111 + number for number in range(1, 13)},
}
_TEXT = {"Enter": "\r", "Space": " "}


def events(chord: str) -> list[dict[str, Any]]:
    held, _, key = chord[:-1].rpartition("+")
    key += chord[-1]
    names = held.split("+") if held else []
    if not set(names) <= _MODIFIERS.keys() or (len(key) > 1 and key not in _CODES):
        known = f"one character or one of {', '.join(_CODES)}, after any of {', '.join(_MODIFIERS)} and '+'"
        raise StepError(f"{chord!r} is not a key; use {known}")
    modifiers = sum(_MODIFIERS[name] for name in set(names))
    event: dict[str, Any] = {"modifiers": modifiers, "key": " " if key == "Space" else key}
    if key in _CODES:
        event |= {"code": key, "windowsVirtualKeyCode": _CODES[key]}
    elif key.isascii() and key.isalnum():
        event |= {
            "code": ("Digit" if key.isdigit() else "Key") + key.upper(),
            "windowsVirtualKeyCode": ord(key.upper()),
        }
    text = "" if modifiers & ~_MODIFIERS["Shift"] else _TEXT.get(key, key if len(key) == 1 else "")
    return [event | {"type": "keyDown" if text else "rawKeyDown", "text": text}, event | {"type": "keyUp"}]
