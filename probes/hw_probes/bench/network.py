"""What the egress proxy and the browser cost."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from hw_client.run import Run
from hw_probes import internet, netns
from hw_probes.bench.timing import medians, report
from hw_spec.limits import MIB

_DOWNLOAD_BYTES = 1024 * MIB


def succeed(run: Run, *argv: str, **fields: Any) -> str:
    if (result := run.exec(argv, b"", None, **fields)).status != "ok":
        raise RuntimeError(f"{result.message}\n{result.stderr}")
    return result.stdout


def _command(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def allowing(host: str) -> str:
    """The development manifest, in which this host can be reached at the decoy's address."""
    shipped = subprocess.check_output([_command("hw-supervisor"), "manifest", "--mode", "development"], text=True)
    listed = shipped.replace("hosts = []", f'hosts = ["{host}"]')
    return listed.replace("allowRanges = []", f'allowRanges = ["{netns.OUTSIDE}/32"]')


class _Site(internet.QuietHandler):
    def do_GET(self) -> None:
        if self.path == "/large":
            self.send_response(200)
            self.send_header("Content-Length", str(_DOWNLOAD_BYTES))
            self.end_headers()
            block = bytes(MIB)
            for _ in range(_DOWNLOAD_BYTES // MIB):
                self.wfile.write(block)
        else:
            self.answer(200, b"<title>Bench</title><h1>A page</h1>", Content_Type="text/html")


def network() -> None:
    """In a namespace with no link to the outside, which this process never leaves."""
    if os.geteuid() != 0 or not netns.isolate():
        print("The proxy's figures need root.")
        return
    site = f"http://{netns.OUTSIDE}"
    with tempfile.NamedTemporaryFile("w") as manifest, internet.serving(internet.Server((netns.OUTSIDE, 80), _Site)):
        manifest.write(allowing(netns.OUTSIDE))
        manifest.flush()
        with netns.IsolatedStack(settings={"manifest": manifest.name}) as stack:
            _proxy_figures(Run(stack.connect(), "bench"), site)


def _proxy_figures(run: Run, site: str) -> None:
    starts: dict[str, list[float]] = {"off": [], "proxy-only": []}

    def start(network: str) -> None:
        asked = time.time()
        starts[network].append((float(succeed(run, "date", "+%s.%N", network=network)) - asked) * 1000)

    off, proxied = medians(100, lambda: start("off"), lambda: start("proxy-only"))
    added = statistics.median(starts["proxy-only"]) - statistics.median(starts["off"])
    report("proxy-only adds to the start", f"{added:.1f} ms", "25")
    report("proxy-only adds in all", f"{proxied - off:.1f} ms")

    curl = ("curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", f"{site}/large")
    for name, options in (("HTTP", ()), ("CONNECT", ("--proxytunnel",))):
        direct, through = [], []
        for _ in range(5):
            direct.append(float(subprocess.check_output([*curl, "--noproxy", "*"])) / 1e6)
            through.append(float(succeed(run, *curl, *options, network="proxy-only")) / 1e6)
        ours, ratio = statistics.median(through), statistics.median(through) / statistics.median(direct)
        report(f"download by {name}", f"{ours:.0f} MB/s, {ratio:.2f}x a direct one", "200 MB/s")

    def browse() -> None:
        result = run.browse({"type": "goto", "url": site}, {"type": "screenshot", "path": "page.png"})
        if result.status != "ok":
            raise RuntimeError(result.message)

    report("go to a page and take a screenshot", f"{medians(9, browse)[0]:.0f} ms", "under 1500")
