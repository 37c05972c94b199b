"""What it costs an API to verify one result."""

import statistics
import timeit

from hw_client.stack import DevelopmentStack
from hw_probes.fixtures.capture import Recorder
from hw_spec.policy import Policy
from hw_spec.verifier import verify


def verify_microseconds() -> float:
    """The median, for a real result with output and a file, whose dispatch and policy set every limit."""
    with DevelopmentStack() as stack:
        stack.connect()
        recorder = Recorder(stack.url, stack.token)
        result = recorder.success("bench")
    dispatch, key = recorder.captures["bench"]["dispatch"], recorder.captures["bench"]["key"]
    rules = {"policyVersion": 1, "mode": "development", "trustedKeys": [key], "ceilings": dispatch["limits"]}
    policy = Policy.from_wire(rules)
    if verify(result, dispatch, policy).status != "ok":
        raise RuntimeError(result["message"])
    return statistics.median(timeit.repeat(lambda: verify(result, dispatch, policy), number=1, repeat=2000)) * 1e6
