"""How a run begins and ends. Every way out of a lease is here."""

from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from ..errors import Cancelled, Deadlock, InProgress, OutcomeUnknown
from ..model import codec
from ..model.keys import nonce
from ..model.record import PENDING, SECOND, WAITING, Attempt, Failure, Gate, Kind, Order, Phase, Record
from ..model.retry import jitter
from . import gates, jobs, waiters
from .steps import give_steps
from .txn import Txn

CRASHES = 3
HISTORY = 30


class Outcome(Struct):
    """What became of a body. `phase` is where the job goes: PARKED if it replaced itself."""

    phase: Phase
    result: str = ""
    error: Failure | None = None
    delay: float = 0
    counts: bool = True  # It used an attempt.
    no_effect: bool = False
    order: Order | None = None  # The replacement, or the changed call of `self.retry()`.
    took: int = 0
    worker: str = ""


def holding(tx: Txn, job: Record) -> Record | None:
    """The job's record, if the run that `job` was claimed for still has the lease."""
    record = tx.get(job.id)
    # The history tells it from the next attempt, which the commit that ended it may have claimed with this token.
    same = record and (record.token, record.run, record.history) == (job.token, job.run, job.history)
    return record if same else None


def take(tx: Txn, job: Record, token: str) -> Record:
    gates.leave(tx, job)
    job.phase, job.token, job.due = Phase.RUNNING, token, tx.now + round(tx.world.settings.lease * SECOND)
    tx.save(job)
    return job


def borrow(tx: Txn, order: Order, token: str) -> Record:
    """A direct call. Returns the job under the caller's lease, or as it is if it must not run here."""
    job = jobs.current(tx, order)
    due = tx.now
    if job is None:
        job = jobs.create(tx, order)
    elif job.phase is Phase.RUNNING and job.token == token:
        raise Deadlock(f"{job} calls itself, so it would wait for ever. Send it with .delay() instead.")
    elif job.kind is Kind.TASK and job.phase in WAITING:
        due = max(job.due, due)
    elif job.kind is Kind.TASK and job.phase is Phase.FAILED and not job.unknown:
        jobs.reset(tx, job, order)
        job.sent = False
    else:
        found = copy(job)  # The caller has to hear of a failure, or it would resume a replacement without end.
        if job.kind is not Kind.TASK and job.phase is Phase.FAILED:
            jobs.resume(tx, job, force=False)
        if job.phase is Phase.PARKED:
            for caller in tx.world.store.held(token):
                waiters.refuse_cycle(tx, tx.get(caller.id) or Record.load(caller), job)
        waiters.rely(tx, job)
        return found
    job.borrowed, job.undoer = due, None
    return take(tx, job, token)


def refusal(job: Record) -> Exception:
    """Why a direct call cannot run this job."""
    if job.phase is Phase.CANCELLED:
        return Cancelled(f"{job} was revoked. Retry or forget it to run it again.")
    if job.unknown:
        return OutcomeUnknown(f"{job} was interrupted and may have had its effect. Resolve or retry it.")
    if job.phase is Phase.FAILED and job.error:
        return codec.load_error(job.error)
    return InProgress(f"{job} is running somewhere else")


def admit(tx: Txn, claimed: Record, limit: Gate | None) -> Record | None:
    """Returns a claimed job if it may start: it has not expired, and its gate lets it."""
    job = holding(tx, claimed)
    if job and 0 < job.expires <= tx.now:
        # Only these calls have lapsed. The key stays free for the next.
        job.expired, job.error = True, Failure.of(Cancelled, f"{job} expired before it could start")
        jobs.end(tx, job, Phase.CANCELLED)
        return None
    return job if job and (not limit or gates.admit(tx, job, limit)) else None


