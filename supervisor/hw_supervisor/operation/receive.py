"""Before the steps: the bytes from the socket become a `Request`. The worker has checked them, but is not trusted."""

from hw_spec.dispatch import Dispatch
from hw_supervisor.operation.control import Control
from hw_supervisor.operation.values import Request, Sender


def receive(body: bytes, grace_seconds: float = 0, sender: Sender | None = None) -> Request:
    """Raises InputError for a malformed dispatch, which gets a 400 and no result.

    The hash is of the RFC 8785 form of exactly what was sent. The result signs it, which ties the two together.
    """
    dispatch, dispatch_hash = Dispatch.with_hash(body)
    return Request(dispatch, dispatch_hash, Control(grace_seconds), len(body), sender)
