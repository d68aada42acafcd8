"""`find_jobs`: the one way to select jobs, behind the dashboard and the command line too."""

import heapq
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from celery import Celery

from .engine import Engine
from .errors import InProgress, to_seconds
from .job import Job
from .machine import actions
from .machine.txn import Txn
from .record import SECOND, STATES, Lane, Phase, Record, Shelf
from .stores import NEVER

PAGE = 100
END = 2 * NEVER


@dataclass(frozen=True)
class Selection:
    """Jobs that match a filter, latest first. Nothing is read until it is used."""

    engine: Engine
    task: str | None = None
    state: str | None = None
    queue: str | None = None
    error: str | None = None
    since: int = 0

    def shelves(self) -> list[Shelf]:
        return [shelf for shelf in map(Shelf.parse, self.engine.store.shelves()) if self._matches(shelf)]

    def _matches(self, shelf: Shelf) -> bool:
        lane = Lane.parse(shelf.lane)
        return (
            shelf.phase in STATES
            and self.state in (None, STATES[shelf.phase])
            and self.queue in (None, lane.queue)
            and (self.task is None or lane.task == self.task or fnmatchcase(lane.task, self.task))
            and self.error in (None, shelf.error, shelf.error.rpartition(".")[2])
        )

    def _start(self, shelf: Shelf) -> int:
        return self.since + NEVER if self.since and shelf.phase is Phase.PARKED else self.since

    def count(self) -> int:
        return sum(self.engine.store.count([(str(shelf), self._start(shelf), END) for shelf in self.shelves()]))

    def _records(self, shelf: Shelf) -> Iterator[Record]:
        # Going backwards in time never meets a job twice, as whatever changes moves to the front.
        start, limit = (END, ""), 4
        while rows := self.engine.store.page(str(shelf), start, self._start(shelf), limit):
            yield from map(Record.load, rows)
            if len(rows) < limit:
                return
            start, limit = (rows[-1].due, rows[-1].id), min(limit * 5, PAGE)

    def __iter__(self) -> Iterator[Job[Any]]:
        records = heapq.merge(*map(self._records, self.shelves()), key=lambda record: -record.time)
        return (Job(self.engine, record.id, record) for record in records)

    def retry(self) -> int:
        """Retry them all, except those that failed with OutcomeUnknown. Returns how many it changed."""
        return self.apply(lambda tx, job: not job.unknown and actions.retry(tx, job))

    def revoke(self) -> int:
        return self.apply(actions.revoke)

    def forget(self) -> int:
        """Forget all that are not running."""
        return self.apply(actions.forget)

    def apply(self, action: Callable[[Txn, Record], bool]) -> int:
        """Do one of the machine's actions to each job that still matches when its turn comes."""

        def decide(tx: Txn) -> int:
            changed = 0
            for found in page:
                job = tx.get(found.id)
                if job and self._matches(Shelf.parse(job.shelf)):
                    with suppress(InProgress):
                        changed += action(tx, job)
            return changed

        total, jobs = 0, iter(self)
        while page := [job.snapshot for job in islice(jobs, PAGE)]:
            total += self.engine.transact(decide, page).value
        return total


def find_jobs(
    task: Any = None,
    state: str | None = None,
    queue: str | None = None,
    error: str | type[BaseException] | None = None,
    since: datetime | timedelta | float | None = None,
    app: Celery | None = None,
) -> Selection:
    """Select jobs by task (or a name or glob), state, queue, the class of a failure, and time of last change."""
    engine = Engine.of(app or getattr(task, "app", None))
    if state is not None and state not in STATES.values():
        raise ValueError(f"{state!r} is not a state; there are {', '.join(dict.fromkeys(STATES.values()))}")
    if isinstance(since, datetime):
        start = round(since.timestamp() * SECOND)
    else:
        start = 0 if since is None else engine.clock.now() - round(to_seconds(since, "since") * SECOND)
    if error is not None:
        name = error if isinstance(error, str) else error.__qualname__
        error = Shelf.parse(str(Shelf(Phase.FAILED, str(Lane("")), error=name))).error or name
    return Selection(engine, getattr(task, "name", task), state, queue, error, start)
