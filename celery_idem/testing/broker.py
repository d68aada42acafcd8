"""Keeps a test's plain Celery messages and results in memory, and runs the messages as a worker would."""

from datetime import datetime
from typing import Any

from celery import Celery
from celery.utils.nodenames import gethostname
from kombu import serialization

from ..bridge import native, scopes
from ..compat import internals
from ..model.rows import FAILURE, RETRY, SECOND
from ..runtime.calls import is_idempotent
from ..runtime.engine import Engine
from .clock import process_time


class Offline:
    def __init__(self, app: Celery, raised: dict[str, BaseException | None]) -> None:
        self._app, self._raised = app, raised
        self._messages: list[tuple[int, Any, Any, dict[str, Any]]] = []  # When each is due, and what it holds.

    def keep(self, producer: Any, name: str, message: Any, **options: Any) -> None:
        headers = {**message.headers, **(options.get("headers") or {})}
        scopes.add_scope(Engine.of(self._app), headers)
        kind, encoding, text = serialization.dumps(
            message.body, options.get("serializer") or self._app.conf.task_serializer
        )
        args, kwargs, embedded = serialization.loads(text, kind, encoding, accept=[kind])
        queue = getattr(options.get("queue"), "name", options.get("queue"))
        delivery = {"exchange": "", "routing_key": queue, "priority": options.get("priority")}
        request = {**message.properties, **headers, **embedded, "delivery_info": delivery, "hostname": gethostname()}
        eta = headers.get("eta")
        wait = round(datetime.fromisoformat(eta).timestamp() * SECOND) - process_time() if eta else 0
        self._messages.append((Engine.of(self._app).clock.now() + wait, args, kwargs, request))

    def due_times(self) -> list[int]:
        return [due for due, _, _, request in self._messages if request["task"] in self._app.tasks]

    def run_next(self) -> bool | None:
        """Handle the first message that is due. True if a plain task ran, False if it became a job, else None."""
        now = Engine.of(self._app).clock.now()
        for position, (due, args, kwargs, request) in enumerate(self._messages):
            name = request["task"]
            if due <= now and name in self._app.tasks:  # Others are for another service's workers.
                del self._messages[position]
                if is_idempotent(self._app.tasks[name]):
                    native.adopt_message(Engine.of(self._app), name, args, kwargs, request)
                    return False
                info = self.tracer(name)(request["id"], args, kwargs, request).info
                self._raised.pop(request["id"], None)
                if info and info.state in (FAILURE, RETRY):
                    self._raised[request["id"]] = info.retval.exc if info.state == RETRY else info.retval
                return True
        return None

    def tracer(self, name: str) -> Any:
        return internals.new_tracer(self._app.tasks[name])
