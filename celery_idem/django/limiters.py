"""A commit's changes to limiters, for the databases and transactions that have no function to make them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ..model.limiters import LIMITERS, QUEUED
from ..model.rows import NEVER, ZERO, Counts, Row
from ..stores import Change, LimiterChange, Part, Reply
from ..stores.limiting import Limiting, lane_index
from .connections import Session, Statement, marks

JOB, PART = "celery_idem_jobs", "celery_idem_parts"
_PARTS = f"SELECT owner,name,tag,place,data FROM {PART} WHERE owner=%s"
_COLUMNS = (
    "id,version,index_name,due,started,pending,succeeded,failed,cancelled,duplicates,joined,"
    "token,data,task,queue,state,error"
)


class Limiters:
    """Locks the limiters in an open transaction, and works out the statements that change them."""

    def __init__(self, session: Session, change: Change, write_parts: Callable[[list[Part]], Iterable[Statement]]):
        self._session, self._change, self._write_parts = session, change, write_parts
        self._mysql = session.wrapper.vendor == "mysql"
        # In a caller's REPEATABLE READ, only a locking read shows what others have committed.
        self._lock = "" if session.wrapper.vendor == "sqlite" else " FOR UPDATE"

    def apply(self, reply: Reply) -> list[Statement]:
        """Fills in the reply, and returns the statements that are left to run. After a refusal there are none."""
        opened = self._open(self._change.limiters)
        if refusing := next((each for each in opened if not each.take()), None):
            reply.conflicts, reply.refusal = {}, refusing.change.id
            return []
        placed = [(each, each.give_places(partial(self._first, each.change.id))) for each in opened]
        jobs = sorted(job for _, some in placed for job in some)
        reads = [(f"SELECT id,index_name,due FROM {JOB} WHERE id=%s{self._lock}", (job,)) for job in jobs]
        found = {id: (index, due) for result in self._session.run(reads) for id, index, due in result.rows}
        statements: list[Statement] = []
        for each, some in placed:
            for number, job in enumerate(some):
                if job not in found:
                    each.drop(job)
                elif index := lane_index(found[job][0]):
                    values = self._change.version, index, max(found[job][1], each.change.now + number), job
                    statements.append((f"UPDATE {JOB} SET version=%s,index_name=%s,due=%s WHERE id=%s", values))
                    reply.woken.append((job, index))
            row = each.row(self._change.version)
            reply.reminders += each.reminder(row)
            statements.append(_save(each.change.id, row))
        return [*statements, *self._write_parts([part for each in opened for part in each.parts.values()])]

    def _open(self, changes: Sequence[LimiterChange]) -> list[Limiting]:
        # An upsert locks a row whether or not it was there. InnoDB would only share the lock after a plain insert.
        action = "ON DUPLICATE KEY UPDATE" if self._mysql else "ON CONFLICT (id) DO UPDATE SET"
        statements: list[Statement] = []
        for change in changes:
            blank = (change.id, self._change.version, LIMITERS, NEVER, 0, *ZERO, *[""] * 6)
            jobs = change.jobs
            statements += [
                (f"INSERT INTO {JOB} ({_COLUMNS}) VALUES ({marks(blank)}) {action} version=%s", (*blank, blank[1])),
                (f"SELECT due,pending,succeeded,data FROM {JOB} WHERE id=%s{self._lock}", (change.id,)),
                (f"{_PARTS} AND name IN ({marks(jobs)}){self._parts_lock}", (change.id, *jobs)),
            ]
        results, opened = self._session.run(statements), []
        for change, rows, parts in zip(changes, results[1::3], results[2::3], strict=True):
            due, queued, placed, data = rows.rows[0]
            row = Row(change.id, "", LIMITERS, due, "", Counts(queued, placed), data)
            opened.append(Limiting(change, row, {part[1]: Part(*part) for part in parts.rows}))
        return opened

    @property
    def _parts_lock(self) -> str:
        return " LOCK IN SHARE MODE" * (self._mysql and self._session.nested)

    def _first(self, limiter: str, count: int) -> list[Part]:
        sql = f"{_PARTS} AND tag=%s ORDER BY place LIMIT %s{self._parts_lock}"
        return [Part(*row) for row in self._session.run([(sql, (limiter, QUEUED, count))])[0].rows]


def _save(id: str, row: Row | None) -> Statement:
    if not row:
        return f"DELETE FROM {JOB} WHERE id=%s", (id,)
    return f"UPDATE {JOB} SET due=%s,pending=%s,succeeded=%s,data=%s WHERE id=%s", (
        row.due,
        *row.counts[:2],
        row.data,
        id,
    )
