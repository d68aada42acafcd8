"""Gives a job the `self.request` that Celery would have made of its own message."""

from collections.abc import Mapping
from copy import deepcopy
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from celery.app.task import Context

from ..errors import FlowError
from ..model import codec
from ..model.headers import ALIAS, PROPERTIES
from ..model.keys import PER_CALL
from ..model.rows import PENDING, SECOND, Lane
from ..model.runs import Relay, Task
from ..model.specs import Kind
from .current import running

if TYPE_CHECKING:
    from .engine import Engine

_FOLLOWERS = ("chain", "callbacks", "errbacks")
_NOT_CUSTOM = {*vars(Context), "argsrepr", "kwargsrepr", ALIAS, PROPERTIES} - {"headers"}


def traced_id(engine: "Engine", job: Task) -> str:
    """The id that Celery's tools see. A PER_CALL job is not shared, so it goes by the id of its message, if any."""
    if ALIAS in job.headers and getattr(engine.app.tasks.get(job.task), "key", None) is PER_CALL:
        return str(codec.loads(job.headers).get(ALIAS, job.id))
    return job.id


def request_of(engine: "Engine", job: Task, worker: str) -> dict[str, Any]:
    (task, queue, options), id = Lane.parse(job.lane), traced_id(engine, job)
    request: dict[str, Any] = {
        "task": task,
        "root_id": id,
        "correlation_id": id,
        "retries": job.attempts,
        "hostname": worker,
        "ignore_result": engine.configs[task].task.ignore_result,
        "timelimit": (options.get("time_limit"), options.get("soft_time_limit")),
        "delivery_info": {"exchange": "", "routing_key": queue, "priority": options.get("priority")},
        "properties": {"correlation_id": id},
        "headers": {},
    }
    if job.parent and job.interests and job.interests[0].kind is not Kind.RELAY:
        request["root_id"] = request["parent_id"] = job.parent  # Its flow, unless a task sent that.
    if job.eta or job.expires:
        request.update(eta=_spelled(job.eta), expires=_spelled(job.expires))
    if job.headers or job.scope is not None:
        # Some libraries look for headers at the top of a request, and some under `headers`.
        headers = {**codec.loads(job.headers or "{}"), **engine.scopes.headers(job.scope)}
        request.update(headers, headers={name: value for name, value in headers.items() if name not in _NOT_CUSTOM})
        request["properties"].update(request.pop(PROPERTIES, ()))
    request["id"] = id
    return request


def _spelled(time: int) -> str | None:
    return datetime.fromtimestamp(time / SECOND, timezone.utc).isoformat() if time else None


class Canvas:
    """What follows a job in one of Celery's canvases. Only its body sees that, or the tracer would send it too."""

    def __init__(self, engine: "Engine", job: Task, id: str) -> None:
        waiting = {each.kind: each.flow for each in reversed(job.interests) if each.state == PENDING}
        relay = self.relay = engine.read(waiting[Kind.RELAY]) if Kind.RELAY in waiting else None
        self._message: Mapping[str, Any] = engine.decode(relay.request) if isinstance(relay, Relay) else {}
        # A job that other canvases may share is no member of this one's group.
        names = (*_FOLLOWERS, "chord", "group", "group_index") if self._message.get("id") == id else _FOLLOWERS
        self.given = {name: self._message.get(name) or None for name in names} if self._message else {}
        if "group_index" in self.given:
            self.given["group_index"] = self._message.get("group_index")
        self._in_chain = Kind.CHAIN in waiting
        self._request: Any = None

    @staticmethod
    def concerns(job: Task) -> bool:
        return not {Kind.RELAY, Kind.CHAIN}.isdisjoint([interest.kind for interest in job.interests])

    def show(self, request: Any) -> None:
        self._request = request
        if self.given:
            vars(request).update(deepcopy(self.given))
        if self._in_chain:
            request.__class__ = _InChain

    def hide(self) -> None:
        for name in self.given.keys() - {"group", "group_index"}:
            vars(self._request).pop(name, None)

    def edits(self, serializer: str) -> str:
        """What the body has changed, for `apply_edits`."""
        now = vars(self._request) if self._request and self.given else {}
        edited = {name: now[name] for name in _FOLLOWERS if name in now and now[name] != self.given[name]}
        return codec.dump_result({**edited, "id": self._message["id"]}, serializer, "a canvas") if edited else ""


def apply_edits(request: Any, edits: Mapping[str, Any]) -> None:
    """A job that stops one canvas stops all that share it. Any other change is for its own message alone."""
    request.update(
        {name: edits[name] for name in _FOLLOWERS if name in edits and (not edits[name] or edits["id"] == request.id)}
    )


class _InChain(Context):  # type: ignore[misc]
    @property
    def chain(self) -> None:
        return None

    @chain.setter
    def chain(self, value: Any) -> None:
        if run := running.get():
            run.exhausted = True
        raise FlowError(
            f"{self.task} is in a celery_idem chain, which request.chain cannot change. Raise Ignore to stop it."
        )
