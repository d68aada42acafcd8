"""Tells those who watch Celery about each job, since a worker's parent only sees messages."""

from typing import Any

from billiard.einfo import ExceptionInfo
from celery import Celery, signals
from celery.app.task import Context
from celery.utils.saferepr import saferepr

from ..compat import internals
from ..machine.attempts import Outcome
from ..model import codec
from ..model.rows import Phase
from ..model.runs import Task
from .background import log
from .engine import Engine
from .execution import Execution


class Events:
    def __init__(self, app: Celery, worker: str) -> None:
        self._app, self._worker = app, worker

    def send(self, kind: str, id: str, **fields: Any) -> None:
        try:
            with self._app.events.default_dispatcher(hostname=self._worker) as dispatcher:
                dispatcher.send(kind, uuid=id, **fields)
        except Exception as error:
            log.warning("Cannot send the event %s for job %s: %r", kind, id, error)

    def started(self, run: Execution) -> None:
        try:
            request, (args, kwargs) = run.request(), run.arguments()
        except Exception:
            request, args, kwargs = {}, [], {}
        self.received(request.get("id", run.job.id), run.config.name, args, kwargs, request)

    def received(self, id: str, name: str, args: Any, kwargs: Any, request: dict[str, Any]) -> None:
        self.send(
            "task-received",
            id,
            name=request.get("shadow") or name,
            args=request.get("argsrepr") or saferepr(tuple(args), 1024),
            kwargs=request.get("kwargsrepr") or saferepr(kwargs, 1024),
            root_id=request.get("root_id"),
            parent_id=request.get("parent_id"),
            retries=request.get("retries", 0),
        )
        self.send("task-started", id)

    def ended(self, run: Execution) -> None:
        if run.outcome and run.done and run.done.value:
            self.outcome(run.id, run.outcome)

    def outcome(self, id: str, outcome: Outcome) -> None:
        error = outcome.error
        if outcome.phase is Phase.SUCCEEDED:
            self.send("task-succeeded", id, result=codec.printable(outcome.result, 1024), runtime=outcome.took / 1e6)
        elif outcome.phase is Phase.CANCELLED:
            self.send("task-revoked", id, terminated=False, signum=None, expired=False)
        elif outcome.phase is not Phase.PARKED:
            kind = "task-failed" if outcome.phase is Phase.FAILED else "task-retried"
            self.send(kind, id, exception=str(error or "Snooze"), traceback=error.traceback if error else "")


def are_enabled(dispatcher: Any) -> bool:
    """Without `-E`, a worker's dispatcher is still enabled, for its heartbeats."""
    return bool(dispatcher and dispatcher.enabled and (not dispatcher.groups or "task" in dispatcher.groups))


def announce(engine: Engine, id: str, events: Events | None) -> None:
    """Do what Celery does for a task that ends outside its tracer: one that is killed, revoked or has expired."""
    try:
        job = engine.read(id)
        if type(job) is not Task or not job.error or job.task not in engine.app.tasks:
            return
        run = Execution(engine, job)
        id = run.id
        if events:
            events.outcome(id, Outcome(job.phase, error=job.error))
        task, (args, kwargs), error = run.config.task, run.arguments(), codec.load_error(job.error)
        request = Context(run.request(args=args, kwargs=kwargs))
        keep = not request.ignore_result or task.store_errors_even_if_ignored
        if job.phase is Phase.CANCELLED:
            task.backend.mark_as_revoked(id, job.error.message, request, keep)
            signals.task_revoked.send(task, request=request, terminated=False, signum=None, expired=not job.revoked)
        elif job.phase is Phase.FAILED:
            task.backend.mark_as_failure(id, error, None, request, keep)
            try:
                raise error
            except Exception:
                info = ExceptionInfo()
            with internals.as_current(task, vars(request)):
                task.on_failure(error, id, args, kwargs, info)
                signals.task_failure.send(
                    task, task_id=id, exception=error, args=args, kwargs=kwargs, traceback=info.tb, einfo=info
                )
    except Exception:
        log.exception("Cannot tell Celery how job %s ended", id)
