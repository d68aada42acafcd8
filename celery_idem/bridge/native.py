"""Takes in what plain Celery sends: its canvases, `send_task`, `task_id=`, and `self.replace()`.

Such a message has an id and followers of its own, while its job may be shared with other senders. So it becomes
a relay: a small flow that waits for the job, and then does what Celery's tracer would have done.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn
from uuid import uuid4

from celery import canvas, current_app, shared_task
from celery.backends.rpc import RPCBackend
from celery.exceptions import ImproperlyConfigured, WorkerLostError
from celery.utils.functional import maybe_list
from msgspec.structs import replace as replace_fields

from ..api.flows import Compiler, Flow, NotIdempotent
from ..api.job import Job
from ..compat import internals
from ..errors import BadArguments, IdemError, StoreRefused, StoreUnavailable
from ..machine import lifecycle, values
from ..machine.lookup import find
from ..machine.transaction import Transaction
from ..model import codec
from ..model.headers import ALIAS, PROPERTIES
from ..model.housekeeping import RevokedId
from ..model.keys import PER_CALL, as_id, digest, message_key, scoped
from ..model.rows import SECOND, Lane, Phase
from ..model.runs import Replaced
from ..model.specs import DEFAULT_TTL, Failure, JobSpec, Kind, Sender
from ..runtime.calls import TICK, Numbering, TaskConfig, add_headers, always_new, is_watched, lineage, properties_of
from ..runtime.current import Calls, numbering, running
from ..runtime.engine import Engine
from ..runtime.execution import Replacing
from ..runtime.relay import OWN_TASK
from ..runtime.sending import send
from . import beat, chains

_LINEAGE = ("root_id", "parent_id")
REVOKED_FOR = 3 * 3600  # As long as a worker remembers a revoked id.

# The option of `apply_async`, and what Celery calls it in a request.
_CANVAS = {
    "task_id": "id",
    "link": "callbacks",
    "link_error": "errbacks",
    "chain": "chain",
    "chord": "chord",
    "group_id": "group",
    "group_index": "group_index",
    "root_id": "root_id",
    "parent_id": "parent_id",
    "reply_to": "reply_to",
    "ignore_result": "ignore_result",
    "replaced_task_nesting": "replaced_task_nesting",
}


def is_native(options: Mapping[str, Any]) -> bool:
    keys = ("task_id", "parent_id", "link", "link_error", "chain", "chord")
    return bool(options) and any(options.get(key) for key in keys)


def adopt(
    engine: Engine,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    here: bool = False,
    delivered: Mapping[str, Any] | None = None,
    error: Exception | None = None,
) -> Job[Any]:
    """Send a job and its relay. If the message was `delivered`, no sender is left to raise an error to."""
    config = engine.configs[name]
    passed_on = bool(delivered or options.get("parent_id"))  # By the broker or by the step before, perhaps twice.
    options = {**lineage(), **{key: value for key, value in options.items() if value or key not in _LINEAGE}}
    request = _request(config, options)
    id = request["id"]
    message = digest(id, name, str(request.get("replaced_task_nesting") or 0))
    number, maybe_a_copy = _numbering(delivered)
    this_send = digest(number(message))
    try:
        if error:
            spec = _refused(config, this_send, args, kwargs, error)
        else:
            spec = config.spec(args, kwargs, options, number if options.get("task_id") else numbering())
            spec = chains.checked(engine, spec, options, request, this_send if passed_on else None)
    except BadArguments as bad:
        if not passed_on:
            raise
        spec = _refused(config, this_send, args, kwargs, bad)
    if type(retries := options.get("retries")) is int and 0 < retries < 2**31:
        spec.attempts = retries
    if spec.error:
        with suppress(BadArguments):  # The job must not lose its tenant if a person retries it.
            spec.scope = engine.scopes.of(options)
    headers = {"root_id": options.get("root_id") or id, **(options.get("headers") or {}), ALIAS: id}
    if delivered:
        spec.headers = codec.dumps(headers, what="The headers")
    else:
        spec.announced = id if config.task.key is PER_CALL and is_watched() else ""
        add_headers(engine.app, spec, args, kwargs, {**options, "headers": headers})
        if isinstance(config.task.backend, RPCBackend) and not request["ignore_result"]:
            with engine.app.producer_or_acquire(options.get("producer")) as producer:
                config.task.backend.on_task_call(producer, id)  # Declares the queue for the reply.
    if passed_on and engine.transact(lambda tx: tx.peek(digest("revoked", id), RevokedId)).value:
        spec = replace_fields(spec, key=this_send, unscoped="", expires_in=None, expires_at=1, delay=0, at=0)

    if not any(options.get(key) for key in ("parent_id", "chain", "chord", "group_id")):
        spec.sender = Sender.BULK  # It is no step of a canvas, so it may move its job.
    lane, call = Lane.parse(spec.lane), scoped(digest(message, spec.args), spec.scope)
    routing = {key: value for key, value in lane.options.items() if "time_limit" not in key}
    relay = JobSpec(key=message_key(id), kind=Kind.RELAY, steps=(spec,), ttl=spec.ttl, fingerprint=call + this_send)
    relay.lane, relay.headers = str(Lane(Kind.RELAY.task, lane.queue, {**routing, "via": name})), spec.headers
    relay.scope = spec.scope
    relay.args = codec.dumps(request, options.get("serializer") or config.task.serializer, f"The canvas of {name}")
    if passed_on:
        relay.id = as_id(this_send)
        if any(request.get(key) for key in ("callbacks", "errbacks", "chain", "chord")):
            relay.ttl = DEFAULT_TTL  # However soon its job is forgotten, a second copy must not fork the canvas.
    if maybe_a_copy and (found := engine.transact(lambda tx: tx.holder(relay.key)).value):
        relay.id = found.id if found.fingerprint.startswith(call) else relay.id
    if TICK in headers and spec.id:
        relay.id = as_id(digest(spec.id))  # The message of a second beat finds the relay of the first.
    job = Job.of(engine, relay, *send(engine, [relay], here))
    job.id = id
    return job


def _numbering(delivered: Mapping[str, Any] | None) -> tuple[Numbering, bool]:
    """Tells an id that is sent again, which is a new call, from a send that is repeated after a fault.

    Each message in Redis has a tag that stays with it. RabbitMQ only says that one may have been delivered before,
    which is the second value.
    """
    if run := running.get():
        return run.calls, False
    sender = internals.worker_task()
    request = dict(delivered) if delivered else vars(sender.request) if sender else {}
    if isinstance(tag := (request.get("properties") or {}).get("delivery_tag"), str):
        return request.setdefault("_idem_calls", Calls(digest(str(request["id"]), tag))), False
    return always_new, bool(request.get("redelivered") or (request.get("delivery_info") or {}).get("redelivered"))


def _request(config: TaskConfig, options: Mapping[str, Any]) -> dict[str, Any]:
    """What the relay needs of the message."""
    app = config.task.app
    request = {theirs: options[ours] for ours, theirs in _CANVAS.items() if options.get(ours) is not None}
    request = {"ignore_result": config.task.ignore_result, "reply_to": app.thread_oid, **request, "task": config.name}
    request["correlation_id"] = request["id"] = str(request.get("id") or uuid4())
    for links in ("callbacks", "errbacks"):
        request[links] = [canvas.maybe_signature(sig, app, clone=True) for sig in maybe_list(request.get(links)) or ()]
    for callback in request["callbacks"]:
        callback.freeze()  # So that a relay which runs twice sends the same message twice.
    return request


def _refused(config: TaskConfig, key: str, args: Any, kwargs: Any, error: Exception) -> JobSpec:
    """A job that fails at once, and keeps the call for whoever looks into it."""
    args = args if isinstance(args, list | tuple) else [args]
    text = codec.dump_result((args, kwargs if isinstance(kwargs, Mapping) else {}), config.task.serializer, config.name)
    if isinstance(error, StoreRefused):
        text = codec.unavailable(error)
    try:
        lane = config.lane(args, kwargs, {})
    except Exception:  # A router can trip over the same arguments.
        lane = str(Lane(config.name, config.task.app.conf.task_default_queue))
    return JobSpec(
        key=key, lane=lane, args=text, names=config.parameters.positional[: len(args)], error=codec.dump_error(error)
    )


def adopt_message(
    engine: Engine,
    name: str,
    args: Any,
    kwargs: Any,
    request: Mapping[str, Any],
    serializer: str | None = None,
    hopeless: bool = False,
) -> None:
    """Store a delivered message: as a failed job, if it is `hopeless` or makes no sense."""
    try:
        options = {**_options(engine, name, args, kwargs, request), "serializer": serializer}
        error = WorkerLostError("Working out its key kills the process") if hopeless else None
        with engine.scopes.entered(None):  # Only its header can give a message a scope.
            adopt(engine, name, args, kwargs, options, delivered=request, error=error)
    except StoreUnavailable:
        raise
    except Exception as unusable:
        options = {"task_id": request["id"], "reply_to": request.get("reply_to")}
        options["scope"] = request.get(engine.scopes.header) or None
        adopt(engine, name, args, kwargs, options, delivered=request, error=unusable)


def _options(engine: Engine, name: str, args: Any, kwargs: Any, request: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `apply_async` that would have made this message."""
    options = {ours: request.get(theirs) for ours, theirs in _CANVAS.items()}
    options.update(retries=request.get("retries"), eta=request.get("eta"), expires=request.get("expires"))
    options["time_limit"], options["soft_time_limit"] = request.get("timelimit") or (None, None)
    kept = ("argsrepr", "kwargsrepr", "shadow", "ignore_result", "root_id", "parent_id", "stamped_headers", "stamps")
    headers = {key: request[key] for key in (*kept, "replaced_task_nesting") if request.get(key) is not None}
    if properties := properties_of(request.get("properties") or {}):
        headers[PROPERTIES] = properties
    options["headers"] = beat.marked({**internals.custom_headers(request), **headers})
    if (scope := (options["headers"] or {}).get(engine.scopes.header)) is not None:
        options["scope"] = scope or None
    delivery = request.get("delivery_info") or {}
    options["priority"] = delivery.get("priority") or None
    # A sender that does not know the task routes it as Celery would. Any other queue was its own choice.
    queue, amqp = delivery.get("queue") or delivery.get("routing_key"), engine.app.amqp
    if queue in amqp.queues and queue != amqp.router.route({}, name, args, kwargs)["queue"].name:
        options["queue"] = queue
    return options


