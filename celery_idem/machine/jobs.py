"""How a job is sent, merged, awaited, resumed and ended."""

from math import ceil

from msgspec.structs import astuple, replace

from ..errors import DamagedRecord, Deadlock, JobNotFound, KeyConflict
from ..model.keys import digest, nonce
from ..model.record import (
    ENDED,
    FAILURE,
    FOREVER,
    PENDING,
    SECOND,
    SUCCESS,
    Call,
    Failure,
    Kind,
    Lane,
    Member,
    Order,
    Phase,
    Record,
    Waiter,
    load_member,
)
from ..stores import NEVER, Counts, Part
from . import gates
from .steps import give_steps, renew_steps
from .txn import Txn
from .waiters import flow_of, mark, mark_open, note_if_shared, refuse_cycle, rely, went_back

READABLE = 600  # Seconds for which even a forgotten job's result can be read.
_CALL = Call.__struct_fields__
_DUPLICATE = Counts(duplicates=1)


def submit(tx: Txn, order: Order, waiter: Waiter | None = None, force: bool = False) -> tuple[Record, bool]:
    """Make sure that the order's job runs, or has. Returns it, and whether the order was merged into it."""
    job = current(tx, order, waiter)
    awaits_flow = job and job.kind is not Kind.TASK and job.phase is not Phase.SUCCEEDED
    if job and awaits_flow and waiter and (flow := tx.get(waiter.flow)):
        refuse_cycle(tx, flow, job)
    merged = False
    if job is None:
        job = create(tx, order)
        job.undoer = waiter if order.undo and not job.waiters else None
        start(tx, job, order)
    elif order.stamp and order.stamp in (job.run, job.stamp, job.again and job.again.stamp):
        pass  # The same request, delivered twice.
    elif job.phase is Phase.FAILED and not job.unknown:
        revive(tx, job, order, force)
    elif job.phase is Phase.CANCELLED and (force or _is_spent(tx, job, order)):
        job.revoked = False
        revive(tx, job, order, force)
    else:
        merged = _merge(tx, job, order, force)
    rely(tx, job, waiter)
    next_run = job.again is not None and _needs_another_run(job, order)
    if waiter:
        attach(tx, job, replace(waiter, next_run=True) if next_run else waiter)
    elif next_run:
        job.sent_again = True
        tx.save(job)
    elif not job.sent and job.phase not in ENDED:
        job.sent = True
        tx.save(job)
    if merged and not waiter:
        tx.add(job.id, _DUPLICATE)
        tx.tell("merged", job)
    return job, merged


def current(tx: Txn, order: Order, waiter: Waiter | None = None) -> Record | None:
    """The record that the order's key still remembers. A flow's unfinished member is remembered for that flow."""
    job = tx.get(order.id, guess=bool(order.lane))
    if job and job.damaged:
        raise DamagedRecord(job.error and job.error.message)
    if not order.lane:
        if not job:
            raise JobNotFound(f"Job {order.id} has been forgotten")
        return job
    if not job:
        return None
    resumed = waiter and any((other.run, other.name) == (waiter.run, waiter.name) for other in job.waiters)
    if _is_spent(tx, job, order) and not resumed and order.stamp not in (job.run, job.stamp or job.run):
        return None
    if order.fingerprint != job.fingerprint and job.kind is not Kind.UNDO:
        raise KeyConflict(f"{job} has this idempotency key with other arguments. Use a new key for new work.")
    return job


def _is_spent(tx: Txn, job: Record, order: Order) -> bool:
    if job.phase is Phase.FAILED and order.kind is Kind.TASK and job.ttl == 0 and not job.unknown:
        return job.kind is not Kind.TASK or bool(job.batches)  # What it handed on dates from before this change.
    if job.phase is not Phase.SUCCEEDED and job.phase is not Phase.CANCELLED:
        return False
    if order.cause and order.cause != job.cause and (job.cause or job.due < order.since):
        return True  # It undid another run.
    if order.outdates == job.run and (job.revoked or job.phase is Phase.SUCCEEDED):
        return not job.revoked
    return job.expired or job.ttl == 0 or (job.ttl != FOREVER and job.due + job.ttl * SECOND <= tx.now)


