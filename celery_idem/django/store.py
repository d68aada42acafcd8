"""The SQL store, for PostgreSQL, MariaDB, MySQL and SQLite."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import connections
from msgspec import json
from msgspec.structs import astuple, replace

from ..errors import ConfigError
from ..model.keys import digest
from ..model.record import Phase, encode
from ..stores import DROP_STEP, KEEP_DUE, NEVER, Change, Claim, Counts, Hint, Part, Reply, Row, Store, Write
from .connections import Pool, Session, Statement, callers_session, marks

T = TypeVar("T")
JOB, PART, HINT = "celery_idem_job", "celery_idem_part", "celery_idem_hint"
COUNTS = ("pending", "succeeded", "failed", "cancelled", "duplicates")
ROW = f"id,version,shelf,due,token,{','.join(COUNTS)},data"
# Only running rows have tokens, so this range of the one index finds them.
LEASED = f"shelf>'{Phase.RUNNING.value}|' AND shelf<'{Phase.RUNNING.value}}}'"
LONGEST = 2**21  # Characters in one statement, give or take a value: MariaDB takes none above 16 MiB.
IN_PIECES = "\x01"


class SqlStore(Store):
    """With `joined`, it works inside the calling thread's transaction."""

    def __init__(self, alias: str, lease: float, joined: Callable[[], bool]) -> None:
        self._alias, self._joined = alias, joined
        self._vendor = connections[alias].vendor
        if self._vendor not in ("postgresql", "mysql", "sqlite"):
            raise ConfigError(f"The Django store runs on PostgreSQL, MariaDB, MySQL or SQLite, not {self._vendor}")
        self._mysql = self._vendor == "mysql"
        self._lock = "" if self._vendor == "sqlite" else " FOR UPDATE"
        self._skip = self._lock and " FOR UPDATE SKIP LOCKED"
        self._pool = Pool(alias, lease, self._resent)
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

    def commit(self, change: Change) -> Reply:
        # In one order everywhere, and rows that have members last, so that commits rarely deadlock.
        writes = sorted(change.writes, key=lambda write: (not write.version, any(write.add), write.id))
        change = replace(change, writes=writes, checks=sorted(change.checks), counts=sorted(change.counts))
        return self._use(partial(self._commit, change))

    def _commit(self, change: Change, session: Session) -> Reply:
        claim, since = change.claim, 0
        if claim:
            # PostgreSQL's index keeps claimed rows until a vacuum. Going on from the last claim steps over them,
            # and starting afresh now and then finds rows whose commit came late.
            since, expires = self._last_claimed.get(claim.shelf, (0, 0))
            if time.monotonic() > expires:
                since, expires = 0, time.monotonic() + 0.25
        # Many rows go in faster together than in the function's loop.
        at_once = self._vendor == "postgresql" and not session.nested and len(change.writes) < 20
        reply = self._by_function(change, since, session) if at_once else self._by_statements(change, since, session)
        if claim and (row := reply.claimed):
            self._last_claimed[claim.shelf] = row.due, expires
            row.version, row.shelf, row.due, row.token = change.version, claim.to, claim.until, claim.token
        return reply

    def _by_function(self, change: Change, since: int, session: Session) -> Reply:
        text = session.run([("SELECT celery_idem_commit_1(%s,%s)::text", (encode(change), since))])[0].rows[0][0]
        if text is None:
            return self._conflicts(change, session, [])
        claimed, drained = json.decode(text)
        return Reply(drained=drained, claimed=claimed and _row(claimed))

    def _by_statements(self, change: Change, since: int, session: Session) -> Reply:
        guarded, claim = list(self._guarded(change)), change.claim
        later = [*self._parts(change), *self._counts(change)]
        if not session.nested and len(guarded) == len(change.writes) == 1 and not (later or claim):
            # One statement is a transaction already.
            return Reply() if session.run([guarded[0][0]])[0].changed else self._conflicts(change, session, [])
        first = [statement for statement, _ in guarded] + ([self._first(claim, since)] if claim else [])
        results = session.run([*session.begin, *first])[len(session.begin) :]
        for (_, expected), result in zip(guarded, results, strict=False):
            if expected != (result.changed if isinstance(expected, int) else [row[0] for row in result.rows]):
                return self._conflicts(change, session, session.rollback)
        reply = Reply()
        if claim and (found := results[-1].rows or (since and session.run([self._first(claim, 0)])[0].rows)):
            reply.claimed = _row(found[0])
            sql = f"UPDATE {JOB} SET version=%s,shelf=%s,due=%s,token=%s WHERE id=%s"
            later.insert(0, (sql, (change.version, claim.to, claim.until, claim.token, reply.claimed.id)))
        # Counts go last: a flow's row is the one that workers contend for.
        if settled := [id for id, add in change.counts if add.open < 0]:
            later.append((f"SELECT id FROM {JOB} WHERE pending=0 AND id IN ({marks(settled)})", settled))
        results = session.run([*later, *session.commit])
        if settled:
            reply.drained = [id for (id,) in results[-1 - len(session.commit)].rows]
        return reply

    def _guarded(self, change: Change) -> Iterator[tuple[Statement, int | list[str]]]:
        """The statements that can conflict, each with the count or the versions that it must find."""
        yield from ((_update(write, change.version), 1) for write in change.writes if write.version)
        new = [(w.id, change.version, w.shelf, w.due, w.token, *w.add, w.data) for w in change.writes if not w.version]
        insert = f"INTO {JOB} ({ROW}) VALUES %s"
        yield from _in_lots(
            f"INSERT IGNORE {insert}" if self._mysql else f"INSERT {insert} ON CONFLICT DO NOTHING", new
        )
        for id, version in change.checks:  # One by one, or MariaDB may lock its way through a small table.
            sql = f"SELECT version FROM {JOB} WHERE id=%s{self._lock if version else ''}"
            yield (sql, (id,)), [version] if version else []

    def _conflicts(self, change: Change, session: Session, before: Sequence[Statement]) -> Reply:
        expected = {write.id: (write.version, write.was_due) for write in change.writes}
        expected.update({id: (version, 0) for id, version in change.checks})
        sql, ids = _read(list(expected))
        if self._mysql and session.nested:
            # In a caller's REPEATABLE READ, a plain read would show the old rows for ever.
            sql += " LOCK IN SHARE MODE"
        rows = {row[0]: _row(row) for row in session.run([*before, (sql, ids)])[-1].rows}
        found = {id: (row.version, expected[id][1] and row.due) for id, row in rows.items()}
        return Reply(conflicts={id: rows.get(id) for id in expected if found.get(id, ("", 0)) != expected[id]})

    def _first(self, claim: Claim, since: int) -> Statement:
        sql = f"SELECT {ROW} FROM {JOB} WHERE shelf=%s AND due>=%s AND NOT EXISTS (SELECT 1 FROM {JOB} p WHERE p.id=%s)"
        return f"{sql} ORDER BY due LIMIT 1{self._skip}", (claim.shelf, since, claim.unless)

    def _upsert(self, table: str, key: str, values: dict[str, str]) -> str:
        """An INSERT that updates a row that is there. In `values`, NEW and OLD are the two sides of a column."""
        new = "VALUES({})" if self._mysql else "excluded.{}"
        sets = (f"{c}={v.replace('NEW', new.format(c)).replace('OLD', f'{table}.{c}')}" for c, v in values.items())
        action = "ON DUPLICATE KEY UPDATE" if self._mysql else f"ON CONFLICT ({key}) DO UPDATE SET"
        return f"INSERT INTO {table} ({key},{','.join(values)}) VALUES %s {action} {','.join(sets)}"

    def _parts(self, change: Change) -> Iterator[Statement]:
        pieces = {(piece.owner, piece.name): piece for part in change.parts if part.data for piece in _cut(part)}
        if kept := list(map(astuple, pieces.values())):
            sql = self._upsert(PART, "owner,name", dict.fromkeys(("tag", "place", "data"), "NEW"))
            yield from (statement for statement, _ in _in_lots(sql, kept))
        for part in change.parts:
            if not part.data:
                yield f"DELETE FROM {PART} WHERE owner=%s AND name=%s", (part.owner, part.name)
        for owner in change.drops:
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
        def work(session: Session) -> None:
            # A row that is locked is being ended by its holder, and must not hold the others up.
            find = f"SELECT id FROM {JOB} WHERE {LEASED} AND token IN ({marks(tokens)}) AND due<%s"
            ids = [id for (id,) in session.run([(find, (*tokens, until))])[0].rows]
            if ids:
                lock = f"SELECT id FROM {JOB} WHERE id IN ({marks(ids)}) AND token IN ({marks(tokens)}){self._skip}"
                ids = [id for (id,) in session.run([*session.begin, (lock, (*ids, *tokens))])[-1].rows]
                update = [(f"UPDATE {JOB} SET due=%s WHERE due<%s AND id IN ({marks(ids)})", (until, until, *ids))]
                session.run([*update[: len(ids)], *session.commit])

        self._use(work)

    def hints(self, news: Sequence[Hint], cap: int) -> list[Hint]:
        greater = "CASE WHEN NEW>OLD THEN NEW ELSE OLD END"
        values = {**dict.fromkeys(("sent", "seen", "touched"), greater), "pace": "COALESCE(NULLIF(NEW,0),OLD)"}
        rows = sorted((h.shelf, h.sent, h.seen, h.touched, h.pace) for h in news if h.touched or h.pace)
        statements = [statement for statement, _ in _in_lots(self._upsert(HINT, "shelf", values), rows)]
        report = (
            f"SELECT sent,seen,touched,pace,ready,oldest FROM (SELECT COUNT(*) AS ready,MIN(due) AS oldest FROM "
            f"(SELECT due FROM {JOB} WHERE shelf=%s AND NOT EXISTS (SELECT 1 FROM {JOB} p WHERE p.id=%s) "
            f"ORDER BY due LIMIT %s) a) b LEFT JOIN {HINT} h ON h.shelf=%s"
        )
        # Counting steps over the index entries of past jobs until the next vacuum, which can take milliseconds.
        uncounted = f"SELECT sent,seen,touched,pace FROM {HINT} WHERE shelf=%s"
        reports = [(report, (h.shelf, h.unless, cap, h.shelf)) if cap else (uncounted, (h.shelf,)) for h in news]
        results = self._in_order(*statements, *reports)[len(statements) :]
        return [
            Hint(new.shelf, new.unless, *(value or 0 for row in rows for value in row))
            for new, rows in zip(news, results, strict=True)
        ]

    def time(self) -> int:
        if self._vendor == "sqlite":
            return time.time_ns() // 1000
        mysql = "SELECT TIMESTAMPDIFF(MICROSECOND,'1970-01-01',UTC_TIMESTAMP(6))"
        return int(self._query(mysql if self._mysql else "SELECT EXTRACT(EPOCH FROM clock_timestamp())*1e6")[0][0])

    def read(self, ids: Sequence[str]) -> dict[str, Row]:
        return {row[0]: _row(row) for row in self._query(_read(ids)[0], *ids)} if ids else {}

    def held(self, token: str) -> list[Row]:
        return list(map(_row, self._query(f"SELECT {ROW} FROM {JOB} WHERE {LEASED} AND token=%s", token)))

    def shelves(self) -> dict[str, int]:
        # One probe of the index for each shelf: MariaDB plans this by itself, and the others have to be told.
        if self._mysql:
            return dict(self._query(f"SELECT shelf,MIN(due) FROM {JOB} FORCE INDEX ({JOB}_shelf) GROUP BY shelf"))
        sql = (
            f"WITH RECURSIVE s(name) AS (SELECT (SELECT shelf FROM {JOB} ORDER BY shelf LIMIT 1) UNION ALL "
            f"SELECT (SELECT shelf FROM {JOB} WHERE shelf>s.name ORDER BY shelf LIMIT 1) FROM s "
            "WHERE s.name IS NOT NULL) "
            f"SELECT name,(SELECT due FROM {JOB} WHERE shelf=s.name ORDER BY due LIMIT 1) FROM s"
        )
        return {shelf: due for shelf, due in self._in_order((sql, ()))[0] if due is not None}

    def page(self, shelf: str, start: tuple[int, str], end: int, limit: int) -> list[Row]:
        beyond, within, order = ("<", ">=", " DESC") if end < start[0] else (">", "<=", "")
        # Each is the spelling that its database turns into one range of the index.
        after, values = f"(due,id){beyond}(%s,%s)", [*start]
        if self._mysql:
            after, values = f"(due{beyond}%s OR due=%s AND id{beyond}%s)", [start[0], *start]
        sql = f"SELECT {ROW} FROM {JOB} WHERE shelf=%s AND {after} AND due{within}%s ORDER BY due{order},id{order}"
        return list(map(_row, self._in_order((f"{sql} LIMIT %s", (shelf, *values, end, limit)))[0]))

    def count(self, spans: Sequence[tuple[str, int, int]], cap: int | None = None) -> list[int]:
        sql = f"SELECT due FROM {JOB} WHERE shelf=%s AND due>=%s AND due<%s"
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
    return Row(row[0], row[1], row[2], row[3], row[4], Counts(*row[5:10]), row[10])


