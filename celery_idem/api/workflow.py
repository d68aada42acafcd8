"""What a workflow's function can call besides tasks and events: `sleep` and `remember`."""

from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial
from typing import Any, ParamSpec, TypeVar

from ..errors import BadArguments, IdemError
from ..model.keys import canonical
from ..model.specs import JobSpec
from ..model.workflows import Call
from ..runtime.answers import Answers
from ..runtime.calls import set_timing
from ..runtime.guards import replaying
from ..runtime.journal import SLEEP

P = ParamSpec("P")
R = TypeVar("R")


def current_pass(name: str, otherwise: str) -> Answers:
    if not (current := replaying.get()):
        raise IdemError(f"{name} works only in the function of a @workflow, and not inside remember(). {otherwise}")
    return current


def seconds_of(duration: Any, name: str) -> float:
    """A wait that comes out negative means now."""
    if isinstance(duration, bool) or not isinstance(duration, int | float | timedelta):
        raise BadArguments(f"{name} takes seconds or a timedelta, not {duration!r:.80}")
    timing = JobSpec()
    set_timing(timing, {"countdown": duration}, None)
    return timing.delay


def sleep(duration: float | timedelta | datetime) -> None:
    """Wait for this long, or until this moment. Meanwhile the workflow holds no worker."""
    current = current_pass("sleep()", "A task can raise Snooze instead.")
    if isinstance(duration, datetime):
        timing = JobSpec()
        set_timing(timing, {"eta": duration}, current.engine.app)
        current.wait(SLEEP, f"until {timing.at}", Call(until=timing.at), None)
    else:
        seconds = seconds_of(duration, "sleep()")
        current.wait(SLEEP, canonical(seconds), Call(), seconds)


def remember(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """Call a function, at least once, and give later passes the value that it returned."""
    current = current_pass("remember()", "Anywhere else, call the function itself.")
    if not callable(function):
        current.refuse(f"passes remember() the value {function!r:.80}. Pass the function: remember(timezone.now).")
    bound = partial(function, *args, **kwargs)  # This also unwraps a partial.
    inner: Any = bound.func
    name = getattr(inner, "__qualname__", type(inner).__qualname__)
    if name.endswith("<lambda>"):  # It has no name, so it is known by those that it uses.
        name = f"lambda: {' '.join(inner.__code__.co_names + inner.__code__.co_freevars)}"
    try:
        what = canonical([bound.args, bound.keywords])
    except BadArguments as error:
        current.refuse(f"passes {name} arguments that remember() cannot compare: {error} Or use a lambda.")
    return current.remember(f"remember({name})", name, what, bound)  # type: ignore[no-any-return]
