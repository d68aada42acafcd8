"""`find_jobs`: the one way to select jobs, behind the dashboard and the command line too."""

import heapq
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase
from functools import partial
from operator import itemgetter
from typing import Any
from uuid import UUID

from celery import Celery
from celery.utils.functional import chunks

from ..errors import DamagedRecord, FlowError, InProgress, ResultUnavailable, Superseded, to_seconds
from ..machine import actions
from ..machine.actions import Action
from ..machine.interests import is_orphan
from ..machine.transaction import Transaction
from ..model.codec import OTHER_FORMAT, REFERENCE
from ..model.records import load_run
from ..model.rows import ENDED, NEVER, SECOND, STATES, Index, Lane, Phase, check_state
from ..model.runs import Run, Task
from ..runtime.acting import defer_actions
from ..runtime.eager import eagerly
from ..runtime.engine import Engine
from .job import Job

PAGE = 100
PASSES = 3
Cursor = tuple[int, str]  # A job's time and id.
TOP: Cursor = (NEVER - 1, "")
SIFT = 1000  # Rows that a store looks through at once, during which Redis serves nobody else.
_NOT_IN_JSON = ("none", "uuid", "decimal", "datetime")
ACTIONS: dict[str, Callable[[Transaction, Run], bool]] = {
    "retry": lambda tx, job: not why_not_in_bulk(tx, job) and actions.retry(tx, job),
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
    needles: tuple[str, ...] = ()  # What spares most of those reads; see `Store.sift`.
    task_test: Callable[[str], bool] | None = None
    phases: frozenset[Phase] = frozenset(STATES)

    def _matches(self, index: Index) -> bool:
        lane = Lane.parse(index.lane)
        return (
            index.phase in self.phases
            and self.state in (None, STATES[index.phase])
            and self.queue in (None, lane.queue)
            and (self.task is None or lane.task == self.task or fnmatchcase(lane.task, self.task))
            and (not self.task_test or self.task_test(lane.task))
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

    def _read(self, index: str, offset: int) -> Iterator[tuple[Cursor, Run | None]]:
        store, start, end = self.engine.store, (offset + self.before[0], self.before[1]), offset + self.since - 1
        limit = 2
        while start[0] > end:
            if self.needles:
                rows, last = store.sift(index, start, end, SIFT, self.needles)
            else:
                rows = store.page(index, start, end, limit)
                last, limit = (rows[-1].due, rows[-1].id) if len(rows) == limit else None, min(limit * 5, PAGE)
            yield from (((row.due - offset, row.id), load_run(row)) for row in rows if row.due > end)
            if not last:
                return
            if self.needles:
                yield (last[0] - offset, last[1]), None
            start = last

    def places(self) -> Iterator[tuple[Cursor, Run | None]]:
        """The records, without regard to `where`. Between them come places up to which nothing more was found."""
        # A job that changes moves to the present or beyond, so only those met in the future could be met again.
        ahead, now = set(), self.engine.clock.now()
        stretches = (self._read(*stretch) for stretch in self._stretches())
        for place, record in heapq.merge(*stretches, key=itemgetter(0), reverse=True):
            if not (record and record.id in ahead):
                if record and record.time >= now:
                    ahead.add(record.id)
                yield place, record

    def scan(self) -> Iterator[Run]:
        return (record for _, record in self.places() if record)

    def __iter__(self) -> Iterator[Job[Any]]:
        return (Job(self.engine, record.id, record) for record in filter(self.where, self.scan()))

    def retry(self) -> int:
        """Retry them all, except those with OutcomeUnknown or whose flow is gone. Returns how many it changed."""
        return self._act("retry")

    def revoke(self) -> int:
        return self._act("revoke")

    def forget(self) -> int:
        """Forget all that are not running."""
        return self._act("forget")

    def _act(self, name: str) -> int:
        if not self.engine.transactions.is_open():
            return sum(changed for changed, _ in self.steps(ACTIONS[name]))
        changed = 0
        for page in chunks(filter(self.where, self.scan()), PAGE):
            chosen = self.engine.preview(partial(self._changed_by, ACTIONS[name], page[::-1]))
            defer_actions(self.engine, [Action(name=name, run=job.id, key=job.key, index=job.index) for job in chosen])
            changed += len(chosen)
        return changed

    def _changed_by(
        self, action: Callable[[Transaction, Run], bool], jobs: Sequence[Run], tx: Transaction
    ) -> list[Run]:
        changed = []
        tx.load(job.id for job in jobs)
        for listed in jobs:
            if (job := tx.get(listed.id, Run)) and self._matches(Index.parse(job.index)):
                with suppress(FlowError, InProgress, Superseded):
                    changed += [listed] * action(tx, job)
        return changed

    def steps(
        self, action: Callable[[Transaction, Run], bool], stops: bool = False
    ) -> Iterator[tuple[int, Cursor | None]]:
        """Act on a page at a time. Yields how many jobs changed and, if it can be left here, where to go on."""
        for page in chunks(self.scan(), PAGE):
            yield self._apply(action, page), cursor(page[-1])
        # A waiting job may have slipped past by moving to another index, which matters if it was to be stopped.
        # An undo is no straggler: stopping its chain's step is what has set it off.
        where = self.where or bool
        waiting = replace(self, before=TOP, phases=self.phases - ENDED)
        stragglers = replace(waiting, where=lambda job: not (isinstance(job, Task) and job.undoes) and where(job))
        for _ in range(PASSES if stops or action in (actions.revoke, actions.forget) else 0):
            found = 0
            for page in chunks(stragglers.scan(), PAGE):
                found += (changed := stragglers._apply(action, page))
                yield changed, None
            if not found:
                return

    def _apply(self, action: Callable[[Transaction, Run], bool], page: Sequence[Run]) -> int:
        # Oldest first, so that jobs keep their order within a page.
        jobs = list(filter(self.where, reversed(page)))
        with eagerly(self.engine):
            return len(self.engine.transact(partial(self._changed_by, action, jobs), page).value)


def cursor(record: Run) -> Cursor:
    return record.time, record.id


def why_not_in_bulk(tx: Transaction, job: Run) -> str:
    """Why a retry by filter leaves this job alone, if it does."""
    if job.unknown:
        return "the outcome is unknown, so retry or resolve each by its id"
    if job.superseded:
        return "superseded by a later job with the same key"
    return "its flow is gone, and the steps before it may have been undone" * is_orphan(tx, job)


def is_same(value: object, wanted: object) -> bool:
    """An id is often text in one call and a number or a UUID in another."""
    return str(value) == str(wanted) or (value == wanted and isinstance(value, bool) == isinstance(wanted, bool))


def needles_for(values: Iterable[object]) -> tuple[str, ...]:
    """Text that the stored row of a job with all these values must have, unless its arguments are not plain JSON."""
    # Only letters and digits are spelled alike in Python and in JSON, and even those not in None, 1.50 or a model.
    texts = [str(value).lower() for value in values if isinstance(value, str | int | UUID)]
    words = [word for text in texts for word in re.findall("[a-z0-9]+", text) if word not in _NOT_IN_JSON]
    return (max(words, key=len), f'":"{REFERENCE}', f'":"{OTHER_FORMAT}') if words else ()


def _has_arguments(engine: Engine, wanted: Mapping[str, object], job: Run) -> bool:
    if not (isinstance(job, Task) and job.args):
        return False
    try:
        args, kwargs = engine.call_of(job)
    except (DamagedRecord, ResultUnavailable):
        return False
    named = {**dict(zip(job.names, args, strict=False)), **kwargs}
    return all(name in named and is_same(named[name], value) for name, value in wanted.items())


def find_jobs(
    task: Any = None,
    state: str | None = None,
    queue: str | None = None,
    error: str | type[BaseException] | None = None,
    since: datetime | timedelta | float | None = None,
    app: Celery | None = None,
    *,
    arguments: Mapping[str, Any] | None = None,
) -> Selection:
    """Select jobs by task (or a name or glob), state, queue, the class of a failure, time, and named arguments."""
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
    selection = Selection(engine, task, state, queue, error, min(max(start, 0), NEVER))
    if arguments is None:
        return selection
    if not (isinstance(arguments, Mapping) and arguments):  # An empty one would have `.revoke()` take every job.
        raise TypeError(f'arguments must name at least one, as in {{"order_id": 42}}, not {arguments!r}')
    wanted = dict(arguments)
    return replace(selection, where=partial(_has_arguments, engine, wanted), needles=needles_for(wanted.values()))
