"""Sends Celery's worker events for each job, since the worker's parent only sees messages."""

from typing import Any

from celery import Celery
from celery.utils.saferepr import saferepr

from .. import codec
from ..background import log
from ..machine.runs import Outcome
from ..record import Phase
from .run import Run


class Events:
    def __init__(self, app: Celery, worker: str) -> None:
        self._app, self._worker = app, worker

    def send(self, kind: str, id: str, **fields: Any) -> None:
        try:
            with self._app.events.default_dispatcher(hostname=self._worker) as dispatcher:
                dispatcher.send(kind, uuid=id, **fields)
        except Exception as error:
            log.warning("Cannot send the event %s for job %s: %r", kind, id, error)

    def started(self, run: Run) -> None:
        try:
            request, (args, kwargs) = run.request(), run.arguments()
        except Exception:
            request, args, kwargs = {}, [], {}
        self.send(
            "task-received",
            run.job.id,
            name=request.get("shadow") or run.plan.name,
            args=request.get("argsrepr") or saferepr(tuple(args), 1024),
            kwargs=request.get("kwargsrepr") or saferepr(kwargs, 1024),
            root_id=request.get("root_id"),
            parent_id=request.get("parent_id"),
            retries=run.job.attempts,
        )
        self.send("task-started", run.job.id)

    def ended(self, run: Run) -> None:
        if run.outcome and run.done and run.done.value:
            self.outcome(run.job.id, run.outcome)

    def outcome(self, id: str, outcome: Outcome) -> None:
        error = outcome.error
        if outcome.phase is Phase.SUCCEEDED:
            self.send("task-succeeded", id, result=codec.printable(outcome.result, 1024), runtime=outcome.took / 1e6)
        elif outcome.phase is Phase.CANCELLED:
            self.send("task-revoked", id, terminated=False, signum=None, expired=False)
        elif outcome.phase is not Phase.PARKED:
            kind = "task-failed" if outcome.phase is Phase.FAILED else "task-retried"
            self.send(kind, id, exception=str(error or "Snooze"), traceback=error.traceback if error else "")