def revoke_ahead(engine: Engine, ids: Sequence[str]) -> None:
    """Remember revoked ids that are no jobs yet. A later step of a canvas becomes one without passing the broker."""

    def decide(tx: Transaction) -> None:
        for id in ids:
            tx.create_own(RevokedId, digest("revoked", id)).due += REVOKED_FOR * SECOND

    engine.transact(decide)


def as_replacement(sig: Any, request: Any) -> Any:
    """Check a replacement as Celery does, and tell its tasks how deep they are."""
    nesting = {"replaced_task_nesting": request.replaced_task_nesting + 1}
    if not isinstance(sig, canvas.Signature):
        return sig.set(**nesting) if isinstance(sig, Flow) else sig
    if "chord" in sig.options:
        raise ImproperlyConfigured("A signature replacing a task must not be part of a chord")
    if sig.subtask_type == "chain":
        if not sig.tasks:
            raise ImproperlyConfigured("Cannot replace with an empty chain")
        for task in sig.tasks:
            task.set(**nesting)
    return sig.set(**nesting)


def replace(engine: Engine, sig: Any) -> NoReturn:
    run = running.get()
    if not run:
        raise IdemError("self.replace() can only be called while the task runs as a job")
    replaced = Replacing("Replaced by another task")
    try:
        replaced.spec = Compiler(engine, run.calls).spec(sig)
    except NotIdempotent:
        if not isinstance(sig, canvas.Signature):
            raise
        job = run.job
        lane = Lane.parse(job.lane)
        whole = canvas.chain(sig, replacement_returned.s(job.id, job.seed).set(queue=lane.queue))
        whole.link_error(replacement_failed.s(id=job.id, run=job.seed).set(queue=lane.queue))
        # Sent before the job is parked: a crash in between sends it again, where the other order would lose it.
        if run.config.task.request.is_eager:
            value = sig.apply().get(disable_sync_subtasks=False)
            replaced.result = codec.dump_result(value, engine.app.conf.result_serializer, run.config.name)
        else:
            whole.apply_async()
    raise replaced


