"""Turns whatever went wrong in a step into an ending, so that cleanup and a result always follow."""

import logging
from collections.abc import Callable

from hw_spec import logs
from hw_spec.dispatch import OperationKey
from hw_spec.reasons import Reason
from hw_supervisor import linux
from hw_supervisor.policy.endings import Ending, disk_full

log = logging.getLogger(__name__)


def as_ending(error: Exception, key: OperationKey | None) -> Ending:
    try:
        return _explain(error, key)
    finally:
        error.__traceback__ = None  # its frames would keep the whole operation, with its spool files, in memory


def _explain(error: Exception, key: OperationKey | None) -> Ending:
    if isinstance(error, Ending):
        return Ending(error.reason, error.message)
    if linux.is_out_of_space(error):
        return disk_full()
    log.error("the operation failed", exc_info=error, extra=logs.about(key) if key else None)
    cause = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
    return Ending(Reason.INTERNAL_ERROR, f"The supervisor failed ({cause}); its log has the details. Use a new opId.")


def ending_of(action: Callable[[], object], key: OperationKey) -> Ending | None:
    """Runs `action`, and returns the ending that it raised, if any."""
    try:
        action()
    except Exception as error:
        return as_ending(error, key)
    return None
