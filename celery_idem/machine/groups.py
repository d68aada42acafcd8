"""Flows whose members run side by side: groups, batches, and the tail that awaits a member's batches."""

from msgspec import Struct

from ..errors import Cancelled, FlowError, InProgress, KeyConflict
from ..keys import digest
from ..record import ENDED, FAILURE, REVOKED, SUCCESS, Failure, Kind, Order, Phase, Record, encode, load_member
from . import jobs, members, runs
from .members import STEP
from .txn import Moved, Txn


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
        parts = tx.tagged(flow, [FAILURE, REVOKED] if flow.forced else [FAILURE], flow.resuming, STEP)
        orders = [Order(id=load_member(part.data).job) for part in parts]
        if flow.kind is Kind.GROUP:
            orders = [members.fed(tx, flow, members.steps_from(tx, flow, part.position)[0]) for part in parts]
        tx.load(order.id for order in orders)
        for part, order in zip(parts, orders, strict=True):
            now = tx.part(flow, part.name)  # Reviving one member may have reopened a twin.
            jobs.wait_for(tx, flow, order, part.name, part.position, now.tag if now else "")
        flow.resuming = parts[-1].position if len(parts) == STEP else None
        tx.save(flow)
    elif flow.cursor < flow.size:
        orders = [members.fed(tx, flow, step) for step in members.steps_from(tx, flow, flow.cursor)]
        tx.load((order.id for order in orders), guess=flow.kind is Kind.GROUP)
        for order in orders:
            jobs.wait_for(tx, flow, order, str(flow.cursor), flow.cursor)
            flow.cursor += 1
    return flow.resuming is None and flow.cursor == flow.size


def _end(tx: Txn, flow: Record) -> None:
    flow.forced = False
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


def feed(tx: Txn, step: Feed, token: str = "") -> Record:
    """Open, fill or leave a batch. A producer passes its lease's token; the outbox needs none."""
    batch = _open(tx, step, token) if step.opens else jobs.current(tx, Order(id=step.batch.id))
    assert batch
    if token and not batch.closed and not batch.revoked and batch.token != token:
        raise InProgress(f"The producer of {batch} has lost its lease. Open the batch's key again to continue.")
    if step.adds:
        _add(tx, batch, step.adds)
    if step.leaves and not batch.closed and batch.phase not in ENDED and batch.opening == step.batch.stamp:
        batch.closed = step.closes
        jobs.park(tx, batch)
    return batch


def _open(tx: Txn, step: Feed, token: str) -> Record:
    tx.load([step.batch.id])
    batch = jobs.current(tx, step.batch) or jobs.create(tx, step.batch)
    if step.opener and (opener := tx.get(step.opener)) and batch.id not in opener.batches:
        opener.batches += (batch.id,)
        tx.save(opener)
    if batch.phase is Phase.CANCELLED or batch.revoked:
        raise Cancelled(f"{batch} was revoked. Retry or forget it to use its key again.")
    if batch.opening == step.batch.stamp or (batch.closed and (batch.phase in ENDED or "on_complete" in batch.fired)):
        return batch
    # A job's retry need not wait until the lease of its own lost attempt is reclaimed.
    own = step.opener and batch.opener == step.opener and batch.token != token
    if batch.phase is Phase.RUNNING and not own:
        raise InProgress(f"{batch} is being filled by another producer")
    jobs.reopen(tx, batch)
    batch.opening, batch.opener, batch.closed, batch.error = step.batch.stamp, step.opener, False, None
    # Without a producer, the lease gives the outbox time to deliver the block's next entry.
    return runs.take(tx, batch, token or step.batch.stamp)


def _add(tx: Txn, batch: Record, orders: tuple[Order, ...]) -> None:
    if batch.revoked:
        raise Cancelled(f"{batch} was revoked")
    # Members are named by their ids, and only a commit that saves the batch adds any.
    there = tx.world.store.parts(batch.run, [order.id for order in orders]) if batch.size else {}
    new = {order.id: order for order in reversed(orders) if order.id not in there}
    if new and batch.closed and (batch.phase in ENDED or not batch.counts.open):
        raise KeyConflict(f"{batch} has finished, so it takes no new members. Use a new key for new work.")
    tx.load(new, guess=True)
    for order in reversed(new.values()):
        jobs.wait_for(tx, batch, order, order.id, batch.size)
        batch.size = batch.cursor = batch.size + 1
