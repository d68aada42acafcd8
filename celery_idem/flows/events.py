"""`Event`: one fact, and a job for each subscriber."""

from collections import defaultdict
from typing import Any, TypeVar
from weakref import WeakSet

from celery import Celery

from ..engine import Engine
from ..job import Job
from ..orders import is_idempotent
from ..send import send
from ..worker.current import numbering
from .canvas import Compiler

T = TypeVar("T")

_subscribers: defaultdict[str, list[Any]] = defaultdict(list)
_imported: "WeakSet[Celery]" = WeakSet()


class Event:
    """Events with one name are one event, so a subscriber need not import the publisher's object either."""

    def __init__(self, name: str, app: Celery | None = None) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"An event needs a name, not {name!r}")
        self.name, self._app = name, app

    def __repr__(self) -> str:
        return f"Event({self.name!r})"

    def subscribe(self, task: T) -> T:
        """Put this above `@idempotent_task`."""
        if type(task).__name__ == "function":
            raise TypeError(f"Put @subscribe above @idempotent_task, not below it: {task!r} is a plain function")
        _subscribers[self.name].append(task)  # It is a proxy, and using it now would finalise the app.
        return task

    def publish(self, *args: Any, **kwargs: Any) -> list[Job[Any]]:
        """Send a job to each subscriber with these arguments: to all of them, or to none."""
        engine = Engine.of(self._app)
        if engine.app not in _imported:
            # The app's task modules hold the subscribers, and a web process has had no reason to import them.
            import_task_modules(engine.app)
            _imported.add(engine.app)
        tasks = {task.name: task for task in _subscribers[self.name]}
        if plain := [name for name, task in tasks.items() if not is_idempotent(task)]:
            raise TypeError(f"{plain[0]} subscribes to {self.name}, so it must be an @idempotent_task")
        compiler = Compiler(engine, numbering())
        orders = [compiler.order(task.si(*args, **kwargs)) for task in tasks.values()]
        receipt = send(engine, orders)
        return [receipt.job(engine, order) for order in orders]


def import_task_modules(app: Celery) -> None:
    app.loader.import_default_modules()
