"""Fits the library into a Celery worker. Celery's private names are touched here and nowhere else."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from celery import Task, bootsteps, signals
from celery.app.trace import trace_ok_t
from celery.exceptions import InvalidTaskError, TimeLimitExceeded, WorkerLostError
from celery.utils.functional import maybe_list
from celery.worker import state, strategy
from celery.worker.control import Panel
from celery.worker.request import Request

from ..background import flush_all, log
from ..engine import Engine
from ..errors import JobNotFound, StoreUnavailable
from ..flows import native
from ..job import Job
from ..keys import nonce
from ..orders import BEAT, is_idempotent
from ..record import Lane
from ..waker import HEADER
from .recovery import recover
from .slices import Slice
from .sweeper import Sweeper

_in_slice: ContextVar[bool] = ContextVar("in_slice", default=False)
_beat = threading.local()
_NOTHING = trace_ok_t(None, None, 0.0, None)


class Hooked:
    """The part of IdempotentTask that a worker sees."""

    app: Any
    name: str
    acks_late: bool
    reject_on_worker_lost: bool
    tracer: Any = None
    Strategy = "celery_idem.worker.hooks:handle_messages"
    _orig_run = None  # Stops Celery from wrapping `run` for `autoretry_for`.

    @classmethod
    def on_bound(cls, app: Any) -> None:
        # A message from plain Celery is the only copy of its job until it is in the store.
        cls.acks_late = cls.reject_on_worker_lost = True

    @property
    def __trace__(self) -> Any:
        """Celery calls this once for each message. Its own tracer is kept, and called once for each job."""
        return self._on_message if self.tracer else None

    @__trace__.setter
    def __trace__(self, tracer: Any) -> None:
        self.tracer = tracer

    def _on_message(self, id: str, args: Any, kwargs: Any, request: dict[str, Any]) -> Any:
        engine = Engine.of(self.app)
        if HEADER in request:
            with _connections_kept(engine):
                Slice(engine, request[HEADER], request.get("hostname") or "").run()
        else:
            engine.patiently(lambda: native.adopt_message(engine, self.name, args, kwargs, request))
        return _NOTHING

    def _get_exec_options(self) -> dict[str, Any]:
        """Where `send_task` sends a message for a task that it knows."""
        routing = Engine.of(self.app).plans[self.name].routing
        return {key: value for key, value in routing.items() if value is not None}


def with_message_options(task: Any, args: Any, kwargs: Any, options: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add what Celery derives for a message: the mark of beat, which 5.6 leaves out, and a shadow name."""
    if getattr(_beat, "ticking", False):
        options = {**options, "headers": {**(options.get("headers") or {}), BEAT: True}}
    if type(task).shadow_name is not Task.shadow_name and not options.get("shadow"):
        options = {**options, "shadow": task.shadow_name(args, kwargs, options)}
    return options


@signals.beat_init.connect
def _on_beat(**_: Any) -> None:
    _beat.ticking = True


class Quiet(Request):  # type: ignore[misc]
    """A message that is not a job, and so has no events."""

    def send_event(self, type: str, **fields: Any) -> None:
        pass


class Wake(Quiet):
    """A wake-up in the worker's parent, which renews its child's leases and reports the child's death."""

    lease: Any = None

    def execute_using_pool(self, pool: Any, **kwargs: Any) -> Any:
        self.forked = "prefork" in type(pool).__module__
        if self.forked:
            self.lease = Engine.of(self.app).leases.keep(self.token)
        self.request_dict[HEADER]["events"] = bool(self.eventer and self.eventer.enabled and self.task.send_events)
        return super().execute_using_pool(pool, **kwargs)

    @property
    def token(self) -> str:
        return str(self.request_dict[HEADER]["token"])

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        super().on_accepted(pid, time_accepted)
        self.acknowledge()  # Kept any longer, the broker would deliver it again or close the channel.

    def on_success(self, outcome: Any, **kwargs: Any) -> None:
        if not isinstance(outcome, tuple) or outcome[0]:
            self.on_failure(outcome[1] if isinstance(outcome, tuple) else outcome, returned=True)
            return
        state.task_ready(self, successful=True)
        self._release()

    def on_timeout(self, soft: bool, timeout: float) -> None:
        if not soft:
            self._lost(TimeLimitExceeded(timeout), dying=True)

    def on_failure(self, exc_info: Any, **kwargs: Any) -> None:
        error = getattr(exc_info.exception, "exc", exc_info.exception)
        if not isinstance(error, TimeLimitExceeded | WorkerLostError):
            error = WorkerLostError(f"Its process was stopped by {error!r}.")
        self._lost(error, dying=not kwargs.get("returned"))

    def _announce_revoked(self, *args: Any) -> None:
        self._already_revoked = True
        self.acknowledge()

    def _announce_cancelled(self, *args: Any, **kwargs: Any) -> None:
        self._lost(WorkerLostError("Its worker was shut down."), dying=True)

    def _release(self) -> None:
        if self.lease:
            Engine.of(self.app).leases.release(self.lease)

    def _lost(self, cause: BaseException, dying: bool) -> None:
        state.task_ready(self)
        self.acknowledge()
        if not vars(self).get("reported"):
            self.reported = True
            thread = threading.Thread(target=self._report, args=(cause, dying), name=REPORTER, daemon=True)
            thread.start()

    def _report(self, cause: BaseException, dying: bool) -> None:
        # Celery reports a time limit before it kills. A child that is not seen dead is left to its lease.
        deadline = time.monotonic() + 5
        while self.forked and dying and _is_alive(self.worker_pid) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._release()
        if not (self.forked and dying and _is_alive(self.worker_pid)):
            engine = Engine.of(self.app)
            engine.patiently(lambda: recover(engine, self.token, cause))


