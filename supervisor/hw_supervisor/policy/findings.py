"""The result of one host check."""

from collections.abc import Iterable
from dataclasses import dataclass

from hw_spec.result import Mode

PRODUCTION: tuple[Mode, ...] = ("production",)
ENFORCING: tuple[Mode, ...] = ("qualification", *PRODUCTION)
EVERY_MODE: tuple[Mode, ...] = ("development", *ENFORCING)


@dataclass(frozen=True)
class Finding:
    #: The blocker's name, should the check fail.
    name: str
    #: The modes that take no operation while it fails.
    modes: tuple[Mode, ...]
    requirement: str
    problem: str | None
    fix: str

    def __str__(self) -> str:
        return f"{self.name}: {self.problem}. Fix: {self.fix}"


def blocking(findings: Iterable[Finding], mode: Mode) -> list[Finding]:
    return [finding for finding in findings if finding.problem and mode in finding.modes]
