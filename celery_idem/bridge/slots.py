"""Shares a worker's slots between lanes and plain tasks. It runs in the worker's parent, on Celery's timer.

One wake-up is enough for a whole worker: while the lane has jobs, copies of it take the free slots, and its slices
are extended for as long as nothing else waits. Against plain tasks, jobs keep half of the slots. Lanes share equally.
"""

from collections import defaultdict
from collections.abc import Callable, Collection
from math import inf
from threading import RLock
from time import monotonic
from typing import Any

from ..compat import consuming, workers
from ..runtime.engine import Engine
from ..runtime.seats import EMPTY, FOUND
from ..runtime.waker import SLICE
from .wakes import Orders, Wake

TICK = SLICE / 2
EXTENSION = 10 * TICK  # It outlasts a late tick, and soon ends the slices of a parent that has died.
DEEPEST = 200  # The most copies of one lane's wake-up that may wait for a slot.
# Seconds for which slots count as contested after a plain task has had to wait. A pool of greenlets takes one message
# at a time, so a single look can miss a backlog of plain tasks.
MEMORY = 0.25
HUSH = 0.25  # Seconds for which a wake-up that was not needed counts as on its way, so that none replaces it at once.


def _is_slice(message: Any) -> bool:
    """A wake-up under Celery's `rate_limit` cannot be copied or extended, so it counts as a plain task."""
    return isinstance(message, Wake) and not message.bucket


class Alarm:
    """One call at a time on a worker's timer, which may forget its entries when the broker's connection is lost."""

    def __init__(self, timer: Any, ring: Callable[[], None]) -> None:
        self._timer, self._ring = timer, ring
        self._entry: Any = None
        self._set_at = 0.0

    def set(self, seconds: float) -> None:
        if self._entry and monotonic() < self._set_at + seconds + 1:
            return
        if self._entry:
            self._entry.cancel()
        self._entry, self._set_at = self._timer.call_after(seconds, self._fire), monotonic()

    def _fire(self) -> None:
        self._entry = None
        self._ring()


class Backlog:
    """What this worker knows of a lane that it was woken for."""

    def __init__(self, wake: Wake) -> None:
        self.wake = wake  # The one to copy.
        self.copies = 0  # How many more slices are likely to find a job.
        self.unanswered = False  # A wake-up was dropped, so one more slice has to look.
        self.quota = 0  # The slots that it may keep.
        self.depth = 1.0  # Short slices queue behind plain tasks: how many it takes to keep one running.