REPORTER = "celery_idem reporter"


def _is_alive(pid: int | None) -> bool:
    try:
        return bool(pid) and not os.kill(pid or 0, 0)  # type: ignore[func-returns-value]
    except OSError:
        return False


def handle_messages(task: Any, app: Any, consumer: Any, **options: Any) -> Callable[..., Any]:
    """The worker's parent hands each of a task's messages to this."""
    foreign = strategy.default(task, app, consumer, **options)

    def handle(message: Any, body: Any, ack: Any, reject: Any, callbacks: Any, **extra: Any) -> Any:
        wake = (message.headers or {}).get(HEADER)
        if wake is None:
            return foreign(message, body, ack, reject, callbacks, **extra)
        bucket = None if consumer.disable_rate_limits else consumer.task_buckets[task.name]
        try:
            lane = Lane.parse(wake["lane"])
            if lane.options.get("via", lane.task) != task.name:
                raise ValueError("it names another task")
            wake = {"lane": wake["lane"], "number": int(wake["number"]), "pace": int(wake["pace"]), "token": nonce()}
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidTaskError(f"A wake-up for {task.name} is malformed: {error!r}") from None
        wake["alone"] = bool(bucket or consumer.controller.max_tasks_per_child)
        wake["queues"] = [queue.name for queue in consumer.task_consumer.queues]
        request = Wake(
            message,
            on_ack=ack,
            on_reject=reject,
            app=app,
            hostname=consumer.hostname,
            eventer=consumer.event_dispatcher,
            task=task,
            connection_errors=consumer.connection_errors,
            headers={**message.headers, HEADER: wake},
        )
        if bucket:
            return consumer._limit_task(request, bucket, 1)
        state.task_reserved(request)
        for callback in callbacks or ():
            callback(request)
        return consumer.on_task_request(request)

    return handle


class Upkeep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks the settings before a worker starts, and runs its sweeper."""

    label = "celery-idem"
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> Sweeper:
        engine = Engine.of(worker.app)
        for name, task in worker.app.tasks.items():
            if is_idempotent(task):
                engine.plans[name]
        try:
            engine.verify()
        except StoreUnavailable as error:
            log.warning("Starting without the store, and will keep trying: %s", error)
        engine.store.close()
        return Sweeper(engine)

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


@signals.worker_init.connect
def _on_worker(sender: Any, **_: Any) -> None:
    app = sender.app
    if app.conf.get("idem") is None and not any(map(is_idempotent, app.tasks.values())):
        return
    app.steps["worker"].add(Upkeep)
    for fixup in app._fixups:
        if django := getattr(fixup, "worker_fixup", None):
            django.close_database = _outside_slices(django.close_database)


@signals.worker_process_shutdown.connect
@signals.worker_shutdown.connect
def _on_exit(**_: Any) -> None:
    for thread in threading.enumerate():
        if thread.name == REPORTER:
            thread.join(2)
    flush_all()


def _outside_slices(close: Callable[..., None]) -> Callable[..., None]:
    """Celery reconnects to the database for every task, which takes longer than a short job."""
    return lambda **kwargs: None if _in_slice.get() else close(**kwargs)


@contextmanager
def _connections_kept(engine: Engine) -> Iterator[None]:
    reset = _in_slice.set(True)
    engine.transactions.tidy()
    try:
        yield
    finally:
        _in_slice.reset(reset)
        engine.transactions.tidy()


def _revoke(panel: Any, task_id: Any, terminate: bool = False, signal: Any = None, **kwargs: Any) -> Any:
    """`app.control.revoke()` knows only the ids of messages, so this takes it to the store first."""
    ids = list(maybe_list(task_id) or ())
    if Upkeep in panel.app.steps["worker"]:
        for id in list(ids):
            job: Job[Any] = Job(Engine.of(panel.app), str(id))
            try:
                job.revoke()
                token = job._subject(job._read()).token
            except JobNotFound:
                continue
            except StoreUnavailable as error:
                log.error("Cannot revoke job %s: %s", id, error)
                continue
            # Celery would drop later messages with this id, and call a running job revoked in its backend.
            ids.remove(id)
            for request in list(state.active_requests):
                if terminate and isinstance(request, Wake) and request.token == token:
                    request.terminate(panel.consumer.pool, signal)
    return _celery_revoke(panel, ids, terminate, signal, **kwargs)


_celery_revoke, Panel.data["revoke"] = Panel.data["revoke"], _revoke
