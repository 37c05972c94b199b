"""All that a verdict rests on."""

from datetime import UTC, datetime
from typing import Annotated, ClassVar

from pydantic import AwareDatetime, Field

from hw_spec.cosign import AMENDMENT_BLOCKER, CosignStatus
from hw_spec.doctor import DoctorRecord
from hw_spec.hashing import Digest
from hw_spec.probes import BatteryRecord
from hw_spec.service import Health
from hw_spec.wire import ExtendedModel, WireModel

#: Arithmetic on dates overflows near the ends of their range.
_EARLIEST, _LATEST = datetime(1900, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


def needs_amendment(doctor: DoctorRecord) -> bool:
    """Doctor checks the amendment's cosign only for a manifest that needs it."""
    return any(check.name == AMENDMENT_BLOCKER for check in doctor.checks)


class Host(WireModel):
    #: Derived from /etc/machine-id, which is meant to stay private.
    id: Digest
    name: str
    kernel: str
    machine: str
    lab: bool


class Origin(WireModel):
    """Where and when a record was made."""

    #: Covers every file of the installed distribution.
    build: Digest
    manifest_hash: Digest
    overlay_hash: Digest | None
    host: Host
    at: Annotated[AwareDatetime, Field(strict=False, gt=_EARLIEST, lt=_LATEST)]


class Wheel(WireModel):
    """A wheel whose files were compared with the installed ones."""

    name: str
    hash: Digest


class Running(WireModel):
    """What the supervisor that runs now says of itself, which may not be what is on the disk."""

    health: Health
    supervisor_build_id: Digest
    operation_manifest_hash: Digest
    #: Why it may be another host's. Null if this host's own key signed its answer.
    foreign: str | None


class Fixture(WireModel):
    """One of the verifier's cases. No violation means that its result is accepted."""

    name: str
    expected: list[str]
    observed: list[str]


class Trial(WireModel):
    origin: Origin
    #: Why there is no record.
    error: str | None = None


class BatteryTrial(Trial):
    record: BatteryRecord | None = None


class FixturesTrial(Trial):
    record: list[Fixture] | None = None


class Trials(ExtendedModel):
    """The slow checks, which need the battery's overlay. A later report may reuse their records."""

    added_fields: ClassVar[tuple[str, ...]] = ("runtimes",)

    battery: BatteryTrial
    control: BatteryTrial
    fixtures: FixturesTrial
    #: The battery's short list inside each runtime of the manifest, by the runtime's name.
    runtimes: dict[str, BatteryTrial] = Field(default_factory=dict)


class RequiredProbe(WireModel):
    """One of a team's own probes."""

    threat: str
    #: Of its program and its contract.
    hash: Digest


class Evidence(ExtendedModel):
    """Everything but `trials` is observed anew for each report."""

    added_fields: ClassVar[tuple[str, ...]] = ("amendment", "team_probes")

    origin: Origin
    #: A string says why there is none.
    wheel: Wheel | str
    doctor: DoctorRecord
    running: Running | str
    cosign: CosignStatus
    #: The cosign of the amendment to ADR-022. Null if the manifest does not need it.
    amendment: CosignStatus | None = None
    #: By id, the team's own probes that this host had when the report was made.
    team_probes: dict[str, RequiredProbe] | None = None
    trials: Trials
    signed_with_one_off_key: bool
