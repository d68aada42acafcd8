"""`@workflow`: a task whose function is replayed."""

from collections.abc import Callable
from datetime import timedelta
from inspect import iscoroutinefunction
from typing import Any, ParamSpec, TypeVar, overload

from ..errors import ConfigError
from ..model.specs import Kind
from .task import IdempotentTask, _Decorator, idempotent_task

P = ParamSpec("P")
R = TypeVar("R")
# Options of a task that belong on a workflow's steps.
_FOR_STEPS = ("retry", "autoretry_for", "max_retries", "atomic", "on_crash", "limit", "rate_limit", "debounce", "bind")


@overload
def workflow(function: Callable[P, R], /) -> IdempotentTask[P, R]: ...
@overload
def workflow(**options: Any) -> _Decorator: ...
def workflow(function: Any = None, /, **options: Any) -> Any:
    """Make a function a workflow. It takes `key`, `ttl`, `name` and routing, as a task does."""

    def decorate(function: Callable[P, R]) -> IdempotentTask[P, R]:
        name = options.get("name") or getattr(function, "__name__", repr(function))
        if iscoroutinefunction(function):
            raise ConfigError(f"The workflow {name} cannot be `async def`. Use `def`; its steps may be async.")
        if options.get("ttl") in (0, timedelta(0)):
            raise ConfigError(f"The workflow {name} cannot have ttl=0. For a new run on every call, use key=PER_CALL.")
        if misplaced := [option for option in _FOR_STEPS if options.get(option)]:
            raise ConfigError(f"The workflow {name} does not take {misplaced[0]}=. Give that to its steps.")
        return idempotent_task(idem_kind=Kind.WORKFLOW, **options)(function)  # type: ignore[no-any-return]

    return decorate(function) if function else decorate
