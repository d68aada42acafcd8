"""Sends the messages that wake workers: as few as keep every slot busy. Losing one only costs time."""

import heapq
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil
from time import monotonic, sleep

from celery import Celery
from msgspec import Struct

from ..compat.publishing import Publisher
from ..errors import StoreUnavailable
from ..machine.limiter import pause_id
from ..model.rows import SECOND, Index, Lane, Phase
from ..stores import Store, Wakeups
from .background import Background, log
from .clock import Clock

SLICE = 0.05  # How long a woken worker goes on claiming jobs.
GAP = 0.01  # How long a woken worker tries to empty its lane alone.
STREAM = 0.025  # A stream of sends is looked at this often, since a message costs as much as ten short jobs.
BURST = 4  # This many sends in that time are a stream.
FEW = 8  # Messages on the way for short jobs. More would keep other tasks on the queue waiting.
MANY = 1000  # The same for jobs that each need a message.


class Poke(Struct):
    at: float
    seen: int = 0
    pace: int = 0
    early: bool = False  # A job is about to arrive.
    calm: bool = False  # A worker has just emptied the lane, and whoever fills it will poke.


def wanted(wakeups: Wakeups, now: int, lease: float) -> int:
    """How many more messages a lane needs."""
    per_message = max(1, int(SLICE * SECOND // wakeups.pace)) if wakeups.pace else 1
    need = min(ceil(wakeups.ready / per_message), MANY if wakeups.pace >= SLICE * SECOND else FEW)
    # Queues are first in, first out: what was sent before the latest message seen is not coming any more.
    coming = max(0, wakeups.sent - wakeups.seen)
    if need > coming or not need:
        # At most twice as many at a time: one slow run, such as a process's first, must not flood the queue.
        return min(max(need - coming, 0), max(coming, FEW))
    # Those on the way may be lost, or no worker may be listening. One more tells, and ever more rarely.
    return int(now - wakeups.touched > min(max((now - wakeups.oldest) / 2, SECOND), lease * SECOND))


class Waker(Background):
    """Works in a thread, so that no sender waits for the broker."""

    def __init__(
        self, app: Celery, store: Store, clock: Clock, lease: float, advance: Callable[[Sequence[str]], None]
    ) -> None:
        self._store, self._clock, self._lease, self._run_due = store, clock, lease, advance
        self.publisher = Publisher(app)
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._pokes: dict[str, Poke] = {}
        self._reminders: list[tuple[float, str]] = []
        self._sends: deque[float] = deque([0.0] * BURST, BURST)  # When the latest jobs became ready.
        self._last_round = self._quiet_until = 0.0
        self._busy = False
        self.publisher.reset()

    def poke(self, lane: str, seen: int = 0, pace: int = 0, after: float = 0, calm: bool = False) -> None:
        """Have a lane looked at, and pass on what a worker has learnt of it."""
        new = Poke(monotonic() + after, seen, pace, calm=calm)
        with self._lock:
            if not (seen or pace or after):
                self._sends.append(new.at)
                new.at = max(new.at, self._quiet_until)
            old = self._pokes.get(lane)
            if old:
                new = Poke(min(old.at, new.at), max(old.seen, seen), pace or old.pace, calm=calm)
            self._pokes[lane] = new
        if not old or new.at < old.at:
            self.nudge()

    def expect(self, lane: str) -> None:
        """Poke for a job that is not stored yet. In a stream of sends, workers are awake anyway."""
        if monotonic() - self._last_round > STREAM and not self._pokes:
            with self._lock:
                self._pokes.setdefault(lane, Poke(0, early=True))
            self.nudge()

    def hurry(self) -> None:
        """Someone in this process waits for a job, so its sends are no stream."""
        if self._quiet_until:
            with self._lock:
                self._quiet_until = 0
                self._sends.extend([0.0] * BURST)
                for poke in self._pokes.values():
                    poke.at = 0
            self.nudge()

    def remind(self, id: str, after: float) -> None:
        """Advance a record on time, which the sweeper would do up to a tick late."""
        with self._lock:
            if len(self._reminders) < MANY:
                heapq.heappush(self._reminders, (monotonic() + after + 0.0005, id))
        self.nudge()

    def flush(self) -> None:
        deadline = monotonic() + 1
        while (self._pokes or self._busy) and not self._stopped and monotonic() < deadline:
            sleep(0.002)

    def work(self) -> float | None:
        now = monotonic()
        with self._lock:
            self._busy = True
            pokes = {lane: self._pokes.pop(lane) for lane, poke in list(self._pokes.items()) if poke.at <= now}
            if pokes and self._sends[0] > now - STREAM:
                self._quiet_until = now + STREAM
            due = []
            while self._reminders and self._reminders[0][0] <= now:
                due.append(heapq.heappop(self._reminders)[1])
        try:
            if pokes:
                self._wake(pokes)
            self._run_due(list(dict.fromkeys(due)))
        except StoreUnavailable as error:
            log.warning("Leaving it to the sweeper to wake workers: %s", error)
        finally:
            self._busy = False
        with self._lock:
            times = [poke.at for poke in self._pokes.values()] + [at for at, _ in self._reminders[:1]]
        return max(0, min(times) - monotonic()) if times else None

    def _wake(self, pokes: dict[str, Poke]) -> None:
        now, self._last_round = self._clock.now(), monotonic()
        news = [
            Wakeups(*place(lane), seen=poke.seen, touched=now if poke.seen else 0, pace=poke.pace)
            for lane, poke in pokes.items()
        ]
        sent, cap = [], 0 if all(poke.early for poke in pokes.values()) else MANY
        for (lane, poke), wakeups in zip(pokes.items(), self._store.wakeups(news, cap), strict=True):
            if poke.early and 0 < wakeups.pace < SLICE * SECOND:  # Not for slow lanes, where a message may be rationed.
                wakeups.ready, wakeups.oldest = max(wakeups.ready, 1), wakeups.oldest or now
            count, first = wanted(wakeups, now, self._lease), max(wakeups.sent, wakeups.seen) + 1
            if count and poke.calm:
                self.poke(lane, after=STREAM)
            elif count and self._publish(lane, range(first, first + count), wakeups.pace):
                sent.append(Wakeups(wakeups.index, wakeups.unless, sent=first + count - 1, touched=now))
        if sent:
            self._store.wakeups(sent, 0)

    def _publish(self, lane: str, numbers: range, pace: int) -> bool:
        try:
            self.publisher.publish(*Lane.parse(lane), [{"lane": lane, "number": n, "pace": pace} for n in numbers])
        except Exception as error:
            log.warning("Cannot wake a worker for %s; its jobs wait in the store: %r", lane, error)
            return False
        return True


@lru_cache(4096)
def place(lane: str) -> tuple[str, str]:
    """Where a lane's jobs wait, and the record that pauses it."""
    return str(Index(Phase.READY, lane)), pause_id(Lane.parse(lane).task)
