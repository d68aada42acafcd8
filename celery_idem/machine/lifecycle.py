"""A run from its creation to its deletion, and how a key passes from one run to the next."""

from math import ceil
from typing import TypeVar

from msgspec.structs import asdict

from ..errors import Cancelled, FlowError
from ..model.keys import new_id
from ..model.rows import FOREVER, SECOND, Phase
from ..model.runs import Batch, Chain, Damaged, Flow, Group, Mode, Record, Relay, Run, Task
from ..model.specs import Failure, JobSpec
from ..model.stored import encode
from ..model.workflows import Publication, Workflow
from . import channels, interests, limiter, lines, outcomes, steps, values
from .schedule import due_time, expiry_time, park, schedule
from .transaction import Transaction

R = TypeVar("R", bound=Run)
READABLE = 600  # Seconds for which a result can be read whatever the settings, so that `get()` works.
_TYPES = {kind.kind: kind for kind in (Task, Chain, Group, Batch, Relay, Workflow, Publication)}


def create(tx: Transaction, spec: JobSpec) -> Run:
    """A new run for the spec's key. It is the next one, if the current one still needs the key."""
    id = spec.id if spec.id and not tx.peek(spec.id, Record, guess=True) else new_id()
    run = tx.create(_TYPES[spec.kind](id=id, key=spec.key, sent_at=tx.now, parent=spec.parent, sent=False))
    run.scope, run.second_try = spec.scope, spec.second_try
    run.announced = any(spec.announced_calls()) if spec.steps or spec.callbacks else bool(spec.announced)
    assign(tx, run, spec)
    if isinstance(run, Workflow):
        channels.note_open(tx, run)
    elif isinstance(run, Publication):
        run.channel = spec.channel
    if not (current := tx.holder(spec.key, guess=True)):
        tx.give_key(run)
    elif _needs_key(current):
        if replaced := tx.get(current.next, Run):
            replaced.next, replaced.after = run.id, ""
        current.next, run.after = run.id, current.id
    else:
        _supersede(tx, current, run)
    return run


def assign(tx: Transaction, run: Run, spec: JobSpec) -> None:
    """Give a run the call that a spec describes."""
    run.lane, run.headers, run.ttl, run.fingerprint = spec.lane, spec.headers, spec.ttl, spec.fingerprint
    if spec.given or run.given:
        run.given, run.unbound = values.store(tx, run, "given", spec.given), spec.error if spec.given else None
    if spec.stays_failed:
        run.unbound = spec.error
    if isinstance(run, Task):
        run.args, run.names = values.store(tx, run, "args", spec.args), spec.names
        run.fail_on_crash, run.limits, run.made_at = spec.fail_on_crash, spec.limits, spec.made_at
        if spec.undo:
            run.undo_call = values.store(tx, run, "undo", encode(spec.undo))
    elif isinstance(run, Relay):
        run.request, run.has_parts = values.store(tx, run, "request", spec.args), True
        run.step = values.store(tx, run, "step", encode(spec.steps[0]))
    elif isinstance(run, Flow):
        run.callbacks, run.given_identity, run.has_parts = spec.callbacks, spec.given_identity, True
        steps.assign(tx, run, spec.steps)


def start_over(run: Run, spec: JobSpec | None) -> None:
    """With `ttl=0` a call stands for a change, which may be to the rows before the cursor of a run that is waiting."""
    if spec and spec.ttl == 0 and isinstance(run, Task) and run.saved_cursor and run.phase is not Phase.RUNNING:
        run.saved_cursor, run.progress, run.fresh_starts = "", None, run.fresh_starts + 1


def become(tx: Transaction, run: Run, kind: type[R]) -> R:
    """The same run as another type."""
    return tx.create(kind(**{name: value for name, value in asdict(run).items() if name in kind.__struct_fields__}))


