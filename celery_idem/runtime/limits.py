"""Applies a starting worker's limits to the limiters that exist, which might otherwise sleep by the old ones."""

from functools import partial

from celery.exceptions import NotRegistered

from ..machine import limiter
from ..model.housekeeping import Limiter
from ..model.rows import Lane
from ..model.specs import LimitSpec
from .engine import Engine


def tune_limiters(engine: Engine) -> None:
    for each in limiter.every(engine.store):
        if (limit := _by_settings(engine, each)) and limit != each.limit:
            engine.transact(partial(limiter.tune, limit=limit))


def _by_settings(engine: Engine, each: Limiter) -> LimitSpec | None:
    for lane in each.lanes:
        try:
            limit = engine.configs[Lane.parse(lane).task].limit
        except NotRegistered:
            continue
        return limit.spec(each.id) if limit else LimitSpec(id=each.id)
    return None
