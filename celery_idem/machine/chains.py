"""Flows that do one thing at a time: chains with their undo, and the relay for Celery's own canvases."""

from msgspec.structs import replace

from ..errors import FlowError
from ..model.keys import digest
from ..model.record import REVOKED, SUCCESS, Failure, Kind, Member, Order, Phase, Record, Waiter, load_member
from . import actions, gates, jobs, members, waiters
from .steps import give_steps, steps_from
from .txn import Txn

STEPS = 8  # Finished steps skipped in one commit.


def advance(tx: Txn, chain: Record) -> None:
    if chain.revoked:
        members.call_off(tx, chain)
    if chain.resuming is not None and chain.counts.open:
        _resume_open_step(tx, chain)
    previous = None
    for _ in range(STEPS):
        if chain.counts.open or chain.phase is not Phase.PARKED or tx.get(chain.id) is not chain:
            return
        tx.save(chain)
        if chain.undoing is not None:
            _unwind(tx, chain)
            continue
        was = ""
        if chain.awaiting:
            last = members.member(tx, chain, chain.cursor)
            if last.state == SUCCESS:
                chain.cursor, chain.awaiting, previous = chain.cursor + 1, False, last
            elif chain.resuming is None:
                chain.undoing = chain.cursor
                continue
            else:
                was = last.state
        if chain.revoked:
            chain.undoing = chain.cursor
        else:
            _next_step(tx, chain, previous, was)
    if not chain.counts.open:
        members.hurry(tx, chain)


def _resume_open_step(tx: Txn, chain: Record) -> None:
    """The chain was resumed while it waits: pass that on, since the step may be a flow with failed members."""
    chain.restart, chain.resuming = chain.undoing is not None, None
    tx.save(chain)
    if not chain.restart:
        step = members.member(tx, chain, chain.cursor)
        if (flow := tx.get(step.awaited)) and flow.phase is Phase.PARKED:
            jobs.resume(tx, flow, chain.forced)


def _next_step(tx: Txn, chain: Record, previous: Member | None, was: str) -> None:
    position = chain.cursor
    step = steps_from(tx, chain, position)[0] if position < chain.size else None
    if position and not previous and (not step or step.partial):
        previous = members.member(tx, chain, position - 1)
    chain.resuming, chain.undone = None, False
    if not step:
        last = previous or Member(SUCCESS, "", result=tx.value(chain, "args") or "null", identity=chain.identity)
        jobs.succeed(tx, chain, last.result, last.identity)
        return
    step = members.bound(tx, step, previous.result, previous.identity) if previous else members.fed(tx, chain, step)
    chain.awaiting = True
    # Below `reached` the chain is going over old ground after an undo, and keeps what was not undone.
    if position < chain.reached and not was and (part := tx.part(chain, str(position))):
        was = part.tag
    before = members.member(tx, chain, position) if was else Member("", step.id)
    if was != SUCCESS or before.job != step.id:
        jobs.wait_for(tx, chain, step, str(position), position, was)
    if before.job != step.id:
        _supersede(tx, chain, tx.get(before.awaited))
    chain.reached = max(chain.reached, position + 1)
    chain.forced = chain.forced and chain.reached > position + 1


def _supersede(tx: Txn, chain: Record, job: Record | None) -> None:
    """A failed step that was given a result which has since been undone must not be retried with other failures."""
    if job and job.phase is Phase.FAILED:
        job.waiters = tuple(w for w in job.waiters if (w.run, w.position) != (chain.run, chain.cursor))
        job.expired = members.revoke_failed(tx, job)  # Its key stays free.
        tx.save(job)


def turn_back(tx: Txn, chain: Record, error: Failure) -> None:
    """The chain cannot go on for a reason of its own. Have the next commit begin to undo its steps."""
    if chain.awaiting and (part := tx.part(chain, str(chain.cursor))) and part.tag == SUCCESS:
        chain.cursor, chain.awaiting = chain.cursor + 1, False
    chain.error, chain.undoing, chain.resuming = error, chain.cursor, None
    members.hurry(tx, chain)


def _unwind(tx: Txn, chain: Record) -> None:
    """Take one step towards a chain's failure: undo the last step that needs it, or end."""
    assert chain.undoing is not None
    resumed, chain.resuming = chain.resuming is not None, None
    chain.restart = chain.restart or resumed
    position = max((position for position in chain.undos if position < chain.undoing), default=-1)
    if position < 0:
        _end_unwinding(tx, chain)
        return
    step = members.member(tx, chain, position)
    if step.state == SUCCESS and step.run in chain.shared:
        chain.undoing = position
    elif step.state == SUCCESS:
        waiter = Waiter(chain.id, chain.run, chain.kind, str(position), position, SUCCESS)
        waiters.mark(tx, waiter, replace(step, state=REVOKED, tail=""))
        job = tx.get(step.job)
        undo = _send_undo(tx, chain, position, step)
        if not job or job.run == step.run:
            _close_key(tx, step, job, undo)
    elif (undone := members.member(tx, chain, f"undo{position}")).state == SUCCESS:
        chain.undoing = position
    elif resumed:
        _send_undo(tx, chain, position, step, undone.job)
    else:
        message = f"{_cause(tx, chain)}. Undoing {step.task} then failed with {members.error_of(undone)}."
        members.fire(tx, chain, "on_failure")
        chain.restart = False
        jobs.fail(tx, chain, Failure.of(FlowError, f"{message} Retry job {undone.job}."))


