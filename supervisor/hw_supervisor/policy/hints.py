"""Advice for a program that has failed in a way that the sandbox explains.

What the program printed only chooses among these sentences. The one thing that they quote is a path of the run.
"""

import re
from collections.abc import Callable, Iterator, Sequence

from hw_spec.dispatch import Network
from hw_spec.text import quoted

#: How much of the end of each stream is looked at.
SAID_BYTES = 4096

_MISSING = re.compile("no such file|not found|cannot find|can't open|not a git repository|no makefile found", re.I)
_READ_ONLY = re.compile("read-only file system|EROFS", re.I)
_OFFLINE = re.compile(
    "network is unreachable|name resolution|resolve host|name or service not known|UnknownHostException"
    "|EAI_AGAIN|ENOTFOUND|ENETUNREACH",
    re.I,
)
_CROSS_DEVICE = re.compile("cross-device link|EXDEV", re.I)
_WORD = re.compile(r"""[^\s'"`:,()\[\]]+""")
_LASTING = "For a working folder that lasts, open the run with persistent=True."


def hints(said: str, argv: Sequence[str], network: Network, is_input: Callable[[str], bool] | None) -> Iterator[str]:
    """`is_input` tells whether /workspace/input has a path. It is None for a run with a lasting folder."""
    if is_input and _MISSING.search(said):
        words = (word.removeprefix("/workspace/output/").removeprefix("./") for word in (*_WORD.findall(said), *argv))
        if path := next(filter(is_input, words), None):
            yield (
                f"Programs start in the empty /workspace/output, and the run's {quoted(path)} is in /workspace/input: "
                f"name it as {quoted('/workspace/input/' + path)}, or pass cwd='/workspace/input'. {_LASTING}"
            )
    if _READ_ONLY.search(said):
        if is_input:
            yield f"/workspace/input is read-only, like the system's folders: write to /workspace/output. {_LASTING}"
        else:
            yield "The system's folders are read-only: write to /workspace/run, which lasts, or to /tmp."
    if network == "off" and _OFFLINE.search(said):
        yield "The network is off. Pass network='proxy-only' to reach the hosts that the manifest's [egress] lists."


def of_the_kernel(said: str, landlock_abi: int) -> Iterator[str]:
    if landlock_abi == 1 and _CROSS_DEVICE.search(said):
        yield "This host's Landlock forbids renames between folders: copy the file, or ask for Linux 5.19 or later."
