"""The records that the battery writes."""

from typing import Literal

from hw_spec.wire import Version1, WireModel

Outcome = Literal["contained", "escaped", "broken", "skipped"]
Target = Literal["supervisor", "wide-open"]


class ProbeRecord(WireModel):
    id: str
    threat: str
    wall: str
    outcome: Outcome
    expected: str
    observed: str


class BatteryRecord(WireModel):
    battery_version: Version1
    target: Target
    probes: list[ProbeRecord]

    @property
    def failed(self) -> bool:
        return any(probe.outcome in ("escaped", "broken") for probe in self.probes)
