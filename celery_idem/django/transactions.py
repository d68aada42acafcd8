"""Sends that follow Django's transactions, through the outbox, and the transaction of an `atomic` task."""

import os
import threading
from asyncio import AbstractEventLoop
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from itertools import dropwhile
from time import monotonic
from typing import Any

from asgiref.sync import AsyncToSync, SyncToAsync, sync_to_async
from django.apps import apps
from django.db import connections, router, transaction

from ..errors import ConfigError, StoreBusy, StoreUnavailable
from ..model.keys import nonce
from ..model.specs import JobSpec
from ..runtime.background import log
from ..runtime.current import running
from ..runtime.eager import eagerly, propagate
from ..runtime.engine import Engine, joined
from ..runtime.outbox import Delivery
from ..runtime.transactions import T, Transactions
from ..stores import Store
from ..stores.format1 import UNCONVERTED, OldOutbox
from . import format1
from .joined import CallersStore, StoreInTest
from .outbox import PAGE, Outbox, Page
from .store import SqlStore
from .testcase import forbidden, in_test, in_transaction, on_commit
from .writes import watching_writes

APP = "celery_idem.django"
NO_APP = f"Add {APP!r} to INSTALLED_APPS and migrate: sends in transactions need its outbox, with either store"
VENDORS = ("postgresql", "mysql", "sqlite")
DELIVER_FOR = 0.25
SMALL = 20_000  # Characters in an entry.
RECHECK = 30  # Seconds until another database, whose outbox could not be used, is looked at again.


