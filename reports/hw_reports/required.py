"""What GO requires, from required.toml."""

from functools import cache
from pathlib import Path

from hw_spec.wire import WireModel


class Required(WireModel):
    primitives: list[str]
    workloads: list[str]
    tool_workloads: list[str]
    x86_probes: list[str]
    runtime_probes: list[str]
    runtime_searches: list[str]
    threats: dict[str, list[str]]

    def probes(self, machine: str) -> dict[str, str]:
        """Each probe that such a machine must run, with its threat."""
        spared = () if machine == "x86_64" else self.x86_probes
        return {name: threat for threat, names in self.threats.items() for name in names if name not in spared}


@cache
def required() -> Required:
    """What this release requires of every report, whichever release made it."""
    return Required.from_toml(Path(__file__).with_name("required.toml").read_bytes())
