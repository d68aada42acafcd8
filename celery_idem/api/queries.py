"""`find_jobs`: the one way to select jobs, behind the dashboard and the command line too."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from typing import Any

from celery import Celery
from celery.utils.functional import chunks

from ..errors import InProgress, to_seconds
from ..machine import actions
from ..machine.txn import Txn
from ..machine.waiters import is_orphan
from ..model.record import ENDED, SECOND, STATES, Lane, Phase, Record, Shelf, check_state
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from ..stores import NEVER
from .job import Job

PAGE = 100
PASSES = 3
Cursor = tuple[int, str]  # A job's time and id.
TOP: Cursor = (NEVER - 1, "")
ACTIONS: dict[str, Callable[[Txn, Record], bool]] = {
    "retry": lambda tx, job: not (job.unknown or is_orphan(tx, job)) and actions.retry(tx, job),
    "revoke": actions.revoke,
    "forget": actions.forget,
}


@dataclass(frozen=True)
class Selection:
    """Jobs that match a filter, latest first. Nothing is read until it is used."""

    engine: Engine
    task: str | None = None
    state: str | None = None
    queue: str | None = None
    error: str | None = None
    since: int = 0
    before: Cursor = TOP
    where: Callable[[Record], bool] | None = None  # No index helps with this, so each record is read.
    phases: frozenset[Phase] = frozenset(STATES)

    def _matches(self, shelf: Shelf) -> bool:
        lane = Lane.parse(shelf.lane)
        return (
            shelf.phase in self.phases
            and self.state in (None, STATES[shelf.phase])
            and self.queue in (None, lane.queue)
            and (self.task is None or lane.task == self.task or fnmatchcase(lane.task, self.task))
            and self.error in (None, shelf.error, shelf.error.rpartition(".")[2])
        )

    def _stretches(self) -> list[tuple[str, int]]:
        """The shelves to look at, each with what is added to its times. Parked flows lie in two stretches."""
        shelves = {name: Shelf.parse(name) for name in self.engine.store.shelves()}
        return [
            (name, offset)
            for name, shelf in shelves.items()
            if self._matches(shelf)
            for offset in ((0, NEVER) if shelf.phase is Phase.PARKED else (0,))
        ]

    def counts(self, cap: int | None = None) -> list[int]:
        """The number on each shelf, without regard to `where`. One that equals `cap` may be higher."""
        spans = [(shelf, offset + self.since, offset + NEVER) for shelf, offset in self._stretches()]
        return self.engine.store.count(spans, cap)

    def count(self) -> int:
        return sum(1 for _ in self) if self.where else sum(self.counts())

    def _read(self, shelf: str, offset: int) -> Iterator[Record]:
        start, end, limit = (offset + self.before[0], self.before[1]), offset + self.since - 1, 2
        while start[0] > end and (rows := self.engine.store.page(shelf, start, end, limit)):
            yield from (Record.load(row) for row in rows if row.due > end)
            if len(rows) < limit:
                return
            start, limit = (rows[-1].due, rows[-1].id), min(limit * 5, PAGE)

    def scan(self) -> Iterator[Record]:
        """The records, without regard to `where`."""
        # A job that changes moves to the present or beyond, so only those met in the future could be met again.
        ahead, now = set(), self.engine.clock.now()
        for record in heapq.merge(*(self._read(*stretch) for stretch in self._stretches()), key=cursor, reverse=True):
            if record.id not in ahead:
                if record.time >= now:
                    ahead.add(record.id)
                yield record

    def __iter__(self) -> Iterator[Job[Any]]:
        return (Job(self.engine, record.id, record) for record in filter(self.where, self.scan()))

    def retry(self) -> int:
        """Retry them all, except those with OutcomeUnknown or whose flow is gone. Returns how many it changed."""
        return sum(changed for changed, _ in self.steps(ACTIONS["retry"]))

    def revoke(self) -> int:
        return sum(changed for changed, _ in self.steps(ACTIONS["revoke"]))

    def forget(self) -> int:
        """Forget all that are not running."""
        return sum(changed for changed, _ in self.steps(ACTIONS["forget"]))

    def steps(self, action: Callable[[Txn, Record], bool]) -> Iterator[tuple[int, Cursor | None]]:
        """Act on a page at a time. Yields how many jobs changed and, if it can be left here, where to go on."""
        for page in chunks(self.scan(), PAGE):
            yield self._apply(action, page), cursor(page[-1])
        # A waiting job may have slipped past by moving to another shelf, which matters if it was to be stopped.
        # An undo is no straggler: stopping its chain's step is what has set it off.
        where = self.where or bool
        waiting = replace(self, before=TOP, phases=self.phases - ENDED)
        stragglers = replace(waiting, where=lambda job: not job.cause and where(job))
        for _ in range(PASSES if action in (actions.revoke, actions.forget) else 0):
            if not (changed := sum(stragglers._apply(action, page) for page in chunks(stragglers.scan(), PAGE))):
                return
            yield changed, None

    def _apply(self, action: Callable[[Txn, Record], bool], page: Sequence[Record]) -> int:
        def decide(tx: Txn) -> int:
            changed = 0
            for id in ids:
                if (job := tx.get(id)) and self._matches(Shelf.parse(job.shelf)):
                    with suppress(InProgress):
                        changed += action(tx, job)
            return changed

        # Oldest first, so that jobs keep their order within a page.
        ids = [record.id for record in filter(self.where, reversed(page))]
        with eagerly(self.engine):
            return self.engine.transact(decide, page).value


def cursor(record: Record) -> Cursor:
    return record.time, record.id


def find_jobs(
    task: Any = None,
    state: str | None = None,
    queue: str | None = None,
    error: str | type[BaseException] | None = None,
    since: datetime | timedelta | float | None = None,
    app: Celery | None = None,
) -> Selection:
    """Select jobs by task (or a name or glob), state, queue, the class of a failure, and time."""
    engine = Engine.of(app or getattr(task, "app", None))
    check_state(state)
    if isinstance(since, datetime):
        start = round(since.timestamp() * SECOND)
    else:
        start = 0 if since is None else engine.clock.now() - round(to_seconds(since, "since") * SECOND)
    if error is not None:
        name = error if isinstance(error, str) else error.__qualname__
        error = Shelf.parse(str(Shelf(Phase.FAILED, str(Lane("")), error=name))).error or name
    task = getattr(task, "name", task)
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a task, its name or a glob, not {task!r}")
    return Selection(engine, task, state, queue, error, min(max(start, 0), NEVER))
