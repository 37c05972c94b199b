"""The client for a worker, or for a load balancer in front of many: sync and async."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self, Unpack

from hw_client import gate, settings
from hw_client.core import Core
from hw_client.errors import WorkerError as WorkerError
from hw_client.exchanges import Exchange, Live, OnOutput
from hw_client.run import AsyncRun, Run
from hw_client.settings import Location, Options
from hw_client.waiting import Blocking, OnEventLoop, Waiter, finish
from hw_spec.dispatch import Dispatch
from hw_spec.errors import refuse
from hw_spec.policy import Policy
from hw_spec.result import Result
from hw_spec.service import Health

if TYPE_CHECKING:
    from hw_client.ledger import Ledger


class BaseClient:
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
        self._core = Core(self.url, self.token, policy, options, self._waiter)

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], **options: Unpack[Options]) -> Self | None:
        """None if SANDBOX_WORKER_URL is not set."""
        if not (url := environment.get("SANDBOX_WORKER_URL")):
            return None
        if "ledger" not in options:
            options["ledger"] = settings.default_ledger(environment)
        options = settings.from_environment(environment) | options
        return cls(url, environment.get("SANDBOX_WORKER_TOKEN"), settings.policy_file(environment), **options)

    @classmethod
    def for_development(cls, url: str, token: str, **options: Unpack[Options]) -> Self:
        """For a worker of your own. It believes the mode and the key that the worker names, so that worker could
        forge any result. Unless asked to, it keeps no ledger and does not retry.
        """
        plain: Options = {"ledger": None, "retry_seconds": 0}
        client = cls(url, token, **(plain | options))
        client._core.is_credulous = True
        return client

    @property
    def policy(self) -> Policy:
        return self._core.policy

    @property
    def ledger(self) -> "Ledger | None":
        return self._core.ledger()

    def prepare(self, request: gate.Request) -> Dispatch:
        """The dispatch exactly as it will be sent. Whoever stores it can send it again after a crash."""
        return gate.check(request, self._core.manifest)


class Client(BaseClient):
    """Threads may share it, and it survives a fork."""

    _waiter = Blocking()

    def run(
        self, org_id: str, run_id: str | None = None, specialist_id: str | None = None, *, shared: bool = False
    ) -> Run:
        return Run(self, org_id, run_id, specialist_id, shared=shared)

    def dispatch(self, request: gate.Request, on_output: OnOutput | None = None) -> Result:
        """Runs one operation, and returns its verified result whatever its status."""
        return finish(self._core.dispatch(self.prepare(request), Live(on_output) if on_output else Exchange()))

    def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        """Returns once the sandbox is gone. False if that operation was not running; it then never will."""
        return finish(self._core.cancel(org_id, run_id, op_id))

    def health(self) -> Health:
        return finish(self._core.health())

    def close(self) -> None:
        """Closes the idle connections. A later call opens new ones."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient):
    """Client, for asyncio. Cancelling a task cancels its operation."""

    _waiter = OnEventLoop()

    def run(
        self, org_id: str, run_id: str | None = None, specialist_id: str | None = None, *, shared: bool = False
    ) -> AsyncRun:
        return AsyncRun(self, org_id, run_id, specialist_id, shared=shared)

    async def dispatch(self, request: gate.Request, on_output: OnOutput | None = None) -> Result:
        return await self._core.dispatch(self.prepare(request), Live(on_output) if on_output else Exchange())

    async def cancel(self, org_id: str, run_id: str, op_id: str) -> bool:
        return await self._core.cancel(org_id, run_id, op_id)

    async def health(self) -> Health:
        return await self._core.health()

    async def close(self) -> None:
        await self._waiter.call(self._core.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
