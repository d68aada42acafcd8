"""Gives Celery's own messages the sender's scope, since they may lead to an idempotent task."""

from contextlib import suppress
from typing import Any

from celery import current_app, signals

from ..errors import BadArguments
from ..runtime.current import running
from ..runtime.engine import Engine


@signals.before_task_publish.connect  # type: ignore[untyped-decorator]
def _on_publish(headers: dict[str, Any], **_: Any) -> None:
    run = running.get()
    if run or current_app.conf.get("idem") is not None:
        add_scope(run.engine if run else Engine.of(), headers)


def add_scope(engine: Engine, headers: dict[str, Any]) -> None:
    if engine.scopes.header not in headers:
        with suppress(BadArguments):  # The message is most likely for a plain task, which needs no scope.
            headers.update(engine.scopes.headers(engine.scopes.current()))
