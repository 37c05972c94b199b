"""Makes the running build write a sandbox root and a ledger, and records what it answers about them."""

import contextlib
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from baseline import SAMPLES, service, stored_root
from hw_client import Client, Dispatch, Run, WorkerError
from hw_client.stack import DevelopmentStack

_SMALL_RUN = """
import os, shutil
os.makedirs("tree/empty")
open("tree/naïve name.bin", "wb").write(bytes(range(256)))
open("nothing", "w").close()
open("tool", "w").write("#!/usr/bin/python3\\nprint('the tool ran')")
os.chmod("tool", 0o755)
open("../logs/build.log", "w").write("logged")
print("made")
"""
_LARGE_RUN = "import os; os.mkdir('many'); [open(f'many/{n}', 'w').write(str(n % 7)) for n in range(210)]"
_ODD_OUTPUT = "import sys; sys.stdout.buffer.write(b'\\xff\\0\\r\\n'); sys.exit('é \\u2028 \"failed\"')"
#: Prints each folder and file that a program is given, with its mode and content.
LOOK = """
import hashlib, pathlib
for path in sorted(pathlib.Path("/workspace/input").rglob("*")):
    print(path, *[oct(path.stat().st_mode), hashlib.sha256(path.read_bytes()).hexdigest()[:8]] * path.is_file())
"""


def write(scratch: Path) -> None:
    """Writes root.tar.xz, root.json, ledger.sqlite3 and policy.toml."""
    manifest = (SAMPLES / "manifest-development.toml").read_text()
    (scratch / "manifest.toml").write_text(
        manifest.replace("resultsMaxBytes = 268_435_456", "resultsMaxBytes = 1048576")
    )
    settings = {"manifest": str(scratch / "manifest.toml")}
    with DevelopmentStack(scratch / "root", settings=settings) as stack:
        key = stack.connect().health().receipt_key
        client = Client.for_development(stack.url, stack.token, ledger=scratch / "ledger.sqlite3")
        small, large = client.run("acme", "small", "alice"), client.run("acme", "large")
        kept = _keep_results(small, large)
        lost = _lose_results(client) | {"interrupted": _interrupt(stack, small)}
        kept["closing"] = _send(client.run("acme", "emptied"), "closing", "run_close", {})
        _leave_rows_without_a_result(stack, client, scratch / "ledger.sqlite3")
        answers = {name: _exchange(stack, dispatch) for name, dispatch in (kept | lost).items()}
        runs = {run.run_id: _observe(stack, run) for run in (small, large)}
        if client.ledger:
            client.ledger.close()
        stack.drain()
    stored_root.pack(scratch / "root")
    shutil.copyfile(scratch / "ledger.sqlite3", SAMPLES / "ledger.sqlite3")
    (SAMPLES / "policy.toml").write_text(f'policyVersion = 1\nmode = "development"\ntrustedKeys = ["{key}"]\n')
    recorded = {
        "runs": runs,
        "kept": {name: answers[name] for name in kept},
        "notKept": {name: _without_result(answers[name]) for name in lost},
    }
    (SAMPLES / "root.json").write_text(json.dumps(recorded, indent=1) + "\n")


def _send(run: Run, op_id: str, op: str, args: dict[str, Any], **fields: Any) -> Dispatch:
    run.send(dispatch := run.prepare(op, args, op_id=op_id, **fields))
    return dispatch


def _python(run: Run, op_id: str, source: str, **fields: Any) -> Dispatch:
    return _send(run, op_id, "exec_argv", {"argv": ["python3", "-c", source]}, **fields)


def _keep_results(small: Run, large: Run) -> dict[str, Dispatch]:
    _python(large, "fill", _LARGE_RUN)
    small.write("notes.txt", "replaced later")
    return {
        "write": _send(small, "write", "artifact_write", {"path": "notes.txt", "contentBase64": "YQ0KYgo="}),
        "program": _python(small, "program", _SMALL_RUN),
        "download": _send(small, "download", "artifact_download", {"path": "notes.txt"}),
        "failure": _python(small, "failure", _ODD_OUTPUT),
        "timeout": _python(small, "timeout", "import time; time.sleep(30)", limits={"timeoutMs": 100}),
        "denial": _send(small, "denial", "exec_argv", {"argv": ["dd"]}),
    }


def _lose_results(client: Client) -> dict[str, Dispatch]:
    closed, talkative = client.run("acme", "closed"), client.run("other", "talkative")
    before_closing = _python(closed, "before", "open('f', 'w').write('deleted')")
    closed.close()
    dropped, *_ = (_python(talkative, f"print-{n}", "print('x' * 250_000)") for n in range(5))
    barred = talkative.prepare("exec_argv", {"argv": ["touch", "ran"]}, op_id="barred")
    client.cancel(*barred.key)
    client.dispatch(barred)
    return {
        "barred": barred,
        "dropped for room": dropped,
        "dropped by closing": before_closing,
        "after closing": _python(closed, "after", "print('ran')"),
        "another specialist": _python(client.run("acme", "small", "bob"), "intruder", "print('ran')"),
    }


def _interrupt(stack: DevelopmentStack, run: Run) -> Dispatch:
    dispatch = run.prepare("exec_argv", {"argv": ["sleep", "30"]}, op_id="interrupted")
    with ThreadPoolExecutor() as pool:
        pool.submit(run.send, dispatch)
        while not (stack.root / "stores" / run.org_id / run.run_id / "ops/interrupted").exists():
            time.sleep(0.01)
        with stack.processes["supervisor"] as supervisor:
            supervisor.kill()
    stack.start("supervisor")
    stack.connect()
    return dispatch


def _leave_rows_without_a_result(stack: DevelopmentStack, client: Client, ledger: Path) -> None:
    stranger = Client(stack.url, "not-the-token-of-this-worker", client.policy, ledger=ledger, retry_seconds=0)
    with contextlib.suppress(WorkerError):
        stranger.run("acme", "refused").exec(["true"])
    if stranger.ledger:
        never_sent = stranger.run("acme", "pending").prepare("exec_argv", {"argv": ["true"]})
        stranger.ledger.record_dispatch(never_sent, Dispatch.with_hash(never_sent.as_sent())[1], stack.url)
        stranger.ledger.close()


def _exchange(stack: DevelopmentStack, dispatch: Dispatch) -> dict[str, str]:
    sent = dispatch.as_sent().decode()
    return {"dispatch": sent, "result": service.send(stack.url, stack.token, sent)}


def _without_result(exchange: dict[str, str]) -> dict[str, str]:
    """These results are signed anew each time, so only the reason can be compared."""
    return {"dispatch": exchange["dispatch"], "reason": json.loads(exchange["result"])["reason"]}


def _observe(stack: DevelopmentStack, written: Run) -> dict[str, Any]:
    run = stack.connect().run(written.org_id, written.run_id, written.specialist_id)
    seen = run.exec(["python3", "-c", LOOK])
    return {
        "specialistId": run.specialist_id,
        "storeId": run.store_id,
        "inputHash": seen.input_hash,
        "programSees": seen.stdout,
        "listed": " ".join(f"{file.path}:{file.size_bytes}:{file.sha256[7:15]}" for file in run.list()),
    }
