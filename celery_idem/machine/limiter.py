"""Limits. A limiter lets as many runs into their lanes as could start, and keeps the rest in its queue.

The queue is a row of its own, which exists while anyone is held. The limiter's row changes with every start, so a
large send that had to write or check it would lose every race. A run that joins a queue only peeks at the limiter.
"""

from collections.abc import Iterator

from ..model.housekeeping import Limiter, LimiterQueue
from ..model.keys import digest
from ..model.records import load
from ..model.rows import NEVER, PENDING, SECOND, Index, Lane, Phase
from ..model.runs import Damaged, Record, Run, Task
from ..model.specs import LimitSpec
from ..stores import Part, Store
from .transaction import Transaction

LAPSE = 5 * SECOND  # Where lanes share a limiter, a place that no worker takes up is given to the next run.
PAGE = 200
_INDEX = str(Index(Phase.UPKEEP, str(Lane("celery_idem.limiter"))))


def pause_id(task: str) -> str:
    return digest("pause", task)


def every(store: Store) -> Iterator[Limiter]:
    start = (-1, "")
    while rows := store.page(_INDEX, start, NEVER, PAGE):
        start = (rows[-1].due, rows[-1].id)
        yield from (limiter for limiter in map(load, rows) if isinstance(limiter, Limiter))
        if len(rows) < PAGE:
            return


def enter(tx: Transaction, run: Run) -> None:
    """Put a run that is due into its lane, or into its limiter's queue."""
    run.phase, run.due = Phase.READY, tx.tick()
    if not (isinstance(run, Task) and run.limit):
        return
    run.ticket = 0
    limiter = _find(tx, run.limit)
    if not (limiter and run.lane in limiter.lanes and _holds_any(tx, limiter)):
        limiter = _open(tx, run.limit, run.lane)
    if _holds_any(tx, limiter) or _room(tx, limiter) < 1:
        _hold(tx, limiter, run)
    else:
        _give_place(tx, limiter, run)


def admit(tx: Transaction, run: Task, limit: LimitSpec) -> bool:
    """Let a claimed run start, or send it back to its position in the queue. This alone enforces the limit."""
    if run.limit and run.limit.id != limit.id:
        leave(tx, run)
    limiter = _open(tx, limit, run.lane)
    tune(tx, limit)
    run.limit = limit
    tx.touch(run)
    places = limiter.places = {id: lapse for id, lapse in limiter.places.items() if id != run.id}
    running = sum(not lapse for lapse in places.values())
    if 0 < limit.concurrency <= running or tx.now < limiter.next_start - _lead(limit):
        _hold(tx, limiter, run)
        return False
    if limit.concurrency:
        places[run.id] = 0
    if limit.interval:
        # A rate is kept by even spacing. The first start after a lull gives up its lead, as it is the slowest.
        lull = tx.now > limiter.next_start + limit.interval
        limiter.next_start = max(limiter.next_start, tx.now + (_lead(limit) if lull else 0)) + _spacing(limit)
    return True


def leave(tx: Transaction, run: Run) -> None:
    """Give up the run's place, or its position in the queue."""
    if isinstance(run, Damaged):  # It cannot say where its place is.
        run.limit = next((each.limit for each in every(tx.world.store) if run.id in each.places), None)
    if not (isinstance(run, Task) and run.limit):
        return
    limiter = _find(tx, run.limit)
    if limiter and (run.phase is Phase.HELD or run.id in limiter.places):
        if run.phase is Phase.HELD:
            _unhold(tx, limiter, run.id)
        limiter.places = {id: lapse for id, lapse in limiter.places.items() if id != run.id}
        tx.notify(limiter.id)
    elif run.phase in (Phase.READY, Phase.HELD):
        tx.get(run.limit.id, Record)  # It may have been read on an earlier try, before the run took its place.


def tune(tx: Transaction, limit: LimitSpec) -> None:
    """Give a limiter the numbers of a worker's settings, which may be newer than those of whoever opened it."""
    limiter = _find(tx, limit)
    if limiter and limiter.limit != limit:
        if limiter.next_start:
            limiter.next_start += _spacing(limit) - _spacing(limiter.limit)
        limiter.limit = limit
        tx.notify(limiter.id)


def rebuild(tx: Transaction, id: str) -> bool:
    """Make a damaged limiter anew from the first run in its queue, as none of those will come to it by itself."""
    runs = (tx.peek(part.name, Task) for part in tx.tagged(_queue_id(id), [PENDING], -1, PAGE))
    return any(run and run.limit and run.limit.id == id and _find(tx, run.limit) for run in runs)


