"""Everything in which one kind of operation may differ from another. No kind can change a wall or the evidence."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, TypeVar

from hw_spec.wire import WireModel
from hw_supervisor.operation.visit import Visit
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import Ending
from hw_supervisor.policy.folder import FolderUse, Found
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.resources.slots import Slot
from hw_supervisor.sandbox.report import FileFacts
from hw_supervisor.sandbox.streams import Capture
from hw_supervisor.store.index import Files
from hw_supervisor.store.outbox import Parcel
from hw_supervisor.store.run_store import RunStore, Selection

Args = TypeVar("Args", bound=WireModel)


class Content(NamedTuple):
    """The bytes that a dispatch says will follow it."""

    size_bytes: int
    sha256: str


@dataclass(frozen=True)
class Remains:
    """What a kind can make its answer from. No process of the sandbox is left."""

    #: From inside the sandbox, and untrusted. `facts` is None if the handler failed, or launched a program.
    facts: FileFacts | None
    exit_code: int | None
    stdout: Capture
    stderr: Capture
    #: The run's files that are in the slot's input.
    shown: Files
    slot: Slot
    store: RunStore
    #: For a kind that uses a lasting folder, and for one that `sends`.
    visit: Visit | None
    parcel: Parcel | None
    #: The argv of each program in `hw_helpers`, and a folder for spool files.
    helpers: dict[str, list[str]]
    spools: Path


class Answer(NamedTuple):
    #: The result's `payload`: None, a plain JSON object, or one that `streamed` has built.
    payload: object = None
    #: Why the operation has failed, although the sandbox may say that it succeeded.
    objection: Ending | None = None


class Kind(ABC, Generic[Args]):
    """One dispatch of this kind, with its arguments. The methods are in the order in which the steps call them."""

    #: The model of `args`.
    model: ClassVar[type[WireModel]]
    #: True for the kind that makes room. It is admitted on a full disk, and on a store whose index is damaged.
    closes_run: ClassVar[bool] = False
    folder_use: ClassVar[FolderUse] = FolderUse.NONE
    #: True if its stdout is content that the caller then fetches from the download route.
    sends: ClassVar[bool] = False
    #: True for a session, which gets a runtime and names its programs later, in its calls.
    takes_calls: ClassVar[bool] = False
    #: Its own advice for what the shell may report: see `ShellReport.ending`.
    wording: ClassVar[Mapping[str, str]] = {}

    def __init__(self, args: Args) -> None:
        self.args = args

    def program(self) -> str | None:
        """The program that it launches, which must be on the allowlist. Without one, its sandbox has no runtime."""
        return None

    def runs_programs(self) -> bool:
        return self.takes_calls or self.program() is not None

    def env(self) -> dict[str, str]:
        """The variables that the dispatch sets, which must be in the runtime's `dispatchEnv`."""
        return {}

    def check(self, terms: Terms) -> None:
        """Raises the denial for arguments that do not fit the terms."""

    def expected_upload(self) -> Content | None:
        """What must arrive on the upload route, to become the sandbox's stdin."""
        return None

    @abstractmethod
    def call(self, terms: Terms) -> ShellCall:
        """What the capability-shell is asked to do."""

    def fit(self, call: ShellCall, found: Found) -> ShellCall:
        """A last look at the lasting folder, before anything runs. Raises the Ending if it will not do."""
        return call

    def selection(self) -> Selection | None:
        """Which of the run's files it is shown. None means all."""
        return None

    def channel_bytes(self, terms: Terms) -> int | None:
        """If stdout carries the handler's answer and not a program's output, the most that is kept of it."""
        return None

    def subject(self) -> str:
        """The program or the file that a failure's message names."""
        return self.program() or "."

    def answer(self, remains: Remains) -> Answer:
        return Answer()

    def commit(self, store: RunStore) -> None:
        """A last effect on the run, made only if everything else has succeeded."""
