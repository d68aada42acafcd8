"""What a call does, by the state of its key. docs/explanation/states.md shows the same table."""

import enum
from collections.abc import Sequence

from msgspec.structs import replace

from ..errors import Cancelled, DamagedRecord, FlowError, KeyConflict
from ..model.housekeeping import Alias
from ..model.keys import digest, scoped
from ..model.rows import FOREVER, PENDING, SECOND, SKIPPED, Counts, Phase
from ..model.runs import Damaged, Flow, Mode, Record, Relay, Run, Task
from ..model.specs import Failure, JobSpec, Kind, Sender
from ..model.workflows import Workflow
from . import conflicts, lifecycle, merge, outcomes, steps
from .transaction import Transaction

State = enum.IntEnum("State", "FREE WAITING RUNNING SUCCEEDED FAILED REVOKED UNKNOWN UNDOING")
Action = enum.Enum("Action", "CREATE MERGE REVIVE BORROW REPLAY REFUSE")
CREATE, MERGE, REVIVE, BORROW, REPLAY, REFUSE = Action


class Event(enum.IntEnum):
    SEND = 0
    CHANGE = 1  # A send that a run which has begun may have missed: with `ttl=0`, or from that run itself.
    RETRY = 2  # A send by a flow that a person has retried.
    CALL = 3  # A direct call.


# fmt: off
TABLE = {
    #                 SEND    CHANGE  RETRY   CALL
    State.FREE:      (CREATE, CREATE, CREATE, CREATE),
    State.WAITING:   (MERGE,  MERGE,  MERGE,  BORROW),
    State.RUNNING:   (MERGE,  CREATE, MERGE,  REFUSE),
    State.SUCCEEDED: (MERGE,  MERGE,  MERGE,  REPLAY),
    State.FAILED:    (REVIVE, REVIVE, REVIVE, REVIVE),
    State.REVOKED:   (REFUSE, REFUSE, REVIVE, REFUSE),
    State.UNKNOWN:   (MERGE,  CREATE, MERGE,  REFUSE),
    State.UNDOING:   (CREATE, CREATE, CREATE, REFUSE),
}
# fmt: on
_DUPLICATE = Counts(duplicates=1)


def state_of(tx: Transaction, run: Run | None, spec: JobSpec | None) -> State:
    """The state of a key whose latest run this is. Raises if the spec cannot share a key with it."""
    state = _state_of(tx, run, spec) if run else State.FREE
    if isinstance(run, Damaged):
        raise DamagedRecord(run.error and run.error.message)
    if run and spec and spec.fingerprint != run.fingerprint and state not in (State.FREE, State.UNDOING):
        raise KeyConflict(f"{run} has this idempotency key with other arguments. Use a new key for new work.")
    if spec and state is State.FREE:
        _check_unscoped(tx, spec)
    elif run and spec and state is not State.UNDOING and (spec.ttl or state not in (State.RUNNING, State.UNKNOWN)):
        conflicts.check_headers(tx, run, spec)
    if run and spec and spec.second_try and state is State.SUCCEEDED:
        conflicts.check_not_undone(tx, run)
    if isinstance(run, Workflow) and (run.frees_key or state is not State.FREE) and (refusal := run.why_not_again()):
        raise FlowError(refusal)
    return state


def _check_unscoped(tx: Transaction, spec: JobSpec) -> None:
    """Nobody knows which tenant a job from before scopes was for, so its work may be this very call's."""
    if not (spec.unscoped and spec.ttl and spec.key == scoped(spec.unscoped, spec.scope)):
        return
    if (old := latest(tx, spec.unscoped)) and old.scope is None and _state_of(tx, old, None) is not State.FREE:
        raise KeyConflict(
            f"{old} is the same call, sent before scopes were in use. If it was for {spec.scope!r}, send this one "
            "with scope=None. If it was for another tenant, forget that job."
        )


