"""`current_job()`: a body's handle on its own job, and through it on its batch."""

from functools import cached_property
from typing import Any

from ..errors import IdemError
from ..machine.batch import Feed
from ..machine.interests import ancestors
from ..machine.transaction import Transaction
from ..model.keys import digest
from ..model.runs import Run
from ..model.specs import Kind
from ..runtime.current import running
from ..runtime.execution import Execution
from .batch import OpenBatch
from .job import Job


class CurrentJob(Job[Any]):
    def __init__(self, run: Execution) -> None:
        job = run.job
        super().__init__(run.engine, job.id, job)
        self._job = job
        self.attempt = job.attempts + 1
        self.idempotency_key = digest(job.key, job.effect or job.seed)

    def _read(self) -> Run:
        # The record of an atomic direct call is still in its caller's transaction.
        return self._engine.read(self._id) or self._job

    @cached_property
    def batch(self) -> OpenBatch | None:
        """The batch that this job, or the flow that it is in, is a member of."""

        def nearest(tx: Transaction) -> str | None:
            above = ancestors(tx, tx.get(self._job.id, Run) or self._job, open_only=True)
            return next((flow.id for flow in above if flow.kind is Kind.BATCH), None)

        id = self._engine.transact(nearest).value
        return OpenBatch(self._engine, Feed(batch=id)) if id else None


def current_job() -> CurrentJob:
    """The running job, with `.attempt`, `.idempotency_key` and `.batch`."""
    run = running.get()
    if not run:
        raise IdemError("No job is running here. Call the task or use .delay(); task.run() is the bare function.")
    return CurrentJob(run)
