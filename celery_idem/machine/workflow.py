"""A workflow between its passes: it is parked until its wait is over, and then joins its lane as a task does.

When it is revoked, it calls off its members as any flow does. Then it runs on as usual, with passes that raise
Cancelled, so that the steps of its handler are ordinary steps.
"""

from msgspec.structs import replace

from ..errors import FlowError
from ..model.interests import Member, load_member
from ..model.rows import FAILURE, NEVER, PENDING, Phase
from ..model.runs import Mode, Run
from ..model.stored import encode
from ..model.workflows import CALL, Call, Publication, Wait, Workflow, is_settled, load_call
from ..stores import Part
from . import channels, interests, lifecycle, limiter, members, outcomes, values
from .schedule import hurry
from .transaction import Transaction


def advance(tx: Transaction, flow: Workflow) -> None:
    asked = members.take_request(flow)
    if flow.revoked and not _take_revocation(tx, flow, asked):
        return
    if not flow.wait:
        channels.note_open(tx, flow)
    elif not (asked or _is_over(tx, flow, flow.wait)):
        flow.due = flow.wait.until or NEVER + flow.due % NEVER
        return
    channels.stop_waiting(tx, flow)
    # After retry(), the new pass comes back to the same `job.get(timeout=)`, whose deadline is only in this wait.
    flow.wait = flow.wait if asked and flow.wait and flow.wait.member else Wait()
    limiter.enter(tx, flow)


def _take_revocation(tx: Transaction, flow: Workflow, asked: bool) -> bool:
    """Returns whether it is time for the pass that raises Cancelled."""
    if flow.wait and flow.interrupted is not None:  # Its handler is under way, and is not interrupted in turn.
        flow.mode = Mode.RUN
        return True
    if asked or flow.cursor is not None:
        flow.cursor = members.call_off(tx, flow, -1 if asked or flow.cursor is None else flow.cursor)
    if flow.cursor is not None:
        hurry(tx, flow)
    elif flow.counts.open:
        return False  # A step that has begun may succeed, and the handler has to know.
    elif flow.wait and flow.turn:
        channels.stop_waiting(tx, flow)
        flow.mode, flow.interrupted, flow.wait = Mode.RUN, flow.size, Wait()
        return True
    else:  # It has not begun, or has failed, so there is no wait to raise at.
        end_revoked(tx, flow)
    return False


def end_revoked(tx: Transaction, flow: Workflow) -> None:
    flow.mode, flow.interrupted = Mode.REVOKED, None
    lifecycle.cancel(tx, flow, lifecycle.revocation(flow))


def _is_over(tx: Transaction, flow: Workflow, wait: Wait) -> bool:
    """Records how the wait has ended, so that a webhook which comes after the timeout changes nothing."""
    is_up = 0 < wait.until <= tx.now
    if wait.member:
        step = _watched(tx, flow, wait.member)
        if is_settled(step) and not (is_up and step.ended > wait.until):
            return True
        if is_up:
            tx.put(Part(flow.id, wait.call, CALL, flow.size, encode(Call(kind="timeout", until=wait.until, done=True))))
            flow.size += 1
        return is_up
    if not wait.call:
        return True
    # What was there when the wait began is in time, even if its timeout is 0.
    value = channels.take(tx, flow, wait.channel, wait.until if wait.listening else 0) if wait.channel else None
    if value or is_up:
        part = tx.part(flow.id, wait.call)
        assert part
        tx.put(replace(part, data=encode(replace(load_call(part.data), done=True, value=value or ""))))
    elif wait.channel:
        channels.start_waiting(tx, flow, wait.channel)
        flow.wait = replace(wait, listening=True)
    return bool(value or is_up)


def _watched(tx: Transaction, flow: Workflow, slot: str) -> Member:
    """A member, such that the commit fails if it ends meanwhile: a member's end need not write its flow's row."""
    step = members.member(tx, flow, slot)
    while step.state == PENDING and tx.get(step.awaited, Run) and (part := tx.fresh_part(flow.id, slot)):
        step, before = load_member(part.data), step
        if step.awaited == before.awaited:
            break
    return step


def prepare_retry(tx: Transaction, run: Run, rewind: bool | None) -> None:
    """Refuse a retry that would go back over what a workflow has done about an error, unless that is asked for."""
    for below in (run, *interests.ancestors(tx, run)):
        if below.phase is Phase.CANCELLED and below.frees_key and (flow := _handled_by(tx, below)):
            raise FlowError(
                f"{flow} has handled the failure of {below} and gone on, so it is not retried. "
                "Use retry(rewind=True) on that workflow, or send the task again."
            )
    if not isinstance(run, Workflow) or run.handler is None or run.phase not in (Phase.FAILED, Phase.CANCELLED):
        return
    if rewind:
        if run.handled and (part := tx.part(run.id, run.handled)):
            step = load_member(part.data)
            outcomes.mark(tx, interests.of(run, part.name, part.position, step.state), replace(step, withdrawn=False))
        run.abandoned, run.interrupted = (*run.abandoned, (run.handler, run.size)), None
    elif (rewind is None or run.phase is Phase.CANCELLED) and (refusal := run.why_not_again()):
        raise FlowError(refusal)
    run.handled, run.handler = "", None


def _handled_by(tx: Transaction, run: Run) -> Workflow | None:
    given_up = (i for i in interests.each(tx, run, interests.INACTIVE) if i.withdrawn and i.state == FAILURE)
    return next(filter(None, (tx.peek(interest.flow, Workflow) for interest in given_up)), None)


def advance_publication(tx: Transaction, run: Publication) -> None:
    channels.publish(tx, run.channel, run.key, values.read(tx, run.args))
    lifecycle.succeed(tx, run, "null")
