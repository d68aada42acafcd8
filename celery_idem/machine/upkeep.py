"""Moves records on that nobody is running: flows whose members changed, and whatever has fallen due."""

from collections.abc import Callable

from celery.exceptions import SoftTimeLimitExceeded, WorkerLostError
from msgspec import DecodeError, ValidationError

from ..errors import DamagedRecord, StoreUnavailable
from ..model.record import ENDED, FOREVER, SECOND, Failure, Kind, Phase, Record
from ..stores import NEVER
from . import chains, gates, groups, jobs, members, runs, waiters
from .txn import Moved, Txn

BUDGET = 1000  # Records written in one commit, after which flows wait for the next.
PUT_OFF = SECOND
TRIES = 10  # Of an advance that raises. The wait doubles, so they take about eight minutes.
_DAMAGE = (DamagedRecord, Moved, DecodeError, ValidationError)  # No wait mends these.


def _empty_trash(tx: Txn, trash: Record) -> None:
    tx.delete(trash.id)
    tx.drop(trash.owner, trash.cursor)


_ADVANCE: dict[Kind, Callable[[Txn, Record], None]] = {
    Kind.CHAIN: chains.advance,
    Kind.UNDO: chains.advance_undo,
    Kind.RELAY: chains.advance_relay,
    Kind.AWAY: chains.advance_away,
    Kind.GROUP: groups.advance,
    Kind.BATCH: groups.advance,
    Kind.TAIL: groups.advance,
    Kind.GATE: gates.advance,
    Kind.TRASH: _empty_trash,
}


class Stuck(Exception):
    """Advancing this flow raised, which spoilt the Txn. The decision has to be made again without it."""

    def __init__(self, flow: Record) -> None:
        self.flow = flow


def advance_stirred(tx: Txn, stuck: dict[str, Failure | None]) -> None:
    """`stuck` holds flows that cannot be advanced: with their error, or None if another worker can do it."""
    while tx.stirred:
        id = next(iter(tx.stirred))
        del tx.stirred[id]
        flow = tx.get(id)
        if not flow or flow.kind is Kind.TASK:
            continue
        if flow.phase not in (Phase.PARKED, Phase.UPKEEP) and not (flow.kind is Kind.BATCH and flow.token):
            continue
        if failure := stuck.get(id):
            tx.check(id)
            _stumble(tx, flow, failure)
        elif id in stuck:
            _put_off(tx, flow, tx.now + PUT_OFF)
        elif len(tx.saved) > BUDGET:
            _put_off(tx, flow, tx.now)
        else:
            if flow.kind is not Kind.RELAY:  # Whose count is also of the runs that it has lost.
                flow.crashes = 0
            try:
                _ADVANCE[flow.kind](tx, flow)
            except (StoreUnavailable, SoftTimeLimitExceeded):
                raise
            except Exception as error:
                raise Stuck(flow) from error


def _put_off(tx: Txn, flow: Record, until: int) -> None:
    if not flow.token:  # A batch is advanced when its producer lets go.
        flow.due = until
        tx.save(flow)


def _stumble(tx: Txn, flow: Record, error: Failure) -> None:
    """An advance raised. The cause may pass, so the flow gives up only on damage or after many tries."""
    # However many members stir it during a wait, that is one try.
    if not flow.crashes or _next_try(flow) <= tx.now:
        flow.crashes = min(flow.crashes + 1, TRIES)
        runs.note_attempt(tx, flow, error)
    hopeless = flow.crashes == TRIES or any(map(error.is_a, _DAMAGE))
    if not hopeless or flow.phase is Phase.UPKEEP:  # A gate that failed would hold its line for ever.
        _put_off(tx, flow, _next_try(flow))
    elif flow.kind is Kind.CHAIN and flow.undos and flow.undoing is None and not flow.counts.open:
        chains.turn_back(tx, flow, error)
    else:
        if members.can_fire(tx, flow, "on_failure"):
            members.fire(tx, flow, "on_failure")
        flow.crashes = 0
        jobs.fail(tx, flow, error)


def _next_try(flow: Record) -> int:
    return flow.history[-1].ended + (PUT_OFF << (flow.crashes - 1))


def due_at(phase: Phase, due: int, keep: int) -> int:
    """When a record with this place next needs tending."""
    if phase in ENDED:
        return NEVER if keep == FOREVER else due + keep * SECOND
    return NEVER if phase in (Phase.READY, Phase.HELD, Phase.FLAG) else due


def tend(tx: Txn, id: str, lapsed: int = 0) -> None:
    """Do what is due for a record. It decides from the record as it is, so it is safe at any time.

    A lease is taken back only if it ended by the time `lapsed`: the caller knows whether the store was away.
    """
    record = tx.get(id)
    if not record:
        return
    if due_at(record.phase, record.due, record.keep) > (lapsed if record.phase is Phase.RUNNING else tx.now):
        return
    tx.if_unrenewed.add(id)
    if record.phase in ENDED:
        _prune(tx, record)
    elif record.damaged:
        if not (record.phase is Phase.UPKEEP and gates.mend(tx, id)):
            set_aside(tx, record)
    elif record.phase is Phase.RUNNING:
        runs.crash(tx, record, Failure.of(WorkerLostError, "Its lease ran out."))
    elif record.phase is Phase.UPKEEP:
        tx.stir(id)
    else:
        jobs.schedule(tx, record, tx.now)


def set_aside(tx: Txn, damaged: Record) -> None:
    assert damaged.error
    jobs.fail(tx, damaged, damaged.error)


def _prune(tx: Txn, job: Record) -> None:
    # A flow can only be resumed while its failed members are there.
    if job.counts.open or any(waiters.flow_of(tx, waiter) for waiter in job.waiters):
        job.keep *= 2
        tx.save(job)
    else:
        tx.delete(job.id)
