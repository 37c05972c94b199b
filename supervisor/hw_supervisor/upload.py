"""Receives an upload whole before anything runs, so that one which breaks off can simply be sent again."""

import hashlib
import os
from pathlib import Path

from hw_spec.dispatch import ArtifactUpload
from hw_spec.service import UPLOAD_ROUTE
from hw_supervisor.admit import Policy
from hw_supervisor.endings import Refusal
from hw_supervisor.record import Record
from hw_supervisor.store.budget import Budget, spent
from hw_supervisor.streams import Spooled


def check_route(record: Record, policy: Policy) -> None:
    if isinstance(policy.args, ArtifactUpload) != bool(record.sender):
        raise Refusal(400, f"op: an upload goes to {UPLOAD_ROUTE} with its content, and no other operation does.")


def receive(record: Record, args: ArtifactUpload, folder: Path, budget: Budget) -> None:
    """Call `discard` afterwards, whatever happens."""
    assert record.sender
    org, control = record.dispatch.org_id, record.control
    if args.size_bytes > budget.room(org):
        raise spent()
    fd, total = os.open(folder, os.O_TMPFILE | os.O_RDWR, 0o600), hashlib.sha256()
    record.upload = Spooled(fd, 0)
    control.wake_with(record.sender.stop_reading)
    try:
        record.obey()
        with open(fd, "wb", closefd=False) as file:
            for chunk in record.sender.content(args.size_bytes):
                record.obey()
                budget.take(org, len(chunk))  # as it comes: a promise to send costs others nothing
                record.upload = Spooled(fd, record.upload.size + len(chunk))
                total.update(chunk)
                file.write(chunk)
    except Refusal:
        record.obey()
        raise
    finally:
        control.wake_with(None)
    if f"sha256:{total.hexdigest()}" != args.sha256:
        raise Refusal(400, "args.sha256: the content has another hash, so nothing was written. Hash what you send.")


def discard(record: Record, budget: Budget) -> None:
    if spooled := record.upload:
        record.upload = None
        os.close(spooled.fd)
        budget.add(record.dispatch.org_id, -spooled.size)
