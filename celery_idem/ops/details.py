"""All that is known of one job: why it waits, its attempts, and the jobs that it has to do with."""

from datetime import datetime

from msgspec import Struct

from ..machine.limiter import is_ordered
from ..model.interests import load_member
from ..model.limiters import PLACED
from ..model.rows import ENDED, PENDING, SECOND, Lane, Phase
from ..model.runs import Batch, BatchStatus, Chain, Flow, Replaced, Run, Task
from ..model.specs import Kind, LimitSpec
from ..model.workflows import Workflow
from ..runtime.engine import Engine
from ..runtime.waker import place
from . import lists, search, words, workflows
from .lists import Line, line
from .masks import Shown
from .overview import Overview
from .tree import Node, Tree, size_of
from .words import CAP, Count, moment, relative, span

RELATED = 10


class Try(Struct):
    ended: datetime
    took: str
    worker: str
    error: str
    traceback: str


class Details(Struct):
    job: Line
    ended: bool
    why: str
    result: str
    traceback: str
    duplicates: int
    skipped: int  # Calls that its success has answered.
    outcome_unknown: bool
    history: list[Try]
    sender: Line | None  # The job or flow that sent it.
    flows: list[Line]  # Any others that wait for it, or saw it fail.
    batches: list[Line]  # Those that it opened.
    undo: Line | None
    undoes: Line | None
    successor: Line | None  # The next run of its key.
    failed_step: Line | None
    waits_for: list[Line]  # The jobs that have its limit's places, or its key.
    status: BatchStatus | None
    tree: Node | None


def details(engine: Engine, id: str) -> tuple[Run, Details]:
    record = search.by_id(engine, id)
    shown, is_flow = Shown(engine, record, brief=False), record.has_members and not isinstance(record, Workflow)
    job, masks = line(engine, record, shown), shown.masks
    history, trace = [], ""
    for attempt in reversed(record.history):
        error = attempt.error
        trace = (error.traceback or trace) if error and attempt.took else ""
        took = span(attempt.took / SECOND) if attempt.took else "lost"
        history.append(Try(moment(attempt.ended), took, attempt.worker, masks.error(error), masks.traceback(trace)))

    def related(*ids: str) -> list[Line]:
        return [line(engine, run) for run in lists.read(engine, ids[:RELATED])]

    def one(id: str) -> Line | None:
        return next(iter(related(id)), None)

    task, step = record if isinstance(record, Task) else Task(), lists.culprit(engine, record)
    return record, Details(
        job=job,
        ended=record.phase in ENDED,
        why=why(engine, record),
        result=shown.result,
        traceback=masks.traceback(record.error.traceback) if record.error else "",
        duplicates=record.counts.duplicates,
        outcome_unknown=record.unknown,
        history=history[::-1],
        skipped=task.skipped,
        sender=one(record.parent),
        flows=related(*(tie.flow for tie in record.interests if tie.slot and tie.flow != record.parent)),
        batches=related(*task.batches),
        undo=one(task.undo),
        undoes=one(task.undoes),
        successor=one(record.next),
        failed_step=line(engine, step) if step else None,
        waits_for=related(record.after, *_holders(engine, task)),
        status=record.status if isinstance(record, Flow) else None,
        tree=Tree(engine).node(record) if is_flow else None,
    )


def _holders(engine: Engine, task: Task) -> list[str]:
    if task.phase is not Phase.HELD or not task.places:
        return []
    return [part.name for part in engine.store.tagged(task.places[-1].id, PLACED, -1, RELATED)]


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
    if job.phase is Phase.FAILED and (step := lists.culprit(engine, job)) and step.unknown:
        return (
            "One of its steps was interrupted and may have had its effect. Find out, then resolve or retry that step."
        )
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
        stalled = f" No worker is taking jobs from the queue {queue}." * (queue in overview.stalled)
        return _why_held(engine, job.places[-1]) + stalled
    if job.phase is Phase.LATER and isinstance(job, Task) and job.deadline > job.due > overview.now:
        latest = relative(job.deadline, overview.now)
        return f"It waits for its calls to stop. It is due {due}, and {latest} at the latest if they go on."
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
    return f"It waits for {flow.counts.open:,} of its {size_of(flow):,} members."
