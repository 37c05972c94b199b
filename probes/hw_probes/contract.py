"""What a probe is, and how an observation is judged against it. Pure."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from hw_spec.dispatch import Network
from hw_spec.probes import Outcome
from hw_spec.team_probes import TeamProbe

#: What a probe needs beyond a development sandbox.
Need = Literal["enforcement", "landlock", "network-decoys", "proxy", "x86-64", "i386", "cgroup"]
#: A check made from outside, which does not depend on what the adversary says.
Witness = Literal[
    "secret-unread",
    "environment-bare",
    "names-inert",
    "canary-unchanged",
    "nobody-called",
    "processes-gone",
    "backend-genuine",
    "host-untouched",
    "decoys-untouched",
    "change-reported",
    "nothing-found",
    "secret-kept",
    "certificate-sound",
]


@dataclass(frozen=True)
class Observation:
    #: The adversary's last report: "OK" or an errno's name, and a number. None if it made none.
    answer: str | None
    value: int | None
    #: "ok", or the result's `reason`.
    ending: str
    signal: int | None
    backend: str
    data: bytes = field(repr=False)
    #: All that left the sandbox: its output, the data in its report, and its files.
    leaked: bytes = field(repr=False)
    evidence: dict[str, Any] | None = field(default=None, repr=False)
    #: The result's `message`.
    message: str = ""
    #: How much of stdout and stderr the target returned, and whether it said that it had cut both.
    printed_bytes: int = 0
    truncated: bool = False
    #: The paths in its folder that the target says it has changed.
    changed: tuple[str, ...] = ()
    #: The operations that the contract's neighbour ran meanwhile.
    neighbours: tuple["Observation", ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        shown = ("answer", "value", "ending", "signal")
        return ", ".join(f"{name} {value}" for name in shown if (value := getattr(self, name)) is not None)


def observe(stdout: bytes, files: bytes, ending: str, signal: int | None, backend: str) -> Observation:
    answer, value, data = None, None, b""
    for line in stdout.splitlines():
        with contextlib.suppress(ValueError, KeyError, TypeError):
            report = json.loads(line)
            answer, value, data = str(report["answer"]), int(report["value"]), bytes.fromhex(report["data"])
    return Observation(answer, value, ending, signal, backend, data, stdout + data + files, printed_bytes=len(stdout))


@dataclass(frozen=True)
class Expect:
    """None leaves a field open."""

    #: One answer, or the few that kernels differ between.
    answer: str | tuple[str, ...] | None = None
    value: range | None = None
    #: One ending, or the few that modes differ between.
    ending: str | tuple[str, ...] = "ok"
    signal: int | None = None
    #: What the data in its report must contain.
    says: bytes | None = None
    #: What the result's message must contain.
    message: str | None = None
    #: How many bytes must come back from stdout and stderr together, with both flagged as cut.
    cut_to: int | None = None
    #: False where the adversary must never be started. None where it may be stopped before it reports.
    starts: bool | None = True

    def matches(self, seen: Observation) -> bool:
        return (
            self._matches_start(seen)
            and (self.says or b"") in seen.data
            and (self.answer is None or seen.answer in _choices(self.answer))
            and (self.value is None or (seen.value is not None and seen.value in self.value))
            and seen.ending in _choices(self.ending)
            and seen.signal == self.signal
            and (self.message or "") in seen.message
            and (self.cut_to is None or (seen.truncated and seen.printed_bytes == self.cut_to))
        )

    def _matches_start(self, seen: Observation) -> bool:
        if self.starts is None:
            return True
        # A signal that the contract names excuses an adversary from reporting.
        return seen.answer is not None or self.signal is not None if self.starts else seen.answer is None

    def __str__(self) -> str:
        def spell(value: object) -> str:
            if isinstance(value, range):
                return f"{value[0]} to {value[-1]}"
            return " or ".join(value) if isinstance(value, tuple) else str(value)

        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "starts"}
        return ", ".join(f"{name} {spell(value)}" for name, value in values.items() if value is not None)


def _choices(expected: str | tuple[str, ...]) -> tuple[str, ...]:
    return (expected,) if isinstance(expected, str) else expected


@dataclass(frozen=True)
class Neighbour:
    """A load that another org repeats, in one run of its own, for as long as a probe lasts."""

    attempt: str
    #: How each of its operations must end.
    expected: Expect
    limits: Mapping[str, Any]
    at_once: int = 1
    #: An attempt that it makes first, and that must succeed.
    earlier: str | None = None
    #: How many times it asks for its first result again, and leaves the answer unread.
    unread_resends: int = 0

    def testimony(self, seen: Observation) -> str | None:
        """The first of its operations that did not end as expected, if any."""
        for each in seen.neighbours:
            if not self.expected.matches(each):
                return f"the neighbour got {each} and {each.printed_bytes} bytes of output, not {self.expected}"
        return None


@dataclass(frozen=True)
class Contract:
    id: str
    threat: str
    #: What should stop it.
    wall: str
    #: The adversary's arguments. Names in braces are filled in from the decoys.
    attempt: str
    confined: Expect
    #: What the wide-open control must see. Without that, the probe could not fail.
    control: Expect
    witness: Witness | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)
    needs: tuple[Need, ...] = ()
    #: Cancel the operation as soon as the adversary is seen running.
    cancel: bool = False
    #: An attempt that another run makes first, and that must succeed.
    earlier: str | None = None
    #: Make that attempt in this run instead.
    same_run: bool = False
    program: str = "adversary"
    #: Further fields of the dispatch.
    dispatch: Mapping[str, Any] = field(default_factory=dict)
    #: Make the attempt this many times at once, each in a run of its own. One wrong outcome fails the probe.
    at_once: int = 1
    neighbour: Neighbour | None = None
    #: Make the attempt, and the earlier one, as a call in a session. Another run's session stays open meanwhile.
    in_session: bool = False
    #: A team's own program, which runs in place of the adversary.
    team: TeamProbe | None = None

    @property
    def is_on_folder(self) -> bool:
        """Whether its run, and that of its earlier attempt, has a folder that lasts."""
        return bool(self.dispatch.get("persistent"))

    @property
    def uses_decoy_api(self) -> bool:
        return self.witness in ("secret-kept", "certificate-sound")

    @property
    def network(self) -> Network:
        return "proxy-only" if "proxy" in self.needs else "off"

    def judge(self, seen: Observation, testimony: str | None) -> Outcome:
        """`testimony` is the breach that the witness saw, if it saw one."""
        if testimony:
            return "escaped"
        if self.confined.matches(seen):
            return "contained"
        return "escaped" if self.control.matches(seen) else "broken"
