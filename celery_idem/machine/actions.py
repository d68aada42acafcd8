"""What a person can do to a run. Each returns whether it changed anything, and none frees a running key."""

from contextlib import suppress

from ..errors import Cancelled, FlowError, InProgress, Superseded
from ..model.housekeeping import Excuse, Pause
from ..model.interests import UNDO
from ..model.keys import digest
from ..model.rows import ENDED, SECOND, WAITING, Index, Lane, Phase
from ..model.runs import Batch, Damaged, Mode, Record, Relay, Run, Task
from ..model.specs import Failure, JobSpec
from ..model.stored import Stored
from ..model.workflows import Workflow
from . import interests, lifecycle, limiter, lines, members, outcomes, single, submit, values, workflow
from .lookup import find
from .schedule import due_time, park, schedule
from .transaction import Transaction


class Action(Stored):
    """One of the functions below, as it waits in the outbox for its transaction to commit."""

    id: str = ""  # Tells an action that is delivered twice from two actions.
    name: str = ""
    run: str = ""
    key: str = ""  # The run's. What one transaction does to a key happens in order.
    result: str = ""
    free: bool = False
    rewind: bool | None = None
    when: JobSpec | None = None
    index: str = ""  # For an action by filter: where the run was when it was picked.


def perform(tx: Transaction, action: Action, run: Run) -> bool:
    match action.name:
        case "retry":
            return retry(tx, run, action.rewind)
        case "revoke":
            return revoke(tx, run, action.free)
        case "resolve":
            return resolve(tx, run, action.result)
        case "reschedule":
            return reschedule(tx, run, due_time(tx, action.when or JobSpec()))
    return forget(tx, run)


def deliver(tx: Transaction, action: Action) -> None:
    """Perform an action from the outbox, once. A run that is gone by now needs none."""
    if tx.get(action.id, Record, guess=True) or not (run := find(tx, action.run)):
        return
    submit.leave_alias(tx, action.id, run)
    if not action.index:
        perform(tx, action, run)
    # A job that has only fallen due or begun since it was picked is still meant. One that has ended is not.
    elif action.index == run.index or not (run.ended or Index.parse(action.index).phase in ENDED):
        with suppress(FlowError, InProgress, Superseded):
            perform(tx, action, run)


def reschedule(tx: Transaction, run: Run, due: int) -> bool:
    """Move a waiting run to another time."""
    _refuse_if_superseded(run)
    if isinstance(run, Relay):
        job = tx.get(members.member(tx, run, single.SLOT).run, Run) if run.counts.open else None
        return bool(job and reschedule(tx, job, due))
    if run.phase is Phase.PARKED or (isinstance(run, Workflow) and run.turn and not run.ended):
        raise InProgress(
            f"{run} has begun, so it has no start to move. Reschedule the member that it waits for. "
            "A workflow's sleep cannot be moved, but a wait for an event can be ended early."
        )
    if run.phase not in WAITING and run.phase is not Phase.NEXT:
        return False
    if isinstance(run, Task) and run.deadline:
        run.deadline = due
    schedule(tx, run, due, Phase.BACKOFF if run.phase is Phase.BACKOFF else Phase.LATER)
    return True


def retry(tx: Transaction, run: Run, rewind: bool | None = None) -> bool:
    """Run a failed or revoked job again, end a wait for a retry or a countdown, or resume a flow."""
    _refuse_if_superseded(run)
    workflow.prepare_retry(tx, run, rewind)
    if run.phase in (Phase.LATER, Phase.BACKOFF) or (run.phase is Phase.NEXT and run.due > tx.now):
        schedule(tx, run, tx.now)
    elif run.phase in (Phase.FAILED, Phase.CANCELLED):
        chains = _chains_that_went_back(tx, run)
        if chains and run.unknown:
            run.error = Failure.of(FlowError, f"{run} runs again once its chain has repeated the steps before it")
        if chains and run.phase is Phase.CANCELLED:  # Its chain may come back to it through a new nested flow.
            run.frees_key, run.afresh = True, False
        for each in chains or [run]:
            lifecycle.revive(tx, each, force=True)
            if not interests.is_wanted(tx, each):
                each.sent = True
            if limiter.is_ordered(each) and (flow := tx.peek(each.parent, Run)):
                lines.let_pass(tx, flow, each)  # A revoked undo has lost its place in front of the failed step.
    elif run.has_members and run.phase in (Phase.PARKED, Phase.RUNNING):
        outcomes.resume(tx, run, force=True)
    else:
        return False
    return True


