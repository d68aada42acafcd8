"""How an attempt begins and ends. Every way out of a lease is here."""

from copy import copy

from msgspec import Struct
from msgspec.structs import replace

from ..errors import Cancelled, Deadlock, InProgress, OutcomeUnknown
from ..model import codec
from ..model.keys import nonce
from ..model.records import load_run
from ..model.retry import jitter
from ..model.rows import SECOND, Lane, Phase
from ..model.runs import Attempt, Batch, Replaced, Run, Task
from ..model.specs import Failure, JobSpec, LimitSpec
from ..model.stored import encode
from . import interests, lifecycle, limiter, merge, outcomes, submit, values
from .schedule import park, schedule
from .transaction import Transaction

CRASHES = 3
HISTORY = 30


class Outcome(Struct):
    """What became of a body. `phase` is where the run goes: PARKED if it replaced itself."""

    phase: Phase
    result: str = ""
    error: Failure | None = None
    delay: float = 0
    counts: bool = True  # It used an attempt.
    no_effect: bool = False
    policy: str = ""  # The retry policy that has judged it.
    spec: JobSpec | None = None  # The replacement, or the changed call of `self.retry()`.
    took: int = 0
    worker: str = ""


def holding(tx: Transaction, claimed: Run) -> Run | None:
    """The run, if the attempt that it was claimed for still has the lease."""
    run = tx.get(claimed.id, Run)
    # The history tells it from the next attempt, which the commit that ended it may have claimed with this token.
    return run if run and (run.token, run.history) == (claimed.token, claimed.history) else None


def take(tx: Transaction, run: Run, token: str) -> Run:
    limiter.leave(tx, run)
    run.phase, run.token, run.due = Phase.RUNNING, token, tx.now + round(tx.world.settings.lease * SECOND)
    run.started = run.started or tx.now
    return run


def borrow(tx: Transaction, spec: JobSpec, token: str) -> Run:
    """A direct call. Returns the run under the caller's lease, or as it is if it must not run here."""
    if any(limit.ordered for limit in spec.limits):
        task = Lane.parse(spec.lane).task
        raise RuntimeError(
            f"{task} has an ordered limit, and a direct call would jump its line. Send it with .delay()."
        )
    run, due = tx.holder(spec.key, guess=True), tx.now
    if run and run.phase is Phase.RUNNING and run.token == token:
        raise Deadlock(f"{run} calls itself, so it would wait for ever. Send it with .delay() instead.")
    # A direct call passes no publish signal, so a header that it lacks says nothing of its tenant.
    call = replace(spec, headers=run.headers) if run and not spec.headers else spec
    action = submit.TABLE[submit.state_of(tx, run, call)][submit.Event.CALL]
    if not run or action is submit.CREATE:
        run = lifecycle.create(tx, spec)
    elif action is submit.REPLAY:
        run.sent = True
        tx.signal("merged", run)
        return run
    elif run.has_members:
        return _call_replaced(tx, run, token)
    elif action is submit.REFUSE:
        return run
    elif action is submit.REVIVE:
        run.sent = False  # Those who sent it have seen it fail. If this attempt fails too, the retry is the caller's.
        lifecycle.reset(tx, run, spec)
    else:
        due = max(run.due, due)
        merge.take_direct_call(tx, run, spec)
    assert isinstance(run, Task)
    lifecycle.start_over(run, spec)
    run.borrowed = due
    return take(tx, run, token)


def _call_replaced(tx: Transaction, run: Run, token: str) -> Run:
    found = copy(run)  # The caller has to hear of a failure, or it would resume the replacement without end.
    if run.phase is Phase.FAILED:
        outcomes.resume(tx, run, force=False)
    if run.phase is Phase.PARKED:
        for caller in tx.world.store.held(token):
            interests.refuse_cycle(tx, tx.get(caller.id, Run) or load_run(caller), run)
    return found


def refusal(run: Run) -> Exception:
    """Why a direct call cannot run this job."""
    if run.phase is Phase.CANCELLED:
        return Cancelled(f"{run} was revoked. Retry that job, or revoke it with free=True.")
    if run.unknown:
        return OutcomeUnknown(f"{run} was interrupted and may have had its effect. Resolve or retry it.")
    if run.phase is Phase.FAILED and run.error:
        return codec.load_error(run.error)
    return InProgress(f"{run} is being undone" if run.being_undone else f"{run} is running somewhere else")


def admit(tx: Transaction, claimed: Task, limits: tuple[LimitSpec, ...] | None) -> Task | None:
    """Returns a claimed run if it may start: it has not expired, and its limits let it."""
    if not isinstance(run := holding(tx, claimed), Task):
        return None
    if 0 < run.expires <= tx.now:
        run.frees_key = True  # Only these calls have lapsed.
        lifecycle.cancel(tx, run, Failure.of(Cancelled, f"{run} expired before it could start"))
    elif limits is None or limiter.admit(tx, run, limits):
        return run
    _has_not_begun(run)
    return None


