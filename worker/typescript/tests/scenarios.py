"""The one table of scenarios that both clients must pass, written with the TypeScript names.

Each begins with `client()`. It goes through a relay to a live worker, and `script` makes that relay fail or lie.
"""

import json
import random
from pathlib import Path

from hw_spec.hashing import digest
from hw_spec.service import CALLS_ROUTE as CALLS
from hw_spec.service import CANCEL_CALL_ROUTE as CANCEL_CALL
from hw_spec.service import CANCEL_ROUTE as CANCEL
from hw_spec.service import DOWNLOAD_ROUTE as DOWNLOAD
from hw_spec.service import OPS_ROUTE as OPS
from hw_spec.service import UPLOAD_ROUTE as UPLOAD
from hw_spec.tree import EMPTY_TREE
from hw_supervisor import manifests

from . import relay
from .clients import Special
from .steps import Has, Ref, call, client, holds, intrude, local, script, sent

SHOW, ABORT = Special("show"), Special("abort")
#: More than one block of a transfer, and than one call of a session brings.
LARGE = random.Random(0).randbytes(5 << 19)
PROJECT = {"run.py*": b"#!/usr/bin/python3\n", "src/grüße.txt": b"hi", "link": Path("src"), "d" * 120 + "/empty": b""}
ECHO = ["echo", "42"]
WAITS = ["python3", "-uc", "import signal; print('up'); signal.pause()"]
IDS = {"orgId": "acme", "runId": "refused", "opId": "op-1"}
OTHER_HASH = digest(b"other")
STEPS = [{"type": "evaluate", "expression": "6 * 7"}]


def python(source):
    return ["python3", "-c", source]


