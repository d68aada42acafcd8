"""A long job's place and progress, and the moments at which it can be stopped.

The body itself writes a cursor. Progress waits in memory for one thread, which writes it and watches for revocations.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from functools import partial
from math import inf
from numbers import Integral, Real
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from celery.exceptions import Ignore

from ..errors import BadArguments, Cancelled, IdemError, Snooze, StoreUnavailable
from ..machine import attempts, lifecycle, values
from ..machine.attempts import Outcome
from ..machine.transaction import Transaction
from ..model import codec
from ..model.records import load_run
from ..model.rows import Phase
from ..model.runs import Batch, Run, Task
from ..model.specs import Kind
from .background import Background, log
from .current import Calls, slots

if TYPE_CHECKING:
    from .engine import Engine
    from .execution import Execution

WATCH = 0.25  # Seconds between two looks for a revocation.
WRITE = 1.0  # Seconds between two writes of one job's progress.

worker = SimpleNamespace(stopping=False)  # Signal handlers set this, so it cannot be an Event, which takes a lock.


class HandBack(BaseException):
    """Ends a body at a warm shutdown. An `except Exception` that marks the export as failed must not see it."""


class Checkpoints:
    """The cursor and progress of one attempt, and whether it has to stop."""

    def __init__(self, run: "Execution") -> None:
        self._run, self.engine, self.id = run, run.engine, run.job.id
        self._claimed = run.job
        self._cursor: str | None = None  # The latest. None until it has been read from the store.
        self._first = ""  # The cursor that this attempt began with.
        self._done: float | None = run.job.progress[0] if run.job.progress else None
        self._total = run.job.progress[1] if run.job.progress else None
        self._info = ""
        self._saved = self._values()
        self.written_at = -inf
        self._watched = self._ended = self._revoked = self._lost = False
        self._stop: type[BaseException] | None = None  # What a checkpoint raised. The body cannot catch it for good.

    @staticmethod
    def of(run: "Execution") -> "Checkpoints":
        if not run.checkpoints:
            if run.job.kind is not Kind.TASK:
                raise IdemError(f"{run.job} is a workflow, which keeps its own place. Make checkpoints in its steps.")
            run.checkpoints = Checkpoints(run)
        return run.checkpoints

    @property
    def cursor(self) -> Any:
        return self.engine.decode(text) if (text := self._cursor_text()) else None

    def _cursor_text(self) -> str:
        if self._cursor is None:
            stored = self._claimed.saved_cursor
            self._first = self._cursor = stored and self.engine.transact(partial(values.read, text=stored)).value
        return self._cursor

    def make(self, cursor: Any, done: Any, total: Any) -> None:
        if done is not None:
            self._done = done if type(done) is int and 0 <= done < 2**63 else self._amount("done", done)
        if total is not None:
            self._total = total if type(total) is int and 0 <= total < 2**63 else self._amount("total", total)
        if cursor is not None:
            self._save(cursor)
        if not self._watched:
            with suppress(StoreUnavailable):
                self.notice(self.engine.read(self.id))
            self._watch()
        if self._revoked:
            self._stop = Cancelled
            raise Cancelled(f"{self._claimed} was revoked")
        if self._lost:
            self._stop = Ignore
            raise Ignore(f"{self._claimed} has lost its lease, so another attempt does its work")
        if cursor is not None and worker.stopping and self._can_hand_back():
            self._stop = HandBack
            raise HandBack

    def _can_hand_back(self) -> bool:
        """Nobody would take over a job that its caller is waiting for."""
        request = self._run.config.task.request
        return bool(slots.get()) and not (self._claimed.borrowed or request.is_eager or self.engine.in_test)

    def _amount(self, name: str, value: Any) -> float:
        if not (isinstance(value, Real | Decimal) and 0 <= float(value) < 2**63):
            raise BadArguments(f"The checkpoint of {self._claimed} needs a number from 0 as {name}=: {value!r:.80}")
        return int(value) if isinstance(value, Integral) else float(value)

    def inform(self, meta: Any) -> None:
        """For `update_state()`, which without a result backend takes anything and never raises."""
        text = codec.dump_result(meta, self._run.config.result_serializer, self._claimed.task)
        self._info = "" if meta is None or text[0] == codec.UNAVAILABLE else text
        self._watch()

    def _watch(self) -> None:
        if self.engine.in_test:  # Only this thread sees the test's database, and a test must not have to wait.
            if not self.engine.transactions.is_open():
                self.write()
        elif not (self._watched or self.is_over):
            self._watched = True
            _reporter.add(self)

    def notice(self, job: Run | None) -> None:
        """See whether the job was revoked or has lost its lease. An atomic call's lease may not be committed yet."""
        if job and job.token == self._claimed.token and job.history == self._claimed.history:
            self._revoked = job.revoked
        elif job and not self._run.config.task.atomic:
            self._lost = True

    def _values(self) -> tuple[Any, Any, str]:
        return self._done, self._total, self._info

    @property
    def is_over(self) -> bool:
        """`end` alone does not tell: `on_success` may call `update_state()` after the body has ended."""
        return self._ended or self._run.done is not None

    @property
    def has_news(self) -> bool:
        return self._values() != self._saved

    def write(self) -> None:
        def decide(tx: Transaction) -> None:
            # The attempt may have ended meanwhile, and the next be running under the same token.
            if isinstance(job := attempts.holding(tx, self._claimed), Task) and not self.is_over:
                self.put_progress(tx, job)

        news, self.written_at = self._values(), time.monotonic()
        if self.has_news:
            self.engine.transact(decide, wait=False)
        self._saved = news

    def put_progress(self, tx: Transaction, job: Task) -> None:
        job.progress = None if self._done is None and self._total is None else (self._done or 0, self._total)
        job.info = "" if self._ended else values.store(tx, job, "info", self._info)

    def _save(self, cursor: Any) -> None:
        run, claimed = self._run, self._claimed
        if run.config.task.atomic or self.engine.transactions.is_open():
            raise IdemError(
                f"{claimed} gave a cursor inside a transaction, whose rollback would leave the cursor ahead of the "
                "work. Make the checkpoint after the atomic() block, in a task without atomic=True."
            )
        text = codec.dumps(cursor, run.config.result_serializer, f"The cursor of {claimed}")
        if text == self._cursor_text():
            return
        fresh_starts = run.job.fresh_starts + 1
        # A body that ignores its cursor, and fails at the same place each time, must still run out of attempts.
        counts = (claimed.attempts, claimed.crashes) if text == self._first else (0, 0)

        def decide(tx: Transaction) -> Task | None:
            if not isinstance(job := attempts.holding(tx, claimed), Task):
                return None
            _refuse_in_open_batch(tx, job)
            job.saved_cursor, job.fresh_starts = values.store(tx, job, "cursor", text), fresh_starts
            (job.attempts, job.crashes), job.error, job.expires = counts, None, 0
            self.put_progress(tx, job)
            return job

        news = self._values()
        if not (job := self._through_outage(decide)):
            self._lost = True
            return
        self._cursor, self._saved, self._revoked = text, news, job.revoked
        run.job, run.calls = job, Calls.of(job)
        if (request := run.config.task.request).id:
            request.retries = job.attempts

    def _through_outage(self, decide: Callable[[Transaction], Task | None]) -> Task | None:
        """Unlike `Engine.patiently`, this lets a soft time limit through to the body."""
        while True:
            try:
                return self.engine.transact(decide, [self._run.job]).value
            except StoreUnavailable as error:
                log.warning("Waiting for the store, to save the cursor of %s: %s", self._claimed, error)
                time.sleep(0.5)

    def end(self) -> None:
        """The body has ended. If it was told to stop, it has not done its work, even if it caught that and returned."""
        self._ended = True
        error = sys.exc_info()[1]
        if self._stop and not isinstance(error, SystemExit | KeyboardInterrupt):
            if self._stop is HandBack:
                raise Snooze(0) from None
            if not isinstance(error, self._stop):
                raise self._stop(f"{self._claimed} was stopped at a checkpoint")

    @property
    def cancelled(self) -> bool:
        return self._stop is Cancelled

    def outcome(self) -> Outcome | None:
        if self.cancelled:
            return Outcome(Phase.CANCELLED, error=lifecycle.revocation(self._claimed))
        return Outcome(Phase.BACKOFF, counts=False) if self._stop else None


