"""A message in a worker's parent, from its arrival to its end: Celery's `Request`, for what is not a job."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from typing import Any
from uuid import uuid4
from weakref import ref

from celery.exceptions import TimeLimitExceeded
from celery.utils.functional import noop
from celery.worker import state, strategy
from celery.worker.request import Request
from kombu.transport import virtual

from . import publishing
from .workers import is_prefork


class Message(Request):  # type: ignore[misc]
    """A message in the worker's parent that is not a job, so neither events nor a result backend hear of it."""

    forked = False

    @classmethod
    def received(cls, task: Any, consumer: Any, message: Any, body: Any, ack: Any, reject: Any) -> Any:
        if isinstance(message.channel, virtual.Channel):
            message.ack, message.reject = (partial(_settle, ref(message), how) for how in ("ack", "reject"))
        parsed = (message.body, message.headers, False, task.app.uses_utc_timezone())
        if "args" in message.payload:
            parsed = strategy.hybrid_to_proto2(message, message.payload)
        elif body is not None:
            parsed = strategy.proto1_to_proto2(message, body)
        options = dict(zip(("body", "headers", "decoded", "utc"), parsed, strict=True))
        options.update(hostname=consumer.hostname, eventer=consumer.event_dispatcher, app=task.app, task=task)
        request = cls(message, on_ack=ack, on_reject=reject, connection_errors=consumer.connection_errors, **options)
        request.consumer = consumer
        return request

    def duplicate(self, headers: Mapping[str, Any]) -> Any:
        """The same message with another id and these headers. It needs no acknowledgement."""
        message = copy(self.message)
        message.headers = {**message.headers, **headers, "id": str(uuid4())}
        return self.received(self.task, self.consumer, message, None, noop, noop)

    def reject(self, requeue: bool = False) -> None:
        """A quorum queue drops a message that has come back too often, by default 20 times. A copy starts afresh."""
        if requeue and not self.acknowledged and self.message.headers.get(publishing.DELIVERIES):
            with suppress(Exception):  # Without a confirmed copy, the message itself goes back.
                if queue := lasting_queue(self.consumer, self.message):
                    publishing.send_copy(self.consumer.controller, self.message, queue)
                    self.acknowledge()
        super().reject(requeue)  # Which leaves an acknowledged message alone.

    def queue_up(self, consumer: Any, callbacks: Any, bucket: Any) -> None:
        if bucket:
            consumer._limit_task(self, bucket, 1)
            return
        state.task_reserved(self)
        for callback in callbacks or ():
            callback(self)
        consumer.on_task_request(self)

    def on_end(self, cause: BaseException | str | None, dying: bool) -> None:
        """Called once. The cause is text if `idem_receive` returned an error. With `dying`, its process is ending."""
        raise NotImplementedError

    def _end(self, cause: BaseException | str | None, dying: bool = False) -> None:
        state.task_ready(self)
        if not vars(self).get("ended"):
            self.ended = True
            self.on_end(cause, dying and self.forked)

    def execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        self.forked = is_prefork(pool)
        return super().execute_using_pool(pool, **kwargs)

    def send_event(self, type: str, **fields: Any) -> None:
        if type == "task-revoked":  # The message's id was revoked or has expired, so no job will stand for it.
            super().send_event(type, **fields)

    def on_success(self, outcome: Any, **kwargs: Any) -> None:
        if not isinstance(outcome, tuple):
            self.on_failure(outcome)
        elif outcome[0] and not isinstance(outcome[1], str):
            self.on_failure(outcome[1])
        elif outcome[2] is None and not outcome[0]:
            self._end(SystemExit("Its greenlet was killed"))
        else:
            self._end(outcome[1] if outcome[0] else None)

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._end(TimeLimitExceeded(timeout), dying=True)

    def on_failure(self, exc_info: Any, **kwargs: Any) -> None:
        self._end(getattr(exc_info.exception, "exc", exc_info.exception), dying=True)

    def _announce_revoked(self, *args: Any) -> None:
        # After a kill, the pool reports how the message ended.
        if not self.time_start:
            super()._announce_revoked(*args)

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        # A pool that is shut down reports nothing. Threads cannot be killed, so their leases have to run out.
        if self.forked:
            self._end(SystemExit("Its worker was shut down"), dying=True)


def lasting_queue(consumer: Any, message: Any) -> str | None:
    """The queue that an AMQP broker delivered a message from, unless it ends with its worker."""
    tag, source = message.delivery_info.get("consumer_tag"), consumer.task_consumer
    tags = {source._active_tags.get(queue.name): queue.name for queue in source.queues if not queue.auto_delete}
    return tags.get(tag) if tag else None


def _settle(reference: Callable[[], Any], how: str, **options: Any) -> None:
    """Kombu counts a message against the prefetch limit for ever if its acknowledgement fails, and goes deaf."""
    message = reference()
    try:
        getattr(type(message), how)(message, **options)
    except Exception:
        virtual.QoS.ack(message.channel.qos, message.delivery_tag)
        raise


def active_messages() -> list[Message]:
    return [request for request in list(state.active_requests) if isinstance(request, Message)]


def hand_to_pool(consumer: Any, messages: Sequence[Message]) -> None:
    for message in messages:
        state.task_reserved(message)
    for message in messages:
        consumer.on_task_request(message)