def below(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def attached(programs):
    return lambda scene: _equal(json.loads(scene.relay.bodies[OPS][-1])["executableAllowlist"], programs)


def _equal(found, wanted):
    assert found == wanted


SCENARIOS = {
    # Runs.
    "a program runs, whatever its status": [
        call("client.health").gives(mode="development", cutover="NO_GO"),
        call("run.exec", ["cat"], stdin="Grüße 😀").gives(status="ok", stdout="Grüße 😀", schemaVersion=2, denials=[]),
        call("run.exec", ["cat"], stdin=b"\xff").gives(stdoutBase64="/w=="),
        call("run.exec", ["false"]).gives(status="error", reason="exit_nonzero", exitCode=1),
        call("run.exec", ["nowhere"]).gives(status="denied", reason="executable_not_allowed"),
        call("run.exec", python("import os; os.chroot('/')")).gives(denials=[{"syscall": "chroot", "count": 1}]),
    ],
    "a run's operations share their files until it is closed": [
        call("run.write", "in.txt", "b\na\n").named("written").gives(status="ok"),
        call("run.exec", ["sort", "-o", "out.txt", "/workspace/input/in.txt"]).gives(storeId=Ref("written.storeId")),
        call("run.read", "out.txt").gives(b"a\nb\n"),
        call("run.list", "o").gives([{"path": "out.txt", "sizeBytes": 4, "sha256": digest(b"a\nb\n")}]),
        call("run.read", "none").raises("OperationFailed", result={"reason": "artifact_not_found"}),
        call("run.close"),
        call("run.close"),
        call("run.exec", ECHO).gives(reason="run_store_lost"),
    ],
    "large files travel as streams": [
        local({"here/a": LARGE}),
        call("run.upload", "a", "here/a"),
        call("run.upload", "b", Special("stream", LARGE)),
        call("run.download", "b", "here/b"),
        call("run.read", "a").gives(LARGE),
        holds("here", {"a": LARGE, "b": LARGE}),
        call("run.upload", "c", "here/a", limits={"workspaceOutputMaxBytes": 4096}).refuses("", "limit of 4096"),
        call("run.upload", "c", Special("stream", LARGE), limits={"workspaceOutputMaxBytes": 4096}).refuses("", "4096"),
        call("run.upload", "c", "here/none").refuses("", "cannot be read"),
        call("run.download", "a", "here").refuses("", "is not a regular file"),
        sent(UPLOAD, 2, distinct=1),
    ],
    "a stored dispatch gives its first result again, and its ids are taken": [
        call("run.prepare", "exec_argv", {"argv": ["date", "+%N"]}, opId="once").named("stored").gives(schemaVersion=1),
        call("run.send", Ref("stored")).named("first"),
        call("client.dispatch", Ref("stored")).gives(Ref("first")),
        call("run.exec", ECHO, opId="once", schemaVersion=2).raises("IdsTaken", mayHaveRun=False),
    ],
    "a cancel that arrives first bars its operation": [
        call("run.runId").named("id"),
        call("client.cancel", "acme", Ref("id"), "late").gives(False),
        call("run.exec", ECHO, opId="late").gives(status="cancelled"),
        call("client.cancel", "acme\r\nX: y", "run", "op").refuses("orgId"),
    ],
    # The gate.
    "the gate sends no shell, no environment and nothing malformed": [
        call("run.exec", ["sh", "-c", "ls -l 'my dir'"]).refuses("args.argv", 'as ["ls",'),
        call("run.exec", ["/bin/bash", "-ec", "ls | wc"]).refuses("args.argv", "pipes, redirections"),
        call("run.exec", "ls -l").refuses("args.argv", "there is no raw shell"),
        call("run.exec", ["ls -l"]).refuses("args.argv", "no raw shell to split"),
        call("run.exec", [""]).refuses("args.argv", "must name a program"),
        call("run.exec", ["echo", "x" * (128 << 10)]).refuses("args.argv", "131071 bytes"),
        call("run.exec", ["echo", "\0"]).refuses("args.argv.1", "NUL"),
        call("run.exec", ECHO, cwd="/etc").refuses("args.cwd", "/workspace/input"),
        call("run.exec", ECHO, timeout=5).refuses("timeout", "in milliseconds"),
        call("run.exec", ECHO, limits={"timeoutMs": 1}).refuses("limits.timeoutMs", "10"),
        call("run.exec", ECHO, limits={"outputBytes": 1}).refuses("limits.outputBytes"),
        call("run.exec", ECHO, env={"A": "1"}, schemaVersion=1).refuses("args.env", "no environment"),
        call("run.exec", ECHO, expectTreeHash=EMPTY_TREE).refuses("expectTreeHash", "lasting folder"),
        call("folder.exec", ECHO, schemaVersion=1).refuses("persistent", "needs schemaVersion 2"),
        call("run.write", "../up", "").refuses("args.path", "relative path"),
        call("run.write", "é" * 128, "").refuses("args.path", "255"),
        call("run.browse", [{"type": "goto", "url": "file:///etc/passwd"}]).refuses("args.steps.0.url"),
        call("run.remove", "a").refuses("persistent", "needs a lasting folder"),
        call("client.dispatch", IDS | {"op": "exec_argv", "args": {"command": ["ls"]}}).refuses("args.command"),
        call("client.dispatch", IDS | {"op": "run_close", "args": {}, "environment": {}}).refuses("environment"),
        call("client.dispatch", IDS | {"orgId": "a\nb", "op": "run_close", "args": {}}).refuses("orgId"),
        call("client.dispatch", IDS | {"op": "run_close", "args": {}, "my secret": 1}).refuses("my secret"),
        sent(OPS, 0),
    ],
    "with the manifest, the gate knows the operations, the runtimes and their programs": [
        local({"manifest.toml": b"\xef\xbb\xbf\r\n" + manifests.shipped("development").replace(b"\n", b"\r\n")}),
        client(manifest="manifest.toml"),
        call("run.dispatch", "mine_coins", {}).refuses("op", "the manifest has no"),
        call("run.exec", ECHO, runtime="constructor").refuses("runtime", "the manifest has no"),
        call("run.exec", ECHO, runtime="python").refuses("args.argv", "not on the executable allowlist"),
        call("run.exec", ECHO, executableAllowlist=["echo", "nc"]).refuses("executableAllowlist", "only narrow"),
        call("run.exec", ECHO, executableAllowlist=["cat"]).refuses("args.argv"),
        call("run.exec", ["/workspace/run/a"]).refuses("args.argv"),
        call("folder.exec", ["./a"], executableAllowlist=["cat"]).refuses("args.argv"),
        sent(OPS, 0),
        call("run.exec", ["/usr/bin/python3", "-V"], runtime="python").gives(status="ok"),
        attached(["python3"]),
        local({"a*": b"#!/usr/bin/python3\nprint(42)"}),
        call("folder.upload", "sub/a", "a"),
        call("folder.exec", ["./a"], cwd="sub").gives(stdout="42\n"),
    ],
    # Verification.
    "a policy that trusts no key sends nothing": [
        client(policy={"trustedKeys": []}),
        call("run.exec", ECHO).refuses("policy", "trusts no key"),
        sent(OPS, 0),
    ],
    "a result that the policy does not accept is rejected": [
        client(policy={"trustedKeys": [relay.KEY.public]}),
        call("run.exec", ECHO).rejects("receipt_untrusted receipt"),
        client(policy={"ceilings": {"timeoutMs": 10}}),
        call("run.exec", ECHO).rejects("limit_above_policy limits.timeoutMs"),
    ],
    "a forged, replayed or unreadable result is rejected": [
        script(OPS, relay.forge({"stdout": "43\n"})),
        call("run.exec", ECHO, opId="a").rejects("receipt_mismatch stdout"),
        script(OPS, relay.replay(0)),
        call("run.exec", ECHO, opId="a").raises("EvidenceRejected", message=Has("dispatch_mismatch")),
        script(OPS, relay.forge({"what a program printed": 1})),
        call("run.exec", ECHO).rejects("field_unknown what a program printed"),
        script(OPS, relay.sign({"cleanup.processTreeReaped": False})),
        call("run.exec", ECHO).rejects("cleanup_incomplete cleanup.processTreeReaped"),
        script(OPS, relay.rewrite(lambda data: b'{"stdout": "43",' + data[1:]), relay.answer(b"<html>")),
        call("run.exec", ECHO).rejects("field_invalid"),
        call("run.exec", ECHO).rejects("field_invalid"),
    ],
    "an answer is bounded, and a redirect is not followed": [
        client(answerMaxBytes=100_000),
        script(OPS, relay.answer(b" " * 100_001), relay.events(" " * 100_001), relay.forge({"outputs": [{}] * 2000})),
        call("run.exec", ECHO).raises("WorkerError", message=Has("longer than the limit")),
        call("run.exec", ECHO, onOutput=SHOW).raises("WorkerError", message=Has("longer than the limit")),
        call("run.exec", ECHO).rejects("field_invalid"),
        script(OPS, relay.answer(b"", 307, Location=OPS)),
        call("run.exec", ECHO).raises("WorkerError", message=Has("answered 307")),
        sent(OPS, 4),
    ],
    "a download that is not what was signed replaces nothing": [
        local({"here/a": b"old"}),
        call("run.write", "a", "new"),
        script(DOWNLOAD, relay.answer(b"bad"), relay.answer(b"ne"), relay.answer(b"new!")),
        *[call("run.download", "a", "here/a").rejects("download_mismatch payload")] * 3,
        holds("here", {"a": b"old"}),
    ],
    "a file that something else has replaced is rejected": [
        call("run.write", "a", "first"),
        call("run.write", "a", "mine"),
        intrude("run", "a", "first"),
        call("run.read", "a").rejects("file_replaced payload"),
        call("run.download", "a", "a").rejects("file_replaced payload"),
        holds(".", {}),
        call("run.read", "a", sha256=digest(b"first")).gives(b"first"),
        call("run.read", "a", sha256=OTHER_HASH).rejects("file_replaced payload"),
        call("run.read", "a", sha256="").refuses("sha256"),
        call("client.run", "acme", runId=Ref("runId"), shared=True).named("shared"),
        call("shared.write", "a", "ours"),
        intrude("run", "a", "theirs"),
        call("shared.read", "a").gives(b"theirs"),
    ],
    "a file that a lost result may have written is withheld until that result has come": [
        call("run.write", "a", "one"),
        script(OPS, relay.lose_the_answer),
        call("run.write", "a", "two").raises("WorkerError", mayHaveRun=True),
        lambda scene: scene.values.update(lost=scene.values["error"]["dispatch"]),
        call("run.read", "a").raises("FileUnconfirmed"),
        call("run.send", Ref("lost")).gives(status="ok"),
        call("run.read", "a").gives(b"two"),
    ],
    # Live output.
    "live output is the signed output, and no piece ends inside a character": [
        call("run.exec", ["seq", "3"], onOutput=SHOW).shows(b"1\n2\n3\n"),
        script(OPS, relay.events(b"\xf0", b"\x9f\x98", b"\x80\xc3")),
        call("run.exec", ["echo", "😀é"], onOutput=SHOW).shows("😀é\n".encode()),
    ],
    "live output that the result does not vouch for is rejected": [
        script(OPS, relay.events(b"43"), relay.events(b"42\n!"), relay.events('{"base64": "N D I"}')),
        *[call("run.exec", ECHO, onOutput=SHOW).rejects("live_output_mismatch stdout")] * 3,
        script(OPS, relay.events(b"x" * 101)),
        call("run.exec", ECHO, onOutput=SHOW, limits={"stdioMaxBytes": 100})
        .rejects("live_output_mismatch stdout")
        .shows(b""),
    ],
    "a caller that stops waiting cancels its operation": [
        call("run.exec", WAITS, onOutput=ABORT).raises("Interrupted"),
        sent(CANCEL, 1),
        lambda scene: _equal(scene.intruder.dispatch(json.loads(scene.relay.bodies[OPS][0])).status, "cancelled"),
    ],
    # Retries.
    "the same bytes are sent again, and each byte of output is shown once": [
        client(retrySeconds=120),
        script(OPS, relay.problem(429), relay.hang_up, relay.events(b"4", has_result=False)),
        call("run.exec", ECHO, onOutput=SHOW).gives(stdout="42\n").shows(b"42\n"),
        sent(OPS, 4, distinct=1),
        script(UPLOAD, relay.problem(503)),
        call("run.upload", "a", Special("stream", LARGE)),
        script(DOWNLOAD, relay.answer(LARGE[:9], Connection="close", **{"Content-Length": len(LARGE)})),
        call("run.read", "a").gives(LARGE),
        sent(DOWNLOAD, 2, distinct=1),
    ],
    "a refusal, or a wait beyond the window, is not retried": [
        client(retrySeconds=120, token="wrong"),
        call("run.exec", ECHO).raises("WorkerError", problem={"status": 401}, mayHaveRun=False),
        script(OPS, relay.problem(503, **{"Retry-After": 3600})),
        call("run.exec", ECHO).raises("WorkerError", problem={"status": 503}, mayHaveRun=True),
        sent(OPS, 2),
    ],
    # Versions.
    "a new dispatch steps down for a worker of the first release": [
        script(OPS, relay.as_the_first_release),
        call("run.exec", ECHO).gives(schemaVersion=1),
        call("run.exec", ECHO).gives(schemaVersion=1),
        sent(OPS, 3),
        script(OPS, relay.as_the_first_release),
        call("folder.exec", ECHO).raises("WorkerError", message=Has("need that version")),
    ],
    "nothing steps down against the policy, or after it may have run": [
        client(policy={"minSchemaVersion": 2}),
        call("run.exec", ECHO, schemaVersion=1).refuses("schemaVersion", "minSchemaVersion = 2"),
        script(OPS, relay.as_the_first_release),
        call("run.exec", ECHO).raises("WorkerError", message=Has("minSchemaVersion = 2")),
        client(retrySeconds=120),
        script(OPS, relay.lose_the_answer, relay.as_the_first_release),
        call("run.exec", ECHO).raises("WorkerError", message=Has("may have run it"), dispatch={"schemaVersion": 2}),
        sent(OPS, 3, distinct=2),
        client(),
        call("run.exec", ECHO, nonce="of-my-own").gives(schemaVersion=1),
    ],
    # Lasting folders.
    "a folder lasts, travels with its modes and links, and can be forked": [
        local(below("project", PROJECT)),
        call("folder.uploadFolder", "p", "project").gives(treeHashBefore=EMPTY_TREE),
        call("folder.exec", python("import os; open(os.environ['CI'], 'w')"), cwd="p", env={"CI": "made"}).gives(
            changes=[{"path": "p/made", "kind": "added"}]
        ),
        call("folder.move", "p/made", "junk/a"),
        call("folder.remove", "junk/").named("last"),
        call("folder.treeHash").gives(Ref("last.treeHashAfter")),
        call("folder.downloadFolder", "p", "back"),
        holds("back", PROJECT),
        call("folder.export", "snapshot.tar"),
        call("client.run", "acme", persistent=True).named("fork"),
        call("fork.restore", "snapshot.tar").gives(treeHashAfter=Ref("last.treeHashAfter")),
        call("fork.restore", "project/run.py").raises("OperationFailed", result={"reason": "archive_refused"}),
        call("fork.uploadFolder", ".", "nowhere").refuses(""),
    ],
    "a downloaded folder is never written through a local link": [
        local({"outside/kept": b"", "back/sub": Path("../outside"), "back/z": Path("../outside/kept")}),
        call("folder.write", "sub/planted", "!"),
        call("folder.write", "z", "!"),
        call("folder.downloadFolder", ".", "back").refuses("", "Remove it first"),
        holds("back", {"sub": Path("../outside"), "z": Path("../outside/kept")}),
        call("folder.remove", "sub"),
        call("folder.downloadFolder", ".", "back"),
        holds("back", {"sub": Path("../outside"), "z": b"!"}),
        holds("outside", {"kept": b""}),
    ],
    "nothing runs on a tree that something else has changed": [
        intrude("folder", "planted", ""),
        *[call("folder.exec", ECHO).gives(status="denied", reason="tree_changed")] * 2,
        call("folder.acceptTree").named("accepted"),
        call("folder.exec", ECHO).gives(status="ok", treeHashBefore=Ref("accepted")),
    ],
    "after a lost result, a folder takes nothing until that result has come": [
        script(OPS, relay.problem(429), relay.lose_the_answer),
        call("folder.write", "a", "refused").raises("WorkerError", mayHaveRun=False),
        call("folder.write", "a", "lost").raises("WorkerError", mayHaveRun=True),
        call("folder.exec", ECHO).raises("TreeUnconfirmed"),
        sent(OPS, 2),
        call("folder.send", Ref("error.dispatch")).gives(status="ok"),
        call("folder.read", "a").gives(b"lost"),
    ],
    "an old result that is fetched again does not move the tree": [
        call("folder.prepare", "artifact_write", {"path": "a", "contentBase64": ""}).named("old"),
        call("folder.send", Ref("old")),
        call("folder.remove", "a"),
        call("folder.send", Ref("old")),
        call("folder.treeHash").gives(EMPTY_TREE),
    ],
    # Sessions.
    "a session keeps its interpreter and its programs, and ends with a result": [
        call("run.session").named("s"),
        call("s.python", "x = 21; open('a', 'w')  and None").gives(changes=[{"path": "a", "kind": "added"}]),
        call("s.python", "print(x); x * 2", onOutput=SHOW).gives(results=[{"text/plain": "42"}]).shows(b"21\n"),
        call("s.python", "1 / 0").gives(reason="python_error", error={"name": "ZeroDivisionError"}),
        call("s.exec", ["cat"], stdin="in").gives(stdout="in", exitCode=0),
        call("s.exec", ["bash"]).refuses("args.argv", "no raw shell"),
        call("s.start", ["nowhere"]).raises("CallFailed", result={"status": "denied"}),
        call("s.start", ["cat"]).named("cat"),
        call("cat.output").gives(running=True),
        call("cat.write", "piped", close=True),
        call("cat.wait").gives(stdout="piped", running=False),
        call("s.start", WAITS).named("server"),
        call("server.signal"),
        call("server.wait").gives(signal=15),
        call("run.close"),
        call("s.result").gives(status="ok", session={"callCount": 14}),
        call("s.python", "x").raises("SessionEnded", result={"status": "ok"}),
    ],
    "a session that holds the folder serves the run's file methods": [
        local(below("project", PROJECT)),
        call("folder.session").named("s"),
        call("folder.write", "large", LARGE).gives(status="ok", call="wait"),
        call("folder.read", "large").gives(LARGE),
        call("folder.read", "large", sha256=OTHER_HASH).rejects("file_replaced output"),
        call("folder.read", "none").raises("CallFailed"),
        call("folder.write", "a", "", runtime="python").refuses("runtime", "while a session holds"),
        call("folder.exec", ECHO).gives(reason="folder_in_session"),
        call("folder.move", "large", "b"),
        call("folder.list").gives([{"path": "b", "sizeBytes": len(LARGE), "sha256": digest(LARGE)}]),
        call("folder.remove", "b"),
        call("folder.uploadFolder", ".", "project"),
        call("folder.export", "snapshot.tar"),
        call("folder.write", "later", ""),
        call("folder.restore", "snapshot.tar"),
        call("folder.downloadFolder", ".", "back"),
        holds("back", PROJECT),
        call("s.close").named("end").gives(status="ok"),
        call("folder.exec", ["./run.py"]).gives(status="ok", treeHashBefore=Ref("end.treeHashAfter")),
    ],
    "a session needs the policy's consent, and the worker's": [
        call("run.session", runtime="none").raises("OperationFailed", result={"reason": "unknown_runtime"}),
        client(policy={"allowSessions": False}),
        call("run.session").refuses("policy", "allowSessions"),
        sent(OPS, 1),
    ],
    "a session whose walls the policy does not accept gets no code": [
        script(CALLS, relay.sign({"opening.hostUid": 0})),
        call("run.session").rejects("host_uid_root opening.hostUid"),
        sent(CALLS, 1),
        sent(CANCEL, 1),
    ],
    "a forged or replayed answer ends its session": [
        call("run.session").named("s"),
        script(CALLS, relay.forge({"output.stdoutBase64": "NDM="})),
        call("s.exec", ECHO).rejects("receipt_mismatch receipt"),
        call("s.result").gives(status="cancelled"),
        call("run.session").named("s"),
        call("s.exec", ECHO),
        script(CALLS, relay.replay(-2)),
        call("s.exec", ECHO).raises("EvidenceRejected", message=Has("call_mismatch")),
    ],
    "a call that the worker has slipped in breaks the chain": [
        call("folder.session").named("s"),
        script(CALLS, relay.slip_in_a_call),
        call("s.python", "x").rejects("chain_broken session"),
        call("s.result").gives(None),
        call("folder.exec", ECHO).raises("TreeUnconfirmed"),
    ],
    "a call's live output is held to its receipt": [
        call("run.session").named("s"),
        script(CALLS, relay.events(b"43")),
        call("s.exec", ECHO, onOutput=SHOW).rejects("live_output_mismatch stdout"),
        call("s.result").gives(status="cancelled"),
    ],
    "a lost call runs once, and an interrupted one leaves its session open": [
        call("run.session").named("s"),
        call("s.python", "x = 0"),
        script(CALLS, relay.lose_the_answer, relay.forward, relay.lose_the_answer),
        call("s.python", "x += 1; x").raises("WorkerError"),
        call("s.resend").gives(results=[{"text/plain": "1"}]),
        call("s.python", "x += 1").raises("WorkerError"),
        call("s.exec", WAITS, onOutput=ABORT).raises("Interrupted"),
        sent(CANCEL_CALL, 2),
        script(CALLS, relay.problem(413)),
        call("s.python", "x += 1").raises("WorkerError"),
        call("s.python", "x").gives(results=[{"text/plain": "2"}]),
        call("s.cancel").gives(status="cancelled"),
    ],
    # The browser.
    "the browser answers an operation and a call": [
        call("run.browse", STEPS).gives(status="ok", payload={"steps": [{"value": 42}]}),
        call("run.session").named("s"),
        call("s.browse", STEPS).gives(status="ok", payload={"steps": [{"value": 42}]}),
        call("s.close"),
    ],
}
