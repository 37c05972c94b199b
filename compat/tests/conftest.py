import pytest

from baseline import builds


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """The only fixture here that skips, and so only the tests that run released code can."""
    if not builds.is_in_history():
        pytest.skip(f"this copy's git history lacks the released commit {builds.COMMIT[:7]}")
    return builds.released(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def todays_worker():
    with builds.TODAY.up() as worker:
        yield worker


@pytest.fixture(scope="session")
def missing_from():
    """The places where parsed JSON lacks or changes something that the released build had. It may add keys."""

    def find(now, before, place=""):
        if isinstance(before, dict) and isinstance(now, dict):
            gone = [f"{place}.{key}" for key in before if key not in now]
            return gone + [
                each for key in before if key in now for each in find(now[key], before[key], f"{place}.{key}")
            ]
        if isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
            return find(dict(enumerate(now)), dict(enumerate(before)), place)
        return [] if now == before else [f"{place}: {before!r} is now {now!r}"]

    return find
