"""Limits. A job waits in its limiter's queue, and the store moves it into its lane in the commit that frees a place.

Nothing here reads a limiter in order to change it, so no two jobs ever conflict over one. A job in its lane has a
place under each limit in its `places`, and needs no further request to start unless it lacks one, or has a rate.

A job with several limits queues under the first, and asks for the others when it is claimed. It keeps the earlier
places while it waits for a later one. All jobs ask in one order, so they cannot wait for each other in a circle.
"""

from collections.abc import Iterator, Sequence

from ..model.housekeeping import Limiter
from ..model.keys import digest
from ..model.limiters import LIMITERS, PLACED, QUEUED
from ..model.records import load
from ..model.rows import NEVER, SECOND, Index, Lane, Phase
from ..model.runs import Damaged, Record, Run, Task
from ..model.specs import LimitSpec
from ..stores import LimiterChange, Store
from .transaction import Transaction

LAPSE = 5 * SECOND  # Where lanes share a limiter, a place that no worker takes up is given to the next job.
PAGE = 200


def pause_id(task: str) -> str:
    return digest("pause", task)


def every(store: Store, until: int = NEVER) -> Iterator[Limiter]:
    start = (-1, "")
    while rows := store.page(LIMITERS, start, until, PAGE):
        start = (rows[-1].due, rows[-1].id)
        yield from (limiter for limiter in map(load, rows) if isinstance(limiter, Limiter))
        if len(rows) < PAGE:
            return


def is_ordered(run: Run) -> bool:
    """It has a position in an ordered line, which it keeps until it succeeds or is given up."""
    return isinstance(run, Task) and bool(run.places) and run.places[0].ordered


def _change(tx: Transaction, limit: LimitSpec) -> LimiterChange:
    if limit.id not in tx.limiters:
        tx.limiters[limit.id] = LimiterChange(limit.id, tx.now, limit.rules, look_at=tx.now + LAPSE)
    return tx.limiters[limit.id]


def wait(tx: Transaction, run: Run, limit: LimitSpec, position: int = 0) -> None:
    """Queue a job, at the position that it has, or else at the end."""
    change = _change(tx, limit)
    change.waits.append((run.id, position))
    if run.lane not in change.lanes:
        change.lanes.append(run.lane)


def _release(tx: Transaction, id: str, limit: LimitSpec) -> None:
    change = _change(tx, limit)
    change.waits = [wait for wait in change.waits if wait[0] != id]
    change.leaves.append(id)


def _keep_only(tx: Transaction, run: Task, limits: Sequence[LimitSpec]) -> None:
    for place in run.places:
        if all(place.id != limit.id for limit in limits):
            _release(tx, run.id, place)
    run.places = tuple(limits)


def line_up(tx: Transaction, run: Run) -> None:
    """The run is to wait. Under an ordered limit it takes its position now, however far off its time is."""
    if isinstance(run, Task) and (run.limits or run.places):
        was_in = [place.id for place in run.places]
        _keep_only(tx, run, [limit for limit in run.limits if limit.ordered and not run.has_members])
        if run.places and run.places[0].id not in was_in:
            wait(tx, run, run.places[0])


def enter(tx: Transaction, run: Run) -> None:
    """Put a run that is due into its lane, or into its first limiter's queue."""
    if isinstance(run, Task) and run.limits:
        _hold(tx, run, run.limits[:1])
    else:
        run.phase, run.due = Phase.READY, tx.tick()


def _hold(tx: Transaction, run: Task, places: Sequence[LimitSpec], position: int = 0) -> None:
    _keep_only(tx, run, places)
    wait(tx, run, places[-1], position)
    run.phase, run.due, run.token = Phase.HELD, tx.tick(), ""


def may_start(run: Task, limits: Sequence[LimitSpec]) -> bool:
    """Whether a claimed run already has all that `admit` would ask for."""
    return run.places == limits and not any(limit.interval for limit in limits)


