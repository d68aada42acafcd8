"""Cuts an app off from its broker and its result backend, for a test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from celery.backends.cache import CacheBackend
from kombu.connection import Connection
from kombu.utils.functional import LRUCache

from . import required


@contextmanager
def patched(target: Any, **values: Any) -> Iterator[None]:
    """Set these attributes on one object during the block."""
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
    """Hand task messages to `send`, and keep results in memory. CELERY_BROKER_URL would override any setting."""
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