def _send_undo(tx: Txn, chain: Record, position: int, step: Member, id: str = "") -> Order:
    undo = steps_from(tx, chain, position)[0].undo
    assert undo
    undo = members.bound(tx, undo, step.result, step.identity)
    other = tx.get(undo.id)
    undoes_another = other and other.cause not in ("", step.run) and other.phase is not Phase.SUCCEEDED
    if not id and (undoes_another or undo.id == step.job):
        id = digest(undo.id, step.run)  # Its key is taken: by the undo of another run, or by the step itself.
    undo = replace(undo, id=id or undo.id, cause=step.run, since=step.ended)
    chain.undone = True
    jobs.wait_for(tx, chain, undo, f"undo{position}", -1)
    if (job := tx.get(undo.id)) and not job.cause:
        job.cause = step.run  # Someone has sent the same call since the step ran. It counts, for this run only.
        tx.save(job)
    return undo


def _close_key(tx: Txn, step: Member, job: Record | None, undo: Order) -> None:
    """Put a record in the step's place that holds back whoever sends it, until the undo has succeeded."""
    closed = tx.system(step.job, Kind.UNDO, Phase.PARKED, step.task)
    if job:
        closed.lane, closed.names, closed.args = (job.lane, job.names, tx.stash(closed, "args", tx.value(job, "args")))
    give_steps(tx, closed, (Order(id=undo.id, ttl=undo.ttl),))
    jobs.park(tx, closed)
    _await_only_step(tx, closed, -1)


def _cause(tx: Txn, chain: Record) -> Failure:
    if chain.revoked:
        return members.revocation(chain)
    if not chain.awaiting:
        return chain.error or members.revocation(chain)
    return members.error_of(members.member(tx, chain, chain.cursor))


def _end_unwinding(tx: Txn, chain: Record) -> None:
    error = _cause(tx, chain)
    steps = {position: members.member(tx, chain, position) for position in chain.undos if position < chain.cursor}
    if kept := [f"{step.task}[{step.job}]" for step in steps.values() if step.state == SUCCESS]:
        message = f"{error}. Not undone, because someone else has relied on it: {', '.join(kept)}."
        error = replace(Failure.of(FlowError, message), traceback=error.traceback)
    chain.undoing = None
    if chain.undone:
        chain.cursor = min((at for at, step in steps.items() if step.state != SUCCESS), default=chain.cursor)
        chain.awaiting = False
    if chain.restart:
        chain.restart, chain.resuming = False, -1
    else:
        members.give_up(tx, chain, error)


def _await_only_step(tx: Txn, flow: Record, position: int) -> Member | None:
    """Send a flow's one step, or send it again. Returns it once it has ended."""
    if not flow.counts.open and (not flow.cursor or flow.resuming is not None):
        part = tx.part(flow, "0") if flow.cursor else None
        if not part or load_member(part.data).state != SUCCESS:
            jobs.wait_for(tx, flow, steps_from(tx, flow, 0)[0], "0", position, part.tag if part else "")
    flow.cursor, flow.resuming = 1, None
    tx.save(flow)
    return None if flow.counts.open else members.member(tx, flow, 0)


def advance_undo(tx: Txn, closed: Record) -> None:
    undo = _await_only_step(tx, closed, -1)
    if undo and undo.state == SUCCESS:
        if closed.again:
            job = jobs.run_again(tx, closed, closed.again, list(closed.waiters))
            if closed.revoked:
                actions.revoke(tx, job)
        else:
            tx.delete(closed.id)


def advance_relay(tx: Txn, relay: Record) -> None:
    if relay.revoked:
        members.call_off(tx, relay)
    if _await_only_step(tx, relay, 0):
        relay.revoked = False
        gates.enter(tx, relay)  # Sending messages cannot be atomic, so a worker does it under a lease.


def advance_away(tx: Txn, job: Record) -> None:
    """Only a message ends a job that plain tasks replaced, unless it is revoked or resumed."""
    if job.revoked:
        members.give_up(tx, job, members.revocation(job))
    elif job.resuming is not None:
        job.kind, job.resuming = Kind.TASK, None
        jobs.revive(tx, job)
