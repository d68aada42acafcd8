"""Lists of jobs, and all that is known of one: why it waits, its attempts, and its flow as a tree."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice

from msgspec import Struct

from ..api.job import get_job, remembered
from ..api.queries import Cursor, Selection, cursor
from ..machine import steps
from ..machine.limiter import is_ordered
from ..machine.transaction import MissingPart, list_parts
from ..model.interests import load_member
from ..model.limiters import PLACED
from ..model.records import load_run
from ..model.rows import ENDED, FAILURE, MEMBER_STATES, PENDING, REVOKED, SECOND, STATES, SUCCESS, Lane, Phase
from ..model.runs import Batch, BatchStatus, Chain, Flow, Replaced, Run, Task
from ..model.specs import JobSpec, Kind, LimitSpec
from ..model.workflows import Workflow
from ..runtime.engine import Engine
from ..runtime.waker import place
from ..stores import Part
from . import words, workflows
from .masks import Shown
from .overview import Overview
from .words import CAP, Count, moment, relative, span

ROWS = 50
SHORT_ID = 8
WIDTH = 10  # Members drawn of one flow.
NODES = 80  # Beyond this many, nested flows are drawn closed.
DEPTH = 8
UNSENT = "UNSENT"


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
    scope: str | None = None


class Try(Struct):
    ended: datetime
    took: str
    worker: str
    error: str
    traceback: str


class Node(Struct):
    task: str
    kind: str
    state: str
    id: str = ""  # Empty if there is no record to open.
    members: "list[Node]" = []
    earlier: int = 0  # How many members are left out, before and after those.
    later: int = 0
    undone: bool = False


class Details(Struct):
    job: Line
    ended: bool
    why: str
    result: str
    traceback: str
    duplicates: int
    outcome_unknown: bool
    history: list[Try]
    flows: list[Line]  # Those that wait for it, or saw it fail.
    batches: list[Line]  # Those that it opened.
    undo: Line | None
    status: BatchStatus | None
    tree: Node | None


def line(engine: Engine, record: Run, shown: Shown | None = None) -> Line:
    shown, lane = shown or Shown(engine, record), Lane.parse(record.lane)
    time = None if record.phase is Phase.RUNNING else moment(record.time)
    when = relative(record.time, engine.clock.now()) if time else "running"
    call = _outline(record) if isinstance(record, Flow) else shown.call
    return Line(
        record.id,
        lane.task,
        lane.queue,
        record.state,
        time,
        when,
        call,
        shown.error,
        record.attempts,
        record.scope or None,
    )


def _outline(flow: Flow) -> str:
    """What tells flows apart in a list, as they have no arguments."""
    names = [Lane.parse(step.lane).task.removeprefix("celery_idem.") for step in flow.steps]
    return ", ".join(names) or (words.jobs(flow.size) if flow.size else "")


def searched(selection: Selection, text: str) -> Selection:
    """Narrow a selection to the jobs that show this text. What is masked cannot be searched for."""

    def shows(record: Run) -> bool:
        shown = Shown(selection.engine, record)
        error = shown.error if not record.has_members else ""
        # A few digits are part of some id by chance.
        by_id = len(text) >= SHORT_ID and record.id.startswith(text)
        return by_id or text.lower() in f"{record.task}({shown.call}) {error}".lower()

    return replace(selection, where=shows) if text else selection


def lines(selection: Selection, limit: int | None = ROWS, reads: int | None = None) -> tuple[list[Line], Cursor | None]:
    """The first jobs among at most `reads` records, and where to go on if there are more."""
    found: list[Line] = []
    last = None
    for number, record in enumerate(selection.scan()):
        if len(found) == limit or number == reads:
            return found, last
        last = cursor(record)
        if not selection.where or selection.where(record):
            found.append(line(selection.engine, record))
    return found, None


def counted(selection: Selection) -> Count:
    return Count.sum(Count(number, number == CAP) for number in selection.counts(CAP))


def members(engine: Engine, flow: Run, tag: str = "", after: int = -1) -> tuple[list[Line], int | None]:
    """A page of a flow's members, and the position to go on from."""
    parts = list_parts(engine.store, flow.id, [tag] if tag else MEMBER_STATES, after, ROWS + 1)
    found = [line(engine, record) for record in _remembered(engine, parts[:ROWS])]
    return found, parts[ROWS - 1].position if len(parts) > ROWS else None