def _needs_another_run(job: Record, order: Order) -> bool:
    if job.kind is Kind.UNDO:
        return True
    begun = job.phase is Phase.RUNNING or (job.phase is Phase.PARKED and order.kind is Kind.TASK)
    # A poller that has been revoked must not bring itself back.
    return begun and (not job.revoked if order.outdates == job.run else order.ttl == 0)


def create(tx: Txn, order: Order) -> Record:
    old = tx.get(order.id, guess=True)
    job = Record(*astuple(order)[: len(_CALL)])
    job.id, job.lane, job.run = order.id, order.lane, order.stamp or nonce()
    tx.create(job)
    if old and old.phase in (Phase.CANCELLED, Phase.FAILED):
        job.effect = old.effect or old.run  # No success has been forgotten.
        if old.phase is Phase.FAILED:
            job.waiters = old.waiters
            reopen(tx, job)
    job.args = tx.stash(job, "args", order.args)
    if order.kind is not Kind.TASK:
        give_steps(tx, job, order.steps)
    return job


def start(tx: Txn, job: Record, order: Order) -> None:
    job.expires = _expiry(tx, order)
    if error := order.error or job.unbound:
        fail(tx, job, error)
    else:
        schedule(tx, job, due_time(tx, order))


def due_time(tx: Txn, order: Order) -> int:
    return order.at or tx.now + round(order.delay * SECOND)


def _expiry(tx: Txn, order: Order) -> int:
    return order.expires_at if order.expires_in is None else tx.now + round(order.expires_in * SECOND)


def schedule(tx: Txn, job: Record, due: int, phase: Phase = Phase.LATER) -> None:
    job.token = ""
    tx.save(job)
    if due > tx.now:
        job.phase, job.due = phase, due
    elif job.kind is Kind.TASK:
        gates.enter(tx, job)
    else:
        park(tx, job)


def park(tx: Txn, flow: Record) -> None:
    flow.phase, flow.due, flow.token = Phase.PARKED, NEVER + tx.now, ""
    tx.save(flow)
    tx.stir(flow.id)


def _merge(tx: Txn, job: Record, order: Order, force: bool) -> bool:
    if job.phase in ENDED:
        return True
    due = due_time(tx, order)
    if job.phase is Phase.PARKED and (job.counts.failed or job.kind is Kind.UNDO or force):
        job.stamp = order.stamp or job.stamp
        renew_steps(tx, job, order)
        resume(tx, job, force)
    if _needs_another_run(job, order) and order.lane:
        first, expires = job.again, _expiry(tx, order)
        if first:
            due, expires = min(first.at, due), expires and first.expires_at and max(expires, first.expires_at)
        job.again = replace(first or order, at=due, expires_at=expires, expires_in=None)
        tx.save(job)
        return first is not None
    if job.phase is Phase.LATER and due < job.due:
        schedule(tx, job, due)
    if job.expires and not 0 < (expires := _expiry(tx, order)) <= job.expires:
        job.expires = expires
        tx.save(job)
    return True


def revive(tx: Txn, job: Record, order: Order | None = None, force: bool = False) -> None:
    """Give a failed job fresh attempts, and the order's arguments if there is one."""
    job.stamp = (order and order.stamp) or job.stamp
    if job.kind is not Kind.TASK and not job.unbound:
        if order:
            renew_steps(tx, job, order)
        resume(tx, job, force)
        if order and job.phase is Phase.PARKED:
            schedule(tx, job, due_time(tx, order))
        return
    reset(tx, job, order)
    start(tx, job, order or Order())


