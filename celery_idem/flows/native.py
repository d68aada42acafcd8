"""Takes in what plain Celery sends: its canvases, `send_task`, `task_id=`, and `self.replace()`.

Such a message has an id and followers of its own, while its job may be shared with other senders. So it becomes
a relay: a small flow that waits for the job, and then does what Celery's tracer would have done.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn
from uuid import uuid4

from celery import canvas, current_app, shared_task
from celery.app.task import Context
from celery.utils.functional import maybe_list

from .. import codec
from ..engine import Engine
from ..errors import BadArguments, DamagedRecord, IdemError, KeyConflict
from ..job import Job
from ..keys import digest, stored_id
from ..machine import jobs
from ..machine.txn import Txn
from ..orders import add_headers
from ..record import Failure, Kind, Lane, Order, Phase
from ..send import send
from ..worker.current import numbering, running
from ..worker.run import Replaced
from .canvas import Compiler, NotIdempotent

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
    return bool(options) and any(options.get(key) for key in ("task_id", "link", "link_error", "chain", "chord"))


def adopt(
    engine: Engine,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Mapping[str, Any],
    here: bool = False,
    delivered: bool = False,
) -> Job[Any]:
    """Send a job and its relay. If the message was `delivered`, no sender is left to raise an error to."""
    plan, app = engine.plans[name], engine.app
    request = {theirs: options[ours] for ours, theirs in _CANVAS.items() if options.get(ours) is not None}
    request = {"ignore_result": plan.task.ignore_result, "reply_to": app.thread_oid, **request, "task": name}
    id = request["correlation_id"] = request["id"] = str(request.get("id") or uuid4())
    for links in ("callbacks", "errbacks"):
        request[links] = [canvas.maybe_signature(sig, app, clone=True) for sig in maybe_list(request.get(links)) or ()]
    for callback in request["callbacks"]:
        callback.freeze()  # So that a relay which runs twice sends the same message twice.
    message = digest(id, name, str(request.get("replaced_task_nesting") or 0))
    try:
        # Without an id from its sender, the call is numbered like any other.
        order = plan.order(
            args, kwargs, options, (lambda call: message + call) if "task_id" in options else numbering()
        )
    except BadArguments as error:
        if not delivered and not any(key in options for key in ("parent_id", "chord")):
            raise
        text = codec.dump_result((args, kwargs), plan.task.serializer, name)
        order = Order(text, plan.parameters.positional[: len(args)], id=message, lane=plan.lane((), {}, options))
        order.error = codec.dump_error(error)
    add_headers(order, args, kwargs, {**options, "headers": {**(options.get("headers") or {}), ALIAS: id}})

    lane = Lane.parse(order.lane)
    routing = {key: value for key, value in lane.options.items() if "time_limit" not in key}
    relay = Order(id=stored_id(id), kind=Kind.RELAY, steps=(order,), ttl=order.ttl, fingerprint=message + order.id)
    relay.lane = str(Lane(Kind.RELAY.task, lane.queue, {**routing, "via": name}))
    relay.args = codec.dumps(request, plan.task.serializer, f"The canvas of {name}")
    relay.stamp = digest(message, order.id)[:16] if delivered else ""
    # One id can stand for other work: after `self.replace()`, or when a sender reuses it.
    if (found := engine.read(relay.id)) and found.fingerprint != relay.fingerprint:
        relay.id = digest(relay.fingerprint)
    try:
        receipt = send(engine, [relay], here)
    except (KeyConflict, DamagedRecord):
        relay.id = digest(relay.fingerprint)
        receipt = send(engine, [relay], here)
    job = receipt.job(engine, relay)
    job.id = id
    return job


ALIAS = "celery_idem_message"


def adopt_message(engine: Engine, name: str, args: Any, kwargs: Any, request: Mapping[str, Any]) -> None:
    options = {ours: request.get(theirs) for ours, theirs in _CANVAS.items()}
    options.update({key: request.get(key) for key in ("expires", "argsrepr", "kwargsrepr", "shadow")})
    options["time_limit"], options["soft_time_limit"] = request.get("timelimit") or (None, None)
    options["headers"] = Context(request).headers
    delivery = request.get("delivery_info") or {}
    options["priority"] = delivery.get("priority") or None
    # A sender that does not know the task routes it as Celery would. Any other queue was its own choice.
    queue, amqp = delivery.get("routing_key"), engine.app.amqp
    if queue in amqp.queues and queue != amqp.router.route({}, name, args, kwargs)["queue"].name:
        options["queue"] = queue
    adopt(engine, name, args, kwargs, options, delivered=True)


def replace(engine: Engine, sig: Any) -> NoReturn:
    run = running.get()
    if not run:
        raise IdemError("self.replace() can only be called while the task runs as a job")
    replaced = Replaced("Replaced by another task")
    try:
        replaced.order = Compiler(engine, run.calls).order(sig)
    except NotIdempotent:
        if not isinstance(sig, dict):
            raise
        job = run.job
        lane = Lane.parse(job.lane)
        whole = canvas.chain(sig, away_returned.s(job.id, job.run).set(queue=lane.queue))
        whole.link_error(away_failed.s(job.id, job.run).set(queue=lane.queue))
        # Sent before the job is parked: a crash in between sends it again, where the other order would lose it.
        if run.plan.task.request.is_eager:
            value = sig.apply().get(disable_sync_subtasks=False)
            replaced.result = codec.dump_result(value, engine.app.conf.result_serializer, run.plan.name)
        else:
            whole.apply_async()
    raise replaced


def _end_away(id: str, run: str, result: str, error: Failure | None) -> None:
    def decide(tx: Txn) -> bool:
        job = tx.get(id)
        if job and job.run == run and job.kind is Kind.AWAY and job.phase is Phase.PARKED:
            if error:
                jobs.fail(tx, job, error)
            else:
                jobs.succeed(tx, job, result)
        return bool(job and job.run == run and job.phase is Phase.RUNNING)

    engine = Engine.of()
    while engine.patiently(lambda: engine.transact(decide)).value:
        time.sleep(0.05)  # The replacement has overtaken the record of the run that sent it.


@shared_task(name="celery_idem.away_returned", acks_late=True, reject_on_worker_lost=True)  # type: ignore[untyped-decorator]
def away_returned(value: Any, id: str, run: str) -> None:
    _end_away(id, run, codec.dump_result(value, current_app.conf.result_serializer, "a replacement"), None)


@shared_task(name="celery_idem.away_failed")  # type: ignore[untyped-decorator]
def away_failed(request: Any, error: BaseException, traceback: Any, id: str, run: str) -> None:
    _end_away(id, run, "", codec.dump_error(error))
