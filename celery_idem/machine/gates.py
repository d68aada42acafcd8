"""Limits. A gate lets as many jobs into their lanes as could start, and keeps the rest in its line.

A gate's `places` are the jobs that it let through, and its `names` their lanes. The line is counted in a row of
its own, which exists while anyone is held. The gate's row changes with every start, so a large send that had to
write it would lose every race. A job that joins a line writes only the line.
"""

from collections.abc import Iterator

from ..model.keys import digest
from ..model.record import PENDING, SECOND, Gate, Kind, Lane, Phase, Record, Shelf
from ..stores import NEVER, Part, Store
from .txn import Txn

LAPSE = 5 * SECOND  # Where lanes share a gate, a place that no worker takes up is given to the next job.
STEP = 200
_SHELF = str(Shelf(Phase.UPKEEP, str(Lane(Kind.GATE.task))))


def pause_id(task: str) -> str:
    return digest("pause", task)


def every(store: Store) -> Iterator[Record]:
    start = (-1, "")
    while rows := store.page(_SHELF, start, NEVER, STEP):
        start = (rows[-1].due, rows[-1].id)
        yield from map(Record.load, rows)
        if len(rows) < STEP:
            return


def enter(tx: Txn, job: Record) -> None:
    """Put a job that is due into its lane, or into its gate's line."""
    job.phase, job.due = Phase.READY, tx.tick()
    if not job.gate:
        return
    job.ticket = 0
    gate = _find(tx, job.gate)
    if not (gate and job.lane in gate.names and _held(tx, gate)):
        gate = _open(tx, job.gate, job.lane)
    if _held(tx, gate) or _room(tx, gate) < 1:
        _hold(tx, gate, job)
    else:
        _give_place(tx, gate, job)


def admit(tx: Txn, job: Record, limit: Gate) -> bool:
    """Let a claimed job start, or send it back to its position in the line. This alone enforces the limit."""
    if job.gate and job.gate.id != limit.id:
        leave(tx, job)
    gate = _open(tx, limit, job.lane)
    tune(tx, limit)
    job.gate = limit
    tx.save(job)
    places = gate.places = {id: lapse for id, lapse in (gate.places or {}).items() if id != job.id}
    running = sum(not lapse for lapse in places.values())
    if 0 < limit.concurrency <= running or tx.now < gate.next_start - _lead(limit):
        _hold(tx, gate, job)
        return False
    if limit.concurrency:
        places[job.id] = 0
    if limit.interval:
        # A rate is kept by even spacing. The first start after a lull gives up its lead, as it is the slowest.
        lull = tx.now > gate.next_start + limit.interval
        gate.next_start = max(gate.next_start, tx.now + (_lead(limit) if lull else 0)) + _spacing(limit)
    return True


def leave(tx: Txn, job: Record) -> None:
    """Give up the job's place, or its position in the line."""
    if job.damaged:  # It cannot say where its place is.
        job.gate = next((gate.gate for gate in every(tx.world.store) if job.id in (gate.places or ())), None)
    gate = _find(tx, job.gate) if job.gate else None
    if gate and (job.phase is Phase.HELD or job.id in (gate.places or ())):
        if job.phase is Phase.HELD:
            _unhold(tx, gate, job.id)
        gate.places = {id: lapse for id, lapse in (gate.places or {}).items() if id != job.id}
        tx.save(gate)
        tx.stir(gate.id)
    elif job.gate and job.phase in (Phase.READY, Phase.HELD):
        tx.check(job.gate.id)  # The gate may have been read on an earlier try, before the job took its place.


def tune(tx: Txn, limit: Gate) -> None:
    """Give a gate the numbers of a worker's settings, which may be newer than those of whoever opened it."""
    gate = _find(tx, limit)
    if gate and gate.gate and gate.gate != limit:
        if gate.next_start:
            gate.next_start += _spacing(limit) - _spacing(gate.gate)
        gate.gate = limit
        tx.save(gate)
        tx.stir(gate.id)


def mend(tx: Txn, id: str) -> bool:
    """Make a damaged gate anew from the first job in its line, as none of those will come to it by itself."""
    line = tx.get(_line_id(id))
    jobs = (tx.get(part.name) for part in (tx.tagged(line, [PENDING], -1, STEP) if line else ()))
    return any(job and job.gate and job.gate.id == id and _find(tx, job.gate) for job in jobs)


def advance(tx: Txn, gate: Record) -> None:
    """Let jobs out of the line, and decide when to look again."""
    assert gate.gate
    tx.save(gate)
    if _held(tx, gate):
        _let_out(tx, gate)
    places = gate.places or {}
    lapses = [lapse for lapse in places.values() if lapse]
    if not _held(tx, gate):
        # Either way, the commit fails if someone has joined the line meanwhile.
        if line := tx.get(_line_id(gate.id)):
            tx.delete(line.id)
        else:
            tx.check(_line_id(gate.id))
        gate.due = NEVER if places else gate.next_start
        if gate.due <= tx.now:
            tx.delete(gate.id)
    elif lapses and _room(tx, gate) < 1:
        gate.due = min(lapses) if _is_shared(gate) else NEVER
    elif 0 < gate.gate.concurrency <= len(places):
        gate.due = NEVER
    else:
        gate.due = max(tx.now, gate.next_start - _lead(gate.gate))


