"""Keeps flows' copies of their members in step with those members' runs: as they end, and as they run again."""

from msgspec.structs import replace

from ..errors import Deadlock
from ..model.codec import is_reference
from ..model.housekeeping import Notice
from ..model.interests import UNDO, Interest, Member, load_member
from ..model.keys import digest, new_id
from ..model.rows import FAILURE, PENDING, SUCCESS, Lane, Phase
from ..model.runs import BatchWait, Chain, Mode, Relay, Run, Task
from ..model.specs import Failure, Kind
from ..model.stored import encode
from ..stores import Part
from . import interests
from .schedule import park
from .transaction import Transaction

BATCH_WAIT = "celery_idem.batch_wait"


def mark(tx: Transaction, interest: Interest, member: Member) -> Interest:
    """Write a flow's copy of a member. Returns the interest as it is afterwards."""
    was, tag = interest.state, member.state
    if interest.position == UNDO:  # It counts only while the chain waits for it.
        was, tag = was * (was == PENDING), tag * (tag == PENDING)
    tx.put_counted(Part(interest.flow, interest.slot, tag, interest.position, encode(member)), was)
    return replace(interest, state=member.state)


def mark_refused(tx: Transaction, interest: Interest, error: Exception, member: Member) -> None:
    """A member that cannot be sent counts as failed."""
    mark(tx, interest, replace(member, state=FAILURE, error=Failure.of(type(error), str(error))))
    tx.notify(interest.flow)


def join(tx: Transaction, run: Run, interest: Interest) -> None:
    """Have a flow wait for a run, or hear at once how it has ended."""
    if run.ended:
        _report(tx, run, interest)
    else:
        interests.save(tx, run, mark(tx, interest, _copy(run, interest)))


def tell_flows(tx: Transaction, run: Run) -> None:
    """The run has ended, or runs again. Flows that it reopens pass that on to theirs."""
    queue = [run]
    for below in queue:
        for interest in below.interests:
            queue += _tell(tx, below, interest)
        if below.counts.joined:
            notice = tx.create_own(Notice, digest("notice", below.id))
            notice.run = below.id


def advance_notice(tx: Transaction, notice: Notice) -> None:
    run, told = tx.get(notice.run, Run), None
    if run:
        page, told = interests.page(tx, run, interests.ACTIVE, notice.told)
        for interest in page:
            for flow in _tell(tx, run, interest):
                tell_flows(tx, flow)
    if told is None:
        tx.delete(notice)
    else:
        notice.told, notice.due = told, tx.now


def reopen(tx: Transaction, run: Run) -> None:
    """Take back a run's end. The caller schedules it."""
    if run.ended:
        run.phase, run.error, run.frees_key, run.keep = Phase.LATER, None, False, 0
        tell_flows(tx, run)


def resume(tx: Transaction, flow: Run, force: bool) -> None:
    """Have a flow send its failed members again; with `force`, its revoked ones too."""
    if force or not flow.revoked:
        flow.mode = Mode.RETRY if force or (flow.forced and not flow.ended) else Mode.RESUME
        flow.frees_key = flow.frees_key and not force
        if flow.phase is not Phase.RUNNING:
            reopen(tx, flow)
            park(tx, flow)


def tell(tx: Transaction, run: Run, interest: Interest) -> None:
    for flow in _tell(tx, run, interest):
        tell_flows(tx, flow)


def _tell(tx: Transaction, run: Run, interest: Interest) -> list[Run]:
    """Bring one flow up to date. Returns it if it had ended, and now goes on."""
    state, reopened = run.state if run.ended else PENDING, []
    if interest.withdrawn or not interest.slot or (interest.state == state and not _successor(run)):
        return []
    if interest.state != PENDING:
        if not (flow := _waits_again(tx, run, interest)):
            return []
        interest = mark(tx, interest, Member(run=run.id))
        if isinstance(flow, Chain) and interest.position != UNDO:
            flow.cause = None
        if flow.ended:
            flow.error, flow.frees_key, flow.keep = None, False, 0
            park(tx, flow)
            reopened.append(flow)
    join(tx, run, interest)
    return reopened