def reset(tx: Txn, job: Record, order: Order | None) -> None:
    if order and order.lane:
        for name in (*_CALL, "lane"):
            setattr(job, name, getattr(order, name))
        job.args = tx.stash(job, "args", order.args)
    job.attempts = job.crashes = job.expires = 0
    job.error, job.revoked = None, False
    reopen(tx, job)


def resume(tx: Txn, flow: Record, force: bool) -> None:
    """Have a flow send its failed members again; with `force`, its cancelled ones too."""
    if flow.revoked and not force:
        return
    flow.forced = force or (flow.forced and flow.phase not in ENDED)
    flow.resuming, flow.revoked, flow.revoking = -1, False, -1
    tx.save(flow)
    if flow.phase is not Phase.RUNNING:
        reopen(tx, flow)
        park(tx, flow)


def reopen(tx: Txn, job: Record) -> None:
    """The job is about to run again, so the flows that saw it fail wait for it again, and theirs for them."""
    queue = [job]
    for below in queue:
        waiters = []
        for waiter in below.waiters:
            if waiter.state == PENDING:
                waiters.append(waiter)
            elif not (flow := flow_of(tx, waiter)) or flow.kind is Kind.RELAY or flow.phase is Phase.SUCCEEDED:
                continue
            elif went_back(flow, waiter) or (flow.revoked and waiter.position >= 0):
                waiters.append(waiter)
            elif part := _failed_part(tx, flow, waiter, below):
                waiters.append(mark_open(tx, below, replace(waiter, state=part.tag)))
                tx.save(flow)
                if flow.phase in ENDED:
                    park(tx, flow)
                    queue.append(flow)
        below.waiters, below.expired = tuple(waiters), False


def _failed_part(tx: Txn, flow: Record, waiter: Waiter, job: Record) -> Part | None:
    part = tx.part(flow, waiter.name)
    member = part and load_member(part.data)
    return part if member and member.awaited == job.id and member.state not in (PENDING, SUCCESS) else None


def wait_for(tx: Txn, flow: Record, order: Order, name: str, position: int, was: str = "") -> None:
    """Send a flow's member. One that cannot be sent counts as failed."""
    waiter = Waiter(flow.id, flow.run, flow.kind, name, position, was, undoable=order.undo is not None)
    old = load_member(part.data) if was not in ("", SUCCESS) and (part := tx.part(flow, name)) else None
    if old and old.tail and old.job == order.id:
        # The member itself has succeeded, and may be forgotten by now. It is its batches that failed.
        order, waiter = Order(id=old.tail), replace(waiter, stands_for=old.job)
    _submit_member(tx, order, waiter, flow.forced)
    tx.save(flow)


def _submit_member(tx: Txn, order: Order, waiter: Waiter, force: bool) -> None:
    try:
        submit(tx, order, waiter, force)
    except (KeyConflict, Deadlock, DamagedRecord, JobNotFound) as error:
        failure = Failure.of(type(error), str(error))
        mark(tx, waiter, Member(FAILURE, waiter.stands_for or order.id, error=failure))
        tx.stir(waiter.flow)


def attach(tx: Txn, job: Record, waiter: Waiter) -> None:
    if job.phase is Phase.SUCCEEDED:
        _report(tx, job, waiter)
        return
    others = tuple(other for other in job.waiters if (other.run, other.name) != (waiter.run, waiter.name))
    if job.phase in ENDED:
        waiter = _report(tx, job, waiter)
    else:
        # Reviving the job may just have reopened this very part.
        reopened = any(other.state == PENDING for other in set(job.waiters).difference(others))
        waiter = mark_open(tx, job, replace(waiter, state=PENDING) if reopened else waiter)
    job.waiters = (*others, waiter)
    tx.save(job)


