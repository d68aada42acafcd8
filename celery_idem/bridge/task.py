"""`@idempotent_task` and its base class: Celery's task interface, led into the store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Concatenate, Generic, Literal, NoReturn, ParamSpec, Protocol, TypeVar, overload

from celery import Task, shared_task
from celery.exceptions import Retry
from celery.local import Proxy
from celery.result import EagerResult
from kombu.utils.imports import symbol_by_name

from ..api.job import Job
from ..compat import internals
from ..errors import BadArguments, ConfigError, StoreUnavailable
from ..machine import actions
from ..model.headers import ALIAS
from ..model.keys import PER_CALL, KeyOption
from ..model.limits import Limit
from ..model.retry import RetryPolicy
from ..model.rows import PENDING, RETRY
from ..model.specs import DEFAULT_TTL, JobSpec, Kind
from ..runtime import direct, eventloop
from ..runtime.calls import add_headers
from ..runtime.checkpoints import Checkpoints
from ..runtime.current import numbering, running
from ..runtime.engine import Engine
from ..runtime.guards import replaying
from ..runtime.retries import AskedRetry
from ..runtime.sending import chunks, send
from . import beat, hooks, messages, native, scopes  # noqa: F401  (importing `hooks` and `scopes` installs them)

P = ParamSpec("P")
R = TypeVar("R")


class IdempotentTask(messages.Receiver, Generic[P, R]):
    """A task whose calls are jobs in the store. Its helpers have names that no project's class would use."""

    name: str
    key: KeyOption = None
    ttl: float | timedelta | None = DEFAULT_TTL
    debounce: float | timedelta | None = None
    max_delay: float | timedelta | None = None
    atomic = False
    on_crash: Literal["retry", "fail"] = "retry"
    limit: Limit | Sequence[Limit] | None = None
    retry_policies: RetryPolicy | Sequence[RetryPolicy] | None = None  # The option `retry`.
    idem_kind = Kind.TASK

    # Celery's own retry options, which become policies.
    autoretry_for: Sequence[type[BaseException]] = ()
    dont_autoretry_for: Sequence[type[BaseException]] = ()
    retry_kwargs: Mapping[str, Any] = {}
    retry_backoff: bool | float = False
    retry_backoff_max: float = 600
    retry_jitter = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "over_app_task" in vars(cls):  # Only now is the app known, whose base class `@shared_task` would use.
            cls.__bases__ = (_combined(cls.app.Task, vars(cls)["over_app_task"]),)
        for base in cls.__mro__[cls.__mro__.index(internals.Traced) + 1 : cls.__mro__.index(Task)]:
            if hidden := sorted(vars(base).keys() & {"__call__", "apply", "apply_async", "delay", "replace", "retry"}):
                raise ConfigError(
                    f"{cls.__name__} must list {base.__name__} before IdempotentTask, or its {hidden[0]} never runs"
                )
        for name in ("Request", "Strategy"):
            if getattr(cls, name) != getattr(messages.Receiver, name):
                raise ConfigError(
                    f"{cls.__name__} has a {name} of its own, which would never see a job: many jobs share a message. "
                    f"Use hooks such as on_failure instead, and pass {name}=IdempotentTask.{name}; or leave it plain."
                )
        # The option `retry` arrives as an attribute, where it would hide the method.
        if "retry" in vars(cls) and not callable(vars(cls)["retry"]):
            cls.retry_policies = vars(cls)["retry"]
            del cls.retry
        if callable(vars(cls).get("key")):
            cls.key = staticmethod(vars(cls)["key"])
        # The guard goes round a project's own `__call__`, which may well call `run` itself.
        inner = vars(cls).get("__call__") or (lambda self, /, *a, **k: super(cls, self).__call__(*a, **k))

        def guarded(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if type(self) is not cls:
                return inner(self, *args, **kwargs)
            run = running.get()
            if run and run.config.task is self and not run.begun:
                return run.traced(args, kwargs)
            if workflow := replaying.get():
                return workflow.step(self.__spec(workflow.engine, args, kwargs, {}))
            if self.idem_kind is Kind.WORKFLOW:
                raise RuntimeError(f"{self.name} is a workflow, which may wait for days. Send it with .delay().")
            return direct.call(Engine.of(self.app), self.name, args, kwargs)

        cls.__call__, cls.idem_body = guarded, inner  # type: ignore[method-assign]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.run(*args, **kwargs)  # type: ignore[no-any-return]

    idem_body = __call__  # What a job runs: `run`, inside any `__call__` of the project's own.

    def delay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return self.apply_async(args, kwargs)

    async def adelay(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        """`delay()` for async code: it does not block the event loop."""
        return await eventloop.off_loop(Engine.of(self.app), lambda: self.delay(*args, **kwargs))

    async def aapply_async(self, *args: Any, **options: Any) -> Job[R]:
        return await eventloop.off_loop(Engine.of(self.app), lambda: self.apply_async(*args, **options))

    def apply_async(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        task_id: str | None = None,
        producer: Any = None,
        link: Any = None,
        link_error: Any = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Job[R]:
        """Send a job. Takes Celery's options, and `idempotency_key`."""
        if task_id or link or link_error or shadow:
            options.update(task_id=task_id, producer=producer, link=link, link_error=link_error, shadow=shadow)
        try:
            job = self.__send(args or (), kwargs or {}, options)
        except StoreUnavailable:
            # A plain task's canvas would end here. As a message, its next step waits in the broker for the store.
            if running.get() or not internals.worker_task() or not native.is_native(options):
                raise
            if options.get("idempotency_key") is not None or self.app.conf.task_always_eager:
                raise
            return Task.apply_async(self, args, kwargs, **options)  # type: ignore[no-any-return]
        if options.get("ignore_result", self.ignore_result) and not self.app.conf.task_always_eager:
            # The setting `task_ignore_result` is about a result backend, which a job with a key has never needed.
            job.ignored = self.key is PER_CALL or "ignore_result" in options or not self.app.conf.task_ignore_result
        parent = self.key is PER_CALL and options.get("add_to_parent", True) and internals.worker_task()
        if parent and self.app.conf.result_backend:
            parent.add_trail(Job(job._engine, job.id))  # For its AsyncResult's `children`, without the arguments.
        return job

    # A send inside a transaction already waits for the commit.
    def delay_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> Job[R]:
        return self.delay(*args, **kwargs)

    def apply_async_on_commit(self, *args: Any, **kwargs: Any) -> Job[R]:
        return self.apply_async(*args, **kwargs)

    def apply(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        throw: bool | None = None,
        **options: Any,
    ) -> Any:
        """Run a job here, with its retries, through the same guard as on a worker."""
        job = self.__send(args or (), kwargs or {}, options, here=True)
        if (self.app.conf.task_eager_propagates if throw is None else throw) and job.failed():
            raise job.result
        # It may be running elsewhere. One that is still waiting is paused or snoozes for ever, and is left so.
        outcome = None if job.state in (PENDING, RETRY) else job.get(propagate=False, disable_sync_subtasks=False)
        return EagerResult(job.id, outcome, job.state, job.traceback, name=self.name)

    def __send(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any], here: bool = False
    ) -> Job[R]:
        engine = Engine.of(self.app)
        if native.is_native(options):
            return native.adopt(engine, self.name, args, kwargs, self.__derived(args, kwargs, options), here)
        spec = self.__spec(engine, args, kwargs, options)
        return Job.of(engine, spec, *send(engine, [spec], here))

    def __spec(
        self, engine: Engine, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> JobSpec:
        options = self.__derived(args, kwargs, options)
        spec = engine.configs[self.name].spec(args, kwargs, options, numbering())
        add_headers(engine.app, spec, args, kwargs, options)
        return spec

    def __derived(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Add what Celery works out for a message: the mark of beat, and a shadow name."""
        if headers := beat.marked(options.get("headers")):
            options = {**options, "headers": headers}
        if not options.get("shadow") and (shadow := self.shadow_name(args, kwargs, options)):
            options = {**options, "shadow": shadow}
        return options

    def delay_many(self, calls: Iterable[Sequence[Any]], **options: Any) -> int:
        """Send a job for each tuple of arguments. Returns how many were new; inside a transaction, how many."""
        if unusable := [key for key in ("link", "link_error", "task_id") if options.get(key)]:
            raise TypeError(f"{self.name}.delay_many does not take {unusable[0]}=. Add chains to a Batch instead.")
        engine = Engine.of(self.app)

        def spec(args: Sequence[Any]) -> JobSpec:
            if not isinstance(args, list | tuple):
                raise BadArguments(
                    f"{self.name}.delay_many takes a tuple of arguments for each job, not {type(args).__name__}. "
                    "For one argument, write delay_many((value,) for value in values)."
                )
            return self.__spec(engine, args, {}, options)

        specs = map(spec, calls)
        return sum(not receipt.merged for chunk in chunks(specs) for receipt in send(engine, chunk, bulk=True))

    def retry(
        self,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        exc: BaseException | None = None,
        throw: bool = True,
        eta: datetime | None = None,
        countdown: float | None = None,
        max_retries: int | None = None,
        **options: Any,
    ) -> Exception:
        """Celery's `self.retry()`, except that the wait is spent in the store."""
        run, request = running.get(), self.request
        if not run or run.config.task is not self or request.called_directly:
            raise exc or Retry("Task can be retried", None)
        most = self.max_retries if max_retries is None else max_retries
        if most is not None and request.retries >= most:
            run.exhausted = True
            raise exc or self.MaxRetriesExceededError(
                f"Can't retry {self.name}[{request.id}]", task_args=request.args, task_kwargs=request.kwargs
            )
        if native.is_native(options):
            raise BadArguments(f"A retry of {self.name} keeps its id and its canvas. Send a new call to change those.")
        call = run.config.parameters.amended((request.args, request.kwargs), args, kwargs)
        when = {"eta": eta} if eta else {"countdown": self.default_retry_delay if countdown is None else countdown}
        retry = AskedRetry(run.engine, run.job, call, (args, kwargs) != (None, None), exc, {**options, **when})
        if run.done:
            retry.send_late()
        else:
            run.retries.append(retry)
        if throw:
            raise retry.exception
        return retry.exception  # type: ignore[no-any-return]

    def replace(self, sig: Any) -> NoReturn:
        """End this run, and let the job take its outcome from a signature, canvas or flow."""
        self.on_replace(native.as_replacement(sig, self.request))

    def on_replace(self, sig: Any) -> NoReturn:
        native.replace(Engine.of(self.app), sig)

    def update_state(
        self, task_id: str | None = None, state: str | None = None, meta: Any = None, **kwargs: Any
    ) -> None:
        """Also reports under the id that a Celery message gave the job, which is the one its sender polls."""
        if (run := running.get()) and run.config.task is self and task_id in (None, run.job.id, self.request.id):
            Checkpoints.of(run).inform(meta)
        for id in filter(None, [task_id] if task_id else {self.request.id, self.request.get(ALIAS)}):
            super().update_state(id, state, meta, **kwargs)

    def pause(self) -> None:
        """Let no worker start a job of this task. Sending goes on, and running jobs finish."""
        Engine.of(self.app).transact(lambda tx: actions.set_paused(tx, self.name, True))

    def resume(self) -> None:
        Engine.of(self.app).transact(lambda tx: actions.set_paused(tx, self.name, False))


def _combined(base: type, attributes: dict[Any, Any]) -> type:
    """A project's base class comes first, so that what it overrides still applies."""
    if issubclass(base, IdempotentTask):
        return type(base.__name__, (base,), attributes)
    durable = {name: vars(IdempotentTask)[name] for name in ("delay_on_commit", "apply_async_on_commit")}
    return type(base.__name__, (IdempotentTask,) if base is Task else (base, IdempotentTask), {**durable, **attributes})


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> IdempotentTask[P, R]: ...


class _BoundDecorator(Protocol):
    def __call__(self, function: Callable[Concatenate[Any, P], R], /) -> IdempotentTask[P, R]: ...


@overload
def idempotent_task(function: Callable[P, R], /) -> IdempotentTask[P, R]: ...
@overload
def idempotent_task(*, bind: Literal[True], **options: Any) -> _BoundDecorator: ...
@overload
def idempotent_task(*, bind: Literal[False] = False, **options: Any) -> _Decorator: ...
def idempotent_task(function: Any = None, /, **options: Any) -> Any:
    """Like `@shared_task`, or with `app=` like `@app.task`. Adds `key`, `ttl`, `retry`, `atomic` and more."""
    # Celery 5.7 warns about routing on a task's own class, but not on its base.
    routing = {key: options.pop(key) for key in ("queue", "exchange", "routing_key", "priority") if key in options}
    if base := options.pop("base", None):
        options.update(base=_combined(symbol_by_name(base), routing))
    else:
        options.update(base=IdempotentTask, over_app_task=routing)
    bound_to = options.pop("app", None)

    def decorate(function: Any) -> Any:
        def task() -> Any:
            app = bound_to or internals.default_app()
            return app.tasks[options.get("name") or app.gen_task_name(function.__name__, function.__module__)]

        (bound_to.task if bound_to else shared_task)(**options)(function)
        proxy = Proxy(task)
        object.__setattr__(proxy, "idem_options", options)  # For `Event.subscribe`. Using the proxy finalises the app.
        return proxy

    return decorate(function) if function else decorate