def _refuse_in_open_batch(tx: Transaction, job: Task) -> None:
    batches = (tx.peek(id, Batch) for id in job.batches)
    if any(batch and batch.token == job.token and not batch.closed for batch in batches):
        raise IdemError(
            f"{job} gave a cursor inside a `with Batch()` block, which a later attempt could not go on with. "
            "Report only done= and total= there: filling the batch again skips the members that it has."
        )


class Reporter(Background):
    """Writes the progress of this process's attempts, and tells them of revocations."""

    def reset(self) -> None:
        super().reset()
        self._attempts: set[Checkpoints] = set()
        self._idle = True

    def add(self, attempt: Checkpoints) -> None:
        with self._lock:
            self._attempts.add(attempt)
            if self._idle:
                self.nudge()

    def work(self) -> float | None:
        by_engine: defaultdict[Engine, list[Checkpoints]] = defaultdict(list)
        with self._lock:
            self._attempts = {attempt for attempt in self._attempts if not attempt.is_over}
            for attempt in sorted(self._attempts, key=lambda attempt: attempt.written_at):
                by_engine[attempt.engine].append(attempt)
            was_idle, self._idle = self._idle, not by_engine
        if was_idle or not by_engine:  # Most short jobs have ended by the first look, and cost no request.
            return WATCH if by_engine else None
        deadline = time.monotonic() + WATCH
        for engine, group in by_engine.items():
            with suppress(StoreUnavailable):  # The leases' thread reports an outage.
                _report(engine, group, deadline)
        return max(0, deadline - time.monotonic())


def _report(engine: "Engine", group: list[Checkpoints], deadline: float) -> None:
    rows = engine.store.read([attempt.id for attempt in group])
    for attempt in group:
        attempt.notice(load_run(rows[attempt.id]) if attempt.id in rows else None)
    for attempt in group:
        if attempt.has_news and attempt.written_at + WRITE <= time.monotonic() + 0.01 < deadline:
            attempt.write()


_reporter = Reporter()
