"""Real clients, with no option that mentions the proxy, against real servers."""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import unquote_to_bytes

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


def test_pip_installs_a_package_that_a_later_operation_imports(registries, online, site):
    registries.wheel("answer", "VALUE = 42")
    index = ["--index-url", f"{site}/simple", *(["--trusted-host", "site.test"] if site.startswith("http:") else [])]
    succeeds(online.exec(["pip", "install", "--target", "packages", *index, "answer"]), site)
    later = online.exec(["python3", "-c", "import answer; print(answer.VALUE)"], cwd="input/packages", network="off")
    assert later.stdout == "42\n"


def test_git_clones_and_a_later_operation_reads_the_history(registries, online, site):
    registries.repository("repo", {})
    succeeds(online.exec(["git", "clone", f"{site}/repo"]), site)
    assert online.exec(["git", "log", "--format=%s"], cwd="input/repo", network="off").stdout == "first\n"


def test_npm_installs(registries, online, site):
    registries.npm_package(site, "answer", "console.log(42)")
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


NODE = """const url = process.argv[1];
fetch(url).then(answer => answer.text()).then(text => {
    process.stdout.write(text);
    require(url.split(":")[0]).get(url, answer => answer.pipe(process.stdout));
})"""


def test_node_with_its_own_fetch_and_its_default_agents(online, site):
    assert succeeds(online.exec(["node", "-e", NODE, f"{site}/hello"]), site) == "hello\n" * 2


def test_a_local_server_is_reached_directly_by_each_of_its_names(world):
    java = "class A { public static void main(String[] a) throws Exception { for (var u : a) new java.net.URL(u).openStream(); } }"
    node = (
        "for (const url of process.argv.slice(1)) { fetch(url); require('http').get(url, answer => answer.resume()) }"
    )
    python = "import sys, urllib.request as u; [u.urlopen(url) for url in sys.argv[1:]]"
    urls = [f"http://{name}:8000/" for name in ("0.0.0.0", "sandbox", "localhost", "127.0.0.1")]
    with world.client.run("tests") as run, run.session(network="proxy-only") as session:
        session.write("A.java", java)
        session.start(["python3", "-m", "http.server", "8000"])
        assert session.exec(["curl", "-fsS", "--retry", "9", "--retry-connrefused", urls[-1]]).status == "ok"
        for argv in (["curl", "-fsS"], ["python3", "-c", python], ["node", "-e", node], ["java", "A.java"]):
            assert (call := session.exec([*argv, *urls])).status == "ok", call.stderr
        assert (call := session.browse({"type": "goto", "url": urls[1]})).status == "ok", call.message
    assert (session.result.egress.allowed, session.result.egress.refused) == ([], [])


def test_a_query_with_bytes_that_are_not_ascii(world, online, site):
    assert succeeds(online.exec(["curl", "-fsS", f"{site}/hello?q=Grüße"]), site) == "hello\n"
    assert unquote_to_bytes(world.requests[0].path.encode("latin-1")) == "/hello?q=Grüße".encode()


PROJECT = {
    ".gitignore": "venv\nnode_modules\nadd\n",
    "Makefile": "add: add.c ; cc -o add add.c\n",
    "add.c": '#include <stdio.h>\nint main(void) { printf("%d", 40 - 1); }\n',
    "package.json": '{"name": "project", "version": "1.0.0"}',
    "test_add.py": "import subprocess\nassert subprocess.check_output('./add') == b'42', 'a wrong sum'\n",
}
INDEX = "https://site.test/simple"
AUTHOR = {f"GIT_{role}_{key}": "agent@test" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}


def test_an_agents_whole_job_in_separate_calls(world, registries, tmp_path):
    site = "https://site.test"
    registries.repository("project", PROJECT)
    registries.wheel("checker", "import runpy\ndef main(): runpy.run_path('test_add.py')")
    registries.npm_package(site, "linter", "console.log('clean', process.env.CI)")

    def step(run, *argv, status="ok", **fields):
        result = run.exec(argv, **{"cwd": "project", "limits": {"timeoutMs": 120_000}} | fields)
        assert (result.status, result.cleanup.complete) == (status, True), (result.message, result.stderr)
        return result

    def edit(run, old, new):
        run.write("project/add.c", run.read("project/add.c").replace(old, new))
        assert [change.path for change in step(run, "make").changes] == ["project/add"]

    with world.client.run("acme", persistent=True) as run, world.client.run("acme", persistent=True) as fork:
        step(run, "git", "clone", f"{site}/project", cwd=None, network="proxy-only")
        step(run, "python3", "-m", "venv", "venv")
        step(run, "venv/bin/pip", "install", "--index-url", INDEX, "checker", network="proxy-only")
        step(run, "npm", "install", "--registry", site, "linter", network="proxy-only")
        assert step(run, "node_modules/.bin/linter", env={"CI": "1"}).stdout == "clean 1\n"

        edit(run, b"- 1", b"- 2")
        assert "a wrong sum" in step(run, "venv/bin/checker", status="error").stderr
        edit(run, b"- 2", b"+ 2")
        step(run, "venv/bin/checker")
        step(run, "git", "add", ".")
        step(run, "git", "commit", "-m", "Fix the sum", env=AUTHOR)
        run.export(tmp_path / "snapshot.tar")

        assert fork.restore(tmp_path / "snapshot.tar").tree_hash_after == run.tree_hash
        assert "up to date" in step(fork, "make").stdout
        assert step(fork, "git", "log", "--format=%s").stdout == "Fix the sum\nfirst\n"
        assert step(fork, "git", "status", "--short").stdout == ""
        edit(fork, b"+ 2", b"+ 3")
        step(fork, "venv/bin/python", "-c", "import checker; checker.main()", status="error")
        step(run, "venv/bin/checker")


def test_the_manuals_coding_agent(world, registries, tmp_path, monkeypatch, capsys):
    """As it is written, but for the names of its hosts."""
    page = (Path(__file__).parents[3] / "docs/folders.md").read_text()
    (source,) = (text for text in re.findall("```python\n(.*?)```", page, re.DOTALL) if "git.example" in text)
    source = source.replace("git.example/project", "site.test/sums").replace('"pytest"]', f'"pytest", "-i{INDEX}"]')
    source = source.replace('/sums"', '/sums", "project"').replace("Client()", "stack.connect()")
    registries.repository("sums", {"add.py": "def add(a, b): return a\n"})
    registries.wheel("pytest", "import runpy\ndef main(): assert runpy.run_path('add.py')['add'](1, 2) == 3")
    monkeypatch.chdir(tmp_path)
    exec(source, {"stack": world.stack})
    assert capsys.readouterr().out == "error\nok\nFix the sum\n\n"
