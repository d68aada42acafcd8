"""Gives each tick of beat a name, on which two beats that fire one entry agree.

The `celery` command imports this module as part of the library's plugin, so a beat needs no idempotent task.
"""

import threading
from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from functools import partial
from typing import Any

from celery import schedules, signals
from celery.utils.time import maybe_make_aware

from ..model.keys import nonce
from ..runtime.calls import BEAT, TICK
from ..runtime.current import running

_thread = threading.local()


def marked(headers: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The headers of a call, with the mark if it is a tick. django-celery-beat names its entry in them."""
    if (marks := getattr(_thread, "marks", None)) and not running.get():
        return {**(headers or {}), **marks}
    return {**headers, BEAT: True} if headers and "periodic_task_name" in headers else headers


@signals.beat_init.connect  # type: ignore[untyped-decorator]
def _on_beat(sender: Any, **_: Any) -> None:
    _thread.marks = {BEAT: True}
    sender.scheduler.reserve = partial(_reserve, sender.scheduler.reserve)
    signals.before_task_publish.connect(_on_publish)


def _on_publish(headers: dict[str, Any], **_: Any) -> None:
    """Beat sends a task that it has not registered as a plain message."""
    headers.update(marked(None) or ())


def _reserve(reserve: Callable[[Any], Any], entry: Any) -> Any:
    """A scheduler does this once before it fires an entry, even if it then sends the entry to many tenants."""
    from celery.beat import BeatLazyFunc  # Slow to import, and by now a beat has done so.

    following = reserve(entry)
    # The time from which this beat counts the next interval, so no two of its own ticks fall into one.
    occasion = _occasion(entry.schedule, maybe_make_aware(following.last_run_at))
    computed = any(isinstance(value, BeatLazyFunc) for value in (*(entry.args or ()), *(entry.kwargs or {}).values()))
    tick = {"entry": entry.name, "task": entry.task, "occasion": occasion, "computed": computed}
    _thread.marks = {BEAT: True, TICK: tick}
    return following


def _occasion(schedule: Any, fired: datetime) -> str:
    if isinstance(schedule, schedules.crontab):
        return _latest_match(schedule, fired.astimezone(schedule.tz))
    # A subclass that decides for itself when it is due may fire twice in an interval.
    if type(schedule).is_due is schedules.schedule.is_due and schedule.seconds:
        return f"{fired.timestamp() // schedule.seconds:.0f} * {schedule.seconds}"
    return str(getattr(schedule, "clocked_time", None) or nonce())


def _latest_match(crontab: Any, now: datetime) -> str:
    """By the wall clock, so that 02:30 is a match even in the night that skips it."""
    moment = now.replace(second=0, microsecond=0)
    while now.year - moment.year < 50:
        if not (
            moment.month in crontab.month_of_year
            and moment.day in crontab.day_of_month
            and moment.isoweekday() % 7 in crontab.day_of_week
        ):
            moment = moment.replace(hour=0, minute=0)
        elif moment.hour in crontab.hour and moment.minute in crontab.minute:
            return moment.replace(fold=now.fold).isoformat()  # Its offset tells the two 02:30s of one night apart.
        moment -= timedelta(minutes=1)
    return nonce()
