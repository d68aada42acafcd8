"""Format 1 in SQL: the tables of the first migration. The fence renames two of them, and the marker is to drop one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.db import Error, connections, transaction

from ..errors import ConfigError, StoreUnavailable
from ..stores import Part
from ..stores.format1 import PAGE, OldOutbox, OldRow, OldStore, Stage
from .connections import marks
from .errors import translated
from .outbox import PAGE as OUTBOX_PAGE
from .outbox import TABLE as NEW_OUTBOX

JOB, PART, HINT, OUTBOX = (f"celery_idem_{name}" for name in ("job", "part", "hint", "outbox"))
FENCED_JOB, FENCED_OUTBOX = f"{JOB}_format1", f"{OUTBOX}_format1"
PATIENCE = 10  # Seconds for which a rename waits for open transactions. Others queue behind it meanwhile.
_ROWS = f"SELECT id,shelf,due,token,pending,succeeded,failed,cancelled,duplicates,data FROM {FENCED_JOB}"
_PARTS = f"SELECT owner,name,tag,place,data FROM {PART} WHERE owner=%s"
_IN_PIECES = "\x01"
_EXISTS = {
    "postgresql": "SELECT 1 WHERE to_regclass(%s) IS NOT NULL",
    "mysql": "SELECT 1 FROM information_schema.tables WHERE table_schema=DATABASE() AND table_name=%s",
    "sqlite": "SELECT 1 FROM sqlite_master WHERE name=%s",
}
Query = Callable[..., Sequence[Any]]


def has_jobs(query: Query, vendor: str) -> bool:
    """Tables that the old release never wrote to need no conversion."""
    return bool(query(_EXISTS[vendor], FENCED_JOB)) or _has_rows(query, vendor, JOB)


def has_entries(query: Query, vendor: str) -> bool:
    return any(_has_rows(query, vendor, table) for table in (OUTBOX, FENCED_OUTBOX))


def _has_rows(query: Query, vendor: str, table: str) -> bool:
    return bool(query(_EXISTS[vendor], table) and query(f"SELECT 1 FROM {table} LIMIT 1"))


class _Database:
    def __init__(self, alias: str) -> None:
        self._alias, self._vendor = alias, connections[alias].vendor

    def _query(self, sql: str, *params: Any) -> Sequence[Any]:
        with self._reporting(), connections[self._alias].cursor() as cursor:
            cursor.execute(sql, params)
            return cursor.fetchall() if cursor.description else ()

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            raise translated(error, f"The database {self._alias!r}") from error

    def _has(self, table: str) -> bool:
        return bool(self._query(_EXISTS[self._vendor], table))

    def _rename(self, table: str, to: str) -> None:
        if not self._has(table):
            return
        if self._vendor == "mysql":
            self._query(f"SET SESSION lock_wait_timeout={PATIENCE}")
        with self._reporting(), transaction.atomic(self._alias):
            if self._vendor == "postgresql":
                self._query(f"SET LOCAL lock_timeout='{PATIENCE}s'")
            self._query(f"ALTER TABLE {table} RENAME TO {to}")

    def _drop_empty_store(self) -> None:
        """Every database got these tables. One whose jobs belong to no configured store keeps them."""
        if has_jobs(self._query, self._vendor):
            return
        for table in filter(self._has, (JOB, PART, HINT)):
            if self._vendor == "postgresql":
                self._query("DROP FUNCTION IF EXISTS celery_idem_commit_1")
            self._query(f"DROP TABLE {table}")


class OldSqlStore(_Database, OldStore):
    def stage(self) -> Stage:
        return Stage.FENCED if self._has(FENCED_JOB) else Stage.OPEN if self._has(JOB) else Stage.DONE

    def pulse(self, turn: str) -> list[int]:
        swept = self._query(f"SELECT due FROM {JOB} WHERE id=%s", turn) or [(0,)]
        leases = self._query(f"SELECT due FROM {JOB} WHERE shelf>'running|' AND shelf<'running}}'")
        return [due for (due,) in (*swept, *leases)]

    def fence(self) -> None:
        self._rename(JOB, FENCED_JOB)  # No commit writes a part without a row.

    def count(self) -> int:
        return int(self._query(f"SELECT COUNT(*) FROM {FENCED_JOB}")[0][0])

    def pages(self) -> Iterator[list[OldRow]]:
        after = ""
        while rows := self._rows(f"id>%s ORDER BY id LIMIT {PAGE}", after):
            after = rows[-1].id
            yield rows

    def read(self, ids: Sequence[str]) -> list[OldRow]:
        return self._rows(f"id IN ({marks(ids)})", *ids)

    def _rows(self, condition: str, *params: str) -> list[OldRow]:
        rows = self._query(f"{_ROWS} WHERE {condition}", *params)
        return [OldRow(row[0], row[1], row[2], row[3], tuple(row[4:9]), row[9]) for row in rows]

    def parts(self, owner: str, names: Sequence[str]) -> list[Part]:
        return self._parts(f"name IN ({marks(names)})", owner, *names)

    def tagged(self, owner: str, tag: str, after: int) -> list[Part]:
        return self._parts(f"tag=%s AND place>%s ORDER BY place LIMIT {PAGE}", owner, tag, after)

    def _parts(self, condition: str, *params: Any) -> list[Part]:
        parts = [Part(*row) for row in self._query(f"{_PARTS} AND {condition}", *params)]
        for part in parts:
            if part.data.startswith(_IN_PIECES):
                names = part.data[1:].split(",")
                pieces = {piece.name: piece.data[1:] for piece in self.parts(part.owner, names)}
                part.data = "".join(map(pieces.__getitem__, names)) if pieces.keys() >= set(names) else ""
        return parts

    def finish(self) -> None:
        self._query(f"DROP TABLE IF EXISTS {FENCED_JOB}")

    def clear(self) -> None:
        self._drop_empty_store()


class OldSqlOutbox(_Database, OldOutbox):
    def is_here(self, main: bool) -> bool:
        """Whether there is anything to convert. A replica has its primary's tables, but they cannot be written."""
        table = next(filter(self._has, (OUTBOX, FENCED_OUTBOX, HINT)), None)
        if table and not self._has(NEW_OUTBOX) and table != HINT:
            raise ConfigError(f"Run `manage.py migrate --database {self._alias}` first: it makes the new tables.")
        try:
            return bool(table) and not self._query(f"DELETE FROM {table} WHERE 1=0")
        except StoreUnavailable:
            if main:
                raise
            return False

    def fence(self) -> None:
        self._rename(OUTBOX, FENCED_OUTBOX)

    def move(self, convert: Callable[[str], str]) -> int:
        moved = 0
        while self._has(FENCED_OUTBOX):
            page = self._query(f"SELECT id,name,entry FROM {FENCED_OUTBOX} ORDER BY id LIMIT {OUTBOX_PAGE}")
            if not page:
                self._query(f"DROP TABLE {FENCED_OUTBOX}")
                break
            entries = [(name, convert(entry)) for _, name, entry in page]
            with self._reporting(), transaction.atomic(self._alias):
                for entry in entries:
                    self._query(f"INSERT INTO {NEW_OUTBOX} (name,entry) VALUES (%s,%s)", *entry)
                self._query(f"DELETE FROM {FENCED_OUTBOX} WHERE id<=%s", page[-1][0])
            moved += len(page)
        self._drop_empty_store()
        return moved
