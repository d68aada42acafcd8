"""What every kind of flow does with its members: read their steps, call them off, and end with them."""

from msgspec.structs import replace

from ..errors import Cancelled, DamagedRecord, KeyConflict
from ..model.keys import digest
from ..model.record import FAILURE, PENDING, REVOKED, Failure, Member, Order, Phase, Record, Waiter, encode, load_member
from ..stores import NEVER
from . import actions, jobs, waiters
from .steps import part_data
from .txn import Txn

STEP = 250  # Members handled in one commit.


def member(tx: Txn, flow: Record, name: str | int) -> Member:
    return load_member(part_data(tx, flow, str(name)))


def bound(tx: Txn, order: Order, result: str, identity: str) -> Order:
    """An order, completed with a result if it takes one."""
    if not order.partial:
        return order
    order = tx.world.bind(order, result, identity)
    order.unbound = order.error
    return order


def fed(tx: Txn, flow: Record, step: Order) -> Order:
    """A first step, completed with the result that its flow was given."""
    return bound(tx, step, tx.value(flow, "args"), flow.identity) if step.partial else step


def hurry(tx: Txn, flow: Record) -> None:
    """The flow has more to do than fits one commit."""
    tx.save(flow)
    if flow.phase is Phase.PARKED:
        flow.due = min(flow.due % NEVER, tx.now)


def call_off(tx: Txn, flow: Record) -> bool:
    """Revoke the next unfinished members that nobody else wants, and let go of the others. True when done."""
    parts = tx.tagged(flow, [PENDING, FAILURE], flow.revoking, STEP) if flow.counts.open or flow.counts.failed else []
    found = [load_member(part.data) for part in parts]
    tx.load(member.awaited for member in found)
    for part, member in zip(parts, found, strict=True):
        flow.revoking = part.position
        tx.save(flow)
        job = tx.get(member.awaited)
        tx.check(member.awaited)
        mine = [w for w in job.waiters if (w.run, w.name) == (flow.run, part.name)] if job else []
        if job and mine and mine[0].state == FAILURE:
            if revoke_failed(tx, job, mine[0]):
                job.expired = flow.expired  # A flow that leaves its key free does so for its members too.
            continue
        if not job or not mine or mine[0].state != PENDING:
            # Either it has ended since it was listed, or it lost its waiters to damage and will never report.
            if not (job and job.damaged) and part.tag == PENDING and tx.part(flow, part.name) == part:
                tx.put(replace(part, tag=REVOKED, data=encode(replace(member, state=REVOKED))), flow.id, PENDING)
            continue
        others = any(waiter.state == PENDING and waiter.run != flow.run for waiter in job.waiters)
        if job.sent or job.again or others or mine[0].next_run:
            job.waiters = tuple(waiter for waiter in job.waiters if waiter not in mine)
            if not job.sent_again and not any(waiter.next_run for waiter in job.waiters):
                job.again = None
            tx.save(job)
            waiters.mark(tx, mine[0], replace(member, state=REVOKED, task=job.task))
        else:
            actions.revoke(tx, job)
    if len(parts) == STEP:
        hurry(tx, flow)
    return len(parts) < STEP


def revoke_failed(tx: Txn, job: Record, tie: Waiter | None = None) -> bool:
    """Revoke a failed job that nobody wants any more, or it would be retried along with other failures."""
    if job.phase is not Phase.FAILED or job.unknown or job.damaged or job.sent:
        return False
    for waiter in job.waiters:
        if (flow := waiters.flow_of(tx, waiter)) and not flow.revoked:
            tx.check(flow.id)  # It may be leaving the job to this one at the same moment.
            return False
    job.waiters = tuple(waiters.mark_open(tx, job, waiter) if waiter == tie else waiter for waiter in job.waiters)
    return actions.revoke(tx, job)


def error_of(member: Member) -> Failure:
    return member.error or Failure.of(Cancelled, f"{member.task}[{member.job}] was revoked")


def fire(tx: Txn, flow: Record, name: str) -> None:
    """Send one of a flow's callbacks, once."""
    if flow.hooks and name in flow.hooks and name not in flow.fired:
        flow.fired += (name,)
        tx.save(flow)
        deliver(tx, bound(tx, flow.hooks[name], encode(flow.status), digest(flow.run, name)))


def can_fire(tx: Txn, flow: Record, name: str) -> bool:
    """Whether a callback can be made here, for a caller that must not raise. It may be what the flow is stuck on."""
    try:
        return bool(flow.hooks and bound(tx, flow.hooks[name], encode(flow.status), digest(flow.run, name)))
    except Exception:
        return False


def deliver(tx: Txn, order: Order) -> None:
    """Submit an order whose sender can no longer be told of an error: that becomes a failed job instead."""
    try:
        jobs.submit(tx, order)
    except (KeyConflict, DamagedRecord) as error:
        id = digest("refused", order.id, order.fingerprint)
        jobs.submit(tx, replace(order, id=id, error=Failure.of(type(error), str(error))))


def give_up(tx: Txn, flow: Record, error: Failure) -> None:
    if flow.revoked:
        flow.error = error
        jobs.end(tx, flow, Phase.CANCELLED)
    else:
        fire(tx, flow, "on_failure")
        jobs.fail(tx, flow, error)


def revocation(flow: Record) -> Failure:
    return Failure.of(Cancelled, f"{flow} was revoked")
