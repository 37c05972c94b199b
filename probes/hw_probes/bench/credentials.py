"""What it costs to open TLS and add a credential, against a tunnel to the same server."""

import contextlib
import os
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from hw_client.run import Run
from hw_probes import internet, netns
from hw_probes.bench.network import allowing, succeed
from hw_probes.bench.timing import report
from hw_probes.credentials import keys, witnesses
from hw_spec.limits import MIB

_OPENED, _TUNNELLED = (f"https://{host}:{keys.TLS_PORT}/allowed" for host in (keys.API, "www.decoy.test"))
_USING = {"network": "proxy-only", "credentials": [keys.CREDENTIAL], "limits": {"timeoutMs": 120_000}}
#: The tunnelled host shows a certificate that the sandbox does not know.
_CURL = ("curl", "-fsSk", "-o", "/dev/null")
_UPLOAD = """import sys, urllib.request as u
count = int(sys.argv[1].rpartition("/")[2])
u.urlopen(u.Request(sys.argv[1], (bytes(1 << 20) for _ in range(count)), {"Content-Length": count << 20}))"""
_STREAMS = (
    ("a download of {} MiB", _CURL, "down", (102, 1024)),
    ("an upload of {} MiB", ("python3", "-c", _UPLOAD), "up", (102, 1024)),
    ("{} server-sent events", _CURL, "events", (10_000, 100_000)),
)


class _Site(internet.QuietHandler):
    """The path ends in how much to carry. Before an answer ends, it notes the peak memory of whoever asked."""

    protocol_version = "HTTP/1.1"
    peak_kib = 0

    def do_GET(self) -> None:
        kind, count = self.path.split("/")[2:]
        if kind == "down":
            head, piece, end = b"Content-Length: %d" % (int(count) * MIB + 1), bytes(MIB), b"."
        else:
            head = b"Content-Type: text/event-stream\r\nTransfer-Encoding: chunked"
            piece, end = b"400\r\ndata: %s\n\n\r\n" % (b"x" * 1016), b"0\r\n\r\n"
        self.wfile.write(b"HTTP/1.1 200 OK\r\n%s\r\n\r\n" % head)
        for _ in range(int(count)):
            self.wfile.write(piece)
        self._note_peak()
        self.wfile.write(end)

    def do_POST(self) -> None:
        for _ in range(int(self.headers["Content-Length"]) // MIB):
            self.rfile.read(MIB)
        self._note_peak()
        self.answer(200)

    def _note_peak(self) -> None:
        (caller,) = witnesses.caller(self.client_address[1], keys.TLS_PORT)
        _Site.peak_kib = int((caller / "status").read_text().partition("\nVmHWM:")[2].split()[0])


@contextlib.contextmanager
def _run() -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as name:
        keys.make(folder := Path(name))
        manifest = allowing("*.decoy.test").replace("ports = [80, 443]", f"ports = [{keys.TLS_PORT}]")
        (folder / "manifest.toml").write_text(manifest + keys.table(folder))
        site = internet.Server((netns.OUTSIDE, keys.TLS_PORT), _Site)
        site.socket = keys.server_context(folder / keys.SITE).wrap_socket(site.socket, server_side=True)
        with (
            internet.serving(site),
            internet.serving(internet.name_server(lambda _: [netns.OUTSIDE])),
            netns.IsolatedStack(settings={"manifest": str(folder / "manifest.toml")}) as stack,
        ):
            yield Run(stack.connect(), "battery")


def opened() -> None:
    """In a namespace with no link to the outside, which this process never leaves."""
    if os.geteuid() != 0 or not netns.isolate():
        print("The proxy's figures need root.")
        return
    with _run() as run:
        _speeds(run)
        for what, argv, kind, counts in _STREAMS:
            for count in counts:
                succeed(run, *argv, f"{_OPENED}/{kind}/{count}", **_USING)
                report(f"the proxy's peak after {what.format(count)}", f"{_Site.peak_kib / 1024:.1f} MiB", "flat")


def _speeds(run: Run) -> None:
    curl = (*_CURL, "-w", "%{speed_download}")
    outside = ("--noproxy", "*", f"https://{netns.OUTSIDE}:{keys.TLS_PORT}/allowed/down/1024")
    speeds: tuple[list[float], ...] = [], [], []
    for _ in range(5):
        speeds[0].append(float(subprocess.check_output([*curl, *outside])))
        for found, site in zip(speeds[1:], (_TUNNELLED, _OPENED), strict=True):
            found.append(float(succeed(run, *curl, f"{site}/down/1024", **_USING)))
    direct, tunnel, through = (statistics.median(each) / 1e6 for each in speeds)
    report("https through a tunnel", f"{tunnel:.0f} MB/s, {tunnel / direct:.2f}x a direct one", "200 MB/s")
    report("https opened, with a credential", f"{through:.0f} MB/s, {through / tunnel:.2f}x the tunnel", "0.33x")