def _end_replaced(id: str, run: str, result: str, error: Failure | None) -> None:
    def decide(tx: Transaction) -> bool:
        job = find(tx, id)
        if isinstance(job, Replaced) and job.seed == run and not job.step and job.phase is Phase.PARKED:
            if error:
                lifecycle.fail(tx, job, values.masked(tx, job, error))
            else:
                lifecycle.succeed(tx, job, values.store(tx, job, "result", result))
        return bool(job and job.seed == run and job.phase is Phase.RUNNING)

    engine = Engine.of()
    while engine.patiently(lambda: engine.transact(decide)).value:
        time.sleep(0.05)  # The replacement has overtaken the record of the run that sent it.


# Messages in brokers have the names of these two tasks.
_OWN = {**OWN_TASK, "acks_late": True, "reject_on_worker_lost": True}


@shared_task(name="celery_idem.away_returned", **_OWN)  # type: ignore[untyped-decorator]
def replacement_returned(value: Any, id: str, run: str) -> None:
    _end_replaced(id, run, codec.dump_result(value, current_app.conf.result_serializer, "a replacement"), None)


@shared_task(name="celery_idem.away_failed", **_OWN)  # type: ignore[untyped-decorator]
def replacement_failed(*failure: Any, id: str, run: str) -> None:
    """Celery passes the request, error and traceback, or only an id from a worker that lacks this task."""
    error = failure[1] if len(failure) > 1 else IdemError(f"Its replacement {failure[0]} failed")
    _end_replaced(id, run, "", codec.dump_error(error))
