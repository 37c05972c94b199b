"""Compares what was sent, and what its callers were told, with the ledger and with the witness. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hw_client.ledger import Row
from hw_probes.soak.truth import Outcome


def discrepancies(
    sent: Mapping[str, Outcome | None], rows: Iterable[Row], starts: Mapping[str, int], trusted_keys: Sequence[str]
) -> Iterator[str]:
    """`sent` has each opId, with the outcome that its caller saw."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts[row.op_id] += 1
        seen, ending = sent.get(row.op_id), row.reason or "ok"
        if row.receipt is None or row.violations:
            yield f"ledger: {row.key} is {row.outcome}, with no verified result or with a rejected one"
        elif faults := row.faults(trusted_keys):
            yield f"ledger: {row.key}: {'; '.join(faults)}"
        elif seen and seen.ending != ending:
            yield f"ledger: {row.key} is {ending}, but its caller saw {seen.ending}"
        elif seen and seen.is_final and seen.signature not in (None, row.receipt["signatures"][0]["sig"]):
            yield f"ledger: {row.key} has another receipt than its caller saw"
    for op_id in sorted(sent.keys() | counts.keys()):
        if counts[op_id] != (op_id in sent):
            yield f"ledger: {op_id} has {counts[op_id]} rows"
        if (times := starts.get(op_id, 0)) > 1:
            yield f"starts: {op_id} started {times} times"
