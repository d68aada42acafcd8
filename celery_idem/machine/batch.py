"""How a batch is opened, filled and closed. Its members then end as those of any group."""

from secrets import randbelow

from ..errors import Cancelled, InProgress, JobNotFound, KeyConflict
from ..model.keys import digest
from ..model.rows import SECOND, Phase
from ..model.runs import Batch, Replaced, Run, Task
from ..model.specs import JobSpec
from ..model.stored import Stored
from . import attempts, conflicts, lifecycle, members, outcomes, submit
from .schedule import park
from .transaction import Transaction

PATIENCE = 3600 * SECOND  # How long a batch that is filled from the outbox waits for its next entry.
POSITIONS = 2**51


class Feed(Stored):
    """One thing that is done to a batch. Inside a database transaction it waits in the outbox."""

    block: JobSpec | None = None  # The `with` block. Its id tells it from other blocks with the same key.
    batch: str = ""  # A member that adds has the batch's id instead.
    opens: bool = False
    opener: str = ""  # The job in which the block runs.
    adds: tuple[JobSpec, ...] = ()
    leaves: bool = False
    closes: bool = False
    leased: bool = False  # The block was opened outside the transaction, and its producer renews its lease.


def feed(tx: Transaction, step: Feed, token: str = "") -> Batch:
    """Open, fill or leave a batch. A producer passes its lease's token; the outbox needs none."""
    block = step.block.id if step.block else ""
    batch = (
        _open(tx, step, token) if step.opens else tx.holder(step.block.key) if step.block else tx.get(step.batch, Run)
    )
    submit.state_of(tx, batch, None)
    if not isinstance(batch, Batch):
        raise JobNotFound(f"The batch {block or step.batch} has been forgotten")
    filling = bool(block) and batch.block == block and not batch.closed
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
        if not batch.ended:
            park(tx, batch)
    return batch


def openable(tx: Transaction, step: Feed, token: str) -> Batch | None:
    """The batch that this block would continue, if there is one. Raises if the block may not."""
    assert step.block
    batch = tx.holder(step.block.key)
    if submit.state_of(tx, batch, step.block) is submit.State.FREE or not isinstance(batch, Batch):
        return None
    if batch.phase is Phase.CANCELLED or batch.revoked:
        raise Cancelled(f"{batch} was revoked. Retry or forget it to use its key again.")
    # A job's retry need not wait until the lease of its own lost attempt is reclaimed.
    own = batch.block == step.block.id or (step.opener and batch.opener == step.opener and batch.token != token)
    if batch.phase is Phase.RUNNING and not own:
        raise InProgress(f"{batch} is being filled by another producer")
    return batch


def _open(tx: Transaction, step: Feed, token: str) -> Run:
    assert step.block
    batch = openable(tx, step, token) or lifecycle.create(tx, step.block)
    assert isinstance(batch, Batch)
    if batch.id != step.block.id:  # It keeps the callbacks that it began with.
        tx.unclosed += step.block.announced_calls()
    if not token:
        submit.leave_alias(tx, step.block.id, batch)
    opener = tx.get(step.opener, Task)
    if opener and (opener.ended or isinstance(opener, Replaced)):
        opener = None  # The outbox was late, and no retry of that job is coming to continue the batch.
    if opener and batch.id not in opener.batches:
        opener.batches += (batch.id,)
    finished = batch.closed and (batch.ended or "on_complete" in batch.fired)
    if batch.block != step.block.id and not finished:
        batch.block, batch.opener, batch.closed = step.block.id, opener.id if opener else "", False
        _take(tx, batch, token or step.block.id)
    return batch


def _take(tx: Transaction, batch: Batch, token: str) -> None:
    outcomes.reopen(tx, batch)
    attempts.take(tx, batch, token)


def _add(tx: Transaction, batch: Batch, specs: tuple[JobSpec, ...], by_member: bool) -> None:
    if batch.revoked:
        raise Cancelled(f"{batch} was revoked")
    # A member's slot is named for its key and the arguments behind that, so one that is added twice counts once.
    named: dict[str, JobSpec] = {}
    for spec in specs:
        named.setdefault(digest(spec.key, spec.fingerprint) if spec.fingerprint else spec.key, spec)
    # The runs are read before the slots. Whoever then fills the same slot writes that run, so this commit fails.
    submit.prefetch(tx, list(named.values()))
    tx.load(run.next for spec in named.values() if (run := tx.holder(spec.key, guess=True)))
    there = tx.world.store.parts(batch.id, list(named)) if batch.size else {}
    new = {slot: spec for slot, spec in named.items() if slot not in there}
    conflicts.check_members(tx, ((part, named[slot]) for slot, part in there.items()))
    # Once the block has closed, only an open member can keep the batch from ending between two commits.
    if new and batch.closed and not (by_member and batch.counts.open):
        raise KeyConflict(f"{batch} has finished, so it takes no new members. Use a new key for new work.")
    if len(new) < len(specs):
        added = set(map(id, new.values()))
        tx.unclosed += (call for spec in specs if id(spec) not in added for call in spec.announced_calls())
    if not by_member:
        for slot, spec in new.items():
            members.send(tx, batch, slot, batch.size, spec)
            batch.size = batch.reached = batch.size + 1
        return
    # Hundreds of members may add at once, so they leave the batch's row alone, and draw their positions by lot.
    for position, (slot, spec) in enumerate(new.items(), POSITIONS + randbelow(POSITIONS - len(new))):
        members.send(tx, batch, slot, position, spec)
        tx.touch(submit.latest(tx, spec.key) or batch)
