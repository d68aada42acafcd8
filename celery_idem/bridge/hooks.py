"""Fits the library into a worker's life: its start, its end, and the commands that revoke."""

import threading
from collections.abc import Callable
from typing import Any

from celery import bootsteps, signals
from celery.utils.functional import maybe_list

from ..api.job import Job
from ..compat import consuming, required, workers
from ..errors import JobNotFound, StoreUnavailable
from ..runtime.background import flush_all, log
from ..runtime.busy import BusySignal
from ..runtime.calls import is_idempotent
from ..runtime.engine import Engine
from ..runtime.monitoring import Events, announce, are_enabled
from ..runtime.seats import Seats
from ..runtime.sweeper import Sweeper
from . import native
from .messages import in_slice
from .shutdown import ShutdownNotice
from .wakes import REPORTER, Wake

COLD_GRACE = 5  # Seconds that a cold shutdown gives the children to end.


class Upkeep(bootsteps.StartStopStep):  # type: ignore[misc]
    """Checks Celery and the settings before a worker starts, and runs its sweeper."""

    label = "celery-idem"
    requires = ("celery.worker.components:Pool",)

    def create(self, worker: Any) -> Sweeper:
        required.verify()
        engine = Engine.of(worker.app)
        engine.scopes.verify()
        engine.waker.publisher.follow(worker)
        engine.seats = Seats()  # Before the pool forks.
        for name, task in worker.app.tasks.items():
            if is_idempotent(task):
                engine.configs[name]
        try:
            engine.verify()
        except StoreUnavailable as error:
            log.warning("Starting without the store, and will keep trying: %s", error)
        engine.store.close()
        workers.bound_cold_shutdown(worker.pool, COLD_GRACE)
        return Sweeper(engine)

    def register_with_event_loop(self, worker: Any, hub: Any) -> None:
        # Celery often looks at a dying child a moment too early, and then not again for five seconds.
        hub.call_repeatedly(0.5, worker.pool.maintain_pool)

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


class Busy(bootsteps.StartStopStep):  # type: ignore[misc]
    label = "celery-idem busy signal"
    requires = (Upkeep,)

    def create(self, worker: Any) -> BusySignal:
        def blocked() -> list[str]:
            full = workers.busy_slots() >= max(1, worker.pool.num_processes or 0)
            return list(worker.app.amqp.queues.consume_from) if full else []

        return BusySignal(Engine.of(worker.app), blocked)

    def terminate(self, worker: Any) -> None:
        self.stop(worker)


@signals.worker_init.connect  # type: ignore[untyped-decorator]
def _on_worker(sender: Any, **_: Any) -> None:
    app = sender.app
    if app.conf.get("idem") is not None or any(map(is_idempotent, app.tasks.values())):
        app.steps["worker"].update((Upkeep, ShutdownNotice, Busy))
        workers.wrap_database_closing(app, _close_outside_slices)


def _close_outside_slices(close: Callable[..., None], **kwargs: Any) -> None:
    """Celery reconnects to the database for every task, which takes longer than a short job."""
    if not in_slice.get():
        close(**kwargs)


@signals.worker_process_shutdown.connect  # type: ignore[untyped-decorator]
@signals.worker_shutdown.connect  # type: ignore[untyped-decorator]
def _on_exit(**_: Any) -> None:
    for thread in threading.enumerate():
        if thread.name == REPORTER:
            thread.join(2)
    flush_all()


def _revoke(
    celery_revoke: Callable[..., Any],
    panel: Any,
    task_id: Any,
    terminate: bool = False,
    signal: Any = None,
    **more: Any,
) -> Any:
    """`app.control.revoke()` knows only the ids of messages, so this takes it to the store first."""
    ids = list(map(str, maybe_list(task_id) or ()))
    if Upkeep in panel.app.steps["worker"]:
        try:
            # Celery gets only the ids that are no jobs. It would drop later messages with a job's id, and tell its
            # result backend that a job is revoked while it still runs.
            ids = [id for id in ids if not _revoke_job(panel, id, terminate, signal)]
            native.revoke_ahead(Engine.of(panel.app), ids)
        except StoreUnavailable as error:
            log.error("Cannot revoke jobs %s: %s", ids, error)
            celery_revoke(panel, ids, terminate, signal, **more)
            return {"error": f"Only messages were revoked, not jobs: {error}"}
    return celery_revoke(panel, ids, terminate, signal, **more)


def _revoke_job(panel: Any, id: str, terminate: bool, signal: Any) -> bool:
    """False if there is no such job."""
    engine, consumer = Engine.of(panel.app), panel.consumer
    job: Job[Any] = Job(engine, id)
    try:
        changed = job.revoke()
        record = job._subject(job._read())
    except JobNotFound:
        return False
    if changed and not record.token:
        events = Events(panel.app, panel.hostname) if are_enabled(consumer.event_dispatcher) else None
        announce(engine, record.id, events)
    if terminate and record.revoked:
        for message in consuming.active_messages():
            if isinstance(message, Wake) and message.wake["token"] == record.token:
                message.terminate(consumer.pool, signal)
    return True


def _terminate(_: Callable[..., Any], panel: Any, signal: Any, task_id: Any, **more: Any) -> Any:
    return _revoke_command(panel, task_id, terminate=True, signal=signal)


_revoke_command = workers.wrap_command("revoke", _revoke)
workers.wrap_command("terminate", _terminate)