def _state_of(tx: Transaction, run: Run, spec: JobSpec | None) -> State:
    if not run.ended:
        # A workflow that was revoked with `free=True` waits for a worker to run its handler.
        return State.RUNNING if run.phase in (Phase.RUNNING, Phase.PARKED) or run.frees_key else State.WAITING
    if run.unknown:
        return State.UNKNOWN
    if run.phase is Phase.FAILED:
        # With `ttl=0` the body runs afresh: resuming its replacement or batch would miss the change behind this call.
        stale = isinstance(run, Task) and run.ttl == 0 and (run.has_members or run.batches)
        return State.FREE if stale else State.FAILED
    if isinstance(run, Task) and run.undo:
        return State.FREE if run.undone else State.UNDOING
    outdated = spec and spec.outdates == run.id and run.succeeded and not run.revoked
    if outdated or run.frees_key or run.ttl == 0 or (run.ttl != FOREVER and run.due + run.ttl * SECOND <= tx.now):
        return State.FREE
    return State.SUCCEEDED if run.succeeded else State.REVOKED


def latest(tx: Transaction, key: str, guess: bool = False) -> Run | None:
    current = tx.holder(key, guess)
    return (tx.get(current.next, Run) or current) if current and current.next else current


def submit(tx: Transaction, spec: JobSpec, force: bool = False) -> tuple[Run, bool]:
    """Make sure that the spec's work is done. Returns the run that does it, and whether the spec was merged into it."""
    run = latest(tx, spec.key, guess=True)
    if spec.kind is Kind.RELAY and run and run.fingerprint != spec.fingerprint:
        # A message's id has been used again. It passes to the new message, unless the old one still needs it.
        if not (isinstance(run, Relay) and run.ended):
            return submit(tx, replace(spec, key=digest(spec.key, spec.fingerprint)), force)
        run = None
    state, event = state_of(tx, run, spec), Event.RETRY if force else Event.SEND
    action = TABLE[state][Event.CHANGE if run and _needs_another_run(run, state, spec) else event]
    spec = merge.latest_call(tx, run, spec) if spec.made_at else spec
    if run and action is not CREATE:
        if _is_closed(run) and not force:
            _refuse(run, spec)
        _apply(tx, action, run, spec, force)
        if run.id != spec.id:
            tx.unclosed += spec.announced_calls()
        if state is State.SUCCEEDED and not run.has_members:
            tx.add(run.id, SKIPPED)
    else:
        run = lifecycle.create(tx, spec)
        if force and run.has_members:  # A nested flow is new when the result before it is, as after an undo.
            run.mode = Mode.RETRY
        lifecycle.start(tx, run, spec)
    if run.after and (step := tx.get(run.after, Task)) and step.being_undone:
        _hasten_undo(tx, step)
    return run, action in (MERGE, REFUSE)


def _needs_another_run(run: Run, state: State, spec: JobSpec) -> bool:
    if state not in (State.RUNNING, State.UNKNOWN):
        return False
    if spec.outdates == run.id:
        return not run.revoked  # A poller that has been revoked must not bring itself back.
    return (run.frees_key and state is State.RUNNING) or (spec.ttl == 0 and spec.kind is Kind.TASK)


def resubmit(tx: Transaction, run: Run, spec: JobSpec | None, force: bool) -> None:
    """A flow asks again for a run that it has had. For that flow the run is remembered, whatever its `ttl`."""
    state = state_of(tx, run, spec)
    if state in (State.FREE, State.UNDOING):
        state = State.SUCCEEDED if run.succeeded else State.FAILED
    _apply(tx, TABLE[state][Event.RETRY if force else Event.SEND], run, spec, force)


def _apply(tx: Transaction, action: Action, run: Run, spec: JobSpec | None, force: bool) -> None:
    lifecycle.start_over(run, spec)
    resumes = run.phase is Phase.PARKED and bool(force or run.counts.failed)
    if spec and (action is REVIVE or resumes):
        run.stamp = spec.id
    if action is REVIVE:
        lifecycle.revive(tx, run, spec, force)
    elif resumes:
        if spec and isinstance(run, Flow):
            steps.renew(tx, run, spec)
        outcomes.resume(tx, run, force)
    elif spec and not run.ended:
        merge.merge(tx, run, spec)


