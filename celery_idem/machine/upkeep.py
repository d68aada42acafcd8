"""Moves on what nobody is running: flows whose members have changed, and whatever has fallen due."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from celery.exceptions import SoftTimeLimitExceeded, WorkerLostError
from msgspec import DecodeError, ValidationError

from ..errors import DamagedRecord, StoreRefused, StoreUnavailable
from ..model.housekeeping import Alias, Excuse, Limiter, Notice, RevokedId, Trash
from ..model.rows import ENDED, FOREVER, NEVER, SECOND, Phase
from ..model.runs import Batch, BatchWait, Chain, Damaged, Flow, Group, Record, Relay, Replaced, Run, Task
from ..model.specs import Failure
from ..model.workflows import Channel, Publication, Workflow
from . import (
    attempts,
    chain,
    channels,
    group,
    interests,
    lifecycle,
    limiter,
    members,
    outcomes,
    single,
    submit,
    workflow,
)
from .schedule import hurry, schedule
from .transaction import MissingPart, Transaction

PUT_OFF = SECOND
TRIES = 10  # Of an advance that raises. The wait doubles, so they take about eight minutes.
_DAMAGE = (DamagedRecord, StoreRefused, MissingPart, DecodeError, ValidationError)  # No wait mends these.


def _empty_trash(tx: Transaction, trash: Trash) -> None:
    tx.delete(trash)
    tx.drop(trash.owner, trash.at_most)


_ADVANCE: dict[type, Callable[[Transaction, Any], None]] = {
    Chain: chain.advance,
    Group: group.advance,
    Batch: group.advance,
    BatchWait: group.advance,
    Replaced: single.advance_replaced,
    Relay: single.advance_relay,
    Workflow: workflow.advance,
    Publication: workflow.advance_publication,
    Channel: channels.advance,
    Notice: outcomes.advance_notice,
    Alias: submit.advance_alias,
    Trash: _empty_trash,
    RevokedId: Transaction.delete,
    Excuse: Transaction.delete,
}


class Stuck(Exception):
    """Advancing this record raised, which spoilt the transaction. The decision has to be made again without it."""

    def __init__(self, record: Record) -> None:
        self.record = record


def advance_notified(tx: Transaction, stuck: dict[str, Failure | None]) -> None:
    """`stuck` holds what cannot be advanced: with its error, or None if another worker can do it."""
    while tx.notified:
        id = next(iter(tx.notified))
        del tx.notified[id]
        record = tx.get(id, Record)
        if not record or type(record) not in _ADVANCE:
            continue
        if record.phase not in (Phase.PARKED, Phase.UPKEEP) and not (isinstance(record, Batch) and record.token):
            continue
        if (failure := stuck.get(id)) and isinstance(record, Run):
            _stumble(tx, record, failure)
        elif id in stuck:
            _put_off(record, tx.now + PUT_OFF)
        elif tx.full:
            _put_off(record, tx.now)
        else:
            if isinstance(record, Flow):  # A relay's count is also of the attempts that it has lost.
                record.crashes = 0
            try:
                _ADVANCE[type(record)](tx, record)
            except (StoreUnavailable, SoftTimeLimitExceeded):
                raise
            except Exception as error:
                raise Stuck(record) from error


def _put_off(record: Record, until: int) -> None:
    if not record.token:  # A batch is advanced when its producer lets go.
        record.due = until


def _stumble(tx: Transaction, flow: Run, error: Failure) -> None:
    """An advance raised. The cause may pass, so the flow gives up only on damage or after many tries."""
    # However many members notify it during a wait, that is one try.
    if not flow.crashes or _next_try(flow) <= tx.now:
        flow.crashes = min(flow.crashes + 1, TRIES)
        attempts.note_attempt(tx, flow, error)
    if flow.crashes < TRIES and not any(map(error.is_a, _DAMAGE)):
        _put_off(flow, _next_try(flow))
    elif isinstance(flow, Chain) and flow.undos and not flow.cause and not flow.counts.open:
        chain.turn_back(flow, error)
        hurry(tx, flow)
    else:
        if isinstance(flow, Flow) and _can_fire(tx, flow):
            members.fire(tx, flow, "on_failure")
        flow.crashes = 0
        lifecycle.fail(tx, flow, error)


def _can_fire(tx: Transaction, flow: Flow) -> bool:
    """The callback may be the very thing that the flow is stuck on."""
    with suppress(Exception):
        return bool(members.callback(tx, flow, "on_failure"))
    return False


def _next_try(flow: Run) -> int:
    return flow.history[-1].ended + (PUT_OFF << (flow.crashes - 1))


def due_at(phase: Phase, due: int, keep: int) -> int:
    """When a row that lies here next needs seeing to."""
    if phase in ENDED:
        return NEVER if keep == FOREVER else due + keep * SECOND
    return NEVER if phase in (Phase.READY, Phase.HELD, Phase.NEXT, Phase.FLAG) else due


def run_due(tx: Transaction, id: str, lapsed: int = 0) -> None:
    """Do what is due for a record. It decides from the record as it is, so it is safe at any time.

    A lease is taken back only if it ended by the time `lapsed`: the caller knows whether the store was away.
    """
    if found := tx.peek(id, Limiter):  # Not checked, since every job under its limit changes it.
        if found.due <= tx.now:
            limiter.advance(tx, found)
        return
    if not (record := tx.get(id, Record)):
        return
    due = due_at(record.phase, record.due, record.keep if isinstance(record, Run) else 0)
    if due > (lapsed if record.phase is Phase.RUNNING else tx.now):
        return
    tx.if_unrenewed.add(id)
    if not isinstance(record, Run):
        tx.notify(id)
    elif record.ended:
        _prune(tx, record)
    elif isinstance(record, Damaged):
        set_aside(tx, record)
    elif record.phase is Phase.RUNNING:
        attempts.crash(tx, record, Failure.of(WorkerLostError, "Its lease ran out."))
    else:
        schedule(tx, record, tx.now)


def set_aside(tx: Transaction, damaged: Damaged) -> None:
    assert damaged.error
    lifecycle.fail(tx, damaged, damaged.error)


def _prune(tx: Transaction, run: Run) -> None:
    awaits_undo = isinstance(run, Task) and run.being_undone and tx.get(run.undo, Run)
    if run.counts.open or awaits_undo or interests.is_wanted(tx, run, interests.Need.RECORD):
        while due_at(run.phase, run.due, run.keep) <= tx.now:  # In steps, since each length is an index of its own.
            run.keep += run.keep // 4 + 1
    else:
        lifecycle.delete(tx, run)
