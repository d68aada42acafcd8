"""`Event`: one fact, and a job for each subscriber."""

from collections import defaultdict
from contextlib import suppress
from copy import copy
from datetime import timedelta
from threading import RLock
from typing import Any, TypeVar
from weakref import WeakSet

from celery import Celery

from ..compat import internals
from ..errors import ConfigError
from ..runtime.calls import is_idempotent
from ..runtime.current import numbering
from ..runtime.engine import Engine
from ..runtime.sending import send
from . import publications
from .flows import Compiler
from .job import Job

T = TypeVar("T")

_NO_TIME = (0, timedelta(0))
_subscribers: defaultdict[str, list[Any]] = defaultdict(list)
_imported: "WeakSet[Celery]" = WeakSet()
_importing = RLock()


class Event:
    """Events with one name are one event, so a subscriber need not import the publisher's object either."""

    def __init__(self, name: str, app: Celery | None = None, *, key: str | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"An event needs a name, not {name!r}")
        self.name, self._app, self.key = name, app, publications.declare(name, key)
        self._options: dict[str, Any] = {}

    def __repr__(self) -> str:
        return f"Event({self.name!r})"

    def scoped(self, name: str | None) -> "Event":
        """The same event for this tenant, whichever is current."""
        event = copy(self)
        event._options = {"scope": name}
        return event

    def subscribe(self, task: T) -> T:
        """Put this above `@idempotent_task`."""
        if type(task).__name__ == "function":
            raise TypeError(f"Put @subscribe above @idempotent_task, not below it: {task!r} is a plain function")
        for name, others in _subscribers.items():
            if name != self.name and any(other is task for other in others):
                _check_key(task, name, self.name)
        _subscribers[self.name].append(task)  # It is a proxy, and using it now would finalise the app.
        return task

    def publish(self, *args: Any, **kwargs: Any) -> list[Job[Any]]:
        """Send a job to each subscriber with these arguments: to all of them, or to none."""
        engine = Engine.of(self._app)
        import_task_modules(engine.app)
        tasks = {task.name: task for task in _subscribers[self.name]}
        if plain := [name for name, task in tasks.items() if not is_idempotent(task)]:
            raise TypeError(f"{plain[0]} subscribes to {self.name}, so it must be an @idempotent_task")
        compiler = Compiler(engine, numbering())
        specs = [compiler.spec(task.si(*args, **kwargs), **self._options) for task in tasks.values()]
        kept = publications.specs(engine, self.name, self._options, args, kwargs)
        receipts = send(engine, [*specs, *kept], bulk=True)
        return [Job.of(engine, spec, receipt) for spec, receipt in zip(specs, receipts, strict=False)]

    def wait(self, value: Any, timeout: float | timedelta | None = None) -> dict[str, Any] | None:
        """In a workflow: the arguments of the next publication for this value of the key, or None after `timeout`."""
        return publications.wait(self.name, self.key, self._options, value, timeout)


def _check_key(task: Any, first: str, second: str) -> None:
    """With the default key, `paid(42)` and `refunded(42)` would be one job."""
    stated: dict[str, Any] = {}
    with suppress(AttributeError):
        stated = object.__getattribute__(task, "idem_options")
    if stated.get("key") or stated.get("ttl") in _NO_TIME or not is_idempotent(task):
        return
    if not task.key and task.ttl not in _NO_TIME:
        raise ConfigError(
            f"{task.name} subscribes to {first!r} and {second!r}, and would run only once if both had the same "
            "arguments. State its key: key=PER_CALL or ttl=0 to run for each, or a parameter's name to run once."
        )


def import_task_modules(app: Celery) -> None:
    """Import what a worker would, once. The subscribers are there, and a web process has had no reason to.

    The loader's own method would also have Celery's Django fixup run `django.setup()` and the system checks,
    which resets logging and the script prefix in the middle of a request.
    """
    # Celery's autodiscovery finds nothing for a second thread while the first is at it.
    with _importing:
        if app not in _imported:
            internals.autodiscover(app)
            for module in app.loader.default_modules:
                app.loader.import_task_module(module)
            _imported.add(app)
