"""A launch from an image, against one from the host's folders."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from hw_client.stack import DevelopmentStack
from hw_probes.bench.caller import Caller
from hw_probes.bench.timing import report, take_turns

_TWINS = """
[runtimes.image]
image = "{digest}"
programs = ["python3"]
[runtimes.binds]
binds = ["/usr"]
standardPlaces = true
programs = ["python3"]
"""


def _supervisor(*arguments: str) -> str:
    return subprocess.run([sys.executable, "-m", "hw_supervisor", *arguments], capture_output=True, text=True).stdout


def against_binds() -> None:
    with tempfile.TemporaryDirectory(prefix="hw-bench-", dir="/var/tmp") as name:
        (folder := Path(name)).chmod(0o755)
        digest = _supervisor("runtime", "python", "--root", str(root := folder / "root")).strip()
        (manifest := folder / "manifest.toml").write_text(_supervisor("manifest") + _TWINS.format(digest=digest))
        for pool, size in (("on", 4), ("off", 0)):
            with DevelopmentStack(root, settings={"manifest": str(manifest), "poolSize": size}) as stack:
                caller = partial(Caller.of(stack), "python3", "--version")
                times = take_turns(200, {name: partial(caller, runtime=name) for name in ("image", "binds")})
            image, binds = map(statistics.median, times.values())
            report(f"an image against binds, pool {pool}", f"{image / binds:.2f}x ({image:.1f} ms, {binds:.1f})", "1x")
