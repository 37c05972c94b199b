"""ADR-022 and its amendment as documents: their digests, and who must sign them. Nothing here starts a process."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self

from hw_spec.errors import refuse
from hw_spec.hashing import digest

#: In a checkout these are links to docs/decisions, and in the wheel copies.
SHIPPED = Path(__file__).with_name("adr-022.md")
SHIPPED_AMENDMENT = Path(__file__).with_name("adr-022a.md")
#: A name is a principal in allowed_signers, where commas, quotes, `*`, `?` and `!` have meanings.
SIGNER = r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}"
MOST_SIGNERS = 16


@dataclass(frozen=True)
class Adr:
    hash: str
    signers: tuple[str, ...]

    @classmethod
    def parse(cls, data: bytes, source: str) -> Self:
        lines = re.findall(r"^Signers:(.*)$", data.decode("utf-8-sig", "replace"), re.MULTILINE)
        names = tuple(name.strip() for name in lines[0].split(",")) if len(lines) == 1 else ()
        if not 0 < len(names) == len(set(names)) <= MOST_SIGNERS or not all(re.fullmatch(SIGNER, n) for n in names):
            raise refuse(
                "", f'needs one line like "Signers: a, b, c", with up to {MOST_SIGNERS} distinct names', source
            )
        return cls(digest(data), names)


@cache
def shipped_adr_hash() -> str:
    return digest(SHIPPED.read_bytes())


@cache
def shipped_amendment_hash() -> str:
    return digest(SHIPPED_AMENDMENT.read_bytes())


def why_not_shipped(adr_hash: str | None, amendment_hash: str | None) -> str | None:
    """Which of the two documents is not the one in this release. None stands for one that is unread, or not needed."""
    documents = {"ADR": (adr_hash, shipped_adr_hash()), "amendment": (amendment_hash, shipped_amendment_hash())}
    causes = [
        f"the {title} is {seen}, and this release ships {shipped}"
        for title, (seen, shipped) in documents.items()
        if seen not in (None, shipped)
    ]
    return "; ".join(causes) or None
