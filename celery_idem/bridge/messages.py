"""The two kinds of message that reach an idempotent task: a wake-up, and a call from plain Celery."""

import time
from contextvars import ContextVar
from typing import Any

from celery.exceptions import InvalidTaskError
from celery.utils.functional import maybe_list
from kombu.serialization import registry
from kombu.utils.functional import LRUCache

from ..compat import consuming, internals
from ..compat.publishing import HEADER
from ..machine.attempts import CRASHES, Outcome
from ..machine.lifecycle import revocation
from ..model.rows import Phase
from ..runtime.background import log
from ..runtime.current import running, slots
from ..runtime.engine import Engine
from ..runtime.monitoring import announce
from ..runtime.slices import Slice
from . import native
from .slots import Slots
from .wakes import Wake

PAUSE = 1  # Seconds before a call that could not be stored goes back to its queue.

in_slice: ContextVar[dict[str, Any] | None] = ContextVar("in_slice", default=None)  # Its wake-up.
_CALL = "celery_idem_call"
_deaths = LRUCache(1000)  # How often the process died that was storing a message, by its id.


class Receiver(internals.Traced):
    """The part of IdempotentTask that a worker sees."""

    Strategy = "celery_idem.bridge.messages:strategy"

    def idem_routing(self) -> dict[str, Any]:
        """Where `send_task` sends a message for a task that it knows."""
        return dict(Engine.of(self.app).configs[self.name].routing)

    def idem_receive(self, id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        """Runs in the pool, once for each message."""
        engine = Engine.of(self.app)
        try:
            if HEADER in request:
                _run_slice(engine, request[HEADER])
            else:
                deaths, serializer = request.pop(_CALL)
                native.adopt_message(engine, self.name, args, kwargs, request, serializer, deaths >= CRASHES)
        except Exception as error:
            log.warning("Message %s for %s was cut short: %r", id, self.name, error, exc_info=HEADER in request)
            if HEADER not in request:
                time.sleep(PAUSE)
            return internals.traced(error)
        return internals.traced()

    def idem_tracer(self, id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        """Celery's own tracer, for one job. A result backend that is down must not end the slice."""
        try:
            if request.get("stamps") and _revoke_by_stamps(request["stamps"]):
                return internals.traced()
            return self.celery_tracer(id, args, kwargs, request)
        except Exception as error:
            log.exception("Celery could not report on %s[%s]", self.name, id)
            return internals.traced(error)


def _revoke_by_stamps(stamps: dict[str, Any]) -> bool:
    """As Celery discards a message with a stamp that was given to `revoke_by_stamped_headers`."""
    run, revoked = running.get(), (in_slice.get() or {}).get("revoked_stamps", {})
    values = ((name, value) for name in revoked for value in maybe_list(stamps.get(name)) or ())
    if not (run and any(value in (maybe_list(revoked[name]) or ()) for name, value in values)):
        return False
    run.record(Outcome(Phase.CANCELLED, error=revocation(run.job), counts=False))
    announce(run.engine, run.job.id, None)
    return True


def _run_slice(engine: Engine, wake: dict[str, Any]) -> None:
    reset, outside = in_slice.set(wake), slots.set(wake["slots"])
    try:
        engine.transactions.tidy()
        Slice(engine, wake, wake["worker"]).run()
    finally:
        in_slice.reset(reset)
        slots.reset(outside)
        engine.transactions.tidy()


def strategy(task: Any, app: Any, consumer: Any, **_: Any) -> Any:
    """The worker's parent hands each of a task's messages to what this returns."""
    # A wake-up that is kept would be delivered again, and would hold up a cold shutdown.
    task.acks_late = False
    sharing = vars(consumer).setdefault("idem_slots", Slots(Engine.of(app), consumer))

    def handle(message: Any, body: Any, ack: Any, reject: Any, callbacks: Any) -> None:
        try:
            if HEADER in (message.headers or ()):
                request = Wake.received(task, consumer, message, body, ack, reject)
                bucket = request.prepare(consumer)
            else:
                # Its countdown and the task's rate limit apply to the job, so the message waits for neither.
                request, bucket = Call.received(task, consumer, message, body, ack, reject), None
                serializer = registry.type_to_name.get(message.content_type)
                request.request_dict[_CALL] = _deaths.get(request.id, 0), serializer
                request.delivery_info["queue"] = consuming.lasting_queue(consumer, message)
        except Exception as error:  # Any other error would stop this worker, and then the next.
            raise InvalidTaskError(f"A message for {task.name} is malformed: {error!r}") from None
        if bucket or not isinstance(request, Wake):
            request.queue_up(consumer, callbacks, bucket)
        elif sharing.absorbs(request):
            request.acknowledge()
        else:
            sharing.watch(request)
            request.queue_up(consumer, callbacks, None)

    return handle


class Call(consuming.Message):
    """A message from plain Celery. It is the only copy of its job, so the broker keeps it until the store has it."""

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.acknowledged = True  # Or Celery would do that now.
        super().on_accepted(pid, time_accepted)
        self.acknowledged = False

    def on_end(self, cause: BaseException | str | None, dying: bool) -> None:
        if isinstance(cause, BaseException):
            _deaths[self.id] = _deaths.get(self.id, 0) + 1
        if cause is None:
            self.acknowledge()
        else:
            self.reject(requeue=True)
