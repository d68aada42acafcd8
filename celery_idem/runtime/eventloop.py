"""Runs `async def` bodies on a loop that outlives them, since a client belongs to the loop on which it connected.

A worker has one loop for each process, in a thread of its own, so the threads pool shares clients too. Where async
code made the call, as in a web server, the body runs on that code's loop. The job's own thread waits meanwhile.
"""

import asyncio
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from ..compat import internals
from . import forks
from .current import slots

if TYPE_CHECKING:
    from .engine import Engine

T = TypeVar("T")
Loop = asyncio.AbstractEventLoop


class _Caller(NamedTuple):
    """What is known of the async code that is waiting for this thread."""

    loop: Loop | None = None
    blocked: tuple[Loop, ...] = ()  # These loops stand still until this thread is done.
    # The body's queries stay in its caller's thread, or a hundred gathered calls would open a hundred connections.
    keeps_queries: bool = False
    calls: "set[asyncio.Future[Any]] | None" = None  # The running body's direct calls.


_NOBODY = _Caller()
_caller: ContextVar[_Caller] = ContextVar("caller", default=_NOBODY)


class _Process:
    def __init__(self) -> None:
        self.loops: list[Loop] = []  # A second is needed only by a body that blocks the first to run a job eagerly.
        self.lock = threading.Lock()
        # Each of these threads waits for a body. In asyncio's small pool they would leave none for the bodies' DNS.
        self.threads = ThreadPoolExecutor(sys.maxsize, "celery_idem call")


# The last is this process's. A forked child keeps its parent's, since freeing that loop would take the parent's
# sockets off the epoll instance that they share.
_processes = [_Process()]


def _in_child() -> None:
    _processes.append(_Process())
    _caller.set(_NOBODY)


forks.on_fork(in_child=_in_child)


def _start_loop() -> Loop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=_serve, args=(loop,), name="celery_idem loop", daemon=True).start()
    return loop


def _serve(loop: Loop) -> None:
    if (greenlet := sys.modules.get("greenlet")) and greenlet.getcurrent().parent is not None:
        _hide_from_other_greenlets(greenlet)
    asyncio.set_event_loop(loop)
    while True:
        with suppress(SystemExit, KeyboardInterrupt):  # One body's `sys.exit()` or `loop.stop()` must not end others.
            loop.run_forever()


def _hide_from_other_greenlets(greenlet: Any) -> None:
    """Under gevent the loop shares a thread with sync jobs, whose queries Django would refuse if they saw it."""

    def switched(event: str, greenlets: tuple[Any, Any]) -> None:
        origin, target = greenlets
        origin.idem_loop = asyncio._get_running_loop()
        # SQLAlchemy's async code runs in children of the loop's greenlet.
        asyncio._set_running_loop(getattr(target, "idem_loop", getattr(target.parent, "idem_loop", None)))
        if earlier:
            earlier(event, greenlets)

    earlier = greenlet.gettrace()
    greenlet.settrace(switched)


def _shared_loop(blocked: tuple[Loop, ...]) -> Loop:
    forks.notice()
    process = _processes[-1]
    with process.lock:
        if not (free := [loop for loop in process.loops if loop not in blocked]):
            process.loops.append(_start_loop())
        return (free or process.loops[-1:])[0]


def _servers_loop(engine: "Engine") -> Loop | None:
    """The loop that has put a `def` handler into this thread. Starlette and FastAPI do that through AnyIO."""
    if "anyio" in sys.modules:
        from anyio import from_thread

        with suppress(RuntimeError):  # This is no thread of AnyIO's.
            return from_thread.run_sync(asyncio.get_running_loop)
    return engine.transactions.servers_loop()


