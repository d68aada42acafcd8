"""Converts the two sides of the tie between a flow and a member: waiters become interests, and parts are copied."""

from collections.abc import Iterable
from typing import NamedTuple

from ...errors import KeyConflict
from ...machine import interests
from ...machine.transaction import Transaction
from ...model.interests import UNDO, Interest, Member
from ...model.keys import as_id, digest
from ...model.rows import FAILURE, MEMBER_STATES, PENDING, REVOKED, SUCCESS, Counts, Lane, Phase
from ...model.runs import Run, Task
from ...model.specs import Kind
from ...model.stored import encode
from ...stores import Part
from . import format1
from .format1 import Record, Waiter
from .masks import Masks
from .reader import Reader, next_id, past_id, run_id
from .specs import failure
from .writer import Writer


def kind_of(flow: Record) -> Kind:
    if flow.kind == "tail":
        return Kind.GROUP
    replaced = flow.kind in ("chain", "away", "undo") and flow.lane != Kind.CHAIN.lane
    return Kind.TASK if replaced else Kind(flow.kind)


def awaits_next(job: Record, waiter: Waiter) -> bool:
    return job.again is not None and (waiter.next_run or job.kind == "undo")


def add_interests(reader: Reader, tx: Transaction, run: Run, waiters: Iterable[Waiter]) -> None:
    for waiter in waiters:
        flow, state = reader.flow_of(waiter), waiter.state
        if waiter.kind == "undo" or (not flow and state == PENDING):
            continue
        if not state:
            undo = reader.member(flow, waiter.name) if flow else None
            state = undo.state if undo else FAILURE
        # A failed job keeps its tie to a flow that is gone, which tells a retry of all failures to leave it alone.
        id, kind = (run_id(flow.id), kind_of(flow)) if flow else (past_id(waiter.run), Kind.CHAIN)
        interest = Interest(flow=id, kind=kind, slot=waiter.name, position=waiter.position, state=state)
        interest.undoable = waiter.undoable and not waiter.stands_for
        interests.save(tx, run, interest)


class Copied(NamedTuple):
    counts: Counts
    first_undone: int | None  # The lowest position below a chain's cursor that it has gone back over.
    stand_ins: list[Task]


def copy_members(reader: Reader, writer: Writer, flow: Record) -> Copied:
    """Write a flow's parts, in as many commits as they need. Its row comes afterwards."""
    tags, undone, stand_ins = dict.fromkeys(("", *MEMBER_STATES), 0), [], []
    masks = Masks(reader, flow)
    for parts in reader.member_pages(flow):
        found = [format1.load_member(part.data) for part in parts]
        reader.load(key for old in found if old for key in (old.job, old.tail) if key)
        for part, old in zip(parts, found, strict=True):
            part.owner = run_id(flow.id)
            if old:  # One that cannot be read stays so, and fails the flow if that ever needs it.
                member = _member(reader, flow, part, old)
                masks.member(member, reader.record(old.job), in_batch=flow.kind == "batch")
                if member.withdrawn and part.position < flow.cursor:
                    undone.append(part.position)
                if member.state == SUCCESS and old.run in flow.shared and member.run != run_id(old.job):
                    stand_ins.append(_stand_in(flow, part, member))
                part.tag = member.state if member.state == PENDING or part.position != UNDO else ""
                part.data = encode(member)
            tags[part.tag] += 1
            writer.tx.put(part)
        if writer.tx.full or len(parts) > 100:
            writer.flush()
    return Copied(Counts(*(tags[state] for state in MEMBER_STATES)), min(undone, default=None), stand_ins)


def _member(reader: Reader, flow: Record, part: Part, old: format1.Member) -> Member:
    job = reader.record(old.job)
    member = Member(state=old.state, run=run_id(old.job), task=old.task, result=old.result, ended=old.ended)
    member.identity, member.error, member.batch_wait = old.identity, failure(old.error), run_id(old.tail)
    member.key = old.job if flow.lane == Kind.CHAIN.lane else ""
    if old.tail and job:
        member.task = Lane.parse(job.lane).task
    if old.state == PENDING:
        _await(reader.record(old.tail or old.job), flow, part.name, member)
    elif old.state == REVOKED and old.result:  # Format 1 marked a step so when it began to undo it.
        undo = reader.member(flow, f"undo{part.position}")
        member.state, member.withdrawn, member.undo = SUCCESS, True, run_id(undo.job if undo else old.job)
        if not (job and job.kind == "undo" and undo and reader.steps(job)[0].id == undo.job):
            member.run = past_id(old.run)
    elif not old.run and member.error and member.error.is_a(KeyConflict):
        member.run = ""  # Its key belongs to other work.
    elif _is_gone(old, job):
        member.run = past_id(old.run)
    return member


def _is_gone(old: format1.Member, job: Record | None) -> bool:
    """The key's record is no longer the member's. One that has not succeeded follows its key, to be sent again."""
    if job and job.kind == "undo":
        return True
    return old.state == SUCCESS and not (job and (job.damaged or job.run == old.run))


def _await(job: Record | None, flow: Record, slot: str, member: Member) -> None:
    """Point an open member at the run that will report to it. If none will, the flow would wait for ever."""
    waiter = next((w for w in job.waiters if w.run == flow.run and w.name == slot), None) if job else None
    if job and waiter and awaits_next(job, waiter) and not member.batch_wait:
        member.run = next_id(job)
    if not job or (job.kind == "undo" and job.revoked) or not (waiter or job.damaged):
        member.state = REVOKED


def _stand_in(chain: Record, part: Part, member: Member) -> Task:
    """A hidden record of a step that is gone, and that someone else has relied on, so the chain must not undo it."""
    member.run = as_id(digest("relied on", chain.run, part.name))
    run = Task(id=member.run, key=member.key, lane=str(Lane(member.task)), phase=Phase.FORGOTTEN, due=member.ended)
    run.keep, run.sent_at = 86400, member.ended
    run.interests = (Interest(flow=run_id(chain.id), slot=part.name, position=part.position, state=SUCCESS),)
    return run
