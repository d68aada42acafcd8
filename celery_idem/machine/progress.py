"""What a pass of a workflow commits, under its lease: the calls that it has made, and then its wait or its end."""

from msgspec import Struct
from msgspec.structs import replace

from ..errors import Deadlock, JobNotFound
from ..model.interests import Member
from ..model.rows import PENDING, SUCCESS, Lane, Phase
from ..model.runs import Mode, Run
from ..model.specs import JobSpec, Sender
from ..model.stored import encode
from ..model.workflows import CALL, Call, Wait, Workflow
from ..stores import Part
from . import attempts, channels, interests, lifecycle, limiter, members, outcomes, submit
from .attempts import Outcome
from .schedule import park
from .transaction import Transaction
from .workflow import end_revoked


class Send(Struct):
    """A job for a slot: the one that `spec` leads to, or else the one with the id `run`."""

    slot: str
    position: int
    spec: JobSpec | None = None
    run: str = ""
    is_delay: bool = False  # It comes from `.delay()`, which raises if the key was revoked.


class Progress(Struct):
    """What a pass has done since its last commit."""

    size: int
    inserted: int | None
    calls: list[Part] = []
    sends: list[Send] = []
    handled: list[tuple[str, int, Member]] = []  # Failed steps that it has acted on: slot, position, and what it saw.


class Ending(Struct):
    """As the fields of `Workflow`, and the failed steps that the pass saw last."""

    handled: str
    handler: int | None
    resumable: bool
    seen: list[tuple[str, int, Member]]


def record(tx: Transaction, claimed: Workflow, progress: Progress, wait: Wait | None = None) -> Workflow | None:
    """Returns None if the pass has to stop, and nothing that it did since its last commit counts."""
    flow = attempts.holding(tx, claimed)
    if not isinstance(flow, Workflow) or flow.turn != claimed.turn or _is_stale(tx, flow, progress.handled):
        return None
    flow.turn, flow.size, flow.inserted = flow.turn + 1, progress.size, progress.inserted
    flow.crashes = flow.expires = 0
    for part in progress.calls:
        tx.put(part)
    given_up = [_give_up(tx, flow, *step) for step in progress.handled]
    submit.prefetch(tx, [send.spec for send in progress.sends if send.spec])
    for send in progress.sends:
        _send(tx, flow, send, is_new=send.position >= claimed.size, is_awaited=bool(wait))
    for run in filter(None, given_up):  # Only now, since the workflow may just have asked for the same job again.
        _retire(tx, run)
    if wait:
        flow.mode = Mode.RUN if flow.mode in (Mode.RESUMED, Mode.RETRIED) else flow.mode
        _park(tx, flow, wait)
    return flow


def finish(tx: Transaction, claimed: Workflow, progress: Progress, outcome: Outcome, ending: Ending) -> bool:
    flow = attempts.holding(tx, claimed)
    if flow and (_is_stale(tx, flow, ending.seen) or not record(tx, claimed, progress)):
        return False
    if isinstance(flow, Workflow) and outcome.phase is not Phase.BACKOFF:
        flow.handled, flow.handler, flow.resumable = ending.handled, ending.handler, ending.resumable
        flow.mode = Mode.RUN
        if outcome.phase is Phase.CANCELLED:
            end_revoked(tx, flow)
            return True
    return attempts.finish(tx, claimed, outcome)


def _park(tx: Transaction, flow: Workflow, wait: Wait) -> None:
    limiter.leave(tx, flow)
    channels.stop_waiting(tx, flow)
    flow.wait = wait
    park(tx, flow)


def _is_stale(tx: Transaction, flow: Run, seen: list[tuple[str, int, Member]]) -> bool:
    """If someone has revived a step since the pass saw it fail, the workflow gets a new pass instead."""
    assert isinstance(flow, Workflow)
    if not members.catch_up(tx, flow, {slot: step for slot, _, step in seen}):
        return False
    _park(tx, flow, Wait())
    return True


def _give_up(tx: Transaction, flow: Workflow, slot: str, position: int, step: Member) -> Run | None:
    outcomes.mark(tx, interests.of(flow, slot, position, step.state), replace(step, withdrawn=True))
    if run := tx.get(step.awaited, Run):
        interests.withdraw(tx, run, flow.id, slot)
    return run


def _retire(tx: Transaction, run: Run) -> None:
    """A retry of all failures must not charge a card after the workflow has moved on to another way to pay."""
    if members.is_abandoned(tx, run):
        error = run.error
        lifecycle.revoke(tx, run, free=True, retired=True)
        if run.ended:
            run.error = error


def _send(tx: Transaction, flow: Workflow, send: Send, is_new: bool, is_awaited: bool) -> None:
    before = None if is_new else members.member(tx, flow, send.slot)
    if before and before.state in (PENDING, SUCCESS):
        return
    interest = interests.of(flow, send.slot, send.position, before.state if before else "")
    if send.spec and send.spec.key == flow.key and not is_awaited:  # Its next run, which waits for this one to end.
        run = submit.send_unattended(tx, send.spec)
        call = Call(kind="next_run", name=Lane.parse(run.lane).task, done=True, value=run.id)
        tx.put(Part(flow.id, send.slot, CALL, send.position, encode(call)))
    elif send.spec:
        if flow.interrupted is not None:
            _free_if_called_off(tx, flow, send.spec.key)
        # A `.delay()` that has returned a job on an earlier pass must return one again.
        sender = Sender.WORKFLOW if send.is_delay and not (before and before.run) else Sender.FLOW
        members.send(tx, flow, send.slot, send.position, replace(send.spec, sender=sender), before)
    elif before:
        members.send_again(tx, flow, interest, before.awaited)
    elif found := tx.get(send.run, Run):
        # Its own batches are members like any other, so whoever waits for the workflow does not wait for them.
        flow.batches = tuple(id for id in flow.batches if id != found.id)
        try:
            interests.refuse_cycle(tx, flow, found)
        except Deadlock as error:
            outcomes.mark_refused(tx, interest, error, Member(run=found.id, task=found.task))
        else:
            outcomes.join(tx, found, interest)
    else:
        outcomes.mark_refused(tx, interest, JobNotFound(f"There is no job {send.run}"), Member(run=send.run))


def _free_if_called_off(tx: Transaction, flow: Workflow, key: str) -> None:
    """A handler may need a job that the revocation has just called off, such as the release of a room."""
    run = submit.latest(tx, key, guess=True)
    if run and run.phase is Phase.CANCELLED and flow.interrupted is not None:
        own = (interest.position for interest in interests.each(tx, run) if interest.flow == flow.id)
        if any(position < flow.interrupted for position in own):
            lifecycle.revoke(tx, run, free=True)
