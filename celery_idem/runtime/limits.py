"""A worker's own limits: for a job that it has claimed, and for limiters that would sleep by older ones."""

from itertools import islice

from celery.exceptions import NotRegistered

from ..machine import limiter
from ..machine.transaction import Transaction
from ..model.housekeeping import Limiter
from ..model.limiters import QUEUED
from ..model.rows import Lane
from ..model.runs import Task
from ..model.specs import LimitSpec
from .engine import Engine
from .execution import Execution


def limits_of(run: Execution) -> tuple[LimitSpec, ...]:
    """A job's limits by this process's settings, which may be newer than the sender's."""
    try:
        args, kwargs = run.engine.patiently(run.arguments) if any(each.per for each in run.config.limits) else ((), {})
        return run.config.limits_for(args, kwargs, run.job.scope)
    except Exception:
        return run.job.limits  # The sender's. If it is the arguments that are wrong, the run fails on them, visibly.


def tune_limiters(engine: Engine) -> None:
    def tune(tx: Transaction) -> None:
        for limit in page:
            limiter.tune(tx, limit)

    changed = (limit for each in limiter.every(engine.store) if (limit := _if_changed(engine, each)))
    while page := list(islice(changed, limiter.PAGE)):
        engine.transact(tune)


def _if_changed(engine: Engine, each: Limiter) -> LimitSpec | None:
    for lane in each.state.lanes:
        try:
            specs = [limit.spec(each.id) for limit in engine.configs[Lane.parse(lane).task].limits]
        except NotRegistered:
            continue
        if each.state.rules in [spec.rules for spec in specs] or not (specs or any(each.state.rules)):
            return None
        if len(specs) < 2:
            return specs[0] if specs else LimitSpec(id=each.id)
        for part in engine.store.tagged(each.id, QUEUED, -1, 1):  # Only a job can tell which of the list it is.
            if isinstance(job := engine.read(part.name), Task):
                limits = limits_of(Execution(engine, job))
                return next((spec for spec in limits if spec.id == each.id), LimitSpec(id=each.id))
    return None