def _waits_again(tx: Transaction, run: Run, interest: Interest) -> Run | None:
    """The flow that saw this run fail, if it can go on from the run's next outcome."""
    if run.phase is Phase.FORGOTTEN or (isinstance(run, Task) and run.undo):
        return None
    flow = interests.flow_of(tx, interest)
    if not flow or isinstance(flow, Relay) or interests.went_back(flow, interest):
        return None
    if isinstance(flow, Chain) and flow.ended and interest.position != UNDO and interests.is_left_behind(tx, flow):
        return None  # A nested chain would ship an order whose charge the chain round it has refunded.
    part = tx.part(flow.id, interest.slot) if not flow.revoked or interest.position == UNDO else None
    member = part and load_member(part.data)
    return flow if member and member.awaited == run.id and member.state not in (PENDING, SUCCESS) else None


def _successor(run: Run) -> str:
    """A failed run that was superseded leaves its flows to the run that does the work in its place."""
    return run.next if run.phase is Phase.FAILED and run.superseded else ""


def _copy(run: Run, interest: Interest) -> Member:
    if isinstance(run, BatchWait):
        member = replace(run.member, state=PENDING, batch_wait=run.id)
    else:
        member = Member(run=run.id, key=run.key if interest.kind is Kind.CHAIN else "")
        if run.ended:
            member.task, member.ended, member.result, member.identity = run.task, run.due, run.result, run.identity
    if run.ended:
        member.state, member.error = run.state, run.error
        if run.error and interest.kind is Kind.BATCH:
            member.error = replace(run.error, traceback="")
    return member


def _report(tx: Transaction, run: Run, interest: Interest) -> None:
    if successor := tx.get(_successor(run), Run):
        interests.remove(tx, run, interest)
        join(tx, successor, replace(interest, since=0))
        return
    if wait := _wait_for_batches(tx, run):
        _join_wait(tx, wait, replace(interest, undoable=False, since=0))
    else:
        mark(tx, interest, _copy(run, interest))
        # A group is left alone while members succeed, or they would all contend for its row. The store drains it.
        alone = interest.kind is Kind.GROUP or (interest.kind is Kind.BATCH and run.phase is not Phase.FAILED)
        if not alone or interest.flow in tx:
            tx.notify(interest.flow)
    if run.succeeded and not interest.undoable:
        run.sent = True  # A flow without an undo never withdraws, so it counts as a sender.
    if run.succeeded and not (interest.undoable or interest.position == UNDO or is_reference(run.result)):
        interests.remove(tx, run, interest)
    else:
        interests.save(tx, run, replace(interest, state=run.state))


def _wait_for_batches(tx: Transaction, run: Run) -> Run | None:
    """A member that opened batches counts as ended only when they have."""
    if not (isinstance(run, Task) and run.batches and run.succeeded):
        return None
    batches = tuple(id for id in run.batches if (batch := tx.peek(id, Run)) and not batch.succeeded)
    key = digest("tail", run.seed)
    if not batches or (wait := tx.holder(key, guess=True)):
        return wait if batches else None
    wait = BatchWait(id=new_id(), key=key, lane=str(Lane(BATCH_WAIT)), parent=run.id, sent_at=tx.now, sent=run.sent)
    wait.member, wait.batches, wait.size, wait.has_parts = _copy(run, Interest()), batches, len(batches), True
    wait.scope = run.scope
    tx.give_key(tx.create(wait))
    park(tx, wait)
    return wait


def _join_wait(tx: Transaction, wait: Run, interest: Interest) -> None:
    flow = tx.get(interest.flow, Run)
    assert flow
    try:
        interests.refuse_cycle(tx, flow, wait)
    except Deadlock as error:
        mark_refused(tx, interest, error, Member(run=wait.parent))
        return
    if wait.phase is Phase.FAILED or (wait.phase is Phase.CANCELLED and flow.forced):
        resume(tx, wait, flow.forced)
    join(tx, wait, interest)
    if flow.revoked:  # It could not call the batches off while the body ran.
        flow.mode = Mode.REVOKE
        tx.notify(flow.id)
