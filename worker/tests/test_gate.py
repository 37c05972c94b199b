"""The dispatch gate."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hw_client import Client, Dispatch, InputError, gate
from hw_spec.manifest import Manifest
from hw_supervisor import manifests
from hw_supervisor.operation.admit import judge
from hw_supervisor.policy.endings import Ending

MANIFEST = Manifest.from_toml(manifests.shipped("development"))


def request(args, **fields):
    return {"schemaVersion": 1, "orgId": "o", "runId": "r", "opId": "p", "op": "exec_argv", "args": args} | fields


@pytest.mark.parametrize(
    ("sent", "advice"),
    [
        (request({"argv": ["sh", "-c", "ls -l 'my dir'"]}), 'args.argv as ["ls", "-l", "my dir"]'),
        (request({"argv": ["/bin/bash", "-e", "-lc", "git status"]}), 'args.argv as ["git", "status"]'),
        (request({"argv": "python3 -c 'print(6 * 7)'"}), 'args.argv as ["python3", "-c", "print(6 * 7)"]'),
        (request({"argv": ["ls -l", "my dir"]}), 'args.argv as ["ls", "-l", "my dir"]'),
        (request({"command": "id -u"}), 'args.argv as ["id", "-u"]'),
        (request({}, cmd="id -u"), 'args.argv as ["id", "-u"]'),
        (request({"script": "id"}, op="named_by_an_operator"), 'args.argv as ["id"]'),
        (request({"command": "ls | wc"}), "each program as an operation of its own"),
        (request({"command": 'echo "$HOME"'}), "variables"),
        (request({"command": "A=1 make"}), "variables"),
        (request({"command": "echo 'open"}), "name the program itself"),
        (request({"command": "sh -c id"}), "name the program itself"),
        (request({"command": "x " * 10**6}), "name the program itself"),
        (request({"argv": ["bash", "script.sh"]}), "name the program itself"),
        (request({"argv": ["id"], "shell": True}), "no raw shell"),
        (request({"argv": ["id"], "env": {"A": "1"}}), "no environment is passed through"),
        (request({"argv": ["id"]}, envPassthrough=["PATH"]), "no environment is passed through"),
        (request({"env": {}}, op="named_by_an_operator"), "no environment is passed through"),
        (Dispatch.from_wire(request({"argv": ["id"]})).model_copy(update={"args": {"command": "id"}}), '["id"]'),
        (request({"n": 2**53}, op="named_by_an_operator"), "RFC 8785"),
        (request({"n": object()}, op="named_by_an_operator"), "RFC 8785"),
    ],
)
def test_nothing_untyped_is_sent_and_the_refusal_says_what_to_send(relay, sent, advice):
    with pytest.raises(InputError) as refusal:
        relay.client().dispatch(sent)
    assert advice in str(refusal.value)
    assert relay.peers == []


def test_each_dispatch_gets_a_fresh_nonce_unless_it_has_one():
    first, second = (gate.check(request({"argv": ["id"]}), MANIFEST) for _ in range(2))
    assert (first.nonce != second.nonce, len(first.nonce)) == (True, 32)
    assert gate.check(first, MANIFEST).as_sent() == first.as_sent()


def test_the_allowlist_comes_from_the_manifest_and_the_worker_takes_it(stack, tmp_path):
    path = tmp_path / "manifest.toml"
    path.write_bytes(b"\xef\xbb\xbf" + manifests.shipped("development").replace(b"\n", b"\r\n"))
    run = Client.for_development(stack.url, stack.token, manifest=path).run("o")
    dispatch = run.prepare("exec_argv", {"argv": ["/usr/bin/python3", "-V"]}, runtime="python")
    assert (dispatch.executable_allowlist, run.send(dispatch).status) == (["python3"], "ok")
    assert run.exec(["true"]).status == run.write("f", "").status == "ok"
    for fields, advice in (
        ({"runtime": "python"}, "'true' is not on the executable allowlist; use one of: python3"),
        ({"runtime": "pyton"}, "did you mean 'python'"),
        ({"executable_allowlist": ["true", "dd"]}, "can only narrow"),
        ({"op": "exec_arg"}, "did you mean 'exec_argv'"),
    ):
        with pytest.raises(InputError, match=advice):
            run.exec(["true"], **fields)


NAMES = st.sampled_from(["true", "python3", "dd", "/usr/bin/true", "/bin/python3", "/opt/true", "bin/true"])


@given(NAMES, st.none() | st.lists(NAMES, max_size=3), st.sampled_from([None, "python", "toolbox"]))
def test_the_gate_allows_exactly_what_the_supervisor_does(program, narrowed, runtime):
    sent = request({"argv": [program]}, executableAllowlist=narrowed, runtime=runtime)
    try:
        allowed = judge(Dispatch.from_wire(sent), MANIFEST)[1].allowlist
    except (Ending, InputError):
        with pytest.raises(InputError):
            gate.check(sent, MANIFEST)
    else:
        assert judge(gate.check(sent, MANIFEST), MANIFEST)[1].allowlist == allowed
