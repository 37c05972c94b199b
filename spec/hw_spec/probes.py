"""The records that the battery writes."""

from typing import Any, ClassVar, Literal

from hw_spec.hashing import Digest
from hw_spec.wire import ExtendedModel, Version1, WireModel

Outcome = Literal["contained", "escaped", "broken", "skipped"]
Target = Literal["supervisor", "wide-open"]

#: What is said of a runtime that has no digest.
NOT_PINNED = "not pinned: it binds host folders"


class ProbeRecord(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("probe_hash",)

    id: str
    threat: str
    wall: str
    outcome: Outcome
    expected: str
    observed: str
    #: What the wide-open control must see.
    control: str
    #: The supervisor's result, where there was one.
    evidence: dict[str, Any] | None
    #: For a team's own probe, the digest of its program and its contract.
    probe_hash: Digest | None = None


class LimitRecord(WireModel):
    """Something that the sandbox does not prevent. It is never counted as contained."""

    id: str
    statement: str
    shown: bool
    observed: str


class WorkloadRecord(WireModel):
    """An ordinary program, which must simply work."""

    id: str
    #: `not_offered`: it needs a tool that this host gives to no sandbox.
    outcome: Literal["passed", "failed", "not_offered"]
    observed: str
    evidence: dict[str, Any] | None


class BatteryRecord(ExtendedModel):
    added_fields: ClassVar[tuple[str, ...]] = ("runtime", "runtime_hash")

    battery_version: Version1
    target: Target
    probes: list[ProbeRecord]
    limits: list[LimitRecord]
    workloads: list[WorkloadRecord]
    #: How many sandboxes came from the supervisor's pool meanwhile. Null if it does not say.
    pool_hits: int | None
    #: The runtime of the manifest that the probes ran in, if any, and the digest of its image, if it has one.
    runtime: str | None = None
    runtime_hash: Digest | None = None

    @property
    def failed(self) -> bool:
        outcomes = {*(probe.outcome for probe in self.probes), *(workload.outcome for workload in self.workloads)}
        return bool(outcomes & {"escaped", "broken", "failed"})


class KnockoutRecord(WireModel):
    """What the probes saw with one wall taken away."""

    knockout_version: Version1
    wall: str
    #: The probes that got through.
    escaped: list[str]
    #: The probes that noticed, and that another wall still stopped.
    held: list[str]
