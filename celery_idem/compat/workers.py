"""What a worker's parent knows of its pool, queues and messages, and the hooks that Celery lacks there."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from celery.worker import state
from celery.worker.control import Panel


def busy_slots() -> int:
    return len(state.active_requests)


def reserved_messages() -> list[Any]:
    """The messages that run in this worker or wait for one of its slots, plain tasks too."""
    return [message for message in list(state.requests.values()) if message in state.reserved_requests]


def concurrency(consumer: Any) -> int:
    return int(getattr(consumer.controller, "max_concurrency", None) or consumer.pool.limit)


def queues(consumer: Any) -> list[str]:
    """The queues that a worker takes messages from. There are none once it is shutting down."""
    stopping = state.should_stop is not None or state.should_terminate is not None
    return [] if stopping or not consumer.task_consumer else [queue.name for queue in consumer.task_consumer.queues]


def prefetches(consumer: Any) -> bool:
    """Whether a worker receives messages while all of its slots are taken."""
    return not (consumer.app.conf.worker_disable_prefetch or "solo" in type(consumer.pool).__module__)


def bound_cold_shutdown(pool: Any, seconds: float) -> None:
    """End the children that are still there this long into a cold shutdown.

    Celery waits for them inside its signal handler. If that has interrupted a message to a child, it waits for ever.
    """

    def end_children() -> None:
        for pid in pool.info.get("processes", ()):
            pool.terminate_job(pid)

    def stop(celery_stop: Callable[[], None] = pool.stop) -> None:
        timer = threading.Timer(seconds, end_children)
        if state.should_terminate and is_prefork(pool):
            timer.start()
        try:
            celery_stop()
        finally:
            timer.cancel()

    pool.stop = stop


def before_cold_shutdown(worker: Any, action: Callable[[], None]) -> None:
    """Celery sends `worker_shutting_down` only after `worker_soft_shutdown_timeout`, when the tasks are dead."""

    def wait(celery_wait: Callable[[], None] = worker.wait_for_soft_shutdown) -> None:
        action()
        celery_wait()

    worker.wait_for_soft_shutdown = wait


def slots(pool: Any) -> int:
    """How many tasks one process of this pool runs at once."""
    return 1 if is_prefork(pool) else int(pool.limit or 1)


def revoked_stamps() -> dict[str, Any]:
    """What `revoke_by_stamped_headers` has told this worker."""
    return dict(state.revoked_stamps)


def children(pool: Any) -> list[int]:
    """The ids of the processes that a pool has started."""
    with suppress(AttributeError):  # A signal has come before the pool's start.
        return list(pool.info["processes"]) if is_prefork(pool) else []
    return []


def is_prefork(pool: Any) -> bool:
    return "prefork" in type(pool).__module__


def wrap_command(name: str, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Have a remote control command call `wrapper`, with Celery's own as the first argument."""
    command = partial(wrapper, Panel.data.get(name))
    if name in Panel.data:  # A missing command is for `required` to report, and only in a worker.
        Panel.data[name] = command
    return command


def wrap_database_closing(app: Any, wrapper: Callable[..., None]) -> None:
    """Have Celery's Django support call `wrapper` around each task, with its own `close_database` first."""
    for fixup in app._fixups:
        if django := getattr(fixup, "worker_fixup", None):
            django.close_database = partial(wrapper, django.close_database)
