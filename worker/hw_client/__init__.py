"""The API's side of the sandbox: the dispatch gate, the client, the ledger, and the `hw-sandbox` command.

Each name is imported when it is first used, so that the command and `hw_client.stack` start quickly.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hw_client.client import AsyncClient as AsyncClient
    from hw_client.client import Client as Client
    from hw_client.errors import FileUnconfirmed as FileUnconfirmed
    from hw_client.errors import IdsTaken as IdsTaken
    from hw_client.errors import LedgerError as LedgerError
    from hw_client.errors import OperationFailed as OperationFailed
    from hw_client.errors import TreeUnconfirmed as TreeUnconfirmed
    from hw_client.errors import WorkerError as WorkerError
    from hw_client.ledger import Ledger as Ledger
    from hw_client.live import UnverifiedOutput as UnverifiedOutput
    from hw_client.run import AsyncRun as AsyncRun
    from hw_client.run import Run as Run
    from hw_spec.dispatch import Dispatch as Dispatch
    from hw_spec.errors import InputError as InputError
    from hw_spec.policy import Policy as Policy
    from hw_spec.result import Result as Result
    from hw_spec.verifier import EvidenceRejected as EvidenceRejected
else:
    _HOMES = {
        "AsyncClient": "hw_client.client",
        "AsyncRun": "hw_client.run",
        "Client": "hw_client.client",
        "Dispatch": "hw_spec.dispatch",
        "EvidenceRejected": "hw_spec.verifier",
        "FileUnconfirmed": "hw_client.errors",
        "IdsTaken": "hw_client.errors",
        "InputError": "hw_spec.errors",
        "Ledger": "hw_client.ledger",
        "LedgerError": "hw_client.errors",
        "OperationFailed": "hw_client.errors",
        "Policy": "hw_spec.policy",
        "Result": "hw_spec.result",
        "Run": "hw_client.run",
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
