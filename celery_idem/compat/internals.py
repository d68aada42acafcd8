"""Celery's private names are touched here and nowhere else. `required` lists them."""

import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any
from uuid import uuid4
from weakref import ref

from celery import Task, _state, signals
from celery.app import trace
from celery.app.task import Context
from celery.backends.cache import CacheBackend
from celery.exceptions import InvalidTaskError, TimeLimitExceeded
from celery.fixups.django import DjangoFixup
from celery.result import ResultBase
from celery.utils import threads
from celery.utils.functional import arity_greater, noop
from celery.worker import state, strategy
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.connection import Connection
from kombu.transport import virtual
from kombu.utils.functional import LRUCache

from ..errors import ConfigError
from ..model.keys import PER_CALL
from . import publishing, required

Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]


def default_app() -> Any:
    """Celery's current app, unless that has no `idem` setting and another has.

    An app is current only in the thread that made it, and only until a second one is made there.
    """
    current = _state.get_current_app()
    if "idem_engine" in vars(current) or current.conf.get("idem") is not None:
        return current
    apps = [app for app in list(_state._get_active_apps()) if app.conf.get("idem") is not None]
    if len(apps) > 1:
        raise ConfigError(
            f"{len(apps)} Celery apps have an `idem` setting, and none of them is current in this thread. "
            "Pass app=, as in @idempotent_task(app=app), or call app.set_default()."
        )
    return apps[0] if apps else current


def worker_task() -> Any:
    """The task that a worker is running here, if any. Direct calls do not count."""
    return _state.get_current_worker_task()


@contextmanager
def as_current(task: Any, request: Mapping[str, Any]) -> Iterator[None]:
    """Give `current_task` and `task.request` their values, as `Task.__call__` does."""
    _state._task_stack.push(task)
    task.push_request(**request)
    try:
        yield
    finally:
        task.pop_request()
        _state._task_stack.pop()


def current_tasks() -> list[tuple[Any, Any]]:
    """The tasks that are running here, outermost first, each with its request."""
    return [(task, task.request) for task in _state._task_stack.stack]


_async_body: ContextVar[object] = ContextVar("async_body", default=None)


def _stack_owner() -> object:
    return (_get_running_loop() and _async_body.get()) or threads.get_ident()


@contextmanager
def as_current_in_async(tasks: list[tuple[Any, Any]]) -> Iterator[None]:
    """Celery keeps `current_task` and `task.request` by thread. Bodies that share a loop each get their own."""
    _async_body.set(object())
    with ExitStack() as undo:
        for task, request in tasks:
            for stack, value in (_state._task_stack, task), (task.request_stack, request):
                if not hasattr(stack, "__ident_func__"):
                    raise ConfigError(f"{task.name} is `async def`, which needs USE_FAST_LOCALS to be unset")
                stack.__ident_func__ = _stack_owner
                stack.push(value)
                undo.callback(stack.pop)
        yield


def new_tracer(task: Any, eager: bool = False) -> Tracer:
    tracer: Tracer = trace.build_tracer(task.name, task, eager=eager, app=task.app)
    return tracer


def plain_tracer(task: Any) -> Tracer:
    """The one that a worker has made for a plain task, if this is a worker."""
    return task.__trace__ or new_tracer(task)


def traced(error: BaseException | None = None) -> Any:
    """What a tracer returns. It reaches the worker's parent as `Message.on_end`."""
    return trace.trace_ok_t(error and repr(error), error and trace.TraceInfo("FAILURE", error), 0.0, None)


