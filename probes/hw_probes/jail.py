"""What every target without a supervisor shares: the control, and the peers."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import hw_adversaries
from hw_probes.contract import Contract
from hw_probes.decoys import SECRET, SECRET_VARIABLE, Decoys
from hw_probes.netns import OUTSIDE

NOBODY = 65534
#: What a caller's environment might hold.
ENVIRONMENT = {SECRET_VARIABLE: SECRET}


def unprivileged() -> dict[str, Any]:
    """Options for `subprocess`, so that an adversary never runs as root."""
    return {"user": NOBODY, "group": NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}


@dataclass(frozen=True)
class Stage:
    """The adversary, and a folder for its output, beside the decoys."""

    programs: Path
    output: Path
    argv: list[str]
    earlier: list[str] | None
    #: The same two for the contract's neighbour.
    neighbour: list[str] | None
    neighbour_earlier: list[str] | None

    @classmethod
    def set(cls, contract: Contract, decoys: Decoys) -> Self:
        programs, output = decoys.folder / "bin", decoys.folder / "output"
        for folder in (programs, output):
            folder.mkdir()
            folder.chmod(0o777)
        for name in ("adversary", "twin"):
            shutil.copy(hw_adversaries.PROGRAM, programs / name)
        # With no supervisor, a neighbour and its proxy are listeners like any other.
        names = {"twin": programs / "twin", "neighbour": OUTSIDE, "neighbour_proxy": OUTSIDE, **decoys.names}

        def argv(attempt: str) -> list[str]:
            return [str(programs / contract.program), *attempt.format(proxy_port=names["port"], **names).split()]

        neighbour = contract.neighbour
        return cls(
            programs,
            output,
            argv(contract.attempt),
            argv(contract.earlier) if contract.earlier else None,
            argv(neighbour.attempt) if neighbour else None,
            argv(neighbour.earlier) if neighbour and neighbour.earlier else None,
        )
