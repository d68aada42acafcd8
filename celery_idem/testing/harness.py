"""Plays worker, sweeper and clock inside a test. The fixture `idem` is one of these."""

from collections import Counter
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any

from celery import Celery
from celery.exceptions import WorkerLostError

from ..compat.internals import default_app, offline, patched
from ..conf import Settings
from ..errors import to_seconds
from ..model.rows import SECOND
from ..runtime.current import slots
from ..runtime.engine import Engine
from ..runtime.recovery import recover
from ..runtime.slices import claim, run_claimed
from ..runtime.sweeper import sweep
from ..stores import Store
from ..stores.memory import MemoryStore
from .broker import Offline

ENDLESS = 100_000  # Runs in one `drain()`.


class Crash(BaseException):
    """Stands for the death of the process. A direct call lets it through to the test."""


class Harness:
    """Use it in a `with` block. Its store is empty and in memory, unless one is given.

    With the store "django" it is in the test database instead, if the test runs in a transaction there or says that
    it `commits` to one. Then `atomic` tasks roll back with their records.
    """

    def __init__(self, app: Celery | None = None, store: Store | None = None, *, commits: bool = False) -> None:
        self._app = app or default_app()
        self._store, self._commits = store, commits
        self._crashes: Counter[str] = Counter()

    def __enter__(self) -> "Harness":
        app, settings = self._app, Settings.parse(self._app.conf.get("idem"))
        with ExitStack() as stack:
            if not self._store:
                self._store = MemoryStore()
                if settings.store == "django":
                    in_database = Engine(app, settings, self._store).transactions.open_test_store(self._commits)
                    self._store = in_database or self._store
                stack.callback(self._store.close)
            stack.enter_context(patched(app, idem_engine=None, idem_reload=self._reload))
            self._start(settings)
            stack.callback(lambda: self.engine.transactions.close())
            self._offline = Offline(app)
            stack.enter_context(offline(app, self._offline.keep))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _start(self, settings: Settings) -> None:
        engine = self.engine = self._app.idem_engine = Engine(self._app, settings, self._store)
        engine.in_test = True
        engine.waker.stop()
        engine.leases.stop()
        engine.sleep, engine.before_record = self._instead_of_waiting, self._maybe_crash

    def _reload(self) -> None:
        """Follow a test's change of settings, with the same store and clock."""
        ahead = self.engine.clock.ahead
        self._start(Settings.parse(self._app.conf.get("idem")))
        self.engine.clock.ahead = ahead

    def drain(self) -> int:
        """Run all that is due, and all that becomes due by that, plain tasks too. Returns the number of runs."""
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

    def advance(self, seconds: float | timedelta) -> None:
        """Move the store's clock on. Nothing runs until the next `drain()`."""
        self.engine.clock.ahead += round(to_seconds(seconds, "advance") * SECOND)

    def crash(self, task: Any) -> None:
        """Kill this task's next run after its body, before its record."""
        self._crashes[getattr(task, "name", task)] += 1

    def _maybe_crash(self, task: str) -> None:
        if self._crashes[task]:
            self._crashes[task] -= 1
            raise Crash(f"idem.crash({task})")

    def _instead_of_waiting(self, seconds: float) -> None:
        raise RuntimeError("This job would never end: call idem.drain(), after idem.advance() if it is not due")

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
