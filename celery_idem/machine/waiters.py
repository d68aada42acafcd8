"""The ties between a job and the flows that wait for it: who they are, what they know, and which may undo it."""

from collections.abc import Iterator

from msgspec.structs import replace

from ..errors import Deadlock
from ..model.record import PENDING, Kind, Member, Phase, Record, Waiter, encode
from ..stores import Part
from .txn import Txn


def flow_of(tx: Txn, waiter: Waiter) -> Record | None:
    """The waiter's flow, unless that has been forgotten since."""
    flow = tx.get(waiter.flow)
    return flow if flow and flow.run == waiter.run else None


def ancestors(tx: Txn, record: Record, open_only: bool) -> Iterator[Record]:
    """The flows that wait for a record, and those that wait for them, nearest first."""
    seen, queue = {record.id}, [record]
    for below in queue:
        for waiter in below.waiters:
            if waiter.flow not in seen and (waiter.state == PENDING or not open_only) and (flow := flow_of(tx, waiter)):
                seen.add(flow.id)
                queue.append(flow)
                yield flow


def is_orphan(tx: Txn, job: Record) -> bool:
    """Only flows that are gone have asked for it. The steps before it may have been undone."""
    return all(above.waiters and not above.sent for above in (job, *ancestors(tx, job, open_only=False)))


def refuse_cycle(tx: Txn, waiting: Record, awaited: Record) -> None:
    for above in (waiting, *ancestors(tx, waiting, open_only=True)):
        tx.check(above.id)
        if above.id == awaited.id:
            raise Deadlock(f"{waiting} and {awaited} would wait for each other for ever")


def went_back(flow: Record, waiter: Waiter) -> bool:
    """The chain has undone steps before this one, or is about to, so this one must not run next."""
    if flow.kind is not Kind.CHAIN or waiter.position < 0 or flow.phase is Phase.SUCCEEDED:
        return False
    return flow.undone or flow.undoing is not None or flow.cursor < waiter.position


def mark(tx: Txn, waiter: Waiter, member: Member) -> Waiter:
    """Write a flow's copy of a member's state."""
    tag = member.state if waiter.position >= 0 or member.state == PENDING else ""
    tx.put(Part(waiter.run, waiter.name, tag, waiter.position, encode(member)), waiter.flow, waiter.state)
    return replace(waiter, state=tag)


def mark_open(tx: Txn, job: Record, waiter: Waiter) -> Waiter:
    return mark(tx, waiter, Member(PENDING, waiter.stands_for or job.id, tail=waiter.stands_for and job.id))


def rely(tx: Txn, job: Record, waiter: Waiter | None = None) -> None:
    """Once someone other than its chain has asked for a step, it is never undone."""
    if (undoer := job.undoer) and not (waiter and waiter.run == undoer.run):
        job.undoer = None
        tx.save(job)
        if job.phase is Phase.SUCCEEDED:
            note_if_shared(tx, job, undoer)


def note_if_shared(tx: Txn, job: Record, waiter: Waiter) -> None:
    """The chain itself remembers which successes it must not undo, since it may outlive their records."""
    if not (job.undoer and job.undoer.run == waiter.run) and (chain := flow_of(tx, waiter)):
        chain.shared += (job.run,)
        tx.save(chain)
