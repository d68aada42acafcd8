"""Limits. A gate lets as many jobs into their lanes as could start, and keeps the rest in its line."""

from ..keys import digest
from ..record import PENDING, SECOND, Gate, Kind, Phase, Record
from ..stores import NEVER, Part
from .txn import Txn

LAPSE = 5 * SECOND  # A place that no worker takes up is given to the next job: its queue may have no worker.
STEP = 200


def pause_id(task: str) -> str:
    return digest("pause", task)


def enter(tx: Txn, job: Record) -> None:
    """Put a job that is due into its lane, or into its gate's line."""
    job.phase, job.due = Phase.READY, tx.tick()
    if job.gate:
        job.ticket = 0
        gate = _open(tx, job.gate)
        if gate.counts.open or _room(tx, gate) < 1:
            _hold(tx, gate, job)
        else:
            _give_place(tx, gate, job)


def admit(tx: Txn, job: Record, limit: Gate) -> bool:
    """Let a claimed job start, or send it back to its place in the line. This alone enforces the limit."""
    if job.gate and job.gate.id != limit.id:
        leave(tx, job)
    gate = _open(tx, limit)
    job.gate = gate.gate = limit
    tx.save(job)
    places = gate.places = {id: lapse for id, lapse in (gate.places or {}).items() if id != job.id}
    running = sum(not lapse for lapse in places.values())
    if 0 < limit.concurrency <= running or tx.now < gate.next_start - _lead(limit):
        _hold(tx, gate, job)
        return False
    places[job.id] = 0
    # A rate is kept by even spacing. The first start after a lull gives up its lead, as it is the slowest.
    lull = limit.interval and tx.now > gate.next_start + limit.interval
    gate.next_start = max(gate.next_start, tx.now + (_lead(limit) if lull else 0)) + _spacing(limit)
    return True


def leave(tx: Txn, job: Record) -> None:
    """Give up the job's place, or its position in the line."""
    gate = tx.get(job.gate.id) if job.gate else None
    if gate and (job.phase is Phase.HELD or job.id in (gate.places or ())):
        if job.phase is Phase.HELD:
            tx.put(Part(gate.run, job.id, "", 0, ""), gate.id, PENDING)
        gate.places = {id: lapse for id, lapse in (gate.places or {}).items() if id != job.id}
        tx.save(gate)
        tx.stir(gate.id)


def advance(tx: Txn, gate: Record) -> None:
    """Let jobs out of the line, and decide when to look again."""
    assert gate.gate
    tx.save(gate)
    gate.places = {id: lapse for id, lapse in (gate.places or {}).items() if not 0 < lapse <= tx.now}
    if gate.counts.open and (room := _room(tx, gate)) > 0:
        line = tx.tagged(gate, [PENDING], -1, min(room, STEP))
        tx.load(part.name for part in line)
        for part in line:
            tx.put(Part(gate.run, part.name, "", 0, ""), gate.id, PENDING)
            if (job := tx.get(part.name)) and job.phase is Phase.HELD:
                job.phase, job.due = Phase.READY, tx.tick()
                tx.save(job)
                _give_place(tx, gate, job)

    lapses = [lapse for lapse in gate.places.values() if lapse]
    if not gate.counts.open and not gate.places and gate.next_start <= tx.now:
        tx.delete(gate.id)
    elif not gate.counts.open:
        gate.due = NEVER if gate.places else gate.next_start
    elif lapses and _room(tx, gate) < 1:
        gate.due = min(lapses)
    elif 0 < gate.gate.concurrency <= len(gate.places):
        gate.due = NEVER
    else:
        gate.due = max(tx.now, gate.next_start - _lead(gate.gate))


def _open(tx: Txn, limit: Gate) -> Record:
    gate = tx.get(limit.id) or tx.system(limit.id, Kind.GATE, Phase.UPKEEP)
    gate.gate = gate.gate or limit
    tx.save(gate)
    tx.stir(gate.id)
    return gate


def _hold(tx: Txn, gate: Record, job: Record) -> None:
    if not job.ticket:
        job.ticket = gate.cursor = max(gate.cursor + 1, tx.now)
    job.phase, job.due, job.token = Phase.HELD, tx.now, ""
    tx.put(Part(gate.run, job.id, PENDING, job.ticket, "1"), gate.id)


def _give_place(tx: Txn, gate: Record, job: Record) -> None:
    # A paused job would only keep the place from other tasks behind this gate.
    if not tx.get(pause_id(job.task)):
        gate.places = {**(gate.places or {}), job.id: tx.now + LAPSE}


def _lead(limit: Gate) -> int:
    """How early a job may start, so that the time it takes to wake a worker does not lower the rate."""
    return max(limit.interval // 2, SECOND // 40)


def _spacing(limit: Gate) -> int:
    """The interval, stretched so that the lead adds at most one start to any second."""
    return round(limit.interval * (1 + (_lead(limit) - limit.interval // 2) / SECOND))


def _room(tx: Txn, gate: Record) -> int:
    limit, places = gate.gate, gate.places or {}
    assert limit
    room = limit.concurrency - len(places) if limit.concurrency else STEP
    if limit.interval:
        starts = (tx.now + _lead(limit) - max(gate.next_start, tx.now)) // _spacing(limit) + 1
        room = min(room, starts - sum(map(bool, places.values())))
    return room
