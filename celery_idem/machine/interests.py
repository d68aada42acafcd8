"""Who wants a run. Its first few interests are in its row. Any more are parts, so that each costs the same."""

import enum
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from ..errors import Deadlock
from ..model.codec import is_reference
from ..model.interests import UNDO, Interest, load_interest
from ..model.keys import digest
from ..model.limiters import QUEUED
from ..model.rows import PENDING, Counts, Phase
from ..model.runs import Batch, Chain, Run, Task
from ..model.stored import encode
from ..stores import Part
from . import limiter
from .transaction import Transaction

INLINE = 4
PAGE = 100
ACTIVE, INACTIVE = "active", "inactive"  # The tags of the parts.
_JOINED = Counts(joined=1)


def page(tx: Transaction, run: Run, tag: str, after: int) -> tuple[list[Interest], int | None]:
    """Some of the interests in parts, and where to go on. Two can have one place, so pages overlap by one."""
    parts = tx.tagged(run.id, [tag], after, PAGE)
    return [load_interest(part.data) for part in parts], parts[-1].position - 1 if len(parts) == PAGE else None


def each(tx: Transaction, run: Run, tag: str = ACTIVE) -> Iterator[Interest]:
    yield from (interest for interest in run.interests if _tag(interest) == tag)
    after: int | None = -1
    while run.counts.joined and after is not None:
        interests, after = page(tx, run, tag, after)
        yield from interests


def find(tx: Transaction, run: Run, flow: str, slot: str) -> Interest | None:
    if inline := [interest for interest in run.interests if (interest.flow, interest.slot) == (flow, slot)]:
        return inline[0]
    part = tx.part(run.id, digest(flow, slot)) if run.counts.joined else None
    return load_interest(part.data) if part else None


def save(tx: Transaction, run: Run, interest: Interest) -> None:
    """Add an interest, or replace the one of its flow and slot."""
    inline = [interest if _is_same(old, interest) else old for old in run.interests]
    if interest in inline:
        run.interests = tuple(inline)
    elif len(inline) < INLINE and not run.counts.joined:
        run.interests += (interest,)
    else:
        # A new one only needs the run to be unchanged, so any number of flows can add theirs at once. The first
        # writes the row, so that whoever ends the run knows that there are parts to tell.
        if interest.since or not run.counts.joined:
            tx.touch(run)
        if not interest.since:
            interest = replace(interest, since=tx.tick())
            tx.add(run.id, _JOINED)
        tx.put(Part(run.id, digest(interest.flow, interest.slot), _tag(interest), interest.since, encode(interest)))


def remove(tx: Transaction, run: Run, interest: Interest) -> None:
    if interest.since:
        tx.touch(run)
        tx.put(Part(run.id, digest(interest.flow, interest.slot), "", 0, ""))
    elif run.interests:
        run.interests = tuple([old for old in run.interests if not _is_same(old, interest)])


def withdraw(tx: Transaction, run: Run, flow: str, slot: str) -> None:
    if (interest := find(tx, run, flow, slot)) and not interest.withdrawn:
        save(tx, run, replace(interest, withdrawn=True))


def of(flow: Run, slot: str, position: int, state: str = "") -> Interest:
    """A flow's interest in the member in this slot. `state` is that of its copy, and empty for a new slot."""
    return Interest(flow=flow.id, kind=flow.kind, slot=slot, position=position, state=state)


def _is_same(one: Interest, other: Interest) -> bool:
    return one.flow == other.flow and one.slot == other.slot


def _tag(interest: Interest) -> str:
    return INACTIVE if interest.withdrawn or not interest.slot else ACTIVE


class Need(enum.Enum):
    OUTCOME = "Someone waits for the run, or relies on its success. It may be neither revoked nor undone."
    RECORD = "A flow may yet resume, undo or read the run, or shows that it was undone. It may not be deleted."


def is_wanted(tx: Transaction, run: Run, need: Need = Need.OUTCOME, but: str = "") -> bool:
    """Whether anyone `but` this flow still has this need of the run.

    The answer no holds at the commit, which fails if anyone has joined or withdrawn meanwhile.
    """
    if need is Need.OUTCOME:
        wanted = run.sent or any(i.flow != but and _needs_outcome(tx, run, i) for i in each(tx, run))
    else:
        wanted = any(_needs_record(tx, run, i) for tag in (ACTIVE, INACTIVE) for i in each(tx, run, tag))
    if not wanted:
        tx.touch(run)
        tx.if_unjoined.add(run.id)
    return wanted


