"""Everything that a client does apart from opening runs, which are built on it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, Unpack

from hw_client import gate, settings
from hw_client.dispatcher import Dispatcher
from hw_client.exchanges import OnOutput, exchange_for
from hw_client.settings import Location, Options
from hw_client.versions import Prepared
from hw_client.waiting import Blocking, OnEventLoop, Waiter, finish
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.policy import Policy
from hw_spec.result import Result
from hw_spec.service import Health

if TYPE_CHECKING:
    from hw_client.ledger import Ledger


class BaseClient:
    """The settings, and the methods that do not wait."""

    _waiter: ClassVar[Waiter]

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        policy: Policy | Location | None = None,
        **options: Unpack[Options],
    ) -> None:
        """Without `url`, the SANDBOX_ variables supply whatever is not given. The default policy is production's."""
        if url is None:
            if not (url := os.environ.get("SANDBOX_WORKER_URL")):
                raise refuse(
                    "SANDBOX_WORKER_URL", "is not set; `hw-sandbox up` starts a worker and prints what to export"
                )
            token = token or os.environ.get("SANDBOX_WORKER_TOKEN")
            policy = policy or settings.policy_file(os.environ)
            options = settings.from_environment(os.environ) | options
        if not isinstance(policy, Policy):
            policy = Policy.load(Path(policy)) if policy else Policy(policy_version=1)
        self.url, self.token = url, token or ""
        self._dispatcher = Dispatcher(self.url, self.token, policy, options, self._waiter)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], **options: Unpack[Options]) -> Self | None:
        """Returns a client for the worker that the SANDBOX_ variables name, or None if they name none."""
        if not (url := environment.get("SANDBOX_WORKER_URL")):
            return None
        if "ledger" not in options:
            options["ledger"] = settings.default_ledger(environment)
        options = settings.from_environment(environment) | options
        return cls(url, environment.get("SANDBOX_WORKER_TOKEN"), settings.policy_file(environment), **options)

    @classmethod
    def for_development(cls, url: str, token: str, **options: Unpack[Options]) -> Self:
        """Returns a client for a worker of your own. Unless asked to, it keeps no ledger and does not retry.

        It believes the mode and the key that the worker names, so that worker could forge any result.
        """
        plain: Options = {"ledger": None, "retry_seconds": 0}
        client = cls(url, token, **(plain | options))
        client._dispatcher.trusts_worker = True
        return client

    @property
    def policy(self) -> Policy:
        return self._dispatcher.policy

    @property
    def ledger(self) -> "Ledger | None":
        return self._dispatcher.ledger()

    def prepare(self, request: gate.Request) -> Dispatch:
        """Returns the dispatch exactly as it will be sent. Whoever stores it can send it again after a crash.

        Unless the request names its schemaVersion, it has the oldest that the policy accepts.
        """
        with self._dispatcher.refusals.blocking():
            return self._dispatcher.prepare(request).dispatch

    def _prepare(self, request: gate.Request) -> Prepared:
        """Prepares a request that is sent at once. What a subclass's own `prepare` returns is sent as it is."""
        if type(self).prepare is not BaseClient.prepare:
            return Prepared(self.prepare(request), is_version_open=False)
        return self._dispatcher.prepare(request)


class BaseSyncClient(BaseClient):
    """The methods that wait, as plain functions."""

    _waiter = Blocking()

    def dispatch(self, request: gate.Request, on_output: OnOutput | None = None) -> Result:
        """Runs one operation, and returns its verified result whatever its status."""
        with self._dispatcher.refusals.blocking():
            prepared = self._prepare(request)
        return finish(self._dispatcher.dispatch(prepared, exchange_for(on_output)))

    def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        """Ends an operation, and waits until its sandbox is gone. False if it was not running; it then never will."""
        return finish(self._dispatcher.cancel(org_id, run_id, op_id))

    def health(self) -> Health:
        return finish(self._dispatcher.health())

    def close(self) -> None:
        """Closes the idle connections, and ends the thread that serves them. A later call opens new ones."""
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BaseAsyncClient(BaseClient):
    """The methods that wait, as coroutines."""

    _waiter = OnEventLoop()

    async def dispatch(self, request: gate.Request, on_output: OnOutput | None = None) -> Result:
        async with self._dispatcher.refusals.waiting():
            prepared = self._prepare(request)
        return await self._dispatcher.dispatch(prepared, exchange_for(on_output))

    async def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        return await self._dispatcher.cancel(org_id, run_id, op_id)

    async def health(self) -> Health:
        return await self._dispatcher.health()

    async def close(self) -> None:
        await self._waiter.call(self._dispatcher.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