def _let_out(tx: Txn, gate: Record) -> None:
    paused = _paused(tx, gate)
    if _is_shared(gate) and gate.places:

        def is_idle(id: str, lapse: int) -> bool:
            return lapse <= tx.now or bool(paused and (job := tx.get(id)) and job.lane in paused)

        gate.places = {id: lapse for id, lapse in gate.places.items() if not (lapse and is_idle(id, lapse))}
    if (room := min(_room(tx, gate), STEP)) < 1:
        return
    line = tx.tagged(gate, [PENDING], -1, room + (STEP // 10 if paused else 0))
    tx.load(part.name for part in line)
    for part in line:
        if _room(tx, gate) < 1:
            break
        _unhold(tx, gate, part.name)
        job = tx.get(part.name)
        tx.check(part.name)
        if job and job.phase is Phase.HELD:
            job.phase, job.due = Phase.READY, tx.tick()
            tx.save(job)
            _give_place(tx, gate, job)


def _line_id(gate: str) -> str:
    return digest("line", gate)


def _find(tx: Txn, limit: Gate) -> Record | None:
    tx.load((limit.id, _line_id(limit.id)))
    gate = tx.get(limit.id)
    if gate and gate.damaged:  # Only its places are lost: the line knows who is held.
        line = tx.get(_line_id(limit.id))
        gate = tx.system(limit.id, Kind.GATE, Phase.UPKEEP)
        gate.gate, gate.run = limit, line.run if line else gate.run
        tx.stir(gate.id)
    return gate


def _open(tx: Txn, limit: Gate, lane: str) -> Record:
    gate = _find(tx, limit) or tx.system(limit.id, Kind.GATE, Phase.UPKEEP)
    gate.gate = gate.gate or limit
    if lane not in gate.names:
        gate.names += (lane,)
    tx.save(gate)
    tx.stir(gate.id)
    return gate


def _held(tx: Txn, gate: Record) -> bool:
    line = tx.get(_line_id(gate.id))
    return line is not None and line.counts.open > 0


def _hold(tx: Txn, gate: Record, job: Record) -> None:
    if not (line := tx.get(_line_id(gate.id))):
        line = tx.system(_line_id(gate.id), Kind.TRASH, Phase.FLAG)
        line.run = gate.run
    if not job.ticket:
        job.ticket = line.cursor = max(line.cursor + 1, tx.now)
    job.phase, job.due, job.token = Phase.HELD, tx.now, ""
    tx.save(line)
    tx.put(Part(gate.run, job.id, PENDING, job.ticket, "1"), line.id)


def _unhold(tx: Txn, gate: Record, id: str) -> None:
    tx.put(Part(gate.run, id, "", 0, ""), _line_id(gate.id), PENDING)


def _is_shared(gate: Record) -> bool:
    """With one lane, nothing is gained by passing a place on: the next job would wait for the same workers."""
    return len(gate.names) > 1


def _paused(tx: Txn, gate: Record) -> set[str]:
    """The lanes whose jobs would only keep places from the others. They go through without one."""
    flags = {lane: pause_id(Lane.parse(lane).task) for lane in gate.names} if _is_shared(gate) else {}
    tx.load(flags.values())
    paused = {lane for lane, id in flags.items() if tx.get(id)}
    return paused if len(paused) < len(flags) else set()


def _give_place(tx: Txn, gate: Record, job: Record) -> None:
    assert gate.gate
    if (gate.gate.concurrency or gate.gate.interval) and job.lane not in _paused(tx, gate):
        gate.places = {**(gate.places or {}), job.id: tx.now + LAPSE}


def _lead(limit: Gate) -> int:
    """How early a job may start, so that the time it takes to wake a worker does not lower the rate."""
    return min(max(limit.interval // 2, SECOND // 20), SECOND // 2)


def _spacing(limit: Gate) -> int:
    """The interval, stretched so that the lead adds at most one start to any second."""
    return round(limit.interval * (1 + max(0, _lead(limit) - limit.interval // 2) / SECOND))


def _room(tx: Txn, gate: Record) -> int:
    limit, places = gate.gate, gate.places or {}
    assert limit
    room = limit.concurrency - len(places) if limit.concurrency else STEP
    if limit.interval:
        starts = (tx.now + _lead(limit) - max(gate.next_start, tx.now)) // _spacing(limit) + 1
        room = min(room, starts - sum(map(bool, places.values())))
    return room
