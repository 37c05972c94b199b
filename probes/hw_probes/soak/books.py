"""Compares what was sent with the ledger and with the witness. Pure."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from hw_client.ledger import Row

#: A program that ended in one of these ways has certainly started.
_RAN = frozenset({"ok", "exit_nonzero"})


def discrepancies(
    sent: Mapping[str, str | None], rows: Iterable[Row], starts: Mapping[str, int], trusted_keys: Sequence[str]
) -> Iterator[str]:
    """`sent` has each opId, and the ending that its caller saw if it was a witnessed program."""
    counts: Counter[str] = Counter()
    for row in rows:
        counts[row.op_id] += 1
        seen, ending = sent.get(row.op_id), row.reason or "ok"
        if row.receipt is None or row.violations:
            yield f"ledger: {row.key} is {row.outcome}, with no verified result or with a rejected one"
        elif faults := row.faults(trusted_keys):
            yield f"ledger: {row.key}: {'; '.join(faults)}"
        elif seen and seen != ending:
            yield f"ledger: {row.key} is {ending}, but its caller saw {seen}"
    for op_id in sorted(sent.keys() | counts.keys()):
        if counts[op_id] != (op_id in sent):
            yield f"ledger: {op_id} has {counts[op_id]} rows"
        if (times := starts.get(op_id, 0)) > 1 or (times == 0 and sent.get(op_id) in _RAN):
            yield f"starts: {op_id} started {times} times"