def advance(tx: Transaction, limiter: Limiter) -> None:
    """Let runs out of the queue, and decide when to look again."""
    tx.touch(limiter)
    if _holds_any(tx, limiter):
        _let_out(tx, limiter)
    lapses = [lapse for lapse in limiter.places.values() if lapse]
    if not _holds_any(tx, limiter):
        # Either way, the commit fails if someone has joined the queue meanwhile.
        if queue := tx.get(_queue_id(limiter.id), Record):
            tx.delete(queue)
        limiter.due = NEVER if limiter.places else limiter.next_start
        if limiter.due <= tx.now:
            tx.delete(limiter)
    elif lapses and _room(tx, limiter) < 1:
        limiter.due = min(lapses) if _is_shared(limiter) else NEVER
    elif 0 < limiter.limit.concurrency <= len(limiter.places):
        limiter.due = NEVER
    else:
        limiter.due = max(tx.now, limiter.next_start - _lead(limiter.limit))


def _let_out(tx: Transaction, limiter: Limiter) -> None:
    paused = _paused(tx, limiter)
    if _is_shared(limiter):

        def is_idle(id: str, lapse: int) -> bool:
            return lapse <= tx.now or bool(paused and (run := tx.peek(id, Run)) and run.lane in paused)

        limiter.places = {id: lapse for id, lapse in limiter.places.items() if not (lapse and is_idle(id, lapse))}
    if (room := min(_room(tx, limiter), PAGE)) < 1:
        return
    first = tx.tagged(_queue_id(limiter.id), [PENDING], -1, room + (PAGE // 10 if paused else 0))
    tx.load(part.name for part in first)
    for part in first:
        if _room(tx, limiter) < 1:
            break
        _unhold(tx, limiter, part.name)
        if (run := tx.get(part.name, Run)) and run.phase is Phase.HELD:
            run.phase, run.due = Phase.READY, tx.tick()
            _give_place(tx, limiter, run)


def _queue_id(limiter: str) -> str:
    return digest("queue", limiter)


def _find(tx: Transaction, limit: LimitSpec) -> Limiter | None:
    tx.load((limit.id, _queue_id(limit.id)))
    if tx.peek(limit.id, Damaged):  # Only its places are lost: the queue knows who is held.
        tx.create_own(Limiter, limit.id).limit = limit
        tx.notify(limit.id)
    return tx.peek(limit.id, Limiter)


def _open(tx: Transaction, limit: LimitSpec, lane: str) -> Limiter:
    if not (limiter := _find(tx, limit)):
        limiter = tx.create_own(Limiter, limit.id)
        limiter.limit = limit
    if lane not in limiter.lanes:
        limiter.lanes += (lane,)
    tx.notify(limiter.id)
    return limiter


def _holds_any(tx: Transaction, limiter: Limiter) -> bool:
    queue = tx.peek(_queue_id(limiter.id), Record)
    return queue is not None and queue.counts.open > 0


def _hold(tx: Transaction, limiter: Limiter, run: Task) -> None:
    id = _queue_id(limiter.id)
    queue = tx.peek(id, LimiterQueue) or tx.create_own(LimiterQueue, id, Phase.FLAG)
    if not run.ticket:
        run.ticket = queue.last_ticket = max(queue.last_ticket + 1, tx.now)
    run.phase, run.due, run.token = Phase.HELD, tx.now, ""
    tx.put_counted(Part(id, run.id, PENDING, run.ticket, "1"), "")


def _unhold(tx: Transaction, limiter: Limiter, id: str) -> None:
    tx.put_counted(Part(_queue_id(limiter.id), id, "", 0, ""), PENDING)


def _is_shared(limiter: Limiter) -> bool:
    """With one lane, nothing is gained by passing a place on: the next run would wait for the same workers."""
    return len(limiter.lanes) > 1


def _paused(tx: Transaction, limiter: Limiter) -> set[str]:
    """The lanes whose runs would only keep places from the others. They go through without one."""
    pauses = {lane: pause_id(Lane.parse(lane).task) for lane in limiter.lanes} if _is_shared(limiter) else {}
    tx.load(pauses.values())
    paused = {lane for lane, id in pauses.items() if tx.peek(id, Record)}
    return paused if len(paused) < len(pauses) else set()


def _give_place(tx: Transaction, limiter: Limiter, run: Run) -> None:
    if (limiter.limit.concurrency or limiter.limit.interval) and run.lane not in _paused(tx, limiter):
        limiter.places = {**limiter.places, run.id: tx.now + LAPSE}


def _lead(limit: LimitSpec) -> int:
    """How early a job may start, so that the time it takes to wake a worker does not lower the rate."""
    return min(max(limit.interval // 2, SECOND // 20), SECOND // 2)


def _spacing(limit: LimitSpec) -> int:
    """The interval, stretched so that the lead adds at most one start to any second."""
    return round(limit.interval * (1 + max(0, _lead(limit) - limit.interval // 2) / SECOND))


def _room(tx: Transaction, limiter: Limiter) -> int:
    limit, places = limiter.limit, limiter.places
    room = limit.concurrency - len(places) if limit.concurrency else PAGE
    if limit.interval:
        starts = (tx.now + _lead(limit) - max(limiter.next_start, tx.now)) // _spacing(limit) + 1
        room = min(room, starts - sum(map(bool, places.values())))
    return room