def start(tx: Transaction, run: Run, spec: JobSpec) -> None:
    if isinstance(run, Task):
        run.expires, run.attempts = expiry_time(tx, spec), spec.attempts
        run.deadline = max(due_time(tx, spec), tx.now + round(spec.max_delay * SECOND)) if spec.max_delay else 0
    run.delay = spec.delay
    if error := spec.error or run.unbound or _lost_undo(tx, run):
        fail(tx, run, values.masked(tx, run, error))
    else:
        schedule(tx, run, due_time(tx, spec))
        lines.put_undo_first(tx, run)


def reset(tx: Transaction, run: Run, spec: JobSpec | None) -> None:
    """Give a failed or revoked run fresh attempts, and the spec's call if there is one."""
    if spec:
        assign(tx, run, spec)
    run.attempts, run.crashes, run.mode = 0, 0, Mode.RUN
    if isinstance(run, Task):
        run.expires, run.retries = 0, {}
    outcomes.reopen(tx, run)


def revive(tx: Transaction, run: Run, spec: JobSpec | None = None, force: bool = False) -> None:
    """Have a failed or revoked run go on: a task with fresh attempts, and a flow where it stopped."""
    if not run.has_members or run.unbound:
        reset(tx, run, spec)
        start(tx, run, spec or JobSpec())
        return
    if run.phase is Phase.CANCELLED:
        run.mode = Mode.RUN
    if spec and isinstance(run, Flow):
        steps.renew(tx, run, spec)
    outcomes.resume(tx, run, force)
    if spec and run.phase is Phase.PARKED:
        schedule(tx, run, due_time(tx, spec))


def revoke(tx: Transaction, run: Run, free: bool = False, retired: bool = False) -> None:
    """End a run that is waiting or has failed. One that is running, or has members, ends once they have."""
    if run.phase is Phase.CANCELLED and not run.has_members:
        run.frees_key = run.frees_key or free
        return
    run.mode, run.retired, free = Mode.REVOKE, retired, free and not run.unknown
    outcomes.reopen(tx, run)
    run.frees_key = run.frees_key or free
    if run.has_members:
        park(tx, run)
    elif run.phase is not Phase.RUNNING:
        cancel(tx, run, revocation(run))


def revocation(run: Run) -> Failure:
    return Failure.of(Cancelled, f"{run} was revoked")


def succeed(tx: Transaction, run: Run, result: str, identity: str = "") -> None:
    """`result` is as `values.store` returns it."""
    run.result, run.identity, run.error = result, identity, None
    _end(tx, run, Phase.SUCCEEDED)
    if isinstance(run, Task) and run.undoes:
        finish_undo(tx, run)


def fail(tx: Transaction, run: Run, error: Failure) -> None:
    run.error = error
    tx.signal("failed", run, error)
    _end(tx, run, Phase.FAILED)


def cancel(tx: Transaction, run: Run, error: Failure | None) -> None:
    run.error = error
    _end(tx, run, Phase.CANCELLED)


def _end(tx: Transaction, run: Run, phase: Phase) -> None:
    run.phase, run.due, run.token = phase, tx.tick(), ""
    limiter.leave(tx, run)
    run.keep = retention(tx, run)
    if isinstance(run, Task):
        if run.borrowed:
            run.sent, run.borrowed = run.sent or phase is Phase.SUCCEEDED, 0
        let_go_of_batches(tx, run)
        if isinstance(run, Workflow):
            channels.note_ended(tx, run, resumable=phase is Phase.FAILED)
    if run.announced or (run.sent and isinstance(run, Task)):
        tx.unclosed.append(run)
    if run.next:
        _start_next(tx, run)
    outcomes.tell_flows(tx, run)


def retention(tx: Transaction, run: Run) -> int:
    settings = tx.world.settings
    if run.phase is Phase.FAILED and not run.superseded:
        needs_person = run.unknown or isinstance(run, Damaged) or limiter.is_ordered(run)
        return FOREVER if needs_person else max(1, ceil(settings.keep_failed))
    return FOREVER if run.ttl == FOREVER else ceil(max(run.ttl, settings.keep_history, READABLE))


