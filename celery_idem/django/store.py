"""The SQL store, for PostgreSQL, MariaDB, MySQL and SQLite."""

import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, TypeVar

from django.db import connections
from msgspec import json
from msgspec.structs import astuple, replace

from ..errors import ConfigError
from ..model.keys import digest
from ..model.rows import ENDINGS, NEVER, STATES, Counts, Index, Lane, Row
from ..model.stored import encode
from ..stores import DROP_STEP, EVERY, KEEP_DUE, UNLIMITED, Change, Claim, Part, Reply, Span, Store, Wakeups, Write
from ..stores.format1 import UNCONVERTED, OldStore
from . import format1, wakeups
from .connections import Pool, Session, Statement, callers_session, marks
from .limiters import Limiters
from .scans import JOB, LEASED, TIMED, Scans

T = TypeVar("T")
PART = "celery_idem_parts"
COUNTS = ("pending", "succeeded", "failed", "cancelled", "duplicates", "joined")
ROW = f"id,version,index_name,due,token,{','.join(COUNTS)},data,job_key,started"
READABLE = "task,queue,state,error,sent_at,ended_at"  # Only written, for those who read the table with the ORM.
LONGEST = 2**21  # Characters in one statement, give or take a value: MariaDB takes none above 16 MiB.
IN_PIECES = "\x01"
EPOCH = datetime(1970, 1, 1)


