"""What every kind of flow does with its members: send them, call them off, and end with them."""

from collections.abc import Mapping

from msgspec.structs import replace

from ..errors import Cancelled, DamagedRecord, Deadlock, FlowError, JobNotFound, KeyConflict
from ..model.interests import Interest, Member, load_member
from ..model.keys import digest
from ..model.rows import FAILURE, PENDING, REVOKED, SUCCESS, Lane, Phase
from ..model.runs import Damaged, Flow, Mode, Run, Task
from ..model.specs import Failure, JobSpec
from ..model.stored import encode
from ..stores import Part
from . import interests, lifecycle, lines, outcomes, submit, values
from .transaction import MissingPart, Transaction

PAGE = 250  # Members handled in one commit.
_BEGUN = {Mode.RESUME: Mode.RESUMED, Mode.RETRY: Mode.RETRIED, Mode.REVOKE: Mode.REVOKED}


def member(tx: Transaction, flow: Run, slot: str | int) -> Member:
    return load_member(tx.part_data(flow.id, str(slot)))


def take_request(flow: Run) -> bool:
    """Whether the flow has been resumed or revoked since it was last advanced."""
    asked, flow.mode = flow.mode in _BEGUN, _BEGUN.get(flow.mode, flow.mode)
    return asked


def bound(tx: Transaction, spec: JobSpec, result: str, identity: str) -> JobSpec:
    """A spec, with the result before it if it takes one."""
    if not spec.partial:
        return spec
    return replace(tx.world.bind(spec, values.read(tx, result), identity), given=result, given_identity=identity)


def send(tx: Transaction, flow: Run, slot: str, position: int, spec: JobSpec, before: Member | None = None) -> None:
    """Send a member. `before` is what the flow's slot has held so far."""
    earlier = tx.get(before.awaited, Run) if before else None
    same = earlier if before and earlier and _still_counts(earlier, before, spec) else None
    if earlier and not same:
        interests.withdraw(tx, earlier, flow.id, slot)
        _leave_behind(tx, flow, earlier)
    interest = interests.of(flow, slot, position, before.state if before else "")
    if same and before and before.batch_wait:  # The member itself has succeeded. It is its batches that failed.
        wait_for(tx, flow, interest, None, same)
    else:
        wait_for(tx, flow, replace(interest, undoable=bool(spec.undo)), spec, same)


def _leave_behind(tx: Transaction, flow: Run, run: Run) -> None:
    """Close a member that was for a result which has since been undone, so that nobody retries it.

    If a person has retried the flow, this frees the revoked steps in that member for the one that takes its place.
    """
    is_revoked = flow.forced and run.has_members and run.phase is Phase.CANCELLED and not run.superseded
    if is_abandoned(tx, run) or (is_revoked and not interests.is_wanted(tx, run)):
        lifecycle.revoke(tx, run, free=True, retired=not flow.forced)


def _still_counts(run: Run, before: Member, spec: JobSpec) -> bool:
    """Whether a resumed flow goes back to this run, instead of sending the spec anew."""
    # A group keeps no keys of its members, but the job that failed in place of a repeated step has its own.
    if before.key not in ("", spec.key) or (run.unbound and run.key != spec.key):
        return False
    if run.phase is Phase.SUCCEEDED:
        return not (isinstance(run, Task) and run.undo) and (run.ttl != 0 or before.state == SUCCESS)
    if before.batch_wait:
        return run.phase is not Phase.FORGOTTEN
    return run.phase in (Phase.FAILED, Phase.CANCELLED) and not run.superseded


def send_again(tx: Transaction, flow: Run, interest: Interest, id: str) -> None:
    """Send a member by its id, for a flow that keeps no spec of it."""
    run = tx.get(id, Run)
    if run and run.superseded and not run.succeeded:
        interests.withdraw(tx, run, flow.id, interest.slot)
        run = submit.latest(tx, run.key)
    if run and run.phase is not Phase.FORGOTTEN:
        wait_for(tx, flow, interest, None, run)
    else:
        outcomes.mark_refused(tx, interest, JobNotFound(f"Job {id} has been forgotten"), Member(run=id))


def wait_for(tx: Transaction, flow: Run, interest: Interest, spec: JobSpec | None, run: Run | None) -> Run | None:
    """Have the flow wait for this run, or else for the one that the spec leads to. Returns None if it is refused."""
    if interest.state:
        interest = outcomes.mark(tx, interest, Member())  # So that reviving the run does not reopen this very slot.
    try:
        holder = run or (spec and tx.holder(spec.key, guess=True))
        if holder and (holder.being_undone or (holder.has_members and not holder.succeeded)):
            interests.refuse_cycle(tx, flow, holder)
        if run:
            submit.resubmit(tx, run, spec, flow.forced)
        else:
            assert spec
            own = replace(spec, parent=flow.id, second_try=spec.second_try or flow.second_try)
            run, _ = submit.submit(tx, own, flow.forced)
    except MissingPart:
        raise
    except (Cancelled, KeyConflict, Deadlock, DamagedRecord, FlowError) as error:
        task = Lane.parse(spec.lane).task if spec else ""
        tx.unclosed += spec.announced_calls() if spec else ()
        if run:
            interests.withdraw(tx, run, flow.id, interest.slot)
        outcomes.mark_refused(tx, interest, error, Member(run=run.id if run else "", task=task))
        return None
    outcomes.join(tx, run, interest)
    lines.let_pass(tx, flow, run)
    return run


