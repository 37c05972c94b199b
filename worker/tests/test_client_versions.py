"""Which wire version the client speaks, and when it steps down. `compat/` has the same against the released worker."""

import json
import os
import socket

import pytest

from hw_client import Client, IdsTaken, InputError, Ledger, Run, WorkerError, versions
from hw_spec.errors import refuse
from hw_spec.limits import MIB
from hw_spec.service import Problem

TRUE = "exec_argv", {"argv": ["true"]}


def refuse_version(turn):
    problem = Problem.of_input(refuse("schemaVersion", "must be at most 1"))
    turn.answer(400, problem.to_json(), "application/problem+json")


def released(turn):
    """Answers as a released worker does."""
    refuse_version(turn) if json.loads(turn.body)["schemaVersion"] != 1 else turn.forward()


def sent_versions(relay):
    return [json.loads(body)["schemaVersion"] for body in relay.bodies]


def request(**fields):
    return {"orgId": "o", "runId": os.urandom(8).hex(), "opId": "p", "op": TRUE[0], "args": TRUE[1]} | fields


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path / "ledger") as opened:
        yield opened


def outcomes(ledger):
    return [(row.outcome, row.reason, row.may_have_run_before) for row in ledger.rows()]


def test_the_client_speaks_2_unless_the_dispatch_is_fixed(relay):
    client = relay.client()
    run = client.run("o")
    chosen = [run.exec(["true"]), run.write("f", ""), client.dispatch(request())]
    named = [run.exec(["true"], schema_version=number) for number in (1, 2)]
    named += [client.dispatch(request(schemaVersion=number)) for number in (1, 2)]
    repeatable = [run.send(run.prepare(*TRUE)), client.dispatch(client.prepare(request()))]
    repeatable += [run.exec(["true"], op_id="step", nonce="n"), client.dispatch(request(nonce="n"))]
    assert [result.schema_version for result in chosen + named + repeatable] == [2] * 3 + [1, 2] * 2 + [1] * 4


def test_what_a_subclass_prepares_is_sent_as_it_is(relay):
    class Storing:
        def prepare(self, *arguments, **fields):
            stored.append((dispatch := super().prepare(*arguments, **fields)).as_sent())
            return dispatch

    stored, client = [], relay.client(kind=type("StoringClient", (Storing, Client), {}))
    client.dispatch(request())
    client.run("o").exec(["true"])
    type("StoringRun", (Storing, Run), {})(relay.client(), "o").exec(["true"])
    assert (relay.bodies, sent_versions(relay)) == (stored, [1, 1, 1])


def test_it_steps_down_for_a_while_and_both_dispatches_have_a_row(relay, face, ledger, monkeypatch):
    (kind, wait), announced = face, []
    run = relay.client(*[released] * 3, kind=kind, ledger=ledger).run("o")
    result = wait(run.exec(["echo", "once"], on_output=lambda piece: None, on_dispatch=announced.append))
    assert (result.schema_version, result.stdout) == (1, "once\n")
    assert [dispatch.as_sent() for dispatch in announced] == relay.bodies
    assert json.loads(relay.bodies[0]) | {"schemaVersion": 1} == json.loads(relay.bodies[1])
    assert outcomes(ledger) == [("blocked", "http_400", False), ("succeeded", None, False)]
    assert [row.faults(relay.policy.trusted_keys) for row in ledger.rows()] == [[], []]
    wait(run.exec(["true"]))
    monkeypatch.setattr(versions, "STEP_DOWN_SECONDS", 0)
    wait(run.exec(["true"]))
    assert sent_versions(relay) == [2, 1, 1, 2]


def test_files_survive_a_step_down(relay):
    content = os.urandom(2 * MIB)
    run = relay.client(refuse_version).run("o")
    assert run.write("f", content).schema_version == 1
    assert relay.client(refuse_version).run("o", run.run_id).read("f") == run.read("f") == content


def test_a_refusal_for_overload_does_not_bar_a_step_down(relay):
    assert relay.client(relay.refuse(429), released, retry_seconds=30).run("o").exec(["true"]).status == "ok"
    assert sent_versions(relay) == [2, 2, 1]


def test_no_other_refusal_is_a_reason_to_step_down(relay):
    def refuse_another_field(turn):
        turn.answer(400, Problem.of_input(refuse("op", "schemaVersion")).to_json())

    def refuse_with_another_status(turn):
        turn.answer(422, Problem.of_input(refuse("schemaVersion", "no"), 422).to_json())

    run = relay.client(refuse_another_field, refuse_with_another_status).run("o")
    for _ in range(2):
        with pytest.raises(WorkerError, match="The worker answered"):
            run.exec(["true"])
    assert sent_versions(relay) == [2, 2]


