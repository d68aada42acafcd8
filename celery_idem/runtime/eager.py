"""Runs jobs in the process that sent them: `task_always_eager`, `.apply()` and the test fixture."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from ..compat import internals
from ..machine import attempts
from ..machine.limiter import pause_id
from ..machine.schedule import schedule
from ..machine.transaction import Transaction
from ..model import codec
from ..model.interests import load_member
from ..model.rows import PENDING, WAITING, Phase
from ..model.runs import Record, Run
from ..model.workflows import Workflow
from . import eventloop
from .current import running
from .engine import Engine, joined, local_jobs
from .slices import run_claimed

RERUNS = 100  # A job that snoozes or sends itself without end is left waiting after this many runs.
MEMBERS = 100_000
_NOTHING = nullcontext(False)


def eagerly(engine: Engine, here: bool = False) -> AbstractContextManager[bool]:
    """In eager mode, or with `here`: run the jobs that the block makes ready, as it ends. Gives whether it will."""
    if joined.get():
        return _NOTHING
    if here or engine.app.conf.task_always_eager:
        return _running_here(engine, [])
    # As in Celery, what a job sends under `.apply()` goes to the workers.
    return _NOTHING if local_jobs.get() is None else _running_here(engine, None)


def run_here(ids: Sequence[str]) -> None:
    """Inside `eagerly`, run these jobs first, even if the block has not made them ready."""
    if (queue := local_jobs.get()) is not None:
        queue[:0] = ids


@contextmanager
def _running_here(engine: Engine, queue: list[str] | None) -> Iterator[bool]:
    reset = local_jobs.set(queue)
    try:
        yield queue is not None
        if queue and asyncio._get_running_loop():  # The ORM cannot run in this thread.
            eventloop.blocking_loop(engine, partial(_run_all, engine, queue))
        elif queue:
            _run_all(engine, queue)
    finally:
        local_jobs.reset(reset)


def _run_all(engine: Engine, queue: list[str]) -> None:
    """As in Celery's eager mode, no countdown or backoff is waited for."""
    visits: Counter[str] = Counter()
    ran: Counter[str] = Counter()
    for id in queue:
        visits[id] += 1
        if ran[id] >= RERUNS:
            continue
        with engine.leases.hold() as token:
            job, members = engine.transact(partial(_take, id=id, token=token, descend=visits[id] == 1)).value
            queue += members
            if job:
                ran[id] += not isinstance(job, Workflow)  # It has a pass for each step, and a limit of its own.
                outside = running.set(None)
                try:
                    run_claimed(engine, job, partial(_tracer, engine), limited=False, is_eager=True)
                finally:
                    running.reset(outside)


def _take(tx: Transaction, id: str, token: str, descend: bool) -> tuple[Run | None, list[str]]:
    """Take a waiting job, whenever it is due. Of a flow, name the members: some may have been waiting before it."""
    job = tx.get(id, Run)
    if job and job.phase is Phase.PARKED and descend:
        members = [load_member(part.data) for part in tx.tagged(job.id, [PENDING], -1, MEMBERS)]
        return None, [member.awaited for member in members]
    if not job or job.phase not in WAITING or tx.peek(pause_id(job.task), Record):
        return None, []
    if job.has_members and job.phase is not Phase.READY:
        schedule(tx, job, tx.now)
        return None, []
    return attempts.take(tx, job, token), []


def _tracer(engine: Engine, name: str) -> Any:
    return internals.new_tracer(engine.app.tasks[name], eager=True)


def propagate(engine: Engine, ids: Iterable[str]) -> None:
    """With `task_eager_propagates`, raise the error of the first of these jobs that failed."""
    if engine.app.conf.task_eager_propagates:
        for job in map(engine.read, ids):
            if job and job.phase is Phase.FAILED and job.error:
                raise codec.load_error(job.error)