def _read(ids: Sequence[str]) -> Statement:
    return f"SELECT {ROW} FROM {JOB} WHERE id IN ({marks(ids)})", ids


def _additions(add: Counts, reset: bool = False) -> str:
    return "".join([f",{c}={'0' if reset else c}+({n:d})" for c, n in zip(COUNTS, add, strict=True) if n or reset])


def _update(write: Write, version: str) -> Statement:
    where = "WHERE id=%s AND version=%s" + (f" AND due={write.was_due:d}" if write.was_due else "")
    if not write.shelf:
        return f"DELETE FROM {JOB} {where}", (write.id, write.version)
    sets = _additions(write.add, write.reset) + ("" if write.due == KEEP_DUE else ",due=%s")
    due = () if write.due == KEEP_DUE else (write.due,)
    sql = f"UPDATE {JOB} SET version=%s,shelf=%s,token=%s,data=%s{sets} {where}"
    return sql, (version, write.shelf, write.token, write.data, *due, write.id, write.version)


def _in_lots(insert: str, rows: Sequence[Sequence[Any]]) -> Iterator[tuple[Statement, int]]:
    """An INSERT for many rows, cut to what a server takes at once, each piece with its number of rows."""
    start = size = 0
    for end, row in enumerate(rows, 1):
        size += len(str(row[-1])) + 2000
        if size >= LONGEST or end == len(rows):
            values = ",".join([f"({marks(row)})"] * (end - start))
            yield (insert % values, [value for row in rows[start:end] for value in row]), end - start
            start, size = end, 0
