"""Real servers and a real stack, in a network namespace that has no link to the outside."""

import base64
import contextlib
import hashlib
import io
import json
import os
import ssl
import subprocess
import tarfile
import tempfile
import zipfile
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import pytest

from hw_client.run import Run
from hw_probes import internet, netns
from hw_supervisor import linux, manifests

EGRESS = f'hosts = ["site.test", "*.site.test", "{netns.METADATA}", "127.0.0.1"]\nports = [80, 443, 81]\n'
EGRESS += f'allowRanges = ["{netns.OUTSIDE}/32"]\n'


@pytest.fixture(scope="session")
def certificates():
    """A throwaway authority, laid out like /etc/ssl/certs, and the site's certificate from it."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        script = """
            new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
            mkdir -p certs/java
            $new -keyout ca.key -out certs/ca-certificates.crt -subj /CN=throwaway -addext keyUsage=keyCertSign
            $new -keyout site.key -out site.crt -subj /CN=site.test -CA certs/ca-certificates.crt -CAkey ca.key \
                -addext 'subjectAltName=DNS:site.test,DNS:*.site.test' -addext basicConstraints=CA:FALSE
            ln -s ca-certificates.crt certs/$(openssl x509 -hash -noout -in certs/ca-certificates.crt).0
            keytool -importcert -noprompt -storetype JKS -storepass changeit -keystore certs/java/cacerts \
                -file certs/ca-certificates.crt
            openssl pkey -in site.key -pubout -outform der | openssl dgst -sha256 -binary | base64 >site.pin
            chmod -R a+rX . && chmod 600 *.key
        """
        subprocess.run(["sh", "-ec", script], cwd=name, check=True, capture_output=True)
        yield Path(name)


def site_handler(folder, pages, requests):
    class Site(internet.QuietHandler, SimpleHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def body(self):
            if self.headers["Transfer-Encoding"] != "chunked":
                return self.rfile.read(int(self.headers["Content-Length"] or 0))
            chunks = []
            while size := int(self.rfile.readline(), 16):
                chunks.append(self.rfile.read(size + 2)[:-2])
            self.rfile.readline()
            return b"".join(chunks)

        def do_GET(self):
            requests.append(self)
            page = pages.get(self.path.split("?")[0].split("/")[1])
            with contextlib.suppress(ConnectionError):
                page(self) if page else super().do_GET()

        do_POST = do_PUT = do_DELETE = do_OPTIONS = do_TRACE = do_GET

    return Site


@pytest.fixture(scope="module")
def more_manifest():
    """A module may override this, to add tables to the manifest of its world's stack."""
    return ""


@pytest.fixture(scope="module")
def world(certificates, more_manifest):
    """`pages` maps a path's first part to a function; any other path is a file in `folder`."""
    home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, home)
        stack.callback(linux.enter_network, home)
        netns.enter()
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        made = SimpleNamespace(folder=folder, pages={}, requests=[], lookups=[], certificates=certificates)

        def resolve(name):
            made.lookups.append(name)
            if name.endswith(".corp.test"):
                return [netns.OUTSIDE]
            special = {"inner": [netns.METADATA], "local": ["127.0.0.1"], "none": []}
            return (special | {"both": [netns.METADATA, netns.OUTSIDE]}).get(name.split(".")[0], [netns.OUTSIDE])

        stack.enter_context(internet.serving(internet.name_server(resolve)))
        handler = site_handler(folder, made.pages, made.requests)
        stack.enter_context(internet.serving(internet.Server(("0.0.0.0", 80), handler)))
        secure, context = internet.Server((netns.OUTSIDE, 443), handler), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificates / "site.crt", certificates / "site.key")
        secure.socket = context.wrap_socket(secure.socket, server_side=True, do_handshake_on_connect=False)
        secure.handle_error = lambda *_: None
        stack.enter_context(internet.serving(secure))

        class Trusting(netns.IsolatedStack):
            def replacements(self):
                replaced = super().replacements()
                with replaced["/etc/resolv.conf"].open("a") as file:
                    file.write("search corp.test\noptions ndots:5\n")
                return replaced | {"/etc/ssl/certs": certificates / "certs"}

        def start(egress=EGRESS, more="", **settings):
            """`more` is added to the end of the manifest."""
            head, _, rest = manifests.shipped("development").decode().partition("[egress]\n")
            pin = (certificates / "site.pin").read_text().strip()
            flags = f'env = {{ HW_BROWSER_FLAGS = "--ignore-certificate-errors-spki-list={pin}", '
            path = Path(tempfile.mkstemp(dir=folder)[1])
            path.write_text(f"{head}[egress]\n{egress}" + rest[rest.index("\n\n") :].replace("env = { ", flags) + more)
            started = stack.enter_context(Trusting(settings={"manifest": str(path), **settings}))
            started.manifest = path
            return started

        made.start, made.egress, made.stack = start, EGRESS, start(more=more_manifest)
        made.client = made.stack.connect()
        yield made