def without_models(task: Any, args: Any, kwargs: Any) -> Any:
    """From Celery 5.7 on, a task with `pydantic=True` can be sent models."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump else (args, kwargs)


def custom_headers(request: Mapping[str, Any]) -> dict[str, Any]:
    """The headers that a sender added to a message. Sentry nests its own, which hides the others from Celery."""
    return {**(Context({**request, "headers": None}).headers or {}), **(request.get("headers") or {})}


def autodiscover(app: Any) -> None:
    """Send `import_modules` to all but the Django fixup."""
    for receiver in signals.import_modules._live_receivers(app):
        if not isinstance(getattr(receiver, "__self__", None), DjangoFixup):
            receiver(signal=signals.import_modules, sender=app)


class Joinable(ResultBase):  # type: ignore[misc]
    """What a result backend asks of the members of a `ResultSet` that it joins natively."""

    @property
    def _cache(self) -> dict[str, Any] | None:
        return self.idem_meta()  # type: ignore[no-any-return]


class Traced(Task):  # type: ignore[misc]
    """Celery calls `idem_receive` for each message, in place of its tracer, which is kept in `celery_tracer`."""

    celery_tracer: Any = None
    _orig_run = None  # Stops Celery from wrapping `run` for `autoretry_for`.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Celery calls an errback in place, with objects that make no key, unless its header is a partial.
        if "__header__" in vars(cls) and not (cls.key is PER_CALL and arity_greater(cls.__header__, 2)):
            cls.__header__ = staticmethod(partial(cls.__header__))

    @property
    def __trace__(self) -> Any:
        return self.idem_receive if self.celery_tracer else None

    @__trace__.setter
    def __trace__(self, tracer: Any) -> None:
        self.celery_tracer = tracer

    def _get_exec_options(self) -> dict[str, Any]:
        return {**super()._get_exec_options(), **self.idem_routing()}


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
        """Called once. The cause is a string if `idem_receive` returned an error. `dying` is about its process."""
        raise NotImplementedError

    def _end(self, cause: BaseException | str | None, dying: bool = False) -> None:
        state.task_ready(self)
        if not vars(self).get("ended"):
            self.ended = True
            self.on_end(cause, dying and self.forked)

    def execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        self.forked = _forks(pool)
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


def send_received(task: Any, args: Any, kwargs: Any, request: dict[str, Any], canvas: Mapping[str, Any]) -> None:
    """Send `task_received` for a job, with the `Request` that its own message would have had."""
    message = SimpleNamespace(content_type=None, content_encoding=None, headers=request, body=(args, kwargs, canvas))
    message.delivery_info, message.properties = request["delivery_info"], request["properties"]
    with suppress(InvalidTaskError):  # A header of the sender's is called `eta`, say.
        received = Request(message, app=task.app, hostname=request["hostname"], task=task, decoded=True)
        signals.task_received.send(task, request=received)  # The consumer is in the parent process.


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


def busy_slots() -> int:
    return len(state.active_requests)


def reserved_messages() -> list[Any]:
    """Those that run in this worker or wait for one of its slots, plain tasks too."""
    return [message for message in list(state.requests.values()) if message in state.reserved_requests]


def hand_to_pool(consumer: Any, messages: Sequence[Message]) -> None:
    for message in messages:
        state.task_reserved(message)
    for message in messages:
        consumer.on_task_request(message)


def concurrency(consumer: Any) -> int:
    return int(getattr(consumer.controller, "max_concurrency", None) or consumer.pool.limit)


def queues(consumer: Any) -> list[str]:
    """Those that a worker takes messages from. There are none once it is shutting down."""
    stopping = state.should_stop is not None or state.should_terminate is not None
    return [] if stopping or not consumer.task_consumer else [queue.name for queue in consumer.task_consumer.queues]


def prefetches(consumer: Any) -> bool:
    """Whether a worker receives messages while all of its slots are taken."""
    return not (consumer.app.conf.worker_disable_prefetch or "solo" in type(consumer.pool).__module__)


def bound_cold_shutdown(pool: Any, seconds: float) -> None:
    """Celery waits for its children inside the signal handler, where it may have cut one off in mid-message."""

    def end_children() -> None:
        for pid in pool.info.get("processes", ()):
            pool.terminate_job(pid)

    def stop(celery_stop: Callable[[], None] = pool.stop) -> None:
        timer = threading.Timer(seconds, end_children)
        if state.should_terminate and _forks(pool):
            timer.start()
        try:
            celery_stop()
        finally:
            timer.cancel()

    pool.stop = stop


def slots(pool: Any) -> int:
    """How many tasks one process of this pool runs at once."""
    return 1 if _forks(pool) else int(pool.limit or 1)


def revoked_stamps() -> dict[str, Any]:
    """What `revoke_by_stamped_headers` has told this worker."""
    return dict(state.revoked_stamps)


def children(pool: Any) -> list[int]:
    """The ids of the processes that a pool has started."""
    with suppress(AttributeError):  # A signal has come before the pool's start.
        return list(pool.info["processes"]) if _forks(pool) else []
    return []


def _forks(pool: Any) -> bool:
    return "prefork" in type(pool).__module__


def wrap_command(name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Have a remote control command call `wrapper`, with Celery's own as the first argument."""
    command = partial(wrapper, Panel.data.get(name))
    if name in Panel.data:  # Senders import this too, and only a worker has to refuse.
        Panel.data[name] = command
    return command


def wrap_database_closing(app: Any, wrapper: Callable[..., None]) -> None:
    """The same for what Celery's Django support calls around each task."""
    for fixup in app._fixups:
        if django := getattr(fixup, "worker_fixup", None):
            django.close_database = partial(wrapper, django.close_database)


@contextmanager
def patched(target: Any, **values: Any) -> Iterator[None]:
    state = vars(target)
    before = {name: state[name] for name in values if name in state}
    state.update(values)
    try:
        yield
    finally:
        for name in values:
            state.pop(name, None)
        state.update(before)


@contextmanager
def offline(app: Any, send: Callable[..., None]) -> Iterator[None]:
    """Hand task messages to `send`, and keep results in memory. Settings would lose to the environment."""
    required.verify()  # Or a test could reach the real broker.
    results = {}
    if app.conf.result_backend and not str(app.conf.result_backend).startswith("django-db"):
        backend = results["_backend_cache"] = CacheBackend(app, backend="memory")
        backend.client.cache = LRUCache()  # Celery's is shared by the whole process.
    with (
        patched(app, _connection=lambda *args, **kwargs: Connection("memory://"), _pool=None, **results),
        patched(app.amqp, send_task_message=send, _producer_pool=None),
    ):
        yield
