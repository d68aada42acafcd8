"""What a call changes in the waiting run that it is merged into: its time, its expiry, and with `ttl=0` its call."""

from msgspec.structs import replace

from ..model.rows import SECOND, Phase
from ..model.runs import Run, Task
from ..model.specs import JobSpec, Sender
from . import lifecycle, values
from .schedule import due_time, expiry_time, schedule
from .transaction import Transaction

_MAY_POSTPONE = (Sender.CALL, Sender.BULK)


def merge(tx: Transaction, run: Run, spec: JobSpec) -> None:
    if isinstance(run, Task) and spec.ttl == 0 and run.phase not in (Phase.RUNNING, Phase.PARKED):
        _take_call(tx, run, spec)
    if run.phase in (Phase.LATER, Phase.NEXT) and (due := _due(tx, run, spec)) != run.due:
        run.delay = spec.delay
        schedule(tx, run, due)
    if isinstance(run, Task) and run.expires and not 0 < (expires := expiry_time(tx, spec)) <= run.expires:
        run.expires = expires


def _due(tx: Transaction, run: Run, spec: JobSpec) -> int:
    due = due_time(tx, spec)
    if spec.max_delay and isinstance(run, Task):
        # Rounded up, so that a stream of calls writes the row a few times a second and not for each call.
        step = min(SECOND, round(spec.delay * SECOND) // 50) + 1
        return max(run.due, min(due - due % -step, run.deadline))
    moves = spec.ttl != 0 and spec.sender in _MAY_POSTPONE and not spec.repeats_since and run.due > tx.now
    # A call with the same countdown is a duplicate, such as a second click. It does not ask for a later time.
    return due if moves and (spec.at or spec.delay != run.delay) else min(due, run.due)


def _take_call(tx: Transaction, run: Task, spec: JobSpec) -> None:
    requeued = run.phase in (Phase.READY, Phase.HELD) and (run.lane, run.limits) != (spec.lane, spec.limits)
    if (run.lane, run.given, values.read(tx, run.args)) != (spec.lane, spec.given, spec.args) or requeued:
        lifecycle.assign(tx, run, spec)
    run.made_at = spec.made_at or run.made_at
    if requeued:
        schedule(tx, run, tx.now)


def take_direct_call(tx: Transaction, run: Run, spec: JobSpec) -> None:
    """A direct call with `ttl=0` is the last call too: for the waiting run, and for the next one behind that."""
    for each in (run, tx.get(run.next, Task)) if spec.ttl == 0 else ():
        if isinstance(each, Task) and not each.ended:
            routed = replace(spec, lane=each.lane, limits=each.limits, headers=each.headers)
            _take_call(tx, each, replace(routed, made_at=tx.now if each.made_at else 0))


def latest_call(tx: Transaction, run: Run | None, spec: JobSpec) -> JobSpec:
    """A call that was held up in the outbox still causes a run, but must not undo the effect of a later call."""
    if not (isinstance(run, Task) and spec.made_at and spec.made_at < run.made_at):
        return spec
    call = replace(spec, args=values.read(tx, run.args), names=run.names, given=run.given)
    return replace(call, lane=run.lane, limits=run.limits, made_at=run.made_at)
