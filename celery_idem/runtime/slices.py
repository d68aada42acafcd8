"""What a worker does with one message: it runs a lane's jobs for a slice of time, then gives its slot back."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

from celery.exceptions import NotRegistered

from ..errors import StoreUnavailable
from ..machine import attempts, upkeep
from ..machine.limiter import may_start, pause_id
from ..machine.transaction import Transaction
from ..model.rows import SECOND, Lane, Phase, index_name
from ..model.runs import Chain, Damaged, Record, Relay, Run, Task
from ..model.workflows import Workflow
from ..stores import Claim
from . import checkpoints, relay
from .calls import TaskConfig
from .engine import Done, Engine
from .execution import Execution
from .holder import Host
from .limits import limits_of
from .monitoring import Events, announce
from .recovery import recover
from .replay import Pass
from .seats import EMPTY, FOUND
from .waker import GAP, SLICE, place

LASTING, LONGEST = 1, 30  # Seconds: a slice that counts as long, and the most that one is extended to.
CATCH_UP = 5  # The longest that a worker with one slot gives to jobs, after plain tasks have had it.

_last_ended = monotonic()  # This process's latest slice.


def longest_slice(lane: str, *time_limits: float | None) -> float:
    """A time limit covers the whole message, so a slice takes a hundredth of it at most. 0 means one job."""
    longest = min([LONGEST, *(limit / 100 for limit in (*_time_limits(lane), *time_limits) if limit)])
    return longest if longest >= SLICE else 0


def run_claimed(
    engine: Engine,
    job: Run,
    tracer: Callable[[str], Any],
    *,
    limited: bool = True,
    worker: str = "",
    cached: Sequence[Record] = (),
    then: Callable[[Transaction], None] | None = None,
    events: Events | None = None,
    is_eager: bool = False,
    host: Host | None = None,
) -> Execution | None:
    """See a claimed record to the end of its lease. Returns its run, if its body was due to run."""
    if isinstance(job, Damaged):
        engine.patiently(lambda: engine.transact(lambda tx: _set_aside(tx, job), [job]))
        return None
    if isinstance(job, Relay):
        relay.send_on(engine, job, events, is_eager)
        return None
    assert isinstance(job, Task)
    if isinstance(job, Workflow):
        run: Execution = Pass(engine, job, worker, cached, then, host)
    else:
        run = Execution(engine, job, worker, cached, then)
    limits = limits_of(run) if limited and (run.config.limits or job.limits) else None
    if job.expires or not (limits is None or may_start(job, limits)):
        admitted = engine.patiently(lambda: engine.transact(lambda tx: attempts.admit(tx, job, limits), [job])).value
        if not admitted:
            if job.expires:
                announce(engine, job.id, events)
            return None
        run.job = admitted
    if events:
        events.started(run)
    run.trace(tracer(job.task), is_eager=is_eager)
    if events:
        events.ended(run)
    return run


def claim(tx: Transaction, lane: str, token: str) -> None:
    """Have the commit take the lane's first job."""
    index, pause = place(lane)
    until = tx.now + round(tx.world.settings.lease * SECOND)
    tx.claim = Claim(index, index_name(Phase.RUNNING, lane, 0, ""), token, until, pause, tx.now)


def _set_aside(tx: Transaction, claimed: Run) -> None:
    if isinstance(job := attempts.holding(tx, claimed), Damaged):
        upkeep.set_aside(tx, job)


