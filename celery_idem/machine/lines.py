"""The two cases in which a job goes to the front of an ordered line, because a job ahead of it waits for it."""

from collections.abc import Iterator

from ..model.limiters import PLACED, QUEUED
from ..model.rows import Phase
from ..model.runs import Group, Run, Task
from . import interests, limiter
from .transaction import Transaction

FRONT = 8  # The failed job is behind those that have passed it, and a flow sends few of them at a time.


def put_undo_first(tx: Transaction, undo: Run) -> None:
    """An undo that was revoked and retried has lost its position to the step's next run, which waits for it."""
    if not (isinstance(undo, Task) and undo.undoes and limiter.is_ordered(undo)):
        return
    line, step = undo.places[0], tx.get(undo.undoes, Task)
    waiting = tx.get(step.next, Task) if step and step.current else None
    if not (waiting and any(place.id == line.id for place in waiting.places)):
        return
    own, theirs = tx.part(line.id, undo.id), tx.part(line.id, waiting.id)  # None if it joins in this commit.
    if not own or (theirs and theirs.position < own.position):
        limiter.wait(tx, waiting, line)
        limiter.wait(tx, undo, line, (theirs.position if theirs else waiting.sent_at) - 1)


def let_pass(tx: Transaction, flow: Run, run: Run) -> None:
    """Put a run that a flow asks for in front of that flow's failed job, which takes the line back afterwards."""
    is_waiting = run.phase in (Phase.HELD, Phase.LATER, Phase.NEXT) and limiter.is_ordered(run)
    if not (is_waiting and isinstance(run, Task) and (flows := _failing_flows(tx, flow, run))):
        return
    line = run.places[0]
    front = tx.tagged(line.id, [PLACED, QUEUED], -1, FRONT)
    tx.load(part.name for part in front)
    for part in front:
        if part.name == run.id:
            return
        failed = tx.peek(part.name, Task)
        if failed and failed.phase is Phase.FAILED:
            if not flows.isdisjoint(_flows_of(tx, failed)):
                limiter.wait(tx, tx.get(failed.id, Task) or failed, line)
                limiter.wait(tx, run, line, part.position - 1)
            return


def _flows_of(tx: Transaction, run: Run) -> Iterator[str]:
    """Also those that have given it up, as a workflow does in the commit that sends its handler."""
    for below in (run, *interests.ancestors(tx, run)):
        for tag in (interests.ACTIVE, interests.INACTIVE):
            yield from (interest.flow for interest in interests.each(tx, below, tag))


def _failing_flows(tx: Transaction, flow: Run | None, run: Run) -> set[str]:
    """This flow and those above it, if they have a failed member. A group's later members are no handlers."""
    found = set()
    while flow and flow.has_members:
        is_member = isinstance(flow, Group) and any(interest.flow == flow.id for interest in run.interests)
        if flow.counts.failed and not is_member:
            found.add(flow.id)
        run, flow = flow, tx.peek(flow.parent, Run)
    return found
