"""The API's record of every dispatch and its outcome: redacted metadata, and the receipt that vouches for it."""

from hw_client.ledger.book import Ledger
from hw_client.ledger.call_rows import CallRow
from hw_client.ledger.checkpoints import Checkpoint
from hw_client.ledger.rows import Outcome, Row
from hw_client.ledger.verification import Verification

__all__ = ["CallRow", "Checkpoint", "Ledger", "Outcome", "Row", "Verification"]
