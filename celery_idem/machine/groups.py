"""Flows whose members run side by side: groups, batches, and the tail that awaits a member's batches."""

from msgspec import Struct

from ..errors import Cancelled, FlowError, InProgress, KeyConflict
from ..model.keys import digest
from ..model.record import (
    ENDED,
    FAILURE,
    REVOKED,
    SECOND,
    SUCCESS,
    Failure,
    Kind,
    Member,
    Order,
    Phase,
    Record,
    encode,
    load_member,
)
from . import jobs, members, runs
from .members import STEP
from .steps import steps_from
from .txn import Moved, Txn

PATIENCE = 3600 * SECOND  # How long a batch that is filled from the outbox waits for its next entry.


def advance(tx: Txn, flow: Record) -> None:
    if flow.revoked:
        if not members.call_off(tx, flow):
            return
    elif not _send_next(tx, flow):
        members.hurry(tx, flow)
        return
    if flow.kind is Kind.BATCH and not flow.revoked:
        if flow.counts.failed:
            members.fire(tx, flow, "on_failure")
        if not flow.closed:
            if flow.phase is Phase.PARKED and not flow.opener:
                message = f"{flow} was left open by its producer. Open its key again to continue it."
                members.give_up(tx, flow, Failure.of(FlowError, message))
            return
    if flow.phase is Phase.PARKED and not flow.counts.open:
        _end(tx, flow)


def _send_next(tx: Txn, flow: Record) -> bool:
    """Send one commit's worth of members. True when none is left."""
    if flow.resuming is not None:
        parts = tx.tagged(flow, [FAILURE, REVOKED], flow.resuming, STEP)
        orders = [Order(id=load_member(part.data).job) for part in parts]
        if flow.kind is Kind.GROUP:
            orders = [members.fed(tx, flow, steps_from(tx, flow, part.position)[0]) for part in parts]
        tx.load(order.id for order in orders)
        for part, order in zip(parts, orders, strict=True):
            if not order.lane and _was_refused(load_member(part.data)):
                continue
            now = tx.part(flow, part.name)  # Reviving one member may have reopened a twin.
            jobs.wait_for(tx, flow, order, part.name, part.position, now.tag if now else "")
        flow.resuming = parts[-1].position if len(parts) == STEP else None
        tx.save(flow)
    elif flow.cursor < flow.size:
        orders = [members.fed(tx, flow, step) for step in steps_from(tx, flow, flow.cursor)]
        tx.load((order.id for order in orders), guess=flow.kind is Kind.GROUP)
        for order in orders:
            jobs.wait_for(tx, flow, order, str(flow.cursor), flow.cursor)
            flow.cursor += 1
    return flow.resuming is None and flow.cursor == flow.size


def _was_refused(member: Member) -> bool:
    """Its key belongs to other work, whose success must not pass for its own."""
    return not member.run and member.error is not None and member.error.is_a(KeyConflict)


def _end(tx: Txn, flow: Record) -> None:
    flow.forced, flow.opener = False, ""  # Its opener lets go only of batches that have not ended.
    if flow.closed:
        members.fire(tx, flow, "on_complete")
    if flow.revoked:
        members.give_up(tx, flow, members.revocation(flow))
    elif flow.counts.succeeded < flow.size:
        first = tx.tagged(flow, [FAILURE if flow.counts.failed else REVOKED], -1, 1)
        if not first:
            raise Moved(f"{flow} has lost its failed members")
        members.give_up(tx, flow, members.error_of(load_member(first[0].data)))
    elif flow.kind is Kind.BATCH:
        members.fire(tx, flow, "on_success")
        jobs.succeed(tx, flow, encode(flow.status), digest(flow.run))
    elif flow.kind is Kind.TAIL:
        jobs.succeed(tx, flow, tx.value(flow, "args"))
    else:
        results: list[str] = []
        while len(results) < flow.size:
            parts = tx.tagged(flow, [SUCCESS], len(results) - 1, 4 * STEP)
            if not parts:
                raise Moved(f"{flow} has lost its members' results")
            results += (load_member(part.data).result for part in parts)
        jobs.succeed(tx, flow, tx.world.join(results), digest(flow.run))


