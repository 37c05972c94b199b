"""A decoy site that wants a credential, and what a result must say of the requests that it got."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from hw_probes import internet
from hw_probes.credentials import keys
from hw_probes.netns import OUTSIDE
from hw_probes.soak.checked_run import CheckedRun, expect, require

NAME = "soak"
#: The soak's third org may not use it.
ORGS = ("org-0", "org-1")


def table(folder: Path) -> str:
    """The credential, with the secret and the authority that `keys.make` has put in `folder`."""
    values = {"hosts": [keys.API], "orgs": ORGS, "secretFile": str(folder / keys.SECRET)}
    values |= {"caFile": str(folder / keys.AUTHORITY)}
    return f"\n[credentials.{NAME}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())


class Site:
    def __init__(self, folder: Path) -> None:
        self._folder, self._secret = folder, (folder / keys.SECRET).read_text().strip()
        #: By path, the Authorization header of each request.
        self.requests: dict[str, list[str | None]] = {}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        requests = self.requests

        class Handler(internet.QuietHandler):
            def do_GET(self) -> None:
                requests.setdefault(self.path, []).append(self.headers["Authorization"])
                self.answer(200, b"welcome")

        server = internet.Server((OUTSIDE, keys.TLS_PORT), Handler)
        server.handle_error = lambda *_: None  # type: ignore[method-assign]  # a kill breaks connections off
        context = keys.server_context(self._folder / keys.SITE)
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        with internet.serving(server), internet.serving(internet.name_server(lambda _: [OUTSIDE])):
            yield

    def visit(self, run: CheckedRun, org_id: str) -> None:
        """The program prints its environment too, which must not hold the secret."""
        path = f"/{os.urandom(8).hex()}"
        command = ["sh", "-c", 'env; exec curl -fsS "$0"', f"https://{keys.API}:{keys.TLS_PORT}{path}"]
        result = run.send(run.program(command, network="proxy-only", credentials=[NAME]))
        got = self.requests.pop(path, [])
        require(self._secret not in result.to_json().decode(), f"the result of {result.op_id} holds the secret")
        if org_id not in ORGS:
            require(not got, f"{result.op_id} reached the site, though its org may not use the credential")
            expect(result, "credential_not_allowed")
            return
        expect(result, "ok", says="welcome")
        require(got == [f"Bearer {self._secret}"], f"the site did not get the secret of {result.op_id} exactly once")
        signed = [(use.name, use.host, use.requests) for use in result.credentials or ()]
        require(signed == [(NAME, keys.API, 1)], f"{result.op_id} signs {signed} for one request")
