"""The fallback for everything: wakes what waits, tends what is due, and relays the outbox.

It runs in every worker, and one of them takes each turn. A turn's cost depends on the number of lanes and of
records that are due, never on how many jobs wait or have finished.
"""

from collections.abc import Callable
from functools import partial
from time import monotonic

from ..errors import StoreBusy, StoreUnavailable
from ..machine import upkeep
from ..machine.txn import Txn
from ..model.keys import digest
from ..model.record import SECOND, Kind, Phase, Record, Shelf
from ..model.retry import jitter
from .background import Background, log
from .engine import Engine
from .limits import tune_gates

TURN = digest("turn")
TICK = 0.5
OUTBOX_EVERY = 2.5
PAGE = 200


def may_reclaim(engine: Engine) -> bool:
    turn = engine.read(TURN)
    return not turn or turn.expires <= engine.clock.now()


def sweep(engine: Engine, wanted: Callable[[Phase], bool], seconds: float = TICK) -> tuple[int, list[str]]:
    """Tend records that are due, for about this long. Returns how many, and the lanes that have jobs."""
    began, now, tended = monotonic(), engine.clock.now(), 0
    shelves = [(Shelf.parse(name), first) for name, first in engine.store.shelves().items()]
    lanes = [shelf.lane for shelf, _ in shelves if shelf.phase is Phase.READY]
    # Shelves take turns, a page each: lost leases first, then whatever has waited longest, and pruning last.
    shelves.sort(key=lambda pair: (bool(pair[0].keep), pair[0].phase is not Phase.RUNNING, pair[1]))
    due = [
        (shelf, (-1, ""))
        for shelf, first in shelves
        if wanted(shelf.phase) and upkeep.due_at(shelf.phase, first, shelf.keep) <= now
    ]
    for shelf, start in due:
        rows = engine.store.page(str(shelf), start, now - shelf.keep * SECOND, PAGE)
        tended += _tend(engine, [Record.load(row) for row in rows], shelf, now)
        if monotonic() - began > seconds:
            break
        if len(rows) == PAGE:
            due.append((shelf, (rows[-1].due, rows[-1].id)))  # Past any that are locked, or cannot be tended.
    return tended, lanes


def _tend(engine: Engine, records: list[Record], shelf: Shelf, now: int) -> int:
    def together(tx: Txn) -> None:
        for record in records:
            upkeep.tend(tx, record.id, now)

    def alone(record: Record) -> None:
        # The reminders carry a long flow on between turns.
        done = engine.transact(partial(upkeep.tend, id=record.id, lapsed=now), wait=False, follow=False)
        for id in done.unfinished:
            engine.waker.remind(id, 0)

    if shelf.phase not in (Phase.PARKED, Phase.UPKEEP):
        try:
            engine.transact(together, records, wait=False)
            return len(records)
        except Exception as error:
            log.info("Tending jobs one by one after %r", error)
    tended = 0
    for record in records:
        try:
            alone(record)
            tended += 1
        except StoreBusy:
            continue
        except StoreUnavailable:
            raise
        except Exception:
            log.exception("Cannot tend %s", record)
    return tended


class Relay(Background):
    """Has a thread to itself, because a database that hangs must not stop the sweeping of a Redis store."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine

    def work(self) -> float | None:
        return 0 if self._engine.transactions.relay() else None


class Sweeper(Background):
    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._turn: list[Record] = []
        self._relay, self._outbox_at = Relay(engine), 0.0
        self._failing = self._tuned = False

    def stop(self) -> None:
        super().stop()
        self._relay.stop()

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

    def _take_turn(self, tx: Txn) -> tuple[Record, bool]:
        lease = round(self._engine.settings.lease * SECOND)
        turn = tx.get(TURN) or tx.system(TURN, Kind.TRASH, Phase.FLAG)
        since = abs(tx.now - turn.due)  # A failover can set the store's clock back.
        if turn.version and since < 0.85 * TICK * SECOND:
            return turn, False
        if since > max(lease / 2, 2.5 * TICK * SECOND) or turn.damaged:
            # Nobody has swept for so long that the store may have been away. Holders get a lease to renew in.
            turn.expires = tx.now + lease
        turn.due, turn.damaged, turn.error = tx.now, "", None
        tx.save(turn)
        return turn, True

    def _sweep(self) -> int:
        """Returns when the latest turn began, whoever had it."""
        engine = self._engine
        if not self._tuned:
            tune_gates(engine)
            self._tuned = True
        turn, mine = engine.transact(self._take_turn, self._turn).value
        self._turn = [turn]
        if not mine:
            return turn.due
        # A turn that has stalled knows nothing of the grace that a later one may have given.
        stale = turn.due + max(engine.settings.lease / 2, 2 * TICK) * SECOND
        _, lanes = sweep(engine, lambda phase: phase is not Phase.RUNNING or turn.expires <= engine.clock.now() < stale)
        for lane in lanes:
            engine.waker.poke(lane, after=0.001)
        if monotonic() >= self._outbox_at:
            self._outbox_at = monotonic() + OUTBOX_EVERY
            self._relay.nudge()
        return turn.due
