"""Sends `task_postrun` for each id that a publish signal has announced, and that no tracer will report on.

An application that keeps a row for each task would otherwise show a merged call, or a step of a chain that has
failed before it, as queued for ever.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from celery import signals, states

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
    for each in unclosed if signals.task_postrun.receivers else ():
        try:
            if isinstance(each, JobSpec):
                _send(engine, each, each.announced, states.IGNORED, None)
            elif isinstance(each, Flow):
                close(engine, _never_sent(engine, each))
            elif isinstance(each, Task) and not ((run := running.get()) and run.reports(each)):
                value = codec.load_error(each.error) if each.error else _decoded(engine, each.result, None)
                _send(engine, each, traced_id(engine, each), each.state, value)
        except Exception:
            log.exception("Cannot send task_postrun for job %s", each.id)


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
