"""Keeps a test's plain Celery messages and results in memory, and runs the messages as a worker would."""

import time
from datetime import datetime
from typing import Any

from celery import Celery
from celery.utils.nodenames import gethostname
from kombu import serialization

from ..bridge import native, scopes
from ..compat import internals
from ..model.rows import SECOND
from ..runtime.calls import is_idempotent
from ..runtime.engine import Engine


class Offline:
    def __init__(self, app: Celery) -> None:
        self._app = app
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
        wait = datetime.fromisoformat(headers["eta"]).timestamp() - time.time() if headers.get("eta") else 0
        self._messages.append((Engine.of(self._app).clock.now() + round(wait * SECOND), args, kwargs, request))

    def run_next(self) -> bool | None:
        """Handle the first message that is due, if any. Returns whether it was a plain task's run."""
        now = Engine.of(self._app).clock.now()
        for position, (due, args, kwargs, request) in enumerate(self._messages):
            name = request["task"]
            if due <= now and name in self._app.tasks:  # Others are for another service's workers.
                del self._messages[position]
                if is_idempotent(self._app.tasks[name]):
                    native.adopt_message(Engine.of(self._app), name, args, kwargs, request)
                    return False
                self.tracer(name)(request["id"], args, kwargs, request)
                return True
        return None

    def tracer(self, name: str) -> Any:
        return internals.new_tracer(self._app.tasks[name])