def _remembered(engine: Engine, parts: Sequence[Part]) -> list[Run]:
    found = [load_member(part.data) for part in parts]
    rows = engine.store.read([member.run for member in found])
    return [remembered(member, load_run(rows[member.run]) if member.run in rows else None) for member in found]


def details(engine: Engine, id: str) -> tuple[Run, Details]:
    record = get_job(id, engine.app).snapshot
    shown, is_flow = Shown(engine, record, brief=False), record.has_members and not isinstance(record, Workflow)
    job, text = line(engine, record, shown), shown.masks.text
    history, trace = [], ""
    for attempt in reversed(record.history):
        error = attempt.error
        trace = (error.traceback or trace) if error and attempt.took else ""
        took = span(attempt.took / SECOND) if attempt.took else "lost"
        message = f"{error.type}: {text(error.message)}" if error else ""
        history.append(Try(moment(attempt.ended), took, attempt.worker, message, text(trace)))

    def related(ids: Sequence[str]) -> list[Line]:
        runs = map(load_run, engine.store.read(ids[:WIDTH]).values())
        return [line(engine, run) for run in runs if run.phase in STATES]

    return record, Details(
        job=job,
        ended=record.phase in ENDED,
        why=text(why(engine, record)),
        result=shown.result,
        traceback=text(record.error.traceback) if record.error else "",
        duplicates=record.counts.duplicates,
        outcome_unknown=record.unknown,
        history=history[::-1],
        flows=related([interest.flow for interest in record.interests if interest.slot]),
        batches=related(record.batches if isinstance(record, Task) else ()),
        undo=next(iter(related([record.undo] if isinstance(record, Task) and record.undo else ())), None),
        status=record.status if isinstance(record, Flow) else None,
        tree=_Tree(engine).node(record) if is_flow else None,
    )


def why(engine: Engine, job: Run) -> str:
    """Why a job has not ended, or what it needs from a person."""
    if job.unknown:
        return "It was interrupted and may have had its effect. Find out, then resolve or retry it."
    if isinstance(job, Workflow) and (reason := workflows.why(engine, job)):
        return reason
    if job.being_undone:
        return "It is being undone, and cannot run again until its undo has succeeded."
    if job.phase is Phase.FAILED and is_ordered(job):
        return "It holds its ordered line until it is retried, resolved or revoked."
    if job.phase in ENDED:
        return ""
    if job.phase is Phase.NEXT:
        return f"It starts after job {job.after}, which has the same key."
    if job.revoked:
        return "It was revoked, and ends once what has begun has finished."
    if job.phase is Phase.PARKED or job.kind is Kind.BATCH:
        return _why_parked(engine, job)
    overview, queue = Overview(engine), Lane.parse(job.lane).queue
    due = relative(job.due, overview.now)
    if job.phase is Phase.RUNNING:
        return "Its worker has gone silent, so another will take over." if job.due < overview.now else ""
    if job.task in overview.paused:
        return f"The task {job.task} is paused."
    if job.phase is Phase.HELD and isinstance(job, Task) and job.places:
        return _why_held(engine, job.places[-1])
    if job.due > overview.now:
        return f"It is backing off, and is tried again {due}." if job.phase is Phase.BACKOFF else f"It is due {due}."
    if queue in overview.stalled:
        return f"No worker is taking jobs from the queue {queue}."
    (ahead,) = engine.store.count([(place(job.lane)[0], 0, job.due)], CAP)
    if ahead:
        return f"It waits for a worker on the queue {queue}, behind {words.jobs(Count(ahead, ahead == CAP))}."
    return f"It is next for a free worker that listens on the queue {queue} and knows its task."


