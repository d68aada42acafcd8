"""Undoes one step of a chain. The step's run keeps its result, and its key stays closed until the undo succeeds."""

from msgspec.structs import replace

from ..model.interests import UNDO, Member
from ..model.keys import digest, new_id
from ..model.rows import SUCCESS, Lane, Phase
from ..model.runs import Chain, Task
from ..model.specs import JobSpec, load_spec
from . import interests, lifecycle, lines, members, outcomes, steps, submit, values
from .transaction import Transaction


def slot(position: int) -> str:
    return f"undo{position}"


def withdraw(tx: Transaction, chain: Chain, position: int, step: Member) -> bool:
    """Give up a step that has succeeded, and undo it if nobody else wants it. False if it stays for good."""
    run = tx.get(step.run, Task)
    if run and run.sent:
        return False
    if run:
        interests.withdraw(tx, run, chain.id, str(position))
    wanted = run and not run.undo and interests.is_wanted(tx, run, but=chain.id)
    undo = "" if wanted else _send(tx, chain, position, step, run)
    own = interests.of(chain, str(position), position, SUCCESS)
    outcomes.mark(tx, own, replace(step, withdrawn=True, undo=undo, batch_wait=""))
    return True


def _send(tx: Transaction, chain: Chain, position: int, step: Member, run: Task | None) -> str:
    """Returns the undo's id."""
    sent = tx.get(run.undo if run else step.undo, Task)
    if sent and not sent.succeeded and (sent.superseded or sent.phase is Phase.FORGOTTEN):
        sent = None
    # The slot may hold the undo of an earlier try. An ended undo is in none of the chain's counts.
    interest = interests.of(chain, slot(position), UNDO, SUCCESS)
    undo = members.wait_for(tx, chain, interest, None if sent else _spec(tx, chain, position, step, run), sent)
    id = undo.id if undo else new_id()  # An undo that was refused counts as lost: the step's key stays closed.
    if run:
        run.undo = id
    if isinstance(undo, Task):
        undo.undoes = step.run
        lines.put_undo_first(tx, undo)
        if undo.succeeded:
            lifecycle.finish_undo(tx, undo)
    return id


def _spec(tx: Transaction, chain: Chain, position: int, step: Member, run: Task | None) -> JobSpec:
    spec = steps.reader(tx, chain)(position).undo
    assert spec
    # The chain may have been sent again with other arguments, or have joined a run that another chain made.
    if run and run.undo_call:
        own = load_spec(values.read(tx, run.undo_call))
        spec = own if Lane.parse(own.lane).task == Lane.parse(spec.lane).task else spec
    spec = members.bound(tx, spec, step.result, step.identity)
    other = submit.latest(tx, spec.key)
    # The same call counts as the undo only if someone has sent it since the step ran, and then for this run alone.
    earlier = other and other.phase in (Phase.SUCCEEDED, Phase.CANCELLED) and other.due < step.ended
    if spec.key != step.key and not earlier and not (isinstance(other, Task) and other.undoes not in ("", step.run)):
        return spec
    if spec.key != step.key and other and other.succeeded and not other.revoked:
        return replace(spec, outdates=other.id)
    return replace(spec, key=digest(spec.key, step.run))  # Its own key is closed, or busy with other work.
