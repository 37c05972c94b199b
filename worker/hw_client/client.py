"""The client for a worker, or for a load balancer in front of many: sync and async."""

from hw_client.base_client import BaseAsyncClient, BaseSyncClient
from hw_client.base_client import BaseClient as BaseClient
from hw_client.errors import WorkerError as WorkerError
from hw_client.run import AsyncRun, Run


class Client(BaseSyncClient):
    """The sync client. Threads may share it, and it survives a fork."""

    def run(
        self,
        org_id: str,
        run_id: str | None = None,
        specialist_id: str | None = None,
        *,
        shared: bool = False,
        persistent: bool = False,
    ) -> Run:
        """Returns a run, whose operations share their files. Nothing is sent until its first operation.

        With `persistent`, they share a working folder that lasts.
        """
        return Run(self, org_id, run_id, specialist_id, shared=shared, persistent=persistent)


class AsyncClient(BaseAsyncClient):
    """The client for asyncio. Cancelling a task cancels its operation."""

    def run(
        self,
        org_id: str,
        run_id: str | None = None,
        specialist_id: str | None = None,
        *,
        shared: bool = False,
        persistent: bool = False,
    ) -> AsyncRun:
        """Returns a run, whose operations share their files. Nothing is sent until its first operation.

        With `persistent`, they share a working folder that lasts.
        """
        return AsyncRun(self, org_id, run_id, specialist_id, shared=shared, persistent=persistent)
