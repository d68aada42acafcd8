"""Plays worker, sweeper and clock inside a test. The fixture `idem` is one of these."""

from collections import Counter
from datetime import timedelta
from functools import partial
from typing import Any

from celery import Celery, current_app
from celery.exceptions import WorkerLostError

from .conf import Settings
from .engine import Engine
from .errors import to_seconds
from .machine.txn import Txn
from .record import SECOND, Phase, Shelf
from .stores import Claim, Store
from .stores.memory import MemoryStore
from .waker import place
from .worker.eager import eager_tracer
from .worker.recovery import recover
from .worker.slices import run_claimed
from .worker.sweeper import sweep


class Crash(BaseException):
    """Stands for the death of the process. A direct call lets it through to the test."""


class Harness:
    """Use it in a `with` block. Without a store, it makes an empty one in memory."""

    def __init__(self, app: Celery | None = None, store: Store | None = None) -> None:
        self._app = app or current_app._get_current_object()
        self._store = store or MemoryStore()
        self._crashes: Counter[str] = Counter()

    def __enter__(self) -> "Harness":
        engine = self.engine = Engine(self._app, Settings.parse(self._app.conf.get("idem")), self._store)
        engine.waker.stop()
        engine.leases.stop()
        engine.sleep, engine.before_record = self._instead_of_waiting, self._maybe_crash
        self._outer = vars(self._app).pop("idem_engine", None)
        self._app.idem_engine = engine
        return self

    def __exit__(self, *error: object) -> None:
        del self._app.idem_engine
        if self._outer:
            self._app.idem_engine = self._outer

    def drain(self) -> int:
        """Run all that is due, and all that becomes due by that. Returns the number of runs."""
        runs = 0
        while True:
            self.engine.transactions.flush()
            tended, lanes = sweep(self.engine, lambda phase: True)
            ran = sum(self._run_next(lane) for lane in sorted(lanes))
            runs += ran
            if not ran and not tended:
                return runs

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
        engine, (shelf, pause) = self.engine, place(lane)

        def claim(tx: Txn) -> None:
            tx.claim = Claim(shelf, str(Shelf(Phase.RUNNING, lane)), token, engine.leases.until(), pause)

        with engine.leases.hold() as token:
            job = engine.transact(claim).claimed
            try:
                if job:
                    run_claimed(engine, job, partial(eager_tracer, engine), is_eager=True)
            except Crash as crash:
                recover(engine, token, WorkerLostError(f"It was killed by {crash}."))
        return job is not None