def _report(tx: Txn, job: Record, waiter: Waiter, eager: bool = True) -> Waiter:
    """Tell a flow how its member ended."""
    member = Member(job.state, waiter.stands_for or job.id, job.task, ended=job.due)
    member.run, member.tail = (job.cause, job.id) if waiter.stands_for else (job.run, "")
    if job.phase is Phase.SUCCEEDED:
        member.result, member.identity = tx.value(job, "result"), job.identity
        if waiter.undoable and not waiter.stands_for:
            note_if_shared(tx, job, waiter)
        if batches := [id for id in job.batches if (b := tx.get(id)) and b.phase is not Phase.SUCCEEDED]:
            tail = Order(id=digest("tail", job.run), lane=str(Lane(Kind.TAIL.task)), kind=Kind.TAIL)
            tail.args, tail.cause, tail.steps = member.result, job.run, tuple(Order(id=id) for id in batches)
            if (job.sent or not job.waiters) and not tx.get(tail.id):
                submit(tx, tail)  # Someone else has asked for the job, and so for its batches.
            flow = tx.get(waiter.flow)
            _submit_member(tx, tail, replace(waiter, stands_for=job.id), bool(flow and flow.forced))
            if flow and flow.revoked:  # It could not call the batches off while the body ran.
                flow.revoking = -1
                tx.save(flow)
                tx.stir(flow.id)
            return waiter
    elif job.error:
        member.error = replace(job.error, traceback="") if waiter.kind is Kind.BATCH else job.error
    # A group is left alone while members succeed, or they would all contend for its row. The store drains it.
    alone = waiter.kind is Kind.GROUP or (waiter.kind is Kind.BATCH and job.phase is not Phase.FAILED)
    if waiter.flow in tx.saved or (eager and not alone):
        tx.stir(waiter.flow)
    return mark(tx, waiter, member)


def succeed(tx: Txn, job: Record, result: str, identity: str = "") -> None:
    job.result, job.identity, job.error = tx.stash(job, "result", result), identity, None
    end(tx, job, Phase.SUCCEEDED)


def fail(tx: Txn, job: Record, error: Failure) -> None:
    job.error = error
    tx.tell("failed", job, error)
    end(tx, job, Phase.FAILED)


def end(tx: Txn, job: Record, phase: Phase) -> None:
    gates.leave(tx, job)
    job.phase, job.due, job.token, job.borrowed = phase, tx.tick(), "", 0
    if phase is Phase.FAILED:
        job.keep = FOREVER if job.unknown or job.damaged else max(1, ceil(tx.world.settings.keep_failed))
    else:
        job.keep = FOREVER if job.ttl == FOREVER else max(READABLE, ceil(job.ttl))
    tx.save(job)
    let_go_of_batches(tx, job)

    again = None if job.unknown else job.again
    later = [waiter for waiter in job.waiters if waiter.next_run and again]
    present = [replace(waiter, next_run=False) for waiter in job.waiters if not (waiter.next_run and again)]
    # A job that very many chains await advances a few here. The store drains the others.
    told = [_report(tx, job, w, n < 16) if w.state == PENDING else w for n, w in enumerate(present)]
    job.waiters = () if phase is Phase.SUCCEEDED else tuple(told)
    if again:
        run_again(tx, job, again, later)


def run_again(tx: Txn, job: Record, order: Order, waiters: list[Waiter]) -> Record:
    sent, job.again, job.sent_again = job.sent_again, None, False
    failed = job.phase is Phase.FAILED and not _is_spent(tx, job, order)
    if not failed:
        job = create(tx, order)
        job.undoer = waiters[0] if len(waiters) == 1 and waiters[0].undoable and not (sent or job.waiters) else None
    job.sent = job.sent or sent
    job.waiters += tuple(replace(waiter, next_run=False) for waiter in waiters)
    if failed:
        revive(tx, job, order)
    else:
        start(tx, job, order)
    return job


def let_go_of_batches(tx: Txn, job: Record) -> None:
    """The job's body will not run again, so nobody will close the batches that it left open."""
    for id in job.batches:
        if (batch := tx.get(id)) and batch.opener == job.id and not batch.closed and batch.phase not in ENDED:
            batch.opener = ""
            park(tx, batch)
