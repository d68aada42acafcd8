"""The fallback for everything: wakes what waits, advances what is due, and delivers from the outbox.

It runs in every worker, and one of them takes each turn. A turn's cost depends on the number of lanes and of
records that are due, never on how many jobs wait or have finished.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from ..errors import StoreBusy, StoreUnavailable
from ..machine import upkeep
from ..machine.transaction import Transaction
from ..model.housekeeping import TURN, Alias, Limiter, SweepTurn
from ..model.records import load
from ..model.retry import jitter
from ..model.rows import SECOND, Index, Phase
from ..model.runs import Record
from .background import Background, log
from .engine import Engine
from .limits import tune_limiters

TICK = 0.5
OUTBOX_EVERY = 2.5
PAGE = 200


def may_reclaim(engine: Engine) -> bool:
    turn = engine.transact(lambda tx: tx.peek(TURN, SweepTurn)).value
    return not turn or turn.grace_until <= engine.clock.now()


def sweep(engine: Engine, wanted: Callable[[Phase], bool], seconds: float = TICK) -> tuple[int, list[str]]:
    """Advance records that are due, for about this long. Returns how many, and the lanes that have jobs."""
    began, now, advanced = monotonic(), engine.clock.now(), 0
    indexes = [(Index.parse(name), first) for name, first in engine.store.indexes().items()]
    lanes = [index.lane for index, _ in indexes if index.phase is Phase.READY]
    # Indexes take turns, a page each: lost leases first, then whatever has waited longest, and pruning last.
    indexes.sort(key=lambda pair: (bool(pair[0].keep), pair[0].phase is not Phase.RUNNING, pair[1]))
    due = [
        (index, (-1, ""))
        for index, first in indexes
        if wanted(index.phase) and upkeep.due_at(index.phase, first, index.keep) <= now
    ]
    for index, start in due:
        rows = engine.store.page(str(index), start, now - index.keep * SECOND, PAGE)
        advanced += _run_due(engine, [load(row) for row in rows], index, now)
        if monotonic() - began > seconds:
            break
        if len(rows) == PAGE:
            due.append((index, (rows[-1].due, rows[-1].id)))  # Past any that are locked, or cannot be advanced.
    return advanced, lanes


def _run_due(engine: Engine, records: list[Record], index: Index, now: int) -> int:
    def together(tx: Transaction) -> None:
        for record in records:
            upkeep.run_due(tx, record.id, now)

    def alone(record: Record) -> None:
        # The reminders carry a long flow on between turns.
        done = engine.transact(partial(upkeep.run_due, id=record.id, lapsed=now), wait=False, follow=False)
        for id in done.unfinished:
            engine.waker.remind(id, 0)

    if index.phase not in (Phase.PARKED, Phase.UPKEEP) or all(
        isinstance(record, Alias | Limiter) for record in records
    ):
        try:
            engine.transact(together, records, wait=False)
            return len(records)
        except Exception as error:
            log.info("Advancing jobs one by one after %r", error)
    advanced = 0
    for record in records:
        try:
            alone(record)
            advanced += 1
        except StoreBusy:
            continue
        except StoreUnavailable:
            raise
        except Exception:
            log.exception("Cannot advance %s", record)
    return advanced


class OutboxDelivery(Background):
    """Has a thread to itself, because a database that hangs must not stop the sweeping of a Redis store."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def work(self) -> float | None:
        return 0 if self._engine.transactions.deliver_outbox() else None


class Sweeper(Background):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._turn: list[Record] = []
        self._outbox, self._outbox_at = OutboxDelivery(engine), 0.0
        self._failing = self._tuned = False

    def stop(self) -> None:
        super().stop()
        self._outbox.stop()

    def work(self) -> float:
        since = 0.0
        try:
            began = self._sweep()
            since, self._failing = abs(self._engine.clock.now() - began) / SECOND, False
        except StoreUnavailable as error:
            if not self._failing:
                log.warning("The sweeper is waiting for the store: %s", error)
            self._failing = True
        # All count from the same moment, so each is as likely to get the next turn. No worker can keep it that has
        # lost its broker, or does not know a flow's tasks.
        return max(0.01, TICK * jitter(0.9, 1.1) - since)

    def _take_turn(self, tx: Transaction) -> tuple[SweepTurn, bool]:
        lease = round(self._engine.settings.lease * SECOND)
        turn = tx.get(TURN, SweepTurn) or tx.create_own(SweepTurn, TURN, Phase.FLAG)
        since = abs(tx.now - turn.due)  # A failover can set the store's clock back.
        if turn.version and since < 0.85 * TICK * SECOND:
            return turn, False
        if since > max(lease / 2, 2.5 * TICK * SECOND):
            # Nobody has swept for so long that the store may have been away. Holders get a lease to renew in.
            turn.grace_until = tx.now + lease
        turn.due = tx.now
        return turn, True

    def _sweep(self) -> int:
        """Returns when the latest turn began, whoever had it."""
        engine = self._engine
        if not self._tuned:
            tune_limiters(engine)
            self._tuned = True
        turn, mine = engine.transact(self._take_turn, self._turn).value
        self._turn = [turn]
        if not mine:
            return turn.due
        # A turn that has stalled knows nothing of the grace that a later one may have given.
        stale = turn.due + max(engine.settings.lease / 2, 2 * TICK) * SECOND
        _, lanes = sweep(
            engine, lambda phase: phase is not Phase.RUNNING or turn.grace_until <= engine.clock.now() < stale
        )
        for lane in lanes:
            engine.waker.poke(lane, after=0.001)
        if monotonic() >= self._outbox_at:
            self._outbox_at = monotonic() + OUTBOX_EVERY
            self._outbox.nudge()
        engine.store.repair(engine.clock.now(), engine.leases.until())
        return turn.due