def run(engine: "Engine", scope: str | None, coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a body, and return once it has ended. An interruption, such as a soft time limit, cancels it."""
    caller, here = _caller.get(), asyncio._get_running_loop()
    blocked = (*caller.blocked, here) if here else caller.blocked
    loop = caller.loop or (None if here else _servers_loop(engine))
    if not (loop and loop.is_running()) or loop in blocked:
        loop = _shared_loop(blocked)
    return _Body(engine, scope, coroutine, loop, blocked, lends=not (here or caller.keeps_queries)).wait()


class _Body(Executor, Generic[T]):
    """One body on a loop, and the job's thread, which waits for it.

    With `lends`, that thread runs the body's Django queries meanwhile, and this object is their executor.
    """

    def __init__(
        self,
        engine: "Engine",
        scope: str | None,
        coroutine: Coroutine[Any, Any, T],
        loop: Loop,
        blocked: tuple[Loop, ...],
        lends: bool,
    ) -> None:
        self._engine, self._scope, self._coroutine, self._loop, self._lends = engine, scope, coroutine, loop, lends
        self._calls: set[asyncio.Future[Any]] = set()
        self._caller = _Caller(loop, blocked, calls=self._calls)
        self._tasks = internals.current_tasks()
        self._work: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._outcome: Future[T] = Future()
        self._task: asyncio.Task[None] | None = None
        self._ended = False

    def wait(self) -> T:
        interruption: BaseException | None = None
        while True:
            try:
                self._work_until_ended()
                break
            except BaseException as error:
                if interruption:  # A second Ctrl-C.
                    raise
                interruption = error
                self._loop.call_soon_threadsafe(self._cancel)
                if isinstance(error, SystemExit):  # The process is to end, even if the body never awaits again.
                    with suppress(Empty):
                        while not self._ended:
                            self._work.get(timeout=1)()
                    raise
        outcome = vars(self).pop("_outcome")  # Or an error's traceback and this object would form a cycle.
        try:
            if outcome.done() and not isinstance(outcome.exception(), asyncio.CancelledError):
                return outcome.result()  # type: ignore[no-any-return]
            raise interruption or (outcome.exception() if outcome.done() else asyncio.CancelledError())
        finally:
            outcome = interruption = None

    def _work_until_ended(self) -> None:
        self._loop.call_soon_threadsafe(self._start)
        while not (self._ended and self._work.empty()):
            try:
                work = self._work.get(timeout=1)
            except Empty:
                if _is_abandoned(self._loop):
                    return
            else:
                work()

    def _start(self) -> "asyncio.Task[None]":
        """It may be called again: an interruption leaves it unknown whether the loop has been asked."""
        if not self._task:
            self._task = self._loop.create_task(self._run())
            self._task.add_done_callback(self._end)
        return self._task

    def _cancel(self) -> None:
        self._start().cancel()

    async def _run(self) -> None:
        engine = self._engine
        _caller.set(self._caller)
        if self._loop in _processes[-1].loops:
            engine.app.set_current()
        if self._lends:
            engine.transactions.send_queries_to(self)
        with internals.as_current_in_async(self._tasks):
            try:
                self._outcome.set_result(await engine.scopes.awaited(self._scope, self._coroutine))
            except BaseException as error:
                self._outcome.set_exception(error)
            # Direct calls run under this job's lease, so it waits for them, also when a `gather` has raised early.
            while self._calls:
                with suppress(asyncio.CancelledError):
                    await asyncio.wait(self._calls)

    def _end(self, task: "asyncio.Task[None]") -> None:
        self._coroutine.close()  # It may have been cancelled before it began.
        self._ended = True
        self._work.put(lambda: None)  # Wakes the waiting thread.

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":  # type: ignore[override]
        if self._ended:  # A task that the body started has outlived it.
            return _processes[-1].threads.submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        self._work.put(partial(_settle, future, partial(fn, *args, **kwargs)))
        return future


def _is_abandoned(loop: Loop) -> bool:
    """A script may leave a call on a loop that it neither runs nor closes. Python's exit would wait for it for ever."""
    try:
        if not loop.is_running():
            _processes[-1].threads.submit(bool)
    except RuntimeError:  # An executor refuses work once the interpreter is exiting.
        return True
    return loop.is_closed()


def _settle(future: "Future[T]", work: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)


def _on_behalf(caller: _Caller, work: Callable[[], T]) -> T:
    reset = _caller.set(caller)
    try:
        return work()
    finally:
        _caller.reset(reset)


def _start_thread(engine: "Engine", caller: _Caller, work: Callable[[], T]) -> "Future[T]":
    def tidily() -> T:
        engine.app.set_current()
        try:
            return _on_behalf(caller, work)
        finally:
            engine.transactions.tidy()  # The end of a request does not reach this thread's connections.

    forks.notice()
    return _processes[-1].threads.submit(copy_context().run, tidily)


async def direct_call(engine: "Engine", work: Callable[[], T]) -> T:
    """Make a direct call whose body comes back to this loop. It runs to its end even if the caller is cancelled."""
    caller = _caller.get()._replace(loop=asyncio.get_running_loop(), keeps_queries=True)
    call = asyncio.wrap_future(_start_thread(engine, caller, work))
    if caller.calls is not None:
        caller.calls.add(call)
        call.add_done_callback(caller.calls.discard)
    return await asyncio.shield(call)


def off_loop(engine: "Engine", work: Callable[[], T]) -> Awaitable[T]:
    """Use the store without blocking this loop."""
    caller = _caller.get()._replace(loop=asyncio.get_running_loop(), keeps_queries=False)
    if query := engine.transactions.as_query(partial(_on_behalf, caller, work)):
        return query
    if engine.app.conf.task_always_eager:
        return asyncio.wrap_future(_start_thread(engine, caller, work))
    return asyncio.to_thread(work)


def refuse_to_block(job: object) -> None:
    """In a pool of threads, the job that a body waits for may need the very loop that the wait would block."""
    if slots.get() > 1 and asyncio._get_running_loop() in _processes[-1].loops:
        raise RuntimeError(f"Waiting for {job} with get() would stop this worker's event loop. Use `await job.aget()`.")


def blocking_loop(engine: "Engine", work: Callable[[], T]) -> T:
    """Do work that cannot be done in a loop's thread, such as running jobs, for code that does not await it."""
    blocked = (*_caller.get().blocked, asyncio.get_running_loop())
    return _start_thread(engine, _Caller(blocked=blocked), work).result()
