"""What Celery's `ResultSet`, `GroupResult` and result backends ask of a `Job`."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from celery import Celery
from vine import promise

if TYPE_CHECKING:
    Joinable = object  # Celery has no types, and a base class without them would allow any attribute.
else:
    from ..compat.internals import Joinable


class CeleryResult(Joinable):
    id: str
    children = None
    supports_native_join = False
    _on_ready: Any = None

    if TYPE_CHECKING:

        @property
        def app(self) -> Celery: ...
        @property
        def state(self) -> str: ...
        @property
        def result(self) -> Any: ...
        def ready(self) -> bool: ...

    @property
    def backend(self) -> Any:
        return self.app.backend

    @property
    def task_id(self) -> str:
        return self.id

    def as_tuple(self) -> tuple[Any, ...]:
        """As Celery stores an AsyncResult: in a saved GroupResult, or as a task's result."""
        return (self.id, None), None

    def then(self, callback: Any, on_error: Any = None, weak: bool = False) -> Any:
        """For ResultSet, which subscribes to its members. Nothing is pushed to a Job, so `get()` makes the call."""
        self._on_ready = self._on_ready or promise()
        return self._on_ready.then(callback, on_error)

    def _tell_subscribers(self, *_: Any) -> None:
        on_ready, self._on_ready = self._on_ready, None
        if on_ready:
            on_ready(self)

    def idem_meta(self) -> dict[str, Any] | None:
        """The outcome as a result backend has it. Until there is one, that backend is asked to report it."""
        if not self.ready():
            self._in_backend.then(self._tell_subscribers)
            return None
        self._tell_subscribers()
        return {"status": self.state, "result": self.result}

    @cached_property
    def _in_backend(self) -> Any:
        return self.app.AsyncResult(self.id)