@pytest.fixture
def online(world):
    """A run whose programs use the proxy."""

    class Online(Run):
        def exec(self, *arguments, **fields):
            return super().exec(*arguments, **{"network": "proxy-only"} | fields)

    world.requests.clear()
    world.lookups.clear()
    return Online(world.client, "tests")


class Registries:
    """Publishes to the site what git, pip and npm fetch."""

    def __init__(self, world):
        self.world = world

    def repository(self, name, files):
        (folder := self.world.folder / name).mkdir(exist_ok=True)
        for path, text in files.items():
            (folder / path).write_text(text)
        script = "git init -q; git add .; git -c user.name=T -c user.email=t@test commit -q --allow-empty -m first"
        subprocess.run(f"[ -d .git ] || {{ {script}; }}", shell=True, check=True, cwd=folder)
        self.world.pages[name] = self._git_backend

    def _git_backend(self, request):
        path, _, query = request.path.partition("?")
        cgi = {"GIT_PROJECT_ROOT": str(self.world.folder), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
        cgi |= {"QUERY_STRING": query, "REQUEST_METHOD": request.command, "PATH": os.environ["PATH"]}
        cgi |= {"CONTENT_TYPE": request.headers["Content-Type"] or "", "REMOTE_USER": "anyone"}
        answer = subprocess.check_output(["git", "http-backend"], input=request.body(), env=cgi)
        head, _, body = answer.partition(b"\r\n\r\n")
        request.answer(200, body, **dict(line.split(": ") for line in head.decode().split("\r\n")))

    def wheel(self, name, source):
        """Its command has the same name, and calls `main`."""
        (folder := self.world.folder / "simple" / name).mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(folder / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}/__init__.py", source)
            wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
            wheel.writestr(f"{name}-1.dist-info/entry_points.txt", f"[console_scripts]\n{name} = {name}:main\n")
            wheel.writestr(f"{name}-1.dist-info/RECORD", "")

    def npm_package(self, site, name, source):
        """Its command has the same name."""
        about = {"name": name, "version": "1.0.0", "bin": {name: "index.js"}}
        with tarfile.open(packed := self.world.folder / f"{name}.tgz", "w:gz") as archive:
            for path, text in (("package.json", json.dumps(about)), ("index.js", f"#!/usr/bin/env node\n{source}")):
                member = tarfile.TarInfo(f"package/{path}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed.read_bytes()).digest()).decode()
        version = about | {"dist": {"tarball": f"{site}/{name}.tgz", "integrity": integrity}}
        listing = json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}})
        self.world.pages[name] = lambda request: request.answer(200, listing.encode(), Content_Type="application/json")


@pytest.fixture
def websocket_echo(world):
    """Serves /ws, which says the request's Authorization and then echoes one message. Gives a client in Node."""

    def serve(request):
        key = request.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        assert (request.headers["Connection"].lower(), request.headers["Upgrade"]) == ("upgrade", "websocket")
        head = f"HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {accept}\r\n\r\n"
        said = str(request.headers["Authorization"]).encode()
        request.wfile.write(head.encode() + bytes([0x81, len(said)]) + said)
        size, mask = request.rfile.read(2)[1] & 0x7F, request.rfile.read(4)
        request.wfile.write(bytes([0x81, size, *(b ^ mask[i % 4] for i, b in enumerate(request.rfile.read(size)))]))
        request.close_connection = True

    world.pages["ws"] = serve
    source = """const ws = new WebSocket(process.argv[1]); ws.onerror = () => process.exit(1);
        ws.onmessage = ({data}) => { console.log(data); data === "ping" ? process.exit() : ws.send("ping") }"""
    return ["node", "--experimental-websocket", "-e", source]


@pytest.fixture
def registries(world):
    return Registries(world)
