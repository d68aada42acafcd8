"""A wake-up in the worker's parent, which renews the leases that are taken for it and reports its child's death."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from celery.exceptions import TimeLimitExceeded, WorkerLostError

from ..compat import consuming, workers
from ..compat.publishing import HEADER
from ..model.keys import nonce
from ..model.rows import Lane
from ..runtime import forks
from ..runtime.engine import Engine
from ..runtime.leases import Lease, is_alive
from ..runtime.monitoring import Events, announce, are_enabled
from ..runtime.recovery import recover
from ..runtime.slices import LASTING, longest_slice

REPORTER = "celery_idem reporter"


class Orders(NamedTuple):
    """What remote control or a shutdown can change. A slice gets them at its start, so a change has to end it."""

    queues: list[str]
    bucket: Any  # For Celery's `rate_limit`.
    revoked_stamps: dict[str, Any]
    events: bool


class Wake(consuming.Message):
    lease: Lease | None = None
    accepted = 0.0  # When its slice began.
    counted = False  # Its first job has been taken as a sign that the lane has more.
    after_end: Callable[["Wake"], None] | None = None

    def prepare(self, consumer: Any) -> Any:
        """Check the header, and add what the slice needs to know of this worker. Returns a rate limit, if any."""
        sent, worker = {"at": 0, **self.request_dict[HEADER]}, consumer.controller
        lane = Lane.parse(sent["lane"])
        if lane.options.get("via", lane.task) != self.task.name:
            raise ValueError("it wakes another task")
        if not all(type(sent[key]) is int and 0 <= sent[key] < 2**52 for key in ("number", "pace", "at")):
            raise ValueError("its numbers are out of range")
        self.wake = {key: sent[key] for key in ("lane", "number", "pace", "at")}
        self.lane, self.seat = sent["lane"], Engine.of(self.app).seats.take()
        self.orders, self.arrived = self.current_orders(), time.monotonic()
        bucket = self.bucket = self.orders.bucket
        limits = (worker.time_limit, worker.soft_time_limit)
        longest = 0 if bucket or worker.max_tasks_per_child else longest_slice(self.lane, *limits)
        self.wake.update(
            token=nonce(),
            seat=self.seat,
            worker=self.hostname,
            # Celery looks at a child's memory only between messages.
            longest=min(longest, LASTING) if worker.max_memory_per_child else longest,
            slots=workers.slots(consumer.pool),
            revoked_stamps=self.orders.revoked_stamps,
            only_slot=workers.concurrency(consumer) == 1,
            queues=self.orders.queues,
            events=self.orders.events,
        )
        self.request_dict[HEADER] = self.wake
        return bucket

    def current_orders(self) -> Orders:
        consumer, task = self.consumer, Lane.parse(self.lane).task
        bucket = None if consumer.disable_rate_limits else consumer.task_buckets[task]
        events = self.task.send_events and are_enabled(consumer.event_dispatcher)
        return Orders(workers.queues(consumer), bucket, workers.revoked_stamps(), events)

    @property
    def is_copy(self) -> bool:
        return not self.wake["number"]

    @property
    def lasts(self) -> bool:
        """Whether its slice may run for a second or more, which makes the pause before the next one negligible."""
        return bool(self.wake["longest"] >= LASTING)

    def copy(self) -> "Wake":
        """Another slice of the same lane, which the broker knows nothing of."""
        wake: Wake = self.duplicate({HEADER: {**self.wake, "number": 0}})
        wake.prepare(self.consumer)
        wake.after_end = self.after_end
        return wake

    def on_accepted(self, pid: int, time_accepted: float) -> None:
        self.accepted = time_accepted
        if self.forked and not vars(self).get("ended"):
            self.lease = Engine.of(self.app).leases.hold(self.wake["token"], pid)
        super().on_accepted(pid, time_accepted)

    def on_end(self, cause: BaseException | str | None, dying: bool) -> None:
        self.acknowledge()
        if self.after_end:
            self.after_end(self)
        if cause is None:
            self._release()
            return
        if not isinstance(cause, TimeLimitExceeded | WorkerLostError):
            cause = WorkerLostError(f"It was stopped by {cause if isinstance(cause, str) else repr(cause)}.")
        threading.Thread(target=self._report, args=(cause, dying), name=REPORTER, daemon=True).start()

    def _release(self) -> None:
        if self.lease:
            self.lease.release()

    def _report(self, cause: BaseException, dying: bool) -> None:
        # Celery reports a time limit before it kills. A child that is not seen dead is left to its lease.
        deadline = time.monotonic() + 5
        while (alive := dying and is_alive(self.worker_pid)) and time.monotonic() < deadline:
            time.sleep(0.02)
        self._release()
        if not alive:
            self._recover(cause)

    @forks.held_off()  # The pool is about to replace the child.
    def _recover(self, cause: BaseException) -> None:
        engine, token = Engine.of(self.app), self.wake["token"]
        held = engine.patiently(lambda: engine.store.held(token))
        engine.patiently(lambda: recover(engine, token, cause))
        for row in held:
            announce(engine, row.id, Events(self.app, self.hostname) if self.wake["events"] else None)
