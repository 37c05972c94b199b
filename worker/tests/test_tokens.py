"""The token file as people write it, and the trace that a wrong token leaves."""

import asyncio
import http.client
import json
import logging

import pytest

from hw_client.stack import DevelopmentStack
from hw_spec.errors import InputError
from hw_spec.service import CANCEL_ROUTE, OPS_ROUTE
from hw_worker import auth_log
from hw_worker.tokens import Tokens

TOKEN, COMMENT = "k9Zt-4hQ_x2LmW7vB0cYp5", "rotated-on-the-first-of-may"


@pytest.fixture
def load(tmp_path):
    def write_and_load(text, mode=0o640, encoding="utf-8"):
        (tmp_path / "tokens").write_bytes(text.encode(encoding))
        (tmp_path / "tokens").chmod(mode)
        return Tokens(str(tmp_path / "tokens"), {})

    return write_and_load


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize(
    "lines",
    [
        [f"#{COMMENT}", TOKEN],
        [TOKEN, "", f"  #{COMMENT}", f"\t# {COMMENT}", f"\u00a0#{COMMENT}", f"\ufeff#{COMMENT}", "#"],
        [f" {TOKEN} #{COMMENT}", ""],
        [f"{TOKEN}\t# {COMMENT} # état"],
        [TOKEN, *(f"# note{separator}{COMMENT}" for separator in "\v\f\x1c\x85\u2028")],
    ],
    ids=["whole line", "indented", "trailing", "after a tab", "with odd separators"],
)
def test_a_comment_is_never_a_token(load, caplog, lines, bom, newline):
    tokens = load(bom + newline.join(lines))
    offers = [TOKEN, COMMENT, f"#{COMMENT}", f"{TOKEN} #{COMMENT}"]
    assert [offer for offer in offers if tokens.accept(f"Bearer {offer}")] == [TOKEN]
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        (f"#{COMMENT}\n", "utf-8", "found 0: .*# begins a comment"),
        (f"# one\n\nexport NAME={TOKEN}", "utf-8", "line 3: .*no name before it"),
        (f"{TOKEN}\n", "utf-16", "save the file as UTF-8"),
    ],
)
def test_a_file_without_a_token_is_refused_with_the_cause_and_none_of_its_text(load, text, encoding, said):
    with pytest.raises(InputError, match=said) as refused:
        load(text, encoding=encoding)
    assert TOKEN not in str(refused.value)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"SANDBOX_WORKER_TOKEN={TOKEN}", "NAME=value"),
        (f"token={TOKEN}==", "NAME=value"),
        ("SANDBOX_WORKER_TOKEN=", "NAME=value"),
        (f'"{TOKEN}"', "quotes"),
        (f"'{TOKEN}'", "quotes"),
        (f"{TOKEN}#{COMMENT}", "begins no comment"),
        (f"//{COMMENT}", "looks like a comment"),
        (f";{COMMENT}", "looks like a comment"),
    ],
)
def test_a_likely_mistake_is_warned_of_by_its_place_alone_and_stays_the_token(load, caplog, tmp_path, line, said):
    assert load(f"\n{line}\n").accept(f"Bearer {line}")
    assert Tokens(None, {"SANDBOX_WORKER_TOKEN_PREVIOUS": line}).accept(f"Bearer {line}")
    assert [record.levelno for record in caplog.records] == [logging.WARNING] * 2
    for message, place in zip(
        caplog.messages, (f"{tmp_path}/tokens, line 2", "SANDBOX_WORKER_TOKEN_PREVIOUS"), strict=True
    ):
        assert (message.startswith(place), said in message) == (True, True)
        assert not [text for text in (TOKEN, COMMENT, line) if text in message]


@pytest.mark.parametrize("token", [f"{TOKEN}==", f"{TOKEN}a=", "a+b/c+d/e+f/g+h/i+j=", "MFRGGZDFMZTWQ2LKNM======"])
def test_padding_is_no_mistake(load, caplog, token):
    assert load(token).accept(f"Bearer {token}")
    assert caplog.messages == []


@pytest.mark.parametrize(("mode", "said"), [(0o600, []), (0o640, []), (0o644, ["read"]), (0o602, ["write"])])
def test_a_file_that_is_open_to_every_user_is_warned_of(load, caplog, mode, said):
    assert load(TOKEN, mode).accept(f"Bearer {TOKEN}")
    assert [message.partition("every user may ")[2].split()[0] for message in caplog.messages] == said


def test_a_401_is_logged_with_its_peer_and_route_and_a_flood_is_counted():
    with DevelopmentStack() as stack:
        stack.connect()
        for source, route, times in (("127.0.0.1", OPS_ROUTE, 300), ("127.0.0.2", CANCEL_ROUTE, 1)):
            connection = http.client.HTTPConnection(stack.url.removeprefix("http://"), source_address=(source, 0))
            for _ in range(times):
                connection.request("POST", f"{route}?token={TOKEN}", headers={"Authorization": f"Bearer {TOKEN}"})
                assert json.load(connection.getresponse())["status"] == 401
            connection.close()
        stack.drain()
        text = stack.log.read_text()
    lines = [line for line in map(json.loads, text.splitlines()) if line.get("code") == 401]
    sources = {(line["peer"], line["route"]) for line in lines if "count" not in line}
    assert sources == {("127.0.0.1", OPS_ROUTE), ("127.0.0.2", CANCEL_ROUTE)}
    assert len(lines) < 100
    assert sum(line.get("count", 1) for line in lines) == 301
    assert TOKEN not in text


def test_many_peers_are_bounded_too_and_the_next_window_logs_again(caplog, monkeypatch):
    monkeypatch.setattr(auth_log, "_WINDOW_SECONDS", 0)

    async def flood_twice():
        failures = auth_log.AuthFailureLog()
        for _ in range(2):
            for number in range(1000):
                failures.record(f"peer-{number}", OPS_ROUTE)
            await asyncio.sleep(0.01)

    asyncio.run(flood_twice())
    assert [record.fields.get("count") for record in caplog.records] == ([None] * 50 + [950]) * 2
