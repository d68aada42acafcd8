"""Finds the run behind an id that a user has."""

from contextlib import suppress
from uuid import UUID

from ..model.housekeeping import Alias
from ..model.keys import message_key
from ..model.rows import STATES
from ..model.runs import Record, Run
from .transaction import Transaction


def find(tx: Transaction, id: str) -> Run | None:
    """The run behind an id: its own, one that was handed out in a transaction, or that of a Celery message."""
    record, keys = None, [message_key(id)]
    with suppress(ValueError):
        record = tx.get(str(UUID(id)), Record)
        keys.append(UUID(id).hex)  # Format 1 handed out keys as ids, also for calls that were still in the outbox.
    if isinstance(record, Alias):
        record = tx.get(record.run, Run)
    if not record:
        tx.load_holders(keys)
        record = next(filter(None, map(tx.holder, keys)), None)
    return record if isinstance(record, Run) and record.phase in STATES else None