class Slots:
    def __init__(self, engine: Engine, consumer: Any) -> None:
        self._engine, self._consumer = engine, consumer
        self._lanes: dict[str, Backlog] = {}
        self._plain_waited = -inf
        self._lock = RLock()  # A pool of threads ends messages in each of them.
        self._timer = Alarm(consumer.timer, self._tick)

    def absorbs(self, wake: Wake) -> bool:
        """Whether a wake-up can be dropped, as this worker has no free slot and keeps on with the lane anyway."""
        with self._lock:
            backlog = self._lanes.get(wake.lane)
            if not (backlog and backlog.quota and wake.lasts):
                return False
            if len(workers.reserved_messages()) < workers.concurrency(self._consumer):
                return False
            backlog.unanswered = True
        self._engine.waker.poke(wake.lane, seen=wake.wake["number"], after=HUSH, quiet=True)
        self._timer.set(TICK)
        return True

    def watch(self, wake: Wake) -> None:
        wake.after_end = self._ended
        with self._lock:
            self._lanes.setdefault(wake.lane, Backlog(wake)).wake = wake
        self._timer.set(TICK)

    def _ended(self, wake: Wake) -> None:
        with self._lock:
            self._learn(wake, ended=True)
            if (backlog := self._lanes.get(wake.lane)) and wake.accepted and not wake.lasts:
                # Under a time limit, say, a slice ends soon, and its copy queues behind the prefetched plain tasks.
                took = max(monotonic() - wake.accepted, wake.wake["longest"], 0.001)
                backlog.depth += (1 + (wake.accepted - wake.arrived) / took - backlog.depth) / 4

    def _learn(self, wake: Wake, ended: bool = False) -> None:
        """Each slice that finds a job earns two more, so the slots fill by doubling and few claims are in vain."""
        backlog, finding = self._lanes.get(wake.lane), self._engine.seats.findings[wake.seat]
        if backlog and finding == EMPTY:
            backlog.copies = 0
        elif backlog and finding == FOUND:
            backlog.copies += ended + (0 if wake.counted else 2 if wake.is_copy else 1)
            wake.counted = True

    def _tick(self) -> None:
        with self._lock:
            copies = self._share(workers.reserved_messages(), workers.concurrency(self._consumer))
            if self._lanes:
                self._timer.set(TICK)
        consuming.hand_to_pool(self._consumer, copies)  # A full pool of greenlets blocks here, while ticks go on.

    def _by_lane(self, messages: Collection[Any]) -> defaultdict[str, list[Wake]]:
        """The slices among these messages, by lane. Lanes that are idle, or whose orders have changed, are dropped."""
        wakes = defaultdict(list)
        for message in filter(_is_slice, messages):
            wakes[message.lane].append(message)
            self._lanes.setdefault(message.lane, Backlog(message))
            self._learn(message)
        for lane, backlog in list(self._lanes.items()):
            orders = backlog.wake.current_orders()
            if backlog.wake.orders != orders or not (lane in wakes or backlog.copies or backlog.unanswered):
                del self._lanes[lane]
        return wakes

    def _share(self, messages: Collection[Any], slots: int) -> list[Wake]:
        """Extend the slices that may go on, and return the copies to start."""
        wakes, free = self._by_lane(messages), slots - len(messages)
        plain = [message for message in messages if not _is_slice(message)]
        if free < 0 and not all(message.time_start for message in plain):
            self._plain_waited = monotonic()
        contested = monotonic() < self._plain_waited + MEMORY
        # A worker that takes no message while its slots are full cannot tell whether plain tasks are waiting.
        halved = contested or not workers.prefetches(self._consumer)
        kept = slots // 2 if halved else max(0, slots - len(plain))
        if free < 0 and len({message.delivery_info.get("priority") or 0 for message in messages}) > 1:
            kept = 0  # Messages of several priorities compete, so the broker decides which comes next.
        quota = max(kept // len(self._lanes), contested) if self._lanes else 0
        copies: list[Wake] = []
        # The latest lane first: where there are more lanes than slots to keep, they take turns.
        for lane, backlog in reversed(list(self._lanes.items())):
            backlog.quota = min(quota, kept)
            kept -= backlog.quota
            self._extend(wakes[lane], backlog.wake.orders, backlog.quota if halved or free < 0 else slots)
            wanted = min(round(backlog.quota * backlog.depth), slots + DEEPEST) if contested else backlog.quota
            # One free slot is left for the next plain task, which may be on its way from the broker.
            room = max(free - contested - len(copies), wanted - len(wakes[lane]))
            count = max(0, min(room, max(backlog.copies, backlog.unanswered)))
            copies += [backlog.wake.copy() for _ in range(count)]
            if count:
                backlog.copies, backlog.unanswered = min(max(0, backlog.copies - count), slots), False
            elif not wakes[lane]:  # The lane has no slot here, so it waits for its next wake-up from the broker.
                del self._lanes[lane]
        return copies

    def _extend(self, wakes: list[Wake], orders: Orders, quota: int) -> None:
        # A message from the broker that waits here may be keeping plain tasks out, so a slice makes way for it.
        quota -= sum(not (wake.accepted or wake.is_copy) for wake in wakes)
        running = sorted(
            (wake for wake in wakes if wake.accepted and wake.orders == orders), key=lambda wake: wake.accepted
        )
        for place, wake in enumerate(running):
            self._engine.seats.extend(wake.seat, EXTENSION if place < quota else 0)