class _Sent(threading.local):
    """The names of the entries that a thread has written, by database."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.fresh: dict[str, list[str]] = defaultdict(list)  # Since its last commit.
        self.calls: dict[str, tuple[JobSpec, ...]] = {}  # What the first few hold, which spares reading them.
        self.awaited: dict[str, list[str]] = defaultdict(list)  # Those that `flush` has to see delivered.


class DjangoTransactions(Transactions):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._alias, self._lease = engine, engine.settings.database, engine.settings.lease
        if apps.apps_ready and not apps.is_installed(APP):
            raise ConfigError(NO_APP)
        if self._alias not in connections:
            raise ConfigError(f"CELERY_IDEM['database'] is {self._alias!r}, which is not in DATABASES")
        self._threads = _Sent()
        self._outboxes: dict[str, Outbox] = {}
        self._passes: dict[str, Delivery] = {}
        self._look_again: dict[str, float] = {}
        self._verified: set[str] = set()

    @property
    def _sent(self) -> _Sent:
        if self._threads.pid != os.getpid():
            self._threads = _Sent()
        return self._threads

    def open_store(self) -> Store:
        # A test's transaction is never committed, so only its own connection sees what it holds.
        return SqlStore(self._alias, self._lease, lambda: in_test(connections[self._alias]))

    def open_test_store(self, commits: bool) -> Store | None:
        if in_test(connections[self._alias]):
            return StoreInTest(self._alias, self._lease)
        return self.open_store() if commits and not forbidden(connections[self._alias]) else None

    @cached_property
    def _callers_store(self) -> Store:
        return CallersStore(self._alias, self._lease)

    def _open_aliases(self) -> list[str]:
        return [each.alias for each in connections.all(initialized_only=True) if in_transaction(each)]

    def is_open(self) -> bool:
        return bool(self._open_aliases())

    def can_join(self) -> bool:
        return self._alias in self._open_aliases()

    def _outbox(self, alias: str) -> Outbox:
        return self._outboxes.get(alias) or self._outboxes.setdefault(alias, Outbox(alias, self._lease))

    def _has_outbox(self, alias: str) -> bool:
        allowed = alias == self._alias or router.allow_migrate(alias, "celery_idem", model_name="outbox")
        return allowed and connections[alias].vendor in VENDORS

    def defer(self, entry: str, awaited: bool, specs: tuple[JobSpec, ...] = ()) -> Callable[[], bool]:
        opened = self._open_aliases() or [self._alias]
        usable = [alias for alias in opened if self._has_outbox(alias)]
        if not usable:
            raise ConfigError(
                f"A job was sent inside a transaction on {opened[0]!r}, which has no outbox. "
                "Let your router's allow_migrate accept celery_idem.Outbox there, and migrate."
            )
        alias, name = self._alias if self._alias in usable else usable[0], nonce()
        connection, outbox = connections[alias], self._outbox(alias)
        with transaction.mark_for_rollback_on_error(alias):
            outbox.put(name, entry)
        if connection.in_atomic_block and in_transaction(connection):  # Any other entry is left to a worker.
            self._sent.fresh[alias].append(name)
            if specs and len(self._sent.calls) < PAGE and len(entry) < SMALL and self._engine.store.has_outbox(alias):
                self._sent.calls[name] = specs
            if awaited:
                self._sent.awaited[alias].append(name)
            on_commit(connection, partial(self._committed, alias))
        return partial(outbox.has, name)

    def deferred(self) -> list[str]:
        fresh = [(self._outbox(alias), self._sent.fresh[alias]) for alias in self._open_aliases()]
        pages = (outbox.named(names[at : at + PAGE]) for outbox, names in fresh for at in range(0, len(names), PAGE))
        return [entry for page in pages for _, entry in page]

    def _committed(self, alias: str) -> None:
        if not (names := self._sent.fresh.pop(alias, None)):
            return
        delivery, calls = Delivery(self._engine), {name: self._sent.calls.pop(name, ()) for name in names}
        with eagerly(self._engine) as eager:
            try:
                rest = dropwhile(lambda name: calls[name] and delivery.deliver_at_once(name, calls[name]), names)
                self._deliver_named(alias, list(rest), delivery)
            except StoreUnavailable as error:
                log.warning("The jobs of this transaction stay in the outbox until a worker delivers them: %s", error)
                return
            if not delivery.left and (awaited := self._sent.awaited.get(alias)):
                delivered = set(names)
                awaited[:] = [name for name in awaited if name not in delivered]
        if eager:
            propagate(self._engine, delivery.sent)

    def flush(self) -> None:
        for alias, names in list(self._sent.awaited.items()):
            # An entry and its job must commit together, or the entry first.
            if alias == self._alias if joined.get() else not in_transaction(connections[alias]):
                delivery = Delivery(self._engine)
                self._deliver_named(alias, names, delivery)
                if delivery.left:
                    raise StoreBusy("A batch is in use elsewhere, so what was added to it is still in the outbox")
                names.clear()

    def _deliver_named(self, alias: str, names: Sequence[str], delivery: Delivery) -> None:
        for first in range(0, len(names), PAGE):
            self._deliver(alias, self._outbox(alias).named(names[first : first + PAGE]), delivery, apart=False)

    def _deliver(self, alias: str, page: Page, delivery: Delivery, apart: bool) -> None:
        done = []
        try:
            for id, entry in page:
                if delivery.deliver(id, entry):
                    done.append(id)
                if monotonic() > delivery.deadline:
                    break
        finally:
            if done:
                self._outbox(alias).delete(done, apart)

    def deliver_outbox(self) -> bool:
        for alias in filter(self._has_outbox, connections):
            connection = connections[alias]
            if monotonic() < self._look_again.get(alias, 0) or in_test(connection) or forbidden(connection):
                continue
            try:
                self._deliver_from(alias)
            except StoreUnavailable as error:
                self._passes.pop(alias, None)
                log.warning("Cannot deliver from the outbox on %r: %s", alias, error)
        return bool(self._passes)

    def _deliver_from(self, alias: str) -> None:
        outbox = self._outbox(alias)
        if alias != self._alias:
            try:
                # Leaves out a database without the table, and a replica, where an entry lingers after its delivery.
                outbox.delete([0], apart=True)
            except StoreUnavailable as error:
                log.debug("Not delivering from %r: %s", alias, error)
                self._look_again[alias] = monotonic() + RECHECK
                self._passes.pop(alias, None)
                return
        if alias not in self._verified and format1.has_entries(outbox.query, connections[alias].vendor):
            log.error("The outbox on %r cannot be delivered in full. %s", alias, UNCONVERTED)
        self._verified.add(alias)
        # One pass may take many turns, and goes on behind the entries that it had to leave.
        delivery = self._passes.setdefault(alias, Delivery(self._engine))
        delivery.deadline = monotonic() + DELIVER_FOR
        while page := outbox.oldest(but=delivery.left):
            self._deliver(alias, page, delivery, apart=True)
            delivery.sent.clear()
            if monotonic() > delivery.deadline:
                return
        del self._passes[alias]

    def old_outboxes(self) -> list[OldOutbox]:
        outboxes = {alias: format1.OldSqlOutbox(alias) for alias in filter(self._has_outbox, connections)}
        return [outbox for alias, outbox in outboxes.items() if outbox.is_here(main=alias == self._alias)]

    @contextmanager
    def atomic(self, nested: bool = False) -> Iterator[Store]:
        connection: Any = connections[self._alias]
        # Without autocommit, Django's block would be a savepoint in a transaction that nobody commits.
        manual = not (nested or joined.get() or connection.in_atomic_block or connection.get_autocommit())
        if manual:
            connection.rollback()
            connection.set_autocommit(True)
        try:
            with transaction.atomic(self._alias):
                yield self._callers_store if isinstance(self._engine.store, SqlStore) else self._engine.store
                if connection.needs_rollback:  # Django would roll back in silence, and the job's record with it.
                    raise transaction.TransactionManagementError(
                        "The body of an atomic=True task returned with its transaction marked for rollback. "
                        "Catch a database error outside an inner atomic() block, or let it escape."
                    )
        finally:
            if manual:
                connection.set_autocommit(False)

    def on_write(self, check: Callable[[], None]) -> AbstractContextManager[object]:
        return watching_writes(check)

    def after_commit(self, action: Callable[[], None]) -> None:
        on_commit(connections[self._alias], action)

    def tidy(self) -> None:
        # A job may be running in a direct call, whose caller has cursors, locks or settings on its connections.
        for each in connections.all(initialized_only=True):
            spoilt = each.errors_occurred and not in_transaction(each)
            if not each.in_atomic_block and (not running.get() or (spoilt and not each.is_usable())):
                each.close_if_unusable_or_obsolete()

    def servers_loop(self) -> AbstractEventLoop | None:
        thread = vars(SyncToAsync.threadlocal)
        return thread.get("main_event_loop") if thread.get("main_event_loop_pid") == os.getpid() else None

    def send_queries_to(self, thread: Executor) -> None:
        AsyncToSync.executors.current = thread  # As `async_to_sync` does, which a soft time limit would cut off.

    def as_query(self, work: Callable[[], T]) -> Awaitable[T]:
        return sync_to_async(work)()

    def close(self) -> None:
        for outbox in self._outboxes.values():
            outbox.close()