def admit(tx: Transaction, run: Task, limits: tuple[LimitSpec, ...]) -> bool:
    """Start a claimed run under a worker's limits, or queue it under the first that has refused."""
    had, run.limits = [place.id for place in run.places], limits
    tx.touch(run)  # So that a commit which is sent twice takes once.
    refusing = next((at for at, limit in enumerate(limits) if limit.id in tx.refusals), None)
    if refusing is None:
        _keep_only(tx, run, limits)
    else:
        # One whose sender knew no limit, or whose place has lapsed, has waited since it was sent.
        is_late = not refusing and limits[0].id not in had
        _hold(tx, run, limits[: refusing + 1], run.sent_at if is_late else 0)
    for limit in limits[:refusing]:
        change = _change(tx, limit)
        change.lanes = [run.lane]
        if refusing is None or limit.id not in had:
            change.take = run.id
    for limit in run.places:
        tune(tx, limit)
    if refusing is None:  # Under a rate alone, a place is only for the way from the queue to a worker.
        _keep_only(tx, run, [limit for limit in limits if limit.concurrency])
    return refusing is None


def leave(tx: Transaction, run: Run) -> None:
    """Give up the run's places and positions. A failed run holds its ordered line for as long as it can be retried."""
    holds_line = run.phase is Phase.FAILED and not run.superseded
    if isinstance(run, Damaged):  # It cannot say where it has them.
        for limiter in every(tx.world.store):
            if not (holds_line and limiter.state.rules.ordered) and tx.part(limiter.id, run.id):
                _release(tx, run.id, _spec_of(limiter))
    elif isinstance(run, Task) and run.places and not (holds_line and is_ordered(run)):
        _keep_only(tx, run, ())


def tune(tx: Transaction, limit: LimitSpec) -> None:
    """Give a limiter the numbers of a worker's settings, which may be newer than those of whoever opened it."""
    change = _change(tx, limit)
    change.rules, change.tunes = limit.rules, True


def _spec_of(limiter: Limiter) -> LimitSpec:
    capacity, interval, lead, ordered = limiter.state.rules
    return LimitSpec(id=limiter.id, concurrency=capacity, interval=interval, lead=lead, ordered=bool(ordered))


def first_jobs(tx: Transaction, limiter: str, tag: str) -> list[Task]:
    """A page of the jobs that are queued at this limiter, or of those that have a place."""
    ids = [part.name for part in tx.tagged(limiter, [tag], -1, PAGE)]
    tx.load(ids)
    return [run for id in ids if (run := tx.peek(id, Task)) and any(place.id == limiter for place in run.places)]


def advance(tx: Transaction, limiter: Limiter) -> None:
    """Have the store give the places that time has freed, or forget an idle limiter. As a rule it reads nothing."""
    limit = _spec_of(limiter)
    if limiter.damaged:  # Its jobs know its numbers.
        places = (place for tag in (QUEUED, PLACED) for run in first_jobs(tx, limiter.id, tag) for place in run.places)
        limit = next((place for place in places if place.id == limiter.id), limit)
    _change(tx, limit).looked = True
    if limiter.counts.open and len(limiter.state.lanes) > 1 and not limit.ordered:
        _pass_on_idle_places(tx, limiter, limit)


def _pass_on_idle_places(tx: Transaction, limiter: Limiter, limit: LimitSpec) -> None:
    """Jobs that nobody claims would keep places from the other lanes. They ask again once they are claimed."""
    lanes = limiter.state.lanes
    tx.load(pause_id(Lane.parse(lane).task) for lane in lanes)
    paused = {lane for lane in lanes if tx.peek(pause_id(Lane.parse(lane).task), Record)}
    idle = paused | {
        lane
        for lane in lanes
        if tx.firsts.get(str(Index(Phase.READY, lane)), NEVER) <= tx.now - LAPSE
        and str(Index(Phase.RUNNING, lane)) not in tx.firsts
    }
    if not idle or len(idle) == len(lanes):
        return
    change = _change(tx, limit)
    change.look_at = tx.now + LAPSE // 10
    for run in [run for tag in (PLACED, QUEUED) for run in first_jobs(tx, limiter.id, tag) if run.lane in idle]:
        if run.phase in (Phase.READY, Phase.HELD):
            _keep_only(tx, run, ())
            run.phase, change.look_at = Phase.READY, tx.now


def look_after_pause(tx: Transaction, task: str) -> None:
    """Spare the tasks that share a limit with this one the wait for their limiter's next look."""
    for limiter in every(tx.world.store, tx.now + LAPSE):
        if not tx.full and any(Lane.parse(lane).task == task for lane in limiter.state.lanes):
            _change(tx, _spec_of(limiter)).look_at = tx.now
