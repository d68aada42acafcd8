"""Which tenant a call is for. A scope is a tenant's name, "" for no tenant, or None where scopes are not in use."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

from kombu.utils.imports import symbol_by_name
from msgspec import Struct

from ..compat import internals
from ..errors import BadArguments, ConfigError
from .current import thread_starters

T = TypeVar("T")
LONGEST = 255


class _Inherited(Struct):
    scope: str | None  # The running job's.
    found: str | None  # What the project's function said as the job began. Any other answer is a switch of tenant.
    outside: Any = None

    def __enter__(self) -> None:
        self.outside = _inherited.set(self)

    def __exit__(self, *error: object) -> None:
        _inherited.reset(self.outside)


_inherited: ContextVar[_Inherited | None] = ContextVar("inherited", default=None)


class Scopes:
    header = "celery_idem_scope"  # Carries the scope in Celery's own messages.

    def __init__(self, function: Callable[[], str | None] | str | None) -> None:
        self._given, self.in_use = function, bool(function)

    @cached_property
    def _function(self) -> Callable[[], str | None]:
        """Imported on first use, since it may well live beside the project's models."""
        try:
            function: Callable[[], str | None] = symbol_by_name(self._given)
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigError(f"CELERY_IDEM['scope'] cannot be imported: {error}") from error
        if not callable(function):
            raise ConfigError(f"CELERY_IDEM['scope'] must name a function, not {function!r:.80}")
        return function

    def verify(self) -> None:
        if self._given:
            self._function  # noqa: B018

    def current(self) -> str | None:
        """The scope of a call that is made here and names none."""
        inherited = _inherited.get()
        if not self._given:
            return inherited.scope if inherited else self._carried() or _of_thread()
        if inherited and self._glance() == inherited.found:
            return inherited.scope
        scope = self._ask()
        return scope if scope or inherited else self._carried() or _of_thread() or ""

    def of(self, options: Mapping[str, Any]) -> str | None:
        """The scope of a call with these options of `apply_async`."""
        return self.named(options["scope"]) if "scope" in options else self.current()

    def named(self, name: object) -> str | None:
        if name is None:
            return "" if self._given else None
        if not _is_name(name):
            raise BadArguments(f"A scope must be None, or printable text up to {LONGEST} characters: {name!r:.80}")
        return str.__str__(name)

    def headers(self, scope: str | None) -> dict[str, str]:
        return {} if scope is None else {self.header: scope}

    def entered(self, scope: str | None) -> AbstractContextManager[None]:
        """Run code on behalf of a job in this scope."""
        return _Inherited(scope, self._glance() if self._given else None)

    async def awaited(self, scope: str | None, body: Awaitable[T]) -> T:
        """The same for an async body, in whose thread the project's function may give another answer."""
        with self.entered(scope):
            return await body

    def _ask(self) -> str:
        name = self._function()
        if name is not None and not _is_name(name):
            raise ConfigError(
                f"CELERY_IDEM['scope'] must return None, or printable text up to {LONGEST} characters: {name!r:.80}"
            )
        return self.named(name) or ""

    def _glance(self) -> str | None:
        """None if the function raises, as one that reads the current request does on a worker."""
        try:
            return self._ask()
        except Exception:
            return None

    def _carried(self) -> str | None:
        """A plain task passes on the scope of its message, so that a canvas keeps it across plain steps."""
        task = internals.worker_task()
        name = task and (task.request.get(self.header) or (task.request.headers or {}).get(self.header))
        return self.named(name) if name else None


def _of_thread() -> str | None:
    """A thread that a body starts has neither the job's context nor the project's."""
    for run, at_once in thread_starters().items():
        if run.job.scope and at_once > 1:
            raise BadArguments(
                f"A thread sent a call for no tenant while {run.job} was running for one, in a pool that runs several "
                "jobs in one process. Start the thread's work with contextvars.copy_context().run, or pass scope=."
            )
        if run.job.scope:
            return run.job.scope
    return None


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST
