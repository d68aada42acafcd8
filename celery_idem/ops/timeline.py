"""What has happened to some jobs, with their flows, the other steps of those, and their undos, in order of time."""

from collections.abc import Iterator, Sequence
from datetime import datetime

from msgspec import Struct

from ..machine.transaction import list_parts
from ..model.interests import load_member
from ..model.rows import FAILURE, MEMBER_STATES, PENDING, RETRY, SECOND, STARTED, Phase
from ..model.runs import Group, Run, Task
from ..runtime.engine import Engine
from . import lists
from .lists import Line
from .masks import Shown
from .words import moment, number_of, relative, span

TOLD = 20  # A search that finds more jobs is a list, and no longer the story of one order.
RUNS = 200
STEPS = 30  # A longer chain or workflow is likely to be about more than one order.


class Event(Struct):
    time: datetime
    job: Line
    state: str  # For its colour.
    what: str
    other: Line | None = None  # The job that `what` ends with.
    detail: str = ""


def timeline(engine: Engine, found: Sequence[Run]) -> list[Event]:
    runs = _related(engine, found)
    senders = lists.read(engine, [run.parent for run in runs.values() if run.parent not in runs])
    lines = {run.id: lists.line(engine, run) for run in (*runs.values(), *senders)}
    events = [(event, run) for run in runs.values() for event in _events(engine, run, lines)]

    def order(item: tuple[Event, Run]) -> tuple[datetime, int]:
        # One commit sends a flow and its first step, and another ends its last step and the flow.
        event, run = item
        return event.time, (run.has_members != (event.state == PENDING))

    return [event for event, _ in sorted(events, key=order)]


def _related(engine: Engine, found: Sequence[Run]) -> dict[str, Run]:
    runs, new = {run.id: run for run in found}, list(found)
    while new and len(runs) < RUNS:
        parents = {run.parent for run in new}
        ties = {id for run in new for id in _ties(engine, run)}
        read = lists.read(engine, sorted((parents | ties) - runs.keys())[: RUNS - len(runs)])
        # A task that has sent these jobs may have sent thousands more, so it is only named.
        new = [run for run in read if run.id in ties or run.has_members]
        runs.update((run.id, run) for run in new)
    return runs


def _ties(engine: Engine, run: Run) -> Iterator[str]:
    yield from (interest.flow for interest in run.interests)
    if isinstance(run, Task):
        yield from (run.undo, run.undoes)
    # The other members of a batch, or of a group that stands by itself, are other orders.
    if run.has_members and 0 < run.counts.members <= STEPS and not (isinstance(run, Group) and not _is_a_step(run)):
        for part in list_parts(engine.store, run.id, MEMBER_STATES, -1, STEPS):
            member = load_member(part.data)
            yield from (member.run, member.undo)


def _is_a_step(group: Group) -> bool:
    """Such as an order's mail and audit, side by side. Many calls of one task are a list of orders."""
    return bool(group.parent and group.steps) and len({step.lane for step in group.steps}) == group.size


def _events(engine: Engine, run: Run, lines: dict[str, Line]) -> Iterator[Event]:
    job, masks, now = lines[run.id], Shown(engine, run).masks, engine.clock.now()
    undoes = lines.get(run.undoes) if isinstance(run, Task) else None
    if undoes:
        what, other = "Sent to undo", undoes
    elif sender := lines.get(run.parent):
        what, other = "Sent by", sender
    else:
        what, other = "Sent by a job that is gone" if run.parent else "Sent from outside any job", None
    yield Event(moment(run.sent_at or run.time), job, PENDING, what, other, _merged(run))
    last = run.history[-1] if run.history and run.ended and isinstance(run, Task) else None
    # The attempt that ended it is told as its end. After a Resolve or a Revoke, the two differ.
    final = last if last and str(last.error) == str(run.error) else None
    for attempt in run.history:
        if attempt is not final and (attempt.error or not run.has_members):
            what = "An attempt failed" if attempt.error else "An attempt returned"
            what = what if attempt.worker else "An attempt was interrupted"
            yield Event(moment(attempt.ended), job, RETRY, what, None, masks.error(attempt.error))
    if not run.ended:
        what = {STARTED: "Under way", PENDING: "Waiting"}.get(run.state, "Waiting for its next attempt")
        due = f"Due {relative(run.due, now)}" if run.phase in (Phase.LATER, Phase.BACKOFF) else ""
        yield Event(moment(now), job, run.state, what, None, due)
    elif run.succeeded:
        what = "Succeeded" if final or run.has_members else "Resolved by hand"
        took = f"In {span(final.took / SECOND)} on {final.worker}" if final and not run.has_members else ""
        yield Event(moment(run.time), job, run.state, what + ", and so has undone" * bool(undoes), undoes, took)
    else:
        yield Event(moment(run.time), job, run.state, "Failed" if run.state == FAILURE else "Revoked", None, job.error)


def _merged(run: Run) -> str:
    """Only their number is stored."""
    skipped = run.skipped if isinstance(run, Task) else 0
    if not (merged := max(run.counts.duplicates, skipped)):
        return ""
    return f"{number_of(merged, 'more call')} merged into it" + f", {skipped:,} after it had succeeded" * bool(skipped)
