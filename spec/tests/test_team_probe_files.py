"""A team's probes load as their authors meant them, or not at all."""

import os
import re

import pytest

from hw_spec import team_probes
from hw_spec.errors import InputError


def load(*given):
    return {probe.id: probe.hash for probe in team_probes.load(team_probes.folders_of(map(str, given)))}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"probeVersion": 2}, "probeVersion"),
        ({"id": "ptrace"}, "id: unknown field"),
        ({"confined": []}, "confined"),
        ({"control": "OK\n"}, "write one line"),
        ({"args": ["{canry}"]}, "did you mean 'canary'"),
        ({"args": ["{canary.parent}"]}, "there is no decoy"),
        ({"args": ["{port:>999999999}"]}, "nothing else in the braces"),
        ({"args": ["{"]}, "single brace"),
        ({"program": "absent.py"}, "put the program beside its contract"),
        ({"program": "../own.sh"}, "relative path"),
        ({"program": "own.toml"}, "rename it"),
        ({"controlFiles": ["/usr/key"]}, "the control cannot put a file there"),
        ({"name": "two words"}, "its name is the probe's"),
    ],
)
def test_a_bad_contract_is_refused_with_its_path(team_probe, keys, said):
    with pytest.raises(InputError, match=rf"(?s)our-probes/.*\.toml.*{re.escape(said)}"):
        load(team_probe(**keys))


@pytest.mark.parametrize(
    ("program", "said"),
    [(b"#!/bin/sh\r\n", "Windows line ends"), (b"\xef\xbb\xbf#!/bin/sh\n", "byte order mark"), (b"echo", "begin it")],
)
def test_a_program_that_linux_could_not_start_is_refused(team_probe, program, said):
    ((folder := team_probe()) / "own.sh").write_bytes(program)
    with pytest.raises(InputError, match=said):
        load(folder)


def test_the_digest_covers_the_program_and_the_values_but_not_the_spelling(team_probe):
    plain = load(folder := team_probe())
    text = (folder / "own.toml").read_text().replace('"no"', '["no"]')
    (folder / "own.toml").write_bytes(f"\ufeff# ours\n\n{text}".replace("\n", "\r\n").encode())
    assert load(folder) == plain
    assert load(team_probe(script="echo no")) != plain
    assert load(team_probe(confined="OK")) != plain


def test_no_contract_is_passed_over(team_probe):
    below = team_probe("deep", folder="our-probes/below")
    (below / "deep.toml").rename(below / "deep.TOML")
    (below / "loop").symlink_to("..")
    (below / "._deep.toml").write_bytes(b"\0\5")
    folder = team_probe()
    assert load(folder).keys() == {"team.own", "team.deep"}
    os.mkfifo(folder / "pipe.toml")
    with pytest.raises(InputError, match="not a regular file"):
        load(folder)


def test_a_place_without_probes_is_refused(tmp_path):
    places = {tmp_path: "has no probe", tmp_path / "absent": "cannot be listed", "": "is empty"}
    for given, said in (places | {"package:absent": "no packages", "package:": "no packages"}).items():
        with pytest.raises(InputError, match=said):
            load(given)


def test_one_probe_cannot_take_the_place_of_another(team_probe):
    assert load(team_probe("ptrace"), team_probe("ptrace", folder="copy")).keys() == {"team.ptrace"}
    with pytest.raises(InputError, match="rename one of them"):
        load(team_probe("ptrace"), team_probe("ptrace", "echo no", folder="copy"))


def test_a_package_is_read_and_not_imported(team_probe, tmp_path, monkeypatch):
    team_probe(folder="acme/probes")
    (tmp_path / "acme/__init__.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    assert load("package:acme.probes").keys() == {"team.own"}


def test_the_hosts_own_folder_counts_whatever_else_is_named(team_probe, monkeypatch):
    monkeypatch.setattr(team_probes, "DEFAULT_FOLDER", team_probe("hosts", folder="etc"))
    assert load(team_probe()).keys() == {"team.hosts", "team.own"}
