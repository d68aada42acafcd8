"""Sends the messages that wake workers: as few as keep every slot busy. Losing one only costs time."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil
from time import monotonic, sleep

from celery import Celery
from kombu.utils.functional import LRUCache
from msgspec import Struct

from ..compat.publishing import Publisher
from ..errors import StoreUnavailable
from ..machine.limiter import pause_id
from ..model.rows import SECOND, Index, Lane, Phase
from ..stores import Store, Wakeups
from .background import Background, log
from .clock import Clock
from .reminders import Reminders

SLICE = 0.05  # How long a woken worker goes on claiming jobs, unless its slice is extended.
GAP = 0.01  # How long a woken worker tries to empty its lane alone.
STREAM = 0.025  # A stream of sends is looked at this often, since a message costs as much as ten short jobs.
BURST = 4  # This many sends within STREAM seconds are a stream.
CAP = 8  # The most messages of one lane in the broker. Each can fill a worker, and more would delay plain tasks.
RELAY = 2  # How many messages a woken worker sends to call in others, each of which does the same.
COUNT = 1000  # Jobs are counted this far.


class Poke(Struct):
    """A request to see whether a lane needs messages. Those for one lane are merged until it is looked at."""

    at: float  # When to look.
    most: int = 0  # The most messages to send.
    seen: int = 0  # The highest number of a message that has reached a worker.
    pace: int = 0  # Microseconds that one of the lane's jobs takes.
    fresh: bool = False  # A job has just become ready.
    early: bool = False  # A job is about to be committed.
    calm: bool = False  # A worker has just emptied the lane, and whoever fills it will poke.


def wanted(lane: Wakeups, now: int, lease: float) -> int:
    """How many more messages a lane needs."""
    per_message = max(1, int(SLICE * SECOND // lane.pace)) if lane.pace else 1
    need = min(ceil(lane.ready / per_message), CAP)
    if need > lane.coming or not need:
        return max(need - lane.coming, 0)
    # Those on the way may be lost or stuck in a busy worker, so one more follows, less often the longer jobs wait.
    return int(abs(now - lane.touched) > min(max((now - lane.oldest) / 2, SECOND), lease * SECOND))


class Waker(Background):
    """Works in a thread, so that no sender waits for the broker."""

    def __init__(
        self, app: Celery, store: Store, clock: Clock, lease: float, advance: Callable[[Sequence[str]], None]
    ) -> None:
        self._store, self._clock, self._lease = store, clock, lease
        # A thread for each, so that a long flow or many limiters hold up neither a short retry nor a message.
        self._jobs, self._chores = Reminders(advance), Reminders(advance)
        self.publisher = Publisher(app)
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._pokes: dict[str, Poke] = {}
        self._paces = LRUCache(4096)
        self._sends: deque[float] = deque([0.0] * BURST, BURST)  # When the latest jobs became ready.
        self._last_round = self._quiet_until = 0.0
        self._busy = False
        self.publisher.reset()

    def stop(self) -> None:
        super().stop()
        self._jobs.stop()
        self._chores.stop()

    def poke(
        self, lane: str, seen: int = 0, pace: int = 0, after: float = 0, calm: bool = False, quiet: bool = False
    ) -> None:
        """Have a lane looked at, and pass on what a worker has learnt of it. A `quiet` poke only does the latter."""
        new = Poke(monotonic() + after, 0 if quiet else RELAY, seen, pace, calm=calm)
        with self._lock:
            if not (seen or pace or after):
                self._sends.append(new.at)
                new = Poke(max(new.at, self._quiet_until), CAP, fresh=True)
            if old := self._pokes.get(lane):
                new.at, new.most, new.seen = min(old.at, new.at), max(old.most, new.most), max(old.seen, seen)
                new.pace, new.fresh = pace or old.pace, new.fresh or old.fresh
            self._pokes[lane] = new
        if not old or new.at < old.at:
            self.nudge()

    def expect(self, lane: str) -> None:
        """Poke for a job that is not stored yet. In a stream of sends, workers are awake anyway."""
        is_quiet = not self._pokes and monotonic() - self._last_round > STREAM
        # A lane under Celery's `rate_limit` counts as slow. There a message that came too early would delay a job.
        if is_quiet and 0 < self._paces.get(lane, 0) < SLICE * SECOND:
            with self._lock:
                self._pokes.setdefault(lane, Poke(0, early=True))
            self.nudge()

    def hurry(self) -> None:
        """Send messages at once, not at a stream's pace, since someone in this process waits for a job."""
        if self._quiet_until:
            with self._lock:
                self._quiet_until = 0
                self._sends.extend([0.0] * BURST)
                for poke in self._pokes.values():
                    poke.at = 0
            self.nudge()

    def remind(self, id: str, after: float, phase: Phase = Phase.UPKEEP) -> None:
        (self._jobs if phase in (Phase.LATER, Phase.BACKOFF) else self._chores).add(id, after)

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
        try:
            if pokes:
                self._wake(pokes)
        except StoreUnavailable as error:
            log.warning("Leaving it to the sweeper to wake workers: %s", error)
        finally:
            self._busy = False
        with self._lock:
            return max(0, min(poke.at for poke in self._pokes.values()) - monotonic()) if self._pokes else None

    def _wake(self, pokes: dict[str, Poke]) -> None:
        """A message is sent only with a number from the store, so that all senders together keep to the cap."""
        now, self._last_round = self._clock.now(), monotonic()
        asks = {
            lane: Wakeups(*place(lane), seen=poke.seen, touched=now, pace=poke.pace) for lane, poke in pokes.items()
        }
        for lane, poke in pokes.items():
            if poke.fresh or poke.early:  # An idle lane's first message needs no second request.
                asks[lane].take = asks[lane].window = 1
        count = 0 if all(poke.early for poke in pokes.values()) else COUNT
        more = {}
        for lane, known in self._ask(asks, count).items():
            poke, self._paces[lane] = pokes[lane], known.pace
            if (take := min(wanted(known, now, self._lease), poke.most)) and poke.calm:
                self.poke(lane, after=STREAM)
            elif take:
                more[lane] = Wakeups(*place(lane), touched=now, take=take, window=known.coming + take)
        if more:
            self._ask(more, 0)

    def _ask(self, asks: dict[str, Wakeups], count: int) -> dict[str, Wakeups]:
        """Make these requests, and send the messages that they are granted."""
        replies = dict(zip(asks, self._store.wakeups(list(asks.values()), count), strict=True))
        for lane, known in replies.items():
            if known.take and not self._publish(lane, known):
                self.poke(
                    lane, seen=known.sent, after=GAP, quiet=True
                )  # Or the unsent ones would count as on their way.
        return replies

    def _publish(self, lane: str, known: Wakeups) -> bool:
        wake = {"lane": lane, "pace": known.pace, "at": known.touched}
        try:
            self.publisher.publish(
                *Lane.parse(lane), [{**wake, "number": known.sent - n} for n in range(known.take)][::-1]
            )
        except Exception as error:
            log.warning("Cannot wake a worker for %s; its jobs wait in the store: %r", lane, error)
            return False
        return True


@lru_cache(4096)
def place(lane: str) -> tuple[str, str]:
    """Where a lane's jobs wait, and the record that pauses it."""
    return str(Index(Phase.READY, lane)), pause_id(Lane.parse(lane).task)
