"""Applies a starting worker's limits to the gates that exist, which might otherwise sleep by the old ones."""

from functools import partial

from celery.exceptions import NotRegistered

from ..machine import gates
from ..model.record import Gate, Lane, Record
from .engine import Engine


def tune_gates(engine: Engine) -> None:
    for gate in gates.every(engine.store):
        if (limit := _by_settings(engine, gate)) and limit != gate.gate:
            engine.transact(partial(gates.tune, limit=limit))


def _by_settings(engine: Engine, gate: Record) -> Gate | None:
    for lane in gate.names:
        try:
            limit = engine.plans[Lane.parse(lane).task].limit
        except NotRegistered:
            continue
        return limit.gate(gate.id) if limit else Gate(gate.id, 0, 0)
    return None
