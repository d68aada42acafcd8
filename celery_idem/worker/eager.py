"""Runs jobs in the process that sent them: `task_always_eager`, `.apply()` and the test fixture."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from celery.app import trace

from ..engine import Engine, joined, local_jobs
from ..machine import gates, jobs, runs
from ..machine.txn import Txn
from ..record import WAITING, Kind, Order, Phase, Record
from .current import running
from .slices import run_claimed

RERUNS = 100  # A job that snoozes or sends itself without end is left waiting after this many runs.
_NOTHING = nullcontext()


def eagerly(engine: Engine, here: bool = False, sent: Sequence[Order] = ()) -> AbstractContextManager[None]:
    """In eager mode, or with `here`: run the jobs that the block makes ready, as it ends."""
    if (here or engine.app.conf.task_always_eager) and not joined.get():
        return _running_here(engine, [order.id for order in sent])
    return _NOTHING


@contextmanager
def _running_here(engine: Engine, queue: list[str]) -> Iterator[None]:
    reset = local_jobs.set(queue)
    try:
        yield
        # As in Celery's eager mode, no countdown or backoff is waited for.
        runs_of: Counter[str] = Counter()
        for id in queue:
            if runs_of[id] < RERUNS:
                runs_of[id] += run_here(engine, id)
    finally:
        local_jobs.reset(reset)


def run_here(engine: Engine, id: str) -> bool:
    """Run a waiting job, whenever it is due."""

    def take(tx: Txn, token: str) -> Record | None:
        job = tx.get(id)
        if not job or job.phase not in WAITING or tx.get(gates.pause_id(job.task)):
            return None
        if job.kind is not Kind.TASK and job.phase is not Phase.READY:
            jobs.schedule(tx, job, tx.now)
            return None
        return runs.take(tx, job, token)

    with engine.leases.hold() as token:
        job = engine.transact(partial(take, token=token)).value
        if job:
            outside = running.set(None)
            try:
                run_claimed(engine, job, lambda task: eager_tracer(engine, task), limited=False, is_eager=True)
            finally:
                running.reset(outside)
    return job is not None


def eager_tracer(engine: Engine, name: str) -> object:
    return trace.build_tracer(name, engine.app.tasks[name], eager=True, app=engine.app)
