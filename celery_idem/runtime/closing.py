"""Tells Celery's signals and result backend of the ends that no tracer sees.

An application that keeps a row for each published task would otherwise show a merged call as queued for ever, and
`AsyncResult(job.id)` would wait for ever on a job that was revoked or has replaced itself.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from celery import signals, states
from celery.app.task import Context
from celery.exceptions import TaskRevokedError

from ..compat import internals
from ..errors import IdemError
from ..machine import steps
from ..machine.transaction import Transaction
from ..model import codec
from ..model.rows import Lane
from ..model.runs import Batch, Flow, Run, Task
from ..model.specs import JobSpec
from .background import log
from .current import running
from .requests import traced_id

if TYPE_CHECKING:
    from .engine import Engine


def close(engine: "Engine", unclosed: Iterable[JobSpec | Run]) -> None:
    """Takes calls that will never run, and runs that have just ended."""
    run, watched = running.get(), bool(signals.task_postrun.receivers)
    for each in unclosed:
        try:
            if isinstance(each, Task) and not (run and run.reports(each)):
                _report(engine, each)
            elif isinstance(each, JobSpec) and watched:
                _send(engine, each, each.announced, states.IGNORED, None)
            elif isinstance(each, Flow) and watched:
                close(engine, _never_sent(engine, each))
        except Exception:
            log.exception("Cannot tell Celery how job %s ended", each.id)


def _report(engine: "Engine", job: Task) -> None:
    task, stores = engine.app.tasks.get(job.task), bool(job.sent and engine.app.conf.result_backend)
    if not task or not (stores or job.announced):
        return
    id, value = traced_id(engine, job), codec.load_error(job.error) if job.error else _decoded(engine, job.result, None)
    if job.announced:
        _send(engine, job, id, job.state, value)
    if stores and not codec.loads(job.headers or "{}").get("ignore_result", task.ignore_result):
        value = TaskRevokedError(str(value)) if job.state == states.REVOKED else value
        task.backend.store_result(id, value, job.state, request=Context(id=id, task=job.task))


def _never_sent(engine: "Engine", flow: Flow) -> list[JobSpec]:
    def candidates(tx: Transaction) -> Iterator[JobSpec]:
        yield from (spec for name, spec in (flow.callbacks or {}).items() if name not in flow.fired)
        if not isinstance(flow, Batch):
            step = steps.reader(tx, flow)
            yield from map(step, range(flow.reached, flow.size))
            yield from filter(None, (step(at).undo for at in getattr(flow, "undos", ()) if at < flow.reached))

    calls = engine.transact(lambda tx: [call for spec in candidates(tx) for call in spec.announced_calls()]).value
    sent = engine.store.read([call.id for call in calls]) if calls else {}
    return [call for call in calls if not sent.get(call.id)]


def _decoded(engine: "Engine", text: str, default: Any) -> Any:
    with suppress(IdemError):
        return engine.decode(text)
    return default


def _send(engine: "Engine", call: JobSpec | Task, id: str, state: str, value: Any) -> None:
    """Receivers count on a `task_prerun` first, and may clear context variables that belong to the caller."""

    def send() -> None:
        # `is_eager` keeps Celery's Django support from closing the caller's connections.
        request = {**headers, "headers": headers, "id": id, "args": args, "kwargs": kwargs, "is_eager": True}
        with internals.as_current(task, request):
            signals.task_prerun.send(task, task_id=id, task=task, args=args, kwargs=kwargs)
            signals.task_postrun.send(task, task_id=id, task=task, args=args, kwargs=kwargs, retval=value, state=state)

    if task := engine.app.tasks.get(Lane.parse(call.lane).task):
        (args, kwargs), headers = _decoded(engine, call.args, ([], {})), codec.loads(call.headers or "{}")
        copy_context().run(send)
