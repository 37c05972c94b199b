"""Lists one page of the run's files. Their hashes were taken when they were stored."""

import itertools

from hw_spec.dispatch import ArtifactList
from hw_supervisor.operation import streamed
from hw_supervisor.operation.kinds.base import Answer, Kind, Remains
from hw_supervisor.policy.admission import Terms
from hw_supervisor.policy.endings import sandbox_died
from hw_supervisor.policy.shell_call import ShellCall
from hw_supervisor.store.index import Index
from hw_supervisor.store.run_store import Selection


class ArtifactListKind(Kind[ArtifactList]):
    model = ArtifactList

    def call(self, terms: Terms) -> ShellCall:
        return ShellCall("artifact_list", {})

    def selection(self) -> Selection:
        def page_and_one_more(index: Index) -> list[str]:
            paths = index.starting_with(self.args.prefix, self.args.after or "")
            return list(itertools.islice((path for path in paths if index.files[path].blob), self.args.limit + 1))

        return page_and_one_more

    def answer(self, remains: Remains) -> Answer:
        if remains.facts is None or remains.facts.count != len(remains.shown):
            return Answer(objection=sandbox_died())
        page = dict(itertools.islice(remains.shown.items(), self.args.limit))
        return Answer(streamed.mapping({"files": streamed.file_list(page), "more": len(page) < len(remains.shown)}))
