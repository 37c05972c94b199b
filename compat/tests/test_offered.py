"""Every name, flag and route that the released build offered is still there. These tests need no git history."""

import json

import pytest

from baseline import ROOT, SAMPLES, checkout, commands, python_api, service
from baseline.builds import TODAY


def snapshot(name):
    return json.loads((SAMPLES / name).read_text())


OFFERED, FLAGS = snapshot("offered.json"), snapshot("offered-flags.json")


def test_every_python_name_takes_what_it_took():
    broken = []
    for name, before in snapshot("offered-python.json").items():
        try:
            broken += [f"{name}: {how}" for how in python_api.breaks(before, python_api.describe(name))]
        except (ImportError, AttributeError):
            broken.append(f"{name} is gone")
    assert broken == []


@pytest.mark.parametrize(
    ("parameters", "fault"),
    [
        ("renamed, /, b, c=1, added=0, *, d=2, also=0, **others", None),
        ("a, b=0, c=1, d=2, **rest", None),
        ("a, /, renamed, c=1, *, d=2, **rest", "b is gone"),
        ("a, /, b, added=0, c=1, *, d=2, **rest", "c can no longer be passed"),
        ("a, /, b, *, c=1, d=2, **rest", "c can no longer be passed"),
        ("a, b, /, c=1, *, d=2, **rest", "b can no longer be passed"),
        ("a, /, b, c=5, *, d=2, **rest", "default of c changed"),
        ("a, /, b, c=1, *, d, **rest", "default of d changed"),
        ("a, /, b, c=1, *, d=2, added, **rest", "added is required"),
        ("a, /, b, c=1, *, d=2", "any number of rest"),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(monkeypatch, parameters, fault):
    def described(text):
        monkeypatch.setattr(python_api, "example", eval(f"lambda {text}: None"), raising=False)
        return python_api.describe("baseline.python_api:example")

    found = "; ".join(python_api.breaks(described("a, /, b, c=1, *, d=2, **rest"), described(parameters)))
    assert fault in found if fault else not found


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_is_there_and_no_new_one_is_required(command):
    _, now = commands.read_help(TODAY, command)
    assert FLAGS[command].keys() - now.keys() == set()
    for flag, facts in now.items():
        before = FLAGS[command].get(flag, {"required": False})
        assert facts["required"] <= before["required"], flag
        assert list(python_api.breaks(before | {"required": facts["required"]}, facts)) == [], flag


@pytest.fixture(scope="module")
def folder(todays_worker, tmp_path_factory):
    commands.prepare(TODAY, todays_worker, prepared := tmp_path_factory.mktemp("commands"))
    return prepared


@pytest.mark.parametrize(("invocation", "code"), OFFERED["exitCodes"].items())
def test_a_command_exits_as_it_did(todays_worker, folder, invocation, code):
    assert commands.exit_code(TODAY, todays_worker, folder, invocation) == code


def test_every_route_answers_as_it_did(todays_worker):
    url, token = todays_worker.url, todays_worker.token
    assert {route: service.statuses(url, token, route) for route in OFFERED["routes"]} == OFFERED["routes"]


def test_health_has_exactly_its_fields(todays_worker):
    """A released client refuses a field that it does not know."""
    assert service.health_fields(todays_worker.url) == OFFERED["healthFields"]


def test_every_metric_has_its_type_and_labels(todays_worker):
    assert set(OFFERED["metrics"]) - set(service.metric_series(todays_worker.url)) == set()


def test_every_name_that_the_manual_gave_is_still_in_the_product():
    assert set(OFFERED["documentedNames"]) - checkout.words_in_the_product(ROOT) == set()
    assert [name for name in OFFERED["deployFiles"] if not (ROOT / "supervisor/deploy" / name).exists()] == []


def test_the_released_evidence_fixtures_are_unchanged():
    now = checkout.fixture_hashes(ROOT)
    assert [name for name, before in snapshot("offered-fixtures.json").items() if now.get(name) != before] == []
