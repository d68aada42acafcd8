"""Celery's private names for apps and tasks: which are current, and the tracer that runs a task."""

from asyncio import _get_running_loop
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

from celery import Task, _state, signals
from celery.app import trace
from celery.app.task import Context
from celery.exceptions import InvalidTaskError
from celery.fixups.django import DjangoFixup
from celery.result import ResultBase
from celery.utils import threads
from celery.utils.functional import arity_greater
from celery.worker.request import Request

from ..errors import ConfigError
from ..model.keys import PER_CALL

Tracer = Callable[[str, Any, Any, dict[str, Any]], Any]


def default_app() -> Any:
    """Celery's current app, unless that has no `idem` setting and another has.

    An app is current only in the thread that made it, and only until a second one is made there.
    """
    current = _state.get_current_app()
    if "idem_engine" in vars(current) or current.conf.get("idem") is not None:
        return current
    apps = [app for app in list(_state._get_active_apps()) if app.conf.get("idem") is not None]
    if len(apps) > 1:
        raise ConfigError(
            f"{len(apps)} Celery apps have an `idem` setting, and none of them is current in this thread. "
            "Pass app=, as in @idempotent_task(app=app), or call app.set_default()."
        )
    return apps[0] if apps else current


# By thread, or just true under USE_FAST_LOCALS.
_stacks = getattr(getattr(_state._task_stack, "_local", None), "__storage__", True)


def worker_task() -> Any:
    """The task that a worker is running here, if any. Direct calls do not count."""
    return _state.get_current_worker_task() if _stacks else None  # Celery's own answer costs an exception.


@contextmanager
def as_current(task: Any, request: Mapping[str, Any]) -> Iterator[None]:
    """Give `current_task` and `task.request` their values, as `Task.__call__` does."""
    _state._task_stack.push(task)
    task.push_request(**request)
    try:
        yield
    finally:
        task.pop_request()
        _state._task_stack.pop()


def current_tasks() -> list[tuple[Any, Any]]:
    """The tasks that are running here, outermost first, each with its request."""
    return [(task, task.request) for task in _state._task_stack.stack]


_async_body: ContextVar[object] = ContextVar("async_body", default=None)


def _stack_owner() -> object:
    return (_get_running_loop() and _async_body.get()) or threads.get_ident()


@contextmanager
def as_current_in_async(tasks: list[tuple[Any, Any]]) -> Iterator[None]:
    """Celery keeps `current_task` and `task.request` by thread. Bodies that share a loop each get their own."""
    _async_body.set(object())
    with ExitStack() as undo:
        for task, request in tasks:
            for stack, value in (_state._task_stack, task), (task.request_stack, request):
                if not hasattr(stack, "__ident_func__"):
                    raise ConfigError(f"{task.name} is `async def`, which needs USE_FAST_LOCALS to be unset")
                stack.__ident_func__ = _stack_owner
                stack.push(value)
                undo.callback(stack.pop)
        yield


def new_tracer(task: Any, eager: bool = False) -> Tracer:
    tracer: Tracer = trace.build_tracer(task.name, task, eager=eager, app=task.app)
    return tracer


def plain_tracer(task: Any) -> Tracer:
    """The one that a worker has made for a plain task, if this is a worker."""
    return task.__trace__ or new_tracer(task)


def traced(error: BaseException | None = None) -> Any:
    """What a tracer returns. It reaches the worker's parent as `Message.on_end`."""
    return trace.trace_ok_t(error and repr(error), error and trace.TraceInfo("FAILURE", error), 0.0, None)


def without_models(task: Any, args: Any, kwargs: Any) -> Any:
    """From Celery 5.7 on, a task with `pydantic=True` can be sent models."""
    dump = getattr(task, "_dump_pydantic_arguments", None)
    return dump(args, kwargs) if dump else (args, kwargs)


def custom_headers(request: Mapping[str, Any]) -> dict[str, Any]:
    """The headers that a sender added to a message. Sentry nests its own, which hides the others from Celery."""
    return {**(Context({**request, "headers": None}).headers or {}), **(request.get("headers") or {})}


def autodiscover(app: Any) -> None:
    """Import the app's tasks. Celery's Django fixup is left out: it would run the system checks, which call this."""
    for receiver in signals.import_modules._live_receivers(app):
        if not isinstance(getattr(receiver, "__self__", None), DjangoFixup):
            receiver(signal=signals.import_modules, sender=app)


class Joinable(ResultBase):  # type: ignore[misc]
    """What a result backend asks of the members of a `ResultSet` that it joins natively."""

    @property
    def _cache(self) -> dict[str, Any] | None:
        return self.idem_meta()  # type: ignore[no-any-return]


class Traced(Task):  # type: ignore[misc]
    """Celery calls `idem_receive` for each message, in place of its tracer, which is kept in `celery_tracer`."""

    celery_tracer: Any = None
    _orig_run = None  # Stops Celery from wrapping `run` for `autoretry_for`.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # Celery calls an errback in place, with objects that make no key, unless its header is a partial.
        if "__header__" in vars(cls) and not (cls.key is PER_CALL and arity_greater(cls.__header__, 2)):
            cls.__header__ = staticmethod(partial(cls.__header__))

    @property
    def __trace__(self) -> Any:
        return self.idem_receive if self.celery_tracer else None

    @__trace__.setter
    def __trace__(self, tracer: Any) -> None:
        self.celery_tracer = tracer

    def _get_exec_options(self) -> dict[str, Any]:
        return {**super()._get_exec_options(), **self.idem_routing()}


def send_received(task: Any, args: Any, kwargs: Any, request: dict[str, Any], canvas: Mapping[str, Any]) -> None:
    """Send `task_received` for a job, with the `Request` that its own message would have had."""
    message = SimpleNamespace(content_type=None, content_encoding=None, headers=request, body=(args, kwargs, canvas))
    message.delivery_info, message.properties = request["delivery_info"], request["properties"]
    with suppress(InvalidTaskError):  # A header of the sender's is called `eta`, say.
        received = Request(message, app=task.app, hostname=request["hostname"], task=task, decoded=True)
        signals.task_received.send(task, request=received)  # The consumer is in the parent process.