class Slice:
    """`wake` is the message's header, with what the worker's parent added to it."""

    def __init__(self, engine: Engine, wake: Mapping[str, Any], worker: str) -> None:
        self._engine, self._wake, self._worker = engine, wake, worker
        self._lane, self._token = wake["lane"], wake["token"]
        self._limits = _time_limits(self._lane)
        self._shareable, self._seat = bool(wake["longest"]), wake["seat"]
        self._began = self._tidied = monotonic()
        # Slow jobs get a message each. If they turn out to be short, those messages must not all become slices.
        self._length = SLICE * (wake["pace"] < SLICE * SECOND)
        self._events = Events(engine.app, worker) if wake["events"] else None
        # What the latest commit did about the next job: took this step, or asked the lane.
        self._followed, self._asked = "", False
        self._emptied = False
        self._claimed = 0

    def run(self) -> None:
        engine, wake = self._engine, self._wake
        resends = engine.store.resends
        with engine.leases.hold(self._token):
            try:
                self._work()
            except StoreUnavailable:
                engine.seats.findings[self._seat] = EMPTY
                engine.store.resends += 1  # The jobs are in the store, and a sweeper will send another message.
            if engine.store.resends != resends:  # A reply may have been lost, and a claim with it.
                engine.patiently(lambda: recover(engine, self._token, None))
        global _last_ended
        _last_ended = monotonic()
        took = _last_ended - self._began
        if self._claimed and wake["number"]:
            pace = max(1, round((took / self._claimed if self._shareable else SLICE) * SECOND))
            if not pace / 2 < wake["pace"] < pace * 2 or (pace < SLICE * SECOND) != (wake["pace"] < SLICE * SECOND):
                engine.waker.poke(self._lane, pace=pace, after=GAP)
        if self._emptied and took < GAP and wake["number"]:
            engine.waker.poke(self._lane, seen=wake["number"], calm=True)

    def _is_over(self) -> bool:
        if checkpoints.worker.stopping:  # Or it would claim the job that it has just handed back.
            return True
        took = monotonic() - self._began
        return took >= self._wake["longest"] or (
            took >= self._length and not self._engine.seats.is_extended(self._seat)
        )

    def _work(self) -> None:
        # A pool may start a message that it had prefetched while its worker is shutting down.
        job, cached = (None, []) if checkpoints.worker.stopping else self._from_lane(self._engine.transact(self._claim))
        if self._wake["number"]:  # Unless the lane is emptied first, other workers are called in while this one works.
            self._engine.waker.poke(self._lane, seen=self._wake["number"], after=GAP)
        if self._wake["only_slot"] and self._wake["at"]:
            # One slot cannot be halved, so jobs get it for as long as plain tasks have just kept them waiting.
            waited = min(self._began - _last_ended, (self._engine.clock.now() - self._wake["at"]) / SECOND, CATCH_UP)
            self._length = max(self._length, waited if waited > SLICE else 0)
        while job:
            if monotonic() > self._tidied + SLICE:  # As between messages: a broken connection must not fail many jobs.
                self._engine.transactions.tidy()
                self._tidied = monotonic()
            self._followed, self._asked = "", False
            job, cached = self._after(self._run(job, cached))

    def _run(self, job: Run, cached: Sequence[Record]) -> Done[bool] | None:
        if isinstance(job, Relay):
            return relay.send_on(self._engine, job, self._events, False, cached, self._next)
        run = run_claimed(
            self._engine,
            job,
            self._tracer,
            worker=self._worker,
            cached=cached,
            then=self._next,
            events=self._events,
            host=self._host() if isinstance(job, Workflow) else None,
        )
        return run.done if run else None

    def _host(self) -> Host | None:
        """A workflow's pass may stay beyond the slice, for a hundredth of the message's time limit at most."""
        run = partial(run_claimed, self._engine, tracer=self._tracer, worker=self._worker, events=self._events)
        return Host(self._can_follow, run, self._wake["longest"]) if self._shareable else None

    def _from_lane(self, done: Done[Any]) -> tuple[Run | None, list[Record]]:
        self._claimed += bool(done.claimed)
        self._emptied = not done.claimed
        self._engine.seats.findings[self._seat] = FOUND if done.claimed else EMPTY
        return done.claimed, []

    def _after(self, done: Done[bool] | None) -> tuple[Run | None, list[Record]]:
        """The job to run next, and the records that its commit is likely to need."""
        if done and self._followed:
            [step] = [record for record in done.written if record.id == self._followed and isinstance(record, Run)]
            needed = (Task,) if isinstance(step, Relay) else (Chain, Workflow)
            return step, [record for record in done.written if isinstance(record, needed)]
        if done and self._asked:
            return self._from_lane(done)
        if self._is_over():
            return None, []
        return self._from_lane(self._engine.transact(self._claim))

    def _tracer(self, name: str) -> Any:
        return self._engine.configs[name].task.idem_tracer

    def _claim(self, tx: Transaction) -> None:
        claim(tx, self._lane, self._token)

    def _next(self, tx: Transaction) -> None:
        """Take the next job in the commit that records this one: a step that it made ready, or the lane's first."""
        self._followed, self._asked = "", False
        if self._is_over():
            return
        for job in tx.ready():
            if self._can_follow(job) and not tx.get(pause_id(job.task), Record, guess=True):
                self._followed = attempts.take(tx, job, self._token).id
                return
        # Should this process die in Celery's hooks for this job, the next would count as interrupted.
        if not ((config := self._config(self._lane)) and config.fail_on_crash):
            self._claim(tx)
            self._asked = True

    def _config(self, lane: str) -> TaskConfig | None:
        try:
            return self._engine.configs[Lane.parse(lane).task]
        except NotRegistered:
            return None

    def _can_follow(self, job: Run) -> bool:
        if job.phase is not Phase.READY or job.attempts:
            return False
        lane = Lane.parse(job.lane)
        if lane.queue not in self._wake["queues"] or "routing_key" in lane.options:
            return False
        return isinstance(job, Relay) or bool(
            (config := self._config(job.lane))
            and (job.interests or (isinstance(job, Workflow) and job.turn))
            and not (config.fail_on_crash or config.limits or config.task.rate_limit)
            and _time_limits(job.lane) == self._limits
        )


def _time_limits(lane: str) -> tuple[float | None, float | None]:
    options = Lane.parse(lane).options
    return options.get("time_limit"), options.get("soft_time_limit")
