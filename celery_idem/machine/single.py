"""Runs that wait for one job: a task that has replaced itself, and the relay for one of Celery's own messages."""

from ..model.interests import Member, load_member
from ..model.rows import PENDING, SUCCESS
from ..model.runs import Mode, Relay, Replaced, Task
from ..model.specs import load_spec
from . import lifecycle, limiter, members, values
from .transaction import Transaction

SLOT = "0"


def advance_replaced(tx: Transaction, task: Replaced) -> None:
    if task.step:
        step = _await_step(tx, task)
        if task.counts.open:
            return
        if step and step.state == SUCCESS and not task.revoked:
            lifecycle.succeed(tx, task, values.store(tx, task, "result", step.result), step.identity)
        else:
            error = members.error_of(step) if step and not task.revoked else lifecycle.revocation(task)
            members.give_up(tx, task, error)
    elif task.revoked:
        members.give_up(tx, task, lifecycle.revocation(task))
    elif members.take_request(task):  # Plain Celery tasks cannot be resumed, so the body sends them again.
        lifecycle.revive(tx, lifecycle.become(tx, task, Task))


def advance_relay(tx: Transaction, relay: Relay) -> None:
    if _await_step(tx, relay):
        relay.mode = Mode.RUN
        limiter.enter(tx, relay)  # Sending messages cannot be atomic, so a worker does it under a lease.
    elif not relay.counts.open:
        members.give_up(tx, relay, lifecycle.revocation(relay))


def _await_step(tx: Transaction, run: Replaced | Relay) -> Member | None:
    """Send the one step, or do what the run was asked. Returns the step once it has ended."""
    asked, step = members.take_request(run), members.member(tx, run, SLOT) if run.counts.members else None
    if run.revoked:
        if asked:
            members.call_off(tx, run)
    elif not step or (asked and step.state not in (PENDING, SUCCESS)):
        members.send(tx, run, SLOT, 0, load_spec(values.read(tx, run.step)), step)
    elif asked and step.state == PENDING:
        members.pass_on_resume(tx, run, step)
    part = None if run.counts.open else tx.part(run.id, SLOT)
    return load_member(part.data) if part else None
