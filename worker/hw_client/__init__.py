"""The API's side of the sandbox: the dispatch gate, the client, the ledger, and the `hw-sandbox` command.

Each name is imported when it is first used, so that the command and `hw_client.stack` start quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hw_client.client import AsyncClient as AsyncClient
    from hw_client.client import Client as Client
    from hw_client.errors import CallFailed as CallFailed
    from hw_client.errors import FileUnconfirmed as FileUnconfirmed
    from hw_client.errors import IdsTaken as IdsTaken
    from hw_client.errors import LedgerError as LedgerError
    from hw_client.errors import MayHaveRunTwice as MayHaveRunTwice
    from hw_client.errors import OperationFailed as OperationFailed
    from hw_client.errors import SessionEnded as SessionEnded
    from hw_client.errors import TreeUnconfirmed as TreeUnconfirmed
    from hw_client.errors import WorkerError as WorkerError
    from hw_client.ledger import Ledger as Ledger
    from hw_client.live import UnverifiedOutput as UnverifiedOutput
    from hw_client.run import AsyncRun as AsyncRun
    from hw_client.run import Run as Run
    from hw_client.session import AsyncProcess as AsyncProcess
    from hw_client.session import AsyncSession as AsyncSession
    from hw_client.session import Process as Process
    from hw_client.session import Session as Session
    from hw_spec.calls import CallResult as CallResult
    from hw_spec.dispatch import Dispatch as Dispatch
    from hw_spec.errors import InputError as InputError
    from hw_spec.policy import Policy as Policy
    from hw_spec.result import Result as Result
    from hw_spec.verifier import EvidenceRejected as EvidenceRejected
else:
    _HOMES = {
        "AsyncClient": "hw_client.client",
        "AsyncProcess": "hw_client.session",
        "AsyncRun": "hw_client.run",
        "AsyncSession": "hw_client.session",
        "CallFailed": "hw_client.errors",
        "CallResult": "hw_spec.calls",
        "Client": "hw_client.client",
        "Dispatch": "hw_spec.dispatch",
        "EvidenceRejected": "hw_spec.verifier",
        "FileUnconfirmed": "hw_client.errors",
        "IdsTaken": "hw_client.errors",
        "InputError": "hw_spec.errors",
        "Ledger": "hw_client.ledger",
        "LedgerError": "hw_client.errors",
        "MayHaveRunTwice": "hw_client.errors",
        "OperationFailed": "hw_client.errors",
        "Policy": "hw_spec.policy",
        "Process": "hw_client.session",
        "Result": "hw_spec.result",
        "Run": "hw_client.run",
        "Session": "hw_client.session",
        "SessionEnded": "hw_client.errors",
        "TreeUnconfirmed": "hw_client.errors",
        "UnverifiedOutput": "hw_client.live",
        "WorkerError": "hw_client.errors",
    }
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_HOMES[name]), name)

    def __dir__() -> list[str]:
        return __all__
