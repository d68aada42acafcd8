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

from ..errors import FlowError, InProgress, Superseded, to_seconds
from ..machine import actions
from ..machine.interests import is_orphan
from ..machine.transaction import Transaction
from ..model.records import load_run
from ..model.rows import ENDED, NEVER, SECOND, STATES, Index, Lane, Phase, check_state
from ..model.runs import Run, Task
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from .job import Job

PAGE = 100
PASSES = 3
Cursor = tuple[int, str]  # A job's time and id.
TOP: Cursor = (NEVER - 1, "")
ACTIONS: dict[str, Callable[[Transaction, Run], bool]] = {
    "retry": lambda tx, job: not (job.unknown or job.superseded or is_orphan(tx, job)) and actions.retry(tx, job),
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
    where: Callable[[Run], bool] | None = None  # No index helps with this, so each record is read.
    phases: frozenset[Phase] = frozenset(STATES)

    def _matches(self, index: Index) -> bool:
        lane = Lane.parse(index.lane)
        return (
            index.phase in self.phases
            and self.state in (None, STATES[index.phase])
            and self.queue in (None, lane.queue)
            and (self.task is None or lane.task == self.task or fnmatchcase(lane.task, self.task))
            and self.error in (None, index.error, index.error.rpartition(".")[2])
        )

    def _stretches(self) -> list[tuple[str, int]]:
        """The indexes to look at, each with what is added to its times. Parked flows lie in two stretches."""
        indexes = {name: Index.parse(name) for name in self.engine.indexes()}
        return [
            (name, offset)
            for name, index in indexes.items()
            if self._matches(index)
            for offset in ((0, NEVER) if index.phase is Phase.PARKED else (0,))
        ]

    def counts(self, cap: int | None = None) -> list[int]:
        """The number on each index, without regard to `where`. One that equals `cap` may be higher."""
        spans = [(index, offset + self.since, offset + NEVER) for index, offset in self._stretches()]
        return self.engine.store.count(spans, cap)

    def count(self) -> int:
        return sum(1 for _ in self) if self.where else sum(self.counts())

    def _read(self, index: str, offset: int) -> Iterator[Run]:
        start, end, limit = (offset + self.before[0], self.before[1]), offset + self.since - 1, 2
        while start[0] > end and (rows := self.engine.store.page(index, start, end, limit)):
            yield from (load_run(row) for row in rows if row.due > end)
            if len(rows) < limit:
                return
            start, limit = (rows[-1].due, rows[-1].id), min(limit * 5, PAGE)

    def scan(self) -> Iterator[Run]:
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

    def steps(self, action: Callable[[Transaction, Run], bool]) -> Iterator[tuple[int, Cursor | None]]:
        """Act on a page at a time. Yields how many jobs changed and, if it can be left here, where to go on."""
        for page in chunks(self.scan(), PAGE):
            yield self._apply(action, page), cursor(page[-1])
        # A waiting job may have slipped past by moving to another index, which matters if it was to be stopped.
        # An undo is no straggler: stopping its chain's step is what has set it off.
        where = self.where or bool
        waiting = replace(self, before=TOP, phases=self.phases - ENDED)
        stragglers = replace(waiting, where=lambda job: not (isinstance(job, Task) and job.undoes) and where(job))
        for _ in range(PASSES if action in (actions.revoke, actions.forget) else 0):
            if not (changed := sum(stragglers._apply(action, page) for page in chunks(stragglers.scan(), PAGE))):
                return
            yield changed, None

    def _apply(self, action: Callable[[Transaction, Run], bool], page: Sequence[Run]) -> int:
        def decide(tx: Transaction) -> int:
            changed = 0
            for id in ids:
                if (job := tx.get(id, Run)) and self._matches(Index.parse(job.index)):
                    with suppress(FlowError, InProgress, Superseded):
                        changed += action(tx, job)
            return changed

        # Oldest first, so that jobs keep their order within a page.
        ids = [record.id for record in filter(self.where, reversed(page))]
        with eagerly(self.engine):
            return self.engine.transact(decide, page).value


def cursor(record: Run) -> Cursor:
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
        error = Index.parse(str(Index(Phase.FAILED, str(Lane("")), error=name))).error or name
    task = getattr(task, "name", task)
    if not isinstance(task, str | None):
        raise TypeError(f"task must be a task, its name or a glob, not {task!r}")
    return Selection(engine, task, state, queue, error, min(max(start, 0), NEVER))
