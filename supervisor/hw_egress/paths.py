"""Whether a request's path lies within a rule's, however a server may read it. Pure."""

import re
import unicodedata
from collections.abc import Sequence
from urllib.parse import unquote

_DECODINGS_MAX = 4
#: A segment that some server takes for `.` or `..`, a control character, or the `%u` escape of IIS.
_AMBIGUOUS = re.compile(r"/ *\.[. ]*(?:[/;?#]|$)|[\x00-\x1f\x7f]|%u[0-9a-fA-F]{4}")
_PARAMETERS = re.compile(r";[^/]*")
_END = re.compile(r"[;?#]")
_SLASHES = re.compile("//+")


def is_within(path: str, patterns: Sequence[str]) -> bool:
    """`path` has no query. One pattern must match it as it is written, and in each way that it may be read."""
    decoded = _decoded(path)
    if decoded is None or _AMBIGUOUS.search(decoded):
        return False
    readings = {decoded, _PARAMETERS.sub("", decoded), _END.split(decoded, maxsplit=1)[0]}
    readings |= {_SLASHES.sub("/", reading) for reading in readings}
    return any(
        _matches(path, pattern) and all(_matches(reading, _decoded(pattern) or "") for reading in readings)
        for pattern in patterns
    )


def _decoded(path: str) -> str | None:
    """None if it is not UTF-8, as the overlong forms of a dot are not, or if it is encoded too many times over."""
    for _ in range(_DECODINGS_MAX):
        try:
            plainer = unicodedata.normalize("NFKC", unquote(path, errors="strict")).replace("\\", "/")
        except UnicodeDecodeError:
            return None
        if plainer == path:
            return path
        path = plainer
    return None


def _matches(path: str, pattern: str) -> bool:
    """A `*` at the end stands for all the rest. Any other stays within its segment."""
    rest = ".*" if pattern.endswith("*") else ""
    return bool(re.fullmatch("[^/]*".join(map(re.escape, pattern.rstrip("*").split("*"))) + rest, path))
