"""The program that makes the largest result for what it prints: 117 MiB for 8 MiB on each stream."""

from hw_spec.limits import MIB

#: The shipped manifest's ceiling for each stream.
MAX_BYTES = 8 * MIB
LIMITS = {"stdioMaxBytes": MAX_BYTES, "timeoutMs": 300_000}


def printed(size: int) -> bytes:
    """JSON takes six bytes for each NUL, and the last byte, which is not UTF-8, adds a copy in base64."""
    return bytes(size - 1) + b"\xff"


def argv(size: int) -> list[str]:
    """Writes `printed(size)` to both streams."""
    source = f"import sys\nfor to in sys.stdout, sys.stderr: to.buffer.write(bytes({size - 1}) + b'\\xff'); to.flush()"
    return ["python3", "-Sc", source]
