"""A chain's life.

It sends one step at a time, and is advanced whenever that step has ended. When a step fails, or the chain is revoked,
it notes the `cause` and goes backwards: it withdraws from each step that has an undo, last first, and waits for
that undo. Then it ends. If it has been resumed, it goes forwards again instead, from the last step that it gave up.
"""

from msgspec.structs import replace

from ..errors import FlowError
from ..model.codec import SECRET
from ..model.masking import looks_secret
from ..model.rows import PENDING, SUCCESS, Phase
from ..model.runs import Chain, Mode, Run
from ..model.specs import Failure
from . import conflicts, lifecycle, members, steps, undo, values
from .members import member
from .schedule import hurry
from .transaction import Transaction

MOVES = 8  # The most steps that a chain sends in one commit, as it can if their jobs have succeeded already.


def advance(tx: Transaction, chain: Chain) -> None:
    if members.take_request(chain):
        if chain.revoked:
            members.call_off(tx, chain)
        else:
            _resume(tx, chain)
    for _ in range(MOVES):
        if chain.counts.open or chain.phase is not Phase.PARKED:
            return
        if chain.cause:
            _go_back(tx, chain, chain.cause)
        else:
            _go_on(tx, chain)
    if not chain.counts.open:
        hurry(tx, chain)


def _resume(tx: Transaction, chain: Chain) -> None:
    """Move the cursor so that whatever has failed is sent again."""
    if chain.cause:
        if not chain.counts.open and _failed_undo(tx, chain):
            chain.cursor += 1
    elif chain.cursor:
        last = member(tx, chain, chain.cursor - 1)
        if last.state == PENDING:
            members.pass_on_resume(tx, chain, last)
        elif last.state != SUCCESS:
            chain.cursor -= 1


def _go_on(tx: Transaction, chain: Chain) -> None:
    last = member(tx, chain, chain.cursor - 1) if chain.cursor else None
    result, identity = (last.result, last.identity) if last else (chain.given or "null", chain.given_identity)
    if chain.revoked:
        chain.cause = lifecycle.revocation(chain)
    elif last and last.state != SUCCESS:
        if not members.catch_up(tx, chain, {str(chain.cursor - 1): last}):
            turn_back(chain, members.error_of(last))
    elif chain.cursor == chain.size:
        lifecycle.succeed(tx, chain, values.store(tx, chain, "result", result), identity)
    else:
        _send_step(tx, chain, result, identity)


def _send_step(tx: Transaction, chain: Chain, result: str, identity: str) -> None:
    position = chain.cursor
    step = members.bound(tx, steps.reader(tx, chain)(position), result, identity)
    if step.given and position and looks_secret(next(iter(step.names), "")):
        _mark_as_secret(tx, member(tx, chain, position - 1).run)
    # A resumed chain comes past steps that it has sent before, and skips those that succeeded and were not undone.
    before = member(tx, chain, position) if position < chain.reached else None
    chain.cursor, chain.reached = position + 1, max(chain.reached, position + 1)
    if not (before and before.state == SUCCESS and before.key == step.key and not before.withdrawn):
        step = replace(step, second_try=True) if before and before.undo else step
        members.send(tx, chain, str(position), position, conflicts.Repeats(tx, chain).checked(step, position), before)
    if chain.cursor == chain.reached:
        chain.mode = Mode.RUN


def _mark_as_secret(tx: Transaction, id: str) -> None:
    """Only the next step's parameter may tell that a bare result is a token."""
    if (run := tx.get(id, Run)) and run.result and SECRET not in run.result:
        run.result += SECRET


def turn_back(chain: Chain, cause: Failure) -> None:
    chain.cause, chain.mode = cause, chain.mode if chain.revoked else Mode.RUN


def _go_back(tx: Transaction, chain: Chain, cause: Failure) -> None:
    if message := _failed_undo(tx, chain):
        turn_back(chain, cause)
        members.fire(tx, chain, "on_failure")
        lifecycle.fail(tx, chain, Failure.of(FlowError, f"{cause}. {message}"))
        return
    for position in reversed(chain.undos):
        step = member(tx, chain, position) if position < chain.cursor else None
        if step and step.state == SUCCESS and undo.withdraw(tx, chain, position, step):
            chain.cursor = position
            return
    if chain.mode in (Mode.RESUMED, Mode.RETRIED):
        chain.cause = None
        _resume(tx, chain)
    else:
        members.give_up(tx, chain, _final_error(tx, chain, lifecycle.revocation(chain) if chain.revoked else cause))


def _failed_undo(tx: Transaction, chain: Chain) -> str:
    """What went wrong with the undo that the chain sent last, if anything."""
    if chain.cursor in chain.undos and chain.cursor < chain.reached and (step := member(tx, chain, chain.cursor)).undo:
        last = member(tx, chain, undo.slot(chain.cursor))
        if last.state != SUCCESS:
            return f"Undoing {step.task} then failed with {members.error_of(last)}. Retry job {last.run or chain.id}."
    return ""


def _final_error(tx: Transaction, chain: Chain, cause: Failure) -> Failure:
    slots = [str(position) for position in chain.undos if position < chain.reached]
    tx.load_parts(chain.id, slots)
    done = [member(tx, chain, slot) for slot in slots]
    if kept := [f"{step.task}[{step.run}]" for step in done if step.state == SUCCESS and not step.undo]:
        message = f"{cause}. Not undone, because someone else has relied on it: {', '.join(kept)}."
        return replace(Failure.of(FlowError, message), traceback=cause.traceback)
    return cause
