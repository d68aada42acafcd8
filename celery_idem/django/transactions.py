"""Sends that follow Django's transactions, through the outbox, and the transaction of an `atomic` task."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from time import monotonic
from typing import Any

from django.apps import apps
from django.db import DatabaseError, Error, close_old_connections, connections, router, transaction

from ..background import log
from ..engine import Engine
from ..errors import ConfigError, StoreBusy, StoreUnavailable
from ..keys import nonce
from ..send import deliver
from ..stores import Store
from ..transactions import Transactions
from .connections import outside_event_loop
from .store import SqlStore

APP = "celery_idem.django"
PAGE = 20
RECHECK = 60  # Seconds until a database without a usable outbox is looked at again.


def _in_test(connection: Any) -> bool:
    return connection.in_atomic_block and any(block._from_testcase for block in connection.atomic_blocks[:1])


def _in_transaction(connection: Any) -> bool:
    if connection.in_atomic_block:
        return not all(block._from_testcase for block in connection.atomic_blocks)
    return connection.connection is not None and not connection.autocommit


class _Sender(threading.local):
    """A thread's entries are delivered in order, so its name is on them."""

    def __init__(self) -> None:
        self.name, self.pid = nonce(), os.getpid()
        self.aliases: set[str] = set()
        self.flushing = False


class DjangoTransactions(Transactions):
    def __init__(self, engine: Engine) -> None:
        self._engine, self._alias = engine, engine.settings.database
        if apps.apps_ready and not apps.is_installed(APP):
            raise ConfigError(f"Add {APP!r} to INSTALLED_APPS and migrate: sends in transactions need its outbox")
        if self._alias not in connections:
            raise ConfigError(f"CELERY_IDEM['database'] is {self._alias!r}, which is not in DATABASES")
        self._senders = _Sender()
        self._look_again: dict[str, float] = {}

    @property
    def _sender(self) -> _Sender:
        if self._senders.pid != os.getpid():
            self._senders = _Sender()
        return self._senders

    def open_store(self) -> Store:
        # A test's transaction is never committed, so only its own connection sees what it holds.
        return SqlStore(self._alias, self._engine.settings.lease, lambda: _in_test(connections[self._alias]))

    @cached_property
    def _joined_store(self) -> Store:
        return SqlStore(self._alias, self._engine.settings.lease, lambda: True)

    def _open_aliases(self) -> list[str]:
        return [each.alias for each in connections.all(initialized_only=True) if _in_transaction(each)]

    def is_open(self) -> bool:
        return bool(self._open_aliases())

    def can_join(self) -> bool:
        return self._open_aliases() == [self._alias]

    def _outbox(self, alias: str) -> Any:
        return apps.get_model("celery_idem", "Outbox").objects.using(alias)

    def _has_outbox(self, alias: str) -> bool:
        return alias == self._alias or router.allow_migrate(alias, "celery_idem", model_name="outbox")

    def defer(self, entry: str) -> Callable[[], bool]:
        opened = self._open_aliases() or [self._alias]
        usable = [alias for alias in opened if self._has_outbox(alias)]
        if not usable:
            raise ConfigError(
                f"A job was sent inside a transaction on {opened[0]!r}, which has no outbox. "
                "Let your router's allow_migrate accept celery_idem.Outbox there, and migrate."
            )
        alias, sender = self._alias if self._alias in usable else usable[0], self._sender
        id = outside_event_loop(partial(self._outbox(alias).create, sender=sender.name, entry=entry)).pk
        sender.aliases.add(alias)
        name = sender.name
        if connections[alias].in_atomic_block:
            transaction.on_commit(self._after_commit, alias)
        return lambda: bool(outside_event_loop(self._outbox(alias).filter(pk=id, sender=name).exists))

    def _after_commit(self) -> None:
        try:
            self.flush()
        except StoreUnavailable as error:
            log.warning("The jobs of this transaction stay in the outbox until a worker relays them: %s", error)

    def flush(self) -> None:
        sender = self._sender
        if sender.flushing:  # In eager mode a job that is being delivered can send more, which the loop finds.
            return
        sender.flushing = True
        try:
            for alias in list(sender.aliases):
                while self._deliver(alias, sender=sender.name) or alias in sender.aliases:
                    sender.aliases.discard(alias)
        finally:
            sender.flushing = False

    def _deliver(self, alias: str, **which: str) -> bool:
        """Deliver the oldest entries, then delete them. Returns whether there may be more."""
        try:
            entries = list(
                self._outbox(alias).filter(**which).order_by("pk").values_list("pk", "sender", "entry")[:PAGE]
            )
            done: list[int] = []
            held_up: set[str] = set()
            try:
                for id, sender, entry in entries:
                    try:
                        if sender not in held_up:
                            deliver(self._engine, entry)
                            done.append(id)
                    except StoreBusy:
                        if which:
                            raise
                        held_up.add(sender)
            finally:
                if done:
                    self._outbox(alias).filter(pk__in=done)._raw_delete(alias)
        except Error as error:
            raise StoreUnavailable(f"The outbox on {alias!r}: {error}") from error
        return len(entries) == PAGE and bool(done)

    def relay(self) -> bool:
        more, deadline = False, monotonic() + 0.25
        for alias in filter(self._is_worth_reading, connections):
            try:
                while (left := self._deliver(alias)) and monotonic() < deadline:
                    pass
                more = more or left
            except StoreUnavailable as error:
                log.warning("Cannot relay: %s", error)
                connections[alias].close()
            if connections[alias].vendor == "sqlite" and not connections[alias].in_atomic_block:
                connections[alias].close()  # A worker's children must not inherit it.
        return more

    def _is_worth_reading(self, alias: str) -> bool:
        """Leaves out replicas, where an entry lingers after it is deleted, and databases without the table."""
        if connections[alias].settings_dict["ENGINE"].endswith("dummy") or not self._has_outbox(alias):
            return False
        if alias == self._alias or self._look_again.get(alias) == 0:
            return True
        if monotonic() >= self._look_again.get(alias, 0):
            try:
                self._outbox(alias).filter(pk=0)._raw_delete(alias)
                self._look_again[alias] = 0
                return True
            except DatabaseError:
                self._look_again[alias] = monotonic() + RECHECK
                connections[alias].close()
        return False

    @contextmanager
    def atomic(self) -> Iterator[Store]:
        with transaction.atomic(self._alias):
            yield self._joined_store if isinstance(self._engine.store, SqlStore) else self._engine.store

    def after_commit(self, action: Callable[[], None]) -> None:
        transaction.on_commit(action, self._alias, robust=True)

    def tidy(self) -> None:
        if not any(each.in_atomic_block for each in connections.all(initialized_only=True)):
            close_old_connections()