def _needs_outcome(tx: Transaction, run: Run, interest: Interest) -> bool:
    if interest.state not in (PENDING, run.state):
        return False  # The run was revived, and this flow stayed failed.
    if run.succeeded:
        return True
    flow = tx.peek(interest.flow, Run)
    return bool(flow and _can_go_on(flow) and (not flow.revoked or interest.position == UNDO))


def _needs_record(tx: Transaction, run: Run, interest: Interest) -> bool:
    flow, undone = tx.peek(interest.flow, Run), isinstance(run, Task) and bool(run.undo or run.undoes)
    return bool(flow and (not flow.succeeded or undone or is_reference(run.result)))


def _can_go_on(flow: Run) -> bool:
    return not (flow.succeeded or flow.superseded or flow.phase is Phase.FORGOTTEN)


def flow_of(tx: Transaction, interest: Interest) -> Run | None:
    """The interest's flow, unless that can never run again."""
    flow = tx.get(interest.flow, Run)
    return flow if flow and _can_go_on(flow) else None


def went_back(flow: Run, interest: Interest) -> bool:
    """The chain has given up steps before this one, so this one must not run next."""
    return isinstance(flow, Chain) and flow.cursor <= interest.position


def ancestors(tx: Transaction, run: Run) -> Iterator[Run]:
    """The flows that a run is a member of, and theirs in turn, nearest first."""
    return _reachable(run, lambda below: (flow_of(tx, interest) for interest in each(tx, below)))


def batches_of(tx: Transaction, run: Run) -> list[str]:
    """The batches that wait for a run, or for a flow that it is in. Those further up wait for these."""

    def above(below: Run) -> Iterable[Run | None]:
        return () if isinstance(below, Batch) else (flow_of(tx, i) for i in each(tx, below) if i.state == PENDING)

    return [flow.id for flow in _reachable(run, above) if isinstance(flow, Batch)]


def is_orphan(tx: Transaction, run: Run) -> bool:
    """Only flows that are gone have asked for it. The steps before it may have been undone."""
    return all(_is_only_a_member(tx, above) for above in (run, *ancestors(tx, run)))


def is_left_behind(tx: Transaction, run: Run) -> bool:
    """As `is_orphan`, where a chain that has given up the steps before this one counts as gone too."""

    def above(below: Run) -> Iterable[Run | None]:
        return (flow for i in each(tx, below) if (flow := flow_of(tx, i)) and not went_back(flow, i))

    runs = chain([run], _reachable(run, above))
    return all(_is_only_a_member(tx, one) and not (isinstance(one, Task) and one.undoes) for one in runs)


def _is_only_a_member(tx: Transaction, run: Run) -> bool:
    """Withdrawn interests count too: a group that its revoked chain has let go of was still sent by nobody else."""
    return not run.sent and any(interest.slot for tag in (ACTIVE, INACTIVE) for interest in each(tx, run, tag))


def refuse_cycle(tx: Transaction, waiting: Run, awaited: Run) -> None:
    def held_up(run: Run) -> Iterator[Run | None]:
        yield from (tx.get(i.flow, Run) for i in each(tx, run) if i.state == PENDING)
        yield tx.get(run.next, Run) if run.current else None
        yield tx.get(run.undoes, Run) if isinstance(run, Task) and not run.succeeded else None
        if run is waiting and isinstance(run, Task) and limiter.is_ordered(run) and not run.has_members:
            yield from limiter.first_jobs(tx, run.places[0].id, QUEUED)  # A direct caller heads its line.

    if any(run.id == awaited.id for run in (waiting, *_reachable(waiting, held_up))):
        raise Deadlock(f"{waiting} and {awaited} would wait for each other for ever")


def _reachable(start: Run, neighbours: Callable[[Run], Iterable[Run | None]]) -> Iterator[Run]:
    seen, queue = {start.id}, [start]
    for run in queue:
        for other in neighbours(run):
            if other and other.id not in seen:
                seen.add(other.id)
                queue.append(other)
                yield other
