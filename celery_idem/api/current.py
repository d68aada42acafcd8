"""`current_job()`: a body's handle on its own job, and through it on its batch."""

from functools import cached_property
from typing import Any

from ..errors import IdemError
from ..machine.batch import Feed
from ..machine.interests import batches_of
from ..model.keys import digest
from ..model.runs import Run
from ..runtime.checkpoints import Checkpoints
from ..runtime.current import running
from ..runtime.execution import Execution
from .batch import OpenBatch
from .job import Job


class CurrentJob(Job[Any]):
    def __init__(self, run: Execution) -> None:
        job = run.job
        super().__init__(run.engine, job.id, job)
        self._run, self._job = run, job

    @property
    def attempt(self) -> int:
        return self._run.job.attempts + 1

    @property
    def idempotency_key(self) -> str:
        return digest(self._job.key, self._job.effect or self._job.seed)

    @property
    def cursor(self) -> Any:
        """The latest cursor that a checkpoint has saved, in this attempt or an earlier one. At first None."""
        return Checkpoints.of(self._run).cursor

    def checkpoint(self, cursor: Any = None, done: float | None = None, total: float | None = None) -> None:
        """Save the job's place and progress. Raises Cancelled once the job has been revoked."""
        Checkpoints.of(self._run).make(cursor, done, total)

    def _read(self) -> Run:
        # The record of an atomic direct call is still in its caller's transaction.
        return self._engine.read(self._id) or self._job

    @cached_property
    def batch(self) -> OpenBatch | None:
        """The batch that this job, or the flow that it is in, is a member of. If there are several, all of them."""
        ids = self._engine.transact(lambda tx: batches_of(tx, tx.get(self._job.id, Run) or self._job)).value
        return OpenBatch(self._engine, [Feed(batch=id) for id in ids]) if ids else None


def current_job() -> CurrentJob:
    """The running job, with `.attempt`, `.idempotency_key`, `.batch`, `.cursor` and `.checkpoint()`."""
    run = running.get()
    if not run:
        raise IdemError("No job is running here. Call the task or use .delay(); task.run() is the bare function.")
    return CurrentJob(run)
