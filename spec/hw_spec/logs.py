"""The daemons' logs: one JSON object a line, in ASCII, with no payload and no token."""

import json
import logging
import os
import time
import traceback
from typing import Any

from hw_spec.dispatch import OperationKey


def about(key: OperationKey, **more: object) -> dict[str, Any]:
    """What to pass as `extra` to a logging call, so that its line names this operation."""
    return {"fields": {"orgId": key.org, "runId": key.run, "opId": key.op, **more}}


class _JsonLines(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created)) + f".{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote a request or name a file, so only its kind and its place are logged.
            line["error"] = type(error).__name__
            if isinstance(error, OSError) and error.errno:
                line["error"] += f": {os.strerror(error.errno)}"
            frames = traceback.walk_tb(error.__traceback__)
            line["stack"] = [f"{frame.f_code.co_filename}:{number}" for frame, number in frames]
        return json.dumps(line)


def start_logging(service: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines(service))
    logging.basicConfig(level=logging.INFO, handlers=[handler])
