"""A run: operations that share their files."""

import base64
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from hw_client.client import Client
from hw_spec.dispatch import ARTIFACT_READ_MAX_BYTES, encode_base64
from hw_spec.result import Result


class OperationFailed(Exception):
    """An operation whose answer was needed did not end `ok`."""

    def __init__(self, result: Result) -> None:
        super().__init__(f"{result.reason}: {result.message}")
        self.result = result


class Run:
    def __init__(
        self, client: Client, org_id: str, run_id: str | None = None, specialist_id: str | None = None
    ) -> None:
        self.client = client
        self.org_id = org_id
        self.run_id = run_id or f"run-{secrets.token_hex(8)}"
        self.specialist_id = specialist_id
        #: Echoed in every dispatch, so that lost files are an error and never an empty folder.
        self.store_id: str | None = None

    def dispatch(self, op: str, args: dict[str, Any], **fields: Any) -> Result:
        """`fields` are further fields of the dispatch, under their wire names."""
        ids = {"orgId": self.org_id, "runId": self.run_id, "opId": f"op-{secrets.token_hex(8)}"}
        owner = {"specialistId": self.specialist_id, "storeId": self.store_id}
        result = self.client.dispatch({"schemaVersion": 1, **ids, **owner, "op": op, "args": args, **fields})
        self.store_id = result.store_id or self.store_id
        return result

    def exec(self, argv: Sequence[str], stdin: bytes = b"", cwd: str | None = None, **fields: Any) -> Result:
        """Returns the result whatever its status."""
        args = {"argv": argv if isinstance(argv, str) else list(argv), "stdinBase64": encode_base64(stdin)}
        return self.dispatch("exec_argv", args | ({"cwd": cwd} if cwd else {}), **fields)

    def browse(self, *steps: dict[str, Any], keep_cookies: bool = False, **fields: Any) -> Result:
        """Returns the result whatever its status. `payload["steps"]` has each step's outcome."""
        return self.dispatch("browser_action", {"steps": list(steps), "keepCookies": keep_cookies}, **fields)

    def write(self, path: str, content: bytes) -> Result:
        return _succeeded(self.dispatch("artifact_write", {"path": path, "contentBase64": encode_base64(content)}))

    def read(self, path: str) -> bytes:
        return b"".join(self.read_chunks(path))

    def read_chunks(self, path: str) -> Iterator[bytes]:
        offset, payload = 0, dict[str, Any]()
        while not payload.get("eof"):
            args = {"path": path, "offset": offset, "length": ARTIFACT_READ_MAX_BYTES}
            payload = _succeeded(self.dispatch("artifact_read", args)).payload or {}
            chunk = base64.b64decode(payload["contentBase64"])
            offset += len(chunk)
            yield chunk


def _succeeded(result: Result) -> Result:
    if result.status != "ok":
        raise OperationFailed(result)
    return result