def let_go_of_batches(tx: Transaction, task: Task) -> None:
    """The task's body will not run again, so nobody will close the batches that it left open."""
    for id in task.batches:
        if (batch := tx.peek(id, Batch)) and batch.opener == task.id and not batch.closed and not batch.ended:
            batch.opener = ""
            park(tx, batch)


def _needs_key(run: Run) -> bool:
    return not run.ended or run.unknown or run.being_undone


def _start_next(tx: Transaction, run: Run) -> None:
    if not run.current or _needs_key(run) or not (successor := tx.get(run.next, Run)):
        return
    if isinstance(run, Workflow) and run.frees_key and not successor.ended and (error := run.why_not_again()):
        fail(tx, successor, Failure.of(FlowError, error))
    if successor.ended and not run.succeeded:  # The next run was revoked, say. This one keeps the key.
        run.next, successor.next, successor.after = "", run.id, ""
    else:
        _supersede(tx, run, successor)


def _supersede(tx: Transaction, old: Run, new: Run) -> None:
    old.current, old.next, new.after = False, new.id, ""
    tx.give_key(new)
    if isinstance(old, Task) and (old.undo or (old.second_try and not old.succeeded)):
        new.second_try = True
    if isinstance(old, Task) and isinstance(new, Task) and _is_same_work(tx, old):
        new.effect = old.effect or old.seed
        if old.revoked and old.frees_key and old.ttl and not (old.afresh or isinstance(old, Workflow)):
            new.calls = old.calls or old.seed
        if old.phase is Phase.FAILED and not new.undoes and (step := tx.get(old.undoes, Task)):
            new.undoes, step.undo = step.id, new.id
    if old.phase is Phase.FAILED:
        limiter.leave(tx, old)
        old.keep = retention(tx, old)
        outcomes.tell_flows(tx, old)
    if new.phase is Phase.NEXT:
        schedule(tx, new, new.due)
        lines.put_undo_first(tx, new)


def _is_same_work(tx: Transaction, old: Task) -> bool:
    """Whether the key's next run gets this one's outside key. A gateway would answer that with a refunded charge."""
    if not (old.succeeded and old.frees_key):
        return not old.succeeded
    return not old.undo and (old.sent or not any(interest.undoable for interest in interests.each(tx, old)))


def finish_undo(tx: Transaction, undo: Task) -> None:
    """An undo has succeeded, so the step that it undoes may run again."""
    if (step := tx.get(undo.undoes, Task)) and step.being_undone:
        step.undo, step.undone = undo.id, True
        _start_next(tx, step)


def _lost_undo(tx: Transaction, run: Run) -> Failure | None:
    """A run that waited for a forgotten undo would wait for ever."""
    step = tx.get(run.after, Task) if run.after else None
    if not (step and step.being_undone) or ((undo := tx.get(step.undo, Run)) and undo.phase is not Phase.FORGOTTEN):
        return None
    message = f"{step} was to be undone, but its undo was forgotten. Retry its chain, or forget that job too."
    return Failure.of(FlowError, message)


def delete(tx: Transaction, run: Run) -> None:
    """Free an ended run's key, and delete it. If a flow still needs its record, it is only hidden."""
    if (before := tx.get(run.after, Run)) and before.next == run.id:
        before.next = ""
    if isinstance(run, Workflow):
        channels.note_ended(tx, run, resumable=False)
    untold = run.counts.joined > 0
    needed = (run.succeeded or untold) and interests.is_wanted(tx, run, interests.Need.RECORD)
    run.phase, run.keep, run.after = Phase.FORGOTTEN, READABLE, ""
    limiter.leave(tx, run)
    if run.current and (successor := tx.get(run.next, Run)):
        _supersede(tx, run, successor)
    run.current = False
    if isinstance(run, Task) and (step := tx.get(run.undoes, Task)) and step.current:
        waiting = tx.get(step.next, Run)
        if waiting and not waiting.ended and (error := _lost_undo(tx, waiting)):
            fail(tx, waiting, error)
    if not needed:
        tx.delete(run)
