"""Puts a run where it waits: in its lane, until a time, behind another run, or for its members."""

from ..model.rows import NEVER, SECOND, Phase
from ..model.runs import Run, Task
from ..model.specs import JobSpec
from . import limiter
from .transaction import Transaction


def due_time(tx: Transaction, spec: JobSpec) -> int:
    return spec.at or tx.now + round(spec.delay * SECOND)


def expiry_time(tx: Transaction, spec: JobSpec) -> int:
    return spec.expires_at if spec.expires_in is None else tx.now + round(spec.expires_in * SECOND)


def schedule(tx: Transaction, run: Run, due: int, phase: Phase = Phase.LATER) -> None:
    run.token = ""
    limiter.line_up(tx, run)
    if isinstance(run, Task):
        run.eta = due if due > tx.now else min(run.eta, tx.now)
    if run.after or due > tx.now:
        run.phase, run.due = Phase.NEXT if run.after else phase, due
    elif run.has_members:
        park(tx, run)
    else:
        if run.phase is not Phase.READY and not run.started:
            run.due_at = tx.now
        limiter.enter(tx, run)


def park(tx: Transaction, flow: Run) -> None:
    """Have a flow advanced now, and then whenever its members have ended."""
    flow.phase, flow.due, flow.token, flow.started = Phase.PARKED, NEVER + tx.now, "", flow.started or tx.now
    tx.notify(flow.id)


def hurry(tx: Transaction, flow: Run) -> None:
    """The flow has more to do than fits one commit."""
    if flow.phase is Phase.PARKED:
        flow.due = min(flow.due % NEVER, tx.now)
