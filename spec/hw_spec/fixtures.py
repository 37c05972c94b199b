"""Judges a folder of evidence fixtures with the installed verifier."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from hw_spec.chain import session_violations
from hw_spec.errors import refuse
from hw_spec.policy import Policy
from hw_spec.verifier import violations
from hw_spec.wire import Version1, WireModel, load_json, read_file


class Expectation(WireModel):
    """A case's `expected.json`. Each violation is a code and a field, with a space between them."""

    fixture_version: Version1
    about: str
    verdict: Literal["accepted", "rejected"]
    violations: list[str]

    @model_validator(mode="after")
    def _verdict_fits(self) -> Self:
        if (self.verdict == "rejected") != bool(self.violations):
            raise refuse("violations", "a rejected case lists at least one, and an accepted case none")
        return self


@dataclass(frozen=True)
class Judgement:
    name: str
    #: Sorted, and empty for a result that is accepted.
    expected: tuple[str, ...]
    observed: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return self.expected == self.observed


def judge(case: Path) -> Judgement:
    dispatch, result = (load_json(read_file(f), str(f)) for f in (case / "dispatch.json", case / "result.json"))
    expected = Expectation.from_json(read_file(case / "expected.json"), str(case / "expected.json"))
    policy, calls = Policy.load(case / "policy.json"), case / "calls.json"
    if calls.exists():
        found = session_violations(result, dispatch, load_json(read_file(calls), str(calls)), policy)
    else:
        found = violations(result, dispatch, policy)
    observed = {f"{violation.code} {violation.field}".strip() for violation in found}
    return Judgement(case.name, tuple(sorted(expected.violations)), tuple(sorted(observed)))


def judge_all(folder: Path) -> list[Judgement]:
    """One judgement for each folder inside. Raises InputError if there is none, or if one cannot be read."""
    cases = sorted(path for path in folder.glob("*") if path.is_dir())
    if not cases:
        raise refuse("", "holds no evidence fixtures; name the folder that has a folder for each case", str(folder))
    return [judge(case) for case in cases]
