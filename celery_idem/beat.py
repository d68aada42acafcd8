"""Tells a tick of beat from other calls. Celery marks ticks itself only from 5.7 on."""

import threading
from collections.abc import Mapping
from typing import Any

from celery import signals

from .runtime.calls import BEAT

_thread = threading.local()


def marked(headers: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The headers of a call, with the mark if it is a tick. django-celery-beat names its entry in them."""
    if getattr(_thread, "is_beat", False) or "periodic_task_name" in (headers or ()):
        return {**(headers or {}), BEAT: True}
    return headers


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _on_beat(**_: Any) -> None:
    _thread.is_beat = True
    signals.before_task_publish.connect(_on_publish)


def _on_publish(headers: dict[str, Any], **_: Any) -> None:
    """Beat sends a task that it has not registered as a plain message."""
    headers.update(marked(None) or ())
