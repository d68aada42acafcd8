"""Finds the headers that an app adds by overriding `send_task`, which a job never passes through."""

from collections.abc import Mapping
from typing import Any, NoReturn

from celery import Celery


class _Reached(BaseException):
    """Not an Exception, which an override might take for a failed send."""


class _Stop:
    """A router. Celery's `send_task` asks it before it has done anything else."""

    def route(self, options: Mapping[str, Any], *args: Any, **kwargs: Any) -> NoReturn:
        raise _Reached(options.get("headers"))


def with_app_headers(app: Celery, name: str, args: Any, kwargs: Any, headers: dict[str, Any]) -> dict[str, Any]:
    if type(app).send_task is not Celery.send_task and not app.conf.task_always_eager:
        try:
            app.send_task(name, args, kwargs, headers=dict(headers), router=_Stop())
        except _Reached as reached:
            return {**headers, **(reached.args[0] or {})}
    return headers
