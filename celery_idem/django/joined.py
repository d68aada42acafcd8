"""The SQL store as it works inside someone else's transaction: a caller's, or a test's."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, TypeVar

from django.db import OperationalError, connections, transaction

from ..errors import StoreBusy
from ..stores import Change, Reply
from .connections import Session
from .scans import JOB, WAKEUPS
from .store import PART, SqlStore

T = TypeVar("T")
LOCKED = (1205, 3572)  # A lock timeout, and MySQL's answer to NOWAIT.


class CallersStore(SqlStore):
    """Works in the calling thread's transaction, which it must never get aborted."""

    def __init__(self, alias: str, lease: float) -> None:
        super().__init__(alias, lease, lambda: True)

    def commit(self, change: Change) -> Reply:
        new = sorted(write.key for write in change.writes if write.key and not write.version)
        if not (self._mysql and new):
            return super().commit(change)
        # Those who wait to insert one key in InnoDB all get a shared lock on it, and then deadlock, which ends
        # their whole transactions. So the key is locked for one, and the others try again without queueing.
        with connections[self._alias].cursor() as cursor, _taking_turns(cursor, new):
            cursor.execute("SET @idem_wait=@@innodb_lock_wait_timeout, innodb_lock_wait_timeout=0")
            try:
                with transaction.atomic(self._alias):
                    for key in new:  # One by one, or a small table would be scanned and locked whole.
                        cursor.execute(f"SELECT id FROM {JOB} WHERE job_key=%s FOR UPDATE NOWAIT", [key])
                    return super().commit(change)
            except OperationalError as error:
                if error.args[0] not in LOCKED:
                    raise
                raise StoreBusy(f"The database store: {error}") from error
            finally:
                cursor.execute("SET innodb_lock_wait_timeout=@idem_wait")


@contextmanager
def _taking_turns(cursor: Any, keys: Sequence[str]) -> Iterator[None]:
    """MySQL waits for a lock for a second at least, so nobody may come between the look at a key and its insert."""
    held = []
    try:
        for name in [] if cursor.db.mysql_is_mariadb else [f"celery_idem {key}" for key in keys]:
            cursor.execute("SELECT GET_LOCK(%s,0)", [name])
            if not cursor.fetchone()[0]:
                raise StoreBusy("The database store: another transaction is inserting this key")
            held.append(name)
        yield
    finally:
        for name in held:
            cursor.cursor.execute("DO RELEASE_LOCK(%s)", [name])  # The driver's cursor works in a broken block too.


class StoreInTest(SqlStore):
    """Starts empty, and uses the test's connection from every thread, as an async view runs in another."""

    def __init__(self, alias: str, lease: float) -> None:
        super().__init__(alias, lease, lambda: True)
        self._connection: Any = connections[alias]
        self._one_at_a_time = threading.RLock()
        for table in (JOB, PART, WAKEUPS):
            self._query(f"DELETE FROM {table}")

    def _use(self, work: Callable[[Session], T]) -> T:
        # The driver's own cursor, so that `assertNumQueries` counts the same as outside a test's transaction.
        with self._one_at_a_time, closing(_cursor(self._connection)) as cursor:
            return work(Session(self._connection, cursor, 0, nested=True))


def _cursor(connection: Any) -> Any:
    connection.validate_no_broken_transaction()
    create = type(connection).create_cursor
    return getattr(create, "__wrapped__", create)(connection)  # Without Django's refusal to work in an event loop.
