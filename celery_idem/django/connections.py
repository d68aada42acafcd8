"""Runs the store's SQL: on connections of its own, or inside the caller's transaction."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, NamedTuple, TypeVar, cast
from weakref import WeakSet

from django.db import Error, connections
from django.db.backends.base.base import NO_DB_ALIAS
from django.db.backends.signals import connection_created
from django.dispatch import receiver

from ..errors import ConfigError, StoreBusy, StoreRefused, StoreUnavailable
from ..runtime import forks
from ..runtime.background import flush_all
from .errors import translated

T = TypeVar("T")
Statement = tuple[str, Sequence[Any]]
POOL = 7  # Besides the main thread's.
DUPLICATE = 1062  # MariaDB's and MySQL's error for a key that is taken.


class Result(NamedTuple):
    changed: int
    rows: Sequence[Any]


class Session:
    """One connection. Its statements for beginning and ending make a savepoint if it is `nested`."""

    def __init__(self, wrapper: Any, cursor: Any, lease: float, nested: bool) -> None:
        self.wrapper, self._cursor, self.nested = wrapper, cursor, nested
        self.preamble = ""  # A statement that is sent ahead of the others, in each round trip.
        self.largest = 0  # The longest statement that the server takes, if it is known.
        begin, commit, rollback = ["BEGIN IMMEDIATE" if wrapper.vendor == "sqlite" else "BEGIN"], "COMMIT", ["ROLLBACK"]
        if nested:
            begin, commit = ["SAVEPOINT idem"], "RELEASE SAVEPOINT idem"
            rollback = ["ROLLBACK TO SAVEPOINT idem", commit]
        elif wrapper.vendor == "postgresql":
            # LOCAL, since PgBouncer would hand a session's settings to other clients. The second ends the
            # transaction of a process that was stopped while it held locks.
            begin += ["SET LOCAL lock_timeout=400", f"SET LOCAL idle_in_transaction_session_timeout={lease * 1000:.0f}"]
        self.begin, self.commit, self.rollback = ([(sql, ()) for sql in some] for some in (begin, [commit], rollback))

    def run(self, statements: Sequence[Statement]) -> list[Result]:
        cursor, results = self._cursor, []
        for sql, params in statements:
            if self.largest:
                _check_size(sql, params, self.largest)
            try:
                cursor.execute(self.preamble + sql, params)
            except self.wrapper.Database.IntegrityError as error:
                if not (sql.startswith("INSERT") and error.args[0] == DUPLICATE):
                    raise
                results.append(Result(0, ()))  # As ON CONFLICT DO NOTHING reports it elsewhere.
            else:
                results.append(Result(cursor.rowcount, cursor.fetchall() if cursor.description else ()))
        return results

    def query(self, statements: Sequence[Statement]) -> list[Result]:
        """Run statements that are meant to walk an index, and whose writes a crash may lose."""
        return self.run(statements)


def _check_size(sql: str, params: Sequence[Any], largest: int) -> None:
    """MariaDB hangs up on a statement that is too long, which would look like an outage."""
    texts = list(map(str, params))
    size = len(sql) + sum(map(len, texts))
    if size * 2 >= largest and (size := size + sum(text.count(c) for text in texts for c in "\\'\"")) >= largest:
        raise StoreRefused(
            f"It takes {size:,} bytes, and the database's max_allowed_packet is {largest:,}. Raise that."
        )


class PsycopgSession(Session):
    """Sends its statements in one round trip, with libpq quoting the values: psycopg's own is much slower."""

    def __init__(self, wrapper: Any, cursor: Any, lease: float, nested: bool) -> None:
        # Not the connection's own kind of cursor: OpenTelemetry's would export the statement, and the values in it.
        super().__init__(wrapper, wrapper.Database.ClientCursor(wrapper.connection), lease, nested)
        self._quote = wrapper.Database.pq.Escaping(wrapper.connection.pgconn).escape_literal

    def query(self, statements: Sequence[Statement]) -> list[Result]:
        # An index can grow a thousandfold between two ANALYZEs, and the planner would then sort it for every page.
        # In a deadlock with a migration or a test's TRUNCATE, this side gives up before PostgreSQL picks a victim.
        settings = ("enable_sort=off", "enable_seqscan=off", "jit=off", "synchronous_commit=off", "lock_timeout=400")
        steer = [] if self.nested else [(f"SET LOCAL {setting}", ()) for setting in settings]
        return self.run([*steer, *statements])[len(steer) :]

    def _literal(self, value: str | int | None) -> bytes:
        if not isinstance(value, str):
            return b"NULL" if value is None else b"(%d)" % value
        if "\0" in value:
            raise ValueError("PostgreSQL cannot store NUL")
        return bytes(self._quote(value.encode()))

    def run(self, statements: Sequence[Statement]) -> list[Result]:
        cursor, results = self._cursor, []
        if statements:
            text = b";".join([sql.encode() % tuple(map(self._literal, values)) for sql, values in statements])
            cursor.execute(self.preamble.encode() + text)
            if self.preamble:
                cursor.nextset()
        for _ in statements:
            results.append(Result(cursor.rowcount, cursor.fetchall() if cursor.pgresult.ntuples else ()))
            cursor.nextset()
        return results


