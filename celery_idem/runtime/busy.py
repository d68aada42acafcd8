"""Tells the store while a worker has no free slot, so that its queues are not reported as having no worker."""

from collections.abc import Callable, Collection
from contextlib import suppress

from ..errors import StoreUnavailable
from ..machine import actions
from ..machine.transaction import Transaction
from ..model.rows import Lane
from .background import Background
from .engine import Engine


class BusySignal(Background):
    """`blocked` returns the queues that the worker listens on if all its slots are taken, and otherwise none."""

    def __init__(self, engine: Engine, blocked: Callable[[], Collection[str]]) -> None:
        super().__init__()
        self._engine, self._blocked = engine, blocked

    def work(self) -> float:
        def decide(tx: Transaction) -> None:
            for queue in queues:
                actions.excuse(tx, Lane("celery_idem.busy", queue))

        if queues := self._blocked():
            with suppress(StoreUnavailable):  # The sweeper says so.
                self._engine.transact(decide, wait=False)
        return self._engine.settings.lease / 3
