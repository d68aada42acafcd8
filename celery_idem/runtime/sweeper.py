"""The fallback for everything: wakes what waits, advances what is due, prunes, and delivers from the outbox.

It runs in every worker, and one of them takes each turn. The sweeper's own thread sees only to countdowns, retries,
leases and wake-ups. Each other kind of work has a thread of its own, so that none can hold up another. A turn's cost
depends on the lanes that have unfinished jobs and on the records that are due, never on how many wait or have finished.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from time import monotonic

from ..errors import StoreBusy, StoreUnavailable
from ..machine import upkeep
from ..machine.transaction import Transaction
from ..model.housekeeping import TURN, Alias, Limiter, SweepTurn
from ..model.records import load
from ..model.retry import jitter
from ..model.rows import ENDED, SECOND, Index, Phase
from ..model.runs import Record
from ..stores import Wakeups, spans_of
from .background import Background, log
from .engine import Engine
from .limits import tune_limiters

TICK = 0.5  # Seconds between two turns.
OUTBOX_EVERY = 2.5  # Seconds.
PAGE = 200
LISTED = 10  # Indexes of ended jobs that are looked at in one go, for each way of ending.
PRUNE_EVERY = 2  # Seconds.


def may_reclaim(engine: Engine) -> bool:
    """Whether lapsed leases may be taken back. After an outage, their holders first get time to renew them."""
    turn = engine.transact(lambda tx: tx.peek(TURN, SweepTurn)).value
    return not turn or turn.grace_until <= engine.clock.now()


def sweep(engine: Engine, wanted: Callable[[Phase], bool], seconds: float = TICK) -> tuple[int, list[str]]:
    """Advance records that are due, for about this long. Returns how many, and the lanes that have jobs."""
    firsts = engine.store.indexes()
    return advance(engine, firsts, wanted, seconds), _lanes(firsts)


def _lanes(firsts: Mapping[str, int]) -> list[str]:
    return [index.lane for index in map(Index.parse, firsts) if index.phase is Phase.READY]


def _is_due(name: str, first: int, now: int) -> bool:
    index = Index.parse(name)
    return upkeep.due_at(index.phase, first, index.keep) <= now


def advance(engine: Engine, firsts: Mapping[str, int], wanted: Callable[[Phase], bool], seconds: float = TICK) -> int:
    """Advance what is due in these indexes, which are given with their lowest `due`. Returns how many records."""
    deadline, now, advanced = monotonic() + seconds, engine.clock.now(), 0
    due = [(Index.parse(name), (first - 1, "~")) for name, first in firsts.items() if _is_due(name, first, now)]
    due = [(index, start) for index, start in due if wanted(index.phase)]
    # Indexes take turns, a page each: lost leases first, then whatever has waited longest, and pruning last.
    due.sort(key=lambda pair: (bool(pair[0].keep), pair[0].phase is not Phase.RUNNING, pair[1]))
    for index, start in due:
        rows = engine.store.page(str(index), start, now - index.keep * SECOND, PAGE)
        advanced += _run_due(engine, [load(row) for row in rows], index, now, deadline)
        if monotonic() > deadline:
            break
        if len(rows) == PAGE:
            due.append((index, (rows[-1].due, rows[-1].id)))  # Past any that are locked, or cannot be advanced.
    return advanced


def _run_due(engine: Engine, records: list[Record], index: Index, now: int, deadline: float) -> int:
    def together(tx: Transaction) -> None:
        for record in records:
            upkeep.run_due(tx, record.id, now)

    def alone(record: Record) -> None:
        # A long flow goes on in the reminders' thread, so that it does not use up this turn.
        done = engine.transact(partial(upkeep.run_due, id=record.id, lapsed=now), [record], wait=False, follow=False)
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
        if advanced and monotonic() > deadline:  # The next turn is about to begin with the same records.
            break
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


class Chore(Background):
    """A thread for one kind of housekeeping. Work that comes while it is busy replaces any that still waits."""

    def reset(self) -> None:
        super().reset()
        self._next: Callable[[], object] | None = None

    def do(self, work: Callable[[], object]) -> None:
        self._next = work
        self.nudge()

    def work(self) -> None:
        work, self._next = self._next, None
        try:
            if work:
                work()
        except StoreUnavailable as error:
            log.info("Leaving housekeeping to a later turn: %s", error)


class Pruner:
    """Goes round the indexes of ended jobs a few at a time, since each routing that was ever used has its own."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._cursors = dict.fromkeys(ENDED, "")
        self._rests_until = 0.0

    def step(self) -> None:
        began, store = monotonic(), self._engine.store
        while self._rests_until <= monotonic() < began + TICK:
            asked, phases = monotonic(), list(self._cursors)
            spans = zip(self._cursors.values(), spans_of(phases), strict=True)
            firsts = store.indexes([(max(cursor, after), before) for cursor, (after, before) in spans], LISTED)
            took = monotonic() - asked
            if advance(self._engine, firsts, ENDED.__contains__, began + TICK - monotonic()):
                continue
            for phase in phases:
                names = [name for name in firsts if Index.parse(name).phase is phase]
                self._cursors[phase] = max(names) if len(names) == LISTED else ""
            # Under an old snapshot, PostgreSQL's list steps over every row that was pruned since.
            self._rests_until = monotonic() + min(max(PRUNE_EVERY, 200 * took), 30 * PRUNE_EVERY)
            return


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
        self._engine, self._pruner = engine, Pruner(engine)
        self._chores, self._pruning = {Phase.PARKED: Chore(), Phase.UPKEEP: Chore()}, Chore()
        self._tuning = Chore()
        self._outbox, self._outbox_at = OutboxDelivery(engine), 0.0
        self._failing = self._tuned = False

    def stop(self) -> None:
        super().stop()
        for thread in (self._outbox, self._pruning, self._tuning, *self._chores.values()):
            thread.stop()

    def work(self) -> float:
        since = 0.0
        try:
            began = self._sweep()
            since, self._failing = abs(self._engine.clock.now() - began) / SECOND, False
        except StoreUnavailable as error:
            if not self._failing:
                log.warning("The sweeper is waiting for the store: %s", error)
            self._failing = True
        # Every worker waits from the start of the latest turn, so each is as likely to get the next. Otherwise one
        # that has lost its broker, or does not know a flow's tasks, could take them all.
        return max(0.01, TICK * jitter(0.9, 1.1) - since)

    def _take_turn(self) -> tuple[int, bool]:
        """When the latest turn began, and whether it is this worker's.

        Turns use the store's counter of wake-ups, which gives the next number to only one of those who ask.
        """
        engine = self._engine
        (latest,) = engine.store.wakeups([Wakeups(TURN, "")], 0)
        now = engine.clock.now()
        since = abs(now - latest.touched)  # A failover can set the store's clock back.
        if since < 0.85 * TICK * SECOND:
            return latest.touched, False
        if latest.touched and since > max(engine.settings.lease / 2, 2.5 * TICK) * SECOND:
            engine.ask_for_grace()  # Nobody has swept for so long that the store may have been away.
        (turn,) = engine.store.wakeups([Wakeups(TURN, "", touched=now, take=1, window=latest.coming + 1)], 0)
        return turn.touched, bool(turn.take)

    def _tune(self) -> None:
        if not self._tuned:
            tune_limiters(self._engine)
            self._tuned = True

    def _sweep(self) -> int:
        """Returns when the latest turn began, whoever had it."""
        engine = self._engine
        if not self._tuned:
            engine.verify()
            self._tuning.do(self._tune)
        began, mine = self._take_turn()
        if not mine:
            return began
        firsts = engine.store.active(engine.clock.now())
        for lane in _lanes(firsts):
            engine.waker.poke(lane, after=0.001)
        for phase, chore in self._chores.items():
            if any(Index.parse(name).phase is phase and first <= began for name, first in firsts.items()):
                chore.do(partial(advance, engine, firsts, {phase}.__contains__))
        self._pruning.do(self._pruner.step)
        if monotonic() >= self._outbox_at:
            self._outbox_at = monotonic() + OUTBOX_EVERY
            self._outbox.nudge()
        # A turn that has stalled cannot tell whether the store was away meanwhile, so it takes no lease back.
        stale = began + max(engine.settings.lease / 2, 2 * TICK) * SECOND
        reclaims = cache(partial(may_reclaim, engine))

        def is_urgent(phase: Phase) -> bool:
            return reclaims() and engine.clock.now() < stale if phase is Phase.RUNNING else phase not in self._chores

        advance(engine, firsts, is_urgent)
        engine.store.repair(engine.clock.now(), engine.leases.until())
        return began