def finish(tx: Txn, claimed: Record, outcome: Outcome) -> bool:
    """Record a run's outcome, unless its lease was lost."""
    job = holding(tx, claimed)
    if not job:
        return _is_recorded(tx, claimed, outcome)
    job.crashes = 0
    if outcome.counts:
        note_attempt(tx, job, outcome.error, outcome.took, outcome.worker)
    if outcome.no_effect:
        job.effect = nonce()
    gives_up = outcome.phase is Phase.FAILED and not (job.borrowed or job.revoked)
    if outcome.phase is Phase.SUCCEEDED:
        jobs.succeed(tx, job, outcome.result)
    elif outcome.phase is Phase.PARKED:
        _replace(tx, job, outcome.order)
    elif outcome.phase is Phase.CANCELLED:
        job.error = outcome.error
        jobs.end(tx, job, Phase.CANCELLED)
    elif outcome.error and (gives_up or outcome.error.is_a(OutcomeUnknown)):
        jobs.fail(tx, job, outcome.error)
    else:
        if order := outcome.order:
            job.args, job.names, job.lane = tx.stash(job, "args", order.args), order.names, order.lane
        _requeue(tx, job, outcome.error, outcome.delay, "retried")
    return True


def _is_recorded(tx: Txn, claimed: Record, outcome: Outcome) -> bool:
    """The lease was ended by this very outcome, in a commit whose reply was lost."""
    job = tx.get(claimed.id)
    if not job or job.run != claimed.run or not outcome.worker:
        return False
    # Had the lease been taken away, the next attempt in the history would be a crash, which names no worker.
    earlier = {attempt.ended for attempt in claimed.history}
    own = next((attempt for attempt in job.history if attempt.ended not in earlier), None)
    return bool(own and (own.took, own.worker, str(own.error)) == (outcome.took, outcome.worker, str(outcome.error)))


def crash(tx: Txn, job: Record, error: Failure) -> None:
    """The lease's holder is gone."""
    if job.kind is Kind.BATCH:
        jobs.park(tx, job)
        return
    job.crashes += 1
    note_attempt(tx, job, error)
    if job.fragile or job.crashes >= CRASHES:
        cause = "was interrupted" if job.fragile else f"lost its process {CRASHES} times running"
        jobs.fail(tx, job, Failure.of(OutcomeUnknown, f"{job} {cause}: {error.message} Resolve or retry it."))
    else:
        # The jitter parts a job that kills its process from those that only shared that process.
        _requeue(tx, job, error, jitter(0, 1) if job.crashes > 1 else 0, "recovered")


def give_back(tx: Txn, job: Record) -> None:
    """The job was claimed, but its body never began."""
    _requeue(tx, job, None, 0, "")


def _requeue(tx: Txn, job: Record, error: Failure | None, delay: float, signal: str) -> None:
    wanted = job.sent or job.again or any(waiter.state == PENDING for waiter in job.waiters)
    if job.revoked:
        job.error = Failure.of(Cancelled, f"{job} was revoked")
        jobs.end(tx, job, Phase.CANCELLED)
    elif job.borrowed and not wanted:
        jobs.fail(tx, job, error or Failure.of(InProgress, f"{job} was put off, and its caller owns the retry"))
    else:
        gates.leave(tx, job)
        due = max(job.borrowed, tx.now + round(delay * SECOND))
        if job.borrowed and error:  # A direct call must not use up the attempts of those who queued the job.
            job.attempts -= 1
        job.error, job.borrowed = error or job.error, 0
        jobs.schedule(tx, job, due, Phase.BACKOFF)
        if error:
            tx.tell(signal, job, error)


def _replace(tx: Txn, job: Record, order: Order | None) -> None:
    gates.leave(tx, job)
    job.kind, job.borrowed = Kind.CHAIN if order else Kind.AWAY, 0
    give_steps(tx, job, (order,) if order else ())
    jobs.let_go_of_batches(tx, job)
    jobs.park(tx, job)


def note_attempt(tx: Txn, job: Record, error: Failure | None, took: int = 0, worker: str = "") -> None:
    history = job.history[1 - HISTORY :]
    if error and history and (last := history[-1].error) and last.traceback == error.traceback:
        history = (*history[:-1], replace(history[-1], error=replace(last, traceback="")))
    job.history = (*history, Attempt(tx.now, took, worker, error))
    job.attempts += 1
