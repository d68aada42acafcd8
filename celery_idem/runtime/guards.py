"""Keeps a workflow's own code, which runs on every pass, from having effects or going on after a wait."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from types import FrameType
from typing import TYPE_CHECKING, Any

from celery import Celery

if TYPE_CHECKING:
    from .answers import Answers

# Set only while the workflow's own code runs: not inside `remember`, a step, or the library's handling of a call.
replaying: ContextVar["Answers | None"] = ContextVar("replaying", default=None)


class Suspended(BaseException):
    """Ends a pass of a workflow, at a wait."""


def refuse_in_workflow(deed: str, remedy: str) -> None:
    if current := replaying.get():
        current.refuse(f"{deed} in its own code, which runs again on every pass. {remedy}")


def refuse_write() -> None:
    refuse_in_workflow("writes to the database", "Move the write into an @idempotent_task, or into remember().")


def guard_plain_sends(app: Celery) -> None:
    """Every send of Celery's takes a producer, also in eager mode. A signal would not do: Celery hides its errors."""
    if "producer_or_acquire" in vars(app):
        return
    acquire = app.producer_or_acquire

    @wraps(acquire)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        refuse_in_workflow("sends a plain Celery task", "Make that an @idempotent_task, or send it in remember().")
        return acquire(*args, **kwargs)

    app.producer_or_acquire = guarded


@contextmanager
def setting(current: "Answers | None") -> Iterator[None]:
    reset = replaying.set(current)
    try:
        yield
    finally:
        replaying.reset(reset)


def force_out(entry: Callable[..., Any]) -> None:
    """End a loop whose bare `except` swallows every wait, by raising at the next line of that handler."""

    def interrupt(frame: FrameType, event: str, _: Any) -> Any:
        if event == "line":
            raise Suspended
        return interrupt

    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not entry.__code__:
        if not frame.f_globals.get("__name__", "").startswith(("celery_idem.", "contextlib")):
            frame.f_trace = interrupt
        frame = frame.f_back
    sys.settrace(lambda *_: None)
