"""Sends one of Celery's own canvases on, once the job behind one of its messages has ended."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from celery import Task as PlainTask
from celery import shared_task, signature
from celery.app.task import Context
from celery.backends.base import BaseKeyValueStoreBackend
from celery.exceptions import Ignore
from celery.utils.nodenames import gethostname

from ..compat import internals
from ..errors import ResultUnavailable, StoreUnavailable
from ..machine import attempts, single
from ..machine.attempts import Outcome
from ..machine.members import error_of
from ..machine.transaction import Transaction
from ..model import codec
from ..model.interests import Member, load_member
from ..model.retry import RetryPolicy
from ..model.rows import FAILURE, REVOKED, SUCCESS, Lane, Phase
from ..model.runs import Record, Relay, Task
from ..model.specs import Kind
from .engine import Done, Engine
from .monitoring import Events
from .requests import apply_edits, traced_id

_POLICY = RetryPolicy(wait=1, max_wait=60, attempts=1500)  # A day of outage of the broker or result backend.
# For the library's plain tasks. tenant-schemas-celery asks every task which databases to switch, and expects an answer.
OWN_TASK = {"base": PlainTask, "ignore_result": True, "get_tenant_databases": staticmethod(tuple)}


@shared_task(name=Kind.RELAY.task, **OWN_TASK)  # type: ignore[untyped-decorator]
def _as_task(work: Callable[[], None]) -> None:
    """Never sent, only traced: tracing libraries take the context of a message from the task that sends it."""
    work()


def send_on(
    engine: Engine,
    relay: Relay,
    events: Events | None,
    is_eager: bool,
    cached: Sequence[Record] = (),
    then: Callable[[Transaction], None] | None = None,
) -> Done[bool]:
    """`cached` and `then` are as for an Execution."""
    try:
        member = load_member(engine.store.parts(relay.id, [single.SLOT])[single.SLOT].data)
        request = Context(engine.decode(relay.request, is_call=True), is_eager=is_eager)
        request.delivery_info = {"is_eager": is_eager, "priority": Lane.parse(relay.lane).options.get("priority")}
        job = next((each for each in cached if each.id == member.run), None) or engine.read(member.run)
        if isinstance(job, Task) and job.canvas:
            apply_edits(request, engine.decode(job.canvas))
        # The job has been traced under the message's id, so Celery's tools must not hear of that id again.
        request.traced = isinstance(job, Task) and bool(job.history) and traced_id(engine, job) == request.id
        if events := None if request.traced else events:
            events.received(request.id, Kind.RELAY.task, (request.task, member.run), {}, vars(request))
        with engine.scopes.entered(relay.scope):
            outcome = _tell_celery(engine, member, request) if is_eager else _traced(engine, relay, member, request)
        if events:
            events.outcome(request.id, outcome)
    except StoreUnavailable:
        outcome = Outcome(Phase.BACKOFF, counts=False)
    except Exception as error:
        wait = None if is_eager else _POLICY.delay(error, relay.attempts + 1)
        outcome = Outcome(
            Phase.FAILED if wait is None else Phase.BACKOFF, error=codec.dump_error(error), delay=wait or 0
        )
    finish = partial(attempts.finish, claimed=relay, outcome=outcome)
    return engine.patiently(lambda: engine.transact(finish, [relay], last=then))


def _traced(engine: Engine, relay: Relay, member: Member, request: Any) -> Outcome:
    def work() -> None:
        outcomes.append(_tell_celery(engine, member, request))

    outcomes: list[Outcome] = []
    headers = codec.loads(relay.headers or "{}")
    own = {"id": request.id, "headers": headers, "delivery_info": request.delivery_info, "ignore_result": True}
    own.update(argsrepr=repr((request.task, member.run)), kwargsrepr="{}", shadow=None, hostname=gethostname())
    own["properties"] = {"delivery_tag": f"{relay.id} {member.ended}"}  # The same if this has to be done again.
    tracer = internals.plain_tracer(engine.app.tasks[Kind.RELAY.task])
    traced = tracer(relay.id if request.traced else request.id, (work,), {}, {**headers, **own})
    if not outcomes:
        raise traced.info.retval
    return outcomes[0]


def _tell_celery(engine: Engine, member: Member, request: Any) -> Outcome:
    task, failure = engine.app.tasks[request.task], error_of(member)
    keep = not request.ignore_result and (not request.is_eager or task.store_eager_result)
    followers: list[tuple[Any, dict[str, Any]]] = [(sig, {}) for sig in request.callbacks or ()]
    followers += [(sig, {"chain": request.chain[:-1]}) for sig in (request.chain or ())[-1:]]
    state, value = member.state, None
    if keep and not request.traced and isinstance(task.backend, BaseKeyValueStoreBackend):
        task.backend.forget(request.id)  # An id can be sent again after a success, which these never overwrite.
    if state == SUCCESS:
        try:
            value = engine.decode(member.result)
        except ResultUnavailable as error:
            if request.chord or not all(sig.get("immutable") for sig, _ in followers):
                state, failure = FAILURE, codec.dump_error(error)
    if state == SUCCESS:
        # Celery's result is stored first, as storing it twice is harmless and sending twice is not.
        if keep:
            task.backend.store_result(request.id, value, SUCCESS, request=request)
        lineage = {"parent_id": request.id, "root_id": request.root_id or request.id}
        for sig, options in followers:
            follower = signature(sig, app=engine.app)
            (follower.apply if request.is_eager else follower.apply_async)((value,), **lineage, **options)
        task.backend.mark_as_done(request.id, value, request, store_result=False)
        return Outcome(Phase.SUCCEEDED, member.result)
    keep = keep or task.store_errors_even_if_ignored
    if state != REVOKED:
        task.backend.mark_as_failure(request.id, codec.load_error(failure), failure.traceback, request, keep)
        return Outcome(Phase.FAILED, error=failure)
    if not failure.is_a(Ignore):
        task.backend.mark_as_revoked(request.id, failure.message, request, keep)
    return Outcome(Phase.CANCELLED, error=failure)
