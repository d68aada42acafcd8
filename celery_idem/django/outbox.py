"""The outbox table of one database. Its SQL is written out, as the ORM would triple the cost of a send."""

from collections.abc import Sequence
from typing import Any

from django.db import Error, connections
from django.db.transaction import TransactionManagementError

from .connections import Pool, marks
from .errors import translated

TABLE = "celery_idem_outbox_entries"
PAGE = 50
Page = Sequence[tuple[int, str]]


class Outbox:
    """Each entry has a random name, which its sender knows it by: SQLite gives a rolled-back id out again."""

    def __init__(self, alias: str, lease: float) -> None:
        self._alias = alias
        self._pool = Pool(alias, lease, lambda: None)

    def put(self, name: str, entry: str) -> None:
        self._run(f"INSERT INTO {TABLE} (name,entry) VALUES (%s,%s)", (name, entry))

    def has(self, name: str) -> bool:
        return bool(self._run(f"SELECT id FROM {TABLE} WHERE name=%s", (name,)))

    def named(self, names: Sequence[str]) -> Page:
        return self._run(f"SELECT id,entry FROM {TABLE} WHERE name IN ({marks(names)}) ORDER BY id", names)

    def oldest(self, but: Sequence[int]) -> Page:
        # Always from the start: a transaction that commits late has entries on both sides of any cursor.
        ids = (0, *but)
        sql = f"SELECT id,entry FROM {TABLE} WHERE id NOT IN ({marks(ids)}) ORDER BY id LIMIT {PAGE}"
        return self._run(sql, ids, apart=True)

    def delete(self, ids: Sequence[int], apart: bool) -> None:
        # Given several ids, MariaDB may scan a small table whatever the hints, and wait for every uncommitted entry.
        for some in [[id] for id in ids] if connections[self._alias].vendor == "mysql" else [ids]:
            self._run(f"DELETE FROM {TABLE} WHERE id IN ({marks(some)})", some, apart)

    def query(self, sql: str, *params: Any) -> Sequence[Any]:
        return self._run(sql, params, apart=True)

    def _run(self, sql: str, params: Sequence[Any], apart: bool = False) -> Sequence[Any]:
        """On the caller's connection if it has one. None is opened for it, as nobody would close that."""
        connection = connections[self._alias]
        if apart or not (connection.connection or connection.in_atomic_block):
            return self._pool.use(lambda session: session.run([(sql, params)])[0].rows)
        try:
            with connection.cursor() as cursor:
                cursor.execute(sql, params)
                return cursor.fetchall() if cursor.description else ()
        except TransactionManagementError:  # The caller's transaction was broken before, and nothing is away.
            raise
        except Error as error:
            raise translated(error, f"The outbox on {self._alias!r}") from error

    def close(self) -> None:
        self._pool.close()
