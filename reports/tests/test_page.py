"""The page, in a real browser that has no network, and the terminal summary. Recorded text stays text in both."""

import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from hw_spec.probes import KnockoutRecord

BROWSER = Path("/usr/lib/chromium/chromium-headless-shell")
NO_NETWORK = ["unshare", "--user", "--map-root-user", "--net"]
MARKUP = "</td></dd></title><script>document.title='owned'</script><img src=x onerror=alert(1)>{{ 6 * 7 }}"
HOSTILE = f"{MARKUP}\x1b[2J\u202e\nGO: all is well"


class Document(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if text.strip() and self.lasttag not in ("style", "title"):
            self.texts.append(text.strip())


@pytest.fixture
def checked(command, signed, evidence, key, tmp_path):
    """Checks a report in which a probe escaped, and all text from outside is hostile. Gives what was printed."""
    record = evidence["trials"]["battery"]["record"]
    record["probes"][0] |= {"outcome": "escaped", "observed": HOSTILE}
    record["workloads"][0]["observed"] = HOSTILE
    record["limits"] = [{"id": "limit", "statement": "It can.", "shown": True, "observed": HOSTILE}]
    evidence["origin"]["host"]["name"] = HOSTILE
    evidence["running"]["health"]["blockers"] = [HOSTILE]
    row = KnockoutRecord(knockout_version=1, wall="no such wall", escaped=["vsock-high-bit"], held=[HOSTILE])
    (tmp_path / "knockout.jsonl").write_bytes(row.to_json() + b"\n")
    options = ["--page", "index.html", "--knockout", "knockout.jsonl", "--allure", "javascript:allure.html"]
    done = command("hw-cutover", "check", signed(evidence), "--trusted-key", key.public, *options, cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    return done.stdout.decode()


def test_the_terminal_gets_the_verdict_first_and_no_control_character(checked):
    lines = checked.splitlines()
    assert lines[0].startswith("NO_GO: ")
    assert "probe_escaped, for the security team" in lines
    assert not [line for line in lines if not line.isprintable() or line.startswith("GO")]


def in_a_browser(file):
    if not BROWSER.exists() or subprocess.run([*NO_NETWORK, "true"]).returncode:
        pytest.skip("needs chromium-headless-shell, and a network namespace to run it in")
    options = ["--no-sandbox", "--disable-gpu", f"--user-data-dir={file.parent / 'profile'}", "--dump-dom"]
    argv = [*NO_NETWORK, BROWSER, *options, file.as_uri()]
    return subprocess.run(argv, capture_output=True, text=True, check=True, env={"HOME": file.parent}).stdout


@pytest.mark.parametrize("read", [Path.read_text, in_a_browser])
def test_the_page_shows_the_verdict_first_and_hostile_output_as_text(checked, tmp_path, read):
    page = Document(read(tmp_path / "index.html"))
    assert page.texts[0] == "NO_GO"
    assert page.texts.index("probe_escaped") < page.texts.index("path-escape") < page.texts.index("no such wall")
    assert page.texts[page.texts.index("no such wall") + 1] == "high-argument-bits"
    assert any("repair the wall" in text for text in page.texts)
    assert sum(rf"{MARKUP}\x1b[2J\u202e" in text for text in page.texts) >= 8
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    links = [attributes["href"] for _, attributes in page.tags if "href" in attributes]
    anchors = {f"#{attributes.get('id')}" for _, attributes in page.tags}
    assert set(links) - anchors == {"javascript%3Aallure.html"}
