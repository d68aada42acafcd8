"""`get_job`: finds a job by its id, or by the call that would send it."""

from functools import partial
from types import EllipsisType
from typing import Any
from uuid import UUID

from celery import Celery

from ..errors import JobNotFound
from ..machine import submit
from ..model.rows import Lane
from ..model.runs import Relay
from ..runtime.calls import always_new
from ..runtime.engine import Engine
from ..runtime.outbox import undelivered
from .flows import Compiler, Flow, app_of
from .job import Job


def get_job(
    what: str | UUID | Flow | dict[str, Any], app: Celery | None = None, *, scope: str | EllipsisType | None = ...
) -> Job[Any]:
    """The job with this id, or the latest run of this signature's or flow's key. Nothing is sent.

    Raises JobNotFound if there is none, or if it is not in the scope that is named.
    """
    if not isinstance(what, Flow | dict):
        return _by_id(Engine.of(app), str(what), scope)
    engine = Engine.of(app or app_of(what))
    options: dict[str, Any] = {} if scope is ... else {"scope": scope}
    spec = Compiler(engine, always_new, announces=False).spec(what, **options)
    if sent := [each for entry in undelivered(engine) for each in entry.specs if each.key == spec.key]:
        return Job(engine, sent[-1].id, sent=sent[-1], in_outbox=partial(_is_undelivered, engine, sent[-1].id))
    if not (run := engine.transact(partial(submit.latest, key=spec.key)).value):
        hint = " Each of its calls is a job of its own, so keep the id." if spec.numbered else ""
        raise JobNotFound(f"There is no job of {Lane.parse(spec.lane).task} with this call's key.{hint}")
    return Job(engine, run.id, run)


def _by_id(engine: Engine, id: str, scope: str | EllipsisType | None) -> Job[Any]:
    job: Job[Any] = Job(engine, id)
    if not isinstance(job.snapshot, Relay):  # Its sender knows a relay by its message's id.
        job.id = job.snapshot.id
    if scope is not ... and job.scope != (engine.scopes.named(scope) or None):
        raise JobNotFound(f"There is no job {id} in the scope {scope!r}")
    return job


def _is_undelivered(engine: Engine, id: str) -> bool:
    return any(spec.id == id for entry in undelivered(engine) for spec in entry.specs)