def pass_on_resume(tx: Transaction, flow: Run, step: Member) -> None:
    """The open step of a resumed flow may be a flow itself, with failed members of its own."""
    if (inner := tx.get(step.awaited, Run)) and inner.phase is Phase.PARKED:
        outcomes.resume(tx, inner, flow.forced)


def call_off(tx: Transaction, flow: Run, after: int = -1) -> int | None:
    """Revoke a page of unfinished members, or withdraw from those that others want. Returns where to go on."""
    # Only a person's `free=True` opens the keys of members that were revoked earlier.
    states = [PENDING, FAILURE, REVOKED] if flow.frees_key and not flow.retired else [PENDING, FAILURE]
    parts = tx.tagged(flow.id, states, after, PAGE) if flow.counts.members > flow.counts.succeeded else []
    tx.load(load_member(part.data).awaited for part in parts)
    for part in parts:
        _call_off(tx, flow, part)
    return parts[-1].position if len(parts) == PAGE else None


def _call_off(tx: Transaction, flow: Run, part: Part) -> None:
    listed = load_member(part.data)
    run = tx.get(listed.awaited, Run)
    interest = run and interests.find(tx, run, flow.id, part.name)
    if not run or not interest or interest.withdrawn:
        # It has either ended since it was listed, or lost its interests to damage and will never report.
        if part.tag == PENDING and not isinstance(run, Damaged) and tx.fresh_part(flow.id, part.name) == part:
            tx.put_counted(replace(part, tag=REVOKED, data=encode(replace(listed, state=REVOKED))), PENDING)
    elif interest.state == PENDING and run.ended:
        outcomes.tell(tx, run, interest)  # Its notice has yet to reach this flow.
    elif interest.state == PENDING and not interests.is_wanted(tx, run, but=flow.id):
        # The flow still waits: a body that has begun may succeed, and then need its undo.
        _revoke_with(tx, flow, run)
    elif interest.state == PENDING:
        interest = outcomes.mark(tx, interest, replace(listed, state=REVOKED, task=run.task))
        interests.save(tx, run, replace(interest, withdrawn=True))
    elif interest.state == FAILURE and is_abandoned(tx, run, flow.id):
        interests.save(tx, run, outcomes.mark(tx, interest, replace(listed, state=PENDING, error=None)))
        _revoke_with(tx, flow, run)
    elif interest.state == REVOKED and run.phase is Phase.CANCELLED and not run.superseded:
        lifecycle.revoke(tx, run, flow.frees_key)
        run.afresh = run.afresh or flow.afresh
    elif interest.state == FAILURE:
        interests.withdraw(tx, run, flow.id, part.name)


def _revoke_with(tx: Transaction, flow: Run, member: Run) -> None:
    lifecycle.revoke(tx, member, flow.frees_key, flow.retired)
    member.afresh = flow.afresh


def is_abandoned(tx: Transaction, run: Run, but: str = "") -> bool:
    """It has failed and nobody wants it, so a retry of all failures must not pick it up."""
    failed = run.phase is Phase.FAILED and not (run.unknown or run.superseded or isinstance(run, Damaged))
    return failed and not interests.is_wanted(tx, run, but=but)


def failures(tx: Transaction, flow: Run) -> dict[str, Member]:
    """A page of a flow's failed and revoked members, by slot. Their runs are read along with them."""
    counts = {FAILURE: flow.counts.failed, REVOKED: flow.counts.cancelled}
    tags = [state for state, count in counts.items() if count]
    found = {part.name: load_member(part.data) for tag in tags for part in tx.tagged(flow.id, [tag], -1, PAGE)}
    tx.load(member.awaited for member in found.values())
    return found


def catch_up(tx: Transaction, flow: Run, failed: Mapping[str, Member]) -> bool:
    """Before a flow acts on failures: hear of those that run again, but whose notice is still on its way.

    Returns whether there were any.
    """
    for slot, copy in failed.items():
        shared = (run := tx.peek(copy.awaited, Run)) and run.counts.joined and tx.get(run.id, Run)
        if shared and (interest := interests.find(tx, shared, flow.id, slot)):
            outcomes.tell(tx, shared, interest)
    return any(member(tx, flow, slot) != copy for slot, copy in failed.items())


def error_of(member: Member) -> Failure:
    return member.error or Failure.of(Cancelled, f"{member.task}[{member.run}] was revoked")


def callback(tx: Transaction, flow: Flow, name: str) -> JobSpec | None:
    """One of a flow's callbacks, unless it has been sent."""
    if not flow.callbacks or name not in flow.callbacks or name in flow.fired:
        return None
    return replace(bound(tx, flow.callbacks[name], encode(flow.status), digest(flow.seed, name)), parent=flow.id)


def fire(tx: Transaction, flow: Flow, name: str) -> None:
    if spec := callback(tx, flow, name):
        flow.fired += (name,)
        lines.let_pass(tx, flow, submit.send_unattended(tx, spec))


def give_up(tx: Transaction, flow: Run, error: Failure) -> None:
    if flow.revoked:
        lifecycle.cancel(tx, flow, error)
        return
    if isinstance(flow, Flow):
        fire(tx, flow, "on_failure")
    lifecycle.fail(tx, flow, error)
