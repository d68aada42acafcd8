"""Flows whose members run side by side: a group, a batch, and the wait for a member's batches."""

from ..errors import FlowError
from ..model.interests import load_member
from ..model.keys import digest
from ..model.rows import FAILURE, REVOKED, SUCCESS, Phase
from ..model.runs import Batch, BatchWait, Group, Mode
from ..model.specs import Failure
from ..model.stored import encode
from . import conflicts, interests, lifecycle, members, steps, submit, values
from .schedule import hurry
from .transaction import MissingPart, Transaction


def advance(tx: Transaction, group: Group) -> None:
    if members.take_request(group):
        group.cursor = -1
        if isinstance(group, Batch) and group.revoked and group.counts.open and group.phase is Phase.PARKED:
            hurry(tx, group)  # Members can add to it until this commit has gone through, and would be missed.
            return
    if group.cursor is not None:
        group.cursor = (members.call_off if group.revoked else _send_failed)(tx, group, group.cursor)
    if group.cursor is None and not group.revoked:
        _send_new(tx, group)
    if group.cursor is not None or (group.reached < group.size and not group.revoked):
        hurry(tx, group)
    elif isinstance(group, Batch) and not group.revoked and not group.closed:
        _await_producer(tx, group)
    elif group.phase is Phase.PARKED and not group.counts.open:
        if isinstance(group, Batch) and tx.has_ended_member(group.id):
            hurry(tx, group)  # A member may have added to it since its counts were read.
        elif not group.revoked and members.catch_up(tx, group, members.failures(tx, group)):
            hurry(tx, group)
        else:
            _end(tx, group)
    elif group.counts.failed and isinstance(group, Batch) and not group.revoked:
        members.fire(tx, group, "on_failure")


def _send_new(tx: Transaction, group: Group) -> None:
    if isinstance(group, BatchWait):
        for position in range(group.reached, group.size):
            members.send_again(tx, group, interests.of(group, str(position), position, ""), group.batches[position])
        group.reached = group.size
        return
    page = map(steps.reader(tx, group), range(group.reached, min(group.size, group.reached + members.PAGE)))
    specs = [members.bound(tx, step, group.given, group.given_identity) for step in page]
    submit.prefetch(tx, specs)
    repeats = conflicts.Repeats(tx, group)
    for position, spec in enumerate(specs, group.reached):
        members.send(tx, group, str(position), position, repeats.checked(spec, position))
        group.reached = position + 1
        if tx.full:
            return


def _send_failed(tx: Transaction, group: Group, after: int) -> int | None:
    """Send a page of failed and revoked members again. Returns where to go on."""
    parts, step = tx.tagged(group.id, [FAILURE, REVOKED], after, members.PAGE), steps.reader(tx, group)
    tx.load(load_member(part.data).awaited for part in parts)
    repeats = conflicts.Repeats(tx, group)
    for part in parts:
        before = members.member(tx, group, part.name)  # Reviving one member may have reopened its twin.
        if before.state not in (FAILURE, REVOKED):
            continue
        if not isinstance(group, Batch | BatchWait):
            spec = members.bound(tx, step(part.position), group.given, group.given_identity)
            members.send(tx, group, part.name, part.position, repeats.checked(spec, part.position), before)
        elif before.awaited:  # A member that was refused, as with KeyConflict, has no run to send again.
            members.send_again(tx, group, interests.of(group, part.name, part.position, before.state), before.awaited)
        if tx.full:
            return part.position
    return parts[-1].position if len(parts) == members.PAGE else None


def _await_producer(tx: Transaction, batch: Batch) -> None:
    if batch.counts.failed:
        members.fire(tx, batch, "on_failure")
    if batch.phase is Phase.PARKED and not batch.opener:
        message = f"{batch} was left open by its producer. Open its key again to continue it."
        members.give_up(tx, batch, Failure.of(FlowError, message))


def _end(tx: Transaction, group: Group) -> None:
    if isinstance(group, Batch):
        group.opener = ""  # Its opener lets go only of batches that have not ended.
        if group.counts.failed and not group.revoked:
            members.fire(tx, group, "on_failure")
        if group.closed:
            members.fire(tx, group, "on_complete")
    if group.revoked:
        members.give_up(tx, group, lifecycle.revocation(group))
        return
    group.mode = Mode.RUN
    if group.counts.succeeded < group.size:
        if not (first := tx.tagged(group.id, [FAILURE if group.counts.failed else REVOKED], -1, 1)):
            raise MissingPart(f"{group} has lost its failed members")
        members.give_up(tx, group, members.error_of(load_member(first[0].data)))
    elif isinstance(group, Batch):
        members.fire(tx, group, "on_success")
        lifecycle.succeed(tx, group, encode(group.status), digest(group.seed))
    elif isinstance(group, BatchWait):
        lifecycle.succeed(tx, group, values.store(tx, group, "result", group.member.result))
    else:
        lifecycle.succeed(tx, group, values.store_list(tx, group, "result", _results(tx, group)), digest(group.seed))


def _results(tx: Transaction, group: Group) -> list[str]:
    results: list[str] = []
    while len(results) < group.size:
        if not (parts := tx.tagged(group.id, [SUCCESS], len(results) - 1, 4 * members.PAGE)):
            raise MissingPart(f"{group} has lost its members' results")
        results += (load_member(part.data).result for part in parts)
    return results