def _hasten_undo(tx: Transaction, step: Task) -> None:
    """Someone waits for this step's undo, so a failed one gets fresh attempts."""
    if (undo := tx.get(step.undo, Run)) and undo.phase is Phase.FAILED and not (undo.unknown or undo.superseded):
        lifecycle.revive(tx, undo)


def send(tx: Transaction, spec: JobSpec) -> tuple[Run, bool]:
    """As `submit`, for a sender, who never withdraws."""
    run, merged = submit(tx, spec)
    run.sent = run.sent or not (merged and _is_closed(run))
    if merged:
        tx.add(run.id, _DUPLICATE)
        tx.signal("merged", run)
    return run, merged


def _is_closed(run: Run) -> bool:
    """It has been revoked, although its body, an undo or a workflow's handler may still have to end."""
    return (run.revoked and not run.succeeded) or (isinstance(run, Workflow) and run.interrupted is not None)


def _refuse(run: Run, spec: JobSpec) -> None:
    """A caller has to hear that its call will not run, unless it may only be repeating one that was revoked."""
    repeated = spec.outdates == run.id or 0 < spec.repeats_since <= run.time
    if spec.sender is Sender.WORKFLOW or (spec.sender is Sender.CALL and not repeated):
        raise Cancelled(f"{run} was revoked, so its key is closed. Retry that job, or revoke it with free=True.")


def prefetch(tx: Transaction, specs: Sequence[JobSpec]) -> None:
    """Read all that submitting these specs begins with, at once."""
    tx.load([spec.id for spec in specs], guess=True)
    tx.load_holders([spec.key for spec in specs], guess=True)
    if unscoped := [spec.unscoped for spec in specs if spec.unscoped]:
        tx.load_holders(unscoped)


def request(tx: Transaction, spec: JobSpec) -> tuple[Run, bool]:
    """As `send`, for a request that may be delivered twice."""
    if run := tx.get(spec.id, Run, guess=True):
        return run, False
    run = latest(tx, spec.key, guess=True)
    if run and run.stamp == spec.id:
        return run, False
    run, merged = send(tx, spec)
    if merged and run.state == PENDING:
        # The run was read as waiting, so it starts after this call. A sender need not retry if it has started since.
        tx.uncheck(run.id, run.after)
    return run, merged


def send_unattended(tx: Transaction, spec: JobSpec) -> Run:
    """As `send`, where no sender is left to hear of an error: that becomes a failed job instead."""
    try:
        return send(tx, spec)[0]
    except (KeyConflict, DamagedRecord, FlowError, Cancelled) as error:
        # The job has a key of its own, so a retry that ran it would get round the very rule that refused the call.
        # With `ttl=0`, the next refusal shows even if a person has resolved or revoked this one.
        key = digest("refused", spec.key, spec.fingerprint, spec.headers)
        refused = replace(spec, key=key, ttl=0, sender=Sender.FLOW, error=Failure.of(type(error), str(error)))
        return send(tx, replace(refused, stays_failed=True))[0]


def deliver(tx: Transaction, spec: JobSpec) -> str:
    """Send a call from the outbox, once. Its sender has the spec's id, which must lead to the run that is returned."""
    if found := tx.get(spec.id, Record, guess=True):
        return found.run if isinstance(found, Alias) else found.id
    run = send_unattended(tx, spec)
    leave_alias(tx, spec.id, run)
    return run.id


def leave_alias(tx: Transaction, id: str, run: Run) -> None:
    if id != run.id and not tx.get(id, Record, guess=True):
        alias = tx.create_own(Alias, id)
        alias.run = run.id
        advance_alias(tx, alias)


def advance_alias(tx: Transaction, alias: Alias) -> None:
    if run := tx.peek(alias.run, Run):
        alias.due = tx.now + round(max(run.keep, tx.world.settings.keep_history, lifecycle.READABLE) * SECOND)
    else:
        tx.delete(alias)