class Feed(Struct, omit_defaults=True):
    """One thing that is done to a batch. Inside a database transaction it waits in the outbox."""

    batch: Order  # Its stamp names the `with` block; a member that adds has none.
    opens: bool = False
    opener: str = ""  # The job in which the block runs.
    adds: tuple[Order, ...] = ()
    leaves: bool = False
    closes: bool = False
    leased: bool = False  # The block was opened outside the transaction, and its producer renews its lease.


def feed(tx: Txn, step: Feed, token: str = "") -> Record:
    """Open, fill or leave a batch. A producer passes its lease's token; the outbox needs none."""
    batch = _open(tx, step, token) if step.opens else jobs.current(tx, Order(id=step.batch.id))
    assert batch
    block = step.batch.stamp
    filling = bool(block) and batch.opening == block and not batch.closed and batch.phase is not Phase.SUCCEEDED
    if token and not batch.closed and not batch.revoked and not (filling and batch.token == token):
        raise InProgress(f"The producer of {batch} has lost its lease. Open the batch's key again to continue.")
    if filling and not (token or step.leased or batch.revoked):
        # Nobody renews the lease of a block in the outbox, so each of its entries takes a long one.
        _take(tx, batch, block)
        batch.due = tx.now + PATIENCE
    if step.adds:
        _add(tx, batch, step.adds, by_member=not block)
    if step.leaves and filling:
        # A block in the outbox was never told that a revoked batch refused its members.
        batch.closed = step.closes and bool(token or not batch.revoked)
        tx.save(batch)
        if batch.phase not in ENDED:
            jobs.park(tx, batch)
    return batch


def openable(tx: Txn, step: Feed, token: str) -> Record | None:
    """The batch that this block would continue, if there is one. Raises if the block may not."""
    tx.load([step.batch.id])
    batch = jobs.current(tx, step.batch)
    if not batch:
        return None
    if batch.phase is Phase.CANCELLED or batch.revoked:
        raise Cancelled(f"{batch} was revoked. Retry or forget it to use its key again.")
    # A job's retry need not wait until the lease of its own lost attempt is reclaimed.
    own = batch.opening == step.batch.stamp or (step.opener and batch.opener == step.opener and batch.token != token)
    if batch.phase is Phase.RUNNING and not own:
        raise InProgress(f"{batch} is being filled by another producer")
    return batch


def _open(tx: Txn, step: Feed, token: str) -> Record:
    batch = openable(tx, step, token) or jobs.create(tx, step.batch)
    opener = tx.get(step.opener) if step.opener else None
    if opener and (opener.phase in ENDED or opener.kind is not Kind.TASK):
        opener = None  # The outbox was late, and no retry of that job is coming to continue the batch.
    if opener:
        tx.check(opener.id)
        if batch.id not in opener.batches:
            opener.batches += (batch.id,)
            tx.save(opener)
    if batch.opening != step.batch.stamp and not _is_finished(batch):
        batch.opening, batch.opener, batch.closed = step.batch.stamp, opener.id if opener else "", False
        _take(tx, batch, token or step.batch.stamp)
    return batch


def _take(tx: Txn, batch: Record, token: str) -> None:
    jobs.reopen(tx, batch)
    batch.error = None
    runs.take(tx, batch, token)


def _is_finished(batch: Record) -> bool:
    return batch.phase is Phase.SUCCEEDED or (batch.closed and (batch.phase in ENDED or "on_complete" in batch.fired))


def _add(tx: Txn, batch: Record, orders: tuple[Order, ...], by_member: bool) -> None:
    if batch.revoked:
        raise Cancelled(f"{batch} was revoked")
    # A member is named for its key and the arguments behind it, and only a commit that saves the batch adds any.
    named: dict[str, Order] = {}
    for order in orders:
        named.setdefault(digest(order.id, order.fingerprint) if order.fingerprint else order.id, order)
    there = tx.world.store.parts(batch.run, list(named)) if batch.size else {}
    new = {name: order for name, order in named.items() if name not in there}
    # Once the block has closed, only an open member can keep the batch from ending between two commits.
    if new and (batch.closed or batch.phase is Phase.SUCCEEDED) and not (by_member and batch.counts.open):
        raise KeyConflict(f"{batch} has finished, so it takes no new members. Use a new key for new work.")
    tx.load((order.id for order in new.values()), guess=True)
    for name, order in new.items():
        jobs.wait_for(tx, batch, order, name, batch.size)
        batch.size = batch.cursor = batch.size + 1
