"""Today's client steps down for the released worker, unless its policy or its request forbids that."""

import os

import pytest

from hw_client import Client, Policy, WorkerError
from hw_spec.limits import MIB


@pytest.fixture(scope="module")
def worker(released):
    with released.up() as started:
        yield started


@pytest.fixture
def connect(worker, tmp_path):
    def new_client(**policy_changes):
        policy = Policy.load(worker.policy).model_copy(update=policy_changes)
        return Client(worker.url, worker.token, policy, ledger=tmp_path / "ledger")

    return new_client


def outcomes(client):
    return [(row.outcome, row.reason) for row in client.ledger.rows()]


@pytest.mark.parametrize(
    "first",
    [
        lambda run: run.exec(["true"]),
        lambda run: run.exec(["echo"], on_output=lambda piece: None),
        lambda run: run.write("f", os.urandom(32 * MIB)),
    ],
    ids=["plain", "live", "upload"],
)
def test_each_way_of_sending_steps_down_once(connect, first):
    with connect() as client, client.run("acme") as run:
        assert (first(run).schema_version, run.exec(["true"]).schema_version) == (1, 1)
    assert outcomes(client) == [("blocked", "http_400"), *[("succeeded", None)] * 3]


def test_a_policy_or_a_request_that_demands_2_is_told_so_and_nothing_runs(connect):
    with pytest.raises(WorkerError, match="minSchemaVersion = 2; upgrade the worker"):
        connect(min_schema_version=2).run("acme").exec(["true"])
    with pytest.raises(WorkerError, match="refuses schemaVersion 2"):
        connect().run("acme").exec(["true"], schema_version=2)
    assert outcomes(connect()) == [("blocked", "http_400")] * 2
