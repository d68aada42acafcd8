"""Sends one of Celery's own canvases on, once the job behind one of its messages has ended."""

from contextlib import suppress
from typing import Any

from celery import signature
from celery.app.task import Context
from celery.exceptions import Ignore

from .. import codec
from ..engine import Engine
from ..errors import ResultUnavailable, StoreUnavailable
from ..machine import runs
from ..machine.members import error_of
from ..machine.runs import Outcome
from ..machine.txn import unstash
from ..record import FAILURE, SUCCESS, Member, Phase, Record, load_member
from ..retry import RetryPolicy
from .events import Events

_POLICY = RetryPolicy(wait=1, max_wait=60, attempts=1500)  # A day of outage of the broker or result backend.


def send_on(engine: Engine, relay: Record, events: Events | None, is_eager: bool) -> None:
    try:
        member = load_member(engine.store.parts(relay.run, ["0"])["0"].data)
        request = Context(engine.decode(unstash(engine.store, relay, "args")), is_eager=is_eager)
        request.delivery_info = {"is_eager": is_eager}
        outcome = _tell_celery(engine, member, request)
        if events:
            events.outcome(request.id, outcome)
    except StoreUnavailable:
        outcome = Outcome(Phase.BACKOFF, counts=False)
    except Exception as error:
        wait = None if is_eager else _POLICY.delay(error, relay.attempts + 1)
        outcome = Outcome(
            Phase.FAILED if wait is None else Phase.BACKOFF, error=codec.dump_error(error), delay=wait or 0
        )
    engine.patiently(lambda: engine.transact(lambda tx: runs.finish(tx, relay, outcome), [relay]))


def _tell_celery(engine: Engine, member: Member, request: Any) -> Outcome:
    task = engine.app.tasks[request.task]
    keep = not request.ignore_result and (not request.is_eager or task.store_eager_result)
    if member.state == SUCCESS:
        value = None
        with suppress(ResultUnavailable):
            value = engine.decode(member.result)
        # Celery's result is stored first, as storing it twice is harmless and sending twice is not.
        if keep:
            task.backend.store_result(request.id, value, SUCCESS, request=request)
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        for sig, options in [
            *((sig, {}) for sig in request.callbacks or ()),
            *((sig, {"chain": request.chain[:-1]}) for sig in (request.chain or ())[-1:]),
        ]:
            follower = signature(sig, app=engine.app)
            (follower.apply if request.is_eager else follower.apply_async)((value,), **lineage, **options)
        task.backend.mark_as_done(request.id, value, request, store_result=False)
        return Outcome(Phase.SUCCEEDED, member.result)
    failure = error_of(member)
    if member.state == FAILURE:
        keep = keep or task.store_errors_even_if_ignored
        task.backend.mark_as_failure(request.id, codec.load_error(failure), failure.traceback, request, keep)
        return Outcome(Phase.FAILED, error=failure)
    if not failure.is_a(Ignore):
        task.backend.mark_as_revoked(request.id, failure.message, request, keep)
    return Outcome(Phase.CANCELLED, error=failure)