def _why_held(engine: Engine, limit: LimitSpec) -> str:
    first = limit.ordered and engine.store.tagged(limit.id, PLACED, -1, 1)
    if first and (ahead := engine.read(first[0].name)):
        if ahead.phase is Phase.FAILED:
            return f"It is in line behind {ahead}, which has failed. Retry, resolve or revoke that job."
        return f"It waits its turn in an ordered line, which is at {ahead}."
    limits = [f"{limit.concurrency} at a time"] * bool(limit.concurrency)
    limits += [f"one start every {span(limit.interval / SECOND)}"] * bool(limit.interval)
    return f"It waits its turn under a limit: {' and '.join(limits)}."


def _why_parked(engine: Engine, flow: Run) -> str:
    if isinstance(flow, Batch) and not flow.closed:
        return "Its producer has not closed it yet."
    if isinstance(flow, Replaced) and not flow.step:
        return "It waits for the plain Celery tasks that replaced it."
    if isinstance(flow, Chain) and flow.cause:
        return "It waits for a step to be undone."
    if not flow.counts.open:
        return "It waits for a worker that knows its next task."
    if isinstance(flow, Chain):
        step = f"step {flow.cursor:,} of {flow.size:,}"
        waits = [load_member(part.data).batch_wait for part in engine.store.tagged(flow.id, PENDING, -1, 1)]
        return f"It waits for the batches that {step} opened." if any(waits) else f"It waits for {step}."
    return f"It waits for {flow.counts.open:,} of its {_size(flow):,} members."


def _size(flow: Run) -> int:
    return flow.size if isinstance(flow, Flow) else flow.counts.members


class _Tree:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._room = engine, NODES

    def node(self, record: Run, depth: int = 0) -> Node:
        node = Node(record.task, record.kind.value, record.state, record.id if record.version else "")
        node.undone = isinstance(record, Task) and record.undone
        if not record.has_members or self._room <= 0 or depth > DEPTH:
            return node
        store, parts = self._engine.store, list[Part]()
        if isinstance(record, Chain):
            node.earlier = max(0, min(record.cursor - 1 - WIDTH // 2, record.size - WIDTH))
            parts = list_parts(store, record.id, MEMBER_STATES, node.earlier - 1, WIDTH)
        elif not isinstance(record, Batch):
            # What went wrong comes first in the choice of the few that are drawn.
            states = (FAILURE, PENDING, REVOKED, SUCCESS)
            wanted = (part for state in states for part in store.tagged(record.id, state, -1, WIDTH))
            parts = sorted(islice(wanted, WIDTH), key=lambda part: part.position)
        self._room -= len(parts)
        node.members = [self.node(member, depth + 1) for member in _remembered(self._engine, parts)]
        if isinstance(record, Chain):
            positions = range(node.earlier + len(parts), min(node.earlier + WIDTH, record.size))
            node.members += [self._unsent(step, depth + 1) for step in self._steps(record, positions)]
        node.later = _size(record) - node.earlier - len(node.members)
        return node

    def _steps(self, chain: Chain, positions: range) -> list[JobSpec]:
        try:
            return self._engine.transact(lambda tx: list(map(steps.reader(tx, chain), positions))).value
        except MissingPart:
            return []

    def _unsent(self, step: JobSpec, depth: int) -> Node:
        self._room -= 1
        drawn = step.steps[:WIDTH] if self._room > 0 and depth <= DEPTH else ()
        inner = [self._unsent(member, depth + 1) for member in drawn]
        return Node(
            Lane.parse(step.lane).task, step.kind.value, UNSENT, members=inner, later=len(step.steps) - len(inner)
        )