def _session(wrapper: Any, cursor: Any, lease: float, nested: bool) -> Session:
    return (PsycopgSession if wrapper.Database.__name__ == "psycopg" else Session)(wrapper, cursor, lease, nested)


class Pool:
    """The store's own connections, out of the reach of users' transactions and of Celery's clean-up."""

    def __init__(self, alias: str, lease: float, resent: Callable[[], None]) -> None:
        self._alias, self._lease, self._resent = alias, lease, resent
        self._sqlite = connections[alias].vendor == "sqlite"
        self._errors = (cast(Any, connections[alias]).Database.Error, Error, OSError)
        self._reset()
        _POOLS.add(self)

    def _reset(self) -> None:
        self._idle: list[Session] = []
        self._slots = threading.Lock() if self._sqlite else threading.Semaphore(POOL)

    def use(self, work: Callable[[Session], T]) -> T:
        """Do some work, and once more on a new connection if an old one turns out to be broken."""
        forks.notice()
        # A soft time limit raises anywhere in the main thread, and a Semaphore, unlike a Lock, can stay taken.
        spared = not self._sqlite and threading.current_thread() is threading.main_thread()
        with nullcontext() if spared else self._slots:
            reused = bool(self._idle)
            try:
                return self._try(work)
            except StoreUnavailable as error:
                if isinstance(error, StoreBusy) or not reused:
                    raise
            self._resent()
            self.close()
            return self._try(work)

    def _try(self, work: Callable[[Session], T]) -> T:
        session = None
        try:
            with suppress(IndexError):
                session = self._idle.pop()
            session = session or outside_event_loop(self._connect)
            result = work(session)
        except BaseException as error:
            if session:
                _close(session)  # Which also rolls back.
            if not isinstance(error, self._errors):
                raise
            raise translated(error, "The database store") from error
        self._idle.append(session)
        return result

    def _connect(self) -> Session:
        wrapper: Any = connections.create_connection(self._alias)
        options = {
            k: v for k, v in wrapper.settings_dict["OPTIONS"].items() if k not in ("pool", "server_side_binding")
        }
        if wrapper.vendor == "postgresql":
            options = {"connect_timeout": 3, "keepalives_idle": 5, "tcp_user_timeout": 10000, **options}
        elif wrapper.vendor == "mysql":
            options = {"connect_timeout": 3, "read_timeout": 30, **options, "isolation_level": "read committed"}
        wrapper.settings_dict = {**wrapper.settings_dict, "OPTIONS": options, "AUTOCOMMIT": True}
        wrapper.ensure_connection()  # Test runners block this one, for tests that may not use the database.
        cursor = wrapper.create_cursor()
        session = _session(wrapper, cursor, self._lease, nested=False)
        if wrapper.vendor == "mysql":
            cursor.execute("SET SESSION innodb_lock_wait_timeout=1")
            [(session.largest,)] = session.run([("SELECT @@max_allowed_packet", ())])[0].rows
            if not wrapper.features.has_select_for_update_skip_locked:
                raise ConfigError("The Django store needs MariaDB 10.6 or later, for SKIP LOCKED")
        if wrapper.vendor == "postgresql":
            [(level,)] = session.run([("SHOW default_transaction_isolation", ())])[0].rows
            if level != "read committed":  # Not set for the session, which PgBouncer would hand to other clients.
                session.preamble = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;"
        return session

    def close(self) -> None:
        forks.notice()
        with suppress(IndexError):
            while True:
                _close(self._idle.pop())


def marks(values: Sequence[Any]) -> str:
    return ",".join(["%s"] * len(values))


def _close(session: Session) -> None:
    with suppress(Exception):
        session.wrapper.connection.close()


def outside_event_loop(work: Callable[[], T]) -> T:
    """Django refuses to connect in a thread that runs an event loop."""
    if not asyncio._get_running_loop():
        return work()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(work).result()


@contextmanager
def callers_session(alias: str) -> Iterator[Session]:
    wrapper = connections[alias]
    with wrapper.cursor() as cursor, wrapper.wrap_database_errors:
        yield _session(wrapper, cursor.cursor, 0, nested=True)


_POOLS: "WeakSet[Pool]" = WeakSet()
_INHERITED: list[Session] = []


@receiver(connection_created)
def _leave_test_database(connection: Any, **_: Any) -> None:
    """Django connects under this alias to copy or drop a test database, which PostgreSQL refuses while it is in use."""
    if connection.alias == NO_DB_ALIAS:
        flush_all()
        for pool in list(_POOLS):
            pool.close()


def _before_fork() -> None:
    # SQLite keeps its file locks in memory too, and a child that inherits them can corrupt the database.
    for pool in [pool for pool in _POOLS if pool._sqlite]:
        pool._slots.acquire()
        pool.close()


def _after_fork_in_parent() -> None:
    for pool in [pool for pool in _POOLS if pool._sqlite]:
        pool._slots.release()


def _after_fork_in_child() -> None:
    for pool in _POOLS:
        _INHERITED.extend(pool._idle)  # Closing them, or letting them be collected, would cut the parent off.
        pool._reset()


forks.on_fork(_before_fork, _after_fork_in_parent, _after_fork_in_child)
