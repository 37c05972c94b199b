"""`nox -s bench`: our cost as a ratio to bare bubblewrap, interleaved in one run."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from hw_client.run import Run
from hw_client.stack import DevelopmentStack
from hw_probes import internet, netns
from hw_spec.limits import MIB

_BARE = (
    "--unshare-all --unshare-user --disable-userns --new-session --die-with-parent --ro-bind /usr /usr "
    "--symlink usr/lib /lib --symlink usr/lib64 /lib64 --symlink usr/bin /bin --proc /proc --dev /dev "
    "--tmpfs /tmp --tmpfs /workspace --remount-ro / /usr/bin/true"
)
_DOWNLOAD_BYTES = 1024 * MIB
_PAUSE_SECONDS = 0.015


def medians(rounds: int, *contenders: Callable[[], object]) -> list[float]:
    """The median milliseconds of each, taking turns so that they share the machine's moods."""
    times: list[list[float]] = [[] for _ in contenders]
    for _ in range(rounds):
        for taken, contender in zip(times, contenders, strict=True):
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            contender()
            taken.append((time.perf_counter() - start) * 1000)
    return [statistics.median(taken) for taken in times]


def bare_bwrap(path: str = shutil.which("bwrap") or "bwrap") -> None:
    if os.waitpid(os.posix_spawn(path, [path, *_BARE.split()], {}), 0)[1]:
        raise RuntimeError("bare bwrap failed")


def succeed(run: Run, *argv: str, **fields: object) -> str:
    if (result := run.exec(argv, b"", None, **fields)).status != "ok":
        raise RuntimeError(f"{result.message}\n{result.stderr}")
    return result.stdout


def _command(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def private_stack() -> None:
    argv = [_command("hw-sandbox"), "run", "--", "true"]
    subprocess.run(argv, input=b"", capture_output=True, check=True, env={"PATH": os.environ["PATH"]})


def launch() -> None:
    with DevelopmentStack() as stack:
        client = stack.connect()
        bare, ours = medians(300, bare_bwrap, lambda: succeed(Run(client, "bench"), "true"))
    print(f"bare bwrap, true                {bare:7.1f} ms")
    print(f"one operation, true             {ours:7.1f} ms    {ours / bare:.2f}x bare bwrap (target: at most 3x)")
    print(f"hw-sandbox run, private stack   {medians(7, private_stack)[0]:7.0f} ms    (target: under 1500)")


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
    shipped = subprocess.check_output([_command("hw-supervisor"), "manifest", "--mode", "development"], text=True)
    allowing = shipped.replace("hosts = []", f'hosts = ["{netns.OUTSIDE}"]')
    with tempfile.NamedTemporaryFile("w") as manifest, internet.serving(internet.Server((netns.OUTSIDE, 80), _Site)):
        manifest.write(allowing.replace("allowRanges = []", f'allowRanges = ["{netns.OUTSIDE}/32"]'))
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
    print(f"proxy-only adds to the start    {added:7.1f} ms    (target: at most 25)")
    print(f"proxy-only adds in all          {proxied - off:7.1f} ms")

    curl = ("curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", f"{site}/large")
    for name, options in (("HTTP", ()), ("CONNECT", ("--proxytunnel",))):
        direct, through = [], []
        for _ in range(5):
            direct.append(float(subprocess.check_output([*curl, "--noproxy", "*"])) / 1e6)
            through.append(float(succeed(run, *curl, *options, network="proxy-only")) / 1e6)
        ours, ratio = statistics.median(through), statistics.median(through) / statistics.median(direct)
        print(f"download by {name:7}             {ours:7.0f} MB/s  {ratio:.2f}x a direct one (target: 200 MB/s)")

    def browse() -> None:
        result = run.browse({"type": "goto", "url": site}, {"type": "screenshot", "path": "page.png"})
        if result.status != "ok":
            raise RuntimeError(result.message)

    print(f"go to a page and screenshot     {medians(9, browse)[0]:7.0f} ms    (target: under 1500)")


if __name__ == "__main__":
    launch()
    network()
