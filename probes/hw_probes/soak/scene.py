"""What each of the soak's scripted faults works with."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from hw_client import Client, OperationFailed
from hw_client.stack import DevelopmentStack, StackError
from hw_probes.soak.checked_run import CheckedRun
from hw_probes.soak.credentials import Site
from hw_probes.soak.tally import Tally
from hw_probes.soak.truth import ending_of


@dataclass(frozen=True)
class Scene:
    stack: DevelopmentStack
    client: Client
    tally: Tally
    #: The wire versions to speak. Each script goes through all of them.
    versions: Sequence[int]
    #: Only root can use the proxy, and so a credential.
    site: Site | None = None

    def new_run(self, org_id: str, version: int) -> CheckedRun:
        return CheckedRun(self.client, self.tally, org_id, [version])

    @contextlib.contextmanager
    def noting(self, kind: str, what: str) -> Iterator[None]:
        """Turns an error in the block into a finding of that kind, so that the soak goes on while it has a stack."""
        try:
            yield
        except OperationFailed as failure:
            result = failure.result
            self.tally.report(result.key, [f"{kind}: {what}: it ended {ending_of(result)}: {result.message}"])
        except StackError:
            raise
        except Exception as error:
            self.tally.findings.append(f"{kind}: {what}: {error!r}")

    @contextlib.contextmanager
    def open_run(self, org_id: str, version: int, what: str) -> Iterator[CheckedRun]:
        """A run that is closed after the block. An error in the block, or in closing, becomes a finding."""
        run = self.new_run(org_id, version)
        with self.noting("endings", what):
            yield run
        with self.noting("closing", what):
            run.close()

    def in_each_version(self, script: Callable[[int], None]) -> None:
        """Runs the script once for each wire version, all at the same time."""
        with ThreadPoolExecutor(len(self.versions)) as pool:
            list(pool.map(script, self.versions))