class SqlStore(Store):
    """With `joined`, it works inside the calling thread's transaction."""

    def __init__(self, alias: str, lease: float, joined: Callable[[], bool]) -> None:
        self._alias, self._joined = alias, joined
        self._vendor = connections[alias].vendor
        if self._vendor not in ("postgresql", "mysql", "sqlite"):
            raise ConfigError(f"The Django store runs on PostgreSQL, MariaDB, MySQL or SQLite, not {self._vendor}")
        self._mysql = self._vendor == "mysql"
        self._lock = "" if self._vendor == "sqlite" else " FOR UPDATE"
        self._share = self._lock and (" LOCK IN SHARE MODE" if self._mysql else " FOR SHARE")
        self._skip = self._lock and " FOR UPDATE SKIP LOCKED"
        self._pool = Pool(alias, lease, self._resent)
        self._scans = Scans(self._vendor, self._in_order, joined)
        self._last_claimed: dict[str, tuple[int, float]] = {}

    def _resent(self) -> None:
        self.resends += 1

    def _use(self, work: Callable[[Session], T]) -> T:
        if not self._joined():
            return self._pool.use(work)
        with callers_session(self._alias) as session:
            return work(session)

    def _query(self, sql: str, *params: Any) -> Sequence[Any]:
        return self._use(lambda session: session.run([(sql, params)])[0].rows)

    def _in_order(self, *statements: Statement) -> list[Sequence[Any]]:
        return [result.rows for result in self._use(lambda session: session.query(statements))]

    def has_outbox(self, database: str) -> bool:
        return database == self._alias and self._vendor == "postgresql" and not self._joined()

    def commit(self, change: Change) -> Reply:
        # In one order everywhere, and rows that have members last, so that commits rarely deadlock. A key is given
        # up before it is taken.
        writes = sorted(change.writes, key=lambda w: (not w.version, w.takes_key, any(w.add), w.id))
        change = replace(change, writes=writes, checks=sorted(change.checks), counts=sorted(change.counts))
        change.limiters = sorted(change.limiters, key=lambda each: each.id)
        floor = self._scans.floor(change.claim.index) if change.claim else 0
        return self._use(partial(self._commit, change, floor))

    def _commit(self, change: Change, floor: int, session: Session) -> Reply:
        claim, since = change.claim, 0
        if claim:
            # PostgreSQL's index keeps claimed rows until a vacuum. Going on from the last claim steps over them,
            # and starting afresh now and then finds rows whose commit came late.
            since, expires = self._last_claimed.get(claim.index, (0, 0))
            if time.monotonic() > expires:
                since, expires = floor, time.monotonic() + 0.25
        at_once = self._vendor == "postgresql" and not session.nested
        if at_once:
            reply = self._by_function(change, since, floor, session)
        else:
            reply = self._by_statements(change, since, session)
        if claim and (row := reply.claimed):
            self._last_claimed[claim.index] = row.due, expires
            row.version, row.index, row.due, row.token = change.version, claim.to, claim.until, claim.token
            row.started = row.started or claim.now
        return reply

    def _by_function(self, change: Change, since: int, floor: int, session: Session) -> Reply:
        labels = encode({write.index: _labels(write.index) for write in change.writes if write.index})
        call = "SELECT celery_idem_commit_2(%s,%s,%s,%s)::text", (json.encode(change).decode(), labels, since, floor)
        if (text := session.run([call])[0].rows[0][0]) is None:
            return self._conflicts(change, session, [])
        conflicts, *applied = json.decode(text)
        if isinstance(conflicts, str):
            return Reply(conflicts={}, refusal=conflicts)
        if conflicts:
            return Reply(conflicts={row[0]: _row(row) for row in conflicts})
        claimed, drained, reports = applied
        reply = Reply(drained=drained, claimed=claimed and _row(claimed))
        for woken, reminders in reports:
            reply.woken += map(tuple, woken)
            reply.reminders += map(tuple, reminders)
        return reply

    def _by_statements(self, change: Change, since: int, session: Session) -> Reply:
        guarded, claim = list(self._guarded(change)), change.claim
        later = [*_taken_keys(change), *self._parts(change.parts, change.drops), *self._counts(change)]
        if not session.nested and len(guarded) == len(change.writes) == 1 and not (later or claim or change.limiters):
            # One statement is a transaction already.
            return Reply() if session.run([guarded[0][0]])[0].changed else self._conflicts(change, session, [])
        first, find = [statement for statement, _ in guarded], [self._first(claim, since)] if claim else []
        results = session.run([*session.begin, *first, *([] if change.limiters else find)])[len(session.begin) :]
        for (_, expected), result in zip(guarded, results, strict=False):
            if expected != (result.changed if isinstance(expected, int) else [row[0] for row in result.rows]):
                return self._conflicts(change, session, session.rollback)
        reply = Reply()
        if change.limiters:
            limiting = Limiters(session, change, self._parts).apply(reply)
            if reply.refusal:
                session.run(session.rollback)
                return reply
            results = session.run([*limiting, *find])
        if claim and (found := results[-1].rows or (since and session.run([self._first(claim, 0)])[0].rows)):
            row = reply.claimed = _row(found[0])
            sql = f"UPDATE {JOB} SET version=%s,index_name=%s,due=%s,token=%s,started=%s,state='STARTED' WHERE id=%s"
            values = change.version, claim.to, claim.until, claim.token, row.started or claim.now, row.id
            later.insert(0, (sql, values))
        # Counts go last: a flow's row is the one that workers contend for.
        if settled := [id for id, add in change.counts if add.open < 0]:
            later.append((f"SELECT id FROM {JOB} WHERE pending=0 AND id IN ({marks(settled)})", settled))
        results = session.run([*later, *session.commit])
        if settled:
            reply.drained = [id for (id,) in results[-1 - len(session.commit)].rows]
        return reply

    def _guarded(self, change: Change) -> Iterator[tuple[Statement, int | list[str]]]:
        """The statements that can conflict, each with the count or the versions that it must find."""
        yield from ((self._update(write, change.version), 1) for write in change.writes if write.version)
        new = [
            (
                w.id,
                change.version,
                w.index,
                w.due,
                w.token,
                *w.add,
                w.data,
                w.key or None,
                w.started,
                *self._readable(w),
            )
            for w in change.writes
            if not w.version
        ]
        # Not INSERT IGNORE, under which a row that the server refuses would look like a conflict for ever.
        insert = f"INSERT INTO {JOB} ({ROW},{READABLE}) VALUES %s" + " ON CONFLICT DO NOTHING" * (not self._mysql)
        yield from _in_lots(insert, new)
        counted = {id for id, _ in change.counts}  # Two that shared the lock would deadlock when both add to it.
        for id, version in change.checks:  # One by one, or MariaDB may lock its way through a small table.
            lock = self._lock if id in counted else self._share
            sql = f"SELECT version FROM {JOB} WHERE id=%s{lock if version else ''}"
            yield (sql, (id,)), [version] if version else []

    def _readable(self, write: Write) -> tuple[str | None, ...]:
        *labels, ended = _labels(write.index)
        times = write.sent_at, ended and write.due
        zone = "+00" * (self._vendor == "postgresql")
        return *labels, *(f"{EPOCH + timedelta(microseconds=at)}{zone}" if at else None for at in times)

    def _update(self, write: Write, version: str) -> Statement:
        where = "WHERE id=%s AND version=%s" + f" AND due={write.was_due:d}" * bool(write.was_due)
        where += f" AND joined={write.was_joined:d}" * (write.was_joined >= 0)
        if not write.index:
            return f"DELETE FROM {JOB} {where}", (write.id, write.version)
        sets = "version=%s,index_name=%s,token=%s,data=%s," + READABLE.replace(",", "=%s,") + "=%s"
        sets += f",started={write.started:d}{_additions(write.add)}" + ",job_key=NULL" * (not write.key)
        sets += f",due={write.due:d}" * (write.due != KEEP_DUE)
        values = version, write.index, write.token, write.data, *self._readable(write)
        return f"UPDATE {JOB} SET {sets} {where}", (*values, write.id, write.version)

    def _conflicts(self, change: Change, session: Session, before: Sequence[Statement]) -> Reply:
        ids = [write.id for write in change.writes] + [id for id, _ in change.checks]
        keys = {write.key for write in change.writes if write.key}
        # In a caller's REPEATABLE READ, a plain read would show the old rows for ever.
        lock = " LOCK IN SHARE MODE" * (self._mysql and session.nested)
        reads = [_select(column, values, lock) for column, values in (("id", ids), ("job_key", [*keys])) if values]
        rows = {row[0]: _row(row) for result in session.run([*before, *reads])[len(before) :] for row in result.rows}
        return Reply(conflicts=change.conflicts(rows, (row for row in rows.values() if row.key in keys)))

    def _first(self, claim: Claim, since: int) -> Statement:
        unpaused = f"NOT EXISTS (SELECT 1 FROM {JOB} p WHERE p.id=%s)"
        sql = f"SELECT {ROW} FROM {JOB} WHERE index_name=%s AND due>=%s AND {unpaused}"
        return f"{sql} ORDER BY due LIMIT 1{self._skip}", (claim.index, since, claim.unless)

    def _upsert(self, table: str, key: str, values: dict[str, str]) -> str:
        """An INSERT that updates a row that is there. In `values`, NEW and OLD are the two sides of a column."""
        new = "VALUES({})" if self._mysql else "excluded.{}"
        sets = (f"{c}={v.replace('NEW', new.format(c)).replace('OLD', f'{table}.{c}')}" for c, v in values.items())
        action = "ON DUPLICATE KEY UPDATE" if self._mysql else f"ON CONFLICT ({key}) DO UPDATE SET"
        return f"INSERT INTO {table} ({key},{','.join(values)}) VALUES %s {action} {','.join(sets)}"

    def _parts(self, parts: Sequence[Part], drops: Sequence[str] = ()) -> Iterator[Statement]:
        pieces = {(piece.owner, piece.name): piece for part in parts if part.data for piece in _cut(part)}
        if kept := list(map(astuple, pieces.values())):
            sql = self._upsert(PART, "owner,name", dict.fromkeys(("tag", "place", "data"), "NEW"))
            yield from (statement for statement, _ in _in_lots(sql, kept))
        for part in parts:
            if not part.data:
                yield f"DELETE FROM {PART} WHERE owner=%s AND name=%s", (part.owner, part.name)
        for owner in drops:
            some = f"SELECT name FROM (SELECT name FROM {PART} WHERE owner=%s ORDER BY name LIMIT {DROP_STEP}) s"
            yield f"DELETE FROM {PART} WHERE owner=%s AND name IN ({some})", (owner, owner)

    def _counts(self, change: Change) -> Iterator[Statement]:
        for id, add in change.counts:
            sets = _additions(add)
            if add.open < 0:  # First, since MariaDB's later assignments see the earlier ones.
                drained = f"CASE WHEN pending={-add.open:d} THEN"
                sets = f",version={drained} %s ELSE version END,due={drained} due%%{NEVER} ELSE due END{sets}"
            yield f"UPDATE {JOB} SET {sets[1:]} WHERE id=%s", (change.version, id) if add.open < 0 else (id,)

    def renew(self, tokens: Sequence[str], until: int) -> None:
        floor = self._scans.floor()
        leases = f"{TIMED} AND {LEASED} AND due>={floor:d}" if floor else LEASED

        def work(session: Session) -> None:
            # A row that is locked is being ended by its holder, and must not hold the others up.
            find = f"SELECT id FROM {JOB} WHERE {leases} AND token IN ({marks(tokens)}) AND due<%s"
            ids = [id for (id,) in session.query([(find + " ORDER BY due" * bool(floor), (*tokens, until))])[0].rows]
            if ids:
                lock = f"SELECT id FROM {JOB} WHERE id IN ({marks(ids)}) AND token IN ({marks(tokens)}){self._skip}"
                ids = [id for (id,) in session.run([*session.begin, (lock, (*ids, *tokens))])[-1].rows]
                update = [(f"UPDATE {JOB} SET due=%s WHERE due<%s AND id IN ({marks(ids)})", (until, until, *ids))]
                session.run([*update[: len(ids)], *session.commit])

        self._use(work)

    def wakeups(self, news: Sequence[Wakeups], cap: int) -> list[Wakeups]:
        floors = {new.index: self._scans.floor(new.index) for new in news if cap}
        return self._use(partial(wakeups.exchange, news, cap, floors))

    def time(self) -> int:
        if self._vendor == "sqlite":
            return time.time_ns() // 1000
        mysql = "SELECT TIMESTAMPDIFF(MICROSECOND,'1970-01-01',UTC_TIMESTAMP(6))"
        return int(self._query(mysql if self._mysql else "SELECT EXTRACT(EPOCH FROM clock_timestamp())*1e6")[0][0])

    def read(self, ids: Sequence[str]) -> dict[str, Row]:
        return {row[0]: _row(row) for row in self._query(_select("id", ids)[0], *ids)} if ids else {}

    def holders(self, keys: Sequence[str]) -> list[Row]:
        return list(map(_row, self._query(_select("job_key", keys)[0], *keys))) if keys else []

    def held(self, token: str) -> list[Row]:
        return list(map(_row, self._query(f"SELECT {ROW} FROM {JOB} WHERE {LEASED} AND token=%s", token)))

    def indexes(self, spans: Sequence[Span] = EVERY, limit: int = UNLIMITED) -> dict[str, int]:
        return self._scans.indexes(spans, limit)

    def active(self, now: int) -> dict[str, int]:
        return self._scans.active(now)

    def page(self, index: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        beyond, within, order = ("<", ">=", " DESC") if end < start[0] else (">", "<=", "")
        # Each is the spelling that its database turns into one range of the index.
        after, values = f"(due,id){beyond}(%s,%s)", [*start]
        if self._mysql:
            after, values = f"(due{beyond}%s OR due=%s AND id{beyond}%s)", [start[0], *start]
        sql = f"SELECT {ROW} FROM {JOB} WHERE index_name=%s AND {after} AND due{within}%s ORDER BY due{order},id{order}"
        return list(map(_row, self._in_order((f"{sql} LIMIT %s", (index, *values, end, limit)))[0]))

    def sift(
        self, index: str, start: tuple[int, str], end: int, limit: int, needles: Sequence[str]
    ) -> tuple[list[Row], tuple[int, str] | None]:
        # The page's last row comes from the index alone, and bounds the search through the rows' data.
        where, values = "index_name=%s AND due<=%s AND (due<%s OR id<%s) AND due>=%s", [index, start[0], *start]
        order = "ORDER BY due DESC,id DESC"
        sql = f"SELECT due,id FROM {JOB} WHERE {where} {order} LIMIT 1 OFFSET {limit - 1:d}"
        last = next(((due, id) for due, id in self._in_order((sql, (*values, end)))[0]), None)
        low = last or (end, "")
        data = 'data COLLATE "C"' if self._vendor == "postgresql" else "data"  # Stored text is ASCII.
        has = " OR ".join([f"id LIKE %s OR LOWER({data}) LIKE %s"] * len(needles))
        sql = f"SELECT {ROW} FROM {JOB} WHERE {where} AND (due>%s OR id>=%s) AND ({has}) {order}"
        patterns = [pattern for needle in needles for pattern in (f"{needle}%", f"%{needle}%")]
        return list(map(_row, self._in_order((sql, (*values, low[0], *low, *patterns)))[0])), last

    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        sql = f"SELECT due FROM {JOB} WHERE index_name=%s AND due>=%s AND due<%s"
        sql = f"SELECT COUNT(*) FROM ({sql}{f' ORDER BY due LIMIT {cap:d}' if cap else ''}) a"
        return [rows[0][0] for rows in self._in_order(*((sql, span) for span in spans))]

    def parts(self, owner: str, names: Sequence[str]) -> dict[str, Part]:
        sql = f"SELECT owner,name,tag,place,data FROM {PART} WHERE owner=%s AND name IN ({marks(names)})"
        return {part.name: part for part in self._whole(self._query(sql, owner, *names))} if names else {}

    def tagged(self, owner: str, tag: str, after: int, limit: int) -> list[Part]:
        sql = f"SELECT owner,name,tag,place,data FROM {PART} WHERE owner=%s AND tag=%s AND place>%s"
        return self._whole(self._in_order((f"{sql} ORDER BY place LIMIT %s", (owner, tag, after, limit)))[0])

    def _whole(self, rows: Sequence[Any]) -> list[Part]:
        parts = [Part(*row) for row in rows]
        for part in parts:
            if part.data.startswith(IN_PIECES):
                names = part.data[1:].split(",")
                pieces = self.parts(part.owner, names)
                part.data = "".join(pieces[name].data[1:] for name in names) if pieces.keys() >= set(names) else ""
        return [part for part in parts if part.data]

    def verify(self) -> None:
        if format1.has_jobs(self._query, self._vendor) or format1.has_entries(self._query, self._vendor):
            raise ConfigError(UNCONVERTED)

    def format1(self) -> OldStore:
        return format1.OldSqlStore(self._alias)

    def close(self) -> None:
        self._pool.close()


def _cut(part: Part) -> Iterator[Part]:
    """A long part in pieces that are named by their contents, so that a reader never mixes two values."""
    if len(part.data) > LONGEST:
        pieces = ["." + part.data[at : at + LONGEST] for at in range(0, len(part.data), LONGEST)]
        yield from (Part(part.owner, digest(piece), "", 0, piece) for piece in pieces)
        part = replace(part, data=IN_PIECES + ",".join(map(digest, pieces)))
    yield part


def _row(row: Sequence[Any]) -> Row:
    return Row(row[0], row[1], row[2], row[3], row[4], Counts(*row[5:11]), row[11], row[12] or "", row[13])


def _select(column: str, values: Sequence[str], lock: str = "") -> Statement:
    return f"SELECT {ROW} FROM {JOB} WHERE {column} IN ({marks(values)}){lock}", values


@lru_cache(4096)
def _labels(name: str) -> tuple[str, str, str, str, bool]:
    """The task, queue, state and error of an index's rows, and whether they have ended."""
    index = Index.parse(name)
    lane, state = Lane.parse(index.lane), STATES.get(index.phase, "")
    return lane.task, lane.queue, state, index.error, state in ENDINGS


def _additions(add: Counts) -> str:
    return "".join([f",{column}={column}+({n:d})" for column, n in zip(COUNTS, add, strict=True) if n])


def _taken_keys(change: Change) -> Iterator[Statement]:
    """These wait for the guards, since a key that was not given up after all would raise."""
    return ((f"UPDATE {JOB} SET job_key=%s WHERE id=%s", (w.key, w.id)) for w in change.writes if w.takes_key)


def _in_lots(insert: str, rows: Sequence[Sequence[Any]]) -> Iterator[tuple[Statement, int]]:
    """An INSERT for many rows, cut to what a server takes at once, each piece with its number of rows."""
    start = size = 0
    for end, row in enumerate(rows, 1):
        size += sum(len(value) for value in row if isinstance(value, str)) + 2000
        if size >= LONGEST or end == len(rows):
            values = ",".join([f"({marks(row)})"] * (end - start))
            yield (insert % values, [value for row in rows[start:end] for value in row]), end - start
            start, size = end, 0