@pytest.mark.parametrize("first", ["lost", "502", "idle connection"])
def test_a_dispatch_that_may_have_run_is_never_sent_in_another_version(relay, ledger, first):
    """As when a balancer has both releases behind it, or the worker is rolled back between two attempts."""
    step = relay.refuse(502) if first == "502" else relay.lose_the_answer
    client = relay.client(step, released, released, ledger=ledger, retry_seconds=30 * (first != "idle connection"))
    if first == "idle connection":
        client.health()
        relay.bodies.clear()
    with pytest.raises(WorkerError, match="may have run it, so it is not sent in an older version") as error:
        client.run("o").exec(["true"])
    with pytest.raises(WorkerError, match="may have run it"):
        client.dispatch(error.value.dispatch)
    assert (error.value.may_have_run, outcomes(ledger)) == (True, [("failed", "http_400", True)])
    assert client.dispatch(error.value.dispatch).status == "ok"
    assert (sent_versions(relay), outcomes(ledger)) == ([2] * 4, [("succeeded", None, True)])


def test_a_download_whose_result_has_come_is_not_asked_for_in_another_version(relay, tmp_path):
    run = relay.client(relay.forward, relay.forward, released).run("o")
    run.write("f", "")
    with pytest.raises(WorkerError, match="not sent in an older version"):
        run.download("f", tmp_path / "f")
    assert sent_versions(relay) == [2, 2, 2]


def test_a_stored_dispatch_keeps_its_version_even_after_a_step_down(relay):
    client = relay.client(*[released] * 4)
    stored = [client.run("o").prepare(*TRUE, schema_version=number).as_sent() for number in (2, None)]
    client.run("o").exec(["true"])
    with pytest.raises(WorkerError, match="refuses schemaVersion 2"):
        client.dispatch(json.loads(stored[0]))
    assert client.dispatch(json.loads(stored[1])).status == "ok"
    assert relay.bodies[2:] == stored


def test_a_worker_that_runs_a_dispatch_and_then_refuses_its_version_cannot_have_it_run_twice(relay):
    with pytest.raises(IdsTaken):
        relay.client(lambda turn: (turn.ask(), refuse_version(turn))).run("o").exec(["true"])


def test_a_dispatch_that_never_left_can_be_sent_to_any_worker_later(relay, ledger):
    with socket.socket() as unserved:
        unserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unserved.getsockname()[1]}"
        with pytest.raises(WorkerError, match="Connection refused") as error:
            Client(url, relay.token, relay.policy, ledger=ledger, retry_seconds=0).run("o").exec(["true"])
    assert relay.client(released, ledger=ledger).dispatch(error.value.dispatch).status == "ok"
    assert [row.outcome for row in ledger.rows()] == ["succeeded"]


def test_a_policy_that_demands_2_never_steps_down(relay, ledger):
    relay.policy = relay.policy.model_copy(update={"min_schema_version": 2})
    run = relay.client(released, ledger=ledger).run("o")
    with pytest.raises(InputError, match="the policy has minSchemaVersion = 2"):
        run.exec(["true"], schema_version=1)
    with pytest.raises(WorkerError, match=r"did not run\. The policy has minSchemaVersion = 2; upgrade") as error:
        run.exec(["true"])
    assert error.value.may_have_run is False
    assert outcomes(ledger) == [("blocked", "gate_invalid", False), ("blocked", "http_400", False)]
    assert [run.exec(["true"]).status, run.send(run.prepare(*TRUE)).status] == ["ok", "ok"]
    assert sent_versions(relay) == [2, 2, 2]


@pytest.fixture
def sandbox_run(relay, command, tmp_path):
    (tmp_path / "policy").write_bytes(relay.policy.to_json())
    environment = {"SANDBOX_WORKER_URL": relay.url, "SANDBOX_WORKER_TOKEN": relay.token}
    environment["SANDBOX_POLICY"] = str(tmp_path / "policy")
    return lambda *arguments: command("hw-sandbox", "run", *arguments, "--", "true", env=environment)


@pytest.mark.parametrize("version", [1, 2])
def test_the_command_saves_the_dispatch_that_ran(relay, sandbox_run, tmp_path, version):
    relay.script += [released] * (version == 1)
    result = json.loads(sandbox_run("--json", "--save-dispatch", tmp_path / "dispatch").stdout)
    assert result["schemaVersion"] == version
    assert (tmp_path / "dispatch").read_bytes() == relay.bodies[-2] + b"\n"  # the last one closed the run


@pytest.mark.parametrize(("status", "reason"), [("denied", "run_store_damaged"), ("error", "host_out_of_memory")])
def test_a_fault_of_the_host_is_a_sandbox_failure_for_the_command(relay, sandbox_run, status, reason):
    ending = {"status": status, "reason": reason, "message": "The host is at fault.", "exitCode": None}
    relay.script.append(lambda turn: turn.answer(200, relay.signed(turn, **ending)))
    done = sandbox_run()
    assert (done.returncode, done.stderr.decode()) == (125, f"hw-sandbox: {reason}: The host is at fault.\n")