def finish(tx: Transaction, claimed: Run, outcome: Outcome) -> bool:
    """Record an attempt's outcome, unless its lease was lost."""
    if not (run := holding(tx, claimed)):
        return _is_recorded(tx, claimed, outcome)
    run.crashes = 0
    if outcome.counts:
        note_attempt(tx, run, outcome.error, outcome.took, outcome.worker)
    task = run if isinstance(run, Task) else None
    if task and outcome.no_effect:
        task.effect = nonce()
    if task and outcome.policy and not task.borrowed:
        task.retries = {**task.retries, outcome.policy: task.retries.get(outcome.policy, 0) + 1}
    gives_up = outcome.phase is Phase.FAILED and not ((task and task.borrowed) or run.revoked)
    if outcome.phase is Phase.SUCCEEDED:
        lifecycle.succeed(tx, run, values.store(tx, run, "result", outcome.result))
    elif outcome.phase is Phase.PARKED and task:
        _replace(tx, task, outcome.spec)
    elif outcome.phase is Phase.CANCELLED:
        lifecycle.cancel(tx, run, outcome.error)
    elif outcome.error and (gives_up or outcome.error.is_a(OutcomeUnknown)):
        lifecycle.fail(tx, run, outcome.error)
    else:
        if task and (spec := outcome.spec):
            task.args, task.names, task.lane = values.store(tx, task, "args", spec.args), spec.names, spec.lane
            task.given = ""
        _requeue(tx, run, outcome.error, outcome.delay, "retried")
    return True


def _is_recorded(tx: Transaction, claimed: Run, outcome: Outcome) -> bool:
    """The lease was ended by this very outcome, in a commit whose reply was lost."""
    if not (run := tx.get(claimed.id, Run)) or not outcome.worker:
        return False
    # Had the lease been taken away, the next attempt in the history would be a crash, which names no worker.
    earlier = {attempt.ended for attempt in claimed.history}
    own = next((attempt for attempt in run.history if attempt.ended not in earlier), None)
    return bool(own and (own.took, own.worker, str(own.error)) == (outcome.took, outcome.worker, str(outcome.error)))


def crash(tx: Transaction, run: Run, error: Failure) -> None:
    """The lease's holder is gone."""
    if isinstance(run, Batch):
        park(tx, run)
        return
    run.crashes, error = run.crashes + 1, values.masked(tx, run, error)
    note_attempt(tx, run, error)
    at_once = isinstance(run, Task) and run.fail_on_crash
    if at_once or run.crashes >= CRASHES:
        cause = "was interrupted" if at_once else f"lost its process {CRASHES} times running"
        lifecycle.fail(tx, run, Failure.of(OutcomeUnknown, f"{run} {cause}: {error.message} Resolve or retry it."))
    else:
        # The jitter parts a job that kills its process from those that only shared that process.
        _requeue(tx, run, error, jitter(0, 1) if run.crashes > 1 else 0, "recovered")


def give_back(tx: Transaction, run: Run) -> None:
    """The run was claimed, but its body never began."""
    _has_not_begun(run)
    _requeue(tx, run, None, 0, "")


def _has_not_begun(run: Run) -> None:
    if not (run.history or run.has_members):
        run.started = 0


def _requeue(tx: Transaction, run: Run, error: Failure | None, delay: float, signal: str) -> None:
    borrowed = run.borrowed if isinstance(run, Task) else 0
    if run.revoked:
        lifecycle.cancel(tx, run, lifecycle.revocation(run))
    elif borrowed and not interests.is_wanted(tx, run):
        lifecycle.fail(tx, run, error or Failure.of(InProgress, f"{run} was put off, and its caller owns the retry"))
    else:
        if isinstance(run, Task) and borrowed:  # A direct call must not use up the attempts of those who queued it.
            run.attempts, run.borrowed = run.attempts - bool(error), 0
        run.error = error or run.error
        schedule(tx, run, max(borrowed, tx.now + round(delay * SECOND)), Phase.BACKOFF)
        if error:
            tx.signal(signal, run, error)


def _replace(tx: Transaction, task: Task, spec: JobSpec | None) -> None:
    limiter.leave(tx, task)
    lifecycle.let_go_of_batches(tx, task)
    run = lifecycle.become(tx, task, Replaced)
    run.sent, run.borrowed, run.has_parts = run.sent or bool(run.borrowed), 0, True
    run.step = values.store(tx, run, "step", encode(spec)) if spec else ""
    park(tx, run)


def note_attempt(tx: Transaction, run: Run, error: Failure | None, took: int = 0, worker: str = "") -> None:
    history = run.history[1 - HISTORY :]
    if error and history and (last := history[-1].error) and last.traceback == error.traceback:
        history = (*history[:-1], replace(history[-1], error=replace(last, traceback="")))
    run.history = (*history, Attempt(tx.now, took, worker, error and replace(error, attributes="")))
    run.attempts += 1
