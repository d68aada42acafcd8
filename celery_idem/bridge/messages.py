"""The two kinds of message that reach an idempotent task: a wake-up, and a call from plain Celery."""

import threading
import time
from contextvars import ContextVar
from typing import Any

from celery.exceptions import InvalidTaskError, TimeLimitExceeded, WorkerLostError
from celery.utils.functional import maybe_list
from kombu.serialization import registry
from kombu.utils.functional import LRUCache

from ..compat import internals
from ..compat.publishing import HEADER
from ..machine.attempts import CRASHES, Outcome
from ..machine.lifecycle import revocation
from ..model.keys import nonce
from ..model.rows import Lane, Phase
from ..runtime import forks
from ..runtime.background import log
from ..runtime.current import running, slots
from ..runtime.engine import Engine
from ..runtime.leases import Lease, is_alive
from ..runtime.monitoring import Events, announce, are_enabled
from ..runtime.recovery import recover
from ..runtime.slices import SHAREABLE, Slice
from . import native

REPORTER = "celery_idem reporter"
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
                request.delivery_info["queue"] = internals.lasting_queue(consumer, message)
        except Exception as error:  # Any other error would stop this worker, and then the next.
            raise InvalidTaskError(f"A message for {task.name} is malformed: {error!r}") from None
        request.queue_up(consumer, callbacks, bucket)

    return handle


class Call(internals.Message):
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


class Wake(internals.Message):
    """A wake-up. The worker's parent renews the leases that are taken for it, and reports the death of its child."""

    lease: Lease | None = None

    def prepare(self, consumer: Any) -> Any:
        """Check the header, and add what the slice needs to know of this worker. Returns a rate limit, if any."""
        sent, worker = self.request_dict[HEADER], consumer.controller
        lane = Lane.parse(sent["lane"])
        if lane.options.get("via", lane.task) != self.task.name:
            raise ValueError("it wakes another task")
        if not all(type(number) is int and 0 <= number < 2**48 for number in (sent["number"], sent["pace"])):
            raise ValueError("its numbers are out of range")
        self.wake = {key: sent[key] for key in ("lane", "number", "pace")}
        bucket = None if consumer.disable_rate_limits else consumer.task_buckets[lane.task]
        limits = (worker.time_limit, worker.soft_time_limit)
        self.wake.update(
            token=nonce(),
            worker=self.hostname,
            slots=internals.slots(consumer.pool),
            revoked_stamps=internals.revoked_stamps(),
            alone=bool(bucket or worker.max_tasks_per_child or any(limit and limit < SHAREABLE for limit in limits)),
            limit=min(filter(None, limits), default=None),
            queues=[queue.name for queue in consumer.task_consumer.queues],
            events=self.task.send_events and are_enabled(self.eventer),
        )
        self.request_dict[HEADER] = self.wake
        return bucket

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        if self.forked and not vars(self).get("ended"):
            self.lease = Engine.of(self.app).leases.hold(self.wake["token"], pid)
        super().on_accepted(pid, time_accepted)

    def on_end(self, cause: BaseException | str | None, dying: bool) -> None:
        self.acknowledge()
        if cause is None:
            self._release()
            return
        if not isinstance(cause, TimeLimitExceeded | WorkerLostError):
            cause = WorkerLostError(f"It was stopped by {cause if isinstance(cause, str) else repr(cause)}.")
        threading.Thread(target=self._report, args=(cause, dying), name=REPORTER, daemon=True).start()

    def _release(self) -> None:
        if self.lease:
            self.lease.release()

    def _report(self, cause: BaseException, dying: bool) -> None:
        # Celery reports a time limit before it kills. A child that is not seen dead is left to its lease.
        deadline = time.monotonic() + 5
        while (alive := dying and is_alive(self.worker_pid)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._release()
        if not alive:
            self._recover(cause)

    @forks.held_off()  # The pool is about to replace the child.
    def _recover(self, cause: BaseException) -> None:
        engine, token = Engine.of(self.app), self.wake["token"]
        held = engine.patiently(lambda: engine.store.held(token))
        engine.patiently(lambda: recover(engine, token, cause))
        for row in held:
            announce(engine, row.id, Events(self.app, self.hostname) if self.wake["events"] else None)
