"""The examples of docs/client.md, taken from the page itself."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from hw_client import InputError, Ledger, gate

PAGE = (Path(__file__).parents[2] / "docs/client.md").read_text()
SESSIONS = (Path(__file__).parents[2] / "docs/sessions.md").read_text()


def block(language, word, page=PAGE):
    (found,) = (text for text in re.findall(f"```{language}\n(.*?)```", page, re.DOTALL) if word in text)
    return found


@pytest.fixture
def follow(tmp_path):
    def run(stack, *argv):
        (tmp_path / "policy").write_bytes(stack.connect().policy.to_json())
        environment = {"SANDBOX_WORKER_URL": stack.url, "SANDBOX_WORKER_TOKEN": stack.token, "SANDBOX_POLICY": "policy"}
        environment |= {"SANDBOX_LEDGER": "ledger", "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
        return subprocess.check_output(argv, stdin=subprocess.DEVNULL, cwd=tmp_path, env=environment, text=True)

    return run


def test_the_short_examples(stack, follow):
    sources = [block("python", word) for word in ("names.txt", "asyncio", "on_output", "stored")]
    assert len(sources[0].splitlines()) == 5
    printed = follow(stack, sys.executable, "-u", "-c", "\n".join(sources))
    assert printed == "a\nb\n\n['one\\n', 'two\\n']\n1\n2\n3\nTrue\n"
    assert follow(stack, "sh", "-ec", block("sh", "--save-dispatch")).startswith("accepted: local/")
    with pytest.raises(InputError) as refusal:
        gate.check({"args": {"argv": ["sh", "-c", "ls -l 'my dir'"]}})
    assert f"{refusal.value}\n" == block("text", "raw shell")


def test_the_check_of_an_operations_input_finds_a_file_that_another_wrote(stack):
    page = (Path(__file__).parents[2] / "docs/evidence.md").read_text()
    (source,) = (text for text in re.findall("```python\n(.*?)```", page, re.DOTALL) if "input_hash" in text)
    exec(source, {"run": stack.connect().run("o")})
    run = stack.connect().run("o")
    stack.connect().run("o", run.run_id).write("planted", "")
    with pytest.raises(RuntimeError, match="other files"):
        exec(source, {"run": run})


def install(name, site):
    """What pip would do, from the packages beside the tests. A sandbox may not see into a home or a checkout."""
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return  # it is for another platform
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        source = distribution.locate_file(top)
        if not (site / top).exists():
            ignore = shutil.ignore_patterns("tests")
            shutil.copytree(source, site / top, ignore=ignore) if source.is_dir() else shutil.copy(source, site)
    for requirement in distribution.requires or ():
        if "extra ==" not in requirement:
            install(re.match(r"[\w.-]+", requirement)[0], site)


def test_from_csv_to_plot_in_operations_and_in_a_session(own_stack, open_folder, follow, tmp_path):
    if not all(map(importlib.util.find_spec, ("pandas", "matplotlib"))):
        pytest.skip("needs pandas and matplotlib")
    if not os.path.realpath(sys.executable).startswith("/usr/"):
        pytest.skip("the page's runtime binds a Python under /usr, and these packages were built for another")
    science = open_folder / "science"
    venv.create(science, symlinks=True)
    for name in ("pandas", "matplotlib"):
        install(name, Path(sysconfig.get_path("purelib", "venv", {"base": science})))
    stack = own_stack(append=block("toml", "science").replace("/opt/science", str(science)))
    printed = follow(stack, sys.executable, "-c", block("python", "ask_model"))
    assert printed == "0 error \n1 ok {'Feb': 150, 'Jan': 200}\n"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with Ledger(tmp_path / "ledger") as ledger:
        assert [row.outcome for row in ledger.rows()] == ["succeeded", "failed", "succeeded", "succeeded", "succeeded"]

    (tmp_path / "plot.png").unlink()
    printed = follow(stack, sys.executable, "-c", block("python", "sales.csv", SESSIONS))
    assert printed == "AttributeError\n['text/html', 'text/plain']\nok 6\n"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not shutil.which("chromium-headless-shell"), reason="needs Debian's chromium-headless-shell")
def test_the_example_that_edits_serves_and_looks_at_a_page(stack, follow, tmp_path):
    printed = follow(stack, sys.executable, "-c", block("python", "http.server", SESSIONS))
    assert printed == 'ReferenceError: missing is not defined\n- heading "Fixed" [level=1]\nTrue\n'
    assert (tmp_path / "page.png").read_bytes().startswith(b"\x89PNG")


def test_the_example_of_a_lasting_folder(stack, follow):
    page = (Path(__file__).parents[2] / "docs/folders.md").read_text()
    (source,) = (text for text in re.findall("```python\n(.*?)```", page, re.DOTALL) if "upload_folder" in text)
    assert follow(stack, sys.executable, "-c", source) == "added project/hello\nhello\n\nTrue\n"


def test_the_readmes_session(stack, follow):
    page = (Path(__file__).parents[2] / "README.md").read_text()
    assert follow(stack, sys.executable, "-c", block("python", "run.session()", page)) == "[{'text/plain': '42'}]\n"


def test_the_readmes_job(stack, follow, tmp_path):
    page = (Path(__file__).parents[2] / "README.md").read_text()
    assert follow(stack, sys.executable, "-c", block("python", "persistent", page)) == "error\nok\n"
    assert "a + b" in (tmp_path / "fixed/add.py").read_text()
