"""Decides which of the sandbox's bytes may be shown as an image. One that a model's API refuses can end a chat."""

import struct
from typing import NamedTuple

from hw_spec.limits import MIB

MAX_BYTES, MAX_SIDE, MAX_COUNT = MIB, 8000, 4
SUFFIXES = (".png", ".jpg", ".jpeg")
RULE = f"An image is shown if it is a whole PNG or JPEG of at most 1 MiB and {MAX_SIDE} pixels a side."
TOO_MANY = f"Only the first {MAX_COUNT} images are shown."
_PNG_START, _PNG_END = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", b"IEND\xaeB`\x82"
_JPEG_FRAMES = (0xC0, 0xC1, 0xC2)


class Image(NamedTuple):
    mime_type: str
    data: bytes


def checked(data: bytes) -> Image | None:
    """Goes by the bytes, and not by what the sandbox calls them. It reads only the headers and the end."""
    if len(data) > MAX_BYTES:
        return None
    if data.startswith(_PNG_START) and data[24:].endswith(_PNG_END):
        mime_type, sides = "image/png", struct.unpack_from(">II", data, len(_PNG_START))
    elif data.startswith(b"\xff\xd8") and data.endswith(b"\xff\xd9"):
        mime_type, sides = "image/jpeg", _jpeg_sides(data)
    else:
        return None
    return Image(mime_type, data) if all(0 < side <= MAX_SIDE for side in sides) else None


def _jpeg_sides(data: bytes) -> tuple[int, ...]:
    at = 2
    while at + 9 <= len(data) and data[at] == 0xFF:
        if data[at + 1] in _JPEG_FRAMES:
            return struct.unpack_from(">HH", data, at + 5)
        at += 2 + int.from_bytes(data[at + 2 : at + 4])
    return 0, 0
