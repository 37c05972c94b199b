"""Remembers the tree that a run's own results last showed, and keeps the run's operations in line.

Each dispatch names that tree, and the supervisor runs it on no other. So a worker that changes the folder with a
dispatch of its own is noticed at the next operation.
"""

from hw_client.errors import TreeUnconfirmed
from hw_client.waiting import Turns
from hw_spec.dispatch import Dispatch
from hw_spec.reasons import OUTCOME_LOST, Reason
from hw_spec.result import Result
from hw_spec.text import quoted

_CHANGE_NOTHING = frozenset({"artifact_read", "artifact_download", "artifact_list", "folder_export", "run_close"})


class TreeTracker:
    def __init__(self, tree_hash: str | None, is_shared: bool) -> None:
        #: None until a result has shown it, for a run that may have been there before.
        self.hash = tree_hash
        self._is_shared = is_shared
        #: The dispatches that may have changed the folder, and whose results have not come.
        self._unconfirmed: dict[tuple[str, str | None], Dispatch] = {}
        #: Those whose changes have been seen. The tree may have come back to where one of them began.
        self._applied: set[tuple[str, str | None]] = set()
        #: A dispatch names the tree that the one before it has left, so threads and tasks go one at a time.
        self.turns = Turns()

    def expected(self, open_session: str | None = None) -> str | None:
        """The `expectTreeHash` of a new dispatch. Raises TreeUnconfirmed if it is not known.

        `open_session` is the opId of a session that holds the folder, for which the supervisor will deny the dispatch.
        """
        for dispatch in [each for each in list(self._unconfirmed.values()) if each.op_id != open_session]:
            error = TreeUnconfirmed(
                f"No result says what {quoted(dispatch.op_id)} left in this run's folder, so nothing was sent. Fetch "
                "that result with run.send(error.dispatch), or take the folder as it is with run.accept_tree()."
            )
            error.dispatch = dispatch
            raise error
        return None if self._is_shared else self.hash

    def record_sending(self, dispatch: Dispatch) -> bool:
        """Returns whether it had been sent before, with no result."""
        was_unconfirmed = _key(dispatch) in self._unconfirmed
        if not self._is_shared and dispatch.op not in _CHANGE_NOTHING:
            self._unconfirmed[_key(dispatch)] = dispatch
        return was_unconfirmed

    def record_not_run(self, dispatch: Dispatch) -> None:
        self._unconfirmed.pop(_key(dispatch), None)

    def record_result(self, dispatch: Dispatch, result: Result) -> None:
        """An old result that is fetched again, and a denial's view of another tree, move nothing."""
        before, after = result.tree_hash_before, result.tree_hash_after
        if result.reason in OUTCOME_LOST or (before and not after):
            return
        self._unconfirmed.pop(_key(dispatch), None)
        if result.reason == Reason.TREE_CHANGED or _key(dispatch) in self._applied:
            return
        if after and (self._is_shared or self.hash in (None, before)):
            self.hash = after
        if after != before:
            self._applied.add(_key(dispatch))

    def accept(self, tree_hash: str) -> None:
        self.hash = tree_hash
        self._unconfirmed.clear()


def _key(dispatch: Dispatch) -> tuple[str, str | None]:
    return dispatch.op_id, dispatch.nonce