def _chains_that_went_back(tx: Transaction, run: Run) -> list[Run]:
    """The outermost chains that have to repeat undone steps before this run may go on."""
    ties = [interest for below in (run, *interests.ancestors(tx, run)) for interest in interests.each(tx, below)]
    if any(tie.position == UNDO for tie in ties):
        return []  # The run is an undo, or part of one.
    back = {flow.id: flow for tie in ties if (flow := interests.flow_of(tx, tie)) and interests.went_back(flow, tie)}
    return [flow for flow in back.values() if not any(above.id in back for above in interests.ancestors(tx, flow))]


def revoke(tx: Transaction, run: Run, free: bool = False) -> bool:
    """Stop a run, and the next one that waits for it. A body that has begun runs to its end, but is not tried again."""
    frees = free and not (run.frees_key or run.superseded)
    if run.phase is Phase.SUCCEEDED or (run.phase is Phase.CANCELLED and not frees):
        return False
    if run.revoked and run.phase is not Phase.FAILED and not frees:
        if run.phase is Phase.PARKED:  # A member that it had to wait for may be gone by now.
            run.mode = Mode.REVOKE
            park(tx, run)
        return False
    if isinstance(run, Relay) and run.counts.members and not (run.counts.open or run.phase is Phase.CANCELLED):
        return False  # Its job has ended, and the canvas has to hear how.
    _revoke_next(tx, run, free)
    lifecycle.revoke(tx, run, free)
    run.afresh = free
    return True


def _revoke_next(tx: Transaction, run: Run, free: bool) -> None:
    if run.current and (waiting := tx.get(run.next, Run)) and not waiting.ended:
        lifecycle.revoke(tx, waiting, free)


def resolve(tx: Transaction, run: Run, result: str) -> bool:
    """Declare a run done."""
    if run.being_undone:
        raise InProgress(f"{run} is being undone. Retry or resolve its undo instead.")
    if run.phase is Phase.SUCCEEDED:
        return False
    _refuse_if_superseded(run)
    _refuse_if_busy(run)
    if step := unknown_step(tx, run):
        raise FlowError(f"{run} waits for {step}, whose outcome is unknown. Resolve or retry that step.")
    outcomes.reopen(tx, run)
    if isinstance(run, Damaged):
        limiter.leave(tx, run)
        run = lifecycle.become(tx, run, Task)
    elif isinstance(run, Batch):
        run.closed = True
    elif isinstance(run, Task):  # Its flows go on, and must not wait for a batch that its body will never close.
        lifecycle.let_go_of_batches(tx, run)
        run.batches = tuple(id for id in run.batches if (batch := tx.peek(id, Batch)) and batch.closed)
    lifecycle.succeed(tx, run, values.store(tx, run, "result", result))
    return True


def unknown_step(tx: Transaction, flow: Run) -> Run | None:
    """A step with an unknown outcome, at any depth, among a flow's first failures."""
    queue = {flow.id: flow} if flow.has_members else {}
    seen = set(queue)
    while queue:
        run = queue.popitem()[1]
        if run.unknown:
            return run
        failed = members.failures(tx, run) if run.counts.failed else {}
        ids = [member.awaited for member in failed.values() if member.awaited not in seen]
        seen.update(ids)
        queue.update((id, step) for id in ids if (step := tx.peek(id, Run)))
    return None


def forget(tx: Transaction, run: Run) -> bool:
    """Delete a run, so that its key can run again. Flows that await it see it revoked."""
    _refuse_if_busy(run)
    if isinstance(run, Task) and run.being_undone and (undo := tx.get(run.undo, Run)) and not undo.ended:
        raise InProgress(f"{run} is being undone. Wait until its undo has ended.")
    if not run.ended:
        _revoke_next(tx, run, free=True)
        lifecycle.cancel(tx, run, Failure.of(Cancelled, f"{run} was forgotten"))
    lifecycle.delete(tx, run)
    return True


def _refuse_if_busy(run: Run) -> None:
    if run.busy:
        raise InProgress(f"{run} is still running. Revoke it, and wait until it has ended.")


def _refuse_if_superseded(run: Run) -> None:
    if run.superseded:
        raise Superseded(f"{run} has been superseded by job {run.next}, which has the same key. Act on that one.")


def set_paused(tx: Transaction, task: str, paused: bool) -> None:
    pause = tx.get(limiter.pause_id(task), Record)
    if paused and not pause:
        tx.create_own(Pause, limiter.pause_id(task), Phase.FLAG, task)
        limiter.look_after_pause(tx, task)
    elif pause and not paused:
        tx.delete(pause)
        excuse(tx, Lane(task))


def excuse(tx: Transaction, lane: Lane) -> None:
    record = tx.create_own(Excuse, digest("excuse", str(lane)))
    record.lane, record.due = str(lane), tx.now + round(tx.world.settings.lease * SECOND)
