"""Applies a starting worker's limits to the gates that exist, which might otherwise sleep by the old ones."""

from functools import partial

from celery.exceptions import NotRegistered

from ..engine import Engine
from ..machine import gates
from ..record import Gate, Kind, Lane, Phase, Record, Shelf
from ..stores import NEVER

PAGE = 500
GATES = str(Shelf(Phase.UPKEEP, str(Lane(Kind.GATE.task))))


def tune_gates(engine: Engine) -> None:
    start = (-1, "")
    while rows := engine.store.page(GATES, start, NEVER, PAGE):
        start = (rows[-1].due, rows[-1].id)
        for gate in map(Record.load, rows):
            if (limit := _by_settings(engine, gate)) and limit != gate.gate:
                engine.transact(partial(gates.tune, limit=limit))
        if len(rows) < PAGE:
            return


def _by_settings(engine: Engine, gate: Record) -> Gate | None:
    for lane in gate.names:
        try:
            limit = engine.plans[Lane.parse(lane).task].limit
        except NotRegistered:
            continue
        return limit.gate(gate.id) if limit else Gate(gate.id, 0, 0)
    return None
