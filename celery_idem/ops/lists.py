"""Jobs as the lines of a list."""

import math
from collections.abc import Sequence
from datetime import datetime
from time import monotonic

from msgspec import Struct

from ..api.queries import Cursor, Selection
from ..api.standins import remembered
from ..errors import OutcomeUnknown
from ..machine.transaction import list_parts
from ..model.interests import load_member
from ..model.records import load_run
from ..model.rows import FAILURE, MEMBER_STATES, STATES, Index, Lane, Phase
from ..model.runs import Flow, Run, Task
from ..runtime.engine import Engine
from ..stores import Part
from . import words
from .masks import Shown
from .words import CAP, Count, moment, relative

ROWS = 50
DEPTH = 8


class Line(Struct):
    id: str
    task: str
    queue: str
    state: str
    time: datetime | None  # When it ended, was queued or is due. None while it runs.
    when: str
    arguments: str
    error: str
    attempts: int
    undone: bool
    scope: str | None
    progress: "Progress | None" = None  # From a task's latest checkpoint.


class Progress(Struct):
    done: float
    total: float | None

    def __str__(self) -> str:
        done, total = (f"{round(number or 0, 2):,}" for number in (self.done, self.total))
        return f"{done} done" if self.total is None else f"{done} of {total}"


def progress(record: Run) -> Progress | None:
    return Progress(*record.progress) if isinstance(record, Task) and record.progress else None


def line(engine: Engine, record: Run, shown: Shown | None = None) -> Line:
    shown, lane = shown or Shown(engine, record), Lane.parse(record.lane)
    time = None if record.phase is Phase.RUNNING else moment(record.time)
    when = relative(record.time, engine.clock.now()) if time else "running"
    call = _outline(record) if isinstance(record, Flow) else shown.call
    more = shown.error, record.attempts, isinstance(record, Task) and record.undone, record.scope or None
    return Line(record.id, lane.task, lane.queue, record.state, time, when, call, *more, progress(record))


def _outline(flow: Flow) -> str:
    """What tells flows apart in a list, as they have no arguments."""
    names = [Lane.parse(step.lane).task.removeprefix("celery_idem.") for step in flow.steps]
    return ", ".join(names) or (words.jobs(flow.size) if flow.size else "")


def read(engine: Engine, ids: Sequence[str]) -> list[Run]:
    """Those of these jobs that still exist, in the same order."""
    rows = engine.store.read(ids := list(dict.fromkeys(filter(None, ids))))
    return [load_run(rows[id]) for id in ids if id in rows and Index.parse(rows[id].index).phase in STATES]


def first(selection: Selection, limit: int | None = ROWS, seconds: float = math.inf) -> tuple[list[Run], Cursor | None]:
    """The first jobs that are found in about this time, and where to go on if there may be more."""
    found: list[Run] = []
    last, deadline = None, monotonic() + seconds
    for place, record in selection.places():
        matches = record and (not selection.where or selection.where(record))
        if matches and len(found) == limit:
            return found, last
        last = place
        if record and matches:
            found.append(record)
        if selection.where and monotonic() > deadline:
            return found, last
    return found, None


def counted(selection: Selection, seconds: float = math.inf) -> Count:
    if selection.where:
        found, more = first(selection, CAP, seconds)
        return Count(len(found), bool(more))
    return Count.sum(Count(number, number == CAP) for number in selection.counts(CAP))


def members(engine: Engine, flow: Run, tag: str = "", after: int = -1) -> tuple[list[Line], int | None]:
    """A page of a flow's members, and the position to go on from."""
    parts = list_parts(engine.store, flow.id, [tag] if tag else MEMBER_STATES, after, ROWS + 1)
    found = [line(engine, record) for record in runs_of(engine, parts[:ROWS])]
    return found, parts[ROWS - 1].position if len(parts) > ROWS else None


def runs_of(engine: Engine, parts: Sequence[Part]) -> list[Run]:
    """The members in these parts, as their flow remembers them."""
    found = [load_member(part.data) for part in parts]
    rows = engine.store.read([member.run for member in found])
    return [remembered(member, load_run(rows[member.run]) if member.run in rows else None) for member in found]


def culprit(engine: Engine, flow: Run) -> Run | None:
    """The step, at any depth, that a flow has failed on. One with an unknown outcome comes before the others."""
    run = flow
    for _ in range(DEPTH):
        if not (run.has_members and run.counts.failed):
            break
        failed = [load_member(part.data) for part in engine.store.tagged(run.id, FAILURE, -1, 2 * ROWS)]
        failed.sort(key=lambda member: not (member.error and member.error.is_a(OutcomeUnknown)))
        if not (failed and (member := engine.read(failed[0].awaited)) and member.phase in STATES):
            break
        run = member
    return run if run is not flow and run.phase is Phase.FAILED else None
