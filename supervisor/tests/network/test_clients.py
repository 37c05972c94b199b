"""Real clients, with no option that mentions the proxy, against real servers."""

import base64
import hashlib
import io
import json
import os
import subprocess
import tarfile
import zipfile

import pytest

pytestmark = [pytest.mark.root, pytest.mark.xdist_group("clients")]


@pytest.fixture(params=["http", "https"])
def site(request, world):
    (world.folder / "hello").write_text("hello\n")
    return f"{request.param}://site.test"


def succeeds(result, site):
    assert result.status == "ok", result.stderr
    assert {(row.host, row.port) for row in result.egress.allowed} == {("site.test", 443 if "s:" in site else 80)}
    return result.stdout


def test_curl_downloads_and_uploads(world, online, site):
    world.pages["digest"] = lambda request: request.answer(200, hashlib.sha256(request.body()).hexdigest().encode())
    assert succeeds(online.exec(["curl", "-fsS", f"{site}/hello", f"{site}/hello"]), site) == "hello\n" * 2
    data = os.urandom(3 << 20)
    result = online.exec(["curl", "-fsS", "--data-binary", "@-", f"{site}/digest"], stdin=data)
    assert succeeds(result, site) == hashlib.sha256(data).hexdigest()


def test_urllib_in_the_python_runtime(online, site):
    source = f"import urllib.request as u; print(u.urlopen('{site}/hello').read())"
    assert succeeds(online.exec(["python3", "-c", source], runtime="python"), site) == "b'hello\\n'\n"


def test_pip_installs_a_package_that_a_later_operation_imports(world, online, site):
    (world.folder / "simple/answer").mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(world.folder / "simple/answer/answer-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("answer/__init__.py", "VALUE = 42")
        wheel.writestr("answer-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: answer\nVersion: 1\n")
        wheel.writestr("answer-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("answer-1.dist-info/RECORD", "")
    index = ["--index-url", f"{site}/simple", *(["--trusted-host", "site.test"] if site.startswith("http:") else [])]
    succeeds(online.exec(["pip", "install", "--target", "packages", *index, "answer"]), site)
    later = online.exec(["python3", "-c", "import answer; print(answer.VALUE)"], cwd="input/packages", network="off")
    assert later.stdout == "42\n"


def test_git_clones_and_a_later_operation_reads_the_history(world, online, site):
    script = "git init -q repo && git -C repo -c user.name=T -c user.email=t@test commit -q --allow-empty -m first"
    subprocess.run(f"[ -d repo ] || {{ {script}; }}", shell=True, check=True, cwd=world.folder)

    def backend(request):
        path, _, query = request.path.partition("?")
        cgi = {"GIT_PROJECT_ROOT": str(world.folder), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": path}
        cgi |= {
            "QUERY_STRING": query,
            "REQUEST_METHOD": request.command,
            "CONTENT_TYPE": request.headers["Content-Type"],
        }
        cgi = {name: value or "" for name, value in cgi.items()} | {"PATH": os.environ["PATH"]}
        head, _, body = subprocess.check_output(["git", "http-backend"], input=request.body(), env=cgi).partition(
            b"\r\n\r\n"
        )
        request.answer(200, body, **dict(line.split(": ") for line in head.decode().split("\r\n")))

    world.pages["repo"] = backend
    succeeds(online.exec(["git", "clone", f"{site}/repo"]), site)
    assert online.exec(["git", "log", "--format=%s"], cwd="input/repo", network="off").stdout == "first\n"


def test_npm_installs(world, online, site):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in (("package.json", b'{"name":"answer","version":"1.0.0"}'), ("index.js", b"console.log(42)")):
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    (world.folder / "answer.tgz").write_bytes(packed.getvalue())
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
    version = {"name": "answer", "version": "1.0.0", "dist": {"tarball": f"{site}/answer.tgz", "integrity": integrity}}
    listing = json.dumps({"name": "answer", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}})
    world.pages["answer"] = lambda request: request.answer(200, listing.encode(), Content_Type="application/json")
    succeeds(online.exec(["npm", "install", "--registry", site, "answer"]), site)
    assert online.exec(["node", "-e", "require('answer')"], cwd="input", network="off").stdout == "42\n"


def test_java_with_both_of_its_clients(online, site):
    source = """import java.net.*; import java.net.http.*;
    class Get { public static void main(String[] a) throws Exception {
        URI.create(a[0]).toURL().openStream().transferTo(System.out);
        var request = HttpRequest.newBuilder(URI.create(a[0])).build();
        System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
    } }"""
    online.write("Get.java", source.encode())
    assert succeeds(online.exec(["java", "/workspace/input/Get.java", f"{site}/hello"]), site) == "hello\n" * 2
