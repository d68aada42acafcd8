"""Plays worker, sweeper and clock inside a test. The fixture `idem` is one of these."""

from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from celery import Celery
from celery.exceptions import WorkerLostError

from ..compat.internals import default_app
from ..compat.offline import offline, patched
from ..conf import Settings
from ..errors import to_seconds
from ..machine.transaction import Transaction
from ..machine.upkeep import due_at
from ..model.rows import NEVER, SECOND, Index
from ..runtime.current import running, slots
from ..runtime.engine import Done, Engine
from ..runtime.recovery import recover
from ..runtime.slices import claim, run_claimed
from ..runtime.sweeper import sweep
from ..stores import Store
from ..stores.memory import MemoryStore
from .broker import Offline
from .clock import ProcessClock
from .errors import raise_first

ENDLESS = 100_000  # Runs in one `drain()`.


class Crash(BaseException):
    """Stands for the death of the process. A direct call lets it through to the test."""


class _Engine(Engine):
    in_test = True
    clock: ProcessClock
    raised: dict[str, BaseException | None]

    def _committed(self, tx: Transaction, *args: Any, **kwargs: Any) -> Done[Any]:
        self.clock.reach(tx.now)
        attempt = running.get()
        direct = attempt.job.id if attempt and attempt.job.borrowed else ""  # Its caller gets the error.
        failed = (run.id for name, run, _ in tx.signals if name in ("failed", "retried") and run.id != direct)
        self.raised.update(dict.fromkeys(failed))
        return super()._committed(tx, *args, **kwargs)


class Harness:
    """Use it in a `with` block. Its store is empty and in memory, unless one is given.

    With the store "django" it is in the test database instead, if the test runs in a transaction there or says that
    it `commits` to one. Then `atomic` tasks roll back with their records.
    """

    def __init__(self, app: Celery | None = None, store: Store | None = None, *, commits: bool = False) -> None:
        self._app = app or default_app()
        self._store, self._commits = store, commits
        self._crashes: Counter[str] = Counter()
        self._raised: dict[str, BaseException | None] = {}

    def __enter__(self) -> "Harness":
        app, settings = self._app, Settings.parse(self._app.conf.get("idem"))
        with ExitStack() as stack:
            if not self._store:
                self._store = MemoryStore()
                if settings.store == "django":
                    in_database = Engine(app, settings, self._store).transactions.open_test_store(self._commits)
                    self._store = in_database or self._store
                stack.callback(self._store.close)
            self._clock = ProcessClock(self._store)
            stack.callback(self._clock.reset)
            stack.enter_context(patched(app, idem_engine=None, idem_reload=self._reload))
            self._start(settings)
            stack.callback(lambda: self.engine.transactions.close())
            self._offline = Offline(app, self._raised)
            stack.enter_context(offline(app, self._offline.keep))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self, settings: Settings) -> None:
        engine = self.engine = self._app.idem_engine = _Engine(self._app, settings, self._store, self._clock)
        engine.raised = self._raised
        engine.waker.stop()
        engine.leases.stop()
        engine.sleep, engine.before_record = self._instead_of_waiting, self._maybe_crash

    def _reload(self) -> None:
        """Follow a test's change of settings, with the same store and clock."""
        self._start(Settings.parse(self._app.conf.get("idem")))

    def drain(self, *, raise_errors: bool = False) -> int:
        """Run all that is due, and all that becomes due by that, plain tasks too. Returns the number of runs.

        With `raise_errors`, it then raises the first error that neither a retry nor a workflow has made up for.
        """
        return self._report(self._drain(), raise_errors)

    def run_for(self, duration: float | timedelta, *, raise_errors: bool = False) -> int:
        """Let this much time pass, and run each job at the moment that it falls due. Otherwise as `drain()`."""
        left = round(to_seconds(duration, "run_for") * SECOND)
        runs = self._drain()
        for _ in range(ENDLESS):
            # Only waits count, or the time that jobs take would push the last of eight daily runs out of eight days.
            wait = max(0, self._next_due() - self._clock.now())
            if wait > left:
                self._clock.move(left)
                return self._report(runs + self._drain(), raise_errors)
            left -= wait
            self._clock.move(wait)
            with self._clock.without_lead():
                runs += self._drain()
        raise RuntimeError(f"run_for() has stopped at {ENDLESS:,} moments. Does a job poll with a short countdown?")

    def advance(self, seconds: float | timedelta) -> None:
        """Move the clock on, for jobs and for the code under test. Nothing runs until the next `drain()`."""
        self._clock.move(round(to_seconds(seconds, "advance") * SECOND))

    def _next_due(self) -> int:
        firsts = ((Index.parse(name), first) for name, first in self.engine.store.indexes().items())
        return min([NEVER, *self._offline.due_times(), *(due_at(at.phase, first, at.keep) for at, first in firsts)])

    def _report(self, runs: int, raise_errors: bool) -> int:
        # Errors from before this call count too: a view's send may have been refused when its transaction committed.
        raised = self._raised.copy()
        self._raised.clear()
        if raise_errors:
            raise_first(self.engine, raised)
        return runs

    def _drain(self) -> int:
        if self.engine.transactions.is_open():
            raise RuntimeError("drain() was called inside a transaction, which no worker would be in. End it first.")
        runs = 0
        while runs < ENDLESS:
            delivering = self._commits and self.engine.transactions.deliver_outbox()
            plain = self._offline.run_next()
            advanced, lanes = sweep(self.engine, lambda phase: True)
            ran = sum(self._run_next(lane) for lane in sorted(lanes))
            runs += ran + bool(plain)
            if not (ran or advanced or delivering) and plain is None:
                return runs
        raise RuntimeError(f"drain() has made {ENDLESS:,} runs. Does a task send itself without a countdown?")

    def crash(self, task: Any) -> None:
        """Kill this task's next run after its body, before its record."""
        self._crashes[getattr(task, "name", task)] += 1

    def _maybe_crash(self, task: str) -> None:
        if self._crashes[task]:
            self._crashes[task] -= 1
            raise Crash(f"idem.crash({task})")

    def _instead_of_waiting(self, seconds: float) -> None:
        raise RuntimeError("This job would never end: call idem.drain(), or idem.run_for() if it is not due")

    def _run_next(self, lane: str) -> bool:
        engine = self.engine
        with engine.leases.hold() as token:
            job = engine.transact(partial(claim, lane=lane, token=token)).claimed
            outside = slots.set(1)
            try:
                if job:
                    run_claimed(engine, job, self._offline.tracer)
            except Crash as crash:
                recover(engine, token, WorkerLostError(f"It was killed by {crash}."))
            finally:
                slots.reset(outside)
        return job is not None
