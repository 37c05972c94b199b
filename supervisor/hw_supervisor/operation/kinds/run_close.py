"""Deletes the run's files and kept results. It looks at none of them, so a damaged run closes like any other."""

from hw_spec.dispatch import RunClose
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.run_store import RunStore, Selection


class RunCloseKind(Kind[RunClose]):
    model = RunClose
    closes_run = True

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_list", {})

    def selection(self) -> Selection:
        return lambda _: []

    def answer(self, remains: Remains) -> Answer:
        index = remains.store.index
        count = None if remains.store.is_stand_in or index.has_folder else index.file_count
        return Answer(remains.facts and {"fileCount": count})

    def commit(self, store: RunStore) -> None:
        store.close_for_good()
