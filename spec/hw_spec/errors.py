"""The error that all bad input becomes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Fault:
    """One thing that is wrong. `field` is a path such as `limits.timeoutMs`, or empty for the whole."""

    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class InputError(ValueError):
    """Input that is refused, with each field at fault and the fix."""

    def __init__(self, *faults: Fault, source: str | None = None) -> None:
        self.faults = faults
        self.source = source
        text = "; ".join(map(str, faults))
        super().__init__(f"{source}: {text}" if source else text)


def refuse(field: str, message: str, source: str | None = None) -> InputError:
    """An InputError with one fault, for the caller to raise. `source` names the file that the input came from."""
    return InputError(Fault(field, message), source=source)
